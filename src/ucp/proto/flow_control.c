#include <ucp/core/ep.h>
#include <ucp/proto/flow_control.h>

constexpr int64_t EXCESS_QUOTA = 4 * UCS_MIB;
constexpr size_t FRAME_OVERHEAD = 16; /* charged to the quota, so that empty messages count */
constexpr uint64_t CHECK_INTERVAL = UCS_MSEC;

/* Whether the user has yet to receive data that `lane` delivered past the limit. */
static bool has_excess_data(const ucp_lane_t *lane)
{
    ucs_list_for_each(ucp_ep_t, ep, &lane->peer->eps, link) {
        if (ep->stream.has_excess && ucs_list_is_empty(&ep->stream.receives))
            return true;
    }
    return lane->peer->excess_count > 0;
}

/* A peer whose excess was received resumes even if other peers keep the worker past the limit. */
static unsigned check_resume(ucs_timer_t *timer)
{
    ucp_lane_t *lane = ucs_container_of(timer, ucp_lane_t, flow.timer);

    if (!ucp_worker_can_buffer_unexpected(lane->worker) && has_excess_data(lane)) {
        ucs_timer_start(&lane->worker->loop, timer, CHECK_INTERVAL);
        return 0;
    }
    lane->flow.quota_interval = 0;
    ucp_lane_send_ctrl(lane, UCP_FRAME_FLOW, false, nullptr, 0);
    return 1;
}

bool ucp_flow_admit_excess(ucp_lane_t *lane, size_t length)
{
    auto flow = &lane->flow;

    if (flow->quota_interval == 0) {
        ucp_lane_send_ctrl(lane, UCP_FRAME_FLOW, true, nullptr, 0);
        flow->timer.expired = check_resume;
        ucs_timer_start(&lane->worker->loop, &flow->timer, CHECK_INTERVAL);
        flow->quota_interval = CHECK_INTERVAL;
        flow->quota = EXCESS_QUOTA;
    } else if (flow->quota <= 0) {
        if (ucs_now() < flow->next_quota_time)
            return false;
        flow->quota_interval *= 2;
        flow->quota = EXCESS_QUOTA;
    }
    flow->quota -= (int64_t)(length + FRAME_OVERHEAD);
    if (flow->quota <= 0)
        flow->next_quota_time = ucs_now() + flow->quota_interval;
    return true;
}

void ucp_flow_release_message(ucp_peer_t *peer)
{
    if (peer && peer->excess_count > 0)
        peer->excess_count--;
}

uct_rx_status_t ucp_flow_on_frame(ucp_lane_t *lane, uint64_t is_paused, void *, size_t)
{
    ucp_lane_set_paused(lane, is_paused);
    return UCT_RX_OK;
}
