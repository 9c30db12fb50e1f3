/* Moves data between a request's buffer and a peer's memory by RDMA: with no copy if the buffer is
 * registered or long enough to be worth registering, and otherwise through the transport's buffers.
 * A registration outlives its transfer only if the user has its handle. */
#pragma once

#include <ucp/core/lane.h>

/* Finds or creates a registration with `access` for the first `length` bytes of the buffer. Sets
 * mr->domain to nullptr if copying is faster, or is the only option. */
void ucp_zcopy_mem_reg(const ucp_request_t *request, size_t length, unsigned access, uct_mr_t *mr);
void ucp_zcopy_mem_dereg(uct_mr_t *mr);

/* Initializes the `zcopy` state, for a protocol that calls the next two functions. */
void ucp_zcopy_init(ucp_request_t *request, uint64_t address, uint32_t remote_key, bool is_get);

/* Posts one fragment. After the last, sends an ACK to a nonzero `remote_id`; the transfer completes
 * when the NIC has finished with its buffer. */
ucs_status_t ucp_zcopy_progress(ucp_request_t *request);
void ucp_zcopy_cleanup(ucp_request_t *request);
