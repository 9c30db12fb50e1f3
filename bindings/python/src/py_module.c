/* Module initialization, and the functions that the types share. */
#include "py_binding.h"

#include <pthread.h>

PyObject *aio_module;
unsigned fork_generation;

void *child_new(const class_t *class, worker_t *worker)
{
    child_t *child = (child_t *)PyType_GenericAlloc(class->type, 0);
    if (child)
        child->worker = (worker_t *)Py_NewRef((PyObject *)worker);
    return child;
}

/* Children need no tp_clear: the finalizer of a Worker or of a Memory breaks each cycle. */
int child_traverse(child_t *child, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)child));
    Py_VISIT(child->worker);
    return 0;
}

void child_free(void *child)
{
    PyObject *type = (PyObject *)Py_TYPE(child), *worker = (PyObject *)((child_t *)child)->worker;

    PyObject_GC_UnTrack(child);
    PyObject_GC_Del(child);
    Py_DECREF(worker);
    Py_DECREF(type);
}

PyObject *enter_self(PyObject *self, PyObject *)
{
    return Py_NewRef(self);
}

PyObject *enter_async(PyObject *self, PyObject *)
{
    bool is_worker = Py_IS_TYPE(self, worker_class.type);
    return PyObject_CallMethod(aio_module, "enter_context", "OO", self,
                               is_worker ? self : (PyObject *)((child_t *)self)->worker);
}

PyObject *exit_async(PyObject *self, PyObject *)
{
    return PyObject_CallMethod(aio_module, "exit_context", "O", self);
}

static void increment_fork_generation(void)
{
    fork_generation++;
}

static int add_classes(PyObject *module)
{
    class_t *classes[] = {&worker_class,  &endpoint_class, &listener_class, &request_class,
                          &message_class, &memory_class,   &remote_class,   nullptr};

    for (class_t **class = classes; *class; class++) {
        (*class)->type = (PyTypeObject *)PyType_FromSpec(&(*class)->spec);
        if (!(*class)->type || PyModule_AddType(module, (*class)->type) < 0)
            return -1;
    }
    return 0;
}

/* NOLINTNEXTLINE(misc-use-internal-linkage): Python finds it with dlsym */
PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void)
{
    static PyModuleDef definition = {
        .m_base = PyModuleDef_HEAD_INIT, .m_name = "ferrule._core", .m_doc = nullptr, .m_size = -1};

    if (pthread_atfork(nullptr, nullptr, increment_fork_generation) != 0)
        return PyErr_NoMemory();
    if (errors_init() < 0 || buffers_init() < 0 ||
        !(aio_module = PyImport_ImportModule("ferrule._aio")))
        return nullptr;

    PyObject *module = PyModule_Create(&definition);
    if (module && (add_classes(module) < 0 ||
                   PyModule_AddStringConstant(module, "__version__", PACKAGE_VERSION) < 0))
        Py_CLEAR(module);
    return module;
}
