/** @file
 * The context that uct_worker_create() takes. */
#ifndef UCS_ASYNC_FWD_H
#define UCS_ASYNC_FWD_H

#include <ucs/config/types.h>
#include <ucs/type/status.h>

BEGIN_C_DECLS

typedef struct ucs_async_context ucs_async_context_t;

/** Creates a context; events are handled inside progress calls, with no thread or signal.
 * @param mode Any valid mode. @param async_p Output; free with ucs_async_context_destroy().
 * @return UCS_OK, UCS_ERR_INVALID_PARAM, or UCS_ERR_NO_MEMORY. */
ucs_status_t ucs_async_context_create(ucs_async_mode_t mode, ucs_async_context_t **async_p);
/** Frees a context. @param async From ucs_async_context_create(). */
void ucs_async_context_destroy(ucs_async_context_t *async);

END_C_DECLS

#endif
