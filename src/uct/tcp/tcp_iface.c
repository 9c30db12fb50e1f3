/* Interfaces, connection life cycle, and polling. */
#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>
#include <uct/cm/drain.h>
#include <uct/cm/hello.h>
#include <uct/tcp/tcp_private.h>

#include <netinet/tcp.h>
#include <stdlib.h>

typedef struct {
    ucs_port_range_t port_range;
} tcp_settings_t;

static const ucs_setting_t settings[] = {
    {.name = "TCP_PORT_RANGE",
     .type = &ucs_type_port_range,
     .offset = offsetof(tcp_settings_t, port_range),
     .default_text = "0",
     .help =
         "The ports on which workers may accept TCP connections. Each worker on a host takes one."},
    {}};

static const ucs_setting_group_t tcp_settings = {.settings = settings,
                                                 .size = sizeof(tcp_settings_t)};

bool tcp_buffer_acquire(tcp_conn_t *conn, tcp_buffer_t *buffer)
{
    tcp_iface_t *iface = tcp_conn_get_iface(conn);

    buffer->bytes =
        iface->spare_count ? iface->spare_buffers[--iface->spare_count] : malloc(TCP_BUFFER_SIZE);
    if (ucs_unlikely(!buffer->bytes && !iface->is_out_of_memory))
        ucs_fail_errno("tcp: postponing a message");
    iface->is_out_of_memory = !buffer->bytes;
    return buffer->bytes;
}

/* Does nothing unless `buffer` is empty. */
void tcp_buffer_release(tcp_conn_t *conn, tcp_buffer_t *buffer)
{
    tcp_iface_t *iface = tcp_conn_get_iface(conn);

    if (!buffer->bytes || tcp_buffer_get_length(buffer) > 0)
        return;
    if (iface->spare_count < TCP_SPARE_BUFFERS)
        iface->spare_buffers[iface->spare_count++] = buffer->bytes;
    else
        free(buffer->bytes);
    *buffer = (tcp_buffer_t){nullptr, buffer->start % TCP_ALIGN, buffer->start % TCP_ALIGN};
}

static unsigned progress_active_conns(tcp_iface_t *iface)
{
    ucs_list_t batch;
    unsigned work = 0;

    ucs_list_init(&batch);
    ucs_list_splice(&batch, &iface->active);
    while (!ucs_list_is_empty(&batch)) {
        tcp_conn_t *conn = ucs_list_first(&batch, tcp_conn_t, active_link);
        ucs_list_detach(&conn->active_link);
        work += tcp_poll_output(conn);
        tcp_consume_peeked(conn);
        if (conn->backlog)
            work += tcp_receive(conn);
    }
    iface->idle_polls = 0;
    return work;
}

/* Polling for input costs a system call, so an idle interface polls rarely if the loop has other
 * pollers. A connection that has had all recent input is read directly, which saves epoll_wait. */
static unsigned tcp_poll(ucs_poller_t *poller)
{
    constexpr unsigned IDLE_POLLS = 4096;
    constexpr unsigned IDLE_STRIDE = 256;
    constexpr unsigned OTHERS_STRIDE = 8;
    constexpr unsigned LONG_STREAK = 2;
    tcp_iface_t *iface = ucs_container_of(poller, tcp_iface_t, poller);
    ucs_loop_t *loop = iface->super.params.loop;

    unsigned work = ucs_list_is_empty(&iface->active) ? 0 : progress_active_conns(iface);
    if (work > 0)
        return work;

    iface->polls++;
    if (iface->idle_polls < IDLE_POLLS)
        iface->idle_polls++;
    else if (loop->pollers->next)
        return iface->polls % IDLE_STRIDE ? 0 : ucs_loop_poll_fds(loop);

    tcp_conn_t *last_rx_conn = iface->last_rx_conn;
    if (!last_rx_conn || last_rx_conn->backlog || iface->blocked_count > 0 ||
        (iface->open_count > 1 &&
         (iface->streak < LONG_STREAK || iface->polls % OTHERS_STRIDE == 0)))
        return ucs_loop_poll_fds(loop);
    return tcp_receive(last_rx_conn);
}

static ucs_status_t tcp_arm(ucs_poller_t *poller)
{
    tcp_iface_t *iface = ucs_container_of(poller, tcp_iface_t, poller);

    return ucs_list_is_empty(&iface->active) ? UCS_OK : UCS_ERR_BUSY;
}

static unsigned handle_socket_event(ucs_fd_handler_t *socket, uint32_t events)
{
    tcp_conn_t *conn = ucs_container_of(socket, tcp_conn_t, socket);
    unsigned work = 0;

    if (events & EPOLLOUT) {
        work += tcp_flush_output(conn);
        tcp_conn_activate(conn);
    }
    return (events & ~EPOLLOUT) && !conn->backlog ? work + tcp_receive(conn) : work;
}

static void destroy_conn(ucs_deferred_free_t *deferred_free)
{
    tcp_conn_t *conn = ucs_container_of(deferred_free, tcp_conn_t, deferred_free);

    free(conn->in.bytes);
    free(conn->out.bytes);
    free(conn);
}

static tcp_conn_t *create_conn(tcp_iface_t *iface, const uct_identity_t *peer)
{
    tcp_conn_t *conn = malloc(sizeof(*conn));
    if (!conn) {
        ucs_fail_errno("tcp: creating a connection");
        return nullptr;
    }

    *conn = (tcp_conn_t){
        .super = {.ops = {.send = tcp_send,
                          .reserve = tcp_reserve,
                          .commit = tcp_commit,
                          .close = tcp_conn_close,
                          .recv_into = tcp_recv_into,
                          .confirm_delivery = tcp_confirm_delivery,
                          .is_receiving = tcp_is_receiving},
                  .iface = &iface->super,
                  .sizes = {.max_frame = TCP_MAX_FRAME,
                            .fragment = TCP_PACKET,
                            .max_data = TCP_MAX_DATA,
                            .eager_size = 256UL * UCS_KIB},
                  .peer = *peer},
        .state = TCP_CONNECTING,
        .socket = {.ready = handle_socket_event, .fd = -1},
        .unbatched_count = TCP_UNBATCHED_SENDS,
        .blocked = true,
        .timer.expired = tcp_check_delivery,
        .deferred_free.destroy = destroy_conn,
    };
    ucs_list_init(&conn->active_link);
    ucs_list_append(&iface->conns, &conn->iface_link);
    return conn;
}

ucs_status_t tcp_conn_start(tcp_conn_t *conn, int fd)
{
    tcp_iface_t *iface = tcp_conn_get_iface(conn);

    conn->socket.fd = fd;
    ucs_status_t status = ucs_fd_handler_set(tcp_conn_get_loop(conn), &conn->socket, EPOLLIN);
    if (status != UCS_OK) {
        conn->socket.fd = -1;
        return status;
    }

    ucs_socket_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    if (conn->same_host) /* there is no congestion, and pacing would only add delay */
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
    else
        ucs_socket_keep_alive(fd, tcp_get_keepalive_timeout(iface));
    ucs_fd_set_disconnect_byte(fd, TCP_RECORD_DISCONNECT);
    conn->state = TCP_OPEN;
    conn->blocked = false;
    iface->open_count++;
    iface->idle_polls = 0;
    ucs_poller_start(tcp_conn_get_loop(conn), &iface->poller);
    return UCS_OK;
}

void tcp_conn_stop(tcp_conn_t *conn, tcp_state_t state)
{
    tcp_iface_t *iface = tcp_conn_get_iface(conn);

    if (conn->socket.events & EPOLLOUT)
        iface->blocked_count--;
    if (conn->socket.events && --iface->open_count == 0)
        ucs_poller_stop(tcp_conn_get_loop(conn), &iface->poller);
    if (iface->last_rx_conn == conn)
        iface->last_rx_conn = nullptr;
    conn->state = state;
    conn->backlog = false;
    ucs_fd_handler_set(tcp_conn_get_loop(conn), &conn->socket, 0);
    ucs_list_detach(&conn->active_link);
    ucs_timer_stop(&conn->timer);
    tcp_connect_cleanup(conn);
    if (state == TCP_CLOSED) {
        conn->blocked = true;
        ucs_fd_handler_close(tcp_conn_get_loop(conn), &conn->socket);
    }
}

void tcp_conn_discard(tcp_conn_t *conn)
{
    tcp_conn_stop(conn, TCP_CLOSED);
    ucs_list_detach(&conn->iface_link);
    ucs_loop_defer_free(tcp_conn_get_loop(conn), &conn->deferred_free);
}

static const uct_inet_subnet_t *find_socket_subnet(const tcp_iface_t *iface, int fd)
{
    ucs_sockaddr_t address = ucs_socket_get_local_address(fd);
    struct in6_addr ip = ucs_sockaddr_get_ip(&address);

    return uct_inet_find_subnet(&iface->inet, &ip);
}

/* Takes the connected socket `fd` on success. */
static tcp_conn_t *create_conn_on_socket(tcp_iface_t *iface, int fd, const uct_identity_t *peer)
{
    const uct_inet_subnet_t *subnet = find_socket_subnet(iface, fd);
    tcp_conn_t *conn = create_conn(iface, peer);
    if (!conn)
        return nullptr;

    conn->same_host = ucs_socket_is_local(fd);
    conn->super.device = subnet ? subnet->device : "unknown";
    if (tcp_conn_start(conn, fd) == UCS_OK)
        return conn;
    tcp_conn_discard(conn);
    return nullptr;
}

static bool tcp_can_adopt(const uct_tl_iface_t *iface, int fd)
{
    const uct_inet_subnet_t *subnet =
        find_socket_subnet(ucs_container_of(iface, tcp_iface_t, super), fd);
    return subnet && subnet->allowed;
}

static ucs_status_t tcp_adopt(uct_tl_iface_t *iface, int fd, const uct_identity_t *peer,
                              uct_conn_t **conn_p)
{
    tcp_conn_t *conn = create_conn_on_socket(ucs_container_of(iface, tcp_iface_t, super), fd, peer);
    if (!conn)
        return UCS_ERR_NO_MEMORY;
    *conn_p = &conn->super;
    return UCS_OK;
}

/* A hello gets no reply: its sender may have been killed, and a byte from this side would then
 * destroy the output that the sender's kernel still holds. */
static int accept_conn(uct_acceptor_t *acceptor, int fd, const void *hello_bytes, size_t)
{
    tcp_iface_t *iface = ucs_container_of(acceptor, tcp_iface_t, acceptor);
    const uct_tl_iface_params_t *params = &iface->super.params;
    const uct_hello_t *hello = hello_bytes;
    tcp_conn_t *conn = nullptr;
    uct_identity_t peer;

    if (hello->magic == TCP_IDENTITY_QUERY)
        send(fd, &params->self.id, sizeof(params->self.id), MSG_NOSIGNAL);
    else if (uct_hello_check(&iface->super, hello, &peer))
        conn = create_conn_on_socket(iface, fd, &peer);
    if (!conn) {
        ucs_fd_close(fd);
        return 0;
    }

    if (params->callbacks->on_accept(&conn->super) != UCS_OK)
        tcp_conn_close(&conn->super);
    return conn->state == TCP_OPEN ? 1 + (int)tcp_receive(conn) : 1;
}

static bool tcp_is_reachable(const uct_tl_iface_t *super, const uct_identity_t *,
                             const void *address, size_t length)
{
    const tcp_iface_t *iface = ucs_container_of(super, tcp_iface_t, super);
    uct_inet_route_t routes[UCT_INET_MAX_IPS];

    return uct_inet_get_routes(&iface->inet, address, length, routes) > 0;
}

static ucs_status_t tcp_connect(uct_tl_iface_t *iface, const uct_identity_t *peer,
                                const void *address, size_t length, uct_conn_t **conn_p)
{
    tcp_conn_t *conn = create_conn(ucs_container_of(iface, tcp_iface_t, super), peer);
    if (!conn)
        return UCS_ERR_NO_MEMORY;

    ucs_status_t status = tcp_start_connect(conn, address, length);
    if (status == UCS_OK)
        *conn_p = &conn->super;
    else
        tcp_conn_discard(conn);
    return status;
}

/* Workers that start together would all try the same ports, so each begins at a random one. */
static ucs_status_t open_acceptor(tcp_iface_t *iface)
{
    static const uct_acceptor_ops_t ops = {.max_hello_length = sizeof(uct_hello_t),
                                           .accept_conn = accept_conn};
    const uct_tl_iface_params_t *params = &iface->super.params;
    const tcp_settings_t *values = ucs_config_get_values(params->config, &tcp_settings);
    ucs_port_range_t range = values->port_range;
    unsigned count = range.last - range.first + 1;

    for (unsigned i = 0; i < count; i++) {
        ucs_sockaddr_set_port(&iface->inet.local, range.first + (params->self.id + i) % count);
        ucs_status_t status = uct_acceptor_open(&iface->acceptor, &ops, params->loop,
                                                &iface->inet.local, params->self.id);
        if (status != UCS_ERR_BUSY)
            return status;
    }
    return ucs_fail(UCS_ERR_BUSY,
                    "tcp: all ports of UCX_TCP_PORT_RANGE=%s are taken; give one for each worker",
                    ucs_config_get(params->config, "TCP_PORT_RANGE"));
}

static ucs_status_t tcp_open(const uct_tl_iface_params_t *params, uct_tl_iface_t **iface_p)
{
    tcp_iface_t *iface = calloc(1, sizeof(*iface));
    if (!iface)
        return ucs_fail_errno("tcp: opening");

    ucs_status_t status = uct_inet_init(&iface->inet, params->config, params->device);
    iface->super = (uct_tl_iface_t){.tl = &uct_tcp_tl,
                                    .params = *params,
                                    .address = &iface->inet.address,
                                    .address_length = iface->inet.address_length};
    if (status != UCS_OK || (status = open_acceptor(iface)) != UCS_OK) {
        uct_inet_cleanup(&iface->inet);
        free(iface);
        return status;
    }

    ucs_sockaddr_t bound = ucs_socket_get_local_address(iface->acceptor.socket.fd);
    iface->inet.address.port = ucs_sockaddr_get_port(&bound);
    iface->inet.address.probe_port =
        iface->acceptor.responder_fd < 0 ? 0 : iface->inet.address.port;
    iface->poller = (ucs_poller_t){.poll = tcp_poll, .arm = tcp_arm};
    iface->keepalive_timer.expired = tcp_check_keepalive;
    ucs_list_init(&iface->active);
    ucs_list_init(&iface->conns);
    uct_drain_count_iface();
    *iface_p = &iface->super;
    return UCS_OK;
}

static void tcp_close(uct_tl_iface_t *super)
{
    tcp_iface_t *iface = ucs_container_of(super, tcp_iface_t, super);

    uct_acceptor_close(&iface->acceptor);
    tcp_finish_lingering(iface);
    uct_drain_release_iface();
    ucs_timer_stop(&iface->keepalive_timer);
    while (iface->spare_count > 0)
        free(iface->spare_buffers[--iface->spare_count]);
    uct_inet_cleanup(&iface->inet);
    free(iface);
}

const uct_tl_t uct_tcp_tl = {
    .name = "tcp",
    .aliases = "tcp",
    .wire_id = 3,
    .reach = UCT_REACH_NETWORK,
    .latency = 10e-6,
    .bandwidth = 2.5e9,
    .settings = &tcp_settings,
    .list_devices = uct_inet_list_devices,
    .open = tcp_open,
    .close = tcp_close,
    .is_reachable = tcp_is_reachable,
    .connect = tcp_connect,
    .can_adopt = tcp_can_adopt,
    .adopt = tcp_adopt,
};
