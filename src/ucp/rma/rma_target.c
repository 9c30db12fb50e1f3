/* Passes a peer's RMA frames to the software target. A multi-frame transfer gets a request. */
#include <ucp/dt/dt_staging.h>
#include <ucp/dt/strided.h>
#include <ucp/proto/recv.h>
#include <ucp/proto/send.h>
#include <ucp/rma/rma.h>
#include <uct/rma/target.h>

#include <stdckdint.h>

/* Keeps the error of a rejected write on `lane` for the peer's next flush. */
static uct_rx_status_t reject_write(ucp_lane_t *lane)
{
    lane->peer->rma.target_error = UCT_ERR_STALE_KEY;
    return UCT_RX_OK;
}

/* Initializes `iter` on `range`. After UCS_OK, the caller must call uct_region_leave. */
static ucs_status_t enter_range(ucp_worker_t *worker, const uct_rma_get_t *range, unsigned access,
                                ucp_dt_iter_t *iter)
{
    uct_region_reader_t *reader = &worker->region_reader;
    char *buffer =
        uct_rma_target_enter(reader, range->key, range->offset,
                             ucp_strided_get_span(range->datatype, range->length), access);
    if (!buffer)
        return UCT_ERR_STALE_KEY;

    ucp_dt_iter_init_strided(iter, buffer, range->length, range->datatype);
    if (!reader->region->gpu || ucp_gpu_adopt(iter, reader->region->gpu, true) == UCS_OK)
        return UCS_OK;
    uct_region_leave(reader);
    return UCS_ERR_NO_MEMORY;
}

/* Creates a request whose buffer is `range`. The request enters the region for each frame. */
static ucs_status_t new_region_request(ucp_worker_t *worker, const uct_rma_get_t *range,
                                       unsigned access, ucp_request_t **request_p)
{
    ucp_request_t *request = ucp_request_new_internal(worker);
    ucs_status_t status =
        request ? enter_range(worker, range, access, &request->dt_iter) : UCS_ERR_NO_MEMORY;
    if (status != UCS_OK) {
        if (request)
            ucp_request_complete(request, status);
        return status;
    }

    uct_region_leave(&worker->region_reader);
    request->flags |= UCP_REQUEST_IN_REGION;
    if (!ucp_dt_iter_is_host_contig(&request->dt_iter))
        request->flags |= UCP_REQUEST_NEEDS_PACK;
    request->op.region_key = range->key;
    *request_p = request;
    return UCS_OK;
}

static uct_rma_get_t parse_put_range(uint64_t imm, const void *header, size_t length)
{
    size_t header_length = ucp_rma_get_put_header_length(imm);
    uct_rma_strided_put_t put = {};

    memcpy((char *)(&put + 1) - header_length, header, header_length);
    return (uct_rma_get_t){.key = put.key,
                           .offset = imm & ~UCT_RMA_PUT_STRIDED,
                           .length = length,
                           .datatype = put.datatype};
}

/* A put in one frame that is strided, is for GPU memory, or must be rejected. */
static UCS_F_NOINLINE uct_rx_status_t unpack_put(ucp_lane_t *lane, uint64_t imm, char *payload,
                                                 size_t length)
{
    ucp_dt_iter_t iter;

    if (ckd_sub(&length, length, ucp_rma_get_put_header_length(imm)))
        return UCT_RX_PROTO_ERROR;
    uct_rma_get_t range = parse_put_range(imm, payload + length, length);
    ucs_status_t status = enter_range(lane->worker, &range, UCT_ACCESS_REMOTE_WRITE, &iter);
    if (status != UCS_OK)
        return status == UCS_ERR_NO_MEMORY ? UCT_RX_AGAIN : reject_write(lane);

    status = ucp_dt_iter_unpack(&iter, payload, length);
    status = ucs_first_error(status, ucp_dt_iter_finish(&iter));
    uct_region_leave(&lane->worker->region_reader);
    /* A GPU error closes the connection, so that no later signal reports the lost data. */
    return status == UCS_OK ? UCT_RX_OK : UCT_RX_PROTO_ERROR;
}

uct_rx_status_t ucp_rma_on_put(ucp_lane_t *lane, uint64_t imm, void *payload, size_t length)
{
    if (ucs_likely(uct_rma_target_put(&lane->worker->region_reader, imm, payload, length)))
        return UCT_RX_OK;
    return unpack_put(lane, imm, payload, length);
}

static void complete_put(ucp_request_t *request, ucs_status_t status)
{
    if (status == UCT_ERR_STALE_KEY)
        reject_write(request->lane);
}

uct_rx_status_t ucp_rma_on_msg_start(ucp_lane_t *lane, const ucp_msg_info_t *msg_info)
{
    ucp_request_t *request;

    if (msg_info->hdr.id || msg_info->header_length != ucp_rma_get_put_header_length(msg_info->imm))
        return UCT_RX_PROTO_ERROR;
    uct_rma_get_t range = parse_put_range(msg_info->imm, msg_info->header, msg_info->hdr.length);
    ucs_status_t status =
        new_region_request(lane->worker, &range, UCT_ACCESS_REMOTE_WRITE, &request);
    if (status != UCS_OK)
        return status == UCS_ERR_NO_MEMORY ? UCT_RX_AGAIN : reject_write(lane);

    ucp_request_set_internal_callback(request, complete_put, nullptr);
    ucp_recv_start_eager(request, lane, range.length);
    return UCT_RX_OK;
}

uct_rx_status_t ucp_rma_on_get(ucp_lane_t *lane, uint64_t id, void *payload, size_t length)
{
    uct_conn_t *conn = lane->conn;
    uct_rma_get_t get;

    if (!uct_rma_target_parse_get(payload, length, &get) || !id)
        return UCT_RX_PROTO_ERROR;
    if (!get.datatype && get.length <= conn->sizes.fragment &&
        uct_rma_target_get(&lane->worker->region_reader, &get, get.length, conn, UCT_FRAME_DATA,
                           id) == UCS_OK)
        return UCT_RX_OK;

    ucp_request_t *request;
    ucs_status_t status = new_region_request(lane->worker, &get, UCT_ACCESS_REMOTE_READ, &request);
    if (status == UCS_ERR_NO_MEMORY)
        return UCT_RX_AGAIN;
    if (status != UCS_OK) {
        ucp_lane_send_ack(lane, id, status);
        return UCT_RX_OK;
    }
    ucp_transfer_init(request, lane, &ucp_get_reply_proto);
    request->remote_id = id;
    ucp_transfer_move(request, UCP_QUEUE_BULK);
    return UCT_RX_OK;
}

/* Gets wait in the order of the positions in their ids and are dropped in that order, so the search
 * is short. */
uct_rx_status_t ucp_rma_on_get_cancel(ucp_lane_t *lane, uint64_t id, void *, size_t)
{
    if (!id)
        return UCT_RX_PROTO_ERROR;
    ucs_list_for_each(ucp_request_t, request, &lane->queues[UCP_QUEUE_BULK], link) {
        if (request->proto != &ucp_get_reply_proto ||
            uct_data_imm_get_offset(request->remote_id, id) >
                uct_data_imm_get_offset(id, request->remote_id))
            continue;
        if (request->remote_id == id)
            ucp_transfer_complete(request, UCS_OK);
        break;
    }
    ucp_lane_send_ack(lane, id, UCS_ERR_CANCELED);
    return UCT_RX_OK;
}

static inline void send_result(ucp_lane_t *lane, uct_rma_result_t result)
{
    ucp_lane_send_ctrl(lane, UCP_FRAME_RESULT, result.value, &result.status,
                       uct_rma_get_result_size(&result));
}

uct_rx_status_t ucp_rma_on_atomic(ucp_lane_t *lane, uint64_t raw_imm, void *payload, size_t length)
{
    uct_rma_atomic_imm_t imm = {.imm = raw_imm};
    uct_rma_result_t result;

    if (!uct_rma_target_atomic(&lane->worker->region_reader, imm, payload, length,
                               UCT_ACCESS_REMOTE_WRITE | (imm.fetch ? UCT_ACCESS_REMOTE_READ : 0),
                               &result, &lane->peer->rma.target_error))
        return UCT_RX_PROTO_ERROR;
    if (imm.fetch)
        send_result(lane, result);
    return UCT_RX_OK;
}

uct_rx_status_t ucp_rma_on_put_signal(ucp_lane_t *lane, uint64_t offset, void *payload,
                                      size_t length)
{
    uct_rma_put_signal_t header;

    if (ckd_sub(&length, length, sizeof(header)))
        return UCT_RX_PROTO_ERROR;
    memcpy(&header, (char *)payload + length, sizeof(header));

    uct_rx_status_t rx_status =
        length > 0 ? ucp_rma_on_put(lane, offset, payload, length + sizeof(header.put_key))
                   : UCT_RX_OK;
    if (rx_status != UCT_RX_OK)
        return rx_status;

    /* A key never becomes valid again, so if it passes now, the put was not rejected. */
    uct_region_reader_t *reader = &lane->worker->region_reader;
    if (!uct_rma_target_enter(reader, header.put_key, offset, ucs_max(length, 1),
                              UCT_ACCESS_REMOTE_WRITE))
        return reject_write(lane);
    uct_region_leave(reader);
    return ucp_rma_on_atomic(lane, header.imm.imm,
                             &(uct_rma_atomic_t){.key = header.key, .operand = header.operand},
                             offsetof(uct_rma_atomic_t, compare));
}

uct_rx_status_t ucp_rma_on_flush(ucp_lane_t *lane, uint64_t, void *, size_t)
{
    send_result(lane, uct_rma_target_flush(&lane->peer->rma.target_error));
    return UCT_RX_OK;
}
