/* Tag matching and delivery. The public calls are in tag_send.c, tag_inject.c and tag_recv.c. */
#pragma once

#include <ucp/proto/flow_control.h>
#include <ucp/proto/rdesc.h>
#include <ucp/proto/recv.h>
#include <ucp/proto/send.h>
#include <ucp/tag/sources.h>

typedef struct {
    ucp_expected_t expected;
    ucp_unexpected_t unexpected;
    ucp_sources_t sources;
} ucp_matcher_t;

/* Every worker is allocated as this type, so that a receive reaches the matcher with no load. */
typedef struct {
    ucp_worker_t worker;
    ucp_matcher_t matcher;
} ucp_tag_worker_t;

static inline ucp_matcher_t *ucp_worker_get_matcher(const ucp_worker_t *worker)
{
    return &((ucp_tag_worker_t *)worker)->matcher;
}

static const ucp_message_type_t ucp_tag_message = {.frame_type = UCP_FRAME_TAG,
                                                   .stats_op = UCS_OP_TAG_SEND,
                                                   .proto = &ucp_send_proto,
                                                   .is_flow_controlled = true,
                                                   .is_bufferable = true};

void ucp_tag_init(ucp_worker_t *worker);
void ucp_tag_cleanup(ucp_worker_t *worker);
/* Completes the posted receives whose source is `ep` with `status`. */
void ucp_tag_on_ep_close(ucp_ep_t *ep, ucs_status_t status, bool is_released);

uct_rx_status_t ucp_tag_on_frame(ucp_lane_t *lane, uint64_t tag, void *data, size_t length);
uct_rx_status_t ucp_tag_on_immediate(ucp_lane_t *lane, uint64_t tag, void *payload, size_t length);
uct_rx_status_t ucp_tag_on_msg_start(ucp_lane_t *lane, const ucp_msg_info_t *msg_info);
uct_rx_status_t ucp_tag_on_rndv_cancel(ucp_lane_t *lane, uint64_t id, void *payload, size_t length);

/* Makes the receiver fetch the data of `rts`, which has UCP_RTS_BUFFERABLE, if no receive matches
 * soon. */
void ucp_tag_schedule_buffering(ucp_rdesc_t *rts);

/* Frees an unmatched `entry` whose sender has cancelled the send. */
void ucp_tag_drop_cancelled(ucp_worker_t *worker, ucp_unexpected_entry_t *entry);

/* Frees a matched `entry`. */
static inline void ucp_tag_free_entry(ucp_worker_t *worker, ucp_unexpected_entry_t *entry)
{
    ucp_matcher_t *matcher = ucp_worker_get_matcher(worker);

    if (ucs_unlikely(entry->is_excess))
        ucp_flow_release_message(ucp_peer_find(worker, matcher->sources.worker_ids[entry->source]));
    ucp_unexpected_free(&matcher->unexpected, entry);
}

static inline void ucp_tag_set_match(ucp_request_t *request, ucp_tag_t tag, size_t length)
{
    request->info = (ucp_tag_recv_info_t){.sender_tag = tag, .length = length};
    ucp_worker_update_stats(request->worker, UCS_OP_TAG_RECV, length);
}

/* The short delivery: completes the posted `request` with no function call, if it matches `tag`,
 * has no callback or special buffer, and the message is short. The caller unlinks `request`, but
 * must not access it after a result of true. */
static UCS_F_ALWAYS_INLINE bool ucp_tag_deliver_short(ucp_request_t *request, const ucp_tag_t *tag,
                                                      const void *data, size_t length)
{
    if ((request->flags & ~UCP_REQUEST_EXTERNAL) || length > UCS_COPY_TINY ||
        length > request->dt_iter.length || !ucp_expected_matches_tag(request, *tag))
        return false;
    request->info = (ucp_tag_recv_info_t){.sender_tag = *tag, .length = length};
    ucs_copy_tiny(request->dt_iter.buffer, data, length);
    ucs_store_release(&request->status, UCS_OK); /* pairs with ucp_request_check_status */
    return true;
}

/* Unlinks the unindexed receives before `next`. If none remains, the transport keeps the next frame
 * until the user has posted more, which avoids a copy into the unexpected queue. */
static inline uct_rx_status_t ucp_tag_pop_expected(ucp_expected_t *expected, ucs_list_t *next)
{
    expected->unindexed.next = next;
    next->prev = &expected->unindexed;
    return next == &expected->unindexed ? UCT_RX_OK_LAST : UCT_RX_OK;
}

/* Handles a UCP_FRAME_TAG: by the short delivery, or else by ucp_tag_on_frame. */
static UCS_F_ALWAYS_INLINE uct_rx_status_t ucp_tag_deliver(uct_conn_t *conn, uint64_t tag,
                                                           void *data, size_t length)
{
    ucp_expected_t *expected = &ucp_worker_get_matcher(conn->iface_user)->expected;
    ucp_request_t *request = ucp_expected_get_first(expected);
    ucs_list_t *next = expected->unindexed.next->next;

    if (ucs_unlikely(!request || !ucp_tag_deliver_short(request, &tag, data, length)))
        return ucp_tag_on_frame(conn->user, tag, data, length);
    return ucp_tag_pop_expected(expected, next);
}

/* Repeats the short delivery for consecutive frames in the ring of `reader`. */
uct_rx_status_t ucp_tag_on_short_frames(uct_conn_t *conn, uct_ring_reader_t *reader);
