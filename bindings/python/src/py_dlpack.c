/* Imports a DLPack tensor as a Py_buffer. The structs follow the ABI of DLPack 1.x. */
#include "py_binding.h"

#include <stdckdint.h>

constexpr uint32_t DLPACK_MAJOR_VERSION = 1;
constexpr uint64_t DLPACK_FLAG_READ_ONLY = 1;
constexpr uint64_t DLPACK_FLAG_IS_COPIED = 2;
constexpr uint8_t DLPACK_TYPE_OPAQUE_HANDLE = 3;
static const char IMPORT_NAME[] = "ferrule.dlpack_import";

typedef enum : int32_t {
    DLPACK_DEVICE_CPU = 1,
    DLPACK_DEVICE_CUDA = 2,
    DLPACK_DEVICE_CUDA_HOST = 3,
    DLPACK_DEVICE_ROCM_HOST = 11,
    DLPACK_DEVICE_CUDA_MANAGED = 13
} dlpack_device_type_t;

typedef struct {
    char *data;
    dlpack_device_type_t device_type;
    int32_t device_id;
    int32_t ndim;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL if the tensor is C-contiguous */
    uint64_t byte_offset;
} dlpack_tensor_t;

typedef struct dlpack_legacy {
    dlpack_tensor_t tensor;
    void *manager_context;
    void (*deleter)(struct dlpack_legacy *self);
} dlpack_legacy_t;

typedef struct dlpack_versioned {
    uint32_t major_version, minor_version;
    void *manager_context;
    void (*deleter)(struct dlpack_versioned *self);
    uint64_t flags;
    dlpack_tensor_t tensor;
} dlpack_versioned_t;

/* The contents of the capsule in Py_buffer.obj. It owns `legacy` or `versioned`. */
typedef struct {
    dlpack_legacy_t *legacy;
    dlpack_versioned_t *versioned;
    bool is_on_gpu;
    Py_ssize_t dimensions[]; /* the shape, and then the strides in bytes */
} import_t;

static void free_import(PyObject *capsule)
{
    import_t *import = PyCapsule_GetPointer(capsule, IMPORT_NAME);
    PyObject *type, *value, *traceback;

    PyErr_Fetch(&type, &value, &traceback); /* a deleter can run Python code */
    if (import->legacy && import->legacy->deleter)
        import->legacy->deleter(import->legacy);
    if (import->versioned && import->versioned->deleter)
        import->versioned->deleter(import->versioned);
    PyErr_Restore(type, value, traceback);
    PyMem_Free(import);
}

bool buffer_is_on_gpu(const Py_buffer *view)
{
    const import_t *import = get_capsule_pointer(view->obj, IMPORT_NAME);
    return import && import->is_on_gpu;
}

bool is_dlpack_object(PyObject *object)
{
    return PyCapsule_CheckExact(object) || PyObject_HasAttrString(object, "__dlpack__");
}

/* A producer that predates DLPack 1.0 raises TypeError for the keywords. */
static PyObject *export_capsule(PyObject *object)
{
    if (PyCapsule_CheckExact(object))
        return Py_NewRef(object);

    PyObject *method = PyObject_GetAttrString(object, "__dlpack__");
    PyObject *args = method ? PyTuple_New(0) : nullptr;
    PyObject *keywords =
        args ? Py_BuildValue("{s(II)sO}", "max_version", DLPACK_MAJOR_VERSION, 0U, "copy", Py_False)
             : nullptr;
    PyObject *capsule = keywords ? PyObject_Call(method, args, keywords) : nullptr;

    if (keywords && !capsule && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear();
        capsule = PyObject_CallNoArgs(method);
    }
    Py_XDECREF(keywords);
    Py_XDECREF(args);
    Py_XDECREF(method);
    return capsule;
}

static bool is_gpu_tensor(const dlpack_tensor_t *tensor)
{
    return tensor->device_type == DLPACK_DEVICE_CUDA ||
           tensor->device_type == DLPACK_DEVICE_CUDA_MANAGED;
}

static bool check_tensor(const dlpack_tensor_t *tensor)
{
    int element_bits = tensor->bits * tensor->lanes;

    if (!is_gpu_tensor(tensor) && tensor->device_type != DLPACK_DEVICE_CPU &&
        tensor->device_type != DLPACK_DEVICE_CUDA_HOST &&
        tensor->device_type != DLPACK_DEVICE_ROCM_HOST)
        return PyErr_Format(PyExc_BufferError,
                            "the DLPack tensor has device type %d; expected host or CUDA memory",
                            tensor->device_type);
    if (tensor->type_code == DLPACK_TYPE_OPAQUE_HANDLE)
        return PyErr_Format(PyExc_TypeError,
                            "the DLPack tensor contains opaque handles, which are pointers");
    if (element_bits == 0 || element_bits % CHAR_BIT)
        return PyErr_Format(PyExc_BufferError,
                            "the DLPack tensor has elements of %d bits; expected whole bytes",
                            element_bits);
    if (tensor->ndim < 0 || tensor->ndim > PyBUF_MAX_NDIM)
        return PyErr_Format(PyExc_BufferError, "the DLPack tensor has ndim %d; expected 0 to %d",
                            tensor->ndim, PyBUF_MAX_NDIM);
    return true;
}

/* Sets all fields of `view` except `obj` and `readonly`. `dimensions` has 2 * ndim elements. */
static bool describe_tensor(const dlpack_tensor_t *tensor, Py_ssize_t *dimensions, Py_buffer *view)
{
    Py_ssize_t item_size = tensor->bits * tensor->lanes / CHAR_BIT;

    *view = (Py_buffer){.buf = tensor->data ? tensor->data + tensor->byte_offset : nullptr,
                        .len = item_size,
                        .itemsize = item_size,
                        .ndim = tensor->ndim,
                        .shape = dimensions,
                        .strides = dimensions + tensor->ndim};
    for (int i = tensor->ndim - 1; i >= 0; i--) {
        view->shape[i] = tensor->shape[i];
        view->strides[i] = view->len;
        if (view->shape[i] < 0 || ckd_mul(&view->len, view->len, view->shape[i]) ||
            (tensor->strides && view->shape[i] > 1 &&
             ckd_mul(&view->strides[i], tensor->strides[i], item_size)))
            return PyErr_Format(
                PyExc_BufferError,
                "the extent or stride of dimension %d of the DLPack tensor is out of range", i);
    }
    return view->buf || view->len == 0 ||
           PyErr_Format(PyExc_BufferError,
                        "the DLPack tensor has %zd bytes and a NULL data pointer", view->len);
}

/* On failure `capsule` is not consumed, so its own destructor calls the deleter. */
static bool import_capsule(PyObject *capsule, Py_buffer *view, int flags)
{
    dlpack_versioned_t *versioned = get_capsule_pointer(capsule, "dltensor_versioned");
    dlpack_legacy_t *legacy = get_capsule_pointer(capsule, "dltensor");

    if (!versioned && !legacy)
        return PyErr_Format(PyExc_TypeError, "%R is not an unused DLPack capsule", capsule);
    if (versioned && versioned->major_version != DLPACK_MAJOR_VERSION)
        return PyErr_Format(PyExc_BufferError,
                            "the DLPack tensor has major version %u; expected %u",
                            versioned->major_version, DLPACK_MAJOR_VERSION);

    /* Writes to a copy would not reach the producer's array. */
    bool is_readonly =
        versioned && (versioned->flags & (DLPACK_FLAG_READ_ONLY | DLPACK_FLAG_IS_COPIED));
    if (is_readonly && (flags & PyBUF_WRITABLE))
        return PyErr_Format(PyExc_BufferError, "the DLPack tensor is not writable: it is %s",
                            versioned->flags & DLPACK_FLAG_READ_ONLY ? "read-only" : "a copy");

    const dlpack_tensor_t *tensor = versioned ? &versioned->tensor : &legacy->tensor;
    if (!check_tensor(tensor))
        return false;
    import_t *import = PyMem_Malloc(sizeof(*import) + sizeof(Py_ssize_t) * 2 * tensor->ndim);
    if (!import)
        return PyErr_NoMemory();
    *import =
        (import_t){.legacy = legacy, .versioned = versioned, .is_on_gpu = is_gpu_tensor(tensor)};

    if (describe_tensor(tensor, import->dimensions, view) &&
        ((flags & PyBUF_STRIDES) == PyBUF_STRIDES || PyBuffer_IsContiguous(view, 'C') ||
         PyErr_Format(PyExc_BufferError, "the DLPack tensor is not C-contiguous")) &&
        (view->obj = PyCapsule_New(import, IMPORT_NAME, free_import))) {
        view->readonly = is_readonly;
        PyCapsule_SetName(capsule, versioned ? "used_dltensor_versioned" : "used_dltensor");
        return true;
    }
    PyMem_Free(import);
    return false;
}

bool dlpack_get_buffer(PyObject *object, Py_buffer *view, int flags)
{
    PyObject *capsule = export_capsule(object), *type, *value, *traceback;
    bool is_imported = capsule && import_capsule(capsule, view, flags);

    PyErr_Fetch(&type, &value, &traceback); /* the capsule's destructor can run Python code */
    Py_XDECREF(capsule);
    PyErr_Restore(type, value, traceback);
    return is_imported;
}
