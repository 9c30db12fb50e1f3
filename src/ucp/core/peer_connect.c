/* Connecting to a peer and accepting its connections, with the epochs that peer.h describes. */
#include <ucp/core/lane.h>
#include <ucp/core/select.h>
#include <ucs/debug/log.h>
#include <uct/tl/tl_settings.h>

#include <stdlib.h>

/* Entries in each of a worker's two `failed_epochs` maps. */
constexpr size_t MAX_FAILED_EPOCHS = 16384;

/* Of the last failed connection that this worker, and the remote worker, initiated; or 0. */
typedef union {
    struct {
        uint32_t local, remote;
    };
    void *map_value;
} ucp_failed_epochs_t;

/* The arguments for a second `connect`, which happens after the user has freed the address. */
struct ucp_fallback {
    uct_tl_iface_t *iface;
    ucp_address_view_t remote; /* points to `part` */
    uint8_t part[];
};

static ucp_failed_epochs_t get_failed_epochs(const ucp_peer_t *peer)
{
    const ucs_map_t *maps = peer->worker->failed_epochs;
    void *value = ucs_map_get(&maps[0], peer->id);

    return (ucp_failed_epochs_t){.map_value = value ? value : ucs_map_get(&maps[1], peer->id)};
}

void ucp_peer_record_failed_epochs(const ucp_peer_t *peer)
{
    ucs_map_t *maps = peer->worker->failed_epochs;
    ucp_failed_epochs_t epochs = get_failed_epochs(peer);

    if (peer->epoch)
        epochs.local = peer->epoch;
    if (peer->remote_epoch)
        epochs.remote = peer->remote_epoch;
    if (maps[0].count >= MAX_FAILED_EPOCHS) {
        ucs_map_cleanup(&maps[1]);
        maps[1] = maps[0];
        maps[0] = (ucs_map_t){};
    }
    if (ucs_map_put(&maps[0], peer->id, epochs.map_value) != UCS_OK)
        ucs_fail_errno("recording the epochs of a failed connection");
}

/* Stores the epochs for the hello in `remote`. A sockaddr connection has none. */
static void start_epoch(ucp_peer_t *peer, uct_identity_t *remote)
{
    ucp_worker_t *worker = peer->worker;

    if (peer->cm_conn)
        return;
    remote->failed_epoch = get_failed_epochs(peer).remote;
    remote->epoch = peer->epoch = worker->last_epoch = worker->last_epoch % UINT32_MAX + 1;
}

static ucs_status_t connect_iface(uct_tl_iface_t *iface, const ucp_address_view_t *remote,
                                  uct_conn_t **conn_p)
{
    const uint8_t *part = ucp_address_find_part(remote, iface->tl);
    return iface->tl->connect(iface, &remote->identity, part + UCP_PART_HEADER_SIZE,
                              ucp_address_get_part_length(part), conn_p);
}

/* Returns whether `peer` can fall back to `iface`, which may be nullptr. */
static bool prepare_fallback(ucp_peer_t *peer, const ucp_address_view_t *remote,
                             uct_tl_iface_t *iface)
{
    if (!iface)
        return false;

    const uint8_t *part = ucp_address_find_part(remote, iface->tl);
    size_t length = ucp_address_get_next_part(part) - part;
    struct ucp_fallback *fallback = peer->fallback = malloc(sizeof(*fallback) + length);
    if (!fallback)
        return false;
    fallback->iface = iface;
    fallback->remote = (ucp_address_view_t){.identity = remote->identity,
                                            .parts = fallback->part,
                                            .end = mempcpy(fallback->part, part, length)};
    return true;
}

static ucs_status_t report_unreachable(const ucp_worker_t *worker, const ucp_address_view_t *remote)
{
    const uct_settings_t *settings = uct_get_settings(worker->context->config);
    ucp_tl_names_t local_names = "", remote_names = "";

    for (uct_tl_iface_t *const *iface = worker->ifaces; *iface; iface++)
        ucp_append_tl_name(local_names, ",", (*iface)->tl);
    for (const uct_tl_t *const *tl = uct_transports; *tl; tl++) {
        if (ucp_address_find_part(remote, *tl))
            ucp_append_tl_name(remote_names, ",", *tl);
    }
    return ucs_fail(
        UCS_ERR_UNREACHABLE,
        "no transport reaches %s: the peer has [%s] and this worker has [%s], and sm needs "
        "the same host, network namespace and user; check UCX_TLS (here %s) and UCX_NET_DEVICES "
        "(here %s) at both ends",
        remote->identity.name, remote_names, local_names, settings->tls, settings->net_devices);
}

ucs_status_t ucp_peer_connect(ucp_peer_t *peer, ucp_address_view_t *remote, uct_conn_t **conn_p)
{
    ucp_worker_t *worker = peer->worker;

    start_epoch(peer, &remote->identity);
    for (uct_tl_iface_t *const *iface = worker->ifaces; *(iface = ucp_select_iface(iface, remote));
         iface++) {
        ucs_status_t status = connect_iface(*iface, remote, conn_p);
        if (status == UCS_OK && (*iface)->supports_fallback)
            (*conn_p)->can_fall_back =
                prepare_fallback(peer, remote, *ucp_select_fallback_iface(iface, remote));
        if (status == UCS_ERR_NOT_CONNECTED)
            return ucs_fail(UCS_ERR_UNREACHABLE,
                            "cannot connect to %s over %s (UCX_TLS=%s): the worker no longer "
                            "exists; use the address of a running worker",
                            remote->identity.name, (*iface)->tl->name,
                            uct_get_settings(worker->context->config)->tls);
        if (status != UCS_ERR_UNREACHABLE)
            return status;
    }
    return report_unreachable(worker, remote);
}

/* Replaces the connection of `lane`, which has sent no frame, and keeps the queued transfers. */
static bool try_fallback(ucp_lane_t *lane)
{
    ucp_peer_t *peer = lane->peer;
    uct_conn_t *conn;

    start_epoch(peer, &peer->fallback->remote.identity);
    if (connect_iface(peer->fallback->iface, &peer->fallback->remote, &conn) != UCS_OK)
        return false;

    ucs_warn("cannot connect to %s over %s/%s, so %s is tried; if that peer is running, check the "
             "RDMA network and UCX_NET_DEVICES",
             peer->name, lane->transport, lane->device, conn->iface->tl->name);
    lane->conn->ops.close(lane->conn);
    peer->rma.has_rdma_writes = false; /* the NIC has accepted no put */
    ucp_lane_attach(lane, conn);
    return true;
}

void ucp_peer_on_conn_disconnect(uct_conn_t *conn, ucs_status_t status, bool is_graceful)
{
    ucp_lane_t *lane = conn->user;

    if (!conn->can_fall_back || status != UCS_ERR_UNREACHABLE || lane->peer->status != UCS_OK ||
        !try_fallback(lane))
        ucp_peer_on_lane_error(lane, status, is_graceful);
}

/* Whether the initiator of a connection has discarded the state that `peer` corresponds to. */
static bool is_reconnect(const ucp_peer_t *peer, const uct_identity_t *initiator)
{
    return (peer->remote_epoch && initiator->epoch != peer->remote_epoch) ||
           (peer->epoch && initiator->failed_epoch == peer->epoch);
}

/* Whether `epoch` is `failed_epoch` or older. Either is 0 if it is unknown. */
static bool is_stale_epoch(uint32_t epoch, uint32_t failed_epoch)
{
    return epoch && failed_epoch && (int32_t)(epoch - failed_epoch) <= 0;
}

uct_rx_status_t ucp_peer_handle_failed_epoch_frame(ucp_lane_t *lane, uint64_t epoch, void *, size_t)
{
    lane->peer->stale_remote_epoch = epoch;
    if (!is_stale_epoch(lane->peer->remote_epoch, epoch))
        return UCT_RX_OK;
    ucp_lane_set_pending_error(lane, UCS_ERR_CONNECTION_RESET);
    return UCT_RX_AGAIN; /* blocks the following frames until the lane closes */
}

ucs_status_t ucp_peer_on_conn_accept(uct_conn_t *conn)
{
    ucp_worker_t *worker = conn->iface->params.user;

    ucp_peer_t *peer = ucp_peer_find(worker, conn->peer.id);
    if (peer &&
        (is_stale_epoch(conn->peer.epoch, peer->remote_epoch ? peer->remote_epoch - 1 : 0) ||
         is_stale_epoch(conn->peer.epoch, peer->stale_remote_epoch)))
        return UCS_ERR_CONNECTION_RESET; /* a newer connection has overtaken this one */
    if (peer && is_reconnect(peer, &conn->peer))
        ucp_peer_reset(peer);
    if (!(peer = ucp_peer_get(worker, &conn->peer)))
        return UCS_ERR_NO_MEMORY;

    peer->remote_epoch = conn->peer.epoch;
    ucs_status_t status = ucp_peer_add_conn(peer, conn);
    uint32_t failed_epoch = get_failed_epochs(peer).local;
    if (status == UCS_OK && failed_epoch)
        ucp_lane_send_ctrl(conn->user, UCP_FRAME_FAILED_EPOCH, failed_epoch, nullptr, 0);
    ucp_peer_release_if_unused(peer);
    return status;
}
