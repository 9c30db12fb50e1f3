/* The slow path of receiving, and all other calls to uct_conn_callbacks_t. */
#include <ucs/debug/log.h>
#include <uct/ib/rc/rc_private.h>

#include <stdlib.h>

/* A copy of an undelivered frame, which must not occupy a buffer of the shared receive queue. */
typedef struct {
    ucs_list_t link;
    uint32_t type, length;
    char data[];
} backlog_frame_t;

void rc_drop_backlog(rc_conn_t *conn)
{
    ucs_list_for_each(backlog_frame_t, frame, &conn->backlog, link)
        free(frame);
    ucs_list_init(&conn->backlog);
    conn->backlog_count = 0;
}

static void fail_receive(rc_conn_t *conn, ucs_status_t status)
{
    rc_drop_backlog(conn);
    conn->is_rx_disabled = true;
    rc_conn_set_down(conn, status);
}

static void enqueue_frame(rc_conn_t *conn, rc_rx_wc_t rx_wc)
{
    if (rx_wc.length < RC_IMM_SIZE || conn->backlog_count >= rc_conn_get_iface(conn)->window) {
        fail_receive(conn, UCS_ERR_IO_ERROR);
        return;
    }

    backlog_frame_t *frame = malloc(sizeof(*frame) + rx_wc.length);
    if (!frame) {
        fail_receive(conn, ucs_fail_errno("rc: allocating a backlog frame"));
        return;
    }
    frame->type = rx_wc.wr_imm_data;
    frame->length = rx_wc.length;
    memcpy(frame->data, rx_wc.data, rx_wc.length);
    ucs_list_append(&conn->backlog, &frame->link);
    conn->backlog_count++;
    conn->is_rx_direct = false;
    rc_conn_schedule(conn);
}

void rc_handle_rx_wc(rc_iface_t *iface, rc_conn_t *conn, rc_rx_wc_t rx_wc)
{
    if (!conn)
        return;
    if (!conn->has_user && rx_wc.data) { /* perhaps in RC_DOWN, after a CM DISCONNECT */
        conn->state = conn->state == RC_REPLY_SENT ? RC_OPEN : conn->state;
        conn->is_accept_pending = true;
        rc_conn_schedule(conn);
    }

    if (!rx_wc.data) {
        rc_conn_set_down(conn, UCS_ERR_CONNECTION_RESET);
    } else if (rx_wc.wr_imm_data <= UCT_FRAME_DATA) {
        if (!conn->is_rx_disabled)
            enqueue_frame(conn, rx_wc);
    } else if (rx_wc.wr_imm_data == RC_CTRL_DISCONNECT) {
        rc_send_cm_disconnect(conn);
        rc_conn_on_peer_disconnect(conn);
    } else if ((uint16_t)rx_wc.wr_imm_data == RC_CTRL_CREDIT) {
        conn->credits += rx_wc.wr_imm_data >> RC_CREDIT_SHIFT;
        rc_on_resources_released(iface);
    } else {
        fail_receive(conn, UCS_ERR_IO_ERROR);
    }
}

void rc_poll_to_backlog(rc_iface_t *iface)
{
    rc_rx_wc_t rx_wc;

    rc_poll_tx(iface);
    for (unsigned i = 0; i < iface->rx_depth && iface->driver->poll_rx(iface, &rx_wc); i++) {
        rc_handle_rx_wc(iface, ucs_map_get(&iface->conns_by_qpn, rx_wc.qpn), rx_wc);
        iface->driver->repost(iface, rx_wc.buffer_index);
    }
}

void rc_finish_delivery(rc_conn_t *conn, uct_rx_status_t rx_status)
{
    if (rx_status == UCT_RX_PROTO_ERROR) {
        fail_receive(conn, UCS_ERR_IO_ERROR);
    } else if (!conn->is_disconnecting) {
        conn->is_credit_pending = true;
        rc_send_ctrl(conn);
    }
}

static unsigned report_completions(rc_conn_t *conn)
{
    unsigned work_count = 0;

    while (!ucs_list_is_empty(&conn->completed)) {
        rc_op_t *op = ucs_list_first(&conn->completed, rc_op_t, link);
        char *data = op->buffer ? op->buffer + RC_IMM_SIZE : nullptr;

        ucs_list_remove(&op->link);
        if (data && op->is_big_endian)
            *(uint32_t *)data = be32toh(*(uint32_t *)data);
        op->done(op->arg, op->status, data);
        rc_free_op(conn, op);
        work_count++;
    }
    return work_count;
}

static unsigned deliver_backlog(rc_conn_t *conn)
{
    uct_rx_status_t rx_status = UCT_RX_OK;
    unsigned work_count = 0;

    while (rx_status == UCT_RX_OK && conn->backlog_count > 0) {
        backlog_frame_t *frame = ucs_list_first(&conn->backlog, backlog_frame_t, link);

        ucs_list_remove(
            &frame->link); /* on_frame may call rc_conn_close, which frees the backlog */
        conn->backlog_count--;
        rx_status = rc_deliver_frame(conn, frame->type, frame->data, frame->length);
        if (rx_status == UCT_RX_AGAIN && !conn->is_rx_disabled) {
            ucs_list_prepend(&conn->backlog, &frame->link);
            conn->backlog_count++;
        } else {
            free(frame);
            work_count++;
        }
    }
    return work_count;
}

/* After this many ticks of rx_clock, every completion that was in recv_cq has been read. */
static uint64_t get_cq_flush_ticks(const rc_iface_t *iface)
{
    return iface->rx_depth + RC_RX_BATCH;
}

static unsigned progress_conn(rc_conn_t *conn)
{
    rc_iface_t *iface = rc_conn_get_iface(conn);
    const uct_conn_callbacks_t *callbacks = iface->super.params.callbacks;
    unsigned work_count = conn->is_accept_pending;

    if (conn->is_accept_pending) {
        conn->is_accept_pending = false;
        conn->has_user = true;
        if (callbacks->on_accept(&conn->super) != UCS_OK)
            rc_conn_close(&conn->super);
    }
    work_count += report_completions(conn);
    work_count += deliver_backlog(conn);
    conn->is_rx_direct =
        conn->state == RC_OPEN && !conn->is_rx_disabled && conn->backlog_count == 0;
    rc_send_ctrl(conn);
    if (conn->state != RC_DOWN && conn->backlog_count == 0)
        return work_count;
    if (conn->backlog_count > 0 || !ucs_list_is_empty(&conn->completed) ||
        iface->rx_clock - conn->down_at < get_cq_flush_ticks(iface)) {
        rc_conn_schedule(conn);
    } else if (conn->is_closed || !conn->has_user) {
        rc_conn_destroy(conn);
    } else if (!conn->is_disconnect_reported) {
        conn->is_disconnect_reported = conn->is_rx_disabled = true;
        callbacks->on_disconnect(&conn->super, conn->status, conn->is_disconnect_received);
        work_count++;
    }
    return work_count;
}

unsigned rc_progress_pending(rc_iface_t *iface, unsigned rx_count, bool is_cq_empty)
{
    ucs_list_t conns;
    unsigned work_count = 0;

    iface->rx_clock += is_cq_empty ? get_cq_flush_ticks(iface) : rx_count;
    ucs_list_init(&conns);
    ucs_list_splice(&conns, &iface->pending_conns);
    while (!ucs_list_is_empty(&conns)) {
        rc_conn_t *conn = ucs_list_first(&conns, rc_conn_t, pending_link);
        ucs_list_detach(&conn->pending_link);
        work_count += progress_conn(conn);
    }
    return work_count;
}

/* An event reports only a later completion, so earlier ones are read after request_notify. */
ucs_status_t rc_arm(ucs_poller_t *poller)
{
    rc_iface_t *iface = ucs_container_of(poller, rc_iface_t, poller);

    iface->driver->request_notify(iface);
    rc_poll_to_backlog(iface);

    bool is_busy = iface->has_tx_progress || !ucs_list_is_empty(&iface->pending_conns);
    iface->has_tx_progress = false;
    return is_busy ? UCS_ERR_BUSY : UCS_OK;
}
