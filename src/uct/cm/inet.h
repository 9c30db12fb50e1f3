/* For IP transports: this host's addresses, and the candidate routes to a peer. */
#pragma once

#include <ucs/sys/socket.h>
#include <uct/tl/conn.h>

#include <net/if.h>

constexpr size_t UCT_INET_MAX_IPS = 24;

/* On the wire, `ips` has only the used entries. Loopback is last, so that a truncated address
 * still works between hosts. */
typedef struct {
    uint64_t netns_id; /* ucs_get_netns_id */
    uint16_t port;
    uint16_t probe_port; /* receives liveness or backlog probes; 0 if none does */
    struct in6_addr ips[UCT_INET_MAX_IPS];
} uct_inet_address_t;

static_assert(offsetof(uct_inet_address_t, ips) == 12 &&
                  sizeof(uct_inet_address_t) <= UCT_MAX_ADDRESS,
              "wire format");

typedef struct {
    struct in6_addr ip, mask;
    bool allowed;
    char device[IF_NAMESIZE];
} uct_inet_subnet_t;

typedef struct {
    uct_inet_subnet_t *subnets; /* of all devices that are up, allowed or not */
    size_t subnet_count;
    uct_inet_address_t address; /* the transport sets `port` and probe_port */
    size_t address_length;
    ucs_sockaddr_t local; /* bind address: loopback if nothing else is allowed, else the wildcard */
} uct_inet_t;

typedef struct {
    ucs_sockaddr_t address;
    const char *device; /* the likely egress device; points into the uct_inet_t */
    bool same_host;     /* and the same network namespace */
} uct_inet_route_t;

/* Uses `device`, or if nullptr the devices that UCX_NET_DEVICES allows. Returns UCS_ERR_NO_DEVICE,
 * without logging, if none has an IP address. */
ucs_status_t uct_inet_init(uct_inet_t *inet, const ucs_config_t *config, const char *device);
void uct_inet_cleanup(uct_inet_t *inet);

/* Implements uct_tl_t.list_devices. */
void uct_inet_list_devices(const ucs_config_t *config, uct_device_cb_t device_cb, void *arg);

/* Fills `routes`, most likely first, and returns their number: at most 1 for a peer on this host.
 * `address` is the peer's uct_inet_address_t, and may be unaligned or invalid. */
size_t uct_inet_get_routes(const uct_inet_t *inet, const void *address, size_t length,
                           uct_inet_route_t routes[UCT_INET_MAX_IPS]);

/* Returns a subnet that contains `ip`, preferably an allowed one, or nullptr. */
const uct_inet_subnet_t *uct_inet_find_subnet(const uct_inet_t *inet, const struct in6_addr *ip);

/* Returns the device whose subnet contains `ip`, or else the first allowed non-loopback device. */
const char *uct_inet_find_device(const uct_inet_t *inet, const struct in6_addr *ip);
