/* RemoteMemory: puts, gets and atomics on a peer's Memory. */
#include "py_operation.h"

typedef struct {
    child_t child;
    endpoint_t *endpoint;
    ucp_rkey_h rkey;
    key_header_t range;
} remote_t;

PyObject *remote_new(endpoint_t *endpoint, call_t *call)
{
    static const char *const names[] = {"key", nullptr};
    PyObject *value;
    key_header_t *key;

    if (!read_arguments(call, names, 1, 1, &value) || !(key = read_packed_bytes(value)))
        return nullptr;
    remote_t *remote = child_new(&remote_class, endpoint->child.worker);
    bool is_created = remote && endpoint_check_open(endpoint);
    if (is_created) {
        remote->endpoint = (endpoint_t *)Py_NewRef((PyObject *)endpoint);
        remote->range =
            (key_header_t){.address = key->address, .length = Py_MIN(key->length, PY_SSIZE_T_MAX)};
        error_capture_begin();
        is_created = check_status(ucp_ep_rkey_unpack(endpoint->handle, key + 1, &remote->rkey));
    }
    PyMem_Free(key);
    if (!is_created)
        Py_CLEAR(remote);
    return (PyObject *)remote;
}

static void remote_free(remote_t *remote)
{
    PyObject_GC_UnTrack(remote);
    if (remote->rkey && remote->child.worker->generation == fork_generation)
        ucp_rkey_destroy(remote->rkey);
    Py_XDECREF((PyObject *)remote->endpoint);
    child_free(remote);
}

static int remote_traverse(remote_t *remote, visitproc visit, void *arg)
{
    Py_VISIT(remote->endpoint);
    return child_traverse(&remote->child, visit, arg);
}

static Py_ssize_t remote_get_length(remote_t *remote)
{
    return (Py_ssize_t)remote->range.length;
}

/* Like operation_begin, after checking that `length` bytes at `offset` are within the region. */
static bool begin_rma(remote_t *remote, operation_t *op, uint64_t offset, size_t length)
{
    if (offset > remote->range.length || length > remote->range.length - offset) {
        operation_release(op);
        return PyErr_Format(PyExc_ValueError,
                            "%zu bytes at offset %lu do not fit in the %lu remote bytes", length,
                            offset, remote->range.length);
    }
    if (!operation_begin(op, remote->endpoint))
        return false;
    error_capture_begin();
    return true;
}

static PyObject *finish_rma(remote_t *remote, operation_t *op, ucs_status_ptr_t result,
                            uint64_t deadline)
{
    error_capture_end(UCS_PTR_STATUS(result));
    return operation_finish(op, remote->endpoint, result, deadline);
}

static PyObject *post_rma(remote_t *remote, call_t *call, bool is_get)
{
    static const char *const names[] = {"buffer", "offset", nullptr};
    PyObject *values[2];
    uint64_t offset = 0;
    operation_t *op;

    if (!read_arguments(call, names, 1, 2, values) ||
        !read_number(values[1], "the offset", UINT64_MAX, &offset) ||
        !(op = operation_new(remote->child.worker, values[0], is_get ? PyBUF_WRITABLE : 0)) ||
        !begin_rma(remote, op, offset, op->view.len))
        return nullptr;
    uint64_t address = remote->range.address + offset;
    ucs_status_ptr_t result =
        is_get ? ucp_get_nbx(op->ep, op->data, op->count, address, remote->rkey, &op->param)
               : ucp_put_nbx(op->ep, op->data, op->count, address, remote->rkey, &op->param);
    return finish_rma(remote, op, result, call->deadline);
}

static PyObject *remote_put(remote_t *remote, call_t *call)
{
    return post_rma(remote, call, false);
}

static PyObject *remote_get(remote_t *remote, call_t *call)
{
    return post_rma(remote, call, true);
}

typedef union {
    uint32_t word32;
    uint64_t word64;
} word_t;

/* Parses `value` as a signed or unsigned integer of `size` bytes. */
static bool read_word(PyObject *value, uint64_t size, word_t *word)
{
    uint64_t max = size == 4 ? UINT32_MAX : UINT64_MAX, number = 0;
    int overflow;

    long signed_number = PyLong_AsLongAndOverflow(value, &overflow);
    if (signed_number == -1 && PyErr_Occurred())
        return false;
    if (!overflow && signed_number < 0 && ~(uint64_t)signed_number <= max / 2)
        number = signed_number;
    else if (!read_number(value, "the value, as unsigned,", max, &number))
        return false;
    *word = size == 4 ? (word_t){.word32 = number} : (word_t){.word64 = number};
    return true;
}

/* `replacement` is the new value of a compare-and-swap, and otherwise NULL. */
static PyObject *post_atomic(remote_t *remote, ucp_atomic_op_t opcode, PyObject *offset_value,
                             PyObject *operand_value, PyObject *replacement, PyObject *size_value,
                             uint64_t deadline)
{
    uint64_t offset = 0, size = 8;
    word_t operand, reply = {.word64 = 0};
    operation_t *op;

    if (!read_number(size_value, "the size", UINT64_MAX, &size))
        return nullptr;
    if (size != 4 && size != 8)
        return PyErr_Format(PyExc_ValueError, "the size is %lu; expected 4 or 8", size);
    if (!read_number(offset_value, "the offset", UINT64_MAX, &offset) ||
        !read_word(operand_value, size, &operand) ||
        (replacement && !read_word(replacement, size, &reply)) ||
        !(op = operation_new(remote->child.worker, nullptr, 0)) ||
        !begin_rma(remote, op, offset, size))
        return nullptr;

    op->result_type = size == 4 ? RESULT_UINT32 : RESULT_UINT64;
    op->word64 = reply.word64;
    op->param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    op->param.datatype = ucp_dt_make_contig(size);
    op->param.reply_buffer = &op->word64;
    ucs_status_ptr_t result = ucp_atomic_op_nbx(
        op->ep, opcode, &operand, 1, remote->range.address + offset, remote->rkey, &op->param);
    return finish_rma(remote, op, result, deadline);
}

static PyObject *remote_atomic(remote_t *remote, call_t *call)
{
    static const char *const names[] = {"op", "offset", "value", "size", nullptr};
    static const char *const opcodes[UCP_ATOMIC_OP_LAST] = {[UCP_ATOMIC_OP_ADD] = "add",
                                                            [UCP_ATOMIC_OP_SWAP] = "swap",
                                                            [UCP_ATOMIC_OP_AND] = "and",
                                                            [UCP_ATOMIC_OP_OR] = "or",
                                                            [UCP_ATOMIC_OP_XOR] = "xor"};
    PyObject *values[4];

    if (!read_arguments(call, names, 3, 4, values))
        return nullptr;
    for (int opcode = 0; opcode < UCP_ATOMIC_OP_LAST && PyUnicode_Check(values[0]); opcode++) {
        if (opcodes[opcode] && PyUnicode_CompareWithASCIIString(values[0], opcodes[opcode]) == 0)
            return post_atomic(remote, opcode, values[1], values[2], nullptr, values[3],
                               call->deadline);
    }
    return PyErr_Format(PyExc_ValueError, "op is %R; use 'add', 'swap', 'and', 'or' or 'xor'",
                        values[0]);
}

static PyObject *remote_compare_swap(remote_t *remote, call_t *call)
{
    static const char *const names[] = {"offset", "expected", "value", "size", nullptr};
    PyObject *values[4];

    if (!read_arguments(call, names, 3, 4, values))
        return nullptr;
    return post_atomic(remote, UCP_ATOMIC_OP_CSWAP, values[0], values[1], values[2], values[3],
                       call->deadline);
}

DEFINE_OPERATION(put, remote_put)
DEFINE_OPERATION(get, remote_get)
DEFINE_OPERATION(atomic, remote_atomic)
DEFINE_OPERATION(compare_swap, remote_compare_swap)

static PyMethodDef methods[] = {
    OPERATION(put, "buffer, offset=0",
              "Write the buffer at offset. Return when it is reusable; flush() confirms delivery."),
    OPERATION(get, "buffer, offset=0", "Fill the buffer from the remote memory at offset."),
    OPERATION(
        atomic, "op, offset, value, size=8",
        "Apply 'add', 'swap', 'and', 'or' or 'xor' to a word; return the old value, unsigned."),
    OPERATION(compare_swap, "offset, expected, value, size=8",
              "Store the value if the word is as expected; return the old value, unsigned."),
    {},
};

static PyType_Slot slots[] = {
    {.slot = Py_tp_doc, .pfunc = "A peer's Memory, accessed through one endpoint."},
    {.slot = Py_tp_methods, .pfunc = methods},
    {.slot = Py_sq_length, .pfunc = remote_get_length},
    {.slot = Py_tp_traverse, .pfunc = remote_traverse},
    {.slot = Py_tp_dealloc, .pfunc = remote_free},
    {},
};

class_t remote_class = {.spec = {.name = "ferrule.RemoteMemory",
                                 .basicsize = sizeof(remote_t),
                                 .flags = CHILD_FLAGS,
                                 .slots = slots}};
