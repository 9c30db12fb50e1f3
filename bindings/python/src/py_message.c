/* Active messages. The library retains the data, and Python handlers run later, under the GIL. */
#include "py_operation.h"

typedef struct {
    event_t event;
    unsigned id;
    void *data; /* owned by the library; NULL once received */
    size_t length, header_length;
    ucp_ep_h reply_handle;
    PyObject *reply;
    char header[];
} am_desc_t;

typedef struct {
    child_t child;
    am_desc_t *desc;
} message_t;

/* The argument of the library's handler. The worker owns one for each id that it has used. */
typedef struct route {
    struct route *next;
    worker_t *worker;
    unsigned id;
} route_t;

PyObject *message_send(endpoint_t *endpoint, call_t *call)
{
    static const char *const names[] = {"id", "buffer", "header", "reply", nullptr};
    PyObject *values[4];
    Py_buffer header = {};
    uint64_t id = 0;
    bool reply = false;
    operation_t *op;

    if (!read_arguments(call, names, 2, 4, values) ||
        !read_number(values[0], "the id", UINT16_MAX, &id) || !read_flag(values[3], &reply) ||
        (values[2] && !buffer_get(endpoint->child.worker, values[2], &header, PyBUF_ND)))
        return nullptr;
    if (values[2] && buffer_is_on_gpu(&header)) {
        PyBuffer_Release(&header);
        return PyErr_Format(PyExc_BufferError, "the header is in GPU memory; expected host memory");
    }

    /* A rendezvous completes only after the receiver's handler runs, and handlers run one at a
     * time. Two handlers that each waited for a rendezvous would deadlock, so such a send is eager.
     */
    uint32_t flags =
        UCP_AM_SEND_FLAG_COPY_HEADER | (reply ? UCP_AM_SEND_FLAG_REPLY : 0) |
        (call->deadline != NO_WAIT && endpoint->child.worker->is_in_handler ? UCP_AM_SEND_FLAG_EAGER
                                                                            : 0);
    PyObject *return_value = nullptr;
    if ((op = operation_new(endpoint->child.worker, values[1], PyBUF_SIMPLE)) &&
        operation_begin(op, endpoint)) {
        operation_set_flags(op, flags);
        error_capture_begin();
        ucs_status_ptr_t result =
            ucp_am_send_nbx(op->ep, id, header.buf, header.len, op->data, op->count, &op->param);
        error_capture_end(UCS_PTR_STATUS(result));
        return_value = operation_finish(op, endpoint, result, call->deadline);
    }
    PyBuffer_Release(&header);
    return return_value;
}

static void release_am_desc(worker_t *worker, am_desc_t *desc)
{
    if (desc->data && worker_is_open(worker)) {
        ucp_am_data_release(worker->handle, desc->data);
        worker_wake_loop(worker);
    }
    Py_XDECREF(desc->reply);
    free(desc);
}

static void handle_am_event(worker_t *worker, event_t *event)
{
    am_desc_t *desc = (am_desc_t *)event;

    STAILQ_INSERT_TAIL(&worker->messages, event, link);
    if (desc->reply_handle && worker_is_open(worker) &&
        !(desc->reply = endpoint_from_handle(worker, desc->reply_handle)))
        PyErr_WriteUnraisable(nullptr);
}

static ucs_status_t post_am_event(void *arg, const void *header, size_t header_length, void *data,
                                  size_t length, const ucp_am_recv_param_t *param)
{
    const route_t *route = arg;
    am_desc_t *desc = malloc(sizeof(*desc) + header_length);

    if (!desc)
        return UCS_ERR_NO_MEMORY;
    *desc = (am_desc_t){.event = {.handle = handle_am_event},
                        .id = route->id,
                        .data = data,
                        .length = length,
                        .header_length = header_length};
    if (param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP)
        desc->reply_handle = param->reply_ep;
    if (header_length > 0)
        memcpy(desc->header, header, header_length);
    worker_post_event(route->worker, &desc->event);
    return UCS_INPROGRESS;
}

/* A route is never removed, so `handlers` maps `id` to None after its handler is unset. */
static bool add_route(worker_t *worker, unsigned id)
{
    route_t *route = PyMem_Malloc(sizeof(*route));
    if (!route)
        return PyErr_NoMemory();
    *route = (route_t){.next = worker->routes, .worker = worker, .id = id};
    worker->routes = route;

    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .flags = UCP_AM_FLAG_PERSISTENT_DATA,
        .cb = post_am_event,
        .arg = route};
    return check_status(ucp_worker_set_am_recv_handler(worker->handle, &param));
}

PyObject *messages_set_handler(worker_t *worker, call_t *call)
{
    static const char *const names[] = {"id", "handler", nullptr};
    PyObject *values[2], *key;
    uint64_t id = 0;

    if (!read_arguments(call, names, 2, 2, values) ||
        !read_number(values[0], "the id", UINT16_MAX, &id))
        return nullptr;
    if (values[1] != Py_None && !PyCallable_Check(values[1]))
        return PyErr_Format(PyExc_TypeError, "the handler is %R; expected a callable or None",
                            values[1]);
    if (!worker_check_open(worker) || !(key = PyLong_FromUnsignedLong(id)))
        return nullptr;
    bool is_set = (PyDict_GetItem(worker->handlers, key) || add_route(worker, id)) &&
                  PyDict_SetItem(worker->handlers, key, values[1]) == 0;
    Py_DECREF(key);
    return is_set ? PyObject_CallMethod(aio_module, "attach_if_running", "O", worker) : nullptr;
}

static PyObject *call_handler(worker_t *worker, PyObject *handler, message_t *message)
{
    PyObject *result = PyObject_CallFunctionObjArgs(handler, message, nullptr);
    if (!result || result == Py_None)
        return result;
    return PyObject_CallMethod(aio_module, "run_if_coroutine", "ON", worker, result);
}

/* Reports a handler's Exception as unraisable, since it is unrelated to the call that makes
 * progress. Other exceptions, such as SystemExit, propagate. */
static int dispatch_message(worker_t *worker, am_desc_t *desc)
{
    message_t *message = child_new(&message_class, worker);
    if (!message) {
        release_am_desc(worker, desc);
        return -1;
    }
    message->desc = desc;

    PyObject *key = PyLong_FromUnsignedLong(desc->id);
    PyObject *handler = Py_XNewRef(key ? PyDict_GetItem(worker->handlers, key) : nullptr);
    if (handler && handler != Py_None)
        Py_XDECREF(call_handler(worker, handler, message));
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_WriteUnraisable(handler);
    Py_XDECREF(handler);
    Py_XDECREF(key);
    Py_DECREF(message);
    return PyErr_Occurred() ? -1 : 0;
}

int messages_dispatch(worker_t *worker)
{
    am_desc_t *desc;
    int return_value = 0;

    if (worker->is_in_handler || !worker_is_open(worker))
        return 0;
    worker->is_in_handler = true;
    while (return_value == 0 && (desc = event_dequeue(&worker->messages)))
        return_value = dispatch_message(worker, desc);
    worker->is_in_handler = false;
    worker_wake_threads(worker);
    return return_value;
}

int messages_traverse(worker_t *worker, visitproc visit, void *arg)
{
    event_t *event;

    STAILQ_FOREACH(event, &worker->messages, link)
    Py_VISIT(((am_desc_t *)event)->reply);
    return 0;
}

void messages_drop(worker_t *worker)
{
    while (!STAILQ_EMPTY(&worker->messages))
        release_am_desc(worker, event_dequeue(&worker->messages));
    while (worker->routes) {
        route_t *route = worker->routes;
        worker->routes = route->next;
        PyMem_Free(route);
    }
}

static void message_free(message_t *message)
{
    PyObject_GC_UnTrack(message);
    release_am_desc(message->child.worker, message->desc);
    child_free(message);
}

static int message_traverse(message_t *message, visitproc visit, void *arg)
{
    if (message->desc)
        Py_VISIT(message->desc->reply);
    return child_traverse(&message->child, visit, arg);
}

static PyObject *receive_message_data(message_t *message, operation_t *op, uint64_t deadline)
{
    am_desc_t *desc = message->desc;
    void *data = desc->data;

    if (!data || (size_t)op->view.len < desc->length) { /* the data remains available */
        operation_release(op);
        return PyErr_Format(PyExc_ValueError,
                            data ? "the buffer is too short for the message's %zu bytes"
                                 : "the message's %zu bytes have been received already",
                            desc->length);
    }
    desc->data = nullptr;
    if (!operation_begin(op, nullptr))
        return nullptr;
    operation_expect_length(op);
    if (op->object)
        op->result_type = RESULT_OBJECT;
    ucs_status_ptr_t result =
        ucp_am_recv_data_nbx(op->handle, data, op->data, op->count, &op->param);
    return operation_finish(op, nullptr, result, deadline);
}

static PyObject *message_receive(message_t *message, call_t *call)
{
    static const char *const names[] = {"buffer", nullptr};
    PyObject *buffer;
    operation_t *op;

    if (!read_arguments(call, names, 1, 1, &buffer) ||
        !(op = operation_new(message->child.worker, buffer, PyBUF_WRITABLE)))
        return nullptr;
    return receive_message_data(message, op, call->deadline);
}

static PyObject *message_read(message_t *message, call_t *call)
{
    static const char *const names[] = {nullptr};
    PyObject *bytes;

    if (!read_arguments(call, names, 0, 0, nullptr) ||
        !(bytes = PyBytes_FromStringAndSize(nullptr, (Py_ssize_t)message->desc->length)))
        return nullptr;
    operation_t *op = operation_new(message->child.worker, bytes, PyBUF_SIMPLE);
    if (!op) {
        Py_DECREF(bytes);
        return nullptr;
    }
    op->object = bytes; /* not visible to Python until it is filled */
    return receive_message_data(message, op, call->deadline);
}

static PyObject *message_get_id(PyObject *self, void *)
{
    return PyLong_FromUnsignedLong(((message_t *)self)->desc->id);
}

static PyObject *message_get_header(PyObject *self, void *)
{
    const am_desc_t *desc = ((message_t *)self)->desc;
    return PyBytes_FromStringAndSize(desc->header, (Py_ssize_t)desc->header_length);
}

static PyObject *message_get_length(PyObject *self, void *)
{
    return PyLong_FromSize_t(((message_t *)self)->desc->length);
}

static PyObject *message_get_reply(PyObject *self, void *)
{
    PyObject *reply = ((message_t *)self)->desc->reply;
    return reply ? Py_NewRef(reply)
                 : PyErr_Format(PyExc_AttributeError,
                                "this message has no reply endpoint; send it with reply=True");
}

DEFINE_OPERATION(recv, message_receive)
DEFINE_OPERATION(read, message_read)

static PyMethodDef methods[] = {
    OPERATION(recv, "buffer", "Receive the data into a buffer, and return its length."),
    OPERATION_WITHOUT_PARAMETERS(read, "Receive the data, and return it as bytes."),
    {},
};

static PyGetSetDef properties[] = {
    {.name = "id", .get = message_get_id, .doc = "The id that the sender passed."},
    {.name = "header", .get = message_get_header, .doc = "The header that the sender passed."},
    {.name = "length", .get = message_get_length, .doc = "The length of the data, in bytes."},
    {.name = "reply",
     .get = message_get_reply,
     .doc = "An Endpoint to the sender, if the sender passed reply=True."},
    {},
};

static PyType_Slot slots[] = {
    {.slot = Py_tp_doc,
     .pfunc = "An active message. Its data can be received once, in the handler or later."},
    {.slot = Py_tp_methods, .pfunc = methods},
    {.slot = Py_tp_getset, .pfunc = properties},
    {.slot = Py_tp_traverse, .pfunc = message_traverse},
    {.slot = Py_tp_dealloc, .pfunc = message_free},
    {},
};

class_t message_class = {.spec = {.name = "ferrule.Message",
                                  .basicsize = sizeof(message_t),
                                  .flags = CHILD_FLAGS,
                                  .slots = slots}};
