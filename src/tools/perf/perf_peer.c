#include <tools/perf/perf_buffer.h>
#include <tools/perf/perf_peer.h>
#include <ucs/time/time.h>

#include <err.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr size_t MAX_EXCHANGE_SIZE = UCS_MIB;
constexpr int CONNECT_ATTEMPTS = 40; /* a script may start the client before the server listens */
constexpr unsigned CONNECT_RETRY_US = 50000;
constexpr int PROBE_ROUNDS = 200;

static void set_socket_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof(value));
}

/* Keepalive detects a host that fails without closing the connection. */
static void init_tcp_peer(perf_peer_t *peer, int fd, bool is_client)
{
    *peer = (perf_peer_t){.socket = fd, .is_client = is_client, .is_server = !is_client};
    set_socket_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_socket_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 10);
    set_socket_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 2);
    set_socket_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

static struct addrinfo *resolve_address(const char *host, unsigned port, int family)
{
    struct addrinfo *list,
        hints = {.ai_flags = AI_PASSIVE, .ai_family = family, .ai_socktype = SOCK_STREAM};
    char service[NI_MAXSERV];

    snprintf(service, sizeof(service), "%u", port);
    int error = getaddrinfo(host, service, &hints, &list);
    if (error)
        errx(1, "cannot resolve the host '%s': %s", host ? host : "", gai_strerror(error));
    return list;
}

void perf_peer_accept(perf_peer_t *peer, const char *address, unsigned port, bool ipv6)
{
    struct addrinfo *local_address = resolve_address(address, port,
                                                     ipv6      ? AF_INET6
                                                     : address ? AF_UNSPEC
                                                               : AF_INET);
    int listener = socket(local_address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    char service[NI_MAXSERV];

    set_socket_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    if (listener < 0 || bind(listener, local_address->ai_addr, local_address->ai_addrlen) ||
        listen(listener, 1) ||
        getsockname(listener, local_address->ai_addr, &local_address->ai_addrlen))
        errx(1, "cannot listen on port %u (%m); choose another with -p", port);
    getnameinfo(local_address->ai_addr, local_address->ai_addrlen, nullptr, 0, service,
                sizeof(service), NI_NUMERICSERV);
    freeaddrinfo(local_address);

    fprintf(stderr, "Waiting for connection on port %s...\n", service);
    int fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (fd < 0)
        err(1, "cannot accept a client");
    close(listener);
    init_tcp_peer(peer, fd, false);
}

static int connect_first_address(const struct addrinfo *list)
{
    for (; list; list = list->ai_next) {
        int fd = socket(list->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (fd < 0)
            continue;
        if (connect(fd, list->ai_addr, list->ai_addrlen) == 0)
            return fd;
        close(fd);
    }
    return -1;
}

void perf_peer_connect(perf_peer_t *peer, const char *host, unsigned port, bool ipv6)
{
    struct addrinfo *list = resolve_address(host, port, ipv6 ? AF_INET6 : AF_UNSPEC);
    int fd;

    for (int attempt = 1; (fd = connect_first_address(list)) < 0; attempt++) {
        if (errno != ECONNREFUSED || attempt == CONNECT_ATTEMPTS)
            errx(1, "cannot connect to %s on port %u (%m); start ucx_perftest there first", host,
                 port);
        usleep(CONNECT_RETRY_US);
    }
    freeaddrinfo(list);
    init_tcp_peer(peer, fd, true);
}

void perf_peer_fork(perf_peer_t *peer)
{
    void *page = mmap(nullptr, 2UL * UCS_CACHE_PAIR, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int pair[2];
    pid_t child;

    if (page == MAP_FAILED || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) ||
        (child = fork()) < 0)
        err(1, "cannot start a peer");
    bool is_client = child != 0;
    close(pair[!is_client]);
    *peer = (perf_peer_t){.socket = pair[is_client],
                          .is_client = is_client,
                          .is_server = !is_client,
                          .child = child,
                          .shared_page = page};
}

void perf_peer_init_loopback(perf_peer_t *peer)
{
    *peer = (perf_peer_t){.socket = -1, .is_client = true, .is_server = true};
}

int perf_peer_close(perf_peer_t *peer)
{
    int status = 0;

    if (peer->socket >= 0)
        close(peer->socket);
    if (peer->child)
        waitpid(peer->child, &status, 0);
    return status != 0;
}

/* A forked server exits silently, because its client reports the error. */
[[noreturn]] static void exit_on_disconnect(const perf_peer_t *peer)
{
    if (peer->is_server && peer->shared_page)
        exit(1);
    errx(1, "the %s disconnected; see its output for the cause",
         peer->is_client ? "server" : "client");
}

void perf_peer_send(perf_peer_t *peer, const void *data, size_t length)
{
    if (peer->socket >= 0 && send(peer->socket, data, length, MSG_NOSIGNAL) != (ssize_t)length)
        exit_on_disconnect(peer);
}

void perf_peer_receive(perf_peer_t *peer, void *data, size_t length)
{
    for (ssize_t received_length; peer->socket >= 0 && length > 0; length -= received_length) {
        if ((received_length = recv(peer->socket, data, length, 0)) <= 0)
            exit_on_disconnect(peer);
        data = (char *)data + received_length;
    }
}

bool perf_peer_is_readable(const perf_peer_t *peer, int timeout_ms)
{
    struct pollfd event = {.fd = peer->socket, .events = POLLIN};
    return peer->socket < 0 || poll(&event, 1, timeout_ms) > 0;
}

/* A system call delays replies to the client's operations, so poll() runs at most every 50 us. */
void perf_peer_wait_readable(const perf_peer_t *peer, perf_progress_t progress, void *arg)
{
    for (uint64_t next_poll_time = 0;;) {
        for (int i = 0; i < 64; i++)
            progress(arg);
        uint64_t now = ucs_now();
        if (now < next_poll_time)
            continue;
        if (perf_peer_is_readable(peer, 0))
            return;
        next_poll_time = now + 50 * UCS_USEC;
    }
}

void perf_peer_barrier(perf_peer_t *peer, perf_progress_t progress, void *arg)
{
    char token = 0;

    perf_peer_send(peer, &token, sizeof(token));
    perf_peer_wait_readable(peer, progress, arg);
    perf_peer_receive(peer, &token, sizeof(token));
}

uint64_t perf_peer_exchange_u64(perf_peer_t *peer, uint64_t value)
{
    perf_peer_send(peer, &value, sizeof(value));
    perf_peer_receive(peer, &value, sizeof(value));
    return value;
}

void *perf_peer_exchange_bytes(perf_peer_t *peer, const void *data, size_t length)
{
    uint64_t size = perf_peer_exchange_u64(peer, length);

    perf_peer_send(peer, data, length);
    if (size > MAX_EXCHANGE_SIZE)
        errx(1,
             "the peer sent length %lu, above the limit of %zu; run the same ucx_perftest at both "
             "ends",
             size, MAX_EXCHANGE_SIZE);

    void *remote_data = perf_allocate_zeroed(size);
    if (peer->socket < 0)
        memcpy(remote_data, data, length);
    perf_peer_receive(peer, remote_data, size);
    return remote_data;
}

void perf_peer_wait_fd(const perf_peer_t *peer, int fd)
{
    struct pollfd events[] = {{.fd = peer->socket, .events = POLLRDHUP},
                              {.fd = fd, .events = POLLIN}};

    if (poll(events, ucs_array_size(events), fd < 0 ? 0 : -1) > 0 && events[0].revents)
        exit_on_disconnect(peer);
}

/* The sequence numbers publish no other data, so relaxed ordering is sufficient. */
double perf_peer_measure_core_latency(perf_peer_t *peer)
{
    const size_t word_stride = UCS_CACHE_PAIR / sizeof(uint64_t);
    uint64_t *local_sequence = peer->shared_page + word_stride * peer->is_client;
    uint64_t *remote_sequence = peer->shared_page + word_stride * peer->is_server;
    uint64_t sequence = *local_sequence, start = 0;

    for (int round = -1; round < PROBE_ROUNDS; round++) {
        if (round == 0) /* round -1 synchronizes the two processes */
            start = ucs_now();
        sequence++;
        if (peer->is_client)
            __atomic_store_n(local_sequence, sequence, __ATOMIC_RELAXED);
        for (unsigned spin_count = 1;
             __atomic_load_n(remote_sequence, __ATOMIC_RELAXED) != sequence; spin_count++)
            perf_peer_check_liveness(peer, spin_count);
        if (peer->is_server)
            __atomic_store_n(local_sequence, sequence, __ATOMIC_RELAXED);
    }
    return (double)(ucs_now() - start) / (2 * PROBE_ROUNDS);
}
