/* Atomics, at the initiator. The CPU of the initiator or of the target executes each one, never a
 * NIC, so they are atomic with respect to each other on every path. */
#include <ucp/rma/rma.h>
#include <ucs/debug/log.h>

static const uint8_t atomic_ops[UCP_ATOMIC_OP_LAST] = {
    [UCP_ATOMIC_OP_ADD] = UCS_ATOMIC_ADD,     [UCP_ATOMIC_OP_SWAP] = UCS_ATOMIC_SWAP,
    [UCP_ATOMIC_OP_CSWAP] = UCS_ATOMIC_CSWAP, [UCP_ATOMIC_OP_AND] = UCS_ATOMIC_AND,
    [UCP_ATOMIC_OP_OR] = UCS_ATOMIC_OR,       [UCP_ATOMIC_OP_XOR] = UCS_ATOMIC_XOR};

/* For compare-and-swap, `buffer` has the value to compare and `reply` has the new value. */
static UCS_F_ALWAYS_INLINE uct_rma_atomic_t read_operands(ucp_atomic_op_t opcode, size_t width,
                                                          const void *buffer, const void *reply,
                                                          uint64_t key)
{
    uint64_t value = ucs_word_read(buffer, width);
    return (uct_rma_atomic_t){.key = key,
                              .operand = opcode == UCP_ATOMIC_OP_CSWAP ? ucs_word_read(reply, width)
                                                                       : value,
                              .compare = value};
}

static UCS_F_ALWAYS_INLINE void apply_atomic(ucs_atomic_op_t op, void *target, size_t width,
                                             uint64_t operand, uint64_t compare, void *reply)
{
    uint64_t old = ucs_atomic_apply(op, target, width, operand, compare);
    if (reply)
        ucs_word_write(reply, width, old);
}

static ucs_status_t apply_deferred(ucp_request_t *request)
{
    uct_rma_atomic_imm_t imm = {.imm = request->op.atomic.imm};

    apply_atomic(imm.op, request->direct.rkey->local + imm.offset, request->dt_iter.length,
                 request->op.atomic.operand, request->op.atomic.compare, request->dt_iter.buffer);
    return UCS_OK;
}

static ucs_status_t progress_sw_atomic(ucp_request_t *request)
{
    uct_rma_atomic_imm_t imm = {.imm = request->op.atomic.imm};
    uct_rma_atomic_t atomic = {.key = request->op.atomic.key,
                               .operand = request->op.atomic.operand,
                               .compare = request->op.atomic.compare};

    ucs_status_t status = uct_conn_send(request->lane->conn, UCP_FRAME_ATOMIC, imm.imm, &atomic,
                                        uct_rma_get_atomic_size(imm));
    if (status == UCS_ERR_NO_RESOURCE)
        return status;
    if (imm.fetch) {
        ucp_rma_wait_result(request);
    } else {
        request->lane->peer->rma.has_sw_writes = true;
        ucp_transfer_complete_on_tx(request, status);
    }
    return UCS_OK;
}

static const ucp_proto_t sw_proto = {.name = "atomic/sw", .progress = progress_sw_atomic};

static inline void *get_reply_buffer(const ucp_request_param_t *param)
{
    return (param->op_attr_mask & UCP_OP_ATTR_FIELD_REPLY_BUFFER) ? param->reply_buffer : nullptr;
}

/* Returns 4 or 8, or 0 for any other datatype. */
static inline size_t get_width(const ucp_request_param_t *param)
{
    ucp_datatype_t datatype = ucp_dt_from_param(param);
    return datatype == ucp_dt_make_contig(8) ? 8 : datatype == ucp_dt_make_contig(4) ? 4 : 0;
}

static inline ucs_status_t check_args(ucp_atomic_op_t opcode, size_t count, uint64_t address,
                                      const ucp_rkey_t *rkey, size_t width, const void *reply)
{
    unsigned access = UCT_ACCESS_REMOTE_WRITE | (reply ? UCT_ACCESS_REMOTE_READ : 0);

    if (ucs_unlikely((unsigned)opcode >= UCP_ATOMIC_OP_LAST || count != 1 || !width))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_atomic_op_nbx: invalid `opcode` %u, `count` %zu or datatype; expected "
                        "a UCP_ATOMIC_OP_*, 1, and a contiguous datatype of 4 or 8 bytes",
                        opcode, count);
    if (ucs_unlikely(address & (width - 1)))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_atomic_op_nbx: `remote_addr` 0x%lx is not aligned to %zu bytes",
                        address, width);
    if (ucs_unlikely(!reply && opcode == UCP_ATOMIC_OP_CSWAP))
        return ucs_fail(
            UCS_ERR_INVALID_PARAM,
            "ucp_atomic_op_nbx: UCP_ATOMIC_OP_CSWAP needs a reply buffer with the new value");
    return uct_key_check(rkey, "ucp_atomic_op_nbx", address, width, access);
}

static ucs_status_t check_host_access(const void *buffer)
{
    uct_gpu_t *gpu;
    ucs_status_t status = uct_gpu_detect_memory(buffer, &gpu);

    if (gpu && !gpu->is_host_accessible)
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "ucp_atomic_op_nbx: `buffer` and `reply_buffer` must be in host memory");
    return status;
}

static ucs_status_t check_memory(const void *operand, const void *reply,
                                 const ucp_request_param_t *param, const ucp_context_t *context)
{
    ucs_status_t status = ucp_dt_check_memory_type(param, context->unknown_mem_type);

    if (status == UCS_OK)
        status = check_host_access(operand);
    return status == UCS_OK && reply ? check_host_access(reply) : status;
}

/* A caller that spins on its own memory may be waiting for a peer's software atomic, which needs
 * local progress. So every PERIOD-th fetch returns a request, for which the caller must make
 * progress. */
static bool should_force_progress(ucp_rkey_t *rkey, const ucp_request_param_t *param)
{
    constexpr unsigned PERIOD = 64;
    return rkey->is_private_local && get_reply_buffer(param) &&
           !(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
           ++rkey->local_atomic_count % PERIOD == 0;
}

static UCS_F_NOINLINE ucs_status_ptr_t atomic_slow(ucp_ep_h ep, ucp_atomic_op_t opcode,
                                                   const void *buffer, size_t count,
                                                   uint64_t address, ucp_rkey_h rkey,
                                                   const ucp_request_param_t *param)
{
    UCP_WORKER_LOCK_SCOPE(ep->worker);
    ucp_worker_t *worker = ep->worker;
    ucp_lane_t *lane = ep->lane;
    size_t width = get_width(param);
    void *reply = get_reply_buffer(param);

    ucs_status_t status = check_args(opcode, count, address, rkey, width, reply);
    if (ucs_unlikely(!ucp_dt_is_known_host(param, param->op_attr_mask)) && status == UCS_OK)
        status = check_memory(buffer, reply, param, worker->context);
    if (ucs_unlikely(status != UCS_OK || (status = lane->status) != UCS_OK))
        return ucp_request_reject(param, status);

    uct_rma_atomic_imm_t imm = {.op = atomic_ops[opcode],
                                .is_64bit = width == 8,
                                .fetch = reply != nullptr,
                                .offset = address - rkey->address};
    uct_rma_atomic_t atomic = read_operands(opcode, width, buffer, reply, rkey->key);
    ucp_ep_update_stats(ep, UCS_OP_ATOMIC, width);
    bool is_direct = rkey->local && !rkey->gpu && !should_force_progress(rkey, param);
    if (is_direct && !(ep->peer->rma.order_flags & ~UCP_RMA_ORDER_ALWAYS)) {
        apply_atomic(imm.op, rkey->local + imm.offset, width, atomic.operand, atomic.compare,
                     reply);
        return ucp_request_return_status(worker, param, UCS_OK);
    }
    if (ucs_unlikely(reply && (param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)))
        return ucp_request_reject(param, UCS_ERR_NO_RESOURCE);

    if (!is_direct && (status = ucp_rma_order_write(lane)) != UCS_OK)
        return ucp_request_reject(param, status);

    ucp_rma_add_order_flags(ep->peer, UCP_RMA_ORDER_ATOMICS);
    ucp_request_t *request = reply ? ucp_request_new(worker, param, param->op_attr_mask)
                                   : ucp_request_new_internal(worker);
    if (ucs_unlikely(!request))
        return UCS_STATUS_PTR(UCS_ERR_NO_MEMORY);

    ucp_dt_iter_init_contig(&request->dt_iter, reply, width);
    request->op.atomic.imm = imm.imm;
    request->op.atomic.key = atomic.key;
    request->op.atomic.operand = atomic.operand;
    request->op.atomic.compare = atomic.compare;
    if (is_direct)
        ucp_rma_defer(request, ep, rkey, apply_deferred);
    else
        ucp_transfer_start(request, ep, &sw_proto);
    return reply ? ucp_request_return(request, param, UCP_REQUEST_CB_SEND)
                 : ucp_request_return_status(worker, param, UCS_OK);
}

/* Whether `param` has no slow-path attribute, and the buffers are known to be host memory. */
static UCS_F_ALWAYS_INLINE bool is_fast_path_param(const ucp_request_param_t *param)
{
    uint32_t attrs = param->op_attr_mask;

    if (ucs_likely(!(attrs & (UCP_RMA_SLOW_PATH_ATTRS | UCP_OP_ATTR_FIELD_MEMORY_TYPE))))
        return !uct_gpu_has_driver();
    return !(attrs & UCP_RMA_SLOW_PATH_ATTRS) && param->memory_type == UCS_MEMORY_TYPE_HOST;
}

ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param)
{
    size_t width = get_width(param);
    void *reply = get_reply_buffer(param);

    if (ucs_unlikely(!rkey || !width || count != 1 || (remote_addr & (width - 1)) ||
                     !is_fast_path_param(param) || (unsigned)opcode >= UCP_ATOMIC_OP_LAST ||
                     (!reply && opcode == UCP_ATOMIC_OP_CSWAP) ||
                     !uct_key_is_direct(rkey, UCT_ACCESS_REMOTE_ATOMIC, remote_addr, width) ||
                     ucp_rma_get_order_flags(ep->peer)))
        return atomic_slow(ep, opcode, buffer, count, remote_addr, rkey, param);

    uct_rma_atomic_t atomic = read_operands(opcode, width, buffer, reply, 0);
    apply_atomic(atomic_ops[opcode], uct_key_translate(rkey, remote_addr), width, atomic.operand,
                 atomic.compare, reply);
    return nullptr;
}
