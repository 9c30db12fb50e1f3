/* Implements UCPX_GROUP_FLAG_KERNEL: GPU access to windows in host memory, and NIC send queues.
 * If any rank lacks a mapping, each rank gets a queue to every rank, including itself, so that NICs
 * execute all atomics. */
#include <ucp/api/ucpx_device.h>
#include <ucp/window/group.h>
#include <ucs/debug/log.h>

typedef struct {
    uint32_t remote_keys[UCPX_WINDOW_COUNT];
    alignas(uint64_t) char queue_info[];
} conn_info_t;

/* Stores and NIC operations are not ordered with each other, so kernels use only one of the two for
 * each rank. */
static void clear_partial_mapping(ucp_group_t *group, unsigned rank)
{
    ucpx_rank_t *entry = ucp_group_get_rank_entry(group, rank);

    for (int window = 0; window < UCPX_WINDOW_COUNT; window++) {
        if (!entry->base[window] && group->context->window_size[window] > 0)
            memset(entry->base, 0, sizeof(entry->base));
    }
}

static ucs_status_t enable_gpu_access(ucp_group_t *group, uint64_t *unmapped_count)
{
    const ucpx_group_context_t *context = group->context;
    ucs_status_t status =
        uct_gpu_register_host(&group->host_regs, group->control, sizeof(uint64_t));

    for (unsigned rank = 0; rank < context->ranks && status == UCS_OK; rank++) {
        clear_partial_mapping(group, rank);
        for (int window = 0; window < UCPX_WINDOW_COUNT && status == UCS_OK; window++) {
            char *base = ucpx_context_rank(context, rank)->base[window];
            *unmapped_count += !base && context->window_size[window] > 0;
            if (base && (group->members[rank].keys[window]->access & UCT_ACCESS_CPU))
                status =
                    uct_gpu_register_host(&group->host_regs, base, context->window_size[window]);
        }
    }
    return status;
}

static ucs_status_t open_queues(ucp_group_t *group)
{
    const ucp_context_t *context = group->worker->context;

    for (int window = 0; window < UCPX_WINDOW_COUNT; window++) {
        const uct_gpu_t *gpu = group->windows[window]->gpu;
        if (gpu && !gpu->orders_rdma_writes)
            return ucs_fail(UCS_ERR_UNSUPPORTED,
                            "ucpx_group_create: the GPU does not order RDMA writes, so a kernel "
                            "could read a signal before its data; put window %d in host memory",
                            window);
    }
    for (const uct_tl_t *const *tl = context->transports; *tl; tl++) {
        const uct_device_queue_ops_t *ops = (*tl)->device_queue_ops;
        ucs_status_t status =
            ops ? ops->open(context->config, group->context->rank, group->context->ranks,
                            group->host_regs.gpu, &group->queues)
                : UCS_ERR_NO_DEVICE;
        if (status != UCS_ERR_NO_DEVICE)
            return status;
    }
    return ucs_fail(
        UCS_ERR_UNREACHABLE,
        "ucpx_group_create: a window cannot be mapped, and no NIC has send queues for kernels; "
        "enable one in UCX_TLS and UCX_NET_DEVICES, or clear UCPX_GROUP_FLAG_KERNEL");
}

static ucs_status_t register_windows(ucp_group_t *group, conn_info_t *conn_info)
{
    uct_domain_t *domain = group->queues->domain;
    ucs_status_t status = UCS_OK;

    for (int window = 0; window < UCPX_WINDOW_COUNT && status == UCS_OK; window++) {
        const uct_region_t *region = group->windows[window];
        uct_mr_t *mr = &group->window_mrs[window];
        if (region->length > 0)
            status = domain->mem_reg(domain, region->address, region->length, UCT_ACCESS_ALL,
                                     UCS_LOG_LEVEL_ERROR, mr);
        if (status != UCS_OK && region->gpu)
            ucs_error("registering GPU memory with a NIC requires the module nvidia-peermem");
        group->context->local_key[window] = mr->local_key;
        conn_info->remote_keys[window] = mr->remote_key;
    }
    return status;
}

static ucs_status_t connect_queue(ucp_group_t *group, unsigned rank, const void *bytes)
{
    const conn_info_t *conn_info = bytes;
    ucpx_rank_t *entry = ucp_group_get_rank_entry(group, rank);

    memcpy(entry->remote_key, conn_info->remote_keys, sizeof(conn_info->remote_keys));
    return group->queues->ops->connect(group->queues, rank, conn_info->queue_info, &entry->queue);
}

ucs_status_t ucp_group_open_device_queues(const ucp_exchange_t *exchange)
{
    ucp_group_t *group = exchange->group;
    uint64_t unmapped_count = 0;
    conn_info_t conn_info = {};

    ucs_status_t status = uct_gpu_get_current(UCS_MEMORY_TYPE_UNKNOWN, &group->host_regs.gpu);
    if (status == UCS_OK)
        status = enable_gpu_access(group, &unmapped_count);
    status = ucp_exchange_reduce_status(exchange, status, &unmapped_count);
    if (status != UCS_OK || unmapped_count == 0)
        return status;

    if ((status = open_queues(group)) != UCS_OK) /* matches the first step of the other ranks */
        return ucp_exchange_reduce_status(exchange, status, nullptr);
    return ucp_exchange_connect(exchange, register_windows(group, &conn_info), &conn_info,
                                sizeof(conn_info), group->queues->conn_info,
                                group->queues->conn_info_length, connect_queue);
}

ucs_status_t ucp_group_quiet_device_queues(ucp_group_t *group)
{
    return group->queues ? ucpx_device_quiet(ucpx_device_thread(), group->context) : UCS_OK;
}

void ucp_group_close_device_queues(ucp_group_t *group)
{
    for (int window = 0; window < UCPX_WINDOW_COUNT; window++) {
        if (group->window_mrs[window].domain)
            group->window_mrs[window].domain->mem_dereg(&group->window_mrs[window]);
    }
    if (group->queues)
        group->queues->ops->close(group->queues);
}
