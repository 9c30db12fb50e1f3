/* Software RMA: sends the frames of puts and gets, passes a peer's frames to uct/rma/target.h, and
 * sends and receives the replies. */
#include <ucs/debug/log.h>
#include <uct/iface/iface_ep.h>

/* Returns the maximum data length of one PUT or CHUNK frame on `conn`. */
static size_t get_chunk_size(const uct_conn_t *conn)
{
    return ucs_max(conn->sizes.fragment - 2 * sizeof(uint64_t), UCT_MAX_COPY);
}

static bool send_put(uct_base_ep_t *ep, uct_op_t *op)
{
    for (uct_rma_get_t *range = &op->range; range->length > 0;) {
        size_t length = ucs_min(range->length, get_chunk_size(ep->conn));
        char *data = ep->conn->ops.reserve(ep->conn, length + sizeof(range->key));
        if (!data)
            return false;
        uct_iov_gather(&op->iter, data, length);
        uct_ep_commit_put(ep, data, length, range->key, range->offset);
        range->offset += length;
        range->length -= length;
    }
    return true;
}

ucs_status_t uct_op_start_sw(uct_op_t *op, bool is_get, const uct_key_t *key, uint64_t address,
                             size_t length)
{
    op->range =
        (uct_rma_get_t){.key = key->key, .offset = address - key->address, .length = length};
    if (is_get)
        return uct_op_await(op, op->ep->op_count > UCT_MAX_OUTSTANDING
                                    ? UCS_ERR_NO_RESOURCE
                                    : uct_ep_send(op->ep, UCT_FRAME_GET, 0, &op->range,
                                                  uct_rma_get_request_size(0)));
    op->awaits = UCT_AWAIT_NOTHING;
    op->send = send_put;
    return uct_op_start(op);
}

static uct_rx_status_t handle_chunk(uct_base_ep_t *ep, uct_op_t *op, const void *data,
                                    size_t length)
{
    if (op->awaits != UCT_AWAIT_TRANSFER || length > op->range.length ||
        (op->unpack && length != op->range.length))
        return UCT_RX_PROTO_ERROR;

    if (op->unpack)
        op->unpack(op->unpack_arg, data, length);
    else
        uct_iov_scatter(&op->iter, data, length);
    if (ep->status == UCS_OK && (op->range.length -= length) == 0) /* `unpack` may cancel `op` */
        uct_op_complete(op, UCS_OK);
    return UCT_RX_OK;
}

/* Handles a CHUNK or a RESULT. The peer has all frames before the request that it replies to, so
 * earlier flushes complete first. */
static uct_rx_status_t handle_reply(uct_base_ep_t *ep, unsigned type, uint64_t value,
                                    const void *payload, size_t length)
{
    uct_op_t *op = uct_ep_complete_flushes(ep, UINT64_MAX, &(unsigned){});

    if (ep->status != UCS_OK) /* canceled */
        return UCT_RX_OK;
    if (!op || ep->conn->rma_ops)
        return UCT_RX_PROTO_ERROR;
    if (type == UCT_FRAME_CHUNK)
        return handle_chunk(ep, op, payload, length);

    if (length > 0) /* the range and access flags were checked before sending */
        ucs_error("%s rejected an access because the key is stale; get a new key from that peer",
                  ep->conn->peer.name);
    else if (op->awaits == UCT_AWAIT_VALUE)
        ucs_word_write(op->unpack_arg, op->unpack_length, value);
    else if (op->awaits == UCT_AWAIT_TRANSFER)
        return UCT_RX_PROTO_ERROR;
    uct_op_complete(op, length > 0 ? UCT_ERR_STALE_KEY : UCS_OK);
    return UCT_RX_OK;
}

static bool send_result(uct_base_ep_t *ep, uct_op_t *op)
{
    return uct_ep_send(ep, UCT_FRAME_RESULT, op->result.value, &op->result.status,
                       uct_rma_get_result_size(&op->result)) == UCS_OK;
}

/* Sends the data of op->range, or a RESULT with the error. The region is entered once for each
 * frame, so deregistration never waits for a peer. */
static bool send_chunks(uct_base_ep_t *ep, uct_op_t *op)
{
    ucs_status_t status = UCS_OK;

    while (status == UCS_OK && op->range.length > 0)
        status = uct_rma_target_get(&uct_ep_get_iface(ep)->region_reader, &op->range,
                                    get_chunk_size(ep->conn), ep->conn, UCT_FRAME_CHUNK, 0);
    op->result.status = status;
    return status == UCS_OK || (status != UCS_ERR_NO_RESOURCE && send_result(ep, op));
}

/* Executes a GET, an ATOMIC or a FLUSH, and starts the reply, if there is one. */
static uct_rx_status_t handle_request(uct_base_ep_t *ep, unsigned type, uct_rma_atomic_imm_t imm,
                                      const void *payload, size_t length)
{
    uct_op_t *reply = nullptr;
    uct_rma_result_t result = {};
    bool is_valid = true;

    /* A peer that observes UCT_MAX_OUTSTANDING does not reach this limit. */
    if ((type != UCT_FRAME_ATOMIC || imm.fetch) &&
        (ep->op_count >= 4 * UCT_MAX_OUTSTANDING ||
         !(reply = uct_op_create(ep, UCT_AWAIT_NOTHING, nullptr))))
        return UCT_RX_AGAIN;

    if (type == UCT_FRAME_GET)
        is_valid = uct_rma_target_parse_get(payload, length, &reply->range) &&
                   reply->range.length > 0 && !reply->range.datatype;
    else if (type == UCT_FRAME_FLUSH)
        result = uct_rma_target_flush(&ep->deferred_error);
    else
        is_valid = uct_rma_target_atomic(&uct_ep_get_iface(ep)->region_reader, imm, payload, length,
                                         UCT_ACCESS_REMOTE_ATOMIC, &result, &ep->deferred_error);
    if (reply && is_valid) {
        reply->result = result;
        reply->send = type == UCT_FRAME_GET ? send_chunks : send_result;
        uct_op_start(reply);
    } else if (reply) {
        uct_op_free(reply);
    }
    return is_valid ? UCT_RX_OK : UCT_RX_PROTO_ERROR;
}

uct_rx_status_t uct_ep_on_other_frame(uct_base_ep_t *ep, unsigned type, uint64_t imm, void *payload,
                                      size_t length)
{
    switch (type) {
    case UCT_FRAME_PUT:
        if (length < sizeof(uint64_t))
            return UCT_RX_PROTO_ERROR;
        if (!uct_rma_target_put(&uct_ep_get_iface(ep)->region_reader, imm, payload, length))
            ep->deferred_error = UCT_ERR_STALE_KEY;
        return UCT_RX_OK;
    case UCT_FRAME_GET:
    case UCT_FRAME_ATOMIC:
    case UCT_FRAME_FLUSH:
        return handle_request(ep, type, (uct_rma_atomic_imm_t){.imm = imm}, payload, length);
    case UCT_FRAME_CHUNK:
    case UCT_FRAME_RESULT:
        return handle_reply(ep, type, imm, payload, length);
    case UCT_FRAME_PROBE:
        return UCT_RX_OK;
    case UCT_FRAME_LAST:
        if (!ep->is_closing)
            return UCT_RX_PROTO_ERROR;
        uct_ep_release(ep);
        return UCT_RX_OK;
    default:
        return UCT_RX_PROTO_ERROR;
    }
}
