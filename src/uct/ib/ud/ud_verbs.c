/* The datagram reliability layer over one UD queue pair. */
#include <ucs/debug/log.h>
#include <uct/dgram/dgram.h>
#include <uct/ib/control_qp.h>
#include <uct/ib/ib_transports.h>
#include <uct/tl/tl_settings.h>

#include <search.h>
#include <stdlib.h>

constexpr size_t RX_DEPTH = 256;
constexpr size_t TX_DEPTH = 128;
constexpr size_t SIGNAL_INTERVAL = 32;
constexpr unsigned MAX_INLINE = 128;

typedef struct [[gnu::packed, gnu::aligned(4)]] {
    uct_ib_address_t port;
    uint32_t qpn, probe_qpn;
    uint64_t netns_id; /* omitted from a truncated address */
} ud_address_t;

static_assert(sizeof(ud_address_t) == 36 && sizeof(ud_address_t) <= DGRAM_MAX_RETURN_ADDRESS);

/* Posted sends may outlive their connection, so an entry stays until the interface closes. */
typedef struct {
    uct_ib_address_t port;
    struct ibv_ah *ah;
} ah_entry_t;

typedef struct {
    dgram_iface_t super;
    uct_ib_port_t port;
    ud_address_t address;
    uct_ib_probe_qp_t probe_qp;
    uct_ib_ud_qp_t ud;
    uint64_t tx_posted, tx_completed;
    uint64_t tx_drain_end; /* tx_posted after the last send of the drain */
    struct ibv_wc rx_wcs[UCT_IB_RX_BATCH];
    int rx_wc_count; /* polled by ud_arm, and not yet processed */
    bool is_armed;
    void *ah_tree;
} ud_iface_t;

static ud_iface_t *get_ud_iface(dgram_iface_t *iface)
{
    return ucs_container_of(iface, ud_iface_t, super);
}

static size_t get_mtu_bytes(uint8_t mtu)
{
    return 128UL << mtu;
}

/* Returns the number of free send buffers. */
static size_t poll_tx(ud_iface_t *iface)
{
    struct ibv_wc wcs[TX_DEPTH / SIGNAL_INTERVAL];

    int count = ibv_poll_cq(iface->ud.send_cq, ucs_array_size(wcs), wcs);
    for (int i = 0; i < count; i++) {
        if (wcs[i].status != IBV_WC_SUCCESS)
            dgram_iface_set_failed(&iface->super, uct_ibv.wc_status_str(wcs[i].status));
        iface->tx_completed = wcs[i].wr_id;
    }
    return TX_DEPTH - (iface->tx_posted - iface->tx_completed);
}

static size_t ud_send(dgram_iface_t *super, const dgram_path_t *path, const struct iovec *datagrams,
                      size_t count)
{
    ud_iface_t *iface = get_ud_iface(super);
    struct ibv_send_wr wrs[DGRAM_BATCH], *bad_wr;
    struct ibv_sge sges[DGRAM_BATCH];

    if (iface->tx_posted - iface->tx_completed + count > TX_DEPTH / 2)
        count = ucs_min(count, poll_tx(iface));
    for (size_t i = 0; i < count; i++) {
        uint64_t wr_id = iface->tx_posted + i + 1;
        void *data = datagrams[i].iov_base;
        size_t length = datagrams[i].iov_len;
        unsigned flags =
            wr_id % SIGNAL_INTERVAL && !super->drain.start_time ? 0 : IBV_SEND_SIGNALED;

        if (length <= iface->ud.max_inline)
            flags |= IBV_SEND_INLINE;
        else
            data = memcpy(uct_ib_ud_qp_get_buffer(&iface->ud, RX_DEPTH + wr_id % TX_DEPTH), data,
                          length);
        sges[i] = uct_ib_make_sge(data, length, iface->ud.buffers->lkey);
        wrs[i] = (struct ibv_send_wr){
            .wr_id = wr_id,
            .next = i + 1 < count ? &wrs[i + 1] : nullptr,
            .sg_list = &sges[i],
            .num_sge = 1,
            .opcode = IBV_WR_SEND,
            .send_flags = flags,
            .wr.ud = {.ah = path->ib.ah, .remote_qpn = path->ib.qpn, .remote_qkey = UCT_IB_QKEY}};
    }
    if (count > 0 && ibv_post_send(iface->ud.qp, wrs, &bad_wr) != 0)
        count = bad_wr - wrs;
    iface->tx_posted += count;
    if (super->drain.start_time)
        iface->tx_drain_end = iface->tx_posted;
    return count;
}

static bool ud_is_sending(dgram_iface_t *super)
{
    ud_iface_t *iface = get_ud_iface(super);

    poll_tx(iface);
    return iface->tx_completed < iface->tx_drain_end &&
           ucs_now() - super->drain.start_time < UCS_SEC;
}

static int poll_rx(ud_iface_t *iface)
{
    if (iface->rx_wc_count <= 0)
        iface->rx_wc_count = ibv_poll_cq(iface->ud.recv_cq, UCT_IB_RX_BATCH, iface->rx_wcs);
    return iface->rx_wc_count;
}

static bool ud_receive(dgram_iface_t *super)
{
    ud_iface_t *iface = get_ud_iface(super);
    int count = poll_rx(iface);

    if (count <= 0)
        return false;
    iface->rx_wc_count = 0;
    for (int i = 0; i < count; i++) {
        const struct ibv_wc *wc = &iface->rx_wcs[i];
        if (wc->status != IBV_WC_SUCCESS) {
            dgram_iface_set_failed(super, uct_ibv.wc_status_str(wc->status));
            return false;
        }
        dgram_on_datagram(super, uct_ib_ud_qp_get_buffer(&iface->ud, wc->wr_id) + UCT_IB_GRH_SIZE,
                          wc->byte_len - UCT_IB_GRH_SIZE, nullptr);
    }
    if (!uct_ib_ud_qp_post_recv(&iface->ud, iface->rx_wcs, count))
        dgram_iface_set_failed(super, strerror(errno));
    return count == UCT_IB_RX_BATCH;
}

static ucs_status_t ud_arm(dgram_iface_t *super)
{
    ud_iface_t *iface = get_ud_iface(super);

    iface->is_armed = iface->is_armed || ibv_req_notify_cq(iface->ud.recv_cq, 0) == 0;
    return iface->is_armed && poll_rx(iface) <= 0 ? UCS_OK : UCS_ERR_BUSY;
}

static void ud_disarm(dgram_iface_t *super)
{
    while (uct_ib_ud_qp_get_event(&get_ud_iface(super)->ud))
        get_ud_iface(super)->is_armed = false;
}

static int compare_ah_entries(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(uct_ib_address_t));
}

static void free_ah_entry(void *arg)
{
    ah_entry_t *entry = arg;

    if (entry->ah)
        uct_ibv.destroy_ah(entry->ah);
    free(entry);
}

static struct ibv_ah *get_ah(ud_iface_t *iface, const uct_ib_address_t *peer)
{
    ah_entry_t **cached_entry = tfind(peer, &iface->ah_tree, compare_ah_entries);
    if (cached_entry)
        return (*cached_entry)->ah;

    struct ibv_ah_attr attr = uct_ib_make_ah_attr(&iface->port, peer);
    ah_entry_t *entry = malloc(sizeof(*entry));
    if (!entry)
        return nullptr;
    *entry = (ah_entry_t){.port = *peer, .ah = uct_ibv.create_ah(iface->port.device->pd, &attr)};
    if (entry->ah && tsearch(entry, &iface->ah_tree, compare_ah_entries))
        return entry->ah;
    uct_ib_log_errno(iface->port.device, UCS_LOG_LEVEL_DIAG, "ibv_create_ah");
    free_ah_entry(entry);
    return nullptr;
}

/* Returns all zeros, which no port reaches, if `length` is too small. */
static ud_address_t unpack_address(const void *address, size_t length)
{
    constexpr size_t MIN_LENGTH = offsetof(ud_address_t, netns_id);
    ud_address_t peer = {};

    if (length >= MIN_LENGTH)
        memcpy(&peer, address, length < sizeof(peer) ? MIN_LENGTH : sizeof(peer));
    return peer;
}

static bool ud_is_reachable(const uct_tl_iface_t *super, const uct_identity_t *,
                            const void *address, size_t length)
{
    ud_address_t peer = unpack_address(address, length);
    return uct_ib_is_reachable(&ucs_container_of(super, ud_iface_t, super.super)->port, &peer.port);
}

static size_t ud_get_paths(dgram_iface_t *super, const void *address, size_t length,
                           dgram_path_t *paths)
{
    ud_address_t peer = unpack_address(address, length);

    if (!uct_ib_is_reachable(&get_ud_iface(super)->port, &peer.port))
        return 0;
    *paths = (dgram_path_t){.ib = {.ah = get_ah(get_ud_iface(super), &peer.port),
                                   .qpn = peer.qpn,
                                   .mtu = get_mtu_bytes(peer.port.mtu)}};
    return paths->ib.ah != nullptr;
}

static size_t ud_get_mtu(dgram_iface_t *super, const dgram_path_t *path, bool,
                         const char **device_p)
{
    *device_p = get_ud_iface(super)->port.name;
    return path->ib.mtu;
}

static void ud_init_monitor(dgram_iface_t *, const void *address, size_t length,
                            uct_monitor_t *monitor)
{
    ud_address_t peer = unpack_address(address, length);

    monitor->address = uct_ib_make_probe_address(&peer.port, peer.probe_qpn);
    monitor->netns_id = peer.netns_id;
}

/* Scans the receive buffers, so that a peer can close while this worker makes no progress calls.
 * A stale buffer also holds a packet that has arrived, so the completion queue is not needed. */
static uint32_t ud_add_unread_packets(uct_liveness_t *liveness, uint64_t conn_id, uint32_t next)
{
    ud_iface_t *iface = ucs_container_of(liveness, ud_iface_t, probe_qp.liveness);
    dgram_unread_t unread = {.conn_id = conn_id, .next = next};

    for (size_t index = 0; index < RX_DEPTH; index++) {
        const volatile dgram_header_t *source =
            (void *)(uct_ib_ud_qp_get_buffer(&iface->ud, index) + UCT_IB_GRH_SIZE);
        dgram_header_t header = *source, second_copy = *source;
        if (memcmp(&header, &second_copy, sizeof(header)) == 0) /* else the NIC is writing there */
            dgram_unread_add(&unread, &header);
    }
    return dgram_unread_get_end(&unread);
}

static void ud_destroy(dgram_iface_t *super)
{
    ud_iface_t *iface = get_ud_iface(super);

    uct_ib_probe_qp_close(&iface->probe_qp); /* first, because the internal thread reads `ud` */
    uct_ib_ud_qp_close(&iface->ud);
    tdestroy(iface->ah_tree, free_ah_entry);
    uct_ib_port_close(&iface->port);
    free(iface);
}

static const dgram_ops_t ud_ops = {.send = ud_send,
                                   .receive = ud_receive,
                                   .arm = ud_arm,
                                   .disarm = ud_disarm,
                                   .get_paths = ud_get_paths,
                                   .get_mtu = ud_get_mtu,
                                   .init_monitor = ud_init_monitor,
                                   .is_sending = ud_is_sending,
                                   .destroy = ud_destroy};

static ucs_status_t init_iface(ud_iface_t *iface, const uct_tl_iface_params_t *params)
{
    struct ibv_qp_cap cap = {
        .max_send_wr = TX_DEPTH, .max_recv_wr = RX_DEPTH, .max_inline_data = MAX_INLINE};
    size_t mtu = get_mtu_bytes(iface->port.address.mtu);
    size_t buffer_size = ucs_align_up(UCT_IB_GRH_SIZE + mtu, UCS_CACHE_LINE);
    uct_liveness_t *liveness = &iface->probe_qp.liveness;

    if (!uct_ib_ud_qp_open(&iface->ud, &iface->port, cap, buffer_size) ||
        !uct_ib_probe_qp_open(&iface->probe_qp, &iface->port)) {
        bool has_rc = !params->device && uct_tl_is_allowed(&uct_rc_verbs_tl, params->config);
        uct_ib_log_errno(iface->port.device, has_rc ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_WARN,
                         "opening ud_verbs for a worker");
        return UCS_ERR_NO_DEVICE;
    }
    iface->probe_qp.ops.add_unread_input = ud_add_unread_packets;
    iface->super.super = (uct_tl_iface_t){.tl = &uct_ud_verbs_tl,
                                          .params = *params,
                                          .address = &iface->address,
                                          .address_length = sizeof(iface->address),
                                          .supports_fallback = true};
    iface->super.max_size = mtu;
    iface->super.min_cost = mtu + UCS_KIB;
    iface->super.rx_capacity = RX_DEPTH * iface->super.min_cost * 3 / 4; /* the rest is for ACKs */

    ucs_status_t status = dgram_iface_init(&iface->super, &ud_ops, iface->ud.channel->fd, liveness);
    iface->address = (ud_address_t){.port = iface->port.address,
                                    .qpn = iface->ud.qp->qp_num,
                                    .probe_qpn = liveness->address.number,
                                    .netns_id = liveness->netns_id};
    return status;
}

static ucs_status_t ud_open(const uct_tl_iface_params_t *params, uct_tl_iface_t **iface_p)
{
    ud_iface_t *iface = calloc(1, sizeof(*iface));
    if (!iface)
        return ucs_fail_errno("ud_verbs: allocating an interface");

    ucs_status_t status = uct_ib_port_open(params->config, params->device, false, &iface->port);
    if (status != UCS_OK)
        free(iface);
    else if ((status = init_iface(iface, params)) != UCS_OK)
        ud_destroy(&iface->super);
    else
        *iface_p = &iface->super.super;
    return status;
}

const uct_tl_t uct_ud_verbs_tl = {.name = "ud_verbs",
                                  .aliases = "ud_verbs ud_v ud ib",
                                  .wire_id = 7,
                                  .reach = UCT_REACH_NETWORK,
                                  .latency = 1.5e-6,
                                  .bandwidth = 6e9,
                                  .settings = &uct_ib_settings, /* udp adds dgram_settings */
                                  .list_devices = uct_ib_list_ports,
                                  .open = ud_open,
                                  .close = dgram_close,
                                  .is_reachable = ud_is_reachable,
                                  .connect = dgram_connect};
