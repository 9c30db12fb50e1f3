/* Completes tagged rendezvous sends that have no receive, as UCX does up to a few hundred KiB.
 *
 * The receiver fetches the data of an RTS with UCP_RTS_BUFFERABLE into an rdesc, but only after a
 * delay, so that a receive that is posted in time gets the data with no extra copy. */
#include <ucp/tag/tag.h>

/* The data is fetched once no long message has arrived from the peer for IDLE_DELAY, which is about
 * the cost of the extra copy. With a busy peer, for which receives are likely to follow, the delay
 * is up to MAX_DELAY. */
constexpr uint64_t IDLE_DELAY = 50 * UCS_USEC;
constexpr uint64_t MAX_DELAY = 100 * UCS_MSEC;
constexpr uint64_t NO_MEMORY_DELAY = UCS_MSEC;

/* Replaces `rts` in its entry with an rdesc that receives the data. False if out of memory. */
static bool fetch_data(ucp_rdesc_t *rts)
{
    ucp_unexpected_entry_t *entry = rts->entry;
    ucp_rdesc_t *rdesc;

    if (!ucp_worker_can_buffer_unexpected(rts->worker))
        return false;
    if (!ucp_rdesc_claim(rts)) {
        ucp_tag_drop_cancelled(rts->worker, entry);
        return true;
    }
    if (ucp_rdesc_start_recv(rts->lane, &rts->msg_info, UCS_CACHE_LINE, nullptr, &rdesc) !=
        UCT_RX_OK)
        return false;
    *(ucp_rdesc_t **)entry->payload = rdesc;
    rdesc->entry = entry;
    ucp_rdesc_remove_rts(rts);
    ucp_rdesc_release(rts);
    return true;
}

static void start_timer(ucp_peer_t *peer, uint64_t delay)
{
    peer->rndv.buffering.has_recv_completed = false;
    ucs_timer_start(&peer->worker->loop, &peer->rndv.buffering.timer, delay);
}

static unsigned fetch_oldest(ucs_timer_t *timer)
{
    ucp_peer_t *peer = ucs_container_of(timer, ucp_peer_t, rndv.buffering.timer);
    ucs_list_t *rts_rdescs = &peer->rndv.buffering.rts_rdescs;

    if (ucs_list_is_empty(rts_rdescs))
        return 0;

    ucp_rdesc_t *rts = ucs_list_first(rts_rdescs, ucp_rdesc_t, buffering_link);
    bool is_idle = peer->rndv.buffering.recv_count == 0 && !peer->rndv.buffering.has_recv_completed;
    bool is_due = is_idle || peer->worker->loop.now >= rts->buffering_deadline;
    bool is_fetched = is_due && fetch_data(rts);
    if (!ucs_list_is_empty(rts_rdescs))
        start_timer(peer, is_due && !is_fetched ? NO_MEMORY_DELAY : IDLE_DELAY);
    return is_fetched;
}

void ucp_tag_schedule_buffering(ucp_rdesc_t *rts)
{
    ucp_peer_t *peer = rts->lane->peer;

    peer->rndv.buffering.timer.expired = fetch_oldest;
    if (ucs_list_is_empty(&peer->rndv.buffering.rts_rdescs))
        start_timer(peer, IDLE_DELAY);
    rts->buffering_deadline = ucs_now() + MAX_DELAY;
    ucs_list_append(&peer->rndv.buffering.rts_rdescs, &rts->buffering_link);
}
