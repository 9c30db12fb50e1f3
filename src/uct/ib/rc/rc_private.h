/* What rc_verbs and rc_mlx5 share, which is everything except posting and polling.
 *
 * A frame is a SEND whose immediate data is the frame's type, and whose buffer holds `imm` and the
 * payload. It arrives in the interface's SRQ, and consumes one of the sender's credits. */
#pragma once

#include <ucs/memory/pool.h>
#include <uct/cm/drain.h>
#include <uct/cm/hello.h>
#include <uct/ib/control_qp.h>

constexpr size_t RC_IMM_SIZE = sizeof(uint64_t);
constexpr size_t RC_MAX_FRAME = UCT_MIN_FRAME;
constexpr size_t RC_BUFFER_SIZE = RC_MAX_FRAME + UCS_CACHE_LINE;
constexpr unsigned RC_MAX_INLINE = 220; /* with a remote address, fills four mlx5 WQE blocks */
constexpr unsigned RC_RX_BATCH = 64;    /* receive completions in one progress call */

/* Immediate data above the frame types marks a control message, which is empty and needs no
 * credit. RC_CTRL_CREDIT returns the number of credits in its upper half. */
constexpr uint32_t RC_CTRL_CREDIT = 0x100;
constexpr uint32_t RC_CTRL_DISCONNECT = 0x200;
constexpr unsigned RC_CREDIT_SHIFT = 16;

typedef struct rc_iface rc_iface_t;
typedef struct rc_conn rc_conn_t;

typedef enum {
    RC_SEND,
    RC_WRITE,
    RC_READ,
    RC_ATOMIC
} rc_opcode_t;

/* A work request (WR). */
typedef struct {
    rc_opcode_t opcode;
    bool is_signaled, is_fenced;
    bool is_inline; /* `data` is copied into the WQE, after `imm` for RC_SEND */
    uint32_t wr_imm_data;
    uint64_t imm;
    const void *data;
    uint32_t length, local_key, remote_key;
    uint64_t address;
    ucs_atomic_op_t atomic;
    uint64_t operand, compare;
} rc_wr_t;

typedef struct {
    uint32_t qpn, wr_imm_data, length, buffer_index;
    char *data; /* valid until the buffer is reposted; nullptr after an error */
} rc_rx_wc_t;

typedef struct {
    const uct_tl_t *tl;
    bool is_mlx5;
    size_t iface_size, conn_size;
    unsigned max_send_wr;
    unsigned (*poll)(ucs_poller_t *poller);
    /* Both set errno on failure. init_queues posts all buffers; init_qp may replace ops.send. */
    bool (*init_queues)(rc_iface_t *iface);
    bool (*init_qp)(rc_conn_t *conn);
    /* Returns the number of send queue slots used, or 0 with errno set. */
    unsigned (*post)(rc_conn_t *conn, const rc_wr_t *wr);
    bool (*poll_tx)(rc_iface_t *iface, uint32_t *qpn, enum ibv_wc_status *status);
    bool (*poll_rx)(rc_iface_t *iface, rc_rx_wc_t *rx_wc);
    void (*repost)(rc_iface_t *iface, uint32_t buffer_index);
    void (*request_notify)(rc_iface_t *iface);
} rc_driver_t;

/* A signaled WR. Its completion also completes all earlier WRs of the connection. */
typedef struct {
    ucs_list_t link;
    uint32_t end;     /* conn->head after the WR */
    char *buffer;     /* a send buffer of the interface, or nullptr */
    uint64_t tx_mark; /* the next value of tx_completed, or 0 */
    bool is_big_endian;
    ucs_status_t status;
    uct_rma_done_cb_t done;
    void *arg;
} rc_op_t;

/* The destination of CM messages, in wire format. */
typedef struct {
    uct_ib_address_t port;
    uint32_t cm_qpn, domain;
} rc_address_t;

/* The interface's part of a worker address. */
typedef struct [[gnu::packed, gnu::aligned(4)]] {
    rc_address_t address;
    uint32_t probe_qpn;
    uint64_t netns_id; /* omitted from a truncated address */
} rc_conn_info_t;

typedef enum : uint8_t {
    RC_CM_CONN_REQ,
    RC_CM_CONN_REP,
    RC_CM_CONN_REJ,
    RC_CM_DISCONNECT /* the sender has closed gracefully */
} rc_cm_msg_type_t;

/* A datagram of the handshake, which may be lost or duplicated. */
typedef struct {
    uct_hello_t hello;
    uint64_t conn_id; /* at the receiver */
    rc_address_t sender;
    uint32_t qpn;
    uint16_t window;
    rc_cm_msg_type_t type;
    uint8_t read_depth;
    uint32_t lease; /* seconds for which a CONN_REP is valid */
    uint64_t netns_id;
    uint32_t probe_qpn, unused;
} rc_cm_msg_t;

static_assert(sizeof(rc_address_t) == 28 && sizeof(rc_cm_msg_t) == 152, "wire format");

struct rc_iface {
    uct_tl_iface_t super;
    const rc_driver_t *driver;
    ucs_poller_t poller;
    ucs_map_t conns_by_qpn;
    ucs_list_t pending_conns; /* with work for rc_progress_pending */
    uct_drain_t drain;
    unsigned signaled_count;
    uint64_t rx_clock; /* counts receive completions; jumps when recv_cq is found empty */

    /* Created with the first connection. */
    struct ibv_td *thread_domain;
    struct ibv_pd *pd;
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_srq *srq;
    struct ibv_mr *buffers; /* rx_depth receive buffers, then the send buffers */
    unsigned rx_depth, window, max_inline;
    char *free_buffers;
    unsigned free_count;
    int cq_size, cq_space; /* in send queue slots, since each may produce an error completion */
    bool is_tx_blocked;    /* a call has returned UCS_ERR_NO_RESOURCE */
    bool has_tx_progress;  /* since the last rc_arm, for a blocked or confirming sender */
    ucs_pool_t ops;

    uct_ib_port_t port;
    uct_rma_ops_t rma_ops;
    rc_conn_info_t conn_info;
    uct_ib_probe_qp_t probe_qp;
    uct_ib_control_qp_t cm_qp; /* its channel also gets the events of send_cq and recv_cq */
    ucs_fd_handler_t fd_handler;
    ucs_list_t conns;
    ucs_map_t conns_by_id;
    ucs_timer_t probe_timer;
    uint64_t checked_at; /* the last liveness check of the drain */
    bool has_warned;
};

typedef enum {
    RC_CONNECTING,
    RC_REPLY_SENT, /* must not send until the initiator does, whose queue pair is not yet in RTR */
    RC_OPEN,
    RC_DOWN
} rc_state_t;

struct rc_conn {
    uct_conn_t super;
    /* Running counts of send queue slots: posted, completed, and up to the last signaled WR. */
    uint32_t head, tail, signaled_end;
    /* One-slot frames need no check until `head` equals this: credits and space are reserved. */
    uint32_t reserved_end;
    uint32_t ctrl_start, ctrl_end; /* the last run of WRs without data */
    uint32_t slot_count;
    unsigned credits, buffer_count;
    bool is_fence_pending;
    char *reservation;
    ucs_list_t in_flight, completed; /* of rc_op_t */

    bool is_rx_direct; /* a received frame may bypass `backlog` */
    unsigned credits_to_return;
    ucs_list_t backlog;
    unsigned backlog_count;

    rc_state_t state;
    ucs_status_t status; /* the cause of RC_DOWN */
    bool is_accept_pending;
    bool has_user; /* returned by rc_connect, or passed to on_accept */
    bool is_disconnect_reported, is_closed, is_rx_disabled;
    bool is_credit_pending, is_confirmation_pending, is_disconnect_pending;
    bool is_disconnecting, is_disconnect_received, has_warned;
    uint64_t down_at; /* a value of rx_clock */
    struct ibv_qp *qp;
    uint64_t conn_id; /* random; the peer's differs in the lowest bit */
    rc_address_t peer;
    ucs_timer_t connect_timer;
    uint64_t connect_time, retry_time;
    uint32_t lease; /* seconds: requested in RC_CONNECTING, remaining in RC_REPLY_SENT */
    uct_monitor_t monitor;
    ucs_list_t iface_link, pending_link;
    ucs_deferred_free_t deferred_free;
};

static inline rc_conn_t *rc_get_conn(uct_conn_t *conn)
{
    return ucs_container_of(conn, rc_conn_t, super);
}

static inline rc_iface_t *rc_conn_get_iface(const rc_conn_t *conn)
{
    return ucs_container_of(conn->super.iface, rc_iface_t, super);
}

static inline char *rc_get_buffer(const rc_iface_t *iface, uint32_t index)
{
    return (char *)iface->buffers->addr + index * RC_BUFFER_SIZE;
}

static inline void rc_conn_schedule(rc_conn_t *conn)
{
    if (ucs_list_is_empty(&conn->pending_link))
        ucs_list_append(&rc_conn_get_iface(conn)->pending_conns, &conn->pending_link);
}

static inline void rc_on_resources_released(rc_iface_t *iface)
{
    iface->has_tx_progress |= iface->is_tx_blocked;
    iface->is_tx_blocked = false;
}

/* rc_iface.c */
[[nodiscard]] ucs_status_t rc_open(const rc_driver_t *driver, const uct_tl_iface_params_t *params,
                                   uct_tl_iface_t **iface_p);
void rc_close(uct_tl_iface_t *super);
/* Starts the poller and probe_timer. */
void rc_start_polling(rc_iface_t *iface);

/* rc_queues.c. rc_create_queues does nothing if the queues exist. */
[[nodiscard]] bool rc_create_queues(rc_iface_t *iface);
void rc_destroy_queues(rc_iface_t *iface);

/* rc_connect.c */
bool rc_is_reachable(const uct_tl_iface_t *super, const uct_identity_t *peer, const void *address,
                     size_t length);
ucs_status_t rc_connect(uct_tl_iface_t *super, const uct_identity_t *peer, const void *address,
                        size_t length, uct_conn_t **conn_p);
void rc_cm_qp_poll(rc_iface_t *iface);
/* Moves the queue pair to the error state. rc_progress_pending later calls on_disconnect. */
void rc_conn_set_down(rc_conn_t *conn, ucs_status_t status);
void rc_conn_on_peer_disconnect(rc_conn_t *conn);
void rc_send_cm_disconnect(rc_conn_t *conn);
/* Enters RC_DOWN once all posted WRs have completed. */
void rc_conn_close_gracefully(rc_conn_t *conn);
void rc_conn_close(uct_conn_t *super);
void rc_conn_destroy(rc_conn_t *conn);

/* rc_send.c, which runs no callback */
ucs_status_t rc_send(uct_conn_t *super, unsigned type, uint64_t imm, const void *payload,
                     size_t length);
void *rc_reserve(uct_conn_t *super, size_t length);
ucs_status_t rc_commit(uct_conn_t *super, unsigned type, uint64_t imm, size_t length);
ucs_status_t rc_confirm_delivery(uct_conn_t *super);
uct_rma_ops_t rc_make_rma_ops(const rc_iface_t *iface);
/* Posts the pending control messages, and schedules `conn` if any has to wait. */
void rc_send_ctrl(rc_conn_t *conn);
/* Ensures that a WR is outstanding, which fails if the peer is dead. */
void rc_send_probe(rc_conn_t *conn);
bool rc_has_unacked_data(const rc_conn_t *conn);
void rc_poll_tx(rc_iface_t *iface);
/* Completes all operations in flight with conn->status. */
void rc_abort_ops(rc_conn_t *conn);
/* uct_rma_ops.drain; for a null `arg`, of all RMA operations. */
void rc_drain_rma(uct_conn_t *super, void *arg);
void rc_free_op(rc_conn_t *conn, rc_op_t *op);
void rc_free_buffer(rc_iface_t *iface, char *buffer);

/* rc_receive.c */
/* Handles a control message or an error, or copies a frame to the backlog. Runs no callback. */
void rc_handle_rx_wc(rc_iface_t *iface, rc_conn_t *conn, rc_rx_wc_t rx_wc);
/* Empties both completion queues. Runs no callback. */
void rc_poll_to_backlog(rc_iface_t *iface);
void rc_drop_backlog(rc_conn_t *conn);
void rc_finish_delivery(rc_conn_t *conn, uct_rx_status_t rx_status);
unsigned rc_progress_pending(rc_iface_t *iface, unsigned rx_count, bool is_cq_empty);
ucs_status_t rc_arm(ucs_poller_t *poller);

static UCS_F_ALWAYS_INLINE uct_rx_status_t rc_deliver_frame(rc_conn_t *conn, unsigned type,
                                                            char *data, size_t length)
{
    const rc_iface_t *iface = rc_conn_get_iface(conn);
    uct_rx_status_t rx_status = iface->super.params.callbacks->on_frame(
        &conn->super, type, *(uint64_t *)data, data + RC_IMM_SIZE, length - RC_IMM_SIZE);
    if (rx_status != UCT_RX_AGAIN && ucs_unlikely(++conn->credits_to_return >= iface->window / 4 ||
                                                  rx_status == UCT_RX_PROTO_ERROR))
        rc_finish_delivery(conn, rx_status);
    return rx_status;
}

/* The body of a driver's `poll`, into which `poll_rx` and `repost` are inlined. */
static UCS_F_ALWAYS_INLINE unsigned rc_poll_iface(ucs_poller_t *poller,
                                                  bool (*poll_rx)(rc_iface_t *, rc_rx_wc_t *),
                                                  void (*repost)(rc_iface_t *, uint32_t))
{
    rc_iface_t *iface = ucs_container_of(poller, rc_iface_t, poller);
    unsigned rx_count = 0, work_count = 0;
    bool is_cq_empty = false;
    rc_rx_wc_t rx_wc;

    iface->drain.thread = __builtin_thread_pointer();
    while (rx_count < RC_RX_BATCH && !(is_cq_empty = !poll_rx(iface, &rx_wc))) {
        rc_conn_t *conn = ucs_map_get(&iface->conns_by_qpn, rx_wc.qpn);
        uct_rx_status_t rx_status = UCT_RX_AGAIN;

        if (ucs_likely(conn && conn->is_rx_direct && rx_wc.data && rx_wc.length >= RC_IMM_SIZE &&
                       rx_wc.wr_imm_data <= UCT_FRAME_DATA))
            rx_status = rc_deliver_frame(conn, rx_wc.wr_imm_data, rx_wc.data, rx_wc.length);
        if (ucs_unlikely(rx_status == UCT_RX_AGAIN))
            rc_handle_rx_wc(iface, conn, rx_wc);
        else
            work_count++;
        repost(iface, rx_wc.buffer_index);
        rx_count++;
        if (rx_status == UCT_RX_OK_LAST)
            break;
    }
    if (iface->signaled_count)
        rc_poll_tx(iface);
    if (ucs_unlikely(!ucs_list_is_empty(&iface->pending_conns)))
        work_count += rc_progress_pending(iface, rx_count, is_cq_empty);
    return work_count;
}
