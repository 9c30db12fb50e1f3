/* Active messages. */
#include <ucs/debug/log.h>
#include <ucs/profile/profile.h>
#include <uct/iface/iface_ep.h>

static ucs_status_t reject_id(unsigned id)
{
    return ucs_fail(UCS_ERR_INVALID_PARAM, "active message id %u is too high; use one below %lu",
                    id, UCT_AM_ID_MAX);
}

static ucs_status_t reject_length(size_t length)
{
    return ucs_fail(UCS_ERR_INVALID_PARAM,
                    "active message length %zu, header included, exceeds %zu", length,
                    UCT_MAX_COPY);
}

ucs_status_t uct_iface_set_am_handler(uct_iface_h iface, uint8_t id, uct_am_callback_t cb,
                                      void *arg, uint32_t)
{
    UCT_LOCK_WORKER(iface);
    if (id >= UCT_AM_ID_MAX)
        return reject_id(id);
    uct_get_base_iface(iface)->handlers[id] = (uct_am_handler_t){.callback = cb, .arg = arg};
    return UCS_OK;
}

ucs_status_t uct_iface_set_am_tracer(uct_iface_h iface, uct_am_tracer_t tracer, void *arg)
{
    UCT_LOCK_WORKER(iface);
    uct_get_base_iface(iface)->tracer = tracer;
    uct_get_base_iface(iface)->tracer_arg = arg;
    return UCS_OK;
}

static void trace_message(const uct_base_iface_t *iface, uct_am_trace_type_t type, unsigned id,
                          const void *message, size_t length)
{
    char text[256] = "";

    if (!iface->tracer || !ucs_log_is_enabled(UCS_LOG_LEVEL_TRACE_DATA))
        return;
    iface->tracer(iface->tracer_arg, type, id, message, length, text, sizeof(text) - 1);
    ucs_trace_data("%s: message %u: %s", iface->name, id, text);
}

/* For a message whose `id` has no handler, or whose `ep` is instrumented. */
static UCS_F_NOINLINE void deliver_message_slow(uct_base_ep_t *ep, unsigned id, void *message,
                                                size_t length)
{
    uct_base_iface_t *iface = uct_ep_get_iface(ep);
    const uct_am_handler_t *handler = &iface->handlers[id];

    trace_message(iface, handler->callback ? UCT_AM_TRACE_TYPE_RECV : UCT_AM_TRACE_TYPE_RECV_DROP,
                  id, message, length);
    if (!handler->callback) {
        ucs_warn("%s dropped a message from %s, since id %u has no handler; set one with "
                 "uct_iface_set_am_handler",
                 iface->name, ep->conn->peer.name, id);
        return;
    }
    ucs_stats_update(&iface->stats, iface->name, UCS_OP_AM_RECV, length);
    uint64_t start = ucs_profile_begin();
    handler->callback(handler->arg, message, length, 0);
    ucs_profile_end("uct_am_handler", start, length);
}

static inline uct_rx_status_t deliver_message(uct_base_ep_t *ep, unsigned id, void *message,
                                              size_t length)
{
    const uct_am_handler_t *handler = &uct_ep_get_iface(ep)->handlers[id];

    if (ucs_likely(handler->callback && !ep->is_instrumented))
        handler->callback(handler->arg, message, length, 0);
    else
        deliver_message_slow(ep, id, message, length);
    return UCT_RX_OK;
}

uct_rx_status_t uct_ep_on_frame(uct_conn_t *conn, unsigned type, uint64_t imm, void *payload,
                                size_t length)
{
    uct_base_ep_t *ep = conn->user;

    if (type < UCT_FRAME_AM_WHOLE && ucs_likely(length <= UCT_MAX_SPLIT)) {
        uint64_t *message = uct_ep_get_iface(ep)->message;
        message[0] = imm;
        ucs_copy(message + 1, payload, length);
        return deliver_message(ep, type, message, sizeof(imm) + length);
    }
    if (type - UCT_FRAME_AM_WHOLE < UCT_AM_ID_MAX)
        return deliver_message(ep, type - UCT_FRAME_AM_WHOLE, payload, length);
    return uct_ep_on_other_frame(ep, type, imm, payload, length);
}

static inline ucs_status_t reserve_message(uct_base_ep_t *ep, unsigned id, size_t length,
                                           char **message_p)
{
    if (ucs_unlikely(id >= UCT_AM_ID_MAX))
        return reject_id(id);
    if (ucs_unlikely(length > UCT_MAX_COPY))
        return reject_length(length);
    if (ucs_unlikely(!ep->can_send))
        return uct_ep_get_send_error(ep);
    return (*message_p = ep->conn->ops.reserve(ep->conn, length)) ? UCS_OK : UCS_ERR_NO_RESOURCE;
}

static inline void commit_message(uct_base_ep_t *ep, unsigned id, const char *message,
                                  size_t length)
{
    if (ucs_unlikely(ep->is_instrumented)) {
        uct_ep_update_stats(ep, UCS_OP_AM_SEND, length, UCS_OK);
        trace_message(uct_ep_get_iface(ep), UCT_AM_TRACE_TYPE_SEND, id, message, length);
    }
    ep->conn->ops.commit(ep->conn, UCT_FRAME_AM_WHOLE + id, 0, length);
}

/* Copies `header` and `iov` into the connection, so the call completes at once. */
static ucs_status_t send_zcopy(uct_ep_h super, uint8_t id, const void *header,
                               unsigned header_length, const uct_iov_t *iov, size_t count, unsigned,
                               uct_completion_t *)
{
    uct_base_ep_t *ep = uct_get_base_ep(super);
    size_t length;
    char *message = nullptr;

    ucs_status_t status = uct_iov_get_length(iov, count, &length);
    if (status != UCS_OK ||
        (status = reserve_message(ep, id, header_length + length, &message)) != UCS_OK)
        return status;
    ucs_copy(message, header, header_length);
    uct_iov_gather(&(uct_iov_iter_t){.entry = iov}, message + header_length, length);
    commit_message(ep, id, message, header_length + length);
    return UCS_OK;
}

static ucs_status_t send_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov, size_t count)
{
    return send_zcopy(ep, id, nullptr, 0, iov, count, 0, nullptr);
}

static UCS_F_NOINLINE ucs_status_t send_short_whole(uct_ep_h ep, uint8_t id, uint64_t header,
                                                    const void *payload, unsigned length)
{
    uct_iov_t iov = {.buffer = (void *)payload, .length = length, .count = 1};
    return send_zcopy(ep, id, &header, sizeof(header), &iov, 1, 0, nullptr);
}

static ucs_status_t send_short(uct_ep_h super, uint8_t id, uint64_t header, const void *payload,
                               unsigned length)
{
    uct_base_ep_t *ep = uct_get_base_ep(super);

    if (ucs_unlikely(length >= ep->short_limit || id >= UCT_AM_ID_MAX))
        return send_short_whole(super, id, header, payload, length);
    return uct_ep_send(ep, UCT_FRAME_AM_SPLIT + id, header, payload, length);
}

static ssize_t send_bcopy(uct_ep_h super, uint8_t id, uct_pack_callback_t pack, void *arg, unsigned)
{
    uct_base_ep_t *ep = uct_get_base_ep(super);
    char *message = nullptr;

    ucs_status_t status = reserve_message(ep, id, UCT_MAX_COPY, &message);
    if (ucs_unlikely(status != UCS_OK))
        return status;

    size_t length = pack(message, arg);
    if (ucs_unlikely(length > UCT_MAX_COPY))
        return reject_length(length);
    commit_message(ep, id, message, length);
    return (ssize_t)length;
}

void uct_am_fill_ops(uct_iface_ops_t *ops)
{
    ops->ep_am_short = send_short;
    ops->ep_am_short_iov = send_short_iov;
    ops->ep_am_bcopy = send_bcopy;
    ops->ep_am_zcopy = send_zcopy;
}
