/* The extension module ferrule._core.
 *
 * The GIL protects all state unless a comment says otherwise. Library callbacks may run on a thread
 * that does not hold the GIL, and must not wait for it, so they only queue an event. */
#ifndef FERRULE_BINDING_H
#define FERRULE_BINDING_H

#define Py_LIMITED_API 0x030b0000 /* one build also runs on later Pythons */
#include <Python.h>

#include <ucp/api/ucpx.h>
#include <ucs/sys/compiler_def.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

/* From this buffer length on, a call into the library releases the GIL. */
constexpr Py_ssize_t GIL_RELEASE_LENGTH = 64 * 1024;

/* The status of an operation whose worker was closed. */
constexpr ucs_status_t STATUS_CLOSED = UCS_ERR_LAST;

/* A deadline is a value of get_time_ns, NO_DEADLINE, or NO_WAIT for a call that does not block. */
constexpr uint64_t NO_DEADLINE = UINT64_MAX;
constexpr uint64_t NO_WAIT = UINT64_MAX - 1;

typedef struct worker worker_t;

typedef struct event {
    STAILQ_ENTRY(event) link;
    void (*handle)(worker_t *worker, struct event *event);
} event_t;

typedef STAILQ_HEAD(event_queue, event) event_queue_t;

/* Removes and returns the oldest event of `queue`, or returns NULL. */
static inline void *event_dequeue(event_queue_t *queue)
{
    event_t *event = STAILQ_FIRST(queue);
    if (event)
        STAILQ_REMOVE_HEAD(queue, link);
    return event;
}

typedef enum {
    RESULT_NONE,
    RESULT_LENGTH,
    RESULT_UINT32,
    RESULT_UINT64,
    RESULT_OBJECT
} result_type_t;

/* An operation is released, with its buffer, once it is neither `pending` nor `owned` by its caller
 * or its Request. */
typedef struct operation {
    event_t event;
    worker_t *worker;
    void *request; /* the UCP request, while it can be cancelled */
    unsigned done;
    bool pending, owned;
    bool is_exact, cancel_requested; /* of a stream read */
    size_t prefix_length;            /* bytes that a read took from its endpoint's `unread` */
    ucs_status_t status;
    result_type_t result_type;
    ucp_tag_recv_info_t info;
    ucp_worker_h handle; /* the fields from `handle` to `param` are the arguments of the UCP call */
    ucp_ep_h ep;
    void *data;
    size_t count;
    ucp_request_param_t param;
    Py_buffer view;
    ucp_dt_iov_t *segments; /* with a datatype in `param`: the IOV of `view`, or NULL */
    PyObject *borrowed; /* the buffer's object, if `view` is not exported and has only `len` set */
    PyThreadState *thread; /* set while the UCP call runs without the GIL */
    PyObject *object;      /* the result, or the object that the operation acts on */
    PyObject *callbacks;   /* a list of functions to call on completion */
    void (*on_complete)(struct operation *operation);
    TAILQ_ENTRY(operation) link;
    union {
        uint32_t word32;
        uint64_t word64;
    };
    alignas(16) char tail[]; /* storage for the UCP request */
} operation_t;

struct worker {
    PyObject ob_base;
    ucp_worker_h handle; /* NULL once closed */
    unsigned generation;
    event_t *posted_events;  /* atomic: a stack that library callbacks push onto */
    void *spinning_thread;   /* atomic: the thread that makes progress with the GIL */
    bool wake_requested;     /* atomic: the progress owner must reacquire the GIL */
    bool has_progress_owner; /* a thread makes progress or blocks without the GIL */
    bool is_loop_waiting;    /* asyncio is waiting on `fd` */
    bool is_in_handler;      /* a handler is running */
    bool has_auto_progress;
    unsigned activity_count;
    unsigned nogil_count; /* threads in a UCP call without the GIL */
    event_queue_t events, messages;
    TAILQ_HEAD(operation_queue, operation) pending;
    TAILQ_HEAD(, waiter) waiters;
    int fd;
    size_t request_size;   /* the same for all workers */
    ucp_context_h context; /* outlives `handle`, because mapped memory needs it */
    PyObject *endpoints;   /* a dict by UCP handle, until the library frees the handle */
    PyObject *listeners, *handlers;
    struct route *routes;
    PyObject *attachment; /* see _aio.py */
};

/* The common header of all objects that belong to a worker. */
typedef struct {
    PyObject ob_base;
    worker_t *worker;
} child_t;

typedef struct {
    child_t child;
    ucp_ep_h handle;      /* NULL once closed */
    PyObject *key;        /* in the worker's `endpoints` */
    unsigned nogil_count; /* threads in a UCP call on `handle` without the GIL */
    char *unread;         /* stream bytes of a cancelled read, which the next read returns first */
    size_t unread_offset, unread_length;
} endpoint_t;

/* py_module.c */

typedef struct {
    PyType_Spec spec;
    PyTypeObject *type;
} class_t;

#define CHILD_FLAGS                                                       \
    (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE | \
     Py_TPFLAGS_DISALLOW_INSTANTIATION)

extern class_t worker_class, endpoint_class, listener_class, request_class, message_class,
    memory_class, remote_class;
extern PyObject *aio_module;
extern unsigned fork_generation;

void *child_new(const class_t *class, worker_t *worker);
int child_traverse(child_t *child, visitproc visit, void *arg);
void child_free(void *child);
PyObject *enter_self(PyObject *self, PyObject *unused);
PyObject *enter_async(PyObject *self, PyObject *unused);
PyObject *exit_async(PyObject *self, PyObject *unused);

static inline bool worker_is_open(const worker_t *worker)
{
    return worker->handle && worker->generation == fork_generation;
}

/* py_errors.c. Each raise function returns NULL. */

int errors_init(void);
void *raise_status(ucs_status_t status, size_t length);
/* Raises ferrule.`class_name`, whose attribute `request` is `request`. Steals that reference. */
void *raise_timeout(const char *class_name, const char *text, PyObject *request);
void *raise_closed(const worker_t *worker, const char *object_name);

/* From error_capture_begin until error_capture_end, the first error that the library logs on this
 * thread is captured for raise_status. */
void error_capture_begin(void);
void error_capture_end(ucs_status_t status);
bool has_captured_error(void);

/* Calls error_capture_end. If `status` is an error, raises it and returns false. */
bool check_status(ucs_status_t status);

static inline bool worker_check_open(const worker_t *worker)
{
    return worker_is_open(worker) || raise_closed(worker, "worker");
}

/* py_arguments.c. An omitted argument is NULL, and leaves the output parameter unchanged. */

typedef struct {
    PyObject *const *values;
    Py_ssize_t count;
    PyObject *keywords;
    const char *method;
    uint64_t deadline; /* unless NO_WAIT, read_keywords sets it from the keyword `timeout` */
} call_t;

bool read_keywords(call_t *call, const char *const *names, int required, int count,
                   PyObject **values);
bool convert_number(PyObject *value, const char *name, uint64_t max, uint64_t *number_p);
bool read_deadline(PyObject *timeout, uint64_t *deadline_p);
bool read_socket_address(PyObject *pair, struct sockaddr_storage *storage,
                         ucs_sock_addr_t *address);
PyObject *make_socket_address(const struct sockaddr_storage *storage);

/* Returns a copy of the packed address or key in `value`, to be freed with PyMem_Free. */
void *read_packed_bytes(PyObject *value);

static inline bool read_number(PyObject *value, const char *name, uint64_t max, uint64_t *number_p)
{
    return !value || convert_number(value, name, max, number_p);
}

static inline bool read_flag(PyObject *value, bool *flag_p)
{
    int truth = value ? PyObject_IsTrue(value) : *flag_p;
    *flag_p = truth > 0;
    return truth >= 0;
}

static inline bool read_arguments(call_t *call, const char *const *names, int required, int count,
                                  PyObject **values)
{
#pragma GCC unroll 4
    for (int i = 0; i < count; i++)
        values[i] = i < call->count ? call->values[i] : nullptr;
    return (!call->keywords && call->count >= required && call->count <= count) ||
           read_keywords(call, names, required, count, values);
}

/* Parses the tag in values[0] and the mask in values[1]; the mask may be None. */
static inline bool read_tag_and_mask(PyObject *const *values, uint64_t *tag_p, uint64_t *mask_p)
{
    return read_number(values[0], "the tag", UINT64_MAX, tag_p) &&
           (values[1] == Py_None || read_number(values[1], "the mask", UINT64_MAX, mask_p));
}

/* Defines method_NAME, which passes its arguments to `function` as a call_t. */
#define DEFINE_METHOD(name, function, default_deadline)                                     \
    static PyObject *method_##name(PyObject *self, PyObject *const *args, Py_ssize_t nargs, \
                                   PyObject *kwnames)                                       \
    {                                                                                       \
        return function((void *)self, &(call_t){.values = args,                             \
                                                .count = nargs,                             \
                                                .keywords = kwnames,                        \
                                                .method = #name,                            \
                                                .deadline = default_deadline});             \
    }
#define METHOD(name, signature, doc)                        \
    {.ml_name = #name,                                      \
     .ml_meth = (PyCFunction)(void (*)(void))method_##name, \
     .ml_flags = METH_FASTCALL | METH_KEYWORDS,             \
     .ml_doc = #name "($self, /, " signature ")\n--\n\n" doc}

/* An operation has two methods: NAME waits, and iNAME returns a Request. */
#define DEFINE_OPERATION(name, function) \
    DEFINE_METHOD(name, function, NO_DEADLINE) DEFINE_METHOD(i##name, function, NO_WAIT)
#define OPERATION_METHODS(name, signature, separator, doc)    \
    METHOD(name, signature separator "*, timeout=None", doc), \
        METHOD(i##name, signature, "Start " #name "(), and return its Request.")
#define OPERATION(name, signature, doc) OPERATION_METHODS(name, signature, ", ", doc)
#define OPERATION_WITHOUT_PARAMETERS(name, doc) OPERATION_METHODS(name, "", "", doc)

/* py_buffer.c */

int buffers_init(void);

/* Like PyObject_GetBuffer, but also accepts a DLPack object, which can be in GPU memory. Raises
 * TypeError if the buffer contains pointers. */
bool buffer_get(const worker_t *worker, PyObject *object, Py_buffer *view, int flags);

/* Visits the objects that the `view` of an operation refers to. */
int buffer_traverse(const Py_buffer *view, visitproc visit, void *arg);

/* Exports `object`, which can also be a list or tuple of buffers, as the buffer of `operation`. */
bool operation_export_buffer(operation_t *operation, PyObject *object, int flags);

/* Returns the pointer in `object` if that is a capsule named `name`, and otherwise NULL. */
static inline void *get_capsule_pointer(PyObject *object, const char *name)
{
    return object && PyCapsule_CheckExact(object) && PyCapsule_IsValid(object, name)
               ? PyCapsule_GetPointer(object, name)
               : nullptr;
}

/* py_dlpack.c */

bool is_dlpack_object(PyObject *object);
bool dlpack_get_buffer(PyObject *object, Py_buffer *view, int flags);
bool buffer_is_on_gpu(const Py_buffer *view);

/* py_request.c */

PyObject *request_new(operation_t *operation);

/* py_progress.c */

uint64_t get_time_ns(void);

/* Queues `event`. Safe on any thread, with or without the GIL. */
void worker_post_event(worker_t *worker, event_t *event);

/* Processes the posted events. Runs no active message handler. */
void worker_collect_events(worker_t *worker);

/* Wakes the waiting threads, so that they test their conditions again. */
void worker_wake_threads(worker_t *worker);

/* Makes progress until *counter changes. Returns 1 if it changed, 0 at `deadline`, or -1 with an
 * exception set. */
int worker_wait(worker_t *worker, const unsigned *counter, uint64_t deadline);

/* Spins for SPIN_COUNT calls without running Python code. If `event` is then the only work for
 * `worker`, dequeues it and returns true. */
bool worker_spin_for_event(worker_t *worker, const event_t *event);
/* Like worker_wait, but waits until *counter differs from `start`, and skips the initial spin. */
int worker_wait_for_change(worker_t *worker, const unsigned *counter, unsigned start,
                           uint64_t deadline);

/* Worker._poll, for asyncio. Returns False if the loop can wait on the worker's descriptor. */
PyObject *worker_poll(PyObject *self, PyObject *unused);

/* Waits until *nogil_count is 0. */
void wait_for_nogil_threads(const unsigned *nogil_count);

/* Wakes a waiting asyncio loop, because a call can create work that does not signal `fd`. */
static inline void worker_wake_loop(worker_t *worker)
{
    if (worker->is_loop_waiting && worker_is_open(worker)) {
        worker->is_loop_waiting = false;
        ucp_worker_signal(worker->handle);
    }
}

/* py_endpoint.c */

/* endpoint_from_handle returns the Endpoint for a `handle` in an event, even if that Endpoint is
 * closed. endpoint_adopt is for a `handle` that was just created, and never returns a closed
 * Endpoint. */
PyObject *endpoint_from_handle(worker_t *worker, ucp_ep_h handle);
PyObject *endpoint_adopt(worker_t *worker, ucp_ep_h handle);
PyObject *endpoint_create(worker_t *worker, const ucp_ep_params_t *params);

static inline bool endpoint_check_open(const endpoint_t *endpoint)
{
    return (endpoint->handle && worker_is_open(endpoint->child.worker)) ||
           raise_closed(endpoint->child.worker, "endpoint");
}

/* py_transfer.c. In the functions that take a worker, the endpoint may be NULL. */

PyObject *tag_send(endpoint_t *endpoint, call_t *call);
PyObject *tag_receive(worker_t *worker, endpoint_t *source, call_t *call);
PyObject *stream_write(endpoint_t *endpoint, call_t *call);
PyObject *stream_read(endpoint_t *endpoint, call_t *call);
void stream_complete_read(operation_t *op);
void stream_cancel_read(operation_t *op);
PyObject *post_flush(worker_t *worker, endpoint_t *endpoint, call_t *call);

/* py_listener.c */

PyObject *listener_new(worker_t *worker, call_t *call);

/* py_message.c */

PyObject *message_send(endpoint_t *endpoint, call_t *call);
PyObject *messages_set_handler(worker_t *worker, call_t *call);
int messages_dispatch(worker_t *worker);
int messages_traverse(worker_t *worker, visitproc visit, void *arg);
void messages_drop(worker_t *worker);

/* py_memory.c and py_remote.c */

/* The header that precedes the packed UCP key in Memory.key. */
typedef struct {
    uint64_t address, length;
} key_header_t;

PyObject *memory_map(worker_t *worker, call_t *call);
PyObject *memory_allocate(worker_t *worker, call_t *call);
PyObject *remote_new(endpoint_t *endpoint, call_t *call);

#endif
