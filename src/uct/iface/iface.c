/* Opening interfaces, and their capabilities and addresses. */
#include <ucs/debug/log.h>
#include <uct/cm/hello.h>
#include <uct/iface/iface_ep.h>
#include <uct/mem/packed_header.h>

#include <stdlib.h>

/* Includes the public id, because uct_iface_is_reachable may get only the device address. */
typedef struct {
    uct_packed_header_t packed_header;
    uint64_t id, wire_id;
    char tl_address[UCT_MAX_ADDRESS]; /* only address_length bytes are packed */
} device_address_t;

/* Also the endpoint address. Some users assume one size for all transports and hosts. */
typedef struct {
    uct_packed_header_t packed_header;
    uct_identity_t identity;
} iface_address_t;

static_assert(offsetof(device_address_t, tl_address) == 32 && sizeof(iface_address_t) == 96,
              "wire format");

static void match_device(const char *device, void *arg)
{
    const char **name_p = arg;
    if (*name_p && !strcmp(*name_p, device))
        *name_p = nullptr;
}

static ucs_status_t open_tl_iface(uct_base_iface_t *iface, const char *device)
{
    const uct_tl_t *tl = iface->md->tl;
    const char *missing_device = device;

    snprintf(iface->device, sizeof(iface->device), "%s", device);
    snprintf(iface->name, sizeof(iface->name), "interface %s/%s", tl->name, iface->device);
    tl->list_devices(iface->config, match_device, &missing_device);

    uct_tl_iface_params_t params = {.loop = &iface->loop,
                                    .callbacks = &uct_base_conn_callbacks,
                                    .user = iface,
                                    .self = uct_identity_new(false),
                                    .config = iface->config,
                                    .device = iface->device};
    if (iface->md->domain && strcmp(device, iface->md->device) != 0)
        missing_device = device;
    ucs_status_t status = missing_device ? UCS_ERR_NO_DEVICE : tl->open(&params, &iface->tl_iface);
    if (status == UCS_ERR_NO_DEVICE)
        ucs_error("uct_iface_open: %s has no device \"%s\"; `ucx_info -d` lists them", tl->name,
                  device);
    return status;
}

ucs_status_t uct_iface_open(uct_md_h md, uct_worker_h worker, const uct_iface_params_t *params,
                            const uct_iface_config_t *config, uct_iface_h *iface_p)
{
    if (!(UCS_FIELD_OR(params, UCT_IFACE_PARAM_FIELD_OPEN_MODE, open_mode, 0) &
          UCT_IFACE_OPEN_MODE_DEVICE) ||
        !(params->field_mask & UCT_IFACE_PARAM_FIELD_DEVICE) || !params->mode.device.tl_name ||
        !params->mode.device.dev_name)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "uct_iface_open: set open_mode to UCT_IFACE_OPEN_MODE_DEVICE, both names "
                        "in mode.device, and their bits in field_mask");
    if (uct_md_is_inherited(md))
        return uct_md_reject_inherited();
    if (!uct_md_check_tl_name(md, params->mode.device.tl_name, __func__))
        return UCS_ERR_NO_DEVICE;

    uct_base_iface_t *iface = malloc(sizeof(*iface));
    if (!iface)
        return ucs_fail_errno("opening an interface");
    *iface = (uct_base_iface_t){
        .worker = ucs_container_of(worker, uct_base_worker_t, super),
        .md = md,
        .error_handler =
            UCS_FIELD_OR(params, UCT_IFACE_PARAM_FIELD_ERR_HANDLER, err_handler, nullptr),
        .error_arg =
            UCS_FIELD_OR(params, UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG, err_handler_arg, nullptr)};
    uct_iface_init_ops(iface);
    ucs_list_init(&iface->scheduled_eps);
    ucs_list_init(&iface->eps);
    uct_region_reader_init(&iface->region_reader, md->region_set.table);
    ucs_pool_init(&iface->op_pool, &(ucs_pool_params_t){.object_size = sizeof(uct_op_t),
                                                        .scratch_size = sizeof(uct_op_t)});

    ucs_status_t status = ucs_loop_init(&iface->loop);
    if (status != UCS_OK || (status = uct_config_copy(config, &iface->config)) != UCS_OK ||
        (status = open_tl_iface(iface, params->mode.device.dev_name)) != UCS_OK) {
        uct_iface_close(&iface->super);
        return status;
    }
    iface->is_instrumented = ucs_is_instrumented();
    ucs_loop_boost_fd_polling(&iface->loop);
    ucs_info("Ferrule %s opened UCT %s", PACKAGE_VERSION, iface->name);
    *iface_p = &iface->super;
    return UCS_OK;
}

void uct_iface_close(uct_iface_h iface)
{
    uct_base_iface_t *base = uct_get_base_iface(iface);
    if (uct_md_is_inherited(base->md))
        return;

    UCT_LOCK_WORKER(iface);
    uct_iface_progress_disable(iface, ~0U);
    base->in_progress = true;
    while (!ucs_list_is_empty(&base->eps))
        uct_ep_release(ucs_list_first(&base->eps, uct_base_ep_t, iface_link));
    if (base->tl_iface)
        base->tl_iface->tl->close(base->tl_iface);
    if (base->is_instrumented)
        ucs_stats_report(&base->stats, base->name);
    ucs_loop_cleanup(&base->loop);
    ucs_pool_cleanup(&base->op_pool);
    uct_region_reader_cleanup(&base->region_reader);
    ucs_config_release(base->config);
    free(base);
}

static size_t get_device_address_length(const uct_tl_iface_t *tl_iface)
{
    return offsetof(device_address_t, tl_address) + tl_iface->address_length;
}

#define SIZE_LIMITS(short_limit, zcopy_limit)                                          \
    .max_short = (short_limit), .max_bcopy = UCT_MAX_COPY, .max_zcopy = (zcopy_limit), \
    .opt_zcopy_align = 1, .align_mtu = 1, .max_iov = UCT_MAX_IOV

ucs_status_t uct_iface_query(uct_iface_h iface, uct_iface_attr_t *attr)
{
    const uct_tl_iface_t *tl_iface = uct_get_base_iface(iface)->tl_iface;
    const uint64_t post_ops = UCS_MASK(UCT_ATOMIC_OP_SWAP);
    const uint64_t fetch_ops = UCS_MASK(UCT_ATOMIC_OP_LAST);
    const uint64_t common_flags =
        UCT_IFACE_FLAG_AM_SHORT | UCT_IFACE_FLAG_AM_BCOPY | UCT_IFACE_FLAG_AM_ZCOPY |
        UCT_IFACE_FLAG_PUT_SHORT | UCT_IFACE_FLAG_PUT_BCOPY | UCT_IFACE_FLAG_PUT_ZCOPY |
        UCT_IFACE_FLAG_GET_BCOPY | UCT_IFACE_FLAG_GET_ZCOPY | UCT_IFACE_FLAG_ATOMIC_CPU |
        UCT_IFACE_FLAG_PENDING | UCT_IFACE_FLAG_PUT_AM_ORDER | UCT_IFACE_FLAG_CB_SYNC |
        UCT_IFACE_FLAG_CONNECT_TO_IFACE | UCT_IFACE_FLAG_CONNECT_TO_EP | UCT_IFACE_FLAG_EP_CHECK |
        UCT_IFACE_FLAG_ERRHANDLE_AM_ID | UCT_IFACE_FLAG_ERRHANDLE_REMOTE_MEM |
        UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE;
    bool is_network = tl_iface->tl->reach == UCT_REACH_NETWORK;

    *attr = (uct_iface_attr_t){
        .cap = {.put = {SIZE_LIMITS(UCT_MAX_COPY, UCT_MAX_LENGTH)},
                .get = {SIZE_LIMITS(is_network ? 0 : UCT_MAX_COPY, UCT_MAX_LENGTH)},
                .am = {SIZE_LIMITS(UCT_MAX_COPY, UCT_MAX_COPY), .max_hdr = UCT_MAX_COPY},
                .atomic32 = {.op_flags = post_ops, .fop_flags = fetch_ops},
                .atomic64 = {.op_flags = post_ops, .fop_flags = fetch_ops},
                .flags = common_flags |
                         (is_network ? UCT_IFACE_FLAG_INTER_NODE : UCT_IFACE_FLAG_GET_SHORT),
                .event_flags = UCT_IFACE_FLAG_EVENT_SEND_COMP | UCT_IFACE_FLAG_EVENT_RECV |
                               UCT_IFACE_FLAG_EVENT_RECV_SIG | UCT_IFACE_FLAG_EVENT_FD},
        .device_addr_len = get_device_address_length(tl_iface),
        .iface_addr_len = sizeof(iface_address_t),
        .ep_addr_len = sizeof(iface_address_t),
        .bandwidth.dedicated = tl_iface->tl->bandwidth,
        .latency.c = tl_iface->tl->latency,
        .max_num_eps = SIZE_MAX,
        .dev_num_paths = 1,
        .ctl_device = UCS_SYS_DEVICE_ID_UNKNOWN};
    if (tl_iface->rma_ops) {
        attr->cap.flags ^= UCT_IFACE_FLAG_ATOMIC_CPU | UCT_IFACE_FLAG_ATOMIC_DEVICE;
        attr->cap.atomic32.op_flags &= attr->cap.atomic32.fop_flags = tl_iface->rma_ops->atomics32;
        attr->cap.atomic64.op_flags &= attr->cap.atomic64.fop_flags = tl_iface->rma_ops->atomics64;
    }
    return UCS_OK;
}

ucs_status_t uct_iface_get_device_address(uct_iface_h iface, uct_device_addr_t *addr)
{
    const uct_tl_iface_t *tl_iface = uct_get_base_iface(iface)->tl_iface;
    device_address_t address = {.id = tl_iface->params.self.id, .wire_id = tl_iface->tl->wire_id};

    memcpy(address.tl_address, tl_iface->address, tl_iface->address_length);
    uct_packed_header_init(&address, UCT_MAGIC_DEVICE, get_device_address_length(tl_iface));
    memcpy(addr, &address, get_device_address_length(tl_iface));
    return UCS_OK;
}

ucs_status_t uct_iface_get_address(uct_iface_h iface, uct_iface_addr_t *addr)
{
    UCT_LOCK_WORKER(iface);
    uct_base_iface_t *base = uct_get_base_iface(iface);
    iface_address_t address = {.identity = base->tl_iface->params.self};

    base->is_published = true;
    uct_packed_header_init(&address, UCT_MAGIC_IFACE, sizeof(address));
    memcpy(addr, &address, sizeof(address));
    return UCS_OK;
}

typedef struct {
    uct_identity_t identity;
    const char *address; /* the transport's */
    size_t length;
} peer_address_t;

/* Fills in `peer`. `iface_address` may be nullptr. UCS_ERR_UNREACHABLE is not logged. */
static ucs_status_t unpack_addresses(const uct_tl_iface_t *tl_iface, const void *device_address,
                                     const void *iface_address, peer_address_t *peer)
{
    const size_t header_size = offsetof(device_address_t, tl_address);
    device_address_t device;
    iface_address_t iface;
    size_t length;

    ucs_status_t status =
        uct_packed_header_check(device_address, UCT_MAGIC_DEVICE, header_size, &length);
    if (status != UCS_OK)
        return status;
    memcpy(&device, device_address, header_size);
    *peer = (peer_address_t){.identity.id = device.id,
                             .address = (const char *)device_address + header_size,
                             .length = length - header_size};

    if (iface_address) {
        if ((status = uct_packed_header_check(iface_address, UCT_MAGIC_IFACE, sizeof(iface),
                                              &length)) != UCS_OK)
            return status;
        memcpy(&iface, iface_address, sizeof(iface));
        if (iface.identity.id != device.id)
            return ucs_fail(UCS_ERR_INVALID_ADDR,
                            "dev_addr and iface_addr belong to different interfaces");
        peer->identity = iface.identity;
        peer->identity.name[UCT_NAME_SIZE - 1] = '\0';
    }
    return device.wire_id == tl_iface->tl->wire_id &&
                   tl_iface->tl->is_reachable(tl_iface, &peer->identity, peer->address,
                                              peer->length)
               ? UCS_OK
               : UCS_ERR_UNREACHABLE;
}

int uct_iface_is_reachable(uct_iface_h iface, const uct_device_addr_t *dev_addr,
                           const uct_iface_addr_t *iface_addr)
{
    UCT_LOCK_WORKER(iface);
    peer_address_t peer;
    return unpack_addresses(uct_get_base_iface(iface)->tl_iface, dev_addr, iface_addr, &peer) ==
           UCS_OK;
}

ucs_status_t uct_iface_connect(uct_base_iface_t *iface, const void *device_address,
                               const void *iface_address, uct_conn_t **conn_p)
{
    uct_tl_iface_t *tl_iface = iface->tl_iface;
    peer_address_t peer;

    if (!device_address || !iface_address)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "connecting an endpoint needs both dev_addr, and iface_addr or ep_addr");

    iface->is_published = true;
    ucs_status_t status = unpack_addresses(tl_iface, device_address, iface_address, &peer);
    if (status == UCS_OK)
        status = tl_iface->tl->connect(tl_iface, &peer.identity, peer.address, peer.length, conn_p);
    if (status == UCS_ERR_UNREACHABLE)
        ucs_error("%s cannot reach %s; select a transport with uct_iface_is_reachable", iface->name,
                  peer.identity.name);
    if (status == UCS_ERR_NOT_CONNECTED)
        ucs_error("%s cannot connect to %s, which has closed its interface; get a new address",
                  iface->name, peer.identity.name);
    ucs_loop_boost_fd_polling(&iface->loop);
    return status;
}
