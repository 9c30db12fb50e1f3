#include <ucs/sys/fd.h>
#include <uct/cm/backlog_probe.h>

#include <linux/filter.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>

/* The minimum MSS marks a probe: NAT preserves it, and MSS clamping cannot lower it. */
constexpr uint32_t PROBE_MSS = 88;
constexpr uint32_t PROBE_OPTION = TCPOPT_MAXSEG << 24 | TCPOLEN_MAXSEG << 16 | PROBE_MSS;

/* Returns an index in the SO_REUSEPORT group: 1, the responder, if the first TCP option is
 * PROBE_OPTION; else 0. */
static const struct sock_filter select_socket[] = {
    BPF_STMT(BPF_LDX | BPF_IMM, sizeof(struct ip6_hdr)),
    BPF_STMT(BPF_LD | BPF_B | BPF_ABS, SKF_NET_OFF),
    BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, 6 << 4, 3, 0), /* the IP version */
    BPF_STMT(BPF_ALU | BPF_AND | BPF_K, 0xf),          /* IPv4's header length, in words */
    BPF_STMT(BPF_ALU | BPF_MUL | BPF_K, 4),
    BPF_STMT(BPF_MISC | BPF_TAX, 0),
    BPF_STMT(BPF_LD | BPF_W | BPF_IND, SKF_NET_OFF + (int)sizeof(struct tcphdr)),
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PROBE_OPTION, 0, 1),
    BPF_STMT(BPF_RET | BPF_K, 1),
    BPF_STMT(BPF_RET | BPF_K, 0),
};

static bool attach_program(int fd, int option, const struct sock_filter *code, size_t length)
{
    struct sock_fprog program = {.len = length, .filter = (struct sock_filter *)code};
    return setsockopt(fd, SOL_SOCKET, option, &program, sizeof(program)) == 0;
}

/* SO_REUSEPORT is set only after listen_fd listens, so two workers never share a port. */
int uct_backlog_open_responder(int listen_fd, uint64_t id)
{
    /* Passes an RST, a probe's SYN, and a payload that does not start with `id`. */
    const struct sock_filter filter_segments[] = {
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, offsetof(struct tcphdr, th_flags)),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, TH_RST, 9, 0),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, TH_SYN, 0, 2),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, sizeof(struct tcphdr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PROBE_OPTION, 6, 7),
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, offsetof(struct tcphdr, th_flags) - 1),
        BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, 4), /* the TCP header length, in 32-bit words */
        BPF_STMT(BPF_ALU | BPF_MUL | BPF_K, 4),
        BPF_STMT(BPF_MISC | BPF_TAX, 0),
        BPF_STMT(BPF_LD | BPF_W | BPF_IND, 0), /* drops a segment with no payload */
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (uint32_t)id, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
        BPF_STMT(BPF_RET | BPF_K, 0),
    };
    ucs_sockaddr_t address;
    socklen_t length = sizeof(address);

    getsockname(listen_fd, &address.any, &length);
    int fd = ucs_socket_new(address.any.sa_family);
    if (fd < 0)
        return -1;

    ucs_socket_set_option(listen_fd, SOL_SOCKET, SO_REUSEPORT, 1);
    ucs_socket_set_option(fd, SOL_SOCKET, SO_REUSEPORT, 1);
    if (attach_program(fd, SO_ATTACH_FILTER, filter_segments, ucs_array_size(filter_segments)) &&
        ucs_socket_listen(fd, &address) &&
        attach_program(fd, SO_ATTACH_REUSEPORT_CBPF, select_socket, ucs_array_size(select_socket)))
        return fd;
    ucs_fd_close(fd);
    return -1;
}

int uct_backlog_send_probe(const ucs_sockaddr_t *address)
{
    int fd = ucs_socket_new(address->any.sa_family);
    if (fd < 0)
        return -1;

    ucs_socket_set_option(fd, IPPROTO_TCP, TCP_MAXSEG, PROBE_MSS);
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    if (ucs_socket_connect(fd, address))
        return fd;
    ucs_fd_close(fd);
    return -1;
}

bool uct_backlog_send_id(int probe_fd, uint64_t id)
{
    return send(probe_fd, &(uint32_t){htonl(id)}, sizeof(uint32_t), MSG_NOSIGNAL) > 0;
}
