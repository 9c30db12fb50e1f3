/* The one port, as InfiniBand or as RoCE: its addresses, and the headers that carry them. */
#include "model.h"

#include <netinet/in.h>
#include <netinet/ip.h>

#define LINK_LOCAL {0xfe, 0x80, [8] = 0x00, 0x02, 0xc9, 0x03, 0x00, 0x00, 0x00, 0x01}
#define IPV4 {[10] = 0xff, 0xff, 192, 0, 2, 1}

/* Linux lists each address once for each version of RoCE. InfiniBand has only the first entry. */
static const port_gid_t gids[] = {{LINK_LOCAL, 1}, {LINK_LOCAL, 2}, {IPV4, 1}, {IPV4, 2}};

unsigned port_get_gid_table_size(void)
{
    return model.roce ? 8 : 1;
}

const port_gid_t *port_get_gid(unsigned index)
{
    return index < MIN(port_get_gid_table_size(), sizeof(gids) / sizeof(*gids)) ? &gids[index]
                                                                                : nullptr;
}

uint16_t port_get_lid(void)
{
    return model.roce ? 0 : 1;
}

bool port_is_valid_source(bool global, unsigned gid_index)
{
    return global ? port_get_gid(gid_index) != nullptr : !model.roce;
}

/* Every packet loops back to this port, so the destination of `path` must equal its source. */
bool port_is_reachable(const path_t *path)
{
    return !model.port_down && port_is_valid_source(path->is_global, path->sgid_index) &&
           (model.roce || path->dlid == port_get_lid()) &&
           (!path->is_global ||
            memcmp(path->dgid, port_get_gid(path->sgid_index)->raw, sizeof(path->dgid)) == 0);
}

static void write_ipv4_header(const path_t *path, size_t length, struct iphdr *header)
{
    uint32_t sum = 0;

    *header = (struct iphdr){.ihl = sizeof(*header) / 4,
                             .version = 4,
                             .tos = path->traffic_class,
                             .tot_len = htobe16(length),
                             .ttl = path->hop_limit,
                             .protocol = IPPROTO_UDP};
    memcpy(&header->saddr, path->dgid + 12, sizeof(header->saddr));
    header->daddr = header->saddr;
    for (size_t i = 0; i < sizeof(*header) / 2; i++)
        sum += ((const uint16_t *)header)[i];
    header->check = ~(sum % UINT16_MAX);
}

/* Fills the 40 bytes before a datagram. They are undefined (0xa5 here) without a global route,
 * as are the first 20 for RoCE v2 over IPv4. */
void port_write_grh(const path_t *path, size_t length, struct ibv_grh *grh)
{
    memset(grh, 0xa5, sizeof(*grh));
    if (!path->is_global)
        return;

    bool over_udp = port_get_gid(path->sgid_index)->roce_version == 2;
    if (over_udp && IN6_IS_ADDR_V4MAPPED(path->dgid)) {
        write_ipv4_header(path, length, (struct iphdr *)(grh + 1) - 1);
        return;
    }
    *grh = (struct ibv_grh){.version_tclass_flow = htobe32(6 << 28 | path->traffic_class << 20),
                            .paylen = htobe16(length),
                            .next_hdr = over_udp ? IPPROTO_UDP : 0x1b,
                            .hop_limit = path->hop_limit};
    memcpy(&grh->sgid, path->dgid, sizeof(grh->sgid));
    grh->dgid = grh->sgid;
}
