/* Active messages. */
#pragma once

#include <ucp/proto/rdesc.h>

typedef struct ucp_am_handler {
    ucp_am_recv_callback_t callback;
    ucp_am_callback_t legacy_callback; /* of ucp_worker_set_am_handler; gets only complete data */
    void *arg;
    bool persistent; /* the callback may keep the data of any message */
} ucp_am_handler_t;

ucs_status_t ucp_am_set_handler(ucp_worker_t *worker, unsigned id, const ucp_am_handler_t *handler);
void ucp_am_cleanup(ucp_worker_t *worker);

uct_rx_status_t ucp_am_on_frame(ucp_lane_t *lane, uint64_t imm, void *payload, size_t length);
uct_rx_status_t ucp_am_on_msg_start(ucp_lane_t *lane, const ucp_msg_info_t *msg_info);
