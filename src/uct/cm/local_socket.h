/* Non-blocking abstract Unix sockets, named after a worker's id and a transport. */
#pragma once

#include <uct/tl/conn.h>

/* Both return a descriptor for ucs_fd_close, or -1 with errno set. */
int uct_local_socket_listen(const uct_tl_iface_t *iface, int backlog);
/* errno is ECONNREFUSED if the peer's interface is closed, and EAGAIN if its backlog is full. */
int uct_local_socket_connect(const uct_tl_iface_t *iface, uint64_t peer_id);
