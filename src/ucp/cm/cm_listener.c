/* Listeners and connection requests; see cm_client.h. */
#include <ucp/cm/cm_client.h>
#include <ucp/core/select.h>
#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>
#include <uct/cm/acceptor.h>
#include <uct/tl/tl_settings.h>

#include <stdlib.h>

typedef struct ucp_listener {
    ucp_worker_t *worker;
    uct_acceptor_t acceptor;
    ucp_listener_conn_handler_t conn_handler;
    ucp_listener_accept_handler_t accept_handler;
    ucs_list_t requests; /* passed to conn_handler, and not yet accepted or rejected */
    ucs_list_t link;     /* in the worker */
    ucs_deferred_free_t deferred_free;
} ucp_listener_t;

typedef struct ucp_conn_request {
    ucs_list_t link;
    int fd;
    ucs_sockaddr_t local, remote;
    ucp_address_view_t client;
    ucp_cm_request_t header;
    uint8_t address[];
} ucp_conn_request_t;

/* Protects each listener's `requests`, because another worker's thread may accept a request. */
static pthread_mutex_t requests_lock = PTHREAD_MUTEX_INITIALIZER;

static void send_reply(int fd, ucp_cm_reply_t reply)
{
    reply.magic = UCP_CM_MAGIC;
    reply.server.token = 0;
    send(fd, &reply, sizeof(reply), MSG_NOSIGNAL); /* the connection reports a disconnect */
}

static void reject_socket(int fd, ucs_status_t status)
{
    send_reply(fd, (ucp_cm_reply_t){.status = status});
    ucs_fd_close(fd);
}

/* With UCS_OK, the caller has taken over request->fd. */
static void free_request(ucp_conn_request_t *request, ucs_status_t status)
{
    pthread_mutex_lock(&requests_lock);
    ucs_list_remove(&request->link);
    pthread_mutex_unlock(&requests_lock);
    if (status != UCS_OK)
        reject_socket(request->fd, status);
    free(request);
}

static unsigned handle_client_disconnect(ucs_timer_t *timer)
{
    ucp_lane_t *lane = ucs_container_of(timer, ucp_cm_conn_t, timer)->ep->lane;

    if (lane->status == UCS_OK)
        ucp_peer_on_lane_error(lane, UCS_ERR_CONNECTION_RESET, false);
    return 1;
}

/* The transport may never report a client that exited before it accepted the connection. */
static unsigned close_socket(ucs_fd_handler_t *socket, uint32_t)
{
    ucp_cm_conn_t *cm_conn = ucs_container_of(socket, ucp_cm_conn_t, socket);
    ucs_loop_t *loop = &cm_conn->ep->worker->loop;
    char ack_byte;

    if (recv(socket->fd, &ack_byte, 1, 0) != 1) {
        cm_conn->timer.expired = handle_client_disconnect;
        ucs_timer_start(loop, &cm_conn->timer, UCP_CM_LATE_CONN_TIMEOUT);
    }
    ucs_fd_handler_close(loop, socket);
    return 0;
}

/* Returns the interface that adopts the socket of `request`, or nullptr to connect back. */
static uct_tl_iface_t *select_adopter(const ucp_worker_t *worker, const ucp_conn_request_t *request)
{
    uct_tl_iface_t *const *iface = ucp_cm_select_adopting_iface(worker, request->fd);

    return *iface && (*iface)->tl->wire_id == request->header.adopting_wire_id &&
                   iface <= ucp_select_iface(worker->ifaces, &request->client)
               ? *iface
               : nullptr;
}

ucs_status_t ucp_cm_accept(ucp_worker_t *worker, ucp_conn_request_h request, ucp_ep_t **ep_p)
{
    if (!request)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "ucp_ep_create: conn_request is NULL");

    uct_tl_iface_t *adopter = select_adopter(worker, request);
    ucp_cm_conn_t *cm_conn = ucp_cm_conn_new(worker, &request->client.identity);
    ucs_status_t status = UCS_ERR_NO_MEMORY;
    uct_conn_t *conn;

    if (cm_conn)
        status = adopter
                     ? adopter->tl->adopt(adopter, request->fd, &request->client.identity, &conn)
                     : ucp_peer_connect(cm_conn->ep->peer, &request->client, &conn);
    if (status == UCS_OK) {
        send_reply(request->fd,
                   (ucp_cm_reply_t){.adopting_wire_id = adopter ? adopter->tl->wire_id : 0,
                                    .server = worker->identity});
        ucp_lane_attach(cm_conn->ep->lane, conn);
        cm_conn->local = request->local;
        cm_conn->remote = request->remote;
        if (!adopter) { /* if this fails, only the transport detects a client failure */
            cm_conn->socket = (ucs_fd_handler_t){.ready = close_socket, .fd = request->fd};
            ucs_fd_handler_set(&worker->loop, &cm_conn->socket, EPOLLIN);
        }
        *ep_p = cm_conn->ep;
    } else if (cm_conn) {
        ucp_peer_destroy(cm_conn->ep->peer);
    }
    free_request(request, status);
    return status;
}

ucs_status_t ucp_listener_reject(ucp_listener_h, ucp_conn_request_h conn_request)
{
    free_request(conn_request, UCS_ERR_REJECTED);
    return UCS_OK;
}

ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr)
{
    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR)
        ucs_sockaddr_store(&conn_request->remote, &attr->client_address);
    if (attr->field_mask & UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID)
        attr->client_id = conn_request->header.client_id;
    return UCS_OK;
}

static size_t get_request_length(const void *bytes, size_t length)
{
    const ucp_cm_request_t *header = bytes;
    const uct_packed_header_t *packed_header = (const uct_packed_header_t *)(header + 1);

    if (length >= sizeof(header->magic) && header->magic != UCP_CM_MAGIC)
        return 0;
    if (length < sizeof(*header) + sizeof(*packed_header))
        return sizeof(*header) + sizeof(*packed_header);
    return packed_header->length >= sizeof(*packed_header) ? sizeof(*header) + packed_header->length
                                                           : 0;
}

static ucs_status_t new_request(ucp_listener_t *listener, int fd, const ucp_cm_request_t *header,
                                size_t length, ucp_conn_request_t **request_p)
{
    if (header->version != UCT_WIRE_VERSION || header->cm_id == 0) {
        ucs_diag("rejected a connection request with wire version %u, expected %u", header->version,
                 UCT_WIRE_VERSION);
        return UCS_ERR_UNSUPPORTED;
    }

    ucp_conn_request_t *request = malloc(sizeof(*request) + length - sizeof(*header));
    if (!request)
        return ucs_fail_errno("allocating a connection request");
    *request = (ucp_conn_request_t){.fd = fd,
                                    .local = ucs_socket_get_local_address(fd),
                                    .remote = ucs_socket_get_remote_address(fd),
                                    .header = *header};
    memcpy(request->address, header + 1, length - sizeof(*header));
    ucs_status_t status = ucp_address_unpack((ucp_address_t *)request->address, &request->client);
    if (status != UCS_OK) {
        free(request);
        return status;
    }

    request->client.identity.cm_id = header->cm_id;
    ucs_socket_keep_alive(fd, uct_get_keepalive_timeout(listener->worker->context->config));
    pthread_mutex_lock(&requests_lock);
    ucs_list_append(&listener->requests, &request->link);
    pthread_mutex_unlock(&requests_lock);
    *request_p = request;
    return UCS_OK;
}

static int handle_request(uct_acceptor_t *acceptor, int fd, const void *bytes, size_t length)
{
    ucp_listener_t *listener = ucs_container_of(acceptor, ucp_listener_t, acceptor);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST};
    ucp_ep_t *ep;

    ucs_status_t status = new_request(listener, fd, bytes, length, &params.conn_request);
    if (status != UCS_OK) {
        reject_socket(fd, status);
    } else if (listener->conn_handler.cb) {
        listener->conn_handler.cb(params.conn_request, listener->conn_handler.arg);
    } else if (ucp_cm_accept(listener->worker, params.conn_request, &ep) == UCS_OK) {
        ucp_ep_apply_params(ep, &params);
        listener->accept_handler.cb(ep, listener->accept_handler.arg);
    }
    return 1;
}

static void free_listener(ucs_deferred_free_t *deferred_free)
{
    free(ucs_container_of(deferred_free, ucp_listener_t, deferred_free));
}

ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p)
{
    static const uct_acceptor_ops_t ops = {.max_hello_length =
                                               sizeof(ucp_cm_request_t) + UCP_MAX_ADDRESS,
                                           .get_hello_length = get_request_length,
                                           .accept_conn = handle_request};
    ucp_listener_t initial = {.worker = worker, .deferred_free.destroy = free_listener};
    ucs_sockaddr_t address;

    if (params && (params->field_mask & UCP_LISTENER_PARAM_FIELD_CONN_HANDLER))
        initial.conn_handler = params->conn_handler;
    if (params && (params->field_mask & UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER))
        initial.accept_handler = params->accept_handler;
    if (!initial.conn_handler.cb == !initial.accept_handler.cb ||
        !(params->field_mask & UCP_LISTENER_PARAM_FIELD_SOCK_ADDR))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_listener_create: set sockaddr and exactly one of conn_handler and "
                        "accept_handler, with their bits in field_mask");
    ucs_status_t status =
        ucp_cm_read_sockaddr(&params->sockaddr, "ucp_listener_create: sockaddr", &address);
    if (status != UCS_OK)
        return status;

    ucp_listener_t *listener = malloc(sizeof(*listener));
    if (!listener)
        return ucs_fail_errno("creating a listener");
    *listener = initial;
    ucs_list_init(&listener->requests);

    UCP_WORKER_LOCK_SCOPE(worker);
    status = uct_acceptor_open(&listener->acceptor, &ops, &worker->loop, &address, 0);
    if (status == UCS_ERR_BUSY)
        ucs_error("ucp_listener_create: %s is taken; choose another port, or 0 for any",
                  ucs_sockaddr_format(&address).text);
    if (status != UCS_OK) {
        free(listener);
        return status;
    }
    ucs_list_append(&worker->listeners, &listener->link);
    *listener_p = listener;
    return UCS_OK;
}

static void close_listener(ucp_listener_t *listener)
{
    uct_acceptor_close(&listener->acceptor);
    ucs_list_for_each(ucp_conn_request_t, request, &listener->requests, link)
        free_request(request, UCS_ERR_REJECTED);
    ucs_list_remove(&listener->link);
    ucp_worker_defer_free(listener->worker, &listener->deferred_free);
}

void ucp_listener_destroy(ucp_listener_h listener)
{
    if (ucp_context_is_inherited(listener->worker->context))
        return;
    UCP_WORKER_LOCK_SCOPE(listener->worker);
    close_listener(listener);
}

void ucp_listeners_cleanup(ucp_worker_t *worker)
{
    ucs_list_for_each(ucp_listener_t, listener, &worker->listeners, link)
        close_listener(listener);
}

ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr)
{
    ucs_sockaddr_t address = ucs_socket_get_local_address(listener->acceptor.socket.fd);

    if (attr->field_mask & UCP_LISTENER_ATTR_FIELD_SOCKADDR)
        ucs_sockaddr_store(&address, &attr->sockaddr);
    return UCS_OK;
}
