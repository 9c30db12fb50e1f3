/* The rendezvous scheme for any lane and buffer: the sender sends UCT_FRAME_DATA fragments. */
#include <ucp/proto/rndv_scheme.h>

static const ucp_proto_t send_proto = {.name = "send/rndv/pipeline",
                                       .progress = ucp_send_progress_data,
                                       .abort = ucp_transfer_abort_remote,
                                       .cleanup = ucp_rndv_cleanup_send,
                                       .on_ack = ucp_transfer_complete};

static bool start_recv(ucp_request_t *request, const ucp_msg_info_t *)
{
    ucp_rndv_send_rtr(request, &(ucp_rtr_t){.scheme = UCP_RNDV_PIPELINE});
    return true;
}

static uct_rx_status_t handle_rtr(ucp_request_t *request, const ucp_rtr_t *)
{
    request->proto = &send_proto;
    ucp_transfer_move(request, UCP_QUEUE_BULK);
    return UCT_RX_OK;
}

const ucp_rndv_scheme_t ucp_rndv_pipeline = {
    .start_recv = start_recv, .on_rtr = handle_rtr, .rtr_size = UCP_RTR_MIN_SIZE};
