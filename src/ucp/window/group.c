/* Creates and destroys groups. */
#include <ucp/core/address.h>
#include <ucp/window/group.h>
#include <ucs/debug/log.h>

#include <stdlib.h>

/* What each rank publishes. The fields before `rank` must be equal on all ranks. */
typedef struct {
    uint64_t window_size[UCPX_WINDOW_COUNT];
    uint32_t group_id, flags, rank;
    char keys[UCP_WINDOW_COUNT][UCT_KEY_MAX_PACKED_SIZE];
    alignas(uint64_t) char worker_address[];
} conn_info_t;

static void handle_member_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    ucp_member_t *member = arg;
    ucp_group_t *group = member->group;

    ucs_store_release(&member->status, status); /* pairs with ucp_group_leave */
    if (group->control->failure)
        return;
    ucs_store_release(&group->control->failure, (uint64_t)status); /* for ucp_group_get_failure */
    if (!ucs_load_relaxed(&group->is_leaving))
        ucs_error("rank %td of group %u, at %s, disconnected without ucpx_group_destroy: %s",
                  member - group->members, group->context->group, ep->lane->peer->name,
                  ucs_status_string(status));
}

void ucp_group_destroy_keys(ucp_group_t *group, int window_count)
{
    uct_gpu_unregister_host(&group->host_regs);
    for (unsigned rank = 0; rank < group->context->ranks; rank++) {
        for (int window = 0; window < window_count; window++) {
            ucp_rkey_destroy(group->members[rank].keys[window]);
            group->members[rank].keys[window] = nullptr;
        }
    }
}

static void free_group(ucp_group_t *group)
{
    const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_EP_CLOSE_FLAG_FORCE};

    ucp_group_close_device_queues(group);
    ucp_group_destroy_keys(group, UCP_WINDOW_COUNT);
    for (unsigned rank = 0; rank < group->context->ranks && group->members[rank].ep; rank++) {
        ucs_status_ptr_t request = ucp_ep_close_nbx(group->members[rank].ep, &param);
        if (UCS_PTR_IS_PTR(request))
            ucp_request_free(request);
    }
    for (int window = 0; window < UCP_WINDOW_COUNT && group->windows[window]; window++)
        ucp_mem_unmap(group->worker->context, group->windows[window]);
    free(group);
}

/* Allocates the group, its members and its context in one block. */
static ucp_group_t *alloc_group(ucp_worker_t *worker, const ucpx_group_params_t *params)
{
    size_t context_size = sizeof(ucpx_group_context_t) + params->ranks * sizeof(ucpx_rank_t);
    ucp_group_t *group =
        calloc(1, sizeof(*group) + params->ranks * sizeof(ucp_member_t) + context_size);
    if (!group)
        return nullptr;

    group->worker = worker;
    group->is_all_mapped = true;
    group->flags = UCS_FIELD_OR(params, UCPX_GROUP_PARAM_FIELD_FLAGS, flags, 0);
    group->context = (ucpx_group_context_t *)&group->members[params->ranks];
    *group->context = (ucpx_group_context_t){
        .bytes = context_size,
        .rank = params->rank,
        .ranks = params->ranks,
        .group = UCS_FIELD_OR(params, UCPX_GROUP_PARAM_FIELD_NUMBER, number, 0)};
    if (params->field_mask & UCPX_GROUP_PARAM_FIELD_WINDOW_SIZE)
        memcpy(group->context->window_size, params->window_size, sizeof(params->window_size));
    return group;
}

static ucs_status_t check_params(const ucp_group_t *group)
{
    if (group->context->group > 3 || (group->flags & ~UCPX_GROUP_FLAG_KERNEL))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucpx_group_create: invalid `number` %u or `flags` 0x%x; expected 0 to 3, "
                        "and UCPX_GROUP_FLAG_*",
                        group->context->group, group->flags);
    for (int window = 0; window < UCPX_WINDOW_COUNT; window++) {
        if (group->context->window_size[window] > UCS_BIT(UCPX_ADDR_TILES_SHIFT))
            return ucs_fail(UCS_ERR_EXCEEDS_LIMIT,
                            "ucpx_group_create: window_size[%d] is %lu; the maximum is 2^42",
                            window, group->context->window_size[window]);
    }
    return UCS_OK;
}

/* Also packs the key of each window into `conn_info`. */
static ucs_status_t alloc_windows(ucp_group_t *group, const ucpx_group_params_t *params,
                                  conn_info_t *conn_info)
{
    for (int window = 0; window < UCP_WINDOW_COUNT; window++) {
        ucp_mem_map_params_t map_params = {
            .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                          UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            .length = sizeof(ucp_control_t) + params->ranks * sizeof(uint64_t),
            .flags = UCP_MEM_MAP_ALLOCATE};
        if (window != UCP_WINDOW_CONTROL) {
            map_params.length = conn_info->window_size[window] =
                group->context->window_size[window];
            map_params.memory_type = UCS_FIELD_OR(params, UCPX_GROUP_PARAM_FIELD_MEMORY_TYPE,
                                                  memory_type[window], UCS_MEMORY_TYPE_HOST);
        }
        ucs_status_t status =
            ucp_mem_map(group->worker->context, &map_params, &group->windows[window]);
        if (status != UCS_OK)
            return status;
        uct_key_pack(group->windows[window], UCT_MAGIC_KEY, 0, conn_info->keys[window]);
    }
    group->control = (ucp_control_t *)group->windows[UCP_WINDOW_CONTROL]->address;
    group->context->failure = &group->control->failure;
    return ucpx_addr_encode(&(ucpx_addr_fields_t){.group = group->context->group},
                            &group->context->origin);
}

static ucs_status_t connect_member(ucp_group_t *group, unsigned rank, const void *bytes)
{
    const ucpx_group_context_t *context = group->context;
    const conn_info_t *conn_info = bytes;
    ucp_member_t *member = &group->members[rank];
    ucpx_rank_t *entry = ucp_group_get_rank_entry(group, rank);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = (const ucp_address_t *)conn_info->worker_address,
                              .err_handler = {.cb = handle_member_error, .arg = member}};

    if (conn_info->rank != rank)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucpx_group_create: element %u of the all-gather is from rank %u; give "
                        "each rank a unique `rank`, and gather in rank order",
                        rank, conn_info->rank);
    if (conn_info->group_id != context->group || conn_info->flags != group->flags ||
        memcmp(conn_info->window_size, context->window_size, sizeof(context->window_size)) != 0)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucpx_group_create: ranks %u and %u differ in `window_size`, `number` or "
                        "`flags`, which must be equal on all ranks",
                        context->rank, rank);

    member->group = group;
    ucs_status_t status = ucp_ep_create_private(group->worker, &params, &member->ep);
    for (int window = 0; status == UCS_OK && window < UCP_WINDOW_COUNT; window++)
        status = ucp_ep_rkey_unpack(member->ep, conn_info->keys[window], &member->keys[window]);

    for (int window = 0; status == UCS_OK && window < UCPX_WINDOW_COUNT; window++) {
        const ucp_rkey_t *key = member->keys[window];
        entry->remote_base[window] = key->address;
        entry->base[window] = rank == context->rank ? group->windows[window]->address : key->local;
        group->is_all_mapped &=
            (entry->base[window] || key->length == 0) && !group->windows[window]->gpu;
    }
    return status;
}

static ucs_status_t connect_group(const ucp_exchange_t *exchange)
{
    ucp_group_t *group = exchange->group;
    conn_info_t conn_info = {
        .group_id = group->context->group, .flags = group->flags, .rank = group->context->rank};
    ucp_address_t *address = nullptr;
    size_t address_length = 0;

    ucs_status_t status = check_params(group);
    if (status == UCS_OK && (status = alloc_windows(group, exchange->params, &conn_info)) == UCS_OK)
        status = ucp_address_pack(group->worker, false, &address, &address_length);
    status = ucp_exchange_connect(exchange, status, &conn_info, sizeof(conn_info), address,
                                  address_length, connect_member);
    free(address);
    return status == UCS_OK && (group->flags & UCPX_GROUP_FLAG_KERNEL)
               ? ucp_group_open_device_queues(exchange)
               : status;
}

ucs_status_t ucpx_group_create(ucp_worker_h worker, const ucpx_group_params_t *params,
                               ucpx_group_h *group_p)
{
    constexpr uint64_t REQUIRED = UCPX_GROUP_PARAM_FIELD_RANK | UCPX_GROUP_PARAM_FIELD_ALLGATHER;

    if (!params || (params->field_mask & REQUIRED) != REQUIRED || !params->allgather ||
        params->rank >= params->ranks)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucpx_group_create: set `allgather`, a `rank` below `ranks`, and their "
                        "bits in `field_mask`");

    ucp_rank_status_t *statuses = calloc(params->ranks, sizeof(*statuses));
    ucp_group_t *group = statuses ? alloc_group(worker, params) : nullptr;
    ucp_exchange_t exchange = {.group = group, .params = params, .rank_statuses = statuses};
    ucs_status_t status = group ? connect_group(&exchange) : ucs_fail_errno("creating a group");

    free(statuses);
    if (status == UCS_OK)
        *group_p = group;
    else if (group)
        free_group(group);
    return status;
}

ucs_status_t ucpx_group_destroy(ucpx_group_h group)
{
    if (ucp_context_is_inherited(group->worker->context))
        return UCS_OK;

    ucs_status_t status = ucp_group_check_can_wait(group, __func__);
    if (status != UCS_OK)
        return status;
    status = ucp_group_leave(group);
    free_group(group);
    return status;
}

const ucpx_group_context_t *ucpx_group_context(ucpx_group_h group)
{
    return group->context;
}
