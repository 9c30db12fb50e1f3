#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>
#include <uct/cm/inet.h>
#include <uct/dgram/dgram.h>
#include <uct/dgram/udp.h>

#include <errno.h>
#include <linux/errqueue.h>
#include <netinet/udp.h>
#include <stdlib.h>
#include <unistd.h>

constexpr int BUFFER_COUNT = 16;
constexpr size_t BUFFER_SIZE = 64 * UCS_KIB;
constexpr int SOCKET_BUFFER_SIZE = 4 * UCS_MIB; /* the kernel caps it at net.core.rmem_max */
constexpr int MAX_PEEKS = 4096;                 /* each walks the socket's queue from its head */
constexpr uint64_t PEEK_TIME_DIVISOR = 8;
constexpr int V4_HEADER_SIZE = 28;
constexpr int V6_HEADER_SIZE = 48;
constexpr size_t SAFE_SIZE = 1280 - V6_HEADER_SIZE; /* the minimum MTU of IPv6 */

static_assert(UCT_INET_MAX_IPS <= DGRAM_MAX_PATHS, "each route is a path");

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} segment_control_t;

typedef struct {
    dgram_iface_t super;
    uct_inet_t inet;
    uct_liveness_t liveness;
    bool can_segment;        /* the kernel supports UDP_SEGMENT (GSO) */
    bool has_peeked_error;   /* the internal thread has consumed the socket's pending error */
    bool has_errors;         /* in the socket's error queue */
    uint64_t next_peek_time; /* limits the share of the internal thread's time that peeks take */
    struct mmsghdr messages[BUFFER_COUNT];
    struct iovec buffers[BUFFER_COUNT];
    dgram_path_t sources[BUFFER_COUNT];
    segment_control_t controls[BUFFER_COUNT];
    alignas(max_align_t) char memory[BUFFER_COUNT][BUFFER_SIZE];
} udp_iface_t;

static udp_iface_t *get_udp_iface(dgram_iface_t *iface)
{
    return ucs_container_of(iface, udp_iface_t, super);
}

/* The number of leading datagrams that fit one GSO send: equal lengths, but for a shorter last. */
static size_t get_gso_count(const struct iovec *datagrams, size_t count)
{
    size_t size = datagrams->iov_len, gso_count = 1;

    while (gso_count < count && (gso_count + 1) * size <= DGRAM_MAX_SIZE &&
           datagrams[gso_count - 1].iov_len == size && datagrams[gso_count].iov_len <= size)
        gso_count++;
    return size % sizeof(uint64_t) ? 1 : gso_count;
}

static size_t build_messages(const udp_iface_t *iface, const dgram_path_t *path,
                             const struct iovec *datagrams, size_t count, struct mmsghdr *messages,
                             segment_control_t *controls)
{
    size_t message_count = 0;

    for (size_t first = 0, gso_count; first < count; first += gso_count, message_count++) {
        gso_count = iface->can_segment ? get_gso_count(datagrams + first, count - first) : 1;
        messages[message_count].msg_hdr =
            (struct msghdr){.msg_name = (void *)path,
                            .msg_namelen = ucs_sockaddr_get_length(&path->inet),
                            .msg_iov = (struct iovec *)datagrams + first,
                            .msg_iovlen = gso_count};
        if (gso_count > 1) {
            uint16_t size = datagrams[first].iov_len;
            controls[message_count] =
                (segment_control_t){.header = {.cmsg_len = CMSG_LEN(sizeof(size)),
                                               .cmsg_level = SOL_UDP,
                                               .cmsg_type = UDP_SEGMENT}};
            memcpy(CMSG_DATA(&controls[message_count].header), &size, sizeof(size));
            messages[message_count].msg_hdr.msg_control = &controls[message_count];
            messages[message_count].msg_hdr.msg_controllen = sizeof(controls[message_count]);
        }
    }
    return message_count;
}

static size_t udp_send(dgram_iface_t *super, const dgram_path_t *path,
                       const struct iovec *datagrams, size_t count)
{
    udp_iface_t *iface = get_udp_iface(super);
    struct mmsghdr messages[DGRAM_BATCH];
    segment_control_t controls[DGRAM_BATCH];
    size_t done_count = 0;

    for (bool has_failed = false; done_count < count;) {
        size_t message_count = build_messages(iface, path, datagrams + done_count,
                                              count - done_count, messages, controls);
        int sent_count = sendmmsg(super->fd_handler.fd, messages, message_count, 0);
        for (int i = 0; i < sent_count; i++)
            done_count += messages[i].msg_hdr.msg_iovlen;
        if (sent_count < 0 && errno == EAGAIN)
            break;

        /* The first error may belong to an earlier datagram, so only a second one counts. */
        size_t gso_count = messages->msg_hdr.msg_iovlen;
        if (sent_count < 0 && has_failed && gso_count > 1 &&
            (errno == EIO || errno == EINVAL || errno == EMSGSIZE)) {
            iface->can_segment = false;
        } else if (sent_count < 0 && has_failed) {
            if (errno == ENETUNREACH || errno == EHOSTUNREACH)
                dgram_on_unreachable(super, datagrams[done_count].iov_base, false);
            done_count += gso_count; /* treated as lost */
        }
        iface->has_errors |= sent_count != (int)message_count;
        has_failed = sent_count < 0 && !has_failed;
    }
    return done_count;
}

/* An ICMP error quotes the start of the datagram that caused it. */
static void read_error_queue(udp_iface_t *iface)
{
    dgram_header_t header;
    union {
        struct cmsghdr header;
        char bytes[256];
    } control;
    struct iovec iov = {.iov_base = &header, .iov_len = sizeof(header)};

    iface->has_errors = false;
    ucs_store_relaxed(&iface->has_peeked_error, false);
    for (;;) {
        struct msghdr message = {.msg_iov = &iov,
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof(control)};
        ssize_t length = recvmsg(iface->super.fd_handler.fd, &message, MSG_ERRQUEUE);
        if (length < 0)
            return;

        struct sock_extended_err error;
        memcpy(&error, CMSG_DATA(&control.header), sizeof(error));
        if (length == sizeof(header) && message.msg_controllen > 0 && error.ee_errno != EMSGSIZE)
            dgram_on_unreachable(&iface->super, &header, error.ee_errno == ECONNREFUSED);
    }
}

static void reset_message(udp_iface_t *iface, int i)
{
    iface->messages[i].msg_hdr = (struct msghdr){.msg_name = &iface->sources[i],
                                                 .msg_namelen = sizeof(iface->sources[i]),
                                                 .msg_iov = &iface->buffers[i],
                                                 .msg_iovlen = 1,
                                                 .msg_control = &iface->controls[i],
                                                 .msg_controllen = sizeof(iface->controls[i])};
}

static bool udp_receive(dgram_iface_t *super)
{
    udp_iface_t *iface = get_udp_iface(super);

    int count = recvmmsg(super->fd_handler.fd, iface->messages, BUFFER_COUNT, 0, nullptr);
    bool has_errors = iface->has_errors || ucs_load_relaxed(&iface->has_peeked_error) ||
                      (count < 0 && errno != EAGAIN);
    for (int i = 0; i < count; i++) {
        int length = (int)iface->messages[i].msg_len, size = length;
        char *data = iface->buffers[i].iov_base;
        if (iface->messages[i].msg_hdr.msg_controllen > 0) /* GRO has coalesced datagrams */
            memcpy(&size, CMSG_DATA(&iface->controls[i].header), sizeof(size));
        for (int offset = 0; offset < length && size > 0; offset += size) {
            if (offset % sizeof(uint64_t) == 0)
                dgram_on_datagram(super, data + offset, ucs_min(size, length - offset),
                                  &iface->sources[i]);
        }
        reset_message(iface, i);
    }
    if (has_errors)
        read_error_queue(iface);
    return count > 0 || has_errors; /* an ICMP error can cut a batch short */
}

static size_t udp_get_paths(dgram_iface_t *super, const void *address, size_t length,
                            dgram_path_t *paths)
{
    uct_inet_route_t routes[UCT_INET_MAX_IPS];
    size_t count = uct_inet_get_routes(&get_udp_iface(super)->inet, address, length, routes);

    for (size_t i = 0; i < count; i++)
        paths[i].inet = routes[i].address;
    return count;
}

/* connect on a UDP socket sends nothing, and only resolves the route. */
static size_t udp_get_mtu(dgram_iface_t *super, const dgram_path_t *path, bool has_reply,
                          const char **device_p)
{
    struct in6_addr ip = ucs_sockaddr_get_ip(&path->inet);
    ucs_sockaddr_t peer = ucs_sockaddr_make(&ip, ucs_sockaddr_get_port(&path->inet));
    bool is_ipv4 = peer.any.sa_family == AF_INET;
    int mtu;
    socklen_t size = sizeof(mtu);

    *device_p = uct_inet_find_device(&get_udp_iface(super)->inet, &ip);
    int fd = socket(peer.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return SAFE_SIZE;
    bool has_mtu =
        connect(fd, &peer.any, ucs_sockaddr_get_length(&peer)) == 0 &&
        getsockopt(fd, is_ipv4 ? SOL_IP : SOL_IPV6, is_ipv4 ? IP_MTU : IPV6_MTU, &mtu, &size) == 0;
    close(fd);

    size_t limit = has_reply || ucs_ip_is_loopback(&ip) ? super->rx_capacity / 8 : SAFE_SIZE;
    return has_mtu ? ucs_min(mtu - (is_ipv4 ? V4_HEADER_SIZE : V6_HEADER_SIZE), limit) : SAFE_SIZE;
}

static void udp_init_monitor(dgram_iface_t *, const void *address, size_t length,
                             uct_monitor_t *monitor)
{
    uct_inet_address_t peer = {};

    memcpy(&peer, address, ucs_min(length, offsetof(uct_inet_address_t, ips)));
    monitor->address.number = peer.probe_port;
    monitor->netns_id = peer.netns_id;
}

static void udp_send_probe(uct_liveness_t *liveness, const uct_probe_address_t *destination,
                           const uct_probe_t *probe)
{
    ucs_sockaddr_t address;

    static_assert(sizeof(address) == sizeof(destination->host));
    memcpy(&address, destination->host, sizeof(address));
    ucs_sockaddr_set_port(&address, destination->number);
    sendto(liveness->fd, probe, sizeof(*probe), 0, &address.any, ucs_sockaddr_get_length(&address));
}

static void udp_receive_probes(uct_liveness_t *liveness)
{
    for (size_t i = 0; i < DGRAM_BATCH; i++) {
        uct_probe_t probe;
        ucs_sockaddr_t source = {.v6 = {}};
        ssize_t length = recvfrom(liveness->fd, &probe, sizeof(probe), MSG_TRUNC, &source.any,
                                  &(socklen_t){sizeof(source)});
        if (length < 0)
            return;
        memcpy(probe.source.host, &source, sizeof(source));
        probe.source.number = ucs_sockaddr_get_port(&source);
        if (length == sizeof(probe))
            uct_liveness_handle_probe(liveness, &probe);
    }
}

/* Peeks at the data socket, so that a peer can close while this worker makes no progress calls. A
 * concurrent udp_receive can only hide packets, and the peer then probes again. */
static uint32_t udp_add_unread_packets(uct_liveness_t *liveness, uint64_t conn_id, uint32_t next)
{
    udp_iface_t *iface = ucs_container_of(liveness, udp_iface_t, liveness);
    int fd = iface->super.fd_handler.fd;
    dgram_unread_t unread = {.conn_id = conn_id, .next = next};
    char buffer[BUFFER_SIZE];
    struct iovec iov = {.iov_base = buffer, .iov_len = sizeof(buffer)};

    uint64_t start_time = ucs_now();
    if (start_time < iface->next_peek_time)
        return next;
    ucs_socket_set_option(fd, SOL_SOCKET, SO_PEEK_OFF, 0);
    for (int i = 0; i < MAX_PEEKS; i++) {
        segment_control_t control;
        struct msghdr message = {.msg_iov = &iov,
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof(control)};
        int length = (int)recvmsg(fd, &message, MSG_PEEK), size = length;
        if (length < 0 && errno != EAGAIN)
            ucs_store_relaxed(&iface->has_peeked_error, true);
        if (length < 0)
            break;
        if (message.msg_controllen > 0)
            memcpy(&size, CMSG_DATA(&control.header), sizeof(size));
        for (int offset = 0; size > 0 && offset + (int)sizeof(dgram_header_t) <= length;
             offset += size)
            dgram_unread_add(&unread, buffer + offset);
    }
    iface->next_peek_time = start_time + PEEK_TIME_DIVISOR * (ucs_now() - start_time);
    return dgram_unread_get_end(&unread);
}

static const uct_liveness_ops_t udp_liveness_ops = {.send = udp_send_probe,
                                                    .receive = udp_receive_probes,
                                                    .add_unread_input = udp_add_unread_packets};

/* Returns a socket that is bound to a free port, or -1 with errno set. */
static int bind_socket(const ucs_sockaddr_t *local, uint16_t *port_p)
{
    int fd = ucs_fd_own(socket(local->any.sa_family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return -1;

    ucs_socket_set_option(fd, SOL_IPV6, IPV6_V6ONLY, 0);
    ucs_socket_set_option(fd, SOL_SOCKET, SO_SNDBUF, SOCKET_BUFFER_SIZE);
    ucs_socket_set_option(fd, SOL_SOCKET, SO_RCVBUF, SOCKET_BUFFER_SIZE);
    if (bind(fd, &local->any, ucs_sockaddr_get_length(local)) != 0) {
        ucs_fd_close(fd);
        return -1;
    }
    ucs_sockaddr_t bound = ucs_socket_get_local_address(fd);
    *port_p = ucs_sockaddr_get_port(&bound);
    return fd;
}

static ucs_status_t open_socket(udp_iface_t *iface)
{
    uct_inet_t *inet = &iface->inet;
    int fd = iface->super.fd_handler.fd = bind_socket(&inet->local, &inet->address.port);
    int rcvbuf_size, segment_size = 0;
    socklen_t size = sizeof(rcvbuf_size);

    if (fd < 0 || getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &rcvbuf_size, &size) != 0 ||
        (iface->liveness.fd = bind_socket(&inet->local, &inet->address.probe_port)) < 0)
        return ucs_fail_errno("udp: creating a socket");
    ucs_socket_set_option(fd, SOL_IPV6, IPV6_RECVERR, 1);
    ucs_socket_set_option(fd, SOL_IP, IP_RECVERR, 1);
    ucs_socket_set_option(fd, SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DONT); /* hops may fragment */
    ucs_socket_set_option(fd, SOL_UDP, UDP_GRO, 1);
    iface->can_segment = setsockopt(fd, SOL_UDP, UDP_SEGMENT, &segment_size, sizeof(int)) == 0;
    iface->super.rx_capacity = rcvbuf_size / 2; /* the other half is for the kernel's rounding */
    return UCS_OK;
}

static void udp_destroy(dgram_iface_t *super)
{
    udp_iface_t *iface = get_udp_iface(super);

    uct_liveness_stop(&iface->liveness);
    ucs_fd_close(iface->liveness.fd);
    ucs_fd_close(iface->super.fd_handler.fd);
    uct_inet_cleanup(&iface->inet);
    free(iface);
}

static const dgram_ops_t udp_ops = {.send = udp_send,
                                    .receive = udp_receive,
                                    .get_paths = udp_get_paths,
                                    .get_mtu = udp_get_mtu,
                                    .init_monitor = udp_init_monitor,
                                    .destroy = udp_destroy,
                                    .has_source_addresses = true};

static ucs_status_t udp_open(const uct_tl_iface_params_t *params, uct_tl_iface_t **iface_p)
{
    udp_iface_t *iface = calloc(1, sizeof(*iface));
    if (!iface)
        return ucs_fail_errno("udp: allocating an interface");

    ucs_status_t status = uct_inet_init(&iface->inet, params->config, params->device);
    iface->super.super = (uct_tl_iface_t){.tl = &uct_udp_tl,
                                          .params = *params,
                                          .address = &iface->inet.address,
                                          .address_length = iface->inet.address_length};
    iface->super.fd_handler.fd = -1;
    iface->super.max_size = DGRAM_MAX_SIZE;
    iface->liveness = (uct_liveness_t){.ops = &udp_liveness_ops, .fd = -1};
    for (int i = 0; i < BUFFER_COUNT; i++) {
        iface->buffers[i] = (struct iovec){.iov_base = iface->memory[i], .iov_len = BUFFER_SIZE};
        reset_message(iface, i);
    }
    if (status != UCS_OK || (status = open_socket(iface)) != UCS_OK ||
        (status = dgram_iface_init(&iface->super, &udp_ops, iface->super.fd_handler.fd,
                                   &iface->liveness)) != UCS_OK) {
        udp_destroy(&iface->super);
        return status;
    }
    *iface_p = &iface->super.super;
    return UCS_OK;
}

static bool udp_is_reachable(const uct_tl_iface_t *super, const uct_identity_t *,
                             const void *address, size_t length)
{
    dgram_path_t paths[DGRAM_MAX_PATHS];
    return udp_get_paths(ucs_container_of(super, dgram_iface_t, super), address, length, paths) > 0;
}

const uct_tl_t uct_udp_tl = {.name = "udp",
                             .aliases = "udp",
                             .opt_in = true,
                             .wire_id = 4,
                             .reach = UCT_REACH_NETWORK,
                             .latency = 10e-6,
                             .bandwidth = 3e9,
                             .settings = &dgram_settings,
                             .list_devices = uct_inet_list_devices,
                             .open = udp_open,
                             .close = dgram_close,
                             .is_reachable = udp_is_reachable,
                             .connect = dgram_connect};
