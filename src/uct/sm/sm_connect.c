/* The socket side of `sm`: opening interfaces, connecting, accepting and disconnecting. */
#include <ucs/debug/log.h>
#include <ucs/memory/shm.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/socket.h>
#include <uct/cm/hello.h>
#include <uct/cm/local_socket.h>
#include <uct/sm/sm_private.h>
#include <uct/tl/tl_settings.h>

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

constexpr uint64_t RETRY_DELAY = UCS_MSEC;
constexpr int NO_FD = -1;
constexpr int LOST_FD = -2;
constexpr int MAX_CTRL_READS = 16;

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} fd_message_t;

/* The always empty ring of connections in SM_DISCONNECTED. */
static uct_ring_t empty_ring;

static bool send_with_fd(int socket_fd, const void *bytes, size_t length, int fd)
{
    fd_message_t control = {.header = {.cmsg_len = CMSG_LEN(sizeof(fd)),
                                       .cmsg_level = SOL_SOCKET,
                                       .cmsg_type = SCM_RIGHTS}};
    struct iovec iov = {(void *)bytes, length};
    struct msghdr message = {.msg_iov = &iov,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};

    memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
    return sendmsg(socket_fd, &message, MSG_NOSIGNAL) == (ssize_t)length;
}

/* Sets *fd to the attached descriptor, to NO_FD, or to LOST_FD if descriptors are exhausted. */
static ssize_t receive_with_fd(int socket_fd, void *bytes, size_t length, int flags, int *fd)
{
    fd_message_t control = {};
    struct iovec iov = {bytes, length};
    struct msghdr message = {.msg_iov = &iov,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof(*fd))};

    ssize_t received = recvmsg(socket_fd, &message, flags | MSG_CMSG_CLOEXEC);
    *fd = received > 0 && (message.msg_flags & MSG_CTRUNC) ? LOST_FD : NO_FD;
    if (received > 0 && control.header.cmsg_type == SCM_RIGHTS &&
        control.header.cmsg_len == CMSG_LEN(sizeof(*fd))) {
        memcpy(fd, CMSG_DATA(&control.header), sizeof(*fd));
        if (ucs_fd_own(*fd) < 0)
            *fd = LOST_FD;
    }
    return received;
}

bool sm_send_ctrl(const sm_conn_t *conn, uint8_t ctrl, int fd)
{
    return fd < 0 ? send(conn->socket.fd, &ctrl, 1, MSG_NOSIGNAL) == 1
                  : send_with_fd(conn->socket.fd, &ctrl, 1, fd);
}

bool sm_read_ctrl(sm_conn_t *conn)
{
    uint8_t messages[256];
    int fd;

    for (int i = 0; i < MAX_CTRL_READS; i++) {
        ssize_t count = receive_with_fd(conn->socket.fd, messages, sizeof(messages), 0, &fd);
        if (count <= 0)
            return count < 0 && (errno == EAGAIN || errno == EINTR);

        if (fd >= 0 && !conn->peer_doorbell && ucs_shm_is_valid(fd, sizeof(sm_doorbell_t)))
            conn->peer_doorbell = ucs_shm_map(fd, sizeof(sm_doorbell_t));
        ucs_fd_close(fd);
        if (memchr(messages, SM_CTRL_DISCONNECT, count))
            conn->is_disconnect_received = true;
        if (memchr(messages, SM_CTRL_WAKE, count))
            sm_conn_activate(conn);
    }
    return true;
}

/* Returns the peer's pid (0 if not visible in this pid namespace), or -1 if it has another uid. */
static pid_t check_peer_cred(int socket_fd)
{
    struct ucred peer;

    return getsockopt(socket_fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)}) == 0 &&
                   peer.uid == geteuid()
               ? peer.pid
               : -1;
}

static void attach_segment(sm_conn_t *conn, int side)
{
    sm_segment_t *segment = conn->segment;

    conn->local = &segment->sides[side];
    conn->remote = &segment->sides[!side];
    conn->writer =
        (uct_ring_writer_t){.ring = &segment->rings[side], .credit = &conn->remote->credit};
    conn->reader =
        (uct_ring_reader_t){.ring = &segment->rings[!side], .credit = &conn->local->credit};
    conn->super.claim_words_out = segment->claim_words[side];
    conn->super.claim_words_in = segment->claim_words[!side];
    ucs_numa_prefer_local(conn->reader.ring, sizeof(uct_ring_t));
}

/* Two workers connect to each other at about the same time, so only active connections are
 * searched. */
static void pair_reverse_conn(sm_conn_t *conn)
{
    ucs_list_for_each(sm_conn_t, other, &sm_conn_get_iface(conn)->active, poll_link) {
        if (other->super.peer.id == conn->super.peer.id && !other->reverse_conn) {
            conn->reverse_conn = other;
            other->reverse_conn = conn;
            return;
        }
    }
}

static void open_conn(sm_conn_t *conn, pid_t pid)
{
    conn->super.pid = pid;
    conn->super.can_cma_read = pid > 0 && sm_conn_get_iface(conn)->is_cma_allowed;
    ucs_fd_set_disconnect_byte(conn->socket.fd, SM_CTRL_DISCONNECT);
    conn->super.ops = sm_conn_ops;
    conn->state = SM_OPEN;
    pair_reverse_conn(conn);
    sm_notify_add_conn(conn);
}

/* The segment stays mapped, because a callback further up the stack may be reading a frame. */
static void stop_conn(sm_conn_t *conn)
{
    if (conn->state == SM_OPEN)
        sm_notify_remove_conn(conn);
    if (conn->reverse_conn)
        conn->reverse_conn->reverse_conn = nullptr;
    conn->reverse_conn = nullptr;
    conn->state = SM_DISCONNECTED;
    conn->reader.ring = &empty_ring;
    ucs_timer_stop(&conn->timer);
    ucs_fd_handler_close(sm_conn_get_loop(conn), &conn->socket);
    ucs_fd_close(conn->segment_fd);
    conn->segment_fd = -1;
}

void sm_conn_disconnect(sm_conn_t *conn, ucs_status_t status)
{
    if (conn->state == SM_DISCONNECTED)
        return;
    stop_conn(conn);
    conn->super.iface->params.callbacks->on_disconnect(&conn->super, status,
                                                       conn->is_disconnect_received);
}

void sm_conn_close(uct_conn_t *super)
{
    sm_conn_t *conn = sm_get_conn(super);

    if (conn->state == SM_OPEN)
        sm_send_ctrl(conn, SM_CTRL_DISCONNECT, -1);
    stop_conn(conn);
    ucs_list_remove(&conn->iface_link);
    ucs_loop_defer_free(sm_conn_get_loop(conn), &conn->deferred_free);
}

static void destroy_conn(ucs_deferred_free_t *deferred_free)
{
    sm_conn_t *conn = ucs_container_of(deferred_free, sm_conn_t, deferred_free);

    if (conn->segment)
        munmap(conn->segment, sizeof(sm_segment_t));
    if (conn->peer_doorbell)
        munmap(conn->peer_doorbell, sizeof(sm_doorbell_t));
    free(conn);
}

/* Delivers the frames left in the ring before on_disconnect. */
static unsigned finish_disconnect(sm_conn_t *conn)
{
    unsigned work = 0;

    for (unsigned done;
         conn->state == SM_DISCONNECTING && work < 2 * UCT_RING_SLOTS && (done = sm_receive(conn));)
        work += done;
    if (conn->state == SM_DISCONNECTING && uct_ring_peek(&conn->reader)) {
        ucs_timer_start(sm_conn_get_loop(conn), &conn->timer, RETRY_DELAY);
        return work;
    }
    sm_conn_disconnect(conn, UCS_ERR_CONNECTION_RESET);
    return work + 1;
}

/* Also returns UCS_OK after scheduling a retry, if the peer's backlog is full or the user's limit
 * of descriptors in flight is reached. */
static ucs_status_t try_connect(sm_conn_t *conn)
{
    uct_hello_t hello = uct_hello_make(conn->super.iface, &conn->super.peer);

    if ((conn->socket.fd = uct_local_socket_connect(conn->super.iface, conn->super.peer.id)) >= 0) {
        pid_t pid = check_peer_cred(conn->socket.fd);
        if (pid < 0)
            return UCS_ERR_UNREACHABLE;
        if (send_with_fd(conn->socket.fd, &hello, sizeof(hello), conn->segment_fd)) {
            ucs_fd_close(conn->segment_fd);
            conn->segment_fd = -1;
            open_conn(conn, pid);
            return ucs_fd_handler_set(sm_conn_get_loop(conn), &conn->socket, EPOLLIN);
        }
    }
    if (errno == ECONNREFUSED)
        return UCS_ERR_NOT_CONNECTED;
    if (errno != EAGAIN && errno != ETOOMANYREFS && errno != EPIPE && errno != ECONNRESET &&
        errno != EINTR)
        return ucs_fail_errno("sm: connecting");
    ucs_fd_handler_close(sm_conn_get_loop(conn), &conn->socket);
    ucs_timer_start(sm_conn_get_loop(conn), &conn->timer, RETRY_DELAY);
    return UCS_OK;
}

static unsigned handle_socket_event(ucs_fd_handler_t *fd_handler, uint32_t)
{
    sm_conn_t *conn = ucs_container_of(fd_handler, sm_conn_t, socket);

    if (sm_read_ctrl(conn))
        return sm_receive(conn);

    sm_notify_remove_conn(conn);
    conn->state = SM_DISCONNECTING;
    ucs_fd_handler_close(sm_conn_get_loop(conn), fd_handler);
    /* The upper layer must see any other connection from this peer before on_disconnect. */
    unsigned work = uct_acceptor_poll(&sm_conn_get_iface(conn)->acceptor);
    return work + finish_disconnect(conn);
}

static unsigned handle_timer(ucs_timer_t *timer)
{
    sm_conn_t *conn = ucs_container_of(timer, sm_conn_t, timer);

    if (conn->state == SM_DISCONNECTING)
        return finish_disconnect(conn);

    ucs_status_t status = try_connect(conn);
    if (status != UCS_OK)
        sm_conn_disconnect(conn, status);
    return conn->state != SM_CONNECTING;
}

static sm_conn_t *create_conn(sm_iface_t *iface, const uct_identity_t *peer)
{
    sm_conn_t *conn = aligned_alloc(UCS_CACHE_LINE, ucs_align_up(sizeof(*conn), UCS_CACHE_LINE));
    if (!conn)
        return nullptr;

    *conn = (sm_conn_t){
        .super = {.ops = sm_connecting_ops,
                  .iface = &iface->super,
                  .sizes = sm_get_sizes(),
                  .device = "memory",
                  .peer = *peer},
        .state = SM_CONNECTING,
        .segment_fd = -1,
        .socket = {.ready = handle_socket_event, .fd = -1},
        .timer.expired = handle_timer,
        .deferred_free.destroy = destroy_conn,
    };
    ucs_list_append(&iface->conns, &conn->iface_link);
    return conn;
}

/* The hello, which carries the segment, stays in the socket until the segment is mapped. The
 * segment may hold completed sends, so resource exhaustion must not drop the connection. */
static int accept_conn(uct_acceptor_t *acceptor, int fd, const void *hello, size_t)
{
    sm_iface_t *iface = ucs_container_of(acceptor, sm_iface_t, acceptor);
    pid_t pid = check_peer_cred(fd);
    int segment_fd = NO_FD;
    uct_hello_t buffer;
    uct_identity_t peer;

    if (pid >= 0 && uct_hello_check(&iface->super, hello, &peer))
        receive_with_fd(fd, &buffer, sizeof(buffer), MSG_PEEK, &segment_fd);
    if (segment_fd == LOST_FD) {
        errno = EMFILE;
        return UCT_ACCEPT_RETRY;
    }
    if (!ucs_shm_is_valid(segment_fd, sizeof(sm_segment_t))) {
        ucs_fd_close(segment_fd);
        ucs_fd_close(fd);
        return 0;
    }

    sm_conn_t *conn = create_conn(iface, &peer);
    if (conn)
        conn->segment = ucs_shm_map(segment_fd, sizeof(sm_segment_t));
    ucs_fd_close(segment_fd);
    if (!conn)
        return UCT_ACCEPT_RETRY;
    conn->socket.fd = fd;
    if (!conn->segment || ucs_fd_handler_set(acceptor->loop, &conn->socket, EPOLLIN) != UCS_OK) {
        conn->socket.fd = -1;
        sm_conn_close(&conn->super);
        return UCT_ACCEPT_RETRY;
    }

    recv(fd, &buffer, sizeof(buffer), 0);
    attach_segment(conn, 1);
    open_conn(conn, pid);
    if (iface->super.params.callbacks->on_accept(&conn->super) != UCS_OK)
        sm_conn_close(&conn->super);
    return 1 + (int)sm_receive(conn);
}

static bool sm_is_reachable(const uct_tl_iface_t *iface, const uct_identity_t *,
                            const void *address, size_t length)
{
    return length == iface->address_length && memcmp(address, iface->address, length) == 0;
}

static ucs_status_t sm_connect(uct_tl_iface_t *iface, const uct_identity_t *peer, const void *,
                               size_t, uct_conn_t **conn_p)
{
    sm_conn_t *conn = create_conn(ucs_container_of(iface, sm_iface_t, super), peer);
    if (!conn)
        return ucs_fail_errno("sm: creating a connection");

    ucs_status_t status;
    conn->segment_fd = ucs_shm_create("ferrule-rings", sizeof(sm_segment_t));
    if (conn->segment_fd >= 0 &&
        (conn->segment = ucs_shm_map(conn->segment_fd, sizeof(sm_segment_t)))) {
        attach_segment(conn, 0);
        conn->local->notify_flags.may_sleep = iface->params.self.may_sleep != 0;
        conn->remote->notify_flags.may_sleep = peer->may_sleep != 0;
        status = try_connect(conn);
    } else {
        status = ucs_fail_errno("sm: creating a ring");
    }

    if (status == UCS_OK)
        *conn_p = &conn->super;
    else
        sm_conn_close(&conn->super);
    return status;
}

static void sm_close(uct_tl_iface_t *super)
{
    sm_iface_t *iface = ucs_container_of(super, sm_iface_t, super);

    ucs_list_for_each(sm_conn_t, conn, &iface->conns, iface_link)
        sm_conn_close(&conn->super);
    uct_acceptor_close(&iface->acceptor);
    sm_notify_cleanup(iface);
    free(iface);
}

static ucs_status_t sm_open(const uct_tl_iface_params_t *params, uct_tl_iface_t **iface_p)
{
    static const uct_acceptor_ops_t ops = {.max_hello_length = sizeof(uct_hello_t),
                                           .accept_conn = accept_conn,
                                           .recv_flags = MSG_PEEK};
    sm_iface_t *iface = calloc(1, sizeof(*iface));
    if (!iface)
        return ucs_fail_errno("sm: opening");

    iface->super = (uct_tl_iface_t){.tl = &uct_sm_tl,
                                    .params = *params,
                                    .address = &iface->netns_id,
                                    .address_length = sizeof(iface->netns_id)};
    iface->is_cma_allowed =
        ucs_list_setting_allows(uct_get_settings(params->config)->tls, "cma sm shm");
    ucs_list_init(&iface->conns);
    sm_notify_init(iface);
    /* 0 without /proc: then only connecting to the socket shows whether a peer is local. */
    iface->netns_id = ucs_get_netns_id();

    int fd = uct_local_socket_listen(&iface->super, SOMAXCONN);
    ucs_status_t status = fd < 0 ? ucs_fail_errno("sm: creating a socket")
                                 : uct_acceptor_start(&iface->acceptor, &ops, params->loop, fd);
    if (status == UCS_OK)
        *iface_p = &iface->super;
    else
        free(iface);
    return status;
}

static void sm_list_devices(const ucs_config_t *, uct_device_cb_t device_cb, void *arg)
{
    device_cb("memory", arg);
}

const uct_tl_t uct_sm_tl = {
    .name = "sm",
    .aliases = "sm shm mm posix|sm shm mm sysv",
    .wire_id = 2,
    .reach = UCT_REACH_HOST,
    .latency = 70e-9,
    .bandwidth = 30e9,
    .list_devices = sm_list_devices,
    .open = sm_open,
    .close = sm_close,
    .is_reachable = sm_is_reachable,
    .connect = sm_connect,
};
