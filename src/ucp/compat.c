/* The calls of ucp_compat.h, each implemented by its current equivalent. */
#include <ucp/am/am.h>
#include <ucp/core/ep.h>
#include <ucs/debug/log.h>

/* A legacy callback has the parameters of its _nbx equivalent, without `user_data`. */
typedef void (*callback_t)(void);

/* Sets only the fields that the mask names, because zeroing `param` would slow short messages. */
static inline const ucp_request_param_t *set_callback(ucp_request_param_t *param, uint32_t attrs,
                                                      callback_t callback)
{
    param->op_attr_mask = attrs | UCP_OP_ATTR_FIELD_CALLBACK;
    param->cb.send = (ucp_send_nbx_callback_t)callback;
    return param;
}

static inline const ucp_request_param_t *set_datatype(ucp_request_param_t *param, uint32_t attrs,
                                                      ucp_datatype_t datatype, callback_t callback)
{
    param->datatype = datatype;
    return set_callback(param, attrs | UCP_OP_ATTR_FIELD_DATATYPE, callback);
}

static const ucp_request_param_t empty_param;

static ucs_status_t wait_request(ucp_worker_h worker, ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        ucp_worker_enter(worker);
        bool in_callback = worker->in_progress;
        ucp_worker_leave(worker);
        if (in_callback) {
            status = ucs_fail(UCS_ERR_BUSY,
                              "a blocking call cannot wait inside a callback; use the _nbx call");
            break;
        }
        ucp_worker_progress(worker);
    }
    ucp_request_free(request);
    return status;
}

static inline ucs_status_t detach_request(ucs_status_ptr_t request)
{
    if (ucs_likely(!UCS_PTR_IS_PTR(request)))
        return (ucs_status_t)(intptr_t)request;
    ucp_request_free(request);
    return UCS_INPROGRESS;
}

int ucp_request_is_completed(void *request)
{
    return ucp_request_check_status(request) != UCS_INPROGRESS;
}

ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info)
{
    return ucp_tag_recv_request_test(request, info);
}

void ucp_request_release(void *request)
{
    ucp_request_release_handle(request, true);
}

ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address_p,
                                    size_t *length_p)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};

    ucs_status_t status = ucp_worker_query(worker, &attr);
    if (status == UCS_OK) {
        *address_p = attr.address;
        *length_p = attr.address_length;
    }
    return status;
}

ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned, ucp_send_callback_t cb)
{
    ucp_request_param_t param;
    return ucp_worker_flush_nbx(worker, set_callback(&param, 0, (callback_t)cb));
}

ucs_status_t ucp_worker_flush(ucp_worker_h worker)
{
    return wait_request(worker, ucp_worker_flush_nbx(worker, &empty_param));
}

ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned, ucp_send_callback_t cb)
{
    ucp_request_param_t param;
    return ucp_ep_flush_nbx(ep, set_callback(&param, 0, (callback_t)cb));
}

ucs_status_t ucp_ep_flush(ucp_ep_h ep)
{
    return wait_request(ep->worker, ucp_ep_flush_nbx(ep, &empty_param));
}

ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned mode)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags =
                                     mode == UCP_EP_CLOSE_MODE_FORCE ? UCP_EP_CLOSE_FLAG_FORCE : 0};
    return ucp_ep_close_nbx(ep, &param);
}

ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep)
{
    return ucp_ep_close_nbx(ep, &empty_param);
}

void ucp_ep_destroy(ucp_ep_h ep)
{
    ucp_worker_h worker = ep->worker; /* the close may free `ep` */
    wait_request(worker, ucp_disconnect_nb(ep));
}

ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_send_callback_t cb)
{
    ucp_request_param_t param;
    return ucp_tag_send_nbx(ep, buffer, count, tag,
                            set_datatype(&param, 0, datatype, (callback_t)cb));
}

ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                      ucp_datatype_t datatype, ucp_tag_t tag,
                                      ucp_send_callback_t cb)
{
    ucp_request_param_t param;
    return ucp_tag_send_sync_nbx(ep, buffer, count, tag,
                                 set_datatype(&param, 0, datatype, (callback_t)cb));
}

ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t tag_mask,
                                 ucp_tag_recv_callback_t cb)
{
    ucp_request_param_t param;
    return ucp_tag_recv_nbx(
        worker, buffer, count, tag, tag_mask,
        set_datatype(&param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL, datatype, (callback_t)cb));
}

ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                     ucp_datatype_t datatype, ucp_tag_message_h message,
                                     ucp_tag_recv_callback_t cb)
{
    ucp_request_param_t param;
    return ucp_tag_msg_recv_nbx(
        worker, buffer, count, message,
        set_datatype(&param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL, datatype, (callback_t)cb));
}

ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t cb,
                                       void *arg, uint32_t flags)
{
    return ucp_am_set_handler(
        worker, id,
        &(ucp_am_handler_t){
            .legacy_callback = cb, .arg = arg, .persistent = flags & UCP_AM_FLAG_PERSISTENT_DATA});
}

ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep, uint16_t id, const void *buffer, size_t count,
                                ucp_datatype_t datatype, ucp_send_callback_t cb, unsigned flags)
{
    ucp_request_param_t param;

    param.flags = (flags & UCP_AM_SEND_FLAG_REPLY) | UCP_AM_SEND_FLAG_EAGER;
    return ucp_am_send_nbx(ep, id, nullptr, 0, buffer, count,
                           set_datatype(&param, UCP_OP_ATTR_FIELD_FLAGS, datatype, (callback_t)cb));
}

ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep, void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_stream_recv_callback_t cb,
                                    size_t *length, unsigned flags)
{
    ucp_request_param_t param;

    param.flags = flags;
    return ucp_stream_recv_nbx(
        ep, buffer, count, length,
        set_datatype(&param, UCP_OP_ATTR_FIELD_FLAGS, datatype, (callback_t)cb));
}

ucs_status_t ucp_rkey_pack(ucp_context_h, ucp_mem_h memh, void **buffer_p, size_t *size_p)
{
    return ucp_memh_pack(memh, nullptr, buffer_p, size_p);
}

void ucp_rkey_buffer_release(void *buffer)
{
    ucp_memh_buffer_release(buffer, nullptr);
}

ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                     ucp_rkey_h rkey)
{
    return wait_request(ep->worker,
                        ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &empty_param));
}

ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                            ucp_rkey_h rkey, ucp_send_callback_t cb)
{
    ucp_request_param_t param;
    return ucp_put_nbx(ep, buffer, length, remote_addr, rkey,
                       set_callback(&param, 0, (callback_t)cb));
}

ucs_status_t ucp_put_nbi(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                         ucp_rkey_h rkey)
{
    return detach_request(ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &empty_param));
}

ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr,
                            ucp_rkey_h rkey, ucp_send_callback_t cb)
{
    ucp_request_param_t param;
    return ucp_get_nbx(ep, buffer, length, remote_addr, rkey,
                       set_callback(&param, 0, (callback_t)cb));
}

ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr,
                         ucp_rkey_h rkey)
{
    return detach_request(ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &empty_param));
}

static ucs_status_ptr_t start_atomic(ucp_ep_h ep, ucp_atomic_op_t opcode, uint64_t value,
                                     void *result, size_t width, uint64_t address, ucp_rkey_h rkey,
                                     ucp_send_callback_t cb)
{
    ucp_request_param_t param;
    uint64_t operand;

    ucs_word_write(&operand, width, value);
    param.reply_buffer = result;
    return ucp_atomic_op_nbx(ep, opcode, &operand, 1, address, rkey,
                             set_datatype(&param, UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                          ucp_dt_make_contig(width), (callback_t)cb));
}

ucs_status_t ucp_atomic_post(ucp_ep_h ep, ucp_atomic_post_op_t opcode, uint64_t value,
                             size_t op_size, uint64_t remote_addr, ucp_rkey_h rkey)
{
    static const ucp_atomic_op_t opcodes[] = {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND,
                                              UCP_ATOMIC_OP_OR, UCP_ATOMIC_OP_XOR,
                                              UCP_ATOMIC_OP_LAST};
    return detach_request(start_atomic(ep, opcodes[ucs_min(opcode, UCP_ATOMIC_POST_OP_LAST)], value,
                                       nullptr, op_size, remote_addr, rkey, nullptr));
}

/* ucp_atomic_fetch_op_t and ucp_atomic_op_t have the same values. */
ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep, ucp_atomic_fetch_op_t opcode, uint64_t value,
                                     void *result, size_t op_size, uint64_t remote_addr,
                                     ucp_rkey_h rkey, ucp_send_callback_t cb)
{
    return start_atomic(ep, (ucp_atomic_op_t)opcode, value, result, op_size, remote_addr, rkey, cb);
}
