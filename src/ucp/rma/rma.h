/* Remote memory access takes one of three paths: direct, by the CPU on a mapped key; RDMA, by the
 * NIC; or software, by frames that the target executes in order (rma_target.c). */
#pragma once

#include <ucp/core/ep.h>
#include <ucp/proto/rndv.h>
#include <uct/mem/rkey.h>

/* The operation attributes that keep an access off the fast paths. */
constexpr uint32_t UCP_RMA_SLOW_PATH_ATTRS =
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE;

/* Makes the next flush wait for the target. */
static inline void ucp_rma_record_sw_write(ucp_lane_t *lane)
{
    lane->peer->rma.has_sw_writes = true;
    ucp_lane_mark_unflushed(lane);
}

/* Whether the target has yet to acknowledge a software write or atomic. */
static inline bool ucp_rma_has_pending_sw(const ucp_peer_t *peer)
{
    return peer->rma.has_sw_writes || peer->rma.results_requested != peer->rma.results_received;
}

/* Needs the worker's lock; the direct paths read the flags without it. */
static inline void ucp_rma_add_order_flags(ucp_peer_t *peer, unsigned order_flags)
{
    ucs_store_release(&peer->rma.order_flags, peer->rma.order_flags | order_flags);
}

/* Pairs with clear_order_flags, so that the operations that the flags waited for are visible. */
static inline unsigned ucp_rma_get_order_flags(const ucp_peer_t *peer)
{
    return ucs_load_acquire(&peer->rma.order_flags);
}

/* Queues a direct access that the order flags block. `access` runs once all earlier operations are
 * complete at the target. `request` holds a reference to `rkey` until then. */
void ucp_rma_defer(ucp_request_t *request, ucp_ep_t *ep, ucp_rkey_t *rkey,
                   ucs_status_t (*access)(ucp_request_t *));

/* A parent request holds `parent_refcount` references: one for its creator, and one for each child.
 * It completes at the last release, with the first error `status` of any release. */
void ucp_rma_release_parent(ucp_request_t *parent, ucs_status_t status);
/* Returns a new child. If out of memory, records the error in `parent` and returns nullptr. */
ucp_request_t *ucp_rma_new_child(ucp_request_t *parent);
/* Calls ucp_put_nbx. Returns UCS_INPROGRESS if the put has become a child of `parent`. */
ucs_status_t ucp_rma_put_as_child(ucp_request_t *parent, ucp_ep_t *ep, const void *buffer,
                                  size_t count, uint64_t address, ucp_rkey_t *rkey,
                                  const ucp_request_param_t *param);

/* Whether the request at the head of the queue may post RDMA without overtaking a fence. If not,
 * its progress function must call this again. */
bool ucp_rma_can_post_rdma(ucp_lane_t *lane);

/* Makes later operations wait until the earlier gets are complete. */
[[nodiscard]] ucs_status_t ucp_rma_order_after_gets(ucp_lane_t *lane);

/* Call before an RDMA or software write: Open MPI overwrites the source of a get with no fence. */
static inline ucs_status_t ucp_rma_order_write(ucp_lane_t *lane)
{
    return ucs_unlikely(lane->peer->rma.has_unordered_get) ? ucp_rma_order_after_gets(lane)
                                                           : UCS_OK;
}

/* Makes `request`, whose frame was just sent, wait for the UCP_FRAME_RESULT of that frame. */
void ucp_rma_wait_result(ucp_request_t *request);
uct_rx_status_t ucp_rma_on_result(ucp_lane_t *lane, uint64_t value, void *payload, size_t length);

/* Implements ucp_service_t.on_ep_flush. */
void ucp_rma_flush_for_close(ucp_ep_t *ep);

void ucp_rma_on_lane_close(ucp_lane_t *lane, ucs_status_t status);

/* Returns the length of the header after the data of a UCP_FRAME_PUT with `imm`. */
static inline size_t ucp_rma_get_put_header_length(uint64_t imm)
{
    return (imm & UCT_RMA_PUT_STRIDED) ? sizeof(uct_rma_strided_put_t) : sizeof(uint64_t);
}

/* The software target. */
uct_rx_status_t ucp_rma_on_put(ucp_lane_t *lane, uint64_t imm, void *payload, size_t length);
uct_rx_status_t ucp_rma_on_msg_start(ucp_lane_t *lane, const ucp_msg_info_t *msg_info);
uct_rx_status_t ucp_rma_on_get(ucp_lane_t *lane, uint64_t id, void *payload, size_t length);
uct_rx_status_t ucp_rma_on_get_cancel(ucp_lane_t *lane, uint64_t id, void *payload, size_t length);
uct_rx_status_t ucp_rma_on_atomic(ucp_lane_t *lane, uint64_t imm, void *payload, size_t length);
uct_rx_status_t ucp_rma_on_put_signal(ucp_lane_t *lane, uint64_t offset, void *payload,
                                      size_t length);
uct_rx_status_t ucp_rma_on_flush(ucp_lane_t *lane, uint64_t imm, void *payload, size_t length);
