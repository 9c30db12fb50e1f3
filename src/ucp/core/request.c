#include <ucp/core/request.h>
#include <ucs/debug/log.h>
#include <ucs/profile/profile.h>

ucs_status_t ucp_request_new_typed(ucp_worker_t *worker, const ucp_request_param_t *param,
                                   ucp_direction_t direction, const void *buffer, size_t count,
                                   ucp_request_t **request_p)
{
    uint32_t attrs = param->op_attr_mask;
    ucp_request_t *request = ucp_request_new(worker, param, attrs);
    if (!request)
        return UCS_ERR_NO_MEMORY;

    ucs_status_t status = ucp_dt_iter_start(&request->dt_iter, direction, buffer, count, param,
                                            worker->context->unknown_mem_type);
    if (status != UCS_OK) {
        if (!(attrs & UCP_OP_ATTR_FIELD_REQUEST))
            ucs_pool_put(&worker->requests, request);
        return status;
    }
    ucp_request_set_dt_flags(request, param);
    *request_p = request;
    return UCS_OK;
}

/* Some programs ignore the result and poll their external request, so that completes too. */
ucs_status_ptr_t ucp_request_reject(const ucp_request_param_t *param, ucs_status_t status)
{
    static ucp_worker_t placeholder_worker; /* saves ucp_request_free a test for nullptr */

    if (param->op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST)
        *ucp_request_from_handle(param->request) = (ucp_request_t){
            .flags = UCP_REQUEST_EXTERNAL, .status = status, .worker = &placeholder_worker};
    return UCS_STATUS_PTR(status);
}

ucs_status_ptr_t ucp_request_abort_unstarted(ucp_request_t *request,
                                             const ucp_request_param_t *param, ucs_status_t status)
{
    ucp_dt_iter_finish(&request->dt_iter);
    if (!(request->flags & UCP_REQUEST_EXTERNAL))
        ucs_pool_put(&request->worker->requests, request);
    return ucp_request_reject(param, status);
}

/* Publishes `status`, and invokes the callback. After that store, another thread or the callback
 * may reuse an external request, so all fields are read first. */
static void invoke_callback(ucp_request_t *request, ucs_status_t status)
{
    ucp_worker_t *worker = request->worker;
    uint32_t flags = worker->is_destroying ? request->flags & ~UCP_REQUEST_CB_USER : request->flags;
    typeof(request->callback) callback = request->callback;
    ucp_tag_recv_info_t info = request->info;
    void *user_data = request->user_data;

    if (!(flags & UCP_REQUEST_EXTERNAL))
        request->flags |= UCP_REQUEST_IN_CALLBACK;
    ucs_store_release(&request->status, status); /* pairs with ucp_request_check_status */

    if (flags & UCP_REQUEST_CB_USER) {
        uint64_t start = ucs_profile_begin();
        if (flags & UCP_REQUEST_CB_TAG)
            callback.tag(request + 1, status, &info, user_data);
        else if (flags & UCP_REQUEST_CB_SEND)
            callback.send(request + 1, status, user_data);
        else
            callback.length(request + 1, status, info.length, user_data);
        ucs_profile_end("request_callback", start, 0);
    } else if (flags & UCP_REQUEST_CB_INTERNAL) {
        callback.internal(request, status);
    }

    if (flags & UCP_REQUEST_EXTERNAL)
        return;
    request->flags &= ~UCP_REQUEST_IN_CALLBACK;
    if (request->flags & UCP_REQUEST_RELEASED)
        ucs_pool_put(&worker->requests, request);
}

void ucp_request_complete_slow(ucp_request_t *request, ucs_status_t status)
{
    if ((request->flags & UCP_REQUEST_NEEDS_PACK) &&
        !(request->worker->is_destroying && request->dt_iter.kind == UCP_DT_ITER_GENERIC))
        status = ucs_first_error(status, ucp_dt_iter_finish(&request->dt_iter));
    if (request->flags & (UCP_REQUEST_CB_USER | UCP_REQUEST_CB_INTERNAL | UCP_REQUEST_RELEASED))
        invoke_callback(request, status);
    else
        ucs_store_release(&request->status, status); /* pairs with ucp_request_check_status */
}

/* A request that a callback postpones waits for the next call. */
static unsigned complete_postponed(ucs_poller_t *poller)
{
    ucp_worker_t *worker = ucs_container_of(poller, ucp_worker_t, postponed_poller);
    ucs_list_t batch;

    ucs_list_init(&batch);
    ucs_list_splice(&batch, &worker->postponed);
    while (!ucs_list_is_empty(&batch)) {
        ucp_request_t *request = ucp_request_get_first(&batch);
        ucs_list_remove(&request->link);
        invoke_callback(request, request->final_status);
    }
    if (ucs_list_is_empty(&worker->postponed))
        ucs_poller_stop(&worker->loop, poller);
    return 1;
}

/* MPICH 5 hangs if the callback of a receive from any source runs inside the receive's call. */
static void postpone_completion(ucp_request_t *request)
{
    ucp_worker_t *worker = request->worker;

    request->final_status = request->status;
    request->status = UCS_INPROGRESS;
    ucs_list_append(&worker->postponed, &request->link);
    worker->postponed_poller.poll = complete_postponed;
    ucs_poller_start(&worker->loop, &worker->postponed_poller);
}

ucs_status_ptr_t ucp_request_return_completed(ucp_request_t *request,
                                              const ucp_request_param_t *param,
                                              uint32_t callback_flag)
{
    uint32_t attrs = param->op_attr_mask;
    ucs_status_t status = request->status;

    if ((attrs & UCP_OP_ATTR_FIELD_RECV_INFO) && callback_flag == UCP_REQUEST_CB_TAG)
        *param->recv_info.tag_info = request->info;
    else if ((attrs & UCP_OP_ATTR_FIELD_RECV_INFO) && callback_flag == UCP_REQUEST_CB_LENGTH)
        *param->recv_info.length = request->info.length;

    /* A failed send returns only its status. */
    if ((attrs & UCP_OP_ATTR_FLAG_NO_IMM_CMPL) &&
        (status == UCS_OK || callback_flag != UCP_REQUEST_CB_SEND)) {
        ucp_request_set_callback(request, param, attrs, callback_flag);
        if (request->flags & UCP_REQUEST_CB_TAG)
            postpone_completion(request);
        else if (request->flags & callback_flag)
            invoke_callback(request, status);
        return request + 1;
    }
    if (!(attrs & UCP_OP_ATTR_FIELD_REQUEST))
        ucs_pool_put(&request->worker->requests, request);
    return UCS_STATUS_PTR(status);
}

ucs_status_ptr_t ucp_request_return_status(ucp_worker_t *worker, const ucp_request_param_t *param,
                                           ucs_status_t status)
{
    if (status != UCS_OK || !(param->op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL))
        return ucp_request_reject(param, status);

    ucp_request_t *request = ucp_request_new(worker, param, param->op_attr_mask);
    if (!request)
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);
    request->status = status;
    return ucp_request_return_completed(request, param, UCP_REQUEST_CB_SEND);
}

ucs_status_t ucp_request_check_status(void *request)
{
    return ucs_load_acquire(&ucp_request_from_handle(request)->status);
}

void ucp_request_cancel(ucp_worker_h worker, void *request)
{
    ucp_request_t *internal = ucp_request_from_handle(request);

    ucp_worker_enter(worker);
    if (internal->status == UCS_INPROGRESS && internal->proto && internal->proto->cancel)
        internal->proto->cancel(internal);
    ucp_worker_leave(worker);
}

static inline bool is_releasable(const ucp_request_t *request)
{
    return request->status != UCS_INPROGRESS &&
           !(request->flags & (UCP_REQUEST_IN_CALLBACK | UCP_REQUEST_EXTERNAL));
}

UCS_F_NOINLINE void ucp_request_release_handle(void *handle, bool keep_callback)
{
    ucp_request_t *request = ucp_request_from_handle(handle);
    ucp_worker_t *worker = request->worker;

    ucp_worker_enter(worker);
    if (ucs_likely(is_releasable(request)))
        ucs_pool_put(&worker->requests, request);
    else
        request->flags =
            (request->flags | UCP_REQUEST_RELEASED) & ~(keep_callback ? 0 : UCP_REQUEST_CB_USER);
    ucp_worker_leave(worker);
}

void ucp_request_free(void *request)
{
    ucp_request_t *internal = ucp_request_from_handle(request);
    ucp_worker_t *worker = internal->worker;

    /* On a multi-threaded worker, reading the request needs the lock. */
    if (ucs_likely(!worker->threaded && is_releasable(internal)))
        ucs_pool_put(&worker->requests, internal);
    else
        ucp_request_release_handle(request, false);
}

static const char *get_proto_name(const ucp_request_t *request)
{
    ucp_worker_enter(request->worker);
    const ucp_proto_t *proto = request->proto;
    ucp_worker_leave(request->worker);
    return proto ? proto->name : ucs_status_string(UCS_INPROGRESS);
}

ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr)
{
    const ucp_request_t *internal = ucp_request_from_handle(request);
    ucs_status_t status = ucp_request_check_status(request);
    ucs_memory_type_t type = ucp_dt_iter_get_memory_type(&internal->dt_iter);

    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
        if (!(attr->field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE))
            return ucs_fail(UCS_ERR_INVALID_PARAM,
                            "ucp_request_query: debug_string needs debug_string_size; set "
                            "UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE");
        snprintf(attr->debug_string, attr->debug_string_size, "{%zu bytes of %s memory: %s}",
                 internal->dt_iter.length, ucs_memory_type_names[type],
                 status == UCS_INPROGRESS ? get_proto_name(internal) : ucs_status_string(status));
    }
    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_STATUS)
        attr->status = status;
    if (attr->field_mask & UCP_REQUEST_ATTR_FIELD_MEM_TYPE)
        attr->mem_type = type;
    return UCS_OK;
}
