#ifndef TEST_UNMAP_WINDOW_H
#define TEST_UNMAP_WINDOW_H

#include <ucp/api/ucpx.h>

BEGIN_C_DECLS

/* Replaces this rank's `window` of `group` by an empty mapping, so that other ranks hold a stale
 * key. No public call unmaps a single window. */
ucs_status_t invalidate_window_key(ucpx_group_h group, ucpx_window_t window);

END_C_DECLS

#endif
