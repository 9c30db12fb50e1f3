#include <ucs/debug/log.h>
#include <uct/cm/inet.h>
#include <uct/tl/tl_settings.h>

#include <ifaddrs.h>
#include <stdlib.h>

constexpr size_t HEADER_SIZE = offsetof(uct_inet_address_t, ips);
/* IFF_LOWER_UP, which glibc lacks. IFF_RUNNING is set up to a second later. */
constexpr unsigned HAS_CARRIER = 1 << 16;

/* A link-local address is unusable without the peer's scope id. */
static bool is_usable_address(const struct ifaddrs *entry)
{
    const ucs_sockaddr_t *address = (const ucs_sockaddr_t *)entry->ifa_addr;

    return address && entry->ifa_netmask && (entry->ifa_flags & IFF_UP) &&
           (entry->ifa_flags & HAS_CARRIER) &&
           (entry->ifa_addr->sa_family == AF_INET ||
            (entry->ifa_addr->sa_family == AF_INET6 &&
             !IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr)));
}

static ucs_status_t read_subnets(uct_inet_t *inet, const ucs_config_t *config, const char *device)
{
    struct ifaddrs *entries;
    size_t count = 1;

    *inet = (uct_inet_t){};
    if (getifaddrs(&entries) != 0) {
        if (ucs_errno_is_resource_exhaustion())
            return ucs_fail_errno("listing network devices");
        ucs_diag("cannot list network devices (%m), so none is used"); /* as in a sandbox */
        return UCS_ERR_NO_DEVICE;
    }
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next)
        count += is_usable_address(entry);
    inet->subnets = calloc(count, sizeof(*inet->subnets));

    for (const struct ifaddrs *entry = entries; entry && inet->subnets; entry = entry->ifa_next) {
        if (!is_usable_address(entry))
            continue;
        uct_inet_subnet_t *subnet = &inet->subnets[inet->subnet_count++];
        subnet->ip = ucs_sockaddr_get_ip((const ucs_sockaddr_t *)entry->ifa_addr);
        subnet->mask = ucs_sockaddr_get_ip((const ucs_sockaddr_t *)entry->ifa_netmask);
        if (entry->ifa_addr->sa_family == AF_INET)
            memset(&subnet->mask, 0xff, sizeof(subnet->mask) - sizeof(struct in_addr));
        snprintf(subnet->device, sizeof(subnet->device), "%s", entry->ifa_name);
        subnet->allowed =
            device ? !strcmp(device, subnet->device)
                   : ucs_list_setting_allows(uct_get_settings(config)->net_devices, subnet->device);
    }
    freeifaddrs(entries);
    return inet->subnets ? UCS_OK : ucs_fail_errno("listing network devices");
}

/* Appends loopback or other addresses at ips[count], up to `limit`. Returns the new count. */
static size_t add_ips(uct_inet_t *inet, bool loopback, size_t count, size_t limit)
{
    for (size_t i = 0; i < inet->subnet_count && count < limit; i++) {
        const uct_inet_subnet_t *subnet = &inet->subnets[i];
        if (subnet->allowed && ucs_ip_is_loopback(&subnet->ip) == loopback)
            inet->address.ips[count++] = subnet->ip;
    }
    return count;
}

ucs_status_t uct_inet_init(uct_inet_t *inet, const ucs_config_t *config, const char *device)
{
    uct_inet_address_t *address = &inet->address;

    ucs_status_t status = read_subnets(inet, config, device);
    if (status != UCS_OK)
        return status;

    size_t count = add_ips(inet, false, 0, UCT_INET_MAX_IPS - 1);
    count = add_ips(inet, true, count, count + 1);
    if (count == 0) {
        uct_inet_cleanup(inet);
        return UCS_ERR_NO_DEVICE;
    }
    address->netns_id = ucs_get_netns_id();
    inet->address_length = HEADER_SIZE + count * sizeof(*address->ips);

    inet->local.any.sa_family = AF_INET;
    for (size_t i = 0; i < count; i++) {
        if (!IN6_IS_ADDR_V4MAPPED(&address->ips[i]))
            inet->local.any.sa_family = AF_INET6;
    }
    if (count == 1 && ucs_ip_is_loopback(address->ips))
        inet->local = ucs_sockaddr_make(address->ips, 0);
    return UCS_OK;
}

void uct_inet_cleanup(uct_inet_t *inet)
{
    free(inet->subnets);
    inet->subnets = nullptr;
}

void uct_inet_list_devices(const ucs_config_t *config, uct_device_cb_t device_cb, void *arg)
{
    uct_inet_t inet;

    if (read_subnets(&inet, config, nullptr) != UCS_OK)
        return;
    for (size_t i = 0; i < inet.subnet_count; i++) {
        size_t first = 0;
        while (strcmp(inet.subnets[first].device, inet.subnets[i].device) != 0)
            first++;
        if (first == i && inet.subnets[i].allowed)
            device_cb(inet.subnets[i].device, arg);
    }
    uct_inet_cleanup(&inet);
}

static bool contains_ip(const uct_inet_subnet_t *subnet, const struct in6_addr *ip)
{
    for (int i = 0; i < 4; i++) {
        if ((subnet->ip.s6_addr32[i] ^ ip->s6_addr32[i]) & subnet->mask.s6_addr32[i])
            return false;
    }
    return true;
}

static const uct_inet_subnet_t *find_local_ip(const uct_inet_t *inet, const struct in6_addr *ip)
{
    for (size_t i = 0; i < inet->subnet_count; i++) {
        if (IN6_ARE_ADDR_EQUAL(&inet->subnets[i].ip, ip))
            return &inet->subnets[i];
    }
    return nullptr;
}

const uct_inet_subnet_t *uct_inet_find_subnet(const uct_inet_t *inet, const struct in6_addr *ip)
{
    const uct_inet_subnet_t *found = nullptr;

    for (size_t i = 0; i < inet->subnet_count && !(found && found->allowed); i++) {
        if (contains_ip(&inet->subnets[i], ip))
            found = &inet->subnets[i];
    }
    return found;
}

/* Returns an allowed non-loopback subnet of the same address family as `ip`, or nullptr. */
static const uct_inet_subnet_t *find_egress_subnet(const uct_inet_t *inet,
                                                   const struct in6_addr *ip)
{
    for (size_t i = 0; i < inet->subnet_count; i++) {
        const uct_inet_subnet_t *subnet = &inet->subnets[i];
        if (subnet->allowed && !ucs_ip_is_loopback(&subnet->ip) &&
            IN6_IS_ADDR_V4MAPPED(&subnet->ip) == IN6_IS_ADDR_V4MAPPED(ip))
            return subnet;
    }
    return nullptr;
}

const char *uct_inet_find_device(const uct_inet_t *inet, const struct in6_addr *ip)
{
    const uct_inet_subnet_t *subnet = uct_inet_find_subnet(inet, ip);

    if (!subnet)
        subnet = find_egress_subnet(inet, ip);
    return subnet ? subnet->device : "unknown";
}

/* Clones of a virtual machine have the same netns_id, but different IP addresses. */
static bool is_same_host(const uct_inet_t *inet, const uct_inet_address_t *peer, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (!find_local_ip(inet, &peer->ips[i]))
            return false;
    }
    return peer->netns_id == inet->address.netns_id;
}

static size_t add_route(uct_inet_route_t *route, const uct_inet_subnet_t *subnet,
                        const struct in6_addr *ip, uint16_t port, bool same_host)
{
    if (!subnet || !subnet->allowed)
        return 0;
    *route = (uct_inet_route_t){
        .address = ucs_sockaddr_make(ip, port), .device = subnet->device, .same_host = same_host};
    return 1;
}

size_t uct_inet_get_routes(const uct_inet_t *inet, const void *address, size_t length,
                           uct_inet_route_t routes[UCT_INET_MAX_IPS])
{
    uct_inet_address_t peer;
    size_t found = 0;

    if (length < HEADER_SIZE || length > sizeof(peer))
        return 0;
    memcpy(&peer, address, length);
    size_t count = (length - HEADER_SIZE) / sizeof(*peer.ips);

    if (is_same_host(inet, &peer, count)) {
        for (size_t i = 0; i < count && !found; i++) {
            const struct in6_addr *ip = &peer.ips[(i + count - 1) % count]; /* loopback first */
            found = add_route(routes, find_local_ip(inet, ip), ip, peer.port, true);
        }
        return found;
    }

    /* Addresses in a local subnet come first, then routed ones. An address that both hosts have,
     * such as a container bridge's, is skipped. */
    for (int routed = 0; routed < 2; routed++) {
        for (const struct in6_addr *ip = peer.ips; ip < peer.ips + count; ip++) {
            const uct_inet_subnet_t *subnet = uct_inet_find_subnet(inet, ip);
            if (!ucs_ip_is_loopback(ip) && !find_local_ip(inet, ip) && routed == !subnet)
                found += add_route(&routes[found], routed ? find_egress_subnet(inet, ip) : subnet,
                                   ip, peer.port, false);
        }
    }
    return found;
}
