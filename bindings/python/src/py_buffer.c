/* Describes any buffer as a UCP datatype, without a copy. The byte order is that of tobytes(). */
#include "py_operation.h"

#include <stdckdint.h>

static const char LIST_NAME[] = "ferrule.buffer_list";

/* The contents of the capsule in the `view.obj` of an operation that uses the IOV datatype. */
typedef struct {
    ucp_dt_iov_t *segments;
    Py_ssize_t view_count;
    Py_buffer views[];
} buffer_list_t;

static ucp_datatype_t generic_datatype;

/* Sets *row_size_p to the size of the contiguous trailing dimensions, a row. Returns the number of
 * remaining dimensions. */
static int split_rows(const Py_buffer *view, size_t *row_size_p)
{
    Py_ssize_t row_size = view->itemsize;
    int outer_ndim = view->ndim;

    if (!view->strides || view->len == 0) {
        *row_size_p = view->len;
        return 0;
    }
    while (outer_ndim > 0 &&
           (view->strides[outer_ndim - 1] == row_size || view->shape[outer_ndim - 1] == 1))
        row_size *= view->shape[--outer_ndim];
    *row_size_p = row_size;
    return outer_ndim;
}

static char *find_row(const Py_buffer *view, int outer_ndim, size_t row_index)
{
    char *start = view->buf;

    while (outer_ndim-- > 0) {
        start += (Py_ssize_t)(row_index % view->shape[outer_ndim]) * view->strides[outer_ndim];
        row_index /= view->shape[outer_ndim];
    }
    return start;
}

static inline void copy_strided_inline(size_t row_size, size_t count, char *dest,
                                       Py_ssize_t dest_stride, const char *source,
                                       Py_ssize_t source_stride)
{
    for (; count > 0; count--, dest += dest_stride, source += source_stride)
        memcpy(dest, source, row_size);
}

/* A row is often one element, so the common values of `row_size` get constant-size copies. */
static void copy_strided(size_t row_size, size_t count, char *dest, Py_ssize_t dest_stride,
                         const char *source, Py_ssize_t source_stride)
{
    switch (row_size) {
    case 1:
        return copy_strided_inline(1, count, dest, dest_stride, source, source_stride);
    case 2:
        return copy_strided_inline(2, count, dest, dest_stride, source, source_stride);
    case 4:
        return copy_strided_inline(4, count, dest, dest_stride, source, source_stride);
    case 8:
        return copy_strided_inline(8, count, dest, dest_stride, source, source_stride);
    case 16:
        return copy_strided_inline(16, count, dest, dest_stride, source, source_stride);
    default:
        return copy_strided_inline(row_size, count, dest, dest_stride, source, source_stride);
    }
}

/* Each iteration copies part of one row, or whole rows up to the end of their dimension. */
static void copy_rows(const Py_buffer *view, size_t offset, char *packed, size_t length,
                      bool is_pack)
{
    size_t row_size;
    int outer_ndim = split_rows(view, &row_size);
    Py_ssize_t extent = view->shape[outer_ndim - 1], stride = view->strides[outer_ndim - 1];

    for (size_t end = offset + length; offset < end;) {
        size_t row_index = offset / row_size, row_offset = offset % row_size,
               copy_size = Py_MIN(row_size - row_offset, end - offset);
        size_t count = copy_size < row_size
                           ? 1
                           : Py_MIN(extent - row_index % extent, (end - offset) / row_size);
        char *start = find_row(view, outer_ndim, row_index) + row_offset;
        if (is_pack)
            copy_strided(copy_size, count, packed, (Py_ssize_t)copy_size, start, stride);
        else
            copy_strided(copy_size, count, start, stride, packed, (Py_ssize_t)copy_size);
        packed += copy_size * count;
        offset += copy_size * count;
    }
}

static void copy_segments(const ucp_dt_iov_t *segment, size_t offset, char *packed, size_t length,
                          bool is_pack)
{
    for (; length > 0; segment++) {
        size_t start = Py_MIN(offset, segment->length),
               copy_size = Py_MIN(segment->length - start, length);
        char *address = (char *)segment->buffer + start;
        memcpy(is_pack ? packed : address, is_pack ? address : packed, copy_size);
        offset -= start;
        packed += copy_size;
        length -= copy_size;
    }
}

/* Copies between `packed` and the host buffer of an `operation` that has a datatype. */
static void copy_noncontiguous(const operation_t *operation, size_t offset, char *packed,
                               size_t length, bool is_pack)
{
    if (operation->segments)
        copy_segments(operation->segments, offset, packed, length, is_pack);
    else
        copy_rows(&operation->view, offset, packed, length, is_pack);
}

static void *start_pack(void *, const void *operation, size_t)
{
    return (void *)operation;
}

static void *start_unpack(void *, void *operation, size_t)
{
    return operation;
}

static size_t get_packed_size(void *state)
{
    const operation_t *operation = state;
    return operation->view.len - operation->prefix_length;
}

static size_t pack_rows(void *operation, size_t offset, void *packed, size_t max_length)
{
    size_t length = Py_MIN(max_length, get_packed_size(operation) - offset);
    copy_noncontiguous(operation, offset, packed, length, true);
    return length;
}

static ucs_status_t unpack_rows(void *state, size_t offset, const void *packed, size_t length)
{
    const operation_t *operation = state;
    copy_noncontiguous(operation, operation->prefix_length + offset, (char *)packed, length, false);
    return UCS_OK;
}

static void finish_packing(void *) {}

int buffers_init(void)
{
    static const ucp_generic_dt_ops_t ops = {.start_pack = start_pack,
                                             .start_unpack = start_unpack,
                                             .packed_size = get_packed_size,
                                             .pack = pack_rows,
                                             .unpack = unpack_rows,
                                             .finish = finish_packing};
    return check_status(ucp_dt_create_generic(&ops, nullptr, &generic_datatype)) ? 0 : -1;
}

static void use_generic_datatype(operation_t *operation)
{
    operation->param.datatype = generic_datatype;
    operation->data = operation;
    operation->count = 1;
}

/* Returns false if `operation->view` is neither contiguous nor a strided datatype. */
static bool describe_rows(operation_t *operation)
{
    const size_t max_row_size = 1UL << 27,
                 max_stride = 1UL << 34; /* limits of ucpx_dt_make_strided */
    Py_buffer *view = &operation->view;
    size_t row_size;
    int outer_ndim = split_rows(view, &row_size);

    if (outer_ndim == 0)
        return true;
    operation->param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    operation->segments = nullptr;
    operation->count = view->shape[0];
    size_t stride = view->strides[0];
    return outer_ndim == 1 && row_size < max_row_size && stride >= row_size &&
           stride < max_stride &&
           ucpx_dt_make_strided(row_size, stride, &operation->param.datatype) == UCS_OK;
}

void operation_copy_out(const operation_t *operation, char *bytes, size_t length)
{
    if (operation->param.op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE)
        copy_noncontiguous(operation, 0, bytes, length, true);
    else
        memcpy(bytes, (char *)operation->data - operation->prefix_length, length);
}

void operation_set_prefix(operation_t *operation, char *bytes, size_t length)
{
    operation->prefix_length = length;
    if (operation->param.op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE) {
        copy_noncontiguous(operation, 0, bytes, length, false);
        use_generic_datatype(operation);
    } else {
        operation->data = (char *)memcpy(operation->data, bytes, length) + length;
        operation->count -= length;
    }
}

/* Returns true if `format` has a pointer that its exporter dereferences: an object (O), a string
 * (z, or Z with no floating-point code), a typed pointer (&) or a function (X). A void pointer (P)
 * is only a number. Field names are enclosed in colons. */
static bool has_pointer_code(const char *format)
{
    for (bool in_name = false; format && *format; format++) {
        in_name ^= *format == ':';
        if (!in_name &&
            (strchr("Oz&X", *format) || (*format == 'Z' && !strspn(format + 1, "efdg"))))
            return true;
    }
    return false;
}

/* Returns the truth of object.dtype.hasobject, or `fallback` if there is no such attribute. */
static bool has_object_dtype(PyObject *object, bool fallback)
{
    PyObject *dtype = PyObject_GetAttrString(object, "dtype");
    PyObject *flag = dtype ? PyObject_GetAttrString(dtype, "hasobject") : nullptr;
    bool has_object = flag ? flag != Py_False : fallback;

    PyErr_Clear();
    Py_XDECREF(flag);
    Py_XDECREF(dtype);
    return has_object;
}

/* The buffer protocol has priority over DLPack. If it fails only for `flags`, its error stands,
 * because a legacy DLPack capsule cannot mark the same memory as read-only. Keeps the exception of
 * the failed export if it returns false. */
static bool should_use_dlpack(PyObject *object)
{
    PyObject *type, *value, *traceback;
    Py_buffer view;

    PyErr_Fetch(&type, &value, &traceback);
    bool uses_dlpack = is_dlpack_object(object);
    if (uses_dlpack && PyObject_GetBuffer(object, &view, PyBUF_STRIDES) == 0) {
        PyBuffer_Release(&view);
        uses_dlpack = false;
    }
    PyErr_Restore(type, value, traceback);
    if (uses_dlpack)
        PyErr_Clear();
    return uses_dlpack;
}

/* Without a driver, the library would access GPU memory with the CPU. The query loads the driver.
 * Releases `view` on failure. */
static bool check_gpu_driver(const worker_t *worker, Py_buffer *view)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};

    if (!buffer_is_on_gpu(view) || (ucp_context_query(worker->context, &attr) == UCS_OK &&
                                    (attr.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA))))
        return true;
    PyBuffer_Release(view);
    return PyErr_Format(
        PyExc_BufferError,
        "the DLPack tensor is in CUDA memory, which needs a driver for CUDA 12.1 or later");
}

/* NumPy exports no format for a dtype with times or variable-length strings, and a view of some
 * fields of a structure describes the other fields as padding. Both cases need the dtype check. */
bool buffer_get(const worker_t *worker, PyObject *object, Py_buffer *view, int flags)
{
    bool has_format = PyObject_GetBuffer(object, view, flags | PyBUF_FORMAT) == 0;
    if (!has_format) {
        PyErr_Clear();
        if (PyObject_GetBuffer(object, view, flags) < 0)
            return should_use_dlpack(object) && dlpack_get_buffer(object, view, flags) &&
                   check_gpu_driver(worker, view);
    }
    bool needs_dtype = !has_format || (view->format && view->format[0] == 'T');
    if (!has_pointer_code(view->format) && !(needs_dtype && has_object_dtype(object, !has_format)))
        return true;
    PyBuffer_Release(view);
    return PyErr_Format(PyExc_TypeError, "the buffer contains pointers or references to Python "
                                         "objects; pickle the values instead");
}

static void free_list(PyObject *capsule)
{
    buffer_list_t *list = PyCapsule_GetPointer(capsule, LIST_NAME);

    for (Py_ssize_t i = 0; i < list->view_count; i++)
        PyBuffer_Release(&list->views[i]);
    PyMem_Free(list->segments);
    PyMem_Free(list);
}

/* Makes an empty list for `capacity` views, which `view->obj` owns. */
static buffer_list_t *create_list(Py_buffer *view, Py_ssize_t capacity)
{
    buffer_list_t *list = PyMem_Calloc(1, sizeof(*list) + capacity * sizeof(Py_buffer));
    if (!list)
        return (buffer_list_t *)PyErr_NoMemory();

    *view = (Py_buffer){.obj = PyCapsule_New(list, LIST_NAME, free_list)};
    if (view->obj)
        return list;
    PyMem_Free(list);
    return nullptr;
}

int buffer_traverse(const Py_buffer *view, visitproc visit, void *arg)
{
    const buffer_list_t *list = get_capsule_pointer(view->obj, LIST_NAME);

    if (!list)
        Py_VISIT(view->obj);
    for (Py_ssize_t i = 0; list && i < list->view_count; i++)
        Py_VISIT(list->views[i].obj);
    return 0;
}

/* Stores a segment for each row of `view`, unless `segments` is NULL. Returns the row count. */
static size_t list_rows(const Py_buffer *view, ucp_dt_iov_t *segments)
{
    size_t row_size;
    int outer_ndim = split_rows(view, &row_size);
    size_t row_count = row_size ? view->len / row_size : 0;

    for (size_t i = 0; segments && i < row_count; i++)
        segments[i] = (ucp_dt_iov_t){.buffer = find_row(view, outer_ndim, i), .length = row_size};
    return row_count;
}

static void set_gpu_memory_type(operation_t *operation)
{
    operation->param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    operation->param.memory_type = UCS_MEMORY_TYPE_CUDA;
}

static bool use_iov_datatype(operation_t *operation, buffer_list_t *list)
{
    size_t segment_count = 0;

    for (Py_ssize_t i = 0; i < list->view_count; i++) {
        if (ckd_add(&operation->view.len, operation->view.len, list->views[i].len))
            return PyErr_Format(PyExc_OverflowError,
                                "the total length of the buffers exceeds sys.maxsize");
        segment_count += list_rows(&list->views[i], nullptr);
        if (buffer_is_on_gpu(&list->views[i]))
            set_gpu_memory_type(operation);
    }
    if (!(list->segments = PyMem_Calloc(segment_count, sizeof(*list->segments))))
        return PyErr_NoMemory();
    operation->count = 0;
    for (Py_ssize_t i = 0; i < list->view_count; i++)
        operation->count += list_rows(&list->views[i], list->segments + operation->count);
    operation->data = operation->segments = list->segments;
    operation->param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    operation->param.datatype = ucp_dt_make_iov();
    return true;
}

static bool export_list(operation_t *operation, PyObject *object, int flags)
{
    PyObject *items = PySequence_Tuple(object); /* an export can run code that modifies `object` */
    if (!items)
        return false;

    Py_ssize_t item_count = PyTuple_Size(items);
    buffer_list_t *list = create_list(&operation->view, item_count);
    while (list && list->view_count < item_count &&
           buffer_get(operation->worker, PyTuple_GetItem(items, list->view_count),
                      &list->views[list->view_count], flags))
        list->view_count++;
    Py_DECREF(items);
    return list && list->view_count == item_count && use_iov_datatype(operation, list);
}

/* The callbacks of the generic datatype cannot access GPU memory, so its rows become an IOV. */
static bool convert_to_list(operation_t *operation)
{
    Py_buffer view = operation->view;

    operation->view.obj = nullptr;
    buffer_list_t *list = create_list(&operation->view, 1);
    if (!list) {
        PyBuffer_Release(&view);
        return false;
    }
    list->views[list->view_count++] = view;
    return use_iov_datatype(operation, list);
}

bool operation_export_buffer(operation_t *operation, PyObject *object, int flags)
{
    Py_buffer *view = &operation->view;

    flags |= PyBUF_STRIDES;
    if (PyType_GetFlags(Py_TYPE(object)) & (Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS))
        return export_list(operation, object, flags);
    if (!buffer_get(operation->worker, object, view, flags))
        return false;
    operation->data = view->buf;
    operation->count = view->len;
    if (buffer_is_on_gpu(view)) {
        set_gpu_memory_type(operation);
        return describe_rows(operation) || convert_to_list(operation);
    }
    if (!describe_rows(operation))
        use_generic_datatype(operation);
    return true;
}
