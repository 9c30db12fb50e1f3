#include <ucs/debug/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/sys.h>
#include <uct/ib/ib_device.h>
#include <uct/tl/tl_settings.h>

#include <fcntl.h>
#include <stdlib.h>
#include <sys/resource.h>

/* DSCP 26 with ECN, which lossless fabrics commonly expect. */
constexpr uint8_t ROCE_V2_TRAFFIC_CLASS = 106;
constexpr size_t SUBNET_PREFIX_SIZE = 8;
constexpr uint64_t LINK_LOCAL_PREFIX = 0xfe80UL << 48;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t devices = {&devices, &devices};

ucs_status_t uct_ib_log_errno(const uct_ib_device_t *device, ucs_log_level_t level,
                              const char *operation)
{
    int error = errno;
    bool is_out_of_memory = error == ENOMEM || error == EPERM || error == EAGAIN;
    char hint[96] = "";
    struct rlimit limit;

    if (is_out_of_memory && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
        limit.rlim_cur != RLIM_INFINITY)
        snprintf(hint, sizeof(hint), "; raise `ulimit -l`, which is %lu KiB",
                 limit.rlim_cur / UCS_KIB);
    ucs_log(level, "%s: %s failed: %s%s", device->context->device->name, operation, strerror(error),
            hint);
    return is_out_of_memory ? UCS_ERR_NO_MEMORY : UCS_ERR_IO_ERROR;
}

static ucs_status_t register_memory(uct_domain_t *domain, void *address, size_t length,
                                    unsigned access, ucs_log_level_t level, uct_mr_t *registration)
{
    uct_ib_device_t *device = ucs_container_of(domain, uct_ib_device_t, domain);
    bool is_atomic =
        (access & UCT_ACCESS_REMOTE_ATOMIC) && device->attr.atomic_cap != IBV_ATOMIC_NONE;
    int flags = ((access & ~UCT_ACCESS_REMOTE_READ) ? IBV_ACCESS_LOCAL_WRITE : 0) |
                ((access & UCT_ACCESS_REMOTE_READ) ? IBV_ACCESS_REMOTE_READ : 0) |
                ((access & UCT_ACCESS_REMOTE_WRITE) ? IBV_ACCESS_REMOTE_WRITE : 0) |
                (is_atomic ? IBV_ACCESS_REMOTE_ATOMIC : 0);

    struct ibv_mr *mr = uct_ibv.reg_mr(device->pd, address, length, flags);
    if (!mr)
        return uct_ib_log_errno(device, level, "registering memory");
    *registration =
        (uct_mr_t){.domain = domain, .local_key = mr->lkey, .remote_key = mr->rkey, .handle = mr};
    return UCS_OK;
}

static void deregister_memory(uct_mr_t *registration)
{
    uct_ibv.dereg_mr(registration->handle);
    registration->domain = nullptr;
}

static void destroy_device(uct_ib_device_t *device)
{
    if (device->pd)
        uct_ibv.dealloc_pd(device->pd);
    ucs_fd_disown(device->context->cmd_fd);
    ucs_fd_disown(device->context->async_fd);
    uct_ibv.close_device(device->context);
    free(device);
}

static void release_device(uct_domain_t *domain)
{
    uct_ib_device_t *device = ucs_container_of(domain, uct_ib_device_t, domain);

    pthread_mutex_lock(&lock);
    if (--device->refcount == 0 && device->fork_generation == ucs_get_fork_generation()) {
        ucs_list_remove(&device->link);
        destroy_device(device);
    }
    pthread_mutex_unlock(&lock);
}

static uct_ib_device_t *open_device(struct ibv_device *verbs_device)
{
    uct_ib_device_t *device = calloc(1, sizeof(*device));
    if (!device || !(device->context = uct_ibv.open_device(verbs_device))) {
        ucs_diag("%s is not used, because ibv_open_device failed: %m", verbs_device->name);
        free(device);
        return nullptr;
    }

    /* Open in a forked child, cmd_fd would keep the queue pairs alive after our exit. */
    if (ucs_fd_own(device->context->cmd_fd) < 0 || ucs_fd_own(device->context->async_fd) < 0 ||
        fcntl(device->context->async_fd, F_SETFL, O_NONBLOCK) != 0 ||
        uct_ibv.query_device(device->context, &device->attr) != 0 ||
        !(device->pd = uct_ibv.alloc_pd(device->context))) {
        uct_ib_log_errno(device, UCS_LOG_LEVEL_WARN, "opening the device");
        destroy_device(device);
        return nullptr;
    }
    device->domain = (uct_domain_t){.id = (uint32_t)ucs_random() | 1,
                                    .mem_reg = register_memory,
                                    .mem_dereg = deregister_memory,
                                    .close = release_device};
    device->is_mlx5 = uct_ibv.mlx5dv_is_supported && uct_ibv.mlx5dv_is_supported(verbs_device);
    device->fork_generation = ucs_get_fork_generation();
    ucs_list_append(&devices, &device->link);
    return device;
}

static uct_ib_device_t *acquire_device(struct ibv_device *verbs_device)
{
    uct_ib_device_t *device = nullptr;

    if (verbs_device->transport_type != IBV_TRANSPORT_IB)
        return nullptr;
    pthread_mutex_lock(&lock);
    ucs_list_for_each(uct_ib_device_t, candidate, &devices, link) {
        if (candidate->fork_generation == ucs_get_fork_generation() &&
            candidate->context->device == verbs_device)
            device = candidate;
    }
    if (device || (device = open_device(verbs_device)))
        device->refcount++;
    pthread_mutex_unlock(&lock);
    return device;
}

static bool is_ipv4(const uint8_t *gid)
{
    return memcmp(gid, (const uint8_t[12]){[10] = 0xff, 0xff}, 12) == 0;
}

static bool query_gid(const uct_ib_port_t *port, uint64_t index, struct ibv_gid_entry *entry)
{
    return uct_ibv.query_gid_ex(port->device->context, port->number, index, entry, 0,
                                sizeof(*entry)) == 0 &&
           entry->gid.global.interface_id != 0;
}

/* Returns the index of the entry that is most likely to be routed. */
static unsigned select_roce_gid(const uct_ib_port_t *port, int entry_count)
{
    constexpr int MAX_SCORE = 7;
    int best_index = 0, best_score = -1;
    struct ibv_gid_entry entry;

    for (int i = 0; i < entry_count && i <= UINT8_MAX && best_score < MAX_SCORE; i++) {
        if (!query_gid(port, i, &entry))
            continue;
        int score = 4 * (entry.gid_type == IBV_GID_TYPE_ROCE_V2) + 2 * is_ipv4(entry.gid.raw) +
                    (entry.gid.global.subnet_prefix != htobe64(LINK_LOCAL_PREFIX));
        if (score > best_score) {
            best_index = i;
            best_score = score;
        }
    }
    return best_index;
}

static uint8_t resolve_auto(uint64_t setting, unsigned auto_value)
{
    return setting == UCS_SETTING_AUTO ? auto_value : setting;
}

static ucs_status_t query_port(uct_ib_port_t *port)
{
    const uct_ib_settings_t *settings = &port->settings;
    struct ibv_port_attr attr = {};
    struct ibv_gid_entry entry;

    if (uct_ibv.query_port(port->device->context, port->number, (void *)&attr) != 0 ||
        attr.state != IBV_PORT_ACTIVE)
        return UCS_ERR_NO_DEVICE;

    bool is_roce = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
    port->gid_index =
        resolve_auto(settings->gid_index, is_roce ? select_roce_gid(port, attr.gid_tbl_len) : 0);
    if (port->gid_index >= attr.gid_tbl_len || !query_gid(port, port->gid_index, &entry))
        return settings->gid_index == UCS_SETTING_AUTO ? UCS_ERR_NO_DEVICE : UCS_ERR_INVALID_PARAM;

    port->traffic_class =
        resolve_auto(settings->traffic_class,
                     entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? ROCE_V2_TRAFFIC_CLASS : 0);
    port->needs_grh = is_roce || (attr.flags & IBV_QPF_GRH_REQUIRED) || port->gid_index != 0;
    port->max_message = attr.max_msg_sz;
    port->address = (uct_ib_address_t){.lid = attr.lid, .is_roce = is_roce, .mtu = attr.active_mtu};
    memcpy(port->address.gid, entry.gid.raw, sizeof(port->address.gid));
    return UCS_OK;
}

/* Calls `device_cb` for each usable port, or without `device_cb` opens the first as `port`. */
static ucs_status_t search_ports(const ucs_config_t *config, const char *name, bool mlx5_only,
                                 uct_device_cb_t device_cb, void *arg, uct_ib_port_t *port)
{
    struct ibv_device **list = uct_ibv_load() ? uct_ibv.get_device_list(nullptr) : nullptr;
    const uct_ib_settings_t *settings = ucs_config_get_values(config, &uct_ib_settings);
    ucs_status_t result = UCS_ERR_NO_DEVICE;

    if (!list)
        return result;
    for (size_t i = 0; list[i] && result != UCS_OK; i++) {
        uct_ib_device_t *device = acquire_device(list[i]);
        int port_count = device && (device->is_mlx5 || !mlx5_only) ? device->attr.phys_port_cnt : 0;

        for (int number = 1; number <= port_count && result != UCS_OK; number++) {
            *port = (uct_ib_port_t){.device = device, .settings = *settings, .number = number};
            snprintf(port->name, sizeof(port->name), "%s:%d", list[i]->name, number);
            if (name ? strcmp(name, port->name) != 0
                     : !ucs_list_setting_allows(uct_get_settings(config)->net_devices, port->name))
                continue;

            ucs_status_t status = query_port(port);
            if (status == UCS_OK && device_cb)
                device_cb(port->name, arg);
            else if (status != UCS_ERR_NO_DEVICE)
                result = status;
        }
        if (device && result != UCS_OK)
            release_device(&device->domain);
    }
    uct_ibv.free_device_list(list);
    return result;
}

ucs_status_t uct_ib_port_open(const ucs_config_t *config, const char *name, bool mlx5_only,
                              uct_ib_port_t *port)
{
    ucs_status_t status = search_ports(config, name, mlx5_only, nullptr, nullptr, port);
    if (status == UCS_ERR_INVALID_PARAM)
        ucs_error("UCX_IB_GID_INDEX=%lu: no active port has that entry; `ibv_devinfo -v` lists "
                  "the entries, and auto selects one",
                  port->settings.gid_index);
    return status;
}

void uct_ib_port_close(uct_ib_port_t *port)
{
    release_device(&port->device->domain);
}

void uct_ib_list_ports(const ucs_config_t *config, uct_device_cb_t device_cb, void *arg)
{
    search_ports(config, nullptr, false, device_cb, arg, &(uct_ib_port_t){});
}

void uct_ib_list_mlx5_ports(const ucs_config_t *config, uct_device_cb_t device_cb, void *arg)
{
    search_ports(config, nullptr, true, device_cb, arg, &(uct_ib_port_t){});
}

static ucs_status_t open_domain(const ucs_config_t *config, const char *name, bool mlx5_only,
                                uct_domain_t **domain_p)
{
    uct_ib_port_t port;
    ucs_status_t status = uct_ib_port_open(config, name, mlx5_only, &port);

    if (status == UCS_OK)
        *domain_p = &port.device->domain;
    return status;
}

ucs_status_t uct_ib_open_domain(const ucs_config_t *config, const char *name,
                                uct_domain_t **domain_p)
{
    return open_domain(config, name, false, domain_p);
}

ucs_status_t uct_ib_open_mlx5_domain(const ucs_config_t *config, const char *name,
                                     uct_domain_t **domain_p)
{
    return open_domain(config, name, true, domain_p);
}

bool uct_ib_is_reachable(const uct_ib_port_t *port, const uct_ib_address_t *peer)
{
    const uct_ib_address_t *local = &port->address;

    if (local->is_roce != peer->is_roce || peer->mtu < IBV_MTU_256 || peer->mtu > IBV_MTU_4096)
        return false;
    return local->is_roce ? is_ipv4(local->gid) == is_ipv4(peer->gid)
                          : memcmp(local->gid, peer->gid, SUBNET_PREFIX_SIZE) == 0;
}

struct ibv_ah_attr uct_ib_make_ah_attr(const uct_ib_port_t *port, const uct_ib_address_t *peer)
{
    struct ibv_ah_attr path = {.grh = {.sgid_index = port->gid_index,
                                       .hop_limit = UINT8_MAX,
                                       .traffic_class = port->traffic_class},
                               .dlid = peer->lid,
                               .sl = resolve_auto(port->settings.service_level, 0),
                               .is_global = port->needs_grh,
                               .port_num = port->number};
    memcpy(path.grh.dgid.raw, peer->gid, sizeof(peer->gid));
    return path;
}

void uct_ib_log_async_events(uct_ib_device_t *device)
{
    struct ibv_async_event event;

    while (uct_ibv.get_async_event(device->context, &event) == 0) {
        enum ibv_event_type type = event.event_type;
        bool is_severe = type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR ||
                         type == IBV_EVENT_SRQ_ERR || type == IBV_EVENT_PORT_ERR;
        uct_ibv.ack_async_event(&event);
        ucs_log(is_severe ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DEBUG, "%s: asynchronous event: %s",
                device->context->device->name, uct_ibv.event_type_str(type));
    }
}
