/* Connecting to a listener. */
#include <ucp/cm/cm_client.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/sys.h>
#include <uct/tl/tl_settings.h>

#include <errno.h>
#include <stdlib.h>

ucp_cm_conn_t *ucp_cm_conn_new(ucp_worker_t *worker, const uct_identity_t *identity)
{
    uct_identity_t peer_identity = *identity;

    peer_identity.id = ucs_random(); /* each connection is a peer, and a source, of its own */
    ucp_peer_t *peer = ucp_peer_get(worker, &peer_identity);
    if (!peer)
        return nullptr;

    ucp_cm_conn_t *cm_conn = peer->cm_conn = calloc(1, sizeof(*cm_conn));
    if (cm_conn)
        cm_conn->socket.fd = -1;
    else
        ucs_fail_errno("creating an endpoint");
    if (cm_conn && ucp_lane_new(peer) &&
        (cm_conn->ep = ucp_ep_new(peer, (uint32_t)UCP_EP_RANGE_LISTENER << UCP_EP_RANGE_SHIFT | 1)))
        return cm_conn;
    ucp_peer_destroy(peer);
    return nullptr;
}

static void stop_connecting(ucp_cm_conn_t *cm_conn, ucp_worker_t *worker)
{
    if (cm_conn->request.cm_id && ucs_map_get(&worker->cm_conns, cm_conn->request.cm_id) == cm_conn)
        ucs_map_remove(&worker->cm_conns, cm_conn->request.cm_id);
    ucs_timer_stop(&cm_conn->timer);
    ucs_fd_close(uct_connector_take_socket(&cm_conn->connector));
}

void ucp_cm_on_peer_error(ucp_peer_t *peer)
{
    if (!peer->cm_conn)
        return;
    stop_connecting(peer->cm_conn, peer->worker);
    ucs_fd_handler_close(&peer->worker->loop, &peer->cm_conn->socket);
}

uct_tl_iface_t *const *ucp_cm_select_adopting_iface(const ucp_worker_t *worker, int fd)
{
    uct_tl_iface_t *const *iface = worker->ifaces;

    while (*iface && !((*iface)->tl->can_adopt && (*iface)->tl->can_adopt(*iface, fd)))
        iface++;
    return iface;
}

ucs_status_t ucp_cm_read_sockaddr(const ucs_sock_addr_t *sockaddr, const char *field_name,
                                  ucs_sockaddr_t *address)
{
    ucs_sockaddr_t copy = {.v6 = {}};

    if (sockaddr->addr)
        memcpy(&copy, sockaddr->addr, ucs_min(sockaddr->addrlen, sizeof(copy)));
    if ((copy.any.sa_family != AF_INET && copy.any.sa_family != AF_INET6) ||
        sockaddr->addrlen < ucs_sockaddr_get_length(&copy))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "%s is not an IPv4 or IPv6 address; check its family and its addrlen",
                        field_name);
    *address = copy;
    return UCS_OK;
}

static void attach_conn(ucp_cm_conn_t *cm_conn, uct_conn_t *conn)
{
    ucp_lane_t *lane = cm_conn->ep->lane;

    stop_connecting(cm_conn, lane->worker);
    memcpy(lane->peer->name, conn->peer.name, sizeof(conn->peer.name));
    ucp_lane_attach(lane, conn);
    ucs_info("%s to %s uses %s/%s", cm_conn->ep->name, conn->peer.name, lane->transport,
             lane->device);
}

/* A close with the reply unread would send a reset, which could discard the last byte. */
static unsigned drain_socket(ucs_fd_handler_t *socket, uint32_t)
{
    ucp_cm_conn_t *cm_conn = ucs_container_of(socket, ucp_cm_conn_t, socket);

    ssize_t count = recv(socket->fd, &cm_conn->reply, sizeof(cm_conn->reply), 0);
    if (count == 0 || (count < 0 && errno != EAGAIN))
        ucs_fd_handler_close(&cm_conn->ep->worker->loop, socket);
    return 0;
}

ucs_status_t ucp_cm_on_conn_accept(uct_conn_t *conn)
{
    ucp_worker_t *worker = conn->iface->params.user;
    ucp_cm_conn_t *cm_conn = ucs_map_get(&worker->cm_conns, conn->peer.cm_id);

    if (!cm_conn || cm_conn->ep->lane->status != UCS_OK)
        return UCS_ERR_NO_ELEM;
    if (cm_conn->socket.fd < 0) /* the connection may overtake the acknowledgement of the request */
        cm_conn->socket.fd = uct_connector_take_socket(&cm_conn->connector);
    if (cm_conn->socket.fd >= 0) {
        send(cm_conn->socket.fd, "", 1, MSG_NOSIGNAL);
        ucs_fd_handler_set(&worker->loop, &cm_conn->socket, EPOLLIN);
    }
    cm_conn->socket.ready = drain_socket;
    attach_conn(cm_conn, conn);
    return UCS_OK;
}

static const char *describe_error(ucs_status_t status)
{
    switch (status) {
    case UCS_ERR_REJECTED:
        return "the server rejected the connection";
    case UCS_ERR_NOT_CONNECTED:
        return "nothing listens at that address; check that the server is running";
    case UCS_ERR_UNREACHABLE:
        return "no route or no common transport; check the address, and UCX_TLS and "
               "UCX_NET_DEVICES at both ends";
    case UCS_ERR_TIMED_OUT:
        return "the host did not respond within UCX_KEEPALIVE_INTERVAL; check the firewall";
    case UCS_ERR_UNSUPPORTED:
        return "the server uses another protocol; run the same release of Ferrule at both ends";
    case UCS_ERR_CONNECTION_RESET:
        return "closed without a reply; check that the server is a Ferrule listener";
    default:
        return ucs_status_string(status);
    }
}

/* A client with an error handler may be retrying until the server starts, so it logs no error. */
static unsigned fail_connect(ucp_cm_conn_t *cm_conn, ucs_status_t status)
{
    ucp_ep_t *ep = cm_conn->ep;

    ucs_log(ep->error_handler || ep->is_closing ? UCS_LOG_LEVEL_DIAG : UCS_LOG_LEVEL_ERROR,
            "cannot connect to the listener at %s: %s", ucs_sockaddr_format(&cm_conn->remote).text,
            describe_error(status));
    stop_connecting(cm_conn, ep->worker);
    ucs_fd_handler_close(&ep->worker->loop, &cm_conn->socket);
    ep->peer->is_disconnect_logged = true;
    ucp_peer_on_lane_error(ep->lane, status, false);
    return 1;
}

static ucs_status_t convert_errno(void)
{
    switch (errno) {
    case ECONNREFUSED:
        return UCS_ERR_NOT_CONNECTED;
    case ETIMEDOUT:
        return UCS_ERR_TIMED_OUT;
    case ECONNRESET:
    case EPIPE:
        return UCS_ERR_CONNECTION_RESET;
    default:
        return ucs_errno_is_resource_exhaustion() ? ucs_fail_errno("connecting to a listener")
                                                  : UCS_ERR_UNREACHABLE;
    }
}

static unsigned report_pending_error(ucs_timer_t *timer)
{
    ucp_cm_conn_t *cm_conn = ucs_container_of(timer, ucp_cm_conn_t, timer);

    return fail_connect(cm_conn, cm_conn->pending_error);
}

static void defer_error(ucp_cm_conn_t *cm_conn, ucs_status_t status, uint64_t delay)
{
    cm_conn->pending_error = status;
    ucs_timer_start(&cm_conn->ep->worker->loop, &cm_conn->timer, delay);
}

static int send_request(uct_connector_t *connector, int fd)
{
    ucp_cm_conn_t *cm_conn = ucs_container_of(connector, ucp_cm_conn_t, connector);
    ucp_worker_t *worker = cm_conn->ep->worker;
    ucp_address_t *address;
    size_t length;

    cm_conn->local = ucs_socket_get_local_address(fd);
    if (ucp_address_pack(worker, false, &address, &length) != UCS_OK)
        return ENOMEM;

    const uct_tl_iface_t *iface = *ucp_cm_select_adopting_iface(worker, fd);
    cm_conn->request.adopting_wire_id = iface ? iface->tl->wire_id : 0;
    struct iovec parts[] = {{.iov_base = &cm_conn->request, .iov_len = sizeof(cm_conn->request)},
                            {.iov_base = address, .iov_len = length}};
    ssize_t sent = sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
    int error = sent < 0 ? errno : (size_t)sent == sizeof(cm_conn->request) + length ? 0 : ENOBUFS;
    free(address);
    return error;
}

/* A network error reaches the error handler, however early it occurs. After a success the server
 * may take any time to reply, and TCP keepalive detects a failure of its host. */
static unsigned handle_connector_result(uct_connector_t *connector)
{
    ucp_cm_conn_t *cm_conn = ucs_container_of(connector, ucp_cm_conn_t, connector);

    cm_conn->socket.fd = uct_connector_take_socket(connector);
    errno = connector->error;
    ucs_status_t status = connector->error
                              ? convert_errno()
                              : ucs_fd_handler_set(connector->loop, &cm_conn->socket, EPOLLIN);
    if (status != UCS_OK)
        defer_error(cm_conn, status, 0);
    return 1;
}

static ucs_status_t start_connector(ucp_cm_conn_t *cm_conn)
{
    uct_connector_t *connector = &cm_conn->connector;

    uct_connector_start(connector);
    errno = connector->error;
    if (connector->is_bind_error)
        return ucs_fail(errno == EADDRINUSE ? UCS_ERR_BUSY : UCS_ERR_INVALID_ADDR,
                        "ucp_ep_create: cannot connect from %s (%m); give a free port and an "
                        "address of this host in local_sockaddr",
                        ucs_sockaddr_format(&connector->source).text);
    if (ucs_errno_is_resource_exhaustion())
        return ucs_fail_errno("connecting to a listener");
    if (connector->error != EINPROGRESS)
        handle_connector_result(connector);
    return UCS_OK;
}

static ucs_status_t handle_reply(ucp_cm_conn_t *cm_conn)
{
    ucp_worker_t *worker = cm_conn->ep->worker;
    ucp_cm_reply_t *reply = &cm_conn->reply;
    uct_conn_t *conn;

    ucs_status_t status = ucp_wire_read_status(&reply->status);
    if (status != UCS_OK || !reply->adopting_wire_id)
        return status;

    uct_tl_iface_t *iface = *ucp_cm_select_adopting_iface(worker, cm_conn->socket.fd);
    if (!iface || iface->tl->wire_id != reply->adopting_wire_id)
        return UCS_ERR_UNSUPPORTED;
    reply->server.name[sizeof(reply->server.name) - 1] = '\0';
    ucs_fd_handler_set(&worker->loop, &cm_conn->socket, 0);
    if ((status = iface->tl->adopt(iface, cm_conn->socket.fd, &reply->server, &conn)) != UCS_OK)
        return status;
    cm_conn->socket.fd = -1;
    attach_conn(cm_conn, conn);
    return UCS_OK;
}

static ucs_status_t read_reply(ucp_cm_conn_t *cm_conn)
{
    ucp_cm_reply_t *reply = &cm_conn->reply;

    if (cm_conn->reply_length == sizeof(*reply)) { /* only EOF follows the reply */
        ucs_fd_handler_close(&cm_conn->ep->worker->loop, &cm_conn->socket);
        defer_error(cm_conn, UCS_ERR_CONNECTION_RESET, UCP_CM_LATE_CONN_TIMEOUT);
        return UCS_OK;
    }

    ssize_t count = recv(cm_conn->socket.fd, (char *)reply + cm_conn->reply_length,
                         sizeof(*reply) - cm_conn->reply_length, 0);
    if (count == 0)
        return UCS_ERR_CONNECTION_RESET;
    if (count < 0)
        return errno == EAGAIN ? UCS_OK : convert_errno();
    cm_conn->reply_length += count;
    if (cm_conn->reply_length >= sizeof(reply->magic) && reply->magic != UCP_CM_MAGIC)
        return UCS_ERR_UNSUPPORTED;
    return cm_conn->reply_length == sizeof(*reply) ? handle_reply(cm_conn) : UCS_OK;
}

static unsigned handle_socket_event(ucs_fd_handler_t *socket, uint32_t)
{
    ucp_cm_conn_t *cm_conn = ucs_container_of(socket, ucp_cm_conn_t, socket);
    ucs_status_t status = read_reply(cm_conn);

    return status == UCS_OK ? 1 : fail_connect(cm_conn, status);
}

ucs_status_t ucp_cm_connect(ucp_worker_t *worker, const ucp_ep_params_t *params, ucp_ep_t **ep_p)
{
    ucs_sockaddr_t remote, source = {.v6 = {}};
    uct_identity_t server = {};

    ucs_status_t status =
        ucp_cm_read_sockaddr(&params->sockaddr, "ucp_ep_create: sockaddr", &remote);
    if (status == UCS_OK && (params->field_mask & UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR))
        status =
            ucp_cm_read_sockaddr(&params->local_sockaddr, "ucp_ep_create: local_sockaddr", &source);
    if (status != UCS_OK)
        return status;

    snprintf(server.name, sizeof(server.name), "%.47s", ucs_sockaddr_format(&remote).text);
    ucp_cm_conn_t *cm_conn = ucp_cm_conn_new(worker, &server);
    if (!cm_conn)
        return UCS_ERR_NO_MEMORY;

    bool sends_client_id = UCS_FIELD_OR(params, UCP_EP_PARAM_FIELD_FLAGS, flags, 0) &
                           UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
    worker->last_cm_id = worker->last_cm_id % UINT32_MAX + 1;
    cm_conn->request = (ucp_cm_request_t){.magic = UCP_CM_MAGIC,
                                          .version = UCT_WIRE_VERSION,
                                          .cm_id = worker->last_cm_id,
                                          .client_id = sends_client_id ? worker->client_id : 0};
    cm_conn->remote = remote;
    cm_conn->connector =
        (uct_connector_t){.loop = &worker->loop,
                          .remote = remote,
                          .source = source,
                          .timeout = uct_get_keepalive_timeout(worker->context->config),
                          .send_hello = send_request,
                          .complete = handle_connector_result};
    cm_conn->socket.ready = handle_socket_event;
    cm_conn->timer.expired = report_pending_error;
    if ((status = ucs_map_put(&worker->cm_conns, cm_conn->request.cm_id, cm_conn)) != UCS_OK ||
        (status = start_connector(cm_conn)) != UCS_OK) {
        ucp_peer_destroy(cm_conn->ep->peer);
        return status;
    }
    ucp_lane_mark_unflushed(cm_conn->ep->lane);
    *ep_p = cm_conn->ep;
    return UCS_OK;
}
