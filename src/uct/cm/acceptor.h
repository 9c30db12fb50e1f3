/* A listening stream socket that passes on only connections that start with a complete hello. Other
 * connections are dropped, in bounded time and memory. */
#pragma once

#include <ucs/async/loop.h>
#include <ucs/sys/socket.h>

/* From accept_conn, with errno set: a resource is exhausted, so call again later for this `fd`. */
constexpr int UCT_ACCEPT_RETRY = -1;

typedef struct uct_acceptor uct_acceptor_t;

typedef struct {
    size_t max_hello_length;
    /* Optional: the minimum length of a hello that starts with these `length` bytes, or 0 if they
     * are invalid. The default is max_hello_length. The acceptor reads nothing after the hello. */
    size_t (*get_hello_length)(const void *hello, size_t length);
    /* Takes `fd`, and returns the amount of work done. It may close `acceptor`. */
    int (*accept_conn)(uct_acceptor_t *acceptor, int fd, const void *hello, size_t length);
    /* MSG_PEEK leaves the hello in the socket, and requires that it arrives in one piece. */
    int recv_flags;
} uct_acceptor_ops_t;

struct uct_acceptor {
    const uct_acceptor_ops_t *ops;
    ucs_loop_t *loop;
    ucs_fd_handler_t socket;
    ucs_timer_t resume_timer;
    ucs_list_t pending_conns;
    size_t pending_conn_count;
    bool is_resource_exhausted;
    int responder_fd; /* see backlog_probe.h */
};

/* Takes the listening socket `fd`, also on failure. */
[[nodiscard]] ucs_status_t uct_acceptor_start(uct_acceptor_t *acceptor,
                                              const uct_acceptor_ops_t *ops, ucs_loop_t *loop,
                                              int fd);
/* Listens on a TCP address, and replies to backlog probes for `id`. Returns UCS_ERR_BUSY, without
 * logging, if the port is in use. */
[[nodiscard]] ucs_status_t uct_acceptor_open(uct_acceptor_t *acceptor,
                                             const uct_acceptor_ops_t *ops, ucs_loop_t *loop,
                                             const ucs_sockaddr_t *address, uint64_t id);
void uct_acceptor_close(uct_acceptor_t *acceptor);

/* Accepts all connections whose hello has arrived. Call it only from the event loop. */
unsigned uct_acceptor_poll(uct_acceptor_t *acceptor);
