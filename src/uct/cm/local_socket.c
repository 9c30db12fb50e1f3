#include <ucs/sys/fd.h>
#include <uct/cm/local_socket.h>

#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

/* `operation` is bind or connect. */
static int open_socket(const uct_tl_iface_t *iface, uint64_t id, typeof(bind) *operation)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 +
                       snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1, "ferrule-%016lx-%s",
                                id, iface->tl->name);

    int fd = ucs_fd_own(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0 || operation(fd, (struct sockaddr *)&name, length) == 0)
        return fd;
    ucs_fd_close(fd);
    return -1;
}

int uct_local_socket_listen(const uct_tl_iface_t *iface, int backlog)
{
    int fd = open_socket(iface, iface->params.self.id, bind);
    if (fd < 0 || listen(fd, backlog) == 0)
        return fd;
    ucs_fd_close(fd);
    return -1;
}

int uct_local_socket_connect(const uct_tl_iface_t *iface, uint64_t peer_id)
{
    return open_socket(iface, peer_id, connect);
}
