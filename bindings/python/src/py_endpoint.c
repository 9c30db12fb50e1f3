/* Endpoint. The worker holds a reference to each endpoint until the endpoint is closed. */
#include "py_operation.h"

static PyObject *get_or_create_endpoint(worker_t *worker, ucp_ep_h handle, bool include_closed)
{
    PyObject *key = PyLong_FromVoidPtr(handle);
    if (!key)
        return nullptr;

    endpoint_t *endpoint = (endpoint_t *)PyDict_GetItem(worker->endpoints, key);
    if (endpoint && (endpoint->handle || include_closed)) {
        Py_DECREF(key);
        return Py_NewRef((PyObject *)endpoint);
    }

    int was_gc_enabled = PyGC_Disable(); /* no Python code may run while an event is processed */
    endpoint = child_new(&endpoint_class, worker);
    if (was_gc_enabled)
        PyGC_Enable();
    if (!endpoint) {
        Py_DECREF(key);
        return nullptr;
    }
    endpoint->handle = handle;
    endpoint->key = key;
    if (PyDict_SetItem(worker->endpoints, key, (PyObject *)endpoint) < 0)
        Py_CLEAR(endpoint);
    return (PyObject *)endpoint;
}

PyObject *endpoint_from_handle(worker_t *worker, ucp_ep_h handle)
{
    return get_or_create_endpoint(worker, handle, true);
}

/* The library can reuse the handle of a closed endpoint before the close event is processed. */
PyObject *endpoint_adopt(worker_t *worker, ucp_ep_h handle)
{
    worker_wake_loop(worker);
    return get_or_create_endpoint(worker, handle, false);
}

PyObject *endpoint_create(worker_t *worker, const ucp_ep_params_t *params)
{
    ucp_ep_h handle;

    worker_collect_events(worker);
    if (!worker_check_open(worker))
        return nullptr;
    error_capture_begin();
    return check_status(ucp_ep_create(worker->handle, params, &handle))
               ? endpoint_adopt(worker, handle)
               : nullptr;
}

static void endpoint_free(endpoint_t *endpoint)
{
    PyMem_Free(endpoint->unread);
    Py_XDECREF(endpoint->key);
    child_free(endpoint);
}

static void unregister_endpoint(operation_t *close_op)
{
    PyObject *endpoints = close_op->worker->endpoints, *key = ((endpoint_t *)close_op->object)->key;

    if (PyDict_GetItem(endpoints, key) == close_op->object)
        PyDict_DelItem(endpoints, key);
}

static PyObject *close_endpoint(endpoint_t *endpoint, bool force, uint64_t deadline)
{
    worker_t *worker = endpoint->child.worker;
    operation_t *operation = operation_new(worker, nullptr, 0);
    if (!operation)
        return nullptr;

    ucp_ep_h handle = endpoint->handle;
    endpoint->handle = nullptr;
    if (worker_is_open(worker))
        wait_for_nogil_threads(&endpoint->nogil_count);
    if (!handle || !worker_is_open(worker))
        return operation_track_request(operation, nullptr, deadline);

    /* NO_IMM_CMPL makes the completion an event, so the endpoint leaves `worker->endpoints` only
     * after the queued messages that refer to it. */
    operation->object = Py_NewRef((PyObject *)endpoint);
    operation->on_complete = unregister_endpoint;
    operation_set_flags(operation, force ? UCP_EP_CLOSE_FLAG_FORCE : 0);
    operation->param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    ucs_status_ptr_t result = ucp_ep_close_nbx(handle, &operation->param);
    worker_wake_loop(worker);
    return operation_track_request(operation, result, deadline);
}

static PyObject *endpoint_close(endpoint_t *endpoint, call_t *call)
{
    static const char *const names[] = {"force", nullptr};
    PyObject *value;
    bool force = false;

    if (!read_arguments(call, names, 0, 1, &value) || !read_flag(value, &force))
        return nullptr;
    return close_endpoint(endpoint, force, call->deadline);
}

/* After an exception the close is forced, because the peer may never receive the pending sends. */
static PyObject *endpoint_exit(endpoint_t *endpoint, call_t *call)
{
    return close_endpoint(endpoint, call->count > 0 && call->values[0] != Py_None, call->deadline);
}

static PyObject *endpoint_receive(endpoint_t *endpoint, call_t *call)
{
    return tag_receive(endpoint->child.worker, endpoint, call);
}

static PyObject *endpoint_flush(endpoint_t *endpoint, call_t *call)
{
    return post_flush(endpoint->child.worker, endpoint, call);
}

static PyObject *endpoint_get_transport(PyObject *self, void *)
{
    endpoint_t *endpoint = (endpoint_t *)self;
    ucp_transport_entry_t entry;
    ucp_ep_attr_t attr = {
        .field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
        .transports = {.entries = &entry, .num_entries = 1, .entry_size = sizeof(entry)}};

    if (!endpoint_check_open(endpoint) || !check_status(ucp_ep_query(endpoint->handle, &attr)))
        return nullptr;
    return Py_BuildValue("z", attr.transports.num_entries ? entry.transport_name : nullptr);
}

static PyObject *endpoint_get_peer(PyObject *self, void *)
{
    endpoint_t *endpoint = (endpoint_t *)self;
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};

    if (!endpoint_check_open(endpoint))
        return nullptr;
    if (ucp_ep_query(endpoint->handle, &attr) != UCS_OK)
        Py_RETURN_NONE;
    return make_socket_address(&attr.remote_sockaddr);
}

DEFINE_OPERATION(send, tag_send)
DEFINE_OPERATION(recv, endpoint_receive)
DEFINE_OPERATION(write, stream_write)
DEFINE_OPERATION(read, stream_read)
DEFINE_OPERATION(send_am, message_send)
DEFINE_OPERATION(flush, endpoint_flush)
DEFINE_OPERATION(close, endpoint_close)
DEFINE_METHOD(remote, remote_new, NO_WAIT)
DEFINE_METHOD(__exit__, endpoint_exit, NO_DEADLINE)
DEFINE_METHOD(__aexit__, endpoint_exit, NO_WAIT)

static PyMethodDef methods[] = {
    OPERATION(send, "buffer, tag=0, sync=False",
              "Send a tagged message, and return when the buffer is free.\n\n"
              "For a long message, or with sync, that is only after a receive has matched it."),
    OPERATION(recv, "buffer, tag=0, mask=None",
              "Receive a tagged message from this peer's worker, and return its length.\n\n"
              "Unlike Worker.recv(), it raises PeerError if the peer disconnects."),
    OPERATION(write, "buffer", "Send bytes on the stream."),
    OPERATION(read, "buffer, exact=False",
              "Read from the stream, and return the length. With exact, fill the whole buffer."),
    OPERATION(send_am, "id, buffer, header=b'', reply=False",
              "Send an active message. With reply, its handler gets an endpoint to reply on."),
    METHOD(remote, "key", "Make a RemoteMemory from the key of one of the peer's Memory objects."),
    OPERATION_WITHOUT_PARAMETERS(flush,
                                 "Wait until earlier puts and atomics have completed remotely."),
    OPERATION(
        close, "force=False",
        "Cancel receives, and close once sends have completed. With force, cancel sends too."),
    {.ml_name = "__enter__", .ml_meth = enter_self, .ml_flags = METH_NOARGS},
    METHOD(__exit__, "*args", ""),
    {.ml_name = "__aenter__", .ml_meth = enter_async, .ml_flags = METH_NOARGS},
    METHOD(__aexit__, "*args", ""),
    {},
};

static PyGetSetDef properties[] = {
    {.name = "transport",
     .get = endpoint_get_transport,
     .doc = "The transport's name, or None until one is chosen."},
    {.name = "peer",
     .get = endpoint_get_peer,
     .doc = "The peer's (host, port) for a client-server connection, or None."},
    {},
};

static PyType_Slot slots[] = {
    {.slot = Py_tp_doc, .pfunc = "A connection from a worker to one peer."},
    {.slot = Py_tp_methods, .pfunc = methods},
    {.slot = Py_tp_getset, .pfunc = properties},
    {.slot = Py_tp_traverse, .pfunc = child_traverse},
    {.slot = Py_tp_dealloc, .pfunc = endpoint_free},
    {},
};

class_t endpoint_class = {.spec = {.name = "ferrule.Endpoint",
                                   .basicsize = sizeof(endpoint_t),
                                   .flags = CHILD_FLAGS,
                                   .slots = slots}};
