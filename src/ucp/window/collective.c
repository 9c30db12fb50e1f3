/* The barrier, and leaving a group. */
#include <ucp/window/group.h>

/* Stops waiting once the group has failed, because a live member may then never reply, unless the
 * group is leaving: every live member calls ucpx_group_destroy. */
static ucs_status_t wait_request(ucp_group_t *group, ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS &&
           (group->is_leaving || ucp_group_get_failure(group) == UCS_OK))
        ucp_worker_progress(group->worker);
    ucp_request_free(request);
    return status == UCS_INPROGRESS ? ucp_group_get_failure(group) : status;
}

static ucs_status_t wait_member_requests(ucp_group_t *group)
{
    ucs_status_t status = UCS_OK;

    for (unsigned rank = 0; rank < group->context->ranks; rank++)
        status = ucs_first_error(status, wait_request(group, group->members[rank].request));
    return status;
}

static ucs_status_t flush_members(ucp_group_t *group)
{
    for (unsigned rank = 0; rank < group->context->ranks; rank++)
        group->members[rank].request =
            ucp_ep_flush_nbx(group->members[rank].ep, &(ucp_request_param_t){});
    return ucs_first_error(wait_member_requests(group), ucp_group_quiet_device_queues(group));
}

/* Ignores errors: a member that has read `value` may exit before the request completes. */
static void write_control_to_all(ucp_group_t *group, size_t offset, uint64_t value)
{
    for (unsigned rank = 0; rank < group->context->ranks; rank++)
        group->members[rank].request =
            ucp_member_write_control(&group->members[rank], offset, value);
    wait_member_requests(group);
}

/* A dissemination barrier: after round n, the 2^(n+1) - 1 preceding ranks have arrived. */
ucs_status_t ucpx_group_barrier(ucpx_group_h group)
{
    const ucpx_group_context_t *context = group->context;

    ucs_status_t status = ucp_group_check_can_wait(group, __func__);
    if (status != UCS_OK || (status = ucp_group_get_failure(group)) != UCS_OK)
        return status;

    /* A flush error, such as a stale key, must not skip the rounds that other ranks wait for. */
    ucs_status_t flush_status = flush_members(group);
    group->barrier_count++;
    for (unsigned round = 0; status == UCS_OK && UCS_BIT(round) < context->ranks; round++) {
        const ucp_member_t *next =
            &group->members[(context->rank + UCS_BIT(round)) % context->ranks];
        uint64_t *counter = &group->control->rounds[round].barrier_count;
        size_t offset = (char *)counter - (char *)group->control;

        status = wait_request(group, ucp_member_write_control(next, offset, group->barrier_count));
        if (status == UCS_OK)
            status = ucp_group_wait_counter(group, counter, group->barrier_count);
    }
    return ucs_first_error(status, flush_status);
}

/* Each rank notifies every other rank. After only a barrier, a rank could unmap its control window,
 * or exit, while other ranks were still in the last rounds. */
ucs_status_t ucp_group_leave(ucp_group_t *group)
{
    const ucpx_group_context_t *context = group->context;
    size_t offset = offsetof(ucp_control_t, is_leaving) + context->rank * sizeof(uint64_t);
    ucs_status_t failure = ucp_group_get_failure(group);

    ucs_store_relaxed(&group->is_leaving, true);
    if (failure != UCS_OK) /* the failure may be local, while other ranks wait for this one */
        write_control_to_all(group, offsetof(ucp_control_t, failure), (uint64_t)failure);
    ucs_status_t status = flush_members(group);
    /* CUDA IPC imports must be closed before their exporters free them. */
    ucp_group_destroy_keys(group, UCPX_WINDOW_COUNT);
    write_control_to_all(group, offset, 1);

    for (unsigned rank = 0; rank < context->ranks; rank++) {
        ucs_status_t member_status;
        bool is_leaving;
        do {
            ucp_worker_progress(group->worker);
            member_status = ucs_load_acquire(&group->members[rank].status);
            is_leaving = ucs_load_acquire(&group->control->is_leaving[rank]);
        } while (!is_leaving && member_status == UCS_OK);
        status = ucs_first_error(status, is_leaving ? UCS_OK : member_status);
    }
    return status;
}
