/* The rendezvous scheme for RDMA: the sender's NIC writes the receive buffer, and an ACK follows.
 *
 * The receiver does not read instead, because a send can be cancelled and a matched receive cannot:
 * deregistering a key during an access would fail the whole connection. */
#include <ucp/proto/rndv_scheme.h>
#include <ucp/proto/zcopy.h>

static bool abort_recv(ucp_request_t *request)
{
    ucp_peer_abort(request->lane->peer); /* only a disconnect stops the sender's NIC */
    return false;
}

static void cleanup_recv(ucp_request_t *request)
{
    uct_conn_t *conn = request->lane->conn;

    if (request->lane->status != UCS_OK) /* the sender's NIC may still be writing */
        conn->rma_ops->revoke_writes(conn);
    ucp_zcopy_mem_dereg(&request->recv.mr);
    ucp_recv_data_cleanup(request);
}

static void handle_ack(ucp_request_t *request, ucs_status_t status)
{
    if (status == UCS_OK && (request->flags & UCP_REQUEST_DELIVERY_ACK))
        ucp_transfer_ack_and_complete(request, status);
    else
        ucp_transfer_complete(request, status);
}

static const ucp_proto_t recv_proto = {
    .name = "recv/rndv/rdma", .abort = abort_recv, .cleanup = cleanup_recv, .on_ack = handle_ack};

static const ucp_proto_t send_proto = {.name = "send/rndv/rdma",
                                       .progress = ucp_zcopy_progress,
                                       .abort = ucp_transfer_abort_remote,
                                       .cleanup = ucp_zcopy_cleanup,
                                       .on_ack = ucp_transfer_complete};

static bool is_usable(const ucp_request_t *request)
{
    return request->lane->conn->rma_ops;
}

static bool start_recv(ucp_request_t *request, const ucp_msg_info_t *)
{
    uct_mr_t *mr = &request->recv.mr;

    ucp_zcopy_mem_reg(request, request->info.length,
                      UCT_ACCESS_LOCAL_WRITE | UCT_ACCESS_REMOTE_WRITE, mr);
    if (!mr->domain)
        return false;
    request->proto = &recv_proto;
    ucp_rndv_send_rtr(request, &(ucp_rtr_t){.scheme = UCP_RNDV_RDMA,
                                            .remote_key = mr->remote_key,
                                            .address = (uintptr_t)request->dt_iter.buffer});
    return true;
}

static uct_rx_status_t handle_rtr(ucp_request_t *request, const ucp_rtr_t *rtr)
{
    if (!is_usable(request))
        return UCT_RX_PROTO_ERROR;
    ucp_rndv_cleanup_send(request);
    ucp_zcopy_init(request, rtr->address, rtr->remote_key, false);
    request->proto = &send_proto;
    ucp_transfer_move(request, UCP_QUEUE_BULK);
    return UCT_RX_OK;
}

const ucp_rndv_scheme_t ucp_rndv_rdma = {.is_usable = is_usable,
                                         .start_recv = start_recv,
                                         .on_rtr = handle_rtr,
                                         .rtr_size = UCP_RTR_MIN_SIZE + sizeof(uint64_t)};
