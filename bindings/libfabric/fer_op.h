/* Operations, from the call that posts them to their entry in a completion queue. */
#ifndef FER_OP_H
#define FER_OP_H

#include "fer_provider.h"

#include <stdckdint.h>

/* Creates a pending operation of one part, with `inject_length` bytes at `copy`. Returns NULL if
 * memory is exhausted. */
static UCS_F_ALWAYS_INLINE fer_op_t *fer_op_create(fer_ep_t *ep, fer_kind_t kind,
                                                   uint64_t entry_flags, uint64_t flags,
                                                   void *context, size_t inject_length)
{
    const fer_direction_t *side = kind == FER_RECV ? &ep->rx : &ep->tx;
    fer_domain_t *domain = ep->domain;
    void *copy = inject_length ? malloc(inject_length) : nullptr;

    fer_lock_domain(domain);
    fer_op_t *op = copy || !inject_length ? ucs_pool_get(&domain->ops) : nullptr;
    if (ucs_unlikely(!op)) {
        fer_unlock_domain(domain);
        free(copy);
        return nullptr;
    }
    op->entry = (struct fi_cq_tagged_entry){.op_context = context, .flags = entry_flags};
    op->source = FI_ADDR_NOTAVAIL;
    op->overflow = 0;
    op->status = UCS_OK;
    op->kind = kind;
    op->part_count = 1;
    op->is_reported = !(flags & FER_NO_COMPLETION) && (!side->selective || (flags & FI_COMPLETION));
    op->is_counted = true;
    op->ep = ep;
    op->request = nullptr;
    op->source_info = (ucpx_origin_t){};
    if (kind != FER_RECV) {
        op->rkey = nullptr;
        op->result_count = 0;
        op->copy = copy;
        ep->rma_op_count += kind != FER_SEND;
    }
    ucs_list_append(&ep->pending, &op->link);
    fer_unlock_domain(domain);
    return op;
}

/* Creates the operation for an event that has no posted operation of its own. If memory is
 * exhausted, marks the receive queue as overrun and returns NULL. */
fer_op_t *fer_op_create_unsolicited(fer_ep_t *ep, uint64_t entry_flags, uint64_t flags,
                                    void *context);

/* Concatenates `buffers` into `target`. */
ucs_status_t fer_gather_buffers(const fer_domain_t *domain, fer_buffers_t buffers, char *target);

static inline bool fer_is_on_gpu(const fer_domain_t *domain, void *const *desc, size_t count)
{
    for (size_t i = 0; ucs_unlikely(domain->has_gpus) && desc && i < count; i++) {
        if (desc[i] && ((const fer_region_t *)desc[i])->on_gpu)
            return true;
    }
    return false;
}

/* Frees the operations in `ops` without reporting them. */
void fer_ops_free(fer_domain_t *domain, const ucs_list_t *ops);

/* The caller holds the domain's `lock`. */
static inline void fer_counter_increment(fer_counter_t *counter, bool failed)
{
    ++*(failed ? &counter->errors : &counter->value);
    counter->changed = true;
    fer_wait_set_notify(&counter->wait_set);
}

/* Queues the completed `op` as an entry, or frees it if it needs no entry. The caller holds the
 * domain's `lock`. */
static UCS_F_ALWAYS_INLINE void fer_op_complete(fer_op_t *op, fer_kind_t kind)
{
    fer_ep_t *ep = op->ep;
    fer_cq_t *cq = kind == FER_RECV ? ep->rx.cq : ep->tx.cq;

    ucs_list_remove(&op->link);
    if (ucs_unlikely(ep->counters[kind]) && op->is_counted && !ep->closing)
        fer_counter_increment(ep->counters[kind], op->status != UCS_OK);
    if (ucs_unlikely(ep->closing || !cq || (!op->is_reported && op->status == UCS_OK))) {
        ucs_pool_put(&ep->domain->ops, op);
        return;
    }
    if (kind == FER_RECV && (ep->caps & FI_SOURCE) && op->source_info.worker_uid)
        op->source = fer_av_find_address(ep->av, op->source_info.worker_uid);
    ucs_list_append(&cq->entries, &op->link);
    ucs_store_relaxed(&cq->is_readable, true);
    fer_wait_set_notify(&cq->wait_set);
}

/* Records the `status` of one part, and returns true if no part of `op` remains. The caller holds
 * the domain's `lock`. */
static inline bool fer_op_record_part(fer_op_t *op, ucs_status_t status)
{
    if (ucs_unlikely(status != UCS_OK) && op->status == UCS_OK)
        op->status = status;
    return --op->part_count == 0;
}

/* Completes one part of the receive `op`, which may free `op`. */
static UCS_F_ALWAYS_INLINE void fer_op_complete_recv_part(fer_op_t *op, ucs_status_t status)
{
    fer_domain_t *domain = op->ep->domain;

    fer_lock_domain(domain);
    if (fer_op_record_part(op, status))
        fer_op_complete(op, FER_RECV);
    fer_unlock_domain(domain);
}

/* Completes one part of a send, RMA or atomic `op`, which may free `op`. */
void fer_op_complete_part(fer_op_t *op, ucs_status_t status);

/* If `op->status` is an error, completes `op` and returns true. Call before posting any part. */
static inline bool fer_op_abort_on_error(fer_op_t *op)
{
    if (ucs_likely(op->status == UCS_OK))
        return false;
    op->part_count = 1;
    fer_op_complete_part(op, op->status);
    return true;
}

void fer_op_handle_completion(void *request, ucs_status_t status, void *op);

/* Initializes `param` for one part of a transmit. Pass the result of the UCP call to
 * fer_op_handle_post_result. */
static inline void fer_op_init_param(fer_op_t *op, ucp_request_param_t *param)
{
    param->op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    param->cb.send = fer_op_handle_completion;
    param->user_data = op;
}

static inline void fer_op_handle_post_result(fer_op_t *op, ucs_status_ptr_t result)
{
    if (!UCS_PTR_IS_PTR(result))
        fer_op_complete_part(op, UCS_PTR_STATUS(result));
}

static inline size_t fer_get_total_length(fer_buffers_t buffers)
{
    size_t length = 0;

    for (size_t i = 0; i < buffers.count; i++) {
        if (ckd_add(&length, length, buffers.iov[i].iov_len))
            return SIZE_MAX;
    }
    return length;
}

/* Validates `buffers` and `flags`, and sets *inject_length_p to the number of bytes that
 * fer_op_prepare_buffers will copy. */
static inline int fer_check_transmit(const fer_ep_t *ep, fer_buffers_t buffers, uint64_t flags,
                                     size_t *inject_length_p)
{
    if (flags & ~(FER_TX_FLAGS | FER_NO_COMPLETION | FI_REMOTE_CQ_DATA | FI_MORE))
        return fer_fail(FI_EBADFLAGS, "flags 0x%lx include an unsupported flag\n", flags);
    if (buffers.count > FER_IOV_LIMIT)
        return fer_fail(FI_EINVAL, "iov_count %zu exceeds iov_limit %zu\n", buffers.count,
                        FER_IOV_LIMIT);
    *inject_length_p = (flags & FI_INJECT) ? fer_get_total_length(buffers) : 0;
    return *inject_length_p <= ep->domain->max_inject
               ? 0
               : fer_fail(FI_EMSGSIZE, "length %zu exceeds inject_size %zu\n", *inject_length_p,
                          ep->domain->max_inject);
}

/* Converts `buffers` to the buffer argument and datatype of a UCP call, and returns the count
 * argument. With FI_INJECT in `flags`, copies the data to `op->copy`. */
static UCS_F_ALWAYS_INLINE size_t fer_op_prepare_buffers(fer_op_t *op, fer_buffers_t buffers,
                                                         uint64_t flags, void **buffer_p,
                                                         ucp_request_param_t *param)
{
    if (flags & FI_INJECT) {
        *buffer_p = op->copy;
        op->status = fer_gather_buffers(op->ep->domain, buffers, op->copy);
        return fer_get_total_length(buffers);
    }
    if (fer_is_on_gpu(op->ep->domain, buffers.desc, buffers.count)) {
        param->op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        param->memory_type = UCS_MEMORY_TYPE_CUDA;
    }
    if (buffers.count <= 1) {
        *buffer_p = buffers.count ? buffers.iov->iov_base : nullptr;
        return buffers.count ? buffers.iov->iov_len : 0;
    }
    for (size_t i = 0; i < buffers.count; i++)
        op->iov[i] =
            (ucp_dt_iov_t){.buffer = buffers.iov[i].iov_base, .length = buffers.iov[i].iov_len};
    param->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param->datatype = ucp_dt_make_iov();
    *buffer_p = op->iov;
    return buffers.count;
}

#endif
