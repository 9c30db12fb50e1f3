/* ucp_ep_create and ucp_ep_close_nbx, which need both the core and the layers above it. */
#include <ucp/cm/cm_client.h>
#include <ucs/debug/log.h>

static ucs_status_t create_ep(ucp_worker_t *worker, const ucp_ep_params_t *params, ucp_ep_t **ep_p)
{
    if (params && (unsigned)UCS_FIELD_OR(params, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, err_mode,
                                         0) > UCP_ERR_HANDLING_MODE_PEER)
        return ucs_fail(
            UCS_ERR_UNSUPPORTED,
            "ucp_ep_create: error mode %u is not supported; use UCP_ERR_HANDLING_MODE_PEER",
            params->err_mode);

    uint64_t fields = params ? params->field_mask : 0;
    bool is_client = fields && (UCS_FIELD_OR(params, UCP_EP_PARAM_FIELD_FLAGS, flags, 0) &
                                UCP_EP_PARAMS_FLAGS_CLIENT_SERVER);
    if (fields & UCP_EP_PARAM_FIELD_CONN_REQUEST)
        return ucp_cm_accept(worker, params->conn_request, ep_p);
    if ((fields & UCP_EP_PARAM_FIELD_SOCK_ADDR) &&
        (is_client || !(fields & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS)))
        return ucp_cm_connect(worker, params, ep_p);
    if (fields & UCP_EP_PARAM_FIELD_REMOTE_ADDRESS)
        return ucp_ep_create_by_address(worker, params, UCP_EP_RANGE_ADDRESS, ep_p);
    return ucs_fail(
        UCS_ERR_INVALID_PARAM,
        "ucp_ep_create: no peer in field_mask; set REMOTE_ADDRESS, SOCK_ADDR or CONN_REQUEST");
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p)
{
    uct_gpu_load_drivers();
    UCP_WORKER_LOCK_SCOPE(worker);
    ucs_status_t status = create_ep(worker, params, ep_p);
    if (status == UCS_OK)
        ucp_ep_apply_params(*ep_p, params);
    return status;
}

ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param)
{
    ucp_worker_t *worker = ep->worker;
    uint32_t attrs = param->op_attr_mask;
    bool is_forced = (attrs & UCP_OP_ATTR_FIELD_FLAGS) && (param->flags & UCP_EP_CLOSE_FLAG_FORCE);

    if (ucp_context_is_inherited(worker->context))
        return nullptr;

    UCP_WORKER_LOCK_SCOPE(worker);
    if (ep->reuse_count > 0 && !ep->is_user_created) { /* the handle may be closed again */
        ep->reuse_count--;
        return is_forced ? ucp_request_return_status(worker, param, UCS_OK)
                         : ucp_ep_flush_nbx(ep, param);
    }
    ucp_request_t *request = ucp_request_new(worker, param, attrs);
    if (!request)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    /* With NO_IMM_CMPL the callback runs for an error too, because the endpoint is released. */
    bool needs_request = attrs & UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    if (needs_request)
        ucp_request_set_callback(request, param, attrs, UCP_REQUEST_CB_SEND);
    ucp_ep_start_close(ep, request, is_forced);
    return needs_request ? request + 1 : ucp_request_return(request, param, UCP_REQUEST_CB_SEND);
}
