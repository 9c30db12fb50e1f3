/* The calls for puts, gets and atomics. Each checks its key, and then accesses mapped memory with
 * the CPU, or else uses RDMA if the connection has it, or else software RMA. */
#include <ucs/debug/log.h>
#include <uct/iface/iface_ep.h>

/* Logs why `rkey` does not allow `access` to `length` bytes at `address`, and returns the error. */
[[gnu::cold]] static UCS_F_NOINLINE ucs_status_t reject_access(const uct_base_ep_t *ep,
                                                               uct_rkey_t rkey, uint64_t address,
                                                               size_t length, unsigned access)
{
    return uct_key_check(uct_key_is_given(rkey) ? uct_get_key(rkey) : nullptr, ep->name, address,
                         length, access);
}

static ucs_status_t reject_length(const char *caller, size_t length)
{
    return ucs_fail(UCS_ERR_INVALID_PARAM, "%s: length %zu exceeds %zu; use the zcopy form", caller,
                    length, UCT_MAX_COPY);
}

/* Returns UCS_OK if `access` to `length` bytes, not 0, at `address` may start on `ep`. */
static UCS_F_ALWAYS_INLINE ucs_status_t check_access(const uct_base_ep_t *ep, uct_rkey_t rkey,
                                                     uint64_t address, size_t length,
                                                     unsigned access)
{
    const uct_key_t *key = uct_get_key(rkey);

    if (ucs_unlikely(!uct_key_is_given(rkey) || !uct_key_allows(key, address, length, access)))
        return reject_access(ep, rkey, address, length, access);
    if (ucs_unlikely(!ep->can_send))
        return uct_ep_get_send_error(ep);
    if (!key->local && ep->conn->rma_ops && ucs_unlikely(!uct_key_find_registration(key, ep->conn)))
        return ucs_fail(UCT_ERR_STALE_KEY,
                        "the key is not registered with the NIC of %s; get a key from the memory "
                        "domain of that interface",
                        ep->conn->peer.name);
    return UCS_OK;
}

/* Whether an access needs only loads and stores. The calls with such a fast path keep their slow
 * path out of line, so that they save no registers. */
static UCS_F_ALWAYS_INLINE bool is_direct(uct_ep_h ep, uct_rkey_t rkey, uint64_t address,
                                          size_t length, unsigned access)
{
    return ucs_likely(uct_key_is_given(rkey) && uct_get_key(rkey)->local &&
                      uct_key_is_direct(uct_get_key(rkey), access, address, length) &&
                      uct_get_base_ep(ep)->short_limit);
}

/* uct_ep_update_stats for a write that only a flush will confirm. */
static inline ucs_status_t record_write(uct_base_ep_t *ep, ucs_op_t op, size_t length,
                                        ucs_status_t status)
{
    if (status >= UCS_OK)
        ep->needs_flush = true;
    return uct_ep_update_stats(ep, op, length, status);
}

/* Posts an RDMA write of a copy of `length` bytes at `buffer`, to `address` of `key`. */
static UCS_F_NOINLINE ucs_status_t put_copy_rdma(uct_conn_t *conn, const void *buffer,
                                                 size_t length, uint64_t address,
                                                 const uct_key_t *key)
{
    uct_rma_op_t rma_op = {.address = address,
                           .remote_key = uct_key_find_registration(key, conn)->remote_key,
                           .buffer = (void *)buffer,
                           .length = length};
    return conn->rma_ops->put(conn, &rma_op);
}

static UCS_F_NOINLINE ucs_status_t put_short_slow(uct_ep_h super, const void *buffer,
                                                  unsigned length, uint64_t address,
                                                  uct_rkey_t rkey)
{
    uct_base_ep_t *ep = uct_get_base_ep(super);
    const uct_key_t *key = uct_get_key(rkey);

    if (ucs_unlikely(length == 0 || length > UCT_MAX_COPY))
        return length ? reject_length("uct_ep_put_short", length)
                      : uct_ep_update_stats(ep, UCS_OP_PUT, 0, UCS_OK);
    ucs_status_t status = check_access(ep, rkey, address, length, UCT_ACCESS_REMOTE_WRITE);
    if (ucs_unlikely(status != UCS_OK))
        return status;
    if (key->local) {
        ucs_copy(uct_key_translate(key, address), buffer, length);
        return uct_ep_update_stats(ep, UCS_OP_PUT, length, UCS_OK);
    }
    if (ep->conn->rma_ops)
        return record_write(ep, UCS_OP_PUT, length,
                            put_copy_rdma(ep->conn, buffer, length, address, key));

    char *data = ep->conn->ops.reserve(ep->conn, length + sizeof(key->key));
    if (!data)
        return UCS_ERR_NO_RESOURCE;
    ucs_copy(data, buffer, length);
    uct_ep_commit_put(ep, data, length, key->key, address - key->address);
    return record_write(ep, UCS_OP_PUT, length, UCS_OK);
}

static ucs_status_t put_short(uct_ep_h ep, const void *buffer, unsigned length, uint64_t address,
                              uct_rkey_t rkey)
{
    if (length > UCS_COPY_TINY || !is_direct(ep, rkey, address, length, UCT_ACCESS_REMOTE_WRITE))
        return put_short_slow(ep, buffer, length, address, rkey);
    ucs_copy_tiny(uct_key_translate(uct_get_key(rkey), address), buffer, length);
    return UCS_OK;
}

/* The length is known only after `pack` has run. So `pack` writes to a reservation of the
 * connection or to the stack, and the range is checked afterwards. */
static UCS_F_NOINLINE ssize_t put_bcopy_slow(uct_base_ep_t *ep, uct_pack_callback_t pack, void *arg,
                                             uint64_t address, uct_rkey_t rkey)
{
    alignas(uint64_t) char buffer[UCT_MAX_COPY];
    const uct_key_t *key = uct_get_key(rkey);
    bool is_frame = !ep->conn->rma_ops && uct_key_is_given(rkey) && !key->local;
    char *data = is_frame ? ep->conn->ops.reserve(ep->conn, UCT_MAX_COPY + sizeof(key->key))
                 : ep->conn->rma_ops ? ep->conn->ops.reserve(ep->conn, UCT_MAX_COPY)
                                     : buffer;
    if (!data)
        return UCS_ERR_NO_RESOURCE;

    size_t length = pack(data, arg);
    ucs_status_t status;
    if (ucs_unlikely(length > UCT_MAX_COPY))
        return reject_length("uct_ep_put_bcopy", length);
    if (is_frame && length > 0 && uct_key_allows(key, address, length, UCT_ACCESS_REMOTE_WRITE)) {
        uct_ep_commit_put(ep, data, length, key->key, address - key->address);
        status = record_write(ep, UCS_OP_PUT, length, UCS_OK);
    } else {
        status = put_short_slow(&ep->super, data, length, address, rkey);
    }
    return status == UCS_OK ? (ssize_t)length : status;
}

static ssize_t put_bcopy(uct_ep_h super, uct_pack_callback_t pack, void *arg, uint64_t address,
                         uct_rkey_t rkey)
{
    uct_base_ep_t *ep = uct_get_base_ep(super);

    if (ucs_unlikely(!ep->can_send))
        return uct_ep_get_send_error(ep);
    if (!uct_key_is_given(rkey) ||
        !uct_key_is_direct(uct_get_key(rkey), UCT_ACCESS_REMOTE_WRITE, address, UCT_MAX_COPY))
        return put_bcopy_slow(ep, pack, arg, address, rkey);

    size_t length = pack(uct_key_translate(uct_get_key(rkey), address), arg);
    if (ucs_unlikely(length > UCT_MAX_COPY))
        return reject_length("uct_ep_put_bcopy", length);
    uct_ep_update_stats(ep, UCS_OP_PUT, length, UCS_OK);
    return (ssize_t)length;
}

/* Reads `length` bytes at `address` of `key` into `iov` by CMA. Returns whether that succeeded. */
static bool read_by_cma(uct_conn_t *conn, const uct_key_t *key, uint64_t address,
                        const uct_iov_t *iov, size_t length)
{
    uct_iov_iter_t iter = {.entry = iov};
    uct_remote_buffer_t source = {
        .address = address, .guard_address = key->key_address, .guard = key->key};
    char *buffer;

    for (size_t run; length > 0; length -= run, source.address += run) {
        run = uct_iov_advance(&iter, length, &buffer);
        if (!conn->can_cma_read || !conn->ops.cma_read(conn, buffer, &source, run))
            return false;
    }
    return true;
}

/* Starts `op` as a get or a put of `length` bytes at `address` in the region of `key`. */
static ucs_status_t start_transfer(uct_op_t *op, bool is_get, const uct_key_t *key,
                                   uint64_t address, size_t length)
{
    uct_base_ep_t *ep = op->ep;
    ucs_status_t status =
        (ep->conn->rma_ops ? uct_op_start_rdma : uct_op_start_sw)(op, is_get, key, address, length);

    return is_get ? uct_ep_update_stats(ep, UCS_OP_GET, length, status)
                  : record_write(ep, UCS_OP_PUT, length, status);
}

static UCS_F_ALWAYS_INLINE ucs_status_t transfer_iov(uct_base_ep_t *ep, bool is_get,
                                                     const uct_iov_t *iov, size_t count,
                                                     uint64_t address, uct_rkey_t rkey,
                                                     uct_completion_t *comp)
{
    const uct_key_t *key = uct_get_key(rkey);
    unsigned access = is_get ? UCT_ACCESS_REMOTE_READ : UCT_ACCESS_REMOTE_WRITE;
    uct_iov_iter_t iter = {.entry = iov};
    size_t length = 0;

    ucs_status_t status = uct_iov_get_length(iov, count, &length);
    if (length > 0 && (status = check_access(ep, rkey, address, length, access)) == UCS_OK) {
        if (key->local && is_get) {
            uct_iov_scatter(&iter, uct_key_translate(key, address), length);
        } else if (key->local) {
            uct_iov_gather(&iter, uct_key_translate(key, address), length);
        } else if (!is_get || !read_by_cma(ep->conn, key, address, iov, length)) {
            uct_op_t *op = uct_op_create(ep, UCT_AWAIT_TRANSFER, comp);
            if (!op)
                return UCS_ERR_NO_MEMORY;
            for (size_t i = 0; i < count; i++)
                op->iov[i] = iov[i];
            op->iter.entry = op->iov;
            return start_transfer(op, is_get, key, address, length);
        }
    }
    return uct_ep_update_stats(ep, is_get ? UCS_OP_GET : UCS_OP_PUT, length, status);
}

static ucs_status_t put_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count, uint64_t address,
                              uct_rkey_t rkey, uct_completion_t *comp)
{
    return transfer_iov(uct_get_base_ep(ep), false, iov, count, address, rkey, comp);
}

static ucs_status_t get_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count, uint64_t address,
                              uct_rkey_t rkey, uct_completion_t *comp)
{
    return transfer_iov(uct_get_base_ep(ep), true, iov, count, address, rkey, comp);
}

static UCS_F_NOINLINE ucs_status_t get_short_slow(uct_ep_h super, void *buffer, unsigned length,
                                                  uint64_t address, uct_rkey_t rkey)
{
    uct_base_ep_t *ep = uct_get_base_ep(super);
    const uct_key_t *key = uct_get_key(rkey);
    ucs_status_t status = UCS_OK;

    if (ucs_unlikely(length == 0 || (status = check_access(ep, rkey, address, length,
                                                           UCT_ACCESS_REMOTE_READ)) != UCS_OK))
        return uct_ep_update_stats(ep, UCS_OP_GET, 0, status);
    if (ucs_likely(key->local))
        ucs_copy(buffer, uct_key_translate(key, address), length);
    else if (!read_by_cma(ep->conn, key, address,
                          &(uct_iov_t){.buffer = buffer, .length = length, .count = 1}, length))
        return ucs_fail(ep->conn->can_cma_read ? UCT_ERR_STALE_KEY : UCS_ERR_UNSUPPORTED,
                        "uct_ep_get_short: the memory at 0x%lx is deregistered, or neither mapped "
                        "nor readable by CMA; use uct_ep_get_bcopy",
                        address);
    return uct_ep_update_stats(ep, UCS_OP_GET, length, UCS_OK);
}

static ucs_status_t get_short(uct_ep_h ep, void *buffer, unsigned length, uint64_t address,
                              uct_rkey_t rkey)
{
    if (length > UCS_COPY_TINY || !is_direct(ep, rkey, address, length, UCT_ACCESS_REMOTE_READ))
        return get_short_slow(ep, buffer, length, address, rkey);
    ucs_copy_tiny(buffer, uct_key_translate(uct_get_key(rkey), address), length);
    return UCS_OK;
}

static UCS_F_NOINLINE ucs_status_t get_bcopy_slow(uct_ep_h super, uct_unpack_callback_t unpack,
                                                  void *arg, size_t length, uint64_t address,
                                                  uct_rkey_t rkey, uct_completion_t *comp)
{
    uct_base_ep_t *ep = uct_get_base_ep(super);
    const uct_key_t *key = uct_get_key(rkey);

    if (ucs_unlikely(length == 0 || length > UCT_MAX_COPY))
        return length ? reject_length("uct_ep_get_bcopy", length)
                      : uct_ep_update_stats(ep, UCS_OP_GET, 0, UCS_OK);
    ucs_status_t status = check_access(ep, rkey, address, length, UCT_ACCESS_REMOTE_READ);
    if (ucs_unlikely(status != UCS_OK))
        return status;
    if (key->local) {
        unpack(arg, uct_key_translate(key, address), length);
        return uct_ep_update_stats(ep, UCS_OP_GET, length, UCS_OK);
    }

    uct_op_t *op = uct_op_create(ep, UCT_AWAIT_TRANSFER, comp);
    if (!op)
        return UCS_ERR_NO_MEMORY;
    op->unpack = unpack;
    op->unpack_arg = arg;
    return start_transfer(op, true, key, address, length);
}

static ucs_status_t get_bcopy(uct_ep_h ep, uct_unpack_callback_t unpack, void *arg, size_t length,
                              uint64_t address, uct_rkey_t rkey, uct_completion_t *comp)
{
    if (length == 0 || length > UCT_MAX_COPY ||
        !is_direct(ep, rkey, address, length, UCT_ACCESS_REMOTE_READ))
        return get_bcopy_slow(ep, unpack, arg, length, address, rkey, comp);
    unpack(arg, uct_key_translate(uct_get_key(rkey), address), length);
    return UCS_OK;
}

typedef struct {
    uct_rma_atomic_imm_t imm; /* send_atomic sets the offset, and payload.key */
    uct_rma_atomic_t payload;
} atomic_request_t;

/* Sends `request` for `address` of `key`. `op` is nullptr unless the atomic is fetching. */
static ucs_status_t send_atomic(uct_base_ep_t *ep, atomic_request_t *request, const uct_key_t *key,
                                uint64_t address, uct_op_t *op)
{
    const uct_rma_ops_t *rma_ops = ep->conn->rma_ops;
    uct_rma_atomic_imm_t imm = request->imm;

    if (!rma_ops) {
        imm.offset = address - key->address;
        request->payload.key = key->key;
        return op && ep->op_count > UCT_MAX_OUTSTANDING
                   ? UCS_ERR_NO_RESOURCE
                   : uct_ep_send(ep, UCT_FRAME_ATOMIC, imm.imm, &request->payload,
                                 uct_rma_get_atomic_size(imm));
    }

    uct_rma_op_t rma_op = {.address = address,
                           .remote_key = uct_key_find_registration(key, ep->conn)->remote_key,
                           .length = uct_rma_get_atomic_width(imm),
                           .done = op ? uct_op_on_rdma_done : nullptr,
                           .arg = op};
    if (!((imm.is_64bit ? rma_ops->atomics64 : rma_ops->atomics32) & UCS_BIT(imm.op)))
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "%s has no %zu-bit atomic operation %d; see uct_iface_query",
                        uct_ep_get_iface(ep)->name, 8 * rma_op.length, imm.op);
    return rma_ops->atomic(ep->conn, &rma_op, imm.op, request->payload.operand,
                           request->payload.compare);
}

static void copy_result(void *result, const void *data, size_t width)
{
    memcpy(result, data, width);
}

static UCS_F_ALWAYS_INLINE void apply_atomic(unsigned opcode, void *target, size_t width,
                                             uint64_t operand, uint64_t compare, void *result)
{
    uint64_t old_value = ucs_atomic_apply(opcode, target, width, operand, compare);
    if (result)
        ucs_word_write(result, width, old_value);
}

static UCS_F_NOINLINE ucs_status_t start_atomic_slow(uct_base_ep_t *ep, atomic_request_t *request,
                                                     uint64_t address, uct_rkey_t rkey,
                                                     void *result, uct_completion_t *comp)
{
    const uct_key_t *key = uct_get_key(rkey);
    size_t width = uct_rma_get_atomic_width(request->imm);
    ucs_status_t status = check_access(ep, rkey, address, width, UCT_ACCESS_REMOTE_ATOMIC);

    if (ucs_unlikely(status != UCS_OK))
        return status;
    if (key->local) {
        apply_atomic(request->imm.op, uct_key_translate(key, address), width,
                     request->payload.operand, request->payload.compare, result);
        return uct_ep_update_stats(ep, UCS_OP_ATOMIC, width, UCS_OK);
    }
    if (!result)
        return record_write(ep, UCS_OP_ATOMIC, width,
                            send_atomic(ep, request, key, address, nullptr));

    uct_op_t *op = uct_op_create(ep, UCT_AWAIT_VALUE, comp);
    if (!op)
        return UCS_ERR_NO_MEMORY;
    op->unpack = copy_result;
    op->unpack_arg = result;
    op->unpack_length = width;
    op->zcopy.in_flight = 1;
    status = uct_op_await(op, send_atomic(ep, request, key, address, op));
    return uct_ep_update_stats(ep, UCS_OP_ATOMIC, width, status);
}

/* `opcode_limit` is the first opcode that the calling function does not accept. */
static UCS_F_ALWAYS_INLINE ucs_status_t start_atomic(uct_ep_h ep, unsigned opcode,
                                                     unsigned opcode_limit, size_t width,
                                                     uint64_t operand, uint64_t compare,
                                                     uint64_t address, uct_rkey_t rkey,
                                                     void *result, uct_completion_t *comp)
{
    bool fetch = opcode_limit != UCT_ATOMIC_OP_SWAP;

    if (ucs_unlikely(opcode >= opcode_limit || address % width || (fetch && !result)))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "atomic operation %u at 0x%lx: the opcode must be valid for the call, the "
                        "address aligned to %zu bytes, and the result of a fetch not NULL",
                        opcode, address, width);
    if (!is_direct(ep, rkey, address, width, UCT_ACCESS_REMOTE_ATOMIC)) {
        atomic_request_t request = {.imm = {.op = opcode, .is_64bit = width == 8, .fetch = fetch},
                                    .payload = {.operand = operand, .compare = compare}};
        return start_atomic_slow(uct_get_base_ep(ep), &request, address, rkey, result, comp);
    }
    apply_atomic(opcode, uct_key_translate(uct_get_key(rkey), address), width, operand, compare,
                 result);
    return UCS_OK;
}

/* Defines the three atomic calls for operands of `type`, which has `bits` bits. */
#define DEFINE_ATOMICS(bits, type)                                                                 \
    static ucs_status_t post_atomic##bits(uct_ep_h ep, unsigned opcode, type value,                \
                                          uint64_t address, uct_rkey_t rkey)                       \
    {                                                                                              \
        return start_atomic(ep, opcode, UCT_ATOMIC_OP_SWAP, sizeof(type), value, 0, address, rkey, \
                            nullptr, nullptr);                                                     \
    }                                                                                              \
    static ucs_status_t fetch_atomic##bits(uct_ep_h ep, unsigned opcode, type value,               \
                                           typeof(type) *result, uint64_t address,                 \
                                           uct_rkey_t rkey, uct_completion_t *comp)                \
    {                                                                                              \
        return start_atomic(ep, opcode, UCT_ATOMIC_OP_CSWAP, sizeof(type), value, 0, address,      \
                            rkey, result, comp);                                                   \
    }                                                                                              \
    static ucs_status_t cswap_atomic##bits(uct_ep_h ep, type compare, type swap, uint64_t address, \
                                           uct_rkey_t rkey, typeof(type) *result,                  \
                                           uct_completion_t *comp)                                 \
    {                                                                                              \
        return start_atomic(ep, UCT_ATOMIC_OP_CSWAP, UCT_ATOMIC_OP_LAST, sizeof(type), swap,       \
                            compare, address, rkey, result, comp);                                 \
    }

DEFINE_ATOMICS(32, uint32_t)
DEFINE_ATOMICS(64, uint64_t)

void uct_rma_fill_ops(uct_iface_ops_t *ops)
{
    ops->ep_put_short = put_short;
    ops->ep_put_bcopy = put_bcopy;
    ops->ep_put_zcopy = put_zcopy;
    ops->ep_get_short = get_short;
    ops->ep_get_bcopy = get_bcopy;
    ops->ep_get_zcopy = get_zcopy;
    ops->ep_atomic32_post = post_atomic32;
    ops->ep_atomic64_post = post_atomic64;
    ops->ep_atomic32_fetch = fetch_atomic32;
    ops->ep_atomic64_fetch = fetch_atomic64;
    ops->ep_atomic_cswap32 = cswap_atomic32;
    ops->ep_atomic_cswap64 = cswap_atomic64;
}
