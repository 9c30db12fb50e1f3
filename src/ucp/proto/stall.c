#include <ucp/proto/stall.h>

/* A peer that makes progress calls sends frames far more often than this. */
constexpr uint64_t STALL_TIME = 5 * UCS_USEC;

/* `now` may be an old reading of the clock, so a stall is timed from the first new reading. */
static bool is_stalled(ucp_rndv_state_t *rndv, uint64_t now)
{
    if (rndv->activity_count != rndv->last_activity_count) {
        rndv->last_activity_count = rndv->activity_count;
        rndv->last_activity_time = now;
        rndv->stalled_since = 0;
    } else if (!rndv->stalled_since && now != rndv->last_activity_time) {
        rndv->stalled_since = now;
    }
    return rndv->is_sender_stalled ||
           (rndv->stalled_since && now - rndv->stalled_since >= STALL_TIME);
}

/* Calls one handler at most, because the user's callbacks may change the lists. */
static unsigned poll_stalls(ucs_poller_t *poller)
{
    ucp_worker_t *worker = ucs_container_of(poller, ucp_worker_t, stall_poller);

    ucs_list_for_each(ucp_rndv_state_t, rndv, &worker->stall_peers, stall_peer_link) {
        if (!is_stalled(rndv, worker->loop.now))
            continue;
        ucp_request_t *request = ucs_list_first(&rndv->stall_recvs, ucp_request_t, recv.stall_link);
        ucs_list_remove(&rndv->stall_peer_link);
        ucs_list_append(&worker->stall_peers, &rndv->stall_peer_link);
        request->recv.on_stall(request);
        return 1;
    }
    return 0;
}

void ucp_stall_add(ucp_request_t *request, void (*on_stall)(ucp_request_t *))
{
    ucp_rndv_state_t *rndv = &request->lane->peer->rndv;
    ucp_worker_t *worker = request->worker;

    if (ucs_list_is_empty(&rndv->stall_recvs)) {
        rndv->activity_count++; /* restarts the timing of a stall */
        ucs_list_append(&worker->stall_peers, &rndv->stall_peer_link);
        worker->stall_poller.poll = poll_stalls;
        ucs_poller_start(&worker->loop, &worker->stall_poller);
    }
    request->recv.on_stall = on_stall;
    ucs_list_append(&rndv->stall_recvs, &request->recv.stall_link);
}

void ucp_stall_remove(ucp_request_t *request)
{
    ucp_rndv_state_t *rndv = &request->lane->peer->rndv;
    ucp_worker_t *worker = request->worker;

    if (ucs_list_is_empty(&request->recv.stall_link))
        return;
    ucs_list_detach(&request->recv.stall_link);
    if (!ucs_list_is_empty(&rndv->stall_recvs))
        return;
    ucs_list_remove(&rndv->stall_peer_link);
    if (ucs_list_is_empty(&worker->stall_peers))
        ucs_poller_stop(&worker->loop, &worker->stall_poller);
}
