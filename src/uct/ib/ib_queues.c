#include <ucs/sys/fd.h>
#include <uct/ib/ib_queues.h>

#include <fcntl.h>
#include <sys/mman.h>

constexpr int MAX_READ_DEPTH = 16;
constexpr uint8_t RETRY_COUNT = 6;        /* Soft-RoCE treats the maximum, 7, as infinite */
constexpr uint8_t RNR_RETRY_INFINITE = 7; /* a peer with no receive buffer is not dead */
constexpr uint8_t MIN_RNR_TIMER = 12;     /* 0.64 ms */

struct ibv_mr *uct_ib_alloc_buffers(uct_ib_device_t *device, size_t size)
{
    void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return nullptr;

    madvise(memory, size, MADV_DONTFORK);
    struct ibv_mr *buffers = uct_ibv.reg_mr(device->pd, memory, size, IBV_ACCESS_LOCAL_WRITE);
    if (!buffers)
        munmap(memory, size);
    return buffers;
}

void uct_ib_free_buffers(struct ibv_mr *buffers)
{
    if (!buffers)
        return;

    struct ibv_mr copy = *buffers;
    uct_ibv.dereg_mr(buffers);
    munmap(copy.addr, copy.length);
}

/* Moves `qp` through INIT and RTR to RTS, with the fields of `attr` that each mask adds. */
static bool activate_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int init_mask, int rtr_mask,
                        int rts_mask)
{
    const enum ibv_qp_state states[] = {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
    const int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | init_mask, rtr_mask,
                         IBV_QP_SQ_PSN | rts_mask};

    for (size_t i = 0; i < ucs_array_size(states); i++) {
        attr->qp_state = states[i];
        if ((errno = uct_ibv.modify_qp(qp, attr, IBV_QP_STATE | masks[i])))
            return false;
    }
    return true;
}

bool uct_ib_ud_qp_post_recv(uct_ib_ud_qp_t *ud, const struct ibv_wc *wcs, int count)
{
    struct ibv_recv_wr wrs[UCT_IB_RX_BATCH], *bad_wr;
    struct ibv_sge sges[UCT_IB_RX_BATCH];

    for (int i = 0; i < count; i++) {
        sges[i] = uct_ib_make_sge(uct_ib_ud_qp_get_buffer(ud, wcs[i].wr_id), ud->buffer_size,
                                  ud->buffers->lkey);
        wrs[i] = (struct ibv_recv_wr){.wr_id = wcs[i].wr_id, .sg_list = &sges[i], .num_sge = 1};
        wrs[i].next = i + 1 < count ? &wrs[i + 1] : nullptr;
    }
    return !(errno = ibv_post_recv(ud->qp, wrs, &bad_wr));
}

bool uct_ib_ud_qp_open(uct_ib_ud_qp_t *ud, const uct_ib_port_t *port, struct ibv_qp_cap cap,
                       size_t buffer_size)
{
    struct ibv_context *context = port->device->context;
    int tx_depth = (int)cap.max_send_wr, rx_depth = (int)cap.max_recv_wr;

    ud->buffer_size = buffer_size;
    if (!(ud->buffers = uct_ib_alloc_buffers(port->device, (rx_depth + tx_depth) * buffer_size)) ||
        !(ud->channel = uct_ibv.create_comp_channel(context)) || ucs_fd_own(ud->channel->fd) < 0 ||
        fcntl(ud->channel->fd, F_SETFL, O_NONBLOCK) != 0 ||
        !(ud->send_cq = uct_ibv.create_cq(context, tx_depth, nullptr, nullptr, 0)) ||
        !(ud->recv_cq = uct_ibv.create_cq(context, rx_depth, nullptr, ud->channel, 0)))
        return false;

    cap.max_send_sge = cap.max_recv_sge = 1;
    struct ibv_qp_init_attr init = {
        .send_cq = ud->send_cq, .recv_cq = ud->recv_cq, .cap = cap, .qp_type = IBV_QPT_UD};
    struct ibv_qp_attr attr = {.qkey = UCT_IB_QKEY, .port_num = port->number};
    if (!(ud->qp = uct_ibv.create_qp(port->device->pd, &init))) {
        init.cap.max_inline_data = 0; /* not every device supports inline data */
        ud->qp = uct_ibv.create_qp(port->device->pd, &init);
    }
    ud->max_inline = init.cap.max_inline_data;

    bool is_open = ud->qp && activate_qp(ud->qp, &attr, IBV_QP_QKEY, 0, 0);
    for (int index = 0; index < rx_depth && is_open; index++)
        is_open = uct_ib_ud_qp_post_recv(ud, &(struct ibv_wc){.wr_id = index}, 1);
    return is_open && !(errno = ibv_req_notify_cq(ud->recv_cq, 0));
}

void uct_ib_ud_qp_close(uct_ib_ud_qp_t *ud)
{
    if (ud->qp)
        uct_ibv.destroy_qp(ud->qp);
    if (ud->recv_cq)
        uct_ibv.destroy_cq(ud->recv_cq);
    if (ud->send_cq)
        uct_ibv.destroy_cq(ud->send_cq);
    if (ud->channel) {
        ucs_fd_disown(ud->channel->fd);
        uct_ibv.destroy_comp_channel(ud->channel);
    }
    uct_ib_free_buffers(ud->buffers);
}

struct ibv_cq *uct_ib_ud_qp_get_event(uct_ib_ud_qp_t *ud)
{
    struct ibv_cq *cq;

    if (uct_ibv.get_cq_event(ud->channel, &cq, &(void *){}) != 0)
        return nullptr;
    uct_ibv.ack_cq_events(cq, 1);
    return cq;
}

/* A queue pair's timeout is 4096 ns << exponent, or infinite for 0. */
static uint8_t get_timeout_exponent(uint64_t timeout)
{
    uint8_t exponent = 1;

    while (exponent < 31 && 4096UL << exponent < (timeout == UCS_SETTING_AUTO ? UCS_SEC : timeout))
        exponent++;
    return timeout == UCS_SETTING_INF ? 0 : exponent;
}

uint8_t uct_ib_get_read_depth(const uct_ib_device_t *device)
{
    return ucs_min(ucs_min(device->attr.max_qp_rd_atom, device->attr.max_qp_init_rd_atom),
                   MAX_READ_DEPTH);
}

bool uct_ib_connect_rc_qp(const uct_ib_port_t *port, struct ibv_qp *qp,
                          const uct_ib_address_t *peer, uint32_t peer_qpn, uint32_t psn,
                          uint8_t peer_read_depth)
{
    bool has_atomics = port->device->attr.atomic_cap != IBV_ATOMIC_NONE;
    uint8_t depth = ucs_min(uct_ib_get_read_depth(port->device), peer_read_depth);
    struct ibv_qp_attr attr = {.port_num = port->number,
                               .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                                                  (has_atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0),
                               .ah_attr = uct_ib_make_ah_attr(port, peer),
                               .path_mtu = ucs_min(port->address.mtu, peer->mtu),
                               .dest_qp_num = peer_qpn,
                               .rq_psn = psn,
                               .sq_psn = psn,
                               .max_dest_rd_atomic = depth,
                               .max_rd_atomic = depth,
                               .min_rnr_timer = MIN_RNR_TIMER,
                               .rnr_retry = RNR_RETRY_INFINITE,
                               .timeout = get_timeout_exponent(port->settings.ack_timeout),
                               .retry_cnt = RETRY_COUNT};

    return activate_qp(qp, &attr, IBV_QP_ACCESS_FLAGS,
                       IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                       IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_MAX_QP_RD_ATOMIC);
}
