/* The fast path of an operation, from its arguments to its result.
 *
 * Most blocking calls complete during the initial spin, in which they hold the GIL and run no
 * Python code. No other code can observe such an operation or its buffer, so it needs only the
 * inline functions in this file. */
#ifndef FERRULE_OPERATION_H
#define FERRULE_OPERATION_H

#include "py_binding.h"

extern operation_t *cached_operation;

operation_t *operation_allocate(const worker_t *worker);
void operation_complete(operation_t *operation, ucs_status_t status);
void operation_cancel(operation_t *operation);
void operation_release(operation_t *operation);
PyObject *operation_get_result(const operation_t *operation);

/* Returns true for a receive, read or accept that has consumed, or may still consume, its input. */
bool operation_consumes_input(const operation_t *operation);

/* Copies `length` bytes from the start of the buffer of `operation` to `bytes`. */
void operation_copy_out(const operation_t *operation, char *bytes, size_t length);
/* Copies `length` bytes to the start of the buffer, and makes the library fill the remainder. */
void operation_set_prefix(operation_t *operation, char *bytes, size_t length);

/* The library's callbacks. */
void operation_post_completion(void *request, ucs_status_t status, void *user_data);
void operation_post_tag_completion(void *request, ucs_status_t status,
                                   const ucp_tag_recv_info_t *info, void *user_data);
void operation_post_length_completion(void *request, ucs_status_t status, size_t length,
                                      void *user_data);

/* Records `result`, the return value of the UCP call, and calls operation_wait_or_wrap. */
PyObject *operation_track_request(operation_t *operation, ucs_status_ptr_t result,
                                  uint64_t deadline);
/* Returns the result of `operation` by `deadline`, or a Request for NO_WAIT. `operation` may
 * have completed already, and need not have a UCP request. */
PyObject *operation_wait_or_wrap(operation_t *operation, uint64_t deadline);

/* Short bytes and bytearrays need no export until Python code may run; see operation_wait_or_wrap.
 */
static inline bool operation_borrow_buffer(operation_t *operation, PyObject *object, int flags)
{
    if (PyByteArray_CheckExact(object)) {
        operation->data = PyByteArray_AsString(object);
        operation->view.len = PyByteArray_Size(object);
    } else if (PyBytes_CheckExact(object) && flags != PyBUF_WRITABLE) {
        PyBytes_AsStringAndSize(object, (char **)&operation->data, &operation->view.len);
    } else {
        return false;
    }
    if (operation->view.len >= GIL_RELEASE_LENGTH)
        return false;
    operation->count = operation->view.len;
    operation->borrowed = object;
    return true;
}

/* Creates an operation on the buffer `object`, or on none if `object` is NULL. `flags` is
 * PyBUF_SIMPLE or PyBUF_WRITABLE. The caller must run no Python code until operation_finish. */
static UCS_F_ALWAYS_INLINE operation_t *operation_new(worker_t *worker, PyObject *object, int flags)
{
    operation_t *operation = cached_operation;
    if (ucs_unlikely(!operation) && !(operation = operation_allocate(worker)))
        return nullptr;

    cached_operation = nullptr;
    operation->worker = worker;
    operation->done = false;
    operation->owned = true;
    operation->status = UCS_OK;
    operation->result_type = RESULT_NONE;
    operation->info = (ucp_tag_recv_info_t){};
    operation->view.len = 0;
    operation->prefix_length = 0;
    operation->borrowed = nullptr;
    operation->on_complete = nullptr;
    operation->param.op_attr_mask =
        UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    operation->param.cb.send = operation_post_completion;
    if (!object || operation_borrow_buffer(operation, object, flags) ||
        operation_export_buffer(operation, object, flags))
        return operation;
    operation_release(operation);
    return nullptr;
}

static inline bool operation_is_on_gpu(const operation_t *operation)
{
    return operation->param.op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE;
}

static inline void operation_set_flags(operation_t *operation, uint32_t flags)
{
    operation->param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    operation->param.flags = flags;
}

static inline void operation_expect_tag(operation_t *operation)
{
    operation->result_type = RESULT_LENGTH;
    operation->param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    operation->param.cb.recv = operation_post_tag_completion;
    operation->param.recv_info.tag_info = &operation->info;
}

static inline void operation_expect_length(operation_t *operation)
{
    operation->result_type = RESULT_LENGTH;
    operation->param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    operation->param.cb.recv_stream = operation_post_length_completion;
    operation->param.recv_info.length = &operation->info.length;
}

/* Call before the UCP call, which may then run without the GIL until operation_finish. `endpoint`
 * may be NULL. If `endpoint` or the worker is closed, releases `operation` and raises ClosedError.
 */
static UCS_F_ALWAYS_INLINE bool operation_begin(operation_t *operation, endpoint_t *endpoint)
{
    worker_t *worker = operation->worker;

    if (ucs_unlikely(!worker_is_open(worker) || (endpoint && !endpoint->handle))) {
        operation_release(operation);
        return raise_closed(worker, "endpoint");
    }
    operation->ep = endpoint ? endpoint->handle : nullptr;
    operation->handle = worker->handle;
    if (ucs_unlikely(operation->view.len >= GIL_RELEASE_LENGTH)) {
        worker->nogil_count++;
        if (endpoint)
            endpoint->nogil_count++;
        operation->thread = PyEval_SaveThread();
    }
    return true;
}

static UCS_F_ALWAYS_INLINE PyObject *operation_finish(operation_t *operation, endpoint_t *endpoint,
                                                      ucs_status_ptr_t result, uint64_t deadline)
{
    worker_t *worker = operation->worker;

    if (ucs_unlikely(operation->thread)) {
        PyEval_RestoreThread(operation->thread);
        operation->thread = nullptr;
        worker->nogil_count--;
        if (endpoint)
            endpoint->nogil_count--;
    }
    worker_wake_loop(worker);
    if (deadline == NO_WAIT || (result && (UCS_PTR_IS_ERR(result) || operation->done ||
                                           !worker_spin_for_event(worker, &operation->event))))
        return operation_track_request(operation, result, deadline);

    PyObject *return_value = operation_get_result(operation);
    operation_release(operation);
    return return_value;
}

#endif
