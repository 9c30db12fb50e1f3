/* Reads the data of a receive from the peer's memory by CMA, while the peer makes no progress. The
 * reads go from the end backwards, so the peer can resume sending from the front at any time.
 *
 * Both functions need a contiguous host buffer, recv.source and recv.end. */
#pragma once

#include <ucp/core/request.h>

/* Reads the last bytes that are missing. For use as the `on_stall` of ucp_stall_add. */
void ucp_cma_read_tail(ucp_request_t *request);

/* Reads all of the data. On failure, the contents of the buffer are undefined. */
[[nodiscard]] bool ucp_cma_read_all(const ucp_request_t *request);
