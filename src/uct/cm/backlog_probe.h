/* Shows that a worker is listening on a TCP port, with no progress call of that worker's.
 *
 * Linux drops a SYN silently if the backlog is full, like a host that is down. So each listening
 * socket has a responder: a second socket on the same port that receives only probes. It accepts
 * the SYN of a probe, and drops the final ACK, so its backlog stays empty. If the probe then sends
 * an id, the responder ignores its own and acknowledges any other, as every other server does. */
#pragma once

#include <ucs/sys/socket.h>

/* Both return a descriptor for ucs_fd_close, or -1 with errno set. */
int uct_backlog_open_responder(int listen_fd, uint64_t id);
/* The socket becomes connected if a responder listens on `address`. */
int uct_backlog_send_probe(const ucs_sockaddr_t *address);
/* Returns false unless probe_fd is connected. */
bool uct_backlog_send_id(int probe_fd, uint64_t id);
