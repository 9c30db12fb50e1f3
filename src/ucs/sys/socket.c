#include <ucs/arch/atomic.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/socket.h>

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef TCP_RTO_MAX_MS /* Linux 6.15 */
#define TCP_RTO_MAX_MS 44
#endif

struct in6_addr ucs_sockaddr_get_ip(const ucs_sockaddr_t *address)
{
    if (address->any.sa_family == AF_INET6)
        return address->v6.sin6_addr;
    return (struct in6_addr){.s6_addr32 = {0, 0, htonl(0xffff), address->v4.sin_addr.s_addr}};
}

ucs_sockaddr_t ucs_sockaddr_make(const struct in6_addr *ip, uint16_t port)
{
    ucs_sockaddr_t address = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};

    if (IN6_IS_ADDR_V4MAPPED(ip))
        address.v4 = (struct sockaddr_in){
            .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = ip->s6_addr32[3]};
    else
        address.v6.sin6_addr = *ip;
    return address;
}

bool ucs_ip_is_loopback(const struct in6_addr *ip)
{
    return IN6_IS_ADDR_V4MAPPED(ip) ? ip->s6_addr[12] == IN_LOOPBACKNET : IN6_IS_ADDR_LOOPBACK(ip);
}

ucs_sockaddr_text_t ucs_sockaddr_format(const ucs_sockaddr_t *address)
{
    bool v6 = address->any.sa_family == AF_INET6;
    char ip[INET6_ADDRSTRLEN] = "?";
    ucs_sockaddr_text_t result;

    inet_ntop(address->any.sa_family,
              v6 ? (const void *)&address->v6.sin6_addr : &address->v4.sin_addr, ip, sizeof(ip));
    snprintf(result.text, sizeof(result.text), v6 ? "[%s]:%u" : "%s:%u", ip,
             ucs_sockaddr_get_port(address));
    return result;
}

static ucs_sockaddr_t get_socket_address(int fd, typeof(getsockname) *get_name)
{
    ucs_sockaddr_t address = {.v6 = {}};
    socklen_t length = sizeof(address);

    get_name(fd, &address.any, &length);
    return address.any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr)
               ? ucs_sockaddr_make(&address.v6.sin6_addr, ucs_sockaddr_get_port(&address))
               : address;
}

ucs_sockaddr_t ucs_socket_get_local_address(int fd)
{
    return get_socket_address(fd, getsockname);
}

ucs_sockaddr_t ucs_socket_get_remote_address(int fd)
{
    return get_socket_address(fd, getpeername);
}

bool ucs_socket_is_local(int fd)
{
    ucs_sockaddr_t local = ucs_socket_get_local_address(fd),
                   remote = ucs_socket_get_remote_address(fd);
    struct in6_addr local_ip = ucs_sockaddr_get_ip(&local),
                    remote_ip = ucs_sockaddr_get_ip(&remote);

    return ucs_ip_is_loopback(&remote_ip) || IN6_ARE_ADDR_EQUAL(&local_ip, &remote_ip);
}

int ucs_socket_new(sa_family_t family)
{
    return ucs_fd_own(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

bool ucs_socket_listen(int fd, const ucs_sockaddr_t *address)
{
    ucs_socket_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address->any.sa_family == AF_INET6)
        ucs_socket_set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    return bind(fd, &address->any, ucs_sockaddr_get_length(address)) == 0 &&
           listen(fd, INT32_MAX) == 0;
}

bool ucs_socket_connect(int fd, const ucs_sockaddr_t *address)
{
    return connect(fd, &address->any, ucs_sockaddr_get_length(address)) == 0 ||
           errno == EINPROGRESS;
}

/* Probing starts at half the limit, and ends before it. The kernel counts in whole seconds. */
void ucs_socket_keep_alive(int fd, uint64_t limit)
{
    constexpr size_t MAX_SECONDS = 32767;
    constexpr size_t MAX_RETRY_SECONDS = 120;
    if (limit / UCS_SEC > MAX_SECONDS)
        return;

    size_t seconds = ucs_max(limit / UCS_SEC, 2), interval = ucs_max(seconds / 10, 1);
    ucs_socket_set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, (int)(seconds / 2));
    ucs_socket_set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, (int)interval);
    ucs_socket_set_option(fd, IPPROTO_TCP, TCP_KEEPCNT,
                          (int)ucs_max(seconds / 2 / interval - 1, 1));
    ucs_socket_set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    /* Probes of a full window otherwise back off to two minutes. */
    ucs_socket_set_option(fd, IPPROTO_TCP, TCP_RTO_MAX_MS,
                          (int)ucs_min(2 * interval, MAX_RETRY_SECONDS) * 1000);
}

/* The remote kernel acknowledges segments and probes even if its process makes no progress. */
bool ucs_socket_is_silent(int fd, uint64_t *unacked_since)
{
    struct tcp_info info;
    int idle_seconds;

    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)}) != 0 ||
        (info.tcpi_probes == 0 &&
         (info.tcpi_unacked == 0 || info.tcpi_last_data_sent > info.tcpi_last_ack_recv)) ||
        getsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &idle_seconds, &(socklen_t){sizeof(int)}) != 0) {
        *unacked_since = 0;
        return false;
    }

    uint64_t limit = 2 * UCS_SEC * idle_seconds;
    if (!*unacked_since)
        *unacked_since = ucs_now();
    return ucs_now() - *unacked_since >= limit / 10 &&
           info.tcpi_last_ack_recv * UCS_MSEC >= limit / 4 * 3;
}

/* With `same_host`, a short transmitted tail has arrived, though its ACK may take 40 ms. */
size_t ucs_socket_get_undelivered_bytes(int fd, bool same_host)
{
    int count = 0, unsent = 0;

    ioctl(fd, SIOCOUTQ, &count);
    if (same_host && count > 0 && count <= 16 * UCS_KIB && ioctl(fd, SIOCOUTQNSD, &unsent) == 0)
        return unsent;
    return count;
}

static uint64_t hash_boot_id(void)
{
    char text[40];
    uint64_t hash = 0;
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;

    ssize_t length = read(fd, text, sizeof(text));
    for (ssize_t i = 0; i < length; i++)
        hash = (hash ^ (uint8_t)text[i]) * 0x100000001b3UL;
    close(fd);
    return hash;
}

uint64_t ucs_get_netns_id(void)
{
    static uint64_t cached_boot_hash; /* a failure, such as EMFILE, is not cached */
    uint64_t boot_hash = ucs_load_relaxed(&cached_boot_hash);
    struct stat network;

    if (!boot_hash && (boot_hash = hash_boot_id()))
        ucs_store_relaxed(&cached_boot_hash, boot_hash);
    return boot_hash && stat("/proc/thread-self/ns/net", &network) == 0 ? boot_hash + network.st_ino
                                                                        : 0;
}
