/* Put with signal. The signal is an atomic that is ordered after the put. */
#include <ucp/proto/send.h>
#include <ucp/window/group.h>
#include <ucs/debug/log.h>

/* Returns the header of a signal at `offset` in `rkey`, with no `put_key`. */
static uct_rma_put_signal_t make_signal(const ucp_rkey_t *rkey, size_t offset, ucpx_signal_op_t op,
                                        uint64_t value)
{
    return (uct_rma_put_signal_t){
        .imm = {.op = op == UCPX_SIGNAL_ADD ? UCS_ATOMIC_ADD : UCS_ATOMIC_SWAP,
                .is_64bit = true,
                .offset = offset},
        .key = rkey->key,
        .operand = value};
}

/* Both operations release the put's data to the acquire in ucpx_wait_until. */
static UCS_F_ALWAYS_INLINE void apply_signal(void *target, bool is_add, uint64_t value)
{
    if (is_add)
        ucs_fetch_add((uint64_t *)target, value);
    else
        ucs_store_release((uint64_t *)target, value);
}

/* The put and the signal `child` have the same parent. */
static bool has_put_failed(const ucp_request_t *child)
{
    return ((const ucp_request_t *)child->user_data)->final_status != UCS_OK;
}

static ucs_status_t apply_deferred_signal(ucp_request_t *child)
{
    const uct_rma_put_signal_t *signal = &child->op.signal;

    if (!has_put_failed(child))
        apply_signal(child->direct.rkey->local + signal->imm.offset,
                     signal->imm.op == UCS_ATOMIC_ADD, signal->operand);
    return UCS_OK;
}

static ucs_status_t send_signal(ucp_request_t *child)
{
    const uct_rma_put_signal_t *signal = &child->op.signal;
    uct_rma_atomic_t atomic = {.key = signal->key, .operand = signal->operand};
    uct_conn_t *conn = child->lane->conn;
    ucs_status_t status = UCS_OK;

    if (!has_put_failed(child))
        status = signal->put_key
                     ? uct_conn_send(conn, UCP_FRAME_PUT_SIGNAL, 0, signal, sizeof(*signal))
                     : uct_conn_send(conn, UCP_FRAME_ATOMIC, signal->imm.imm, &atomic,
                                     offsetof(uct_rma_atomic_t, compare));
    if (status == UCS_ERR_NO_RESOURCE)
        return status;
    ucp_transfer_complete_on_tx(child, status);
    return UCS_OK;
}

/* A flush waits for the user's signals, but not for writes to a control window. */
static ucs_status_t send_user_signal(ucp_request_t *child)
{
    ucp_rma_record_sw_write(child->lane);
    return send_signal(child);
}

static const ucp_proto_t control_proto = {.name = "signal/control", .progress = send_signal};
static const ucp_proto_t signal_proto = {.name = "signal", .progress = send_user_signal};

/* Applies `signal`, or starts it as a child of `parent`. Releases the caller's reference to
 * `parent`. */
static void start_signal(ucp_request_t *parent, ucp_ep_t *ep, ucp_rkey_t *rkey,
                         const uct_rma_put_signal_t *signal, const ucp_proto_t *proto)
{
    bool is_direct = rkey->direct_write > 0 && !signal->put_key;
    bool is_put_pending = parent->parent_refcount > 1;
    ucp_request_t *child;

    if (ep->lane->status != UCS_OK) {
        ucp_rma_release_parent(parent, ep->lane->status);
        return;
    }
    if (is_direct && !is_put_pending && !(ep->peer->rma.order_flags & ~UCP_RMA_ORDER_ALWAYS)) {
        apply_signal(rkey->local + signal->imm.offset, signal->imm.op == UCS_ATOMIC_ADD,
                     signal->operand);
    } else if ((child = ucp_rma_new_child(parent))) {
        child->op.signal = *signal;
        if (proto == &signal_proto) /* later signals and atomics must not overtake this one */
            ucp_rma_add_order_flags(ep->peer, UCP_RMA_ORDER_ATOMICS);
        if (is_direct)
            ucp_rma_defer(child, ep, rkey, apply_deferred_signal);
        else
            ucp_transfer_start(child, ep, proto);
    }
    ucp_rma_release_parent(parent, UCS_OK);
}

ucs_status_ptr_t ucp_member_write_control(const ucp_member_t *member, size_t offset, uint64_t value)
{
    static const ucp_request_param_t param = {};
    ucp_rkey_t *rkey = member->keys[UCP_WINDOW_CONTROL];
    uct_rma_put_signal_t signal = make_signal(rkey, offset, UCPX_SIGNAL_SET, value);

    UCP_WORKER_LOCK_SCOPE(member->ep->worker);
    ucp_request_t *parent = ucp_request_new(member->ep->worker, &param, 0);
    if (!parent)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    parent->parent_refcount = 1;
    start_signal(parent, member->ep, rkey, &signal, &control_proto);
    return ucp_request_return(parent, &param, UCP_REQUEST_CB_SEND);
}

static ucs_status_ptr_t start_put_signal(ucp_ep_t *ep, const void *buffer, size_t count,
                                         ucp_rkey_t *rkey, size_t offset, ucp_rkey_t *signal_rkey,
                                         uct_rma_put_signal_t *signal,
                                         const ucp_request_param_t *param)
{
    ucp_lane_t *lane = ep->lane;
    size_t length = count;

    if (count > 0 && rkey->length > 0 && !rkey->local)
        signal->put_key = rkey->key; /* the target drops the signal if it rejects the put */
    if (signal->put_key && !signal_rkey->local &&
        ucp_send_is_short(lane, param, UCP_RMA_SLOW_PATH_ATTRS, &length, sizeof(*signal)) &&
        length > 0 &&
        ucs_range_contains(0, rkey->length, offset, length)) { /* one frame for both */
        ucp_rma_record_sw_write(lane);
        ucp_rma_add_order_flags(ep->peer, UCP_RMA_ORDER_ATOMICS);
        ucs_status_t status = ucp_send_frame(lane->conn, UCP_FRAME_PUT_SIGNAL, offset, buffer,
                                             length, signal, sizeof(*signal));
        if (!UCS_STATUS_IS_ERR(status))
            return status == UCS_OK ? nullptr : ucp_send_wait_tx(ep, param);
    }

    /* With FORCE_IMM_CMPL the call returns no request, so an internal one sends the signal. */
    bool is_forced = param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    ucp_request_t *parent = is_forced ? ucp_request_new_internal(ep->worker)
                                      : ucp_request_new(ep->worker, param, param->op_attr_mask);
    if (!parent)
        return ucp_request_reject(param, UCS_ERR_NO_MEMORY);

    parent->parent_refcount = 1;
    ucs_status_t status =
        count ? ucp_rma_put_as_child(parent, ep, buffer, count, rkey->address + offset, rkey, param)
              : UCS_OK;
    if (UCS_STATUS_IS_ERR(status))
        return ucp_request_abort_unstarted(parent, param, status);
    start_signal(parent, ep, signal_rkey, signal, &signal_proto);
    return is_forced ? ucp_request_return_status(ep->worker, param, lane->status)
                     : ucp_request_return(parent, param, UCP_REQUEST_CB_SEND);
}

static UCS_F_NOINLINE ucs_status_ptr_t put_signal_slow(ucp_group_t *group, unsigned rank,
                                                       const void *buffer, size_t count,
                                                       ucpx_addr_t address,
                                                       ucpx_addr_t signal_address,
                                                       ucpx_signal_op_t op, uint64_t value,
                                                       const ucp_request_param_t *param)
{
    const char *function = "ucpx_put_signal_nbx";
    ucs_status_t status = ucp_group_check_signal(group, function, rank, signal_address);

    if (count == 0)
        address = signal_address;
    if (status == UCS_OK && (unsigned)op > UCPX_SIGNAL_ADD)
        status = ucs_fail(UCS_ERR_INVALID_PARAM, "%s: `op` %u is not UCPX_SIGNAL_SET or _ADD",
                          function, op);
    if (status != UCS_OK ||
        (status = ucp_group_check_range(group, function, rank, address, 0)) != UCS_OK)
        return ucp_request_reject(param, status);

    const ucp_member_t *member = &group->members[rank];
    ucpx_addr_fields_t data = ucpx_addr_decode(address), fields = ucpx_addr_decode(signal_address);
    ucp_rkey_t *signal_rkey = member->keys[fields.window];
    uct_rma_put_signal_t signal = make_signal(signal_rkey, fields.offset, op, value);

    UCP_WORKER_LOCK_SCOPE(group->worker);
    return start_put_signal(member->ep, buffer, count, member->keys[data.window], data.offset,
                            signal_rkey, &signal, param);
}

ucs_status_ptr_t ucpx_put_signal_nbx(ucpx_group_h group, unsigned rank, const void *buffer,
                                     size_t count, ucpx_addr_t address, ucpx_addr_t signal,
                                     ucpx_signal_op_t op, uint64_t value,
                                     const ucp_request_param_t *param)
{
    void *signal_target = ucpx_context_pointer(group->context, rank, signal, sizeof(uint64_t));
    void *target = nullptr;
    size_t length = count;

    if (ucs_unlikely(
            !signal_target || signal % sizeof(uint64_t) || (unsigned)op > UCPX_SIGNAL_ADD ||
            ucp_rma_get_order_flags(group->members[rank].ep->peer) ||
            !ucp_dt_is_contig_host(param, param->op_attr_mask, UCP_RMA_SLOW_PATH_ATTRS, &length) ||
            (length && !(target = ucpx_context_pointer(group->context, rank, address, length)))))
        return put_signal_slow(group, rank, buffer, count, address, signal, op, value, param);

    if (ucs_likely(length <= UCS_COPY_TINY))
        ucs_copy_tiny(target, buffer, length);
    else
        memmove(target, buffer, length);
    apply_signal(signal_target, op == UCPX_SIGNAL_ADD, value);
    return nullptr;
}
