/* Worker. Each worker has its own UCP context, so that it can have its own settings. */
#include "py_operation.h"

static bool apply_setting(ucp_config_t *config, PyObject *item)
{
    const char *name;
    PyObject *value;

    if (!PyArg_ParseTuple(item, "sO;a setting's name must be a string", &name, &value))
        return false;
    PyObject *string = PyObject_Str(value);
    const char *text = string ? PyUnicode_AsUTF8AndSize(string, nullptr) : nullptr;
    if (text)
        error_capture_begin();
    bool applied =
        text &&
        check_status(ucp_config_modify(config, name + (strncmp(name, "UCX_", 4) ? 0 : 4), text));
    Py_XDECREF(string);
    return applied;
}

static bool apply_settings(ucp_config_t *config, PyObject *settings)
{
    PyObject *items = settings == Py_None ? PyList_New(0) : PyMapping_Items(settings);
    bool applied = items;

    for (Py_ssize_t i = 0; applied && i < PyList_Size(items); i++)
        applied = apply_setting(config, PyList_GetItem(items, i));
    Py_XDECREF(items);
    return applied;
}

static bool open_worker(worker_t *worker, PyObject *settings, bool auto_progress)
{
    const ucp_params_t context_params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA |
                    UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP};
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_MULTI};
    const ucpx_worker_params_t options = {.field_mask = UCPX_WORKER_PARAM_FIELD_FLAGS,
                                          .flags =
                                              auto_progress ? UCPX_WORKER_FLAG_AUTO_PROGRESS : 0};
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_config_t *config;

    error_capture_begin();
    if (!check_status(ucp_config_read(nullptr, nullptr, &config)))
        return false;
    bool opened = apply_settings(config, settings);
    if (opened) {
        error_capture_begin();
        ucs_status_t status = ucp_init(&context_params, config, &worker->context);
        if (status == UCS_OK)
            status = ucpx_worker_create(worker->context, &params, &options, &worker->handle);
        opened = check_status(status == UCS_OK ? ucp_worker_get_efd(worker->handle, &worker->fd)
                                               : status);
    }
    ucp_config_release(config);
    opened = opened && check_status(ucp_context_query(worker->context, &attr));
    worker->request_size = attr.request_size;
    return opened;
}

static PyObject *worker_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"settings", "auto_progress", nullptr};
    PyObject *settings = Py_None;
    int auto_progress = false;

    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O$p:Worker", names, &settings,
                                     &auto_progress))
        return nullptr;
    worker_t *worker = (worker_t *)PyType_GenericAlloc(type, 0);
    if (!worker)
        return nullptr;

    worker->generation = fork_generation;
    worker->has_auto_progress = auto_progress;
    STAILQ_INIT(&worker->events);
    STAILQ_INIT(&worker->messages);
    TAILQ_INIT(&worker->pending);
    TAILQ_INIT(&worker->waiters);
    if (!(worker->endpoints = PyDict_New()) || !(worker->listeners = PySet_New(nullptr)) ||
        !(worker->handlers = PyDict_New()) || !open_worker(worker, settings, auto_progress))
        Py_CLEAR(worker);
    return (PyObject *)worker;
}

static void detach_loop(worker_t *worker)
{
    PyObject *attachment = worker->attachment;

    worker->attachment = nullptr;
    if (attachment && worker_is_open(worker)) {
        PyObject *result = PyObject_CallMethod(attachment, "detach", nullptr);
        if (!result)
            PyErr_WriteUnraisable(attachment);
        Py_XDECREF(result);
    }
    Py_XDECREF(attachment);
}

static void close_worker(worker_t *worker)
{
    detach_loop(worker);

    ucp_worker_h handle = worker->handle;
    bool was_open = worker_is_open(worker);
    /* During interpreter shutdown, a daemon thread in a UCP call never reacquires the GIL. */
    if (!handle || (worker->nogil_count > 0 && !Py_IsInitialized()))
        return;

    worker_wake_threads(worker);
    worker->handle = nullptr;
    if (was_open) {
        wait_for_nogil_threads(&worker->nogil_count);
        PyThreadState *thread = PyEval_SaveThread();
        ucp_worker_destroy(handle);
        PyEval_RestoreThread(thread);
    }
    worker_collect_events(worker);
    while (!TAILQ_EMPTY(&worker->pending))
        operation_complete(TAILQ_FIRST(&worker->pending), STATUS_CLOSED);
    worker_wake_threads(worker);
    messages_drop(worker);
    PyDict_Clear(worker->handlers);
    PyDict_Clear(worker->endpoints);
    PySet_Clear(worker->listeners);
}

static void worker_finalize(worker_t *worker)
{
    PyObject *type, *value, *traceback;

    PyErr_Fetch(&type, &value, &traceback);
    close_worker(worker);
    PyErr_Restore(type, value, traceback);
}

static int worker_traverse(worker_t *worker, visitproc visit, void *arg)
{
    operation_t *operation;

    /* worker_finalize releases these buffers before the collector clears their exporters. */
    TAILQ_FOREACH(operation, &worker->pending, link) {
        Py_VISIT(operation->object);
        Py_VISIT(operation->callbacks);
        int result = buffer_traverse(&operation->view, visit, arg);
        if (result)
            return result;
    }
    Py_VISIT(Py_TYPE((PyObject *)worker));
    Py_VISIT(worker->endpoints);
    Py_VISIT(worker->listeners);
    Py_VISIT(worker->handlers);
    Py_VISIT(worker->attachment);
    return messages_traverse(worker, visit, arg);
}

static void worker_free(worker_t *worker)
{
    PyObject_GC_UnTrack(worker);
    worker_finalize(worker);
    if (worker->context && worker->generation == fork_generation)
        ucp_cleanup(worker->context);
    Py_XDECREF(worker->endpoints);
    Py_XDECREF(worker->listeners);
    Py_XDECREF(worker->handlers);
    PyObject_GC_Del(worker);
    Py_DECREF(worker_class.type);
}

static PyObject *worker_close(PyObject *self, PyObject *)
{
    close_worker((worker_t *)self);
    Py_RETURN_NONE;
}

static PyObject *worker_get_address(PyObject *self, void *)
{
    worker_t *worker = (worker_t *)self;
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};

    if (!worker_check_open(worker) || !check_status(ucp_worker_query(worker->handle, &attr)))
        return nullptr;
    PyObject *address =
        PyBytes_FromStringAndSize((char *)attr.address, (Py_ssize_t)attr.address_length);
    ucp_worker_release_address(worker->handle, attr.address);
    return address;
}

static PyObject *worker_connect(worker_t *worker, call_t *call)
{
    static const char *const names[] = {"address", nullptr};
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    struct sockaddr_storage storage;
    PyObject *address;

    if (!read_arguments(call, names, 1, 1, &address))
        return nullptr;
    if (PyObject_CheckBuffer(address)) {
        if (!(params.address = read_packed_bytes(address)))
            return nullptr;
    } else {
        params.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
        params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
        if (!read_socket_address(address, &storage, &params.sockaddr))
            return nullptr;
    }
    PyObject *endpoint = endpoint_create(worker, &params);
    PyMem_Free((void *)params.address);
    return endpoint;
}

static PyObject *worker_receive(worker_t *worker, call_t *call)
{
    return tag_receive(worker, nullptr, call);
}

static PyObject *worker_probe(worker_t *worker, call_t *call)
{
    static const char *const names[] = {"tag", "mask", "timeout", nullptr};
    PyObject *values[3];
    uint64_t tag = 0, mask = UINT64_MAX, deadline = 0;
    ucp_tag_recv_info_t info;

    if (!read_arguments(call, names, 0, 3, values) || !read_tag_and_mask(values, &tag, &mask) ||
        !read_deadline(values[2], &deadline))
        return nullptr;

    /* The first iteration does not block, because the message may have arrived already. */
    for (uint64_t wait_deadline = 0;; wait_deadline = deadline) {
        if (worker_wait(worker, &worker->activity_count, wait_deadline) < 0 ||
            !worker_check_open(worker))
            return nullptr;
        if (ucp_tag_probe_nb(worker->handle, tag, mask, false, &info))
            return Py_BuildValue("kk", info.sender_tag, info.length);
        if (!deadline || get_time_ns() >= deadline)
            Py_RETURN_NONE;
        if (PyErr_CheckSignals() < 0)
            return nullptr;
    }
}

static PyObject *worker_flush(worker_t *worker, call_t *call)
{
    return post_flush(worker, nullptr, call);
}

static PyObject *worker_fence(PyObject *self, PyObject *)
{
    worker_t *worker = (worker_t *)self;

    if (!worker_check_open(worker) || !check_status(ucp_worker_fence(worker->handle)))
        return nullptr;
    Py_RETURN_NONE;
}

static PyObject *worker_progress(worker_t *worker, call_t *call)
{
    static const char *const names[] = {"timeout", nullptr};
    PyObject *timeout;
    uint64_t deadline = 0;

    if (!read_arguments(call, names, 0, 1, &timeout) || !read_deadline(timeout, &deadline))
        return nullptr;
    int wait_result = worker_wait(worker, &worker->activity_count, deadline);
    return wait_result < 0 ? nullptr : PyBool_FromLong(wait_result);
}

static PyObject *worker_attach(PyObject *self, PyObject *attachment)
{
    worker_t *worker = (worker_t *)self;

    detach_loop(worker);
    if (!worker_check_open(worker))
        return nullptr;
    worker->attachment = Py_NewRef(attachment);
    return PyLong_FromLong(worker->fd);
}

static PyObject *worker_get_attachment(PyObject *self, void *)
{
    PyObject *attachment = ((worker_t *)self)->attachment;
    return Py_NewRef(attachment ? attachment : Py_None);
}

DEFINE_METHOD(connect, worker_connect, NO_WAIT)
DEFINE_METHOD(listen, listener_new, NO_WAIT)
DEFINE_METHOD(probe, worker_probe, NO_WAIT)
DEFINE_METHOD(set_handler, messages_set_handler, NO_WAIT)
DEFINE_METHOD(map, memory_map, NO_WAIT)
DEFINE_METHOD(allocate, memory_allocate, NO_WAIT)
DEFINE_METHOD(progress, worker_progress, NO_DEADLINE)
DEFINE_OPERATION(recv, worker_receive)
DEFINE_OPERATION(flush, worker_flush)

static PyMethodDef methods[] = {
    METHOD(connect, "address",
           "Make an Endpoint to a worker's address, or to a listener's (host, port).\n\n"
           "It does not wait for the peer: the first operation reports a failure."),
    METHOD(listen, "address", "Make a Listener on (host, port). With port 0, the system chooses."),
    OPERATION(recv, "buffer, tag=0, mask=None",
              "Receive a tagged message from any peer, and return its length.\n\n"
              "Only the bits of the tag that are set in the mask must match."),
    METHOD(probe, "tag=0, mask=None, timeout=0",
           "Return the (tag, length) of an unexpected message, or None if none arrives within "
           "timeout."),
    METHOD(set_handler, "id, handler",
           "Call handler(message) for each active message with this id; None unsets the handler."),
    METHOD(map, "buffer, readonly=False", "Register a contiguous buffer as a Memory."),
    METHOD(allocate, "size",
           "Make a zero-filled Memory, which peers on this host access directly."),
    OPERATION_WITHOUT_PARAMETERS(
        flush, "Wait until earlier puts and atomics to all peers have completed remotely."),
    {.ml_name = "fence",
     .ml_meth = worker_fence,
     .ml_flags = METH_NOARGS,
     .ml_doc =
         "fence($self, /)\n--\n\nOrder later puts and atomics to each peer after earlier ones."},
    METHOD(progress, "timeout=0",
           "Make progress and run handlers. Return whether an event occurred within timeout."),
    {.ml_name = "close",
     .ml_meth = worker_close,
     .ml_flags = METH_NOARGS,
     .ml_doc = "close($self, /)\n--\n\nClose the worker, its endpoints and listeners, and abort "
               "operations."},
    {.ml_name = "_attach", .ml_meth = worker_attach, .ml_flags = METH_O},
    {.ml_name = "_poll", .ml_meth = worker_poll, .ml_flags = METH_NOARGS},
    {.ml_name = "__enter__", .ml_meth = enter_self, .ml_flags = METH_NOARGS},
    {.ml_name = "__exit__", .ml_meth = worker_close, .ml_flags = METH_VARARGS},
    {.ml_name = "__aenter__", .ml_meth = enter_async, .ml_flags = METH_NOARGS},
    {.ml_name = "__aexit__", .ml_meth = exit_async, .ml_flags = METH_VARARGS},
    {},
};

static PyGetSetDef properties[] = {
    {.name = "address",
     .get = worker_get_address,
     .doc = "The bytes that a peer passes to connect(). They contain a secret."},
    {.name = "_attachment", .get = worker_get_attachment},
    {},
};

static PyType_Slot slots[] = {
    {.slot = Py_tp_doc,
     .pfunc = "Worker(settings=None, *, auto_progress=False)\n--\n\n"
              "A progress engine for sends and receives. Any thread may use it.\n\n"
              "Settings override the environment's UCX_ variables. With auto_progress, a thread\n"
              "makes progress in the background."},
    {.slot = Py_tp_new, .pfunc = worker_new},
    {.slot = Py_tp_methods, .pfunc = methods},
    {.slot = Py_tp_getset, .pfunc = properties},
    {.slot = Py_tp_traverse, .pfunc = worker_traverse},
    {.slot = Py_tp_finalize, .pfunc = worker_finalize},
    {.slot = Py_tp_dealloc, .pfunc = worker_free},
    {},
};

class_t worker_class = {.spec = {.name = "ferrule.Worker",
                                 .basicsize = sizeof(worker_t),
                                 .flags = CHILD_FLAGS & ~Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                 .slots = slots}};
