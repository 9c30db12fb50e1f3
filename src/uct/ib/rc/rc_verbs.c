/* Posting and polling through libibverbs, for any RDMA device. */
#include <ucs/arch/copy.h>
#include <uct/ib/ib_transports.h>
#include <uct/ib/rc/rc_private.h>

constexpr unsigned MAX_SEND_WR = 128;

typedef struct {
    rc_iface_t super;
    struct ibv_send_wr wr; /* prebuilt for verbs_send, with `sge` and `frame` */
    struct ibv_sge sge;
    uint64_t frame[RC_MAX_INLINE / RC_IMM_SIZE + 1];
} verbs_iface_t;

static unsigned verbs_post(rc_conn_t *conn, const rc_wr_t *wr)
{
    static const enum ibv_wr_opcode opcodes[] = {[RC_SEND] = IBV_WR_SEND_WITH_IMM,
                                                 [RC_WRITE] = IBV_WR_RDMA_WRITE,
                                                 [RC_READ] = IBV_WR_RDMA_READ,
                                                 [RC_ATOMIC] = IBV_WR_ATOMIC_CMP_AND_SWP};
    struct ibv_sge sges[2];
    struct ibv_send_wr *bad_wr, send_wr = {.sg_list = sges, .opcode = opcodes[wr->opcode]};

    if (wr->is_inline && wr->opcode == RC_SEND)
        sges[send_wr.num_sge++] = uct_ib_make_sge(&wr->imm, RC_IMM_SIZE, 0);
    if (wr->length)
        sges[send_wr.num_sge++] = uct_ib_make_sge(wr->data, wr->length, wr->local_key);
    send_wr.send_flags = (wr->is_signaled ? IBV_SEND_SIGNALED : 0) |
                         (wr->is_fenced ? IBV_SEND_FENCE : 0) |
                         (wr->is_inline ? IBV_SEND_INLINE : 0);
    send_wr.imm_data = htobe32(wr->wr_imm_data);
    if (wr->opcode == RC_ATOMIC) {
        bool is_add = wr->atomic == UCS_ATOMIC_ADD;
        send_wr.opcode = is_add ? IBV_WR_ATOMIC_FETCH_AND_ADD : send_wr.opcode;
        send_wr.wr.atomic.remote_addr = wr->address;
        send_wr.wr.atomic.rkey = wr->remote_key;
        send_wr.wr.atomic.compare_add = is_add ? wr->operand : wr->compare;
        send_wr.wr.atomic.swap = is_add ? 0 : wr->operand;
    } else {
        send_wr.wr.rdma.remote_addr = wr->address;
        send_wr.wr.rdma.rkey = wr->remote_key;
    }

    int error = ibv_post_send(conn->qp, &send_wr, &bad_wr);
    if (error)
        errno = error;
    return !error;
}

/* An inline frame with reserved resources sets only the fields that vary. */
static ucs_status_t verbs_send(uct_conn_t *super, unsigned type, uint64_t imm, const void *payload,
                               size_t length)
{
    rc_conn_t *conn = rc_get_conn(super);
    verbs_iface_t *iface = ucs_container_of(rc_conn_get_iface(conn), verbs_iface_t, super);
    struct ibv_send_wr *bad_wr;

    if (ucs_likely(RC_IMM_SIZE + length <= iface->super.max_inline &&
                   conn->head != conn->reserved_end)) {
        iface->frame[0] = imm;
        ucs_copy(&iface->frame[1], payload, length);
        iface->sge.length = RC_IMM_SIZE + length;
        iface->wr.imm_data = htobe32(type);
        if (ucs_likely(ibv_post_send(conn->qp, &iface->wr, &bad_wr) == 0)) {
            conn->head++;
            return UCS_OK;
        }
    }
    return rc_send(super, type, imm, payload, length);
}

static bool verbs_poll_tx(rc_iface_t *iface, uint32_t *qpn, enum ibv_wc_status *status)
{
    struct ibv_wc wc;

    if (ibv_poll_cq(iface->send_cq, 1, &wc) <= 0)
        return false;
    *qpn = wc.qp_num;
    *status = wc.status;
    return true;
}

static inline bool verbs_poll_rx(rc_iface_t *iface, rc_rx_wc_t *rx_wc)
{
    struct ibv_wc wc;

    if (ibv_poll_cq(iface->recv_cq, 1, &wc) <= 0)
        return false;
    *rx_wc = (rc_rx_wc_t){.qpn = wc.qp_num, .buffer_index = wc.wr_id};
    if (wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV &&
        (wc.wc_flags & IBV_WC_WITH_IMM)) {
        rx_wc->wr_imm_data = be32toh(wc.imm_data);
        rx_wc->length = wc.byte_len;
        rx_wc->data = rc_get_buffer(iface, wc.wr_id);
    }
    return true;
}

static inline int post_buffer(rc_iface_t *iface, uint32_t index)
{
    struct ibv_sge sge = uct_ib_make_sge(rc_get_buffer(iface, index), RC_IMM_SIZE + RC_MAX_FRAME,
                                         iface->buffers->lkey);
    struct ibv_recv_wr wr = {.wr_id = index, .sg_list = &sge, .num_sge = 1}, *bad_wr;
    return ibv_post_srq_recv(iface->srq, &wr, &bad_wr);
}

static inline void verbs_repost(rc_iface_t *iface, uint32_t index)
{
    post_buffer(iface, index);
}

static unsigned verbs_poll(ucs_poller_t *poller)
{
    return rc_poll_iface(poller, verbs_poll_rx, verbs_repost);
}

static void verbs_request_notify(rc_iface_t *iface)
{
    ibv_req_notify_cq(iface->send_cq, 0);
    ibv_req_notify_cq(iface->recv_cq, 0);
}

static bool verbs_init_queues(rc_iface_t *iface)
{
    verbs_iface_t *verbs_iface = ucs_container_of(iface, verbs_iface_t, super);

    verbs_iface->sge.addr = (uintptr_t)verbs_iface->frame;
    verbs_iface->wr = (struct ibv_send_wr){.sg_list = &verbs_iface->sge,
                                           .num_sge = 1,
                                           .opcode = IBV_WR_SEND_WITH_IMM,
                                           .send_flags = IBV_SEND_INLINE};
    for (uint32_t index = 0; index < iface->rx_depth - 1; index++) {
        if ((errno = post_buffer(iface, index)))
            return false;
    }
    return true;
}

static bool verbs_init_qp(rc_conn_t *conn)
{
    conn->slot_count = MAX_SEND_WR;
    conn->super.ops.send = verbs_send;
    return true;
}

static const rc_driver_t driver = {.tl = &uct_rc_verbs_tl,
                                   .iface_size = sizeof(verbs_iface_t),
                                   .conn_size = sizeof(rc_conn_t),
                                   .max_send_wr = MAX_SEND_WR,
                                   .poll = verbs_poll,
                                   .init_queues = verbs_init_queues,
                                   .init_qp = verbs_init_qp,
                                   .post = verbs_post,
                                   .poll_tx = verbs_poll_tx,
                                   .poll_rx = verbs_poll_rx,
                                   .repost = verbs_repost,
                                   .request_notify = verbs_request_notify};

static ucs_status_t verbs_open(const uct_tl_iface_params_t *params, uct_tl_iface_t **iface_p)
{
    return rc_open(&driver, params, iface_p);
}

const uct_tl_t uct_rc_verbs_tl = {.name = "rc_verbs",
                                  .aliases = "rc_verbs rc_v rc ib",
                                  .wire_id = 6,
                                  .reach = UCT_REACH_NETWORK,
                                  .latency = 1.2e-6,
                                  .bandwidth = 12e9,
                                  .settings = &uct_ib_settings,
                                  .list_devices = uct_ib_list_ports,
                                  .open = verbs_open,
                                  .close = rc_close,
                                  .is_reachable = rc_is_reachable,
                                  .connect = rc_connect,
                                  .open_domain = uct_ib_open_domain};
