#include <ucs/debug/log.h>
#include <uct/ib/control_qp.h>

#include <sched.h>

constexpr unsigned RX_DEPTH = 128;
constexpr unsigned TX_DEPTH = ucs_array_size((uct_ib_control_qp_t){}.handles);

/* A full send queue with no completion for this long is stalled, and sends stop waiting for it. */
constexpr uint64_t STALL_TIMEOUT = 20 * UCS_MSEC;

bool uct_ib_control_qp_open(uct_ib_control_qp_t *control, const uct_ib_port_t *port,
                            size_t message_size)
{
    struct ibv_qp_cap cap = {.max_send_wr = TX_DEPTH, .max_recv_wr = RX_DEPTH};

    *control = (uct_ib_control_qp_t){.port = port, .send_lock = PTHREAD_MUTEX_INITIALIZER};
    return uct_ib_ud_qp_open(&control->ud, port, cap, UCT_IB_GRH_SIZE + message_size);
}

static void complete_send(uct_ib_control_qp_t *control)
{
    uct_ibv.destroy_ah(control->handles[control->completed_count++ % TX_DEPTH]);
}

void uct_ib_control_qp_close(uct_ib_control_qp_t *control)
{
    uct_ib_ud_qp_close(&control->ud);
    while (control->completed_count != control->posted_count)
        complete_send(control);
}

/* Returns the number of sends still in progress. */
static unsigned poll_sends(uct_ib_control_qp_t *control)
{
    while (ibv_poll_cq(control->ud.send_cq, 1, &(struct ibv_wc){}) > 0)
        complete_send(control);
    return control->posted_count - control->completed_count;
}

bool uct_ib_control_qp_is_sending(uct_ib_control_qp_t *control)
{
    pthread_mutex_lock(&control->send_lock);
    bool is_sending = poll_sends(control) > 0 && ucs_now() - control->posted_at < UCS_SEC;
    pthread_mutex_unlock(&control->send_lock);
    return is_sending;
}

/* UD sends complete with no help from a peer. Dropping at once would drop the same peers' probes
 * in every burst. */
static bool wait_for_send_slot(uct_ib_control_qp_t *control)
{
    for (; poll_sends(control) == TX_DEPTH; sched_yield()) {
        if (ucs_now() - control->posted_at > STALL_TIMEOUT)
            return false;
    }
    return true;
}

static bool post_send(uct_ib_control_qp_t *control, struct ibv_ah *handle, uint32_t qpn,
                      const void *message)
{
    size_t index = control->posted_count % TX_DEPTH;
    char *buffer = uct_ib_ud_qp_get_buffer(&control->ud, RX_DEPTH + index);
    size_t length = control->ud.buffer_size - UCT_IB_GRH_SIZE;
    struct ibv_sge sge = uct_ib_make_sge(buffer, length, control->ud.buffers->lkey);
    struct ibv_send_wr *bad_wr,
        wr = {.sg_list = &sge,
              .num_sge = 1,
              .opcode = IBV_WR_SEND,
              .send_flags = IBV_SEND_SIGNALED,
              .wr.ud = {.ah = handle, .remote_qpn = qpn, .remote_qkey = UCT_IB_QKEY}};

    memcpy(buffer, message, length);
    if (ibv_post_send(control->ud.qp, &wr, &bad_wr) != 0)
        return false;
    control->handles[index] = handle;
    control->posted_count++;
    control->posted_at = ucs_now();
    return true;
}

void uct_ib_control_qp_send(uct_ib_control_qp_t *control, const uct_ib_address_t *destination,
                            uint32_t qpn, const void *message)
{
    struct ibv_ah_attr path = uct_ib_make_ah_attr(control->port, destination);
    struct ibv_ah *handle = uct_ibv.create_ah(control->port->device->pd, &path);
    if (!handle) {
        uct_ib_log_errno(control->port->device, UCS_LOG_LEVEL_DIAG, "ibv_create_ah");
        return;
    }

    pthread_mutex_lock(&control->send_lock);
    bool is_posted = wait_for_send_slot(control) && post_send(control, handle, qpn, message);
    pthread_mutex_unlock(&control->send_lock);
    if (!is_posted)
        uct_ibv.destroy_ah(handle);
}

void uct_ib_control_qp_receive(uct_ib_control_qp_t *control,
                               void (*handle_message)(void *arg, const void *message), void *arg)
{
    struct ibv_wc wc;

    pthread_mutex_lock(&control->send_lock);
    poll_sends(control); /* releases their address handles, which are NIC objects on RoCE */
    pthread_mutex_unlock(&control->send_lock);
    ibv_req_notify_cq(control->ud.recv_cq, 0);
    for (unsigned i = 0; i < RX_DEPTH && ibv_poll_cq(control->ud.recv_cq, 1, &wc) > 0; i++) {
        if (wc.status != IBV_WC_SUCCESS)
            continue;
        if (wc.byte_len == control->ud.buffer_size)
            handle_message(arg, uct_ib_ud_qp_get_buffer(&control->ud, wc.wr_id) + UCT_IB_GRH_SIZE);
        uct_ib_ud_qp_post_recv(&control->ud, &wc, 1);
    }
}

uct_probe_address_t uct_ib_make_probe_address(const uct_ib_address_t *port, uint32_t qpn)
{
    uct_probe_address_t address = {.number = qpn};

    static_assert(sizeof(*port) <= sizeof(address.host));
    memcpy(address.host, port, sizeof(*port));
    return address;
}

static void send_probe(uct_liveness_t *liveness, const uct_probe_address_t *destination,
                       const uct_probe_t *probe)
{
    uct_ib_address_t port;

    memcpy(&port, destination->host, sizeof(port));
    uct_ib_control_qp_send(&ucs_container_of(liveness, uct_ib_probe_qp_t, liveness)->control, &port,
                           destination->number, probe);
}

static void handle_probe(void *liveness, const void *probe)
{
    uct_liveness_handle_probe(liveness, probe);
}

static void receive_probes(uct_liveness_t *liveness)
{
    uct_ib_probe_qp_t *probe_qp = ucs_container_of(liveness, uct_ib_probe_qp_t, liveness);

    if (uct_ib_ud_qp_get_event(&probe_qp->control.ud))
        uct_ib_control_qp_receive(&probe_qp->control, handle_probe, liveness);
}

bool uct_ib_probe_qp_open(uct_ib_probe_qp_t *probe_qp, const uct_ib_port_t *port)
{
    probe_qp->ops = (uct_liveness_ops_t){.send = send_probe, .receive = receive_probes};
    if (!uct_ib_control_qp_open(&probe_qp->control, port, sizeof(uct_probe_t)))
        return false;
    probe_qp->liveness = (uct_liveness_t){
        .ops = &probe_qp->ops,
        .fd = probe_qp->control.ud.channel->fd,
        .address = uct_ib_make_probe_address(&port->address, probe_qp->control.ud.qp->qp_num)};
    return true;
}

void uct_ib_probe_qp_close(uct_ib_probe_qp_t *probe_qp)
{
    uct_liveness_stop(&probe_qp->liveness);
    uct_ib_control_qp_close(&probe_qp->control);
}
