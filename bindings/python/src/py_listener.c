/* Listener. The worker holds a reference to each listener until the listener is closed. */
#include "py_operation.h"

typedef struct {
    child_t child;
    ucp_listener_h handle;          /* NULL once closed */
    event_queue_t clients, accepts; /* unmatched connection requests and accept calls */
} listener_t;

typedef struct {
    event_t event;
    listener_t *listener;
    ucp_conn_request_h request;
} client_t;

static bool listener_is_open(const listener_t *listener)
{
    return listener->handle && worker_is_open(listener->child.worker);
}

static operation_t *get_oldest_accept(const listener_t *listener)
{
    return (operation_t *)STAILQ_FIRST(&listener->accepts);
}

static void dequeue_accept(operation_t *accept)
{
    STAILQ_REMOVE(&((listener_t *)accept->object)->accepts, &accept->event, event, link);
    accept->on_complete = nullptr;
}

/* If ucp_ep_create fails, it has rejected the client and logged the cause; `accept` stays queued.
 */
static void accept_client(listener_t *listener, client_t *client, operation_t *accept)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                              .conn_request = client->request};
    worker_t *worker = listener->child.worker;
    ucp_ep_h handle;

    free(client);
    if (ucp_ep_create(worker->handle, &params, &handle) != UCS_OK)
        return;
    dequeue_accept(accept);
    accept->object = endpoint_adopt(worker, handle);
    if (!accept->object)
        PyErr_Clear();
    operation_complete(accept, accept->object ? UCS_OK : UCS_ERR_NO_MEMORY);
    Py_DECREF(listener);
}

static void handle_client_event(worker_t *, event_t *event)
{
    client_t *client = (client_t *)event;
    listener_t *listener = client->listener;
    operation_t *accept;

    if (!listener_is_open(listener))
        free(client);
    else if ((accept = get_oldest_accept(listener)))
        accept_client(listener, client, accept);
    else
        STAILQ_INSERT_TAIL(&listener->clients, event, link);
}

static void post_client_event(ucp_conn_request_h request, void *arg)
{
    listener_t *listener = arg;
    client_t *client = malloc(sizeof(*client));

    if (!client) {
        ucp_listener_reject(listener->handle, request);
        return;
    }
    *client = (client_t){
        .event = {.handle = handle_client_event}, .listener = listener, .request = request};
    worker_post_event(listener->child.worker, &client->event);
}

PyObject *listener_new(worker_t *worker, call_t *call)
{
    static const char *const names[] = {"address", nullptr};
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                  UCP_LISTENER_PARAM_FIELD_CONN_HANDLER};
    struct sockaddr_storage storage;
    PyObject *address;
    listener_t *listener;

    if (!read_arguments(call, names, 1, 1, &address) ||
        !read_socket_address(address, &storage, &params.sockaddr) ||
        !(listener = child_new(&listener_class, worker)))
        return nullptr;
    STAILQ_INIT(&listener->clients);
    STAILQ_INIT(&listener->accepts);
    params.conn_handler = (ucp_listener_conn_handler_t){.cb = post_client_event, .arg = listener};

    if (worker_check_open(worker) && PySet_Add(worker->listeners, (PyObject *)listener) == 0) {
        error_capture_begin();
        ucs_status_t status = ucp_listener_create(worker->handle, &params, &listener->handle);
        if (status != UCS_OK)
            PySet_Discard(worker->listeners, (PyObject *)listener);
        if (check_status(status))
            return (PyObject *)listener;
    }
    Py_DECREF(listener);
    return nullptr;
}

static PyObject *listener_accept(listener_t *listener, call_t *call)
{
    static const char *const names[] = {nullptr};
    worker_t *worker = listener->child.worker;
    operation_t *accept;
    client_t *client;

    if (!read_arguments(call, names, 0, 0, nullptr))
        return nullptr;
    if (!listener_is_open(listener))
        return raise_closed(worker, "listener");
    if (!(accept = operation_new(worker, nullptr, 0)))
        return nullptr;
    accept->result_type = RESULT_OBJECT;
    accept->object = Py_NewRef((PyObject *)listener);
    accept->on_complete = dequeue_accept;
    STAILQ_INSERT_TAIL(&listener->accepts, &accept->event, link);
    while (!accept->done && (client = event_dequeue(&listener->clients)))
        accept_client(listener, client, accept);
    return operation_wait_or_wrap(accept, call->deadline);
}

static PyObject *listener_close(PyObject *self, PyObject *)
{
    listener_t *listener = (listener_t *)self;
    worker_t *worker = listener->child.worker;
    operation_t *accept;

    if (!listener_is_open(listener))
        Py_RETURN_NONE;
    ucp_listener_destroy(listener->handle);
    listener->handle = nullptr;
    worker_collect_events(worker); /* no queued event may refer to a freed listener */
    while ((accept = get_oldest_accept(listener)))
        operation_complete(accept, UCS_ERR_CANCELED);
    worker_wake_threads(worker);
    return PySet_Discard(worker->listeners, self) < 0 ? nullptr : Py_NewRef(Py_None);
}

static void listener_free(listener_t *listener)
{
    while (!STAILQ_EMPTY(&listener->clients))
        free(event_dequeue(&listener->clients));
    child_free(listener);
}

static PyObject *listener_get_address(PyObject *self, void *)
{
    listener_t *listener = (listener_t *)self;
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};

    if (!listener_is_open(listener))
        return raise_closed(listener->child.worker, "listener");
    return check_status(ucp_listener_query(listener->handle, &attr))
               ? make_socket_address(&attr.sockaddr)
               : nullptr;
}

DEFINE_OPERATION(accept, listener_accept)

static PyMethodDef methods[] = {
    OPERATION_WITHOUT_PARAMETERS(accept, "Wait for a client, and return an Endpoint to it."),
    {.ml_name = "close",
     .ml_meth = listener_close,
     .ml_flags = METH_NOARGS,
     .ml_doc = "close($self, /)\n--\n\nReject pending clients. Accepted endpoints stay open."},
    {.ml_name = "__enter__", .ml_meth = enter_self, .ml_flags = METH_NOARGS},
    {.ml_name = "__exit__", .ml_meth = listener_close, .ml_flags = METH_VARARGS},
    {.ml_name = "__aenter__", .ml_meth = enter_async, .ml_flags = METH_NOARGS},
    {.ml_name = "__aexit__", .ml_meth = exit_async, .ml_flags = METH_VARARGS},
    {},
};

static PyGetSetDef properties[] = {
    {.name = "address", .get = listener_get_address, .doc = "The bound (host, port)."},
    {},
};

static PyType_Slot slots[] = {
    {.slot = Py_tp_doc, .pfunc = "A port on which clients connect."},
    {.slot = Py_tp_methods, .pfunc = methods},
    {.slot = Py_tp_getset, .pfunc = properties},
    {.slot = Py_tp_traverse, .pfunc = child_traverse},
    {.slot = Py_tp_dealloc, .pfunc = listener_free},
    {},
};

class_t listener_class = {.spec = {.name = "ferrule.Listener",
                                   .basicsize = sizeof(listener_t),
                                   .flags = CHILD_FLAGS,
                                   .slots = slots}};
