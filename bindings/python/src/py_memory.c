/* Memory: a local region that peers may access. It stays valid after its worker is closed. */
#include "py_binding.h"

typedef struct {
    child_t child;
    ucp_mem_h handle; /* NULL once closed */
    Py_buffer view;   /* `obj` is NULL if the library allocated the memory */
    Py_ssize_t export_count;
    bool wraps_memoryview; /* view.obj is a memoryview, or a proxy that may hold one */
} memory_t;

static void unmap_memory(memory_t *memory)
{
    ucp_mem_h handle = memory->handle;

    memory->handle = nullptr;
    if (handle)
        ucp_mem_unmap(memory->child.worker->context, handle);
    if (memory->export_count == 0)
        PyBuffer_Release(&memory->view);
}

/* Ends remote access before the collector clears view.obj. Allocated memory has no view.obj, and
 * stays mapped because other finalizers may use its exports. */
static void memory_finalize(memory_t *memory)
{
    if (memory->view.obj)
        unmap_memory(memory);
}

/* CPython before 3.13 crashes if the collector clears a memoryview that has an export. If
 * memory_finalize could not release such a view, the view is hidden, and so stays reachable. */
static int memory_traverse(memory_t *memory, visitproc visit, void *arg)
{
    if (memory->handle || !memory->wraps_memoryview)
        Py_VISIT(memory->view.obj);
    return child_traverse(&memory->child, visit, arg);
}

static PyObject *map_memory(memory_t *memory, ucp_mem_map_params_t params)
{
    worker_t *worker = memory->child.worker;
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};

    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    params.address = memory->view.buf;
    params.length = memory->view.len;
    if (worker_check_open(worker)) {
        error_capture_begin();
        if (check_status(ucp_mem_map(worker->context, &params, &memory->handle)) &&
            check_status(ucp_mem_query(memory->handle, &attr))) {
            memory->view.buf = attr.address;
            return (PyObject *)memory;
        }
    }
    Py_DECREF(memory);
    return nullptr;
}

PyObject *memory_map(worker_t *worker, call_t *call)
{
    static const char *const names[] = {"buffer", "readonly", nullptr};
    PyObject *values[2];
    bool readonly = false;
    memory_t *memory;

    if (!read_arguments(call, names, 1, 2, values) || !read_flag(values[1], &readonly) ||
        !(memory = child_new(&memory_class, worker)))
        return nullptr;
    if (!buffer_get(worker, values[0], &memory->view, PyBUF_ND)) {
        Py_DECREF(memory);
        return nullptr;
    }
    memory->wraps_memoryview = memory->view.obj != values[0] || PyMemoryView_Check(values[0]);
    unsigned access_flags = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ;
    if (!readonly && !memory->view.readonly)
        access_flags |= UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_WRITE;
    return map_memory(memory, (ucp_mem_map_params_t){.field_mask = UCP_MEM_MAP_PARAM_FIELD_PROT,
                                                     .prot = access_flags});
}

PyObject *memory_allocate(worker_t *worker, call_t *call)
{
    static const char *const names[] = {"size", nullptr};
    PyObject *value;
    uint64_t size = 0;
    memory_t *memory;

    if (!read_arguments(call, names, 1, 1, &value) ||
        !read_number(value, "the size", PY_SSIZE_T_MAX, &size) ||
        !(memory = child_new(&memory_class, worker)))
        return nullptr;
    memory->view.len = (Py_ssize_t)size;
    return map_memory(memory, (ucp_mem_map_params_t){.field_mask = UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                                     .flags = UCP_MEM_MAP_ALLOCATE});
}

static bool memory_check_open(const memory_t *memory)
{
    const worker_t *worker = memory->child.worker;
    return (memory->handle && worker->generation == fork_generation) ||
           raise_closed(worker, "memory");
}

static PyObject *memory_close(PyObject *self, PyObject *)
{
    memory_t *memory = (memory_t *)self;

    if (memory->export_count > 0)
        return PyErr_Format(
            PyExc_BufferError,
            "the memory has %zd exports, by views or operations; release them first",
            memory->export_count);
    unmap_memory(memory);
    Py_RETURN_NONE;
}

static void memory_free(memory_t *memory)
{
    PyObject_GC_UnTrack(memory);
    unmap_memory(memory);
    child_free(memory);
}

static int memory_get_buffer(memory_t *memory, Py_buffer *view, int flags)
{
    view->obj = nullptr;
    if (buffer_is_on_gpu(&memory->view)) {
        PyErr_SetString(PyExc_BufferError,
                        "the Memory is on a GPU; use the mapped tensor as the buffer");
        return -1;
    }
    if (!memory_check_open(memory) ||
        PyBuffer_FillInfo(view, (PyObject *)memory, memory->view.buf ? memory->view.buf : "",
                          memory->view.len, memory->view.readonly, flags) < 0)
        return -1;
    memory->export_count++;
    return 0;
}

static void memory_release_buffer(memory_t *memory, Py_buffer *)
{
    if (--memory->export_count == 0 && !memory->handle)
        PyBuffer_Release(&memory->view);
}

static Py_ssize_t memory_get_length(memory_t *memory)
{
    return memory->view.len;
}

static PyObject *memory_get_key(PyObject *self, void *)
{
    memory_t *memory = (memory_t *)self;
    key_header_t header = {.address = (uintptr_t)memory->view.buf, .length = memory->view.len};
    void *packed;
    size_t size;

    if (!memory_check_open(memory) ||
        !check_status(ucp_memh_pack(memory->handle, &(ucp_memh_pack_params_t){}, &packed, &size)))
        return nullptr;
    PyObject *key = PyBytes_FromStringAndSize(nullptr, (Py_ssize_t)(sizeof(header) + size));
    if (key)
        memcpy(mempcpy(PyBytes_AsString(key), &header, sizeof(header)), packed, size);
    ucp_memh_buffer_release(packed, &(ucp_memh_buffer_release_params_t){});
    return key;
}

static PyMethodDef methods[] = {
    {.ml_name = "close",
     .ml_meth = memory_close,
     .ml_flags = METH_NOARGS,
     .ml_doc =
         "close($self, /)\n--\n\nRevoke remote access, and free the memory if it was allocated."},
    {.ml_name = "__enter__", .ml_meth = enter_self, .ml_flags = METH_NOARGS},
    {.ml_name = "__exit__", .ml_meth = memory_close, .ml_flags = METH_VARARGS},
    {},
};

static PyGetSetDef properties[] = {
    {.name = "key",
     .get = memory_get_key,
     .doc = "The bytes that a peer gives to Endpoint.remote()."},
    {},
};

static PyType_Slot slots[] = {
    {.slot = Py_tp_doc,
     .pfunc = "A buffer that peers may access, for the lifetime of this object."},
    {.slot = Py_tp_methods, .pfunc = methods},
    {.slot = Py_tp_getset, .pfunc = properties},
    {.slot = Py_sq_length, .pfunc = memory_get_length},
    {.slot = Py_bf_getbuffer, .pfunc = memory_get_buffer},
    {.slot = Py_bf_releasebuffer, .pfunc = memory_release_buffer},
    {.slot = Py_tp_traverse, .pfunc = memory_traverse},
    {.slot = Py_tp_finalize, .pfunc = memory_finalize},
    {.slot = Py_tp_dealloc, .pfunc = memory_free},
    {},
};

class_t memory_class = {.spec = {.name = "ferrule.Memory",
                                 .basicsize = sizeof(memory_t),
                                 .flags = CHILD_FLAGS,
                                 .slots = slots}};
