#include <ucp/window/group.h>
#include <window/unmap_window.h>

ucs_status_t invalidate_window_key(ucpx_group_h group, ucpx_window_t window)
{
    ucp_context_h context = group->worker->context;
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH};

    ucs_status_t status = ucp_mem_unmap(context, group->windows[window]);
    return status == UCS_OK ? ucp_mem_map(context, &params, &group->windows[window]) : status;
}
