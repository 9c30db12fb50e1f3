/* The peer process and the control socket to it, which carries no timed traffic. Every function
 * exits the process if the peer has disconnected. */
#ifndef PERF_PEER_H
#define PERF_PEER_H

#include <ucs/sys/base.h>

#include <sys/types.h>

typedef unsigned (*perf_progress_t)(void *arg);

typedef struct {
    int socket;                /* -1 in loopback mode */
    bool is_client, is_server; /* both are true in loopback mode */
    pid_t child;               /* the pid of a forked server, or 0 */
    uint64_t *shared_page;     /* shared with a forked server, or NULL */
} perf_peer_t;

/* Waits for one client on `address`, or on all of the host's addresses if `address` is NULL. */
void perf_peer_accept(perf_peer_t *peer, const char *address, unsigned port, bool ipv6);
void perf_peer_connect(perf_peer_t *peer, const char *host, unsigned port, bool ipv6);
/* Returns in both processes. */
void perf_peer_fork(perf_peer_t *peer);
void perf_peer_init_loopback(perf_peer_t *peer);
/* Returns the exit status of a forked server, otherwise 0. */
int perf_peer_close(perf_peer_t *peer);

void perf_peer_send(perf_peer_t *peer, const void *data, size_t length);
void perf_peer_receive(perf_peer_t *peer, void *data, size_t length);

/* Returns whether the socket becomes readable within `timeout_ms`; -1 means no timeout. */
bool perf_peer_is_readable(const perf_peer_t *peer, int timeout_ms);
/* Calls `progress(arg)` until the socket is readable or closed. */
void perf_peer_wait_readable(const perf_peer_t *peer, perf_progress_t progress, void *arg);
void perf_peer_barrier(perf_peer_t *peer, perf_progress_t progress, void *arg);

/* Sends `length` bytes of `data` and returns the peer's bytes, to be released with free(). */
void *perf_peer_exchange_bytes(perf_peer_t *peer, const void *data, size_t length);
uint64_t perf_peer_exchange_u64(perf_peer_t *peer, uint64_t value);

/* Blocks until `fd` is readable. If `fd` is -1, only checks that the peer is connected. */
void perf_peer_wait_fd(const perf_peer_t *peer, int fd);

/* Call on each iteration of a spin loop: periodically checks that the peer is connected. */
static inline void perf_peer_check_liveness(const perf_peer_t *peer, unsigned spin_count)
{
    if (spin_count % 65536 == 0)
        perf_peer_wait_fd(peer, -1);
}

/* Returns the core-to-core latency of a cache line in nanoseconds. Both processes must call it. */
double perf_peer_measure_core_latency(perf_peer_t *peer);

#endif
