/* Tagged messages, streams and flushes. */
#include "py_operation.h"

PyObject *tag_send(endpoint_t *endpoint, call_t *call)
{
    static const char *const names[] = {"buffer", "tag", "sync", nullptr};
    PyObject *values[3];
    uint64_t tag = 0;
    bool sync = false;
    operation_t *op;

    if (!read_arguments(call, names, 1, 3, values) ||
        !read_number(values[1], "the tag", UINT64_MAX, &tag) || !read_flag(values[2], &sync) ||
        !(op = operation_new(endpoint->child.worker, values[0], PyBUF_SIMPLE)) ||
        !operation_begin(op, endpoint))
        return nullptr;
    ucs_status_ptr_t result = (sync ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(
        op->ep, op->data, op->count, tag, &op->param);
    return operation_finish(op, endpoint, result, call->deadline);
}

PyObject *tag_receive(worker_t *worker, endpoint_t *source, call_t *call)
{
    static const char *const names[] = {"buffer", "tag", "mask", nullptr};
    PyObject *values[3];
    uint64_t tag = 0, mask = UINT64_MAX;
    operation_t *op;

    if (!read_arguments(call, names, 1, 3, values) || !read_tag_and_mask(values + 1, &tag, &mask) ||
        !(op = operation_new(worker, values[0], PyBUF_WRITABLE)) || !operation_begin(op, source))
        return nullptr;
    operation_expect_tag(op);
    ucpx_recv_params_t options = {.field_mask = UCPX_RECV_PARAM_FIELD_SOURCE, .source = op->ep};
    ucs_status_ptr_t result =
        source ? ucpx_tag_recv_nbx(op->handle, op->data, op->count, tag, mask, &options, &op->param)
               : ucp_tag_recv_nbx(op->handle, op->data, op->count, tag, mask, &op->param);
    return operation_finish(op, source, result, call->deadline);
}

PyObject *stream_write(endpoint_t *endpoint, call_t *call)
{
    static const char *const names[] = {"buffer", nullptr};
    PyObject *buffer;
    operation_t *op;

    if (!read_arguments(call, names, 1, 1, &buffer) ||
        !(op = operation_new(endpoint->child.worker, buffer, PyBUF_SIMPLE)) ||
        !operation_begin(op, endpoint))
        return nullptr;
    ucs_status_ptr_t result = ucp_stream_send_nbx(op->ep, op->data, op->count, &op->param);
    return operation_finish(op, endpoint, result, call->deadline);
}

/* Moves the bytes of a cancelled read to the endpoint. `unread` is empty, because a read that does
 * not empty `unread` completes immediately. */
void stream_complete_read(operation_t *op)
{
    endpoint_t *endpoint = (endpoint_t *)op->object;
    size_t length = op->info.length;

    if (op->status != UCS_ERR_CANCELED || !op->cancel_requested || length == 0 ||
        endpoint->unread || !(endpoint->unread = PyMem_Malloc(length)))
        return;
    operation_copy_out(op, endpoint->unread, length);
    endpoint->unread_offset = op->info.length = 0;
    endpoint->unread_length = length;
}

/* A read that is already posted would receive later bytes before the restored ones. So an exact
 * read is cancelled only together with all later reads of its endpoint, newest first. An exact read
 * into GPU memory is never cancelled, because the CPU cannot copy its bytes back. */
void stream_cancel_read(operation_t *op)
{
    bool has_later_read = false;
    operation_t *read;

    op->cancel_requested = !(op->is_exact && operation_is_on_gpu(op));
    TAILQ_FOREACH_REVERSE(read, &op->worker->pending, operation_queue, link)
    {
        if (read->on_complete != stream_complete_read || read->object != op->object)
            continue;
        if (read->cancel_requested && !(read->is_exact && has_later_read))
            ucp_request_cancel(op->worker->handle, read->request);
        else
            has_later_read = true;
    }
}

static void consume_unread(endpoint_t *endpoint, operation_t *op)
{
    size_t length = Py_MIN(endpoint->unread_length, (size_t)op->view.len);

    if (length > 0)
        operation_set_prefix(op, endpoint->unread + endpoint->unread_offset, length);
    endpoint->unread_offset += length;
    if ((endpoint->unread_length -= length) == 0) {
        PyMem_Free(endpoint->unread);
        endpoint->unread = nullptr;
    }
}

PyObject *stream_read(endpoint_t *endpoint, call_t *call)
{
    static const char *const names[] = {"buffer", "exact", nullptr};
    PyObject *values[2];
    bool exact = false;
    operation_t *op;

    if (!read_arguments(call, names, 1, 2, values) || !read_flag(values[1], &exact) ||
        !(op = operation_new(endpoint->child.worker, values[0], PyBUF_WRITABLE)))
        return nullptr;
    op->object = Py_NewRef((PyObject *)endpoint);
    op->on_complete = stream_complete_read;
    op->is_exact = exact;
    op->cancel_requested = false;
    if (endpoint->unread) {
        if (operation_is_on_gpu(op)) {
            size_t length = endpoint->unread_length;
            operation_release(op);
            return PyErr_Format(PyExc_BufferError,
                                "the stream starts with %zu bytes of a cancelled read; read them "
                                "into host memory first",
                                length);
        }
        consume_unread(endpoint, op);
    }
    if (!operation_begin(op, endpoint))
        return nullptr;
    operation_expect_length(op);
    operation_set_flags(op, exact ? UCP_STREAM_RECV_FLAG_WAITALL : 0);
    ucs_status_ptr_t result = nullptr;
    if (op->prefix_length == 0 || (exact && op->prefix_length < (size_t)op->view.len))
        result = ucp_stream_recv_nbx(op->ep, op->data, op->count, &op->info.length, &op->param);
    if (!UCS_PTR_IS_PTR(result))
        op->info.length += op->prefix_length;
    return operation_finish(op, endpoint, result, call->deadline);
}

PyObject *post_flush(worker_t *worker, endpoint_t *endpoint, call_t *call)
{
    static const char *const names[] = {nullptr};
    operation_t *op;

    if (!read_arguments(call, names, 0, 0, nullptr) || !(op = operation_new(worker, nullptr, 0)) ||
        !operation_begin(op, endpoint))
        return nullptr;
    ucs_status_ptr_t result = endpoint ? ucp_ep_flush_nbx(op->ep, &op->param)
                                       : ucp_worker_flush_nbx(op->handle, &op->param);
    return operation_finish(op, endpoint, result, call->deadline);
}
