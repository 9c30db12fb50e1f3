/* A non-blocking TCP connector. It succeeds once the remote host has acknowledged the first
 * message, which proves that the connection is in the listening socket's backlog or accepted. It
 * waits with no timeout while that backlog is full. */
#pragma once

#include <ucs/async/loop.h>
#include <ucs/sys/socket.h>

typedef struct uct_connector uct_connector_t;

struct uct_connector {
    /* The caller sets these, and zeroes the rest. */
    ucs_loop_t *loop;
    ucs_sockaddr_t remote;
    ucs_sockaddr_t source; /* bound if it has a family */
    uint64_t timeout;      /* for a remote host that does not respond; also the TCP keepalive */
    /* If reply_timeout is not 0, success also requires that the socket is readable. After the hello
     * is acknowledged, reply_timeout replaces `timeout`: it runs unless backlog probes show that
     * the remote socket belongs to peer_id. With a peer_id of 0, any listening socket passes. */
    uint64_t reply_timeout, peer_id;
    /* Writes the first message to `fd`. Returns 0 or an errno: EAGAIN while `fd` is connecting. */
    int (*send_hello)(uct_connector_t *connector, int fd);
    /* Called when `error` has left EINPROGRESS, but never from uct_connector_start. It may free the
     * connector, and returns the amount of work done. */
    unsigned (*complete)(uct_connector_t *connector);

    int error; /* EINPROGRESS, 0 on success, or the errno of the failure */
    bool is_bind_error, is_hello_sent, is_hello_acked, is_probe_id_sent;
    ucs_fd_handler_t socket;
    int probe_fd;
    ucs_timer_t timer;
    uint64_t started_at, check_interval, silent_time;
};

void uct_connector_start(uct_connector_t *connector);

/* Stops the connector. Returns its socket, which the caller must close, or -1 if it has none. */
int uct_connector_take_socket(uct_connector_t *connector);
