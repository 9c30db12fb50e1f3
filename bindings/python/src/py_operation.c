/* The slow path of an operation: asynchronous completion, cancellation and results. */
#include "py_operation.h"

constexpr uint64_t GRACE_PERIOD_NS = 1000000000; /* see handle_timeout */

operation_t *cached_operation;

static void handle_completion_event(worker_t *, event_t *event)
{
    operation_t *operation = (operation_t *)event;
    operation_complete(operation, operation->status);
}

void operation_post_completion(void *, ucs_status_t status, void *user_data)
{
    operation_t *operation = user_data;

    operation->status = status;
    worker_post_event(operation->worker, &operation->event);
}

void operation_post_tag_completion(void *request, ucs_status_t status,
                                   const ucp_tag_recv_info_t *info, void *user_data)
{
    ((operation_t *)user_data)->info = *info;
    operation_post_completion(request, status, user_data);
}

void operation_post_length_completion(void *request, ucs_status_t status, size_t length,
                                      void *user_data)
{
    operation_t *operation = user_data;

    operation->info.length = operation->prefix_length + length;
    operation_post_completion(request, status, user_data);
}

operation_t *operation_allocate(const worker_t *worker)
{
    operation_t *operation = PyMem_Calloc(1, sizeof(*operation) + worker->request_size);
    if (!operation)
        return (operation_t *)PyErr_NoMemory();

    operation->event.handle = handle_completion_event;
    operation->param.request = operation->tail + worker->request_size;
    operation->param.user_data = operation;
    return operation;
}

void operation_release(operation_t *operation)
{
    operation->owned = false;
    if (operation->pending)
        return;
    if (operation->view.obj)
        PyBuffer_Release(&operation->view);
    Py_CLEAR(operation->object);
    if (cached_operation)
        PyMem_Free(operation);
    else
        cached_operation = operation;
}

static void run_callbacks(PyObject *callbacks)
{
    for (Py_ssize_t i = 0; i < PyList_Size(callbacks); i++) {
        PyObject *result = PyObject_CallNoArgs(PyList_GetItem(callbacks, i));
        if (!result)
            PyErr_WriteUnraisable(PyList_GetItem(callbacks, i));
        Py_XDECREF(result);
    }
    Py_DECREF(callbacks);
}

void operation_complete(operation_t *operation, ucs_status_t status)
{
    PyObject *callbacks = operation->callbacks;
    Py_buffer view = operation->view;

    if (operation->pending)
        TAILQ_REMOVE(&operation->worker->pending, operation, link);
    operation->pending = false;
    operation->done = true;
    operation->status = status;
    operation->request = nullptr;
    operation->callbacks = operation->view.obj = nullptr;
    if (operation->on_complete)
        operation->on_complete(operation);
    if (!operation->owned)
        operation_release(operation);

    /* Releasing `view` and calling `callbacks` can run Python code that frees `operation`. */
    PyBuffer_Release(&view);
    if (callbacks)
        run_callbacks(callbacks);
}

void operation_cancel(operation_t *operation)
{
    worker_t *worker = operation->worker;

    if (operation->done || !worker_is_open(worker))
        return;
    if (operation->request) {
        if (operation->on_complete == stream_complete_read)
            stream_cancel_read(operation);
        else
            ucp_request_cancel(worker->handle, operation->request);
        worker_wake_loop(worker);
        worker_collect_events(worker);
    } else {
        operation_complete(operation, UCS_ERR_CANCELED);
        worker_wake_threads(worker);
    }
}

PyObject *operation_get_result(const operation_t *operation)
{
    if (operation->status != UCS_OK)
        return raise_status(operation->status, operation->info.length);
    switch (operation->result_type) {
    case RESULT_LENGTH:
        return PyLong_FromLong((long)operation->info.length);
    case RESULT_UINT32:
        return PyLong_FromUnsignedLong(operation->word32);
    case RESULT_UINT64:
        return PyLong_FromUnsignedLong(operation->word64);
    case RESULT_OBJECT:
        return Py_NewRef(operation->object);
    default:
        Py_RETURN_NONE;
    }
}

bool operation_consumes_input(const operation_t *operation)
{
    return (operation->result_type == RESULT_LENGTH || operation->result_type == RESULT_OBJECT) &&
           (!operation->done || operation->status == UCS_OK);
}

/* Cancels and releases the operation of a call that raises an exception. If the operation consumes
 * input nevertheless, the exception's `request` attribute owns it, so its result is not lost.
 * Returns NULL. */
static PyObject *abort_operation(operation_t *operation)
{
    PyObject *type, *value, *traceback;

    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    operation_cancel(operation);
    PyObject *request = operation_consumes_input(operation) ? request_new(operation) : nullptr;
    if (request)
        PyObject_SetAttrString(value, "request", request);
    else
        operation_release(operation);
    Py_XDECREF(request);
    PyErr_Restore(type, value, traceback);
    return nullptr;
}

static PyObject *take_result(operation_t *operation)
{
    PyObject *result = operation_get_result(operation);
    operation_release(operation);
    return result;
}

/* Cancels an operation whose deadline has expired. A receive that has matched a message cannot be
 * cancelled. It gets GRACE_PERIOD_NS to complete, and its error is not a TimeoutError, because a
 * caller that retries after TimeoutError would skip that message. */
static PyObject *handle_timeout(operation_t *operation)
{
    operation_cancel(operation);
    bool consumes_input = operation_consumes_input(operation);
    if (!operation->done && worker_wait(operation->worker, &operation->done,
                                        consumes_input ? get_time_ns() + GRACE_PERIOD_NS : 0) < 0)
        return abort_operation(operation);
    if (operation->done && operation->status != UCS_ERR_CANCELED)
        return take_result(operation);
    if (operation->done) {
        operation_release(operation);
        return raise_timeout("OperationTimeoutError",
                             "the timeout expired, and the operation was cancelled",
                             Py_NewRef(Py_None));
    }

    PyObject *request = request_new(operation);
    if (!request)
        return abort_operation(operation);
    return raise_timeout(consumes_input ? "IncompleteError" : "OperationTimeoutError",
                         "the timeout expired, and the operation is still pending; wait for the "
                         "`request` attribute of this exception",
                         request);
}

PyObject *operation_wait_or_wrap(operation_t *operation, uint64_t deadline)
{
    worker_t *worker = operation->worker;

    if (!operation->done) {
        if (operation->borrowed) /* cannot fail for bytes or bytearray */
            PyObject_GetBuffer(operation->borrowed, &operation->view, PyBUF_SIMPLE);
        operation->pending = true;
        TAILQ_INSERT_TAIL(&worker->pending, operation, link);
    }
    if (deadline == NO_WAIT) {
        PyObject *request = request_new(operation);
        return request ? request : abort_operation(operation);
    }
    if (operation->done)
        return take_result(operation);

    /* worker_wait makes progress once even if `deadline` has expired. */
    int wait_result = deadline == NO_DEADLINE
                          ? worker_wait_for_change(worker, &operation->done, false, deadline)
                          : worker_wait(worker, &operation->done, deadline);
    if (wait_result < 0)
        return abort_operation(operation);
    return wait_result ? take_result(operation) : handle_timeout(operation);
}

PyObject *operation_track_request(operation_t *operation, ucs_status_ptr_t result,
                                  uint64_t deadline)
{
    if (!UCS_PTR_IS_PTR(result))
        operation_complete(operation, UCS_PTR_RAW_STATUS(result));
    else if (!operation->done) /* another thread may have completed it */
        operation->request = result;

    /* An error that the library logged, such as an invalid argument, is raised immediately. */
    return operation_wait_or_wrap(
        operation, UCS_PTR_IS_ERR(result) && has_captured_error() ? NO_DEADLINE : deadline);
}
