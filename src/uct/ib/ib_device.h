/* RDMA devices and their ports: discovery, settings, addresses and memory registration. */
#pragma once

#include <uct/ib/ib_library.h>
#include <uct/tl/rma_ops.h>

typedef struct {
    uint64_t gid_index, service_level, traffic_class, rx_queue_length;
    uint64_t ack_timeout, connect_timeout;
    bool has_masked_atomics;
} uct_ib_settings_t;

extern const ucs_setting_group_t uct_ib_settings;

/* A process opens each device once. */
typedef struct {
    uct_domain_t domain;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr attr;
    bool is_mlx5;
    unsigned refcount, fork_generation;
    ucs_list_t link;
} uct_ib_device_t;

/* The address of a port, in wire format. */
typedef struct {
    uint8_t gid[16];
    uint16_t lid;
    uint8_t is_roce;
    uint8_t mtu; /* an enum ibv_mtu */
} uct_ib_address_t;

typedef struct {
    uct_ib_device_t *device;
    char name[IBV_SYSFS_NAME_MAX + sizeof(":2147483647")]; /* such as mlx5_0:1 */
    uct_ib_settings_t settings;
    uint8_t number, gid_index, traffic_class;
    bool needs_grh;
    size_t max_message;
    uct_ib_address_t address;
} uct_ib_port_t;

/* For uct_tl_t. */
void uct_ib_list_ports(const ucs_config_t *config, uct_device_cb_t device_cb, void *arg);
void uct_ib_list_mlx5_ports(const ucs_config_t *config, uct_device_cb_t device_cb, void *arg);
ucs_status_t uct_ib_open_domain(const ucs_config_t *config, const char *name,
                                uct_domain_t **domain_p);
ucs_status_t uct_ib_open_mlx5_domain(const ucs_config_t *config, const char *name,
                                     uct_domain_t **domain_p);

/* Opens the port `name`, or for nullptr the first active port that UCX_NET_DEVICES allows.
 * UCS_ERR_NO_DEVICE is not logged. */
[[nodiscard]] ucs_status_t uct_ib_port_open(const ucs_config_t *config, const char *name,
                                            bool mlx5_only, uct_ib_port_t *port);
void uct_ib_port_close(uct_ib_port_t *port);

bool uct_ib_is_reachable(const uct_ib_port_t *port, const uct_ib_address_t *peer);
struct ibv_ah_attr uct_ib_make_ah_attr(const uct_ib_port_t *port, const uct_ib_address_t *peer);

/* Logs that `operation` failed with errno, and names `ulimit -l` if that may be the cause. */
ucs_status_t uct_ib_log_errno(const uct_ib_device_t *device, ucs_log_level_t level,
                              const char *operation);

void uct_ib_log_async_events(uct_ib_device_t *device);
