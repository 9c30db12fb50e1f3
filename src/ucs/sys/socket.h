/* IPv4 and IPv6 socket addresses, and TCP sockets. */
#pragma once

#include <ucs/time/time.h>

#include <netinet/in.h>
#include <sys/socket.h>

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} ucs_sockaddr_t;

/* "192.168.0.1:80" or "[fd00::1]:80". */
typedef struct {
    char text[INET6_ADDRSTRLEN + sizeof("[]:65535")];
} ucs_sockaddr_text_t;

static inline socklen_t ucs_sockaddr_get_length(const ucs_sockaddr_t *address)
{
    return address->any.sa_family == AF_INET ? sizeof(address->v4) : sizeof(address->v6);
}

/* sin_port and sin6_port have the same offset. */
static inline uint16_t ucs_sockaddr_get_port(const ucs_sockaddr_t *address)
{
    return ntohs(address->v4.sin_port);
}

static inline void ucs_sockaddr_set_port(ucs_sockaddr_t *address, uint16_t port)
{
    address->v4.sin_port = htons(port);
}

static inline void ucs_sockaddr_store(const ucs_sockaddr_t *address,
                                      struct sockaddr_storage *storage)
{
    memset(storage, 0, sizeof(*storage));
    memcpy(storage, address, ucs_sockaddr_get_length(address));
}

/* An IP address of either family is an in6_addr, with IPv4 mapped into ::ffff:0:0/96. */
struct in6_addr ucs_sockaddr_get_ip(const ucs_sockaddr_t *address);
ucs_sockaddr_t ucs_sockaddr_make(const struct in6_addr *ip, uint16_t port);
bool ucs_ip_is_loopback(const struct in6_addr *ip);

ucs_sockaddr_text_t ucs_sockaddr_format(const ucs_sockaddr_t *address);

/* The two ends of a socket; all zeros if there is none. IPv4 shows as such on any socket. */
ucs_sockaddr_t ucs_socket_get_local_address(int fd);
ucs_sockaddr_t ucs_socket_get_remote_address(int fd);

/* Whether a connected socket's peer is in this network namespace. */
bool ucs_socket_is_local(int fd);

/* A non-blocking TCP socket, for ucs_fd_close; or -1 with errno set. */
int ucs_socket_new(sa_family_t family);
/* Binds with SO_REUSEADDR and listens. An IPv6 wildcard also accepts IPv4. */
bool ucs_socket_listen(int fd, const ucs_sockaddr_t *address);
/* Starts a non-blocking connect. Both set errno if they return false. */
bool ucs_socket_connect(int fd, const ucs_sockaddr_t *address);

/* Enables TCP keepalive: an idle connection fails after `limit` ns with no acknowledgement. */
void ucs_socket_keep_alive(int fd, uint64_t limit);

/* Whether the remote host has left output unacknowledged for most of the ucs_socket_keep_alive
 * limit. Call it repeatedly with the same `unacked_since`, which starts as 0. */
bool ucs_socket_is_silent(int fd, uint64_t *unacked_since);

/* The bytes written to a TCP socket that closing it now might lose. */
size_t ucs_socket_get_undelivered_bytes(int fd, bool same_host);

static inline void ucs_socket_set_option(int fd, int level, int option, int value)
{
    setsockopt(fd, level, option, &value, sizeof(value));
}

/* The same in two processes that share a kernel and a network namespace; 0 without /proc. */
uint64_t ucs_get_netns_id(void);
