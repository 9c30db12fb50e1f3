/* The atomic operations that UCP supports, on arrays of 4- and 8-byte elements. */
#include "fer_op.h"

typedef struct {
    const struct fi_ioc *entries;
    void **desc;
    size_t count;
} array_t;

/* The arguments that fetching and comparing calls have in addition to the operands. */
typedef struct {
    array_t results, compares;
    uint64_t atomic_class; /* 0, FI_FETCH_ATOMIC or FI_COMPARE_ATOMIC */
} fetch_args_t;

static size_t get_element_size(enum fi_datatype datatype)
{
    switch (datatype) {
    case FI_INT32:
    case FI_UINT32:
    case FI_FLOAT:
        return sizeof(uint32_t);
    case FI_INT64:
    case FI_UINT64:
    case FI_DOUBLE:
    case FI_FLOAT_COMPLEX:
        return sizeof(uint64_t);
    default:
        return 0;
    }
}

/* Returns UCP_ATOMIC_OP_LAST if UCP does not support `op` on `datatype`. A read is an OR with 0. */
static ucp_atomic_op_t get_ucp_opcode(enum fi_datatype datatype, enum fi_op op,
                                      uint64_t atomic_class)
{
    bool is_integer = datatype <= FI_UINT64;

    if (!get_element_size(datatype) || (atomic_class == FI_COMPARE_ATOMIC) != (op == FI_CSWAP) ||
        (op == FI_ATOMIC_READ && !atomic_class) ||
        (!is_integer && op != FI_ATOMIC_READ && op != FI_ATOMIC_WRITE))
        return UCP_ATOMIC_OP_LAST;
    switch (op) {
    case FI_SUM:
        return UCP_ATOMIC_OP_ADD;
    case FI_BOR:
    case FI_ATOMIC_READ:
        return UCP_ATOMIC_OP_OR;
    case FI_BAND:
        return UCP_ATOMIC_OP_AND;
    case FI_BXOR:
        return UCP_ATOMIC_OP_XOR;
    case FI_ATOMIC_WRITE:
        return UCP_ATOMIC_OP_SWAP;
    case FI_CSWAP:
        return UCP_ATOMIC_OP_CSWAP;
    default:
        return UCP_ATOMIC_OP_LAST;
    }
}

static int validate_atomic(enum fi_datatype datatype, enum fi_op op, uint64_t atomic_class,
                           size_t *count_p)
{
    if (get_ucp_opcode(datatype, op, atomic_class) == UCP_ATOMIC_OP_LAST)
        return -FI_EOPNOTSUPP;
    *count_p = FER_MAX_ATOMIC_COUNT;
    return 0;
}

int fer_query_atomic(struct fid_domain *, enum fi_datatype datatype, enum fi_op op,
                     struct fi_atomic_attr *attr, uint64_t flags)
{
    if (flags && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC)
        return (flags & FI_TAGGED) ? -FI_EOPNOTSUPP : -FI_EBADFLAGS;
    attr->size = get_element_size(datatype);
    return validate_atomic(datatype, op, flags, &attr->count);
}

static size_t count_elements(array_t array)
{
    size_t count = 0;

    for (size_t i = 0; i < array.count; i++) {
        if (ckd_add(&count, count, array.entries[i].count))
            return SIZE_MAX;
    }
    return count;
}

/* Describes the first `count` elements of `array` in `buffers`. Returns the number of buffers. */
static size_t list_buffers(array_t array, size_t count, size_t size, struct iovec *buffers)
{
    size_t buffer_count = 0;

    for (; count > 0 && buffer_count < array.count; buffer_count++) {
        size_t element_count = ucs_min(count, array.entries[buffer_count].count);
        buffers[buffer_count] = (struct iovec){.iov_base = array.entries[buffer_count].addr,
                                               .iov_len = element_count * size};
        count -= element_count;
    }
    return buffer_count;
}

static ucs_status_t gather_elements(const fer_domain_t *domain, array_t array, size_t count,
                                    size_t size, char *target)
{
    struct iovec buffers[FER_IOV_LIMIT];
    size_t buffer_count = list_buffers(array, count, size, buffers);

    return fer_gather_buffers(
        domain, (fer_buffers_t){.iov = buffers, .desc = array.desc, .count = buffer_count}, target);
}

/* Copies the operands of `msg` to `ucp_operands`. For compare-and-swap, UCP's operand is the
 * compare value, and the reply buffer, `op->copy`, supplies the new value. */
static ucs_status_t read_operands(const fer_op_t *op, const struct fi_msg_atomic *msg,
                                  array_t compares, size_t count, char *ucp_operands)
{
    const fer_domain_t *domain = op->ep->domain;
    array_t operands = {.entries = msg->msg_iov, .desc = msg->desc, .count = msg->iov_count};
    size_t size = get_element_size(msg->datatype);

    if (msg->op == FI_ATOMIC_READ) {
        memset(ucp_operands, 0, count * size);
        return UCS_OK;
    }
    if (msg->op != FI_CSWAP)
        return gather_elements(domain, operands, count, size, ucp_operands);
    return ucs_first_error(gather_elements(domain, operands, count, size, op->copy),
                           gather_elements(domain, compares, count, size, ucp_operands));
}

/* Every element uses a fetching atomic, even if the caller requests no result, because the reply is
 * what confirms remote completion. */
static void post_elements(fer_op_t *op, ucp_ep_h peer, const struct fi_msg_atomic *msg,
                          const fetch_args_t *fetch_args, size_t count, const char *ucp_operands)
{
    size_t size = get_element_size(msg->datatype);
    ucp_request_param_t param;

    op->result_count =
        fetch_args->atomic_class ? list_buffers(fetch_args->results, count, size, op->results) : 0;
    op->results_on_gpu =
        fer_is_on_gpu(op->ep->domain, fetch_args->results.desc, fetch_args->results.count);
    op->part_count += count;
    fer_op_init_param(op, &param);
    param.op_attr_mask |=
        UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    param.datatype = ucp_dt_make_contig(size);
    param.memory_type = UCS_MEMORY_TYPE_HOST;
    for (size_t offset = 0; offset < count * size; offset += size) {
        param.reply_buffer = (char *)op->copy + offset;
        fer_op_handle_post_result(
            op, ucp_atomic_op_nbx(
                    peer, get_ucp_opcode(msg->datatype, msg->op, fetch_args->atomic_class),
                    ucp_operands + offset, 1, msg->rma_iov->addr + offset, op->rkey, &param));
    }
}

static ssize_t post_atomic(struct fid_ep *fid, const struct fi_msg_atomic *msg,
                           fetch_args_t fetch_args, uint64_t flags)
{
    fer_ep_t *ep = fer_fid_to_ep(fid);
    size_t count = count_elements(
        msg->op == FI_ATOMIC_READ
            ? fetch_args.results
            : (array_t){.entries = msg->msg_iov, .desc = msg->desc, .count = msg->iov_count});
    alignas(uint64_t) char ucp_operands[FER_MAX_ATOMIC_COUNT * sizeof(uint64_t)];
    size_t limit, inject_length;
    ucp_ep_h peer;
    fer_op_t *op;

    int error = fer_check_transmit(ep, (fer_buffers_t){}, flags, &inject_length);
    if (error || (error = validate_atomic(msg->datatype, msg->op, fetch_args.atomic_class, &limit)))
        return error;
    if (ucs_max(msg->iov_count, ucs_max(fetch_args.results.count, fetch_args.compares.count)) >
        FER_IOV_LIMIT)
        return fer_fail(
            FI_EINVAL,
            "iov_count %zu, result_count %zu or compare_count %zu exceeds iov_limit %zu\n",
            msg->iov_count, fetch_args.results.count, fetch_args.compares.count, FER_IOV_LIMIT);
    if (count > limit)
        return fer_fail(FI_EMSGSIZE, "the element count %zu exceeds the limit %zu\n", count, limit);
    if (msg->rma_iov_count != 1 || msg->rma_iov->count < count ||
        (fetch_args.atomic_class && count_elements(fetch_args.results) < count) ||
        (msg->op == FI_CSWAP && count_elements(fetch_args.compares) < count))
        return fer_fail(FI_EINVAL,
                        "rma_iov_count is %zu, expected 1, or the remote, result or compare array "
                        "has fewer than %zu elements\n",
                        msg->rma_iov_count, count);

    struct fi_rma_iov range = {.addr = msg->rma_iov->addr,
                               .len = count * get_element_size(msg->datatype),
                               .key = msg->rma_iov->key};
    error = fer_rma_op_create(
        ep, fetch_args.atomic_class ? FER_READ : FER_WRITE, FI_ATOMIC, flags,
        &(struct fi_msg_rma){
            .addr = msg->addr, .rma_iov = &range, .rma_iov_count = 1, .context = msg->context},
        range.len, &peer, &op);
    if (error)
        return error;
    op->status = read_operands(op, msg, fetch_args.compares, count, ucp_operands);
    if (fer_op_abort_on_error(op))
        return 0;
    post_elements(op, peer, msg, &fetch_args, count, ucp_operands);
    if (flags & FI_REMOTE_CQ_DATA)
        fer_rma_send_cq_data(op, peer, &range, msg->data);
    fer_op_complete_part(op, UCS_OK);
    return 0;
}

/* For the calls that have no fi_msg_atomic argument. */
static ssize_t post_atomic_array(struct fid_ep *fid, array_t operands, fi_addr_t target,
                                 uint64_t address, uint64_t key, enum fi_datatype datatype,
                                 enum fi_op op, void *context, fetch_args_t fetch_args,
                                 uint64_t flags)
{
    struct fi_rma_ioc range = {.addr = address, .count = SIZE_MAX, .key = key};
    return post_atomic(fid,
                       &(struct fi_msg_atomic){.msg_iov = operands.entries,
                                               .desc = operands.desc,
                                               .iov_count = operands.count,
                                               .addr = target,
                                               .rma_iov = &range,
                                               .rma_iov_count = 1,
                                               .datatype = datatype,
                                               .op = op,
                                               .context = context},
                       fetch_args, flags);
}

static ssize_t atomic_writemsg(struct fid_ep *fid, const struct fi_msg_atomic *msg, uint64_t flags)
{
    return post_atomic(fid, msg, (fetch_args_t){}, flags);
}

static ssize_t atomic_writev(struct fid_ep *fid, const struct fi_ioc *iov, void **desc,
                             size_t count, fi_addr_t target, uint64_t address, uint64_t key,
                             enum fi_datatype datatype, enum fi_op op, void *context)
{
    return post_atomic_array(fid, (array_t){.entries = iov, .desc = desc, .count = count}, target,
                             address, key, datatype, op, context, (fetch_args_t){},
                             fer_fid_to_ep(fid)->tx.op_flags);
}

static ssize_t atomic_write(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                            fi_addr_t target, uint64_t address, uint64_t key,
                            enum fi_datatype datatype, enum fi_op op, void *context)
{
    return atomic_writev(fid, &(struct fi_ioc){.addr = (void *)buffer, .count = count}, &desc, 1,
                         target, address, key, datatype, op, context);
}

static ssize_t atomic_inject(struct fid_ep *fid, const void *buffer, size_t count, fi_addr_t target,
                             uint64_t address, uint64_t key, enum fi_datatype datatype,
                             enum fi_op op)
{
    return post_atomic_array(
        fid,
        (array_t){.entries = &(struct fi_ioc){.addr = (void *)buffer, .count = count},
                  .desc = nullptr,
                  .count = 1},
        target, address, key, datatype, op, nullptr, (fetch_args_t){}, FER_NO_COMPLETION);
}

static ssize_t atomic_readwritemsg(struct fid_ep *fid, const struct fi_msg_atomic *msg,
                                   struct fi_ioc *results, void **result_desc, size_t result_count,
                                   uint64_t flags)
{
    return post_atomic(
        fid, msg,
        (fetch_args_t){.results = {.entries = results, .desc = result_desc, .count = result_count},
                       .atomic_class = FI_FETCH_ATOMIC},
        flags);
}

static ssize_t atomic_readwritev(struct fid_ep *fid, const struct fi_ioc *iov, void **desc,
                                 size_t count, struct fi_ioc *results, void **result_desc,
                                 size_t result_count, fi_addr_t target, uint64_t address,
                                 uint64_t key, enum fi_datatype datatype, enum fi_op op,
                                 void *context)
{
    return post_atomic_array(
        fid, (array_t){.entries = iov, .desc = desc, .count = count}, target, address, key,
        datatype, op, context,
        (fetch_args_t){.results = {.entries = results, .desc = result_desc, .count = result_count},
                       .atomic_class = FI_FETCH_ATOMIC},
        fer_fid_to_ep(fid)->tx.op_flags);
}

static ssize_t atomic_readwrite(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                                void *result, void *result_desc, fi_addr_t target, uint64_t address,
                                uint64_t key, enum fi_datatype datatype, enum fi_op op,
                                void *context)
{
    return atomic_readwritev(fid, &(struct fi_ioc){.addr = (void *)buffer, .count = count}, &desc,
                             1, &(struct fi_ioc){.addr = result, .count = count}, &result_desc, 1,
                             target, address, key, datatype, op, context);
}

static ssize_t atomic_compwritemsg(struct fid_ep *fid, const struct fi_msg_atomic *msg,
                                   const struct fi_ioc *compares, void **compare_desc,
                                   size_t compare_count, struct fi_ioc *results, void **result_desc,
                                   size_t result_count, uint64_t flags)
{
    return post_atomic(
        fid, msg,
        (fetch_args_t){
            .results = {.entries = results, .desc = result_desc, .count = result_count},
            .compares = {.entries = compares, .desc = compare_desc, .count = compare_count},
            .atomic_class = FI_COMPARE_ATOMIC},
        flags);
}

static ssize_t atomic_compwritev(struct fid_ep *fid, const struct fi_ioc *iov, void **desc,
                                 size_t count, const struct fi_ioc *compares, void **compare_desc,
                                 size_t compare_count, struct fi_ioc *results, void **result_desc,
                                 size_t result_count, fi_addr_t target, uint64_t address,
                                 uint64_t key, enum fi_datatype datatype, enum fi_op op,
                                 void *context)
{
    return post_atomic_array(
        fid, (array_t){.entries = iov, .desc = desc, .count = count}, target, address, key,
        datatype, op, context,
        (fetch_args_t){
            .results = {.entries = results, .desc = result_desc, .count = result_count},
            .compares = {.entries = compares, .desc = compare_desc, .count = compare_count},
            .atomic_class = FI_COMPARE_ATOMIC},
        fer_fid_to_ep(fid)->tx.op_flags);
}

static ssize_t atomic_compwrite(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                                const void *expected, void *compare_desc, void *result,
                                void *result_desc, fi_addr_t target, uint64_t address, uint64_t key,
                                enum fi_datatype datatype, enum fi_op op, void *context)
{
    return atomic_compwritev(fid, &(struct fi_ioc){.addr = (void *)buffer, .count = count}, &desc,
                             1, &(struct fi_ioc){.addr = (void *)expected, .count = count},
                             &compare_desc, 1, &(struct fi_ioc){.addr = result, .count = count},
                             &result_desc, 1, target, address, key, datatype, op, context);
}

static int validate_write(struct fid_ep *, enum fi_datatype datatype, enum fi_op op,
                          size_t *count_p)
{
    return validate_atomic(datatype, op, 0, count_p);
}

static int validate_readwrite(struct fid_ep *, enum fi_datatype datatype, enum fi_op op,
                              size_t *count_p)
{
    return validate_atomic(datatype, op, FI_FETCH_ATOMIC, count_p);
}

static int validate_compwrite(struct fid_ep *, enum fi_datatype datatype, enum fi_op op,
                              size_t *count_p)
{
    return validate_atomic(datatype, op, FI_COMPARE_ATOMIC, count_p);
}

struct fi_ops_atomic fer_atomic_ops = {.size = sizeof(fer_atomic_ops),
                                       .write = atomic_write,
                                       .writev = atomic_writev,
                                       .writemsg = atomic_writemsg,
                                       .inject = atomic_inject,
                                       .readwrite = atomic_readwrite,
                                       .readwritev = atomic_readwritev,
                                       .readwritemsg = atomic_readwritemsg,
                                       .compwrite = atomic_compwrite,
                                       .compwritev = atomic_compwritev,
                                       .compwritemsg = atomic_compwritemsg,
                                       .writevalid = validate_write,
                                       .readwritevalid = validate_readwrite,
                                       .compwritevalid = validate_compwrite};
