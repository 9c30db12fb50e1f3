/* Request: an operation that was started and not waited for. */
#include "py_operation.h"

typedef struct {
    child_t child;
    operation_t *operation;
} request_t;

PyObject *request_new(operation_t *operation)
{
    request_t *request = child_new(&request_class, operation->worker);
    if (request)
        request->operation = operation;
    return (PyObject *)request;
}

static void request_free(request_t *request)
{
    PyObject_GC_UnTrack(request);
    operation_release(request->operation);
    child_free(request);
}

static int request_traverse(request_t *request, visitproc visit, void *arg)
{
    if (request->operation &&
        !request->operation->pending) /* a pending one is visited by its worker */
        Py_VISIT(request->operation->object);
    return child_traverse(&request->child, visit, arg);
}

static int wait_for_completion(const request_t *request, uint64_t deadline)
{
    const operation_t *operation = request->operation;
    return operation->done ? 1 : worker_wait(operation->worker, &operation->done, deadline);
}

static PyObject *request_wait(request_t *request, call_t *call)
{
    static const char *const names[] = {"timeout", nullptr};
    PyObject *timeout;
    uint64_t deadline = NO_DEADLINE;

    if (!read_arguments(call, names, 0, 1, &timeout) || !read_deadline(timeout, &deadline))
        return nullptr;
    int wait_result = wait_for_completion(request, deadline);
    if (wait_result == 0)
        PyErr_SetString(PyExc_TimeoutError,
                        "the operation is still pending; call wait() again, or cancel()");
    return wait_result > 0 ? operation_get_result(request->operation) : nullptr;
}

static PyObject *request_is_done(PyObject *self, PyObject *)
{
    int wait_result = wait_for_completion((request_t *)self, 0);
    return wait_result < 0 ? nullptr : PyBool_FromLong(wait_result);
}

static PyObject *request_cancel(PyObject *self, PyObject *)
{
    operation_cancel(((request_t *)self)->operation);
    Py_RETURN_NONE;
}

static PyObject *request_add_callback(PyObject *self, PyObject *callback)
{
    operation_t *operation = ((request_t *)self)->operation;
    PyObject *callbacks = PyList_New(0); /* first, because it can run the GC */

    if (!callbacks)
        return nullptr;
    if (!operation->done && !operation->callbacks)
        operation->callbacks = Py_NewRef(callbacks);
    Py_DECREF(callbacks);
    if (operation->done)
        Py_RETURN_FALSE;
    return PyList_Append(operation->callbacks, callback) < 0 ? nullptr : Py_NewRef(Py_True);
}

static PyObject *request_has_result(PyObject *self, PyObject *)
{
    const operation_t *operation = ((request_t *)self)->operation;
    return PyBool_FromLong(operation->done && operation->status == UCS_OK);
}

static PyObject *request_consumes_input(PyObject *self, PyObject *)
{
    return PyBool_FromLong(operation_consumes_input(((request_t *)self)->operation));
}

static PyObject *request_is_cancelled(PyObject *self, PyObject *)
{
    const operation_t *operation = ((request_t *)self)->operation;
    return PyBool_FromLong(operation->done && operation->status == UCS_ERR_CANCELED);
}

static PyObject *request_get_result(PyObject *self, PyObject *)
{
    return PyObject_CallMethod(aio_module, "get_result", "O", self);
}

static PyObject *request_get_exception(PyObject *self, PyObject *)
{
    return PyObject_CallMethod(aio_module, "get_exception", "O", self);
}

/* Returns a borrowed reference to the worker of `request`, or to None if it has completed. */
static PyObject *get_worker_if_pending(const request_t *request)
{
    return request->operation->done ? Py_None : (PyObject *)request->child.worker;
}

static PyObject *request_add_done_callback(request_t *request, call_t *call)
{
    static const char *const names[] = {"callback", "context", nullptr};
    PyObject *values[2];

    if (!read_arguments(call, names, 1, 2, values))
        return nullptr;
    return PyObject_CallMethod(aio_module, "add_done_callback", "OOOO", request,
                               get_worker_if_pending(request), values[0],
                               values[1] ? values[1] : Py_None);
}

static PyObject *request_remove_done_callback(PyObject *self, PyObject *callback)
{
    return PyObject_CallMethod(aio_module, "remove_done_callback", "OOO", self,
                               ((request_t *)self)->child.worker, callback);
}

static PyObject *request_await(request_t *request)
{
    static PyObject *wait;

    if (!wait && !(wait = PyObject_GetAttrString(aio_module, "await_request")))
        return nullptr;
    return PyObject_CallFunctionObjArgs(wait, request, get_worker_if_pending(request), nullptr);
}

static PyObject *request_get_tag(PyObject *self, void *)
{
    const operation_t *operation = ((request_t *)self)->operation;

    if (!operation->done || operation->param.cb.recv != operation_post_tag_completion ||
        (operation->status != UCS_OK && operation->status != UCS_ERR_MESSAGE_TRUNCATED))
        Py_RETURN_NONE;
    return PyLong_FromUnsignedLong(operation->info.sender_tag);
}

static PyObject *request_subscript(PyObject *class, PyObject *item)
{
    return Py_GenericAlias(class, item);
}

DEFINE_METHOD(wait, request_wait, NO_DEADLINE)
DEFINE_METHOD(add_done_callback, request_add_done_callback, NO_WAIT)

static PyMethodDef methods[] = {
    METHOD(wait, "timeout=None",
           "Wait for the operation, and return its result or raise its error.\n\n"
           "After TimeoutError or KeyboardInterrupt, the operation is still pending."),
    {.ml_name = "done",
     .ml_meth = request_is_done,
     .ml_flags = METH_NOARGS,
     .ml_doc = "done($self, /)\n--\n\nMake progress once, and return whether the operation has "
               "completed."},
    {.ml_name = "cancel",
     .ml_meth = request_cancel,
     .ml_flags = METH_NOARGS,
     .ml_doc = "cancel($self, /)\n--\n\nCancel the operation if it can still be cancelled.\n\n"
               "wait() then raises CancelledError, or returns the result."},
    {.ml_name = "cancelled",
     .ml_meth = request_is_cancelled,
     .ml_flags = METH_NOARGS,
     .ml_doc =
         "cancelled($self, /)\n--\n\nReturn whether the operation completed with CancelledError."},
    {.ml_name = "result",
     .ml_meth = request_get_result,
     .ml_flags = METH_NOARGS,
     .ml_doc = "result($self, /)\n--\n\nLike wait(), but raise asyncio.InvalidStateError if the "
               "operation is pending."},
    {.ml_name = "exception",
     .ml_meth = request_get_exception,
     .ml_flags = METH_NOARGS,
     .ml_doc =
         "exception($self, /)\n--\n\nReturn the ferrule.Error that result() raises, or None."},
    METHOD(
        add_done_callback, "callback, context=None",
        "Make the running asyncio loop call callback(request) once the operation has completed."),
    {.ml_name = "remove_done_callback",
     .ml_meth = request_remove_done_callback,
     .ml_flags = METH_O,
     .ml_doc = "remove_done_callback($self, callback, /)\n--\n\nUnregister callback, and return "
               "the number of registrations removed."},
    {.ml_name = "_watch", .ml_meth = request_add_callback, .ml_flags = METH_O},
    {.ml_name = "_has_result", .ml_meth = request_has_result, .ml_flags = METH_NOARGS},
    {.ml_name = "_consumes_input", .ml_meth = request_consumes_input, .ml_flags = METH_NOARGS},
    {.ml_name = "__class_getitem__", .ml_meth = request_subscript, .ml_flags = METH_O | METH_CLASS},
    {},
};

static PyGetSetDef properties[] = {
    {.name = "tag",
     .get = request_get_tag,
     .doc = "The sender's tag once a tagged message has arrived, or None."},
    {},
};

static PyType_Slot slots[] = {
    {.slot = Py_tp_doc, .pfunc = "An operation that has started. Wait for it, or await it."},
    {.slot = Py_tp_methods, .pfunc = methods},
    {.slot = Py_tp_getset, .pfunc = properties},
    {.slot = Py_am_await, .pfunc = request_await},
    {.slot = Py_tp_traverse, .pfunc = request_traverse},
    {.slot = Py_tp_dealloc, .pfunc = request_free},
    {},
};

class_t request_class = {.spec = {.name = "ferrule.Request",
                                  .basicsize = sizeof(request_t),
                                  .flags = CHILD_FLAGS,
                                  .slots = slots}};
