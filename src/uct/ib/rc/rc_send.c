/* Posting frames and RMA operations. Each needs slots in the send queue and the completion queue,
 * and perhaps a credit from the receiver and a registered send buffer. */
#include <ucs/arch/copy.h>
#include <ucs/debug/assert.h>
#include <ucs/debug/log.h>
#include <uct/ib/rc/rc_private.h>

constexpr uint64_t RMA_DRAIN_TIMEOUT = 5 * UCS_SEC;
constexpr int MAX_WR_SLOTS = 4;
constexpr unsigned NEED_CREDIT = 1;
constexpr unsigned NEED_BUFFER = 2;

/* The most slots between two signaled WRs. */
static uint32_t get_signal_interval(const rc_conn_t *conn)
{
    return conn->slot_count / 4;
}

/* While the completion queue is half full, every WR is signaled. Otherwise idle connections, whose
 * last unsignaled WRs never complete, could exhaust cq_space. */
static bool can_skip_signal(const rc_conn_t *conn)
{
    const rc_iface_t *iface = rc_conn_get_iface(conn);
    return conn->head - conn->signaled_end < get_signal_interval(conn) &&
           iface->cq_space > iface->cq_size / 2;
}

static void release_credits(rc_conn_t *conn)
{
    uint32_t unused_count = conn->reserved_end - conn->head;

    conn->reserved_end = conn->head;
    conn->credits += unused_count;
    rc_conn_get_iface(conn)->cq_space += (int)unused_count;
}

/* Reserves credits and space for the frames that the driver's `send` posts with no check. */
static void reserve_credits(rc_conn_t *conn)
{
    if (conn->state != RC_OPEN || conn->is_disconnecting || !can_skip_signal(conn))
        return;

    uint32_t count = ucs_min(ucs_min(conn->credits, conn->slot_count - (conn->head - conn->tail)),
                             get_signal_interval(conn) - (conn->head - conn->signaled_end));
    conn->reserved_end = conn->head + count;
    conn->credits -= count;
    rc_conn_get_iface(conn)->cq_space -= (int)count;
}

void rc_free_buffer(rc_iface_t *iface, char *buffer)
{
    *(char **)buffer = iface->free_buffers;
    iface->free_buffers = buffer;
    iface->free_count++;
    rc_on_resources_released(iface);
}

static void drop_reservation(rc_conn_t *conn)
{
    if (!conn->reservation)
        return;
    rc_free_buffer(rc_conn_get_iface(conn), conn->reservation);
    conn->reservation = nullptr;
    conn->buffer_count--;
}

/* A connection takes at most half of the free buffers, so a stalled peer blocks no other. */
static bool has_resources(rc_conn_t *conn, unsigned needs)
{
    rc_iface_t *iface = rc_conn_get_iface(conn);

    return conn->state == RC_OPEN && conn->head - conn->tail + MAX_WR_SLOTS <= conn->slot_count &&
           iface->cq_space >= MAX_WR_SLOTS && (conn->credits || !(needs & NEED_CREDIT)) &&
           (conn->reservation || conn->buffer_count < iface->free_count ||
            !(needs & NEED_BUFFER)) &&
           (iface->ops.free_list || ucs_pool_grow(&iface->ops));
}

/* With NEED_BUFFER, sets conn->reservation. */
static bool acquire_resources(rc_conn_t *conn, unsigned needs)
{
    rc_iface_t *iface = rc_conn_get_iface(conn);

    release_credits(conn);
    if (!has_resources(conn, needs) && (rc_poll_tx(iface), !has_resources(conn, needs))) {
        iface->is_tx_blocked = true;
        return false;
    }
    if ((needs & NEED_BUFFER) && !conn->reservation) {
        conn->reservation = iface->free_buffers;
        iface->free_buffers = *(char **)conn->reservation;
        iface->free_count--;
        conn->buffer_count++;
    }
    return true;
}

void rc_free_op(rc_conn_t *conn, rc_op_t *op)
{
    if (op->buffer) {
        rc_free_buffer(rc_conn_get_iface(conn), op->buffer);
        conn->buffer_count--;
    }
    ucs_pool_put(&rc_conn_get_iface(conn)->ops, op);
}

static void complete_op(rc_conn_t *conn, ucs_status_t status)
{
    rc_op_t *op = ucs_list_first(&conn->in_flight, rc_op_t, link);

    ucs_list_remove(&op->link);
    rc_conn_get_iface(conn)->signaled_count--;
    if (!op->done) {
        rc_free_op(conn, op);
        return;
    }
    op->status = status;
    ucs_list_append(&conn->completed, &op->link);
    rc_conn_schedule(conn);
}

void rc_abort_ops(rc_conn_t *conn)
{
    release_credits(conn);
    while (!ucs_list_is_empty(&conn->in_flight))
        complete_op(conn, conn->status);
}

/* Follows acquire_resources. With `op_template`, `wr` is signaled and gets an rc_op_t. */
static void post_wr(rc_conn_t *conn, rc_wr_t *wr, const rc_op_t *op_template)
{
    rc_iface_t *iface = rc_conn_get_iface(conn);
    rc_op_t *op = nullptr;

    wr->is_fenced = conn->is_fence_pending;
    wr->is_signaled = op_template || !can_skip_signal(conn);
    if (wr->is_signaled && !(op = ucs_pool_get(&iface->ops))) {
        rc_conn_set_down(conn, UCS_ERR_NO_MEMORY);
        return;
    }

    unsigned slot_count = conn->state == RC_OPEN ? iface->driver->post(conn, wr) : 0;
    conn->reserved_end = conn->head += slot_count;
    conn->is_fence_pending = false;
    ucs_assert(conn->head - conn->tail <= conn->slot_count);
    iface->cq_space -= (int)slot_count;
    if (op) {
        *op = op_template ? *op_template : (rc_op_t){};
        op->end = conn->signaled_end = conn->head;
        if (op->buffer)
            conn->reservation = nullptr;
        iface->signaled_count++;
        ucs_list_append(&conn->in_flight, &op->link);
    }
    if (slot_count == 0) {
        if (conn->state == RC_OPEN)
            rc_conn_set_down(
                conn, uct_ib_log_errno(iface->port.device, UCS_LOG_LEVEL_ERROR, "posting a send"));
        rc_abort_ops(conn);
    }
}

static ucs_status_t post_frame(rc_conn_t *conn, unsigned type, uint64_t imm, const void *payload,
                               size_t length)
{
    rc_iface_t *iface = rc_conn_get_iface(conn);
    rc_wr_t wr = {
        .opcode = RC_SEND, .wr_imm_data = type, .imm = imm, .data = payload, .length = length};

    conn->credits--;
    if (RC_IMM_SIZE + length <= iface->max_inline) {
        wr.is_inline = true;
        post_wr(conn, &wr, nullptr);
        drop_reservation(conn);
    } else {
        memcpy(conn->reservation, &imm, RC_IMM_SIZE);
        if (payload != conn->reservation + RC_IMM_SIZE)
            ucs_copy(conn->reservation + RC_IMM_SIZE, payload, length);
        wr.data = conn->reservation;
        wr.length = RC_IMM_SIZE + length;
        wr.local_key = iface->buffers->lkey;
        post_wr(conn, &wr, &(rc_op_t){.buffer = conn->reservation});
    }
    reserve_credits(conn);
    return UCS_OK;
}

ucs_status_t rc_send(uct_conn_t *super, unsigned type, uint64_t imm, const void *payload,
                     size_t length)
{
    rc_conn_t *conn = rc_get_conn(super);
    bool is_inline = RC_IMM_SIZE + length <= rc_conn_get_iface(conn)->max_inline;

    return acquire_resources(conn, NEED_CREDIT | (is_inline ? 0 : NEED_BUFFER))
               ? post_frame(conn, type, imm, payload, length)
               : UCS_ERR_NO_RESOURCE;
}

void *rc_reserve(uct_conn_t *super, size_t)
{
    rc_conn_t *conn = rc_get_conn(super);
    return acquire_resources(conn, NEED_CREDIT | NEED_BUFFER) ? conn->reservation + RC_IMM_SIZE
                                                              : nullptr;
}

ucs_status_t rc_commit(uct_conn_t *super, unsigned type, uint64_t imm, size_t length)
{
    return post_frame(rc_get_conn(super), type, imm, rc_get_conn(super)->reservation + RC_IMM_SIZE,
                      length);
}

/* The peer's NIC replies to an empty RC_READ by itself, and checks no key. */
static bool post_empty(rc_conn_t *conn, rc_opcode_t opcode, uint32_t wr_imm_data,
                       const rc_op_t *op_template)
{
    if (!acquire_resources(conn, 0))
        return false;
    if (conn->ctrl_end != conn->head)
        conn->ctrl_start = conn->head;
    post_wr(conn, &(rc_wr_t){.opcode = opcode, .wr_imm_data = wr_imm_data}, op_template);
    conn->ctrl_end = conn->head;
    return true;
}

bool rc_has_unacked_data(const rc_conn_t *conn)
{
    uint32_t ctrl_count = conn->ctrl_end == conn->head ? conn->head - conn->ctrl_start : 0;
    return conn->head - conn->tail > ctrl_count;
}

void rc_send_ctrl(rc_conn_t *conn)
{
    if (conn->is_credit_pending &&
        post_empty(conn, RC_SEND, RC_CTRL_CREDIT | conn->credits_to_return << RC_CREDIT_SHIFT,
                   nullptr)) {
        conn->is_credit_pending = false;
        conn->credits_to_return = 0;
    }
    if (conn->is_confirmation_pending &&
        post_empty(conn, RC_READ, 0, &(rc_op_t){.tx_mark = conn->super.tx_posted}))
        conn->is_confirmation_pending = false;
    if (conn->is_disconnect_pending && post_empty(conn, RC_SEND, RC_CTRL_DISCONNECT, &(rc_op_t){}))
        conn->is_disconnect_pending = false;
    if (conn->state == RC_OPEN &&
        (conn->is_credit_pending || conn->is_confirmation_pending || conn->is_disconnect_pending))
        rc_conn_schedule(conn);
}

ucs_status_t rc_confirm_delivery(uct_conn_t *super)
{
    rc_conn_t *conn = rc_get_conn(super);

    if (conn->head == conn->tail || conn->is_disconnect_received)
        return UCS_OK;
    super->tx_posted++;
    conn->is_confirmation_pending = true;
    rc_send_ctrl(conn);
    return UCS_INPROGRESS;
}

void rc_send_probe(rc_conn_t *conn)
{
    drop_reservation(conn);
    if (conn->state == RC_OPEN && ucs_list_is_empty(&conn->in_flight))
        post_empty(conn, RC_READ, 0, &(rc_op_t){});
}

static ucs_status_t translate_wc_status(const rc_conn_t *conn, enum ibv_wc_status status)
{
    const char *name = conn->super.iface->tl->name, *peer = conn->super.peer.name;

    switch (status) {
    case IBV_WC_RETRY_EXC_ERR:
    case IBV_WC_RNR_RETRY_EXC_ERR:
        return UCS_ERR_ENDPOINT_TIMEOUT;
    case IBV_WC_WR_FLUSH_ERR:
        return UCS_ERR_CONNECTION_RESET;
    case IBV_WC_REM_ACCESS_ERR:
        return ucs_fail(
            UCS_ERR_INVALID_ADDR,
            "%s: the NIC of %s refused an access, which ends the connection: the peer is exiting, "
            "has closed the connection or has unmapped the memory of the rkey",
            name, peer);
    default:
        return ucs_fail(UCS_ERR_IO_ERROR, "%s: a work request to %s on %s failed: %s", name, peer,
                        conn->super.device, uct_ibv.wc_status_str(status));
    }
}

void rc_poll_tx(rc_iface_t *iface)
{
    enum ibv_wc_status status;
    uint32_t qpn;

    while (iface->driver->poll_tx(iface, &qpn, &status)) {
        rc_conn_t *conn = ucs_map_get(&iface->conns_by_qpn, qpn);
        if (!conn || conn->state != RC_OPEN)
            continue;
        if (ucs_unlikely(status != IBV_WC_SUCCESS)) {
            rc_conn_set_down(conn, translate_wc_status(conn, status));
            continue;
        }

        ucs_assert(!ucs_list_is_empty(&conn->in_flight));
        const rc_op_t *op = ucs_list_first(&conn->in_flight, rc_op_t, link);
        iface->cq_space += (int)(op->end - conn->tail);
        conn->tail = op->end;
        conn->super.tx_completed = ucs_max(conn->super.tx_completed, op->tx_mark);
        iface->has_tx_progress |= op->tx_mark != 0;
        complete_op(conn, UCS_OK);
        rc_on_resources_released(iface);
        if (ucs_unlikely(conn->is_disconnecting) && !conn->is_disconnect_pending &&
            ucs_list_is_empty(&conn->in_flight))
            rc_conn_set_down(conn, UCS_ERR_CANCELED);
    }
}

/* The local buffer is inline, in rma_op->mr, or else conn->reservation. */
static ucs_status_t post_rma(rc_conn_t *conn, rc_wr_t *wr, const uct_rma_op_t *rma_op)
{
    rc_iface_t *iface = rc_conn_get_iface(conn);
    bool is_buffered = !rma_op->mr && !wr->is_inline;
    rc_op_t op = {.done = rma_op->done, .arg = rma_op->arg};

    if (!acquire_resources(conn, is_buffered ? NEED_BUFFER : 0))
        return UCS_ERR_NO_RESOURCE;

    wr->data = rma_op->buffer;
    wr->length = rma_op->length;
    wr->address = rma_op->address;
    wr->remote_key = rma_op->remote_key;
    if (rma_op->mr) {
        wr->local_key = rma_op->mr->local_key;
    } else if (is_buffered) {
        op.buffer = conn->reservation;
        op.is_big_endian = wr->opcode == RC_ATOMIC && rma_op->length == sizeof(uint32_t);
        wr->data = op.buffer + RC_IMM_SIZE;
        wr->local_key = iface->buffers->lkey;
        if (wr->opcode == RC_WRITE && rma_op->buffer != wr->data)
            ucs_copy(op.buffer + RC_IMM_SIZE, rma_op->buffer, rma_op->length);
    }
    post_wr(conn, wr, op.done || op.buffer ? &op : nullptr);
    drop_reservation(conn);
    return UCS_OK;
}

static ucs_status_t post_put(uct_conn_t *conn, const uct_rma_op_t *rma_op)
{
    bool is_inline = rma_op->length <= rc_conn_get_iface(rc_get_conn(conn))->max_inline;
    return post_rma(rc_get_conn(conn), &(rc_wr_t){.opcode = RC_WRITE, .is_inline = is_inline},
                    rma_op);
}

static ucs_status_t post_get(uct_conn_t *conn, const uct_rma_op_t *rma_op)
{
    return post_rma(rc_get_conn(conn), &(rc_wr_t){.opcode = RC_READ}, rma_op);
}

static ucs_status_t post_atomic(uct_conn_t *conn, const uct_rma_op_t *rma_op, ucs_atomic_op_t op,
                                uint64_t operand, uint64_t compare)
{
    return post_rma(
        rc_get_conn(conn),
        &(rc_wr_t){.opcode = RC_ATOMIC, .atomic = op, .operand = operand, .compare = compare},
        rma_op);
}

/* The peer may acknowledge a write before storing the data, but replies to a read only after. */
static ucs_status_t post_flush(uct_conn_t *conn, uct_rma_done_cb_t done, void *arg)
{
    return post_empty(rc_get_conn(conn), RC_READ, 0, &(rc_op_t){.done = done, .arg = arg})
               ? UCS_OK
               : UCS_ERR_NO_RESOURCE;
}

static bool is_matching_op(const rc_op_t *op, const void *arg)
{
    return op->done && (!arg || op->arg == arg);
}

static bool has_op_in_flight(const rc_conn_t *conn, const void *arg)
{
    ucs_list_for_each(rc_op_t, op, &conn->in_flight, link) {
        if (is_matching_op(op, arg))
            return true;
    }
    return false;
}

/* A WR cannot be removed from the send queue, and the error state drops all WRs. */
void rc_drain_rma(uct_conn_t *super, void *arg)
{
    rc_conn_t *conn = rc_get_conn(super);

    for (uint64_t start = ucs_now(); has_op_in_flight(conn, arg);
         rc_poll_tx(rc_conn_get_iface(conn))) {
        if (ucs_now() - start > RMA_DRAIN_TIMEOUT)
            rc_conn_set_down(conn, UCS_ERR_ENDPOINT_TIMEOUT);
        ucs_loop_yield();
    }
    ucs_list_for_each(rc_op_t, op, &conn->completed, link) {
        if (is_matching_op(op, arg)) {
            ucs_list_remove(&op->link);
            rc_free_op(conn, op);
        }
    }
}

static void set_fence(uct_conn_t *conn)
{
    release_credits(rc_get_conn(conn));
    rc_get_conn(conn)->is_fence_pending = true;
}

/* The queue pair stays in RTS, because the error state would drop completed sends. */
static void revoke_writes(uct_conn_t *super)
{
    rc_conn_t *conn = rc_get_conn(super);
    struct ibv_qp_attr attr = {.qp_access_flags = IBV_ACCESS_REMOTE_READ};

    if (conn->state == RC_OPEN && uct_ibv.modify_qp(conn->qp, &attr, IBV_QP_ACCESS_FLAGS) != 0)
        rc_conn_set_down(conn, UCS_ERR_IO_ERROR);
}

uct_rma_ops_t rc_make_rma_ops(const rc_iface_t *iface)
{
    unsigned standard_atomics = UCS_BIT(UCS_ATOMIC_ADD) | UCS_BIT(UCS_ATOMIC_CSWAP);
    unsigned masked_atomics = iface->driver->is_mlx5 && iface->port.settings.has_masked_atomics
                                  ? UCS_MASK(UCS_ATOMIC_OP_COUNT)
                                  : 0;
    bool has_atomics = iface->port.device->attr.atomic_cap != IBV_ATOMIC_NONE;

    return (uct_rma_ops_t){.put = post_put,
                           .get = post_get,
                           .atomic = post_atomic,
                           .flush = post_flush,
                           .fence = set_fence,
                           .drain = rc_drain_rma,
                           .revoke_writes = revoke_writes,
                           .domain = &iface->port.device->domain,
                           .max_access = ucs_min(iface->port.max_message, UCS_BIT(30)),
                           .min_reg_length = 256UL * UCS_KIB,
                           .atomics32 = has_atomics ? masked_atomics : 0,
                           .atomics64 = has_atomics ? masked_atomics | standard_atomics : 0};
}
