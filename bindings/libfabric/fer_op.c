#include "fer_op.h"

#include <ucs/arch/copy.h>

fer_op_t *fer_op_create_unsolicited(fer_ep_t *ep, uint64_t entry_flags, uint64_t flags,
                                    void *context)
{
    fer_op_t *op = fer_op_create(ep, FER_RECV, entry_flags, flags, context, 0);

    if (op)
        return op;
    fer_lock_domain(ep->domain);
    if (ep->rx.cq && !ep->closing) {
        ep->rx.cq->overrun = true;
        ucs_store_relaxed(&ep->rx.cq->is_readable, true);
        fer_wait_set_notify(&ep->rx.cq->wait_set);
    }
    fer_unlock_domain(ep->domain);
    return nullptr;
}

static ucs_status_t copy_memory(void *target, const void *source, size_t length, bool with_gpu)
{
    if (with_gpu)
        return ucpx_memory_copy(target, source, length);
    ucs_copy(target, source, length);
    return UCS_OK;
}

ucs_status_t fer_gather_buffers(const fer_domain_t *domain, fer_buffers_t buffers, char *target)
{
    bool on_gpu = fer_is_on_gpu(domain, buffers.desc, buffers.count);
    ucs_status_t status = UCS_OK;

    for (size_t i = 0, offset = 0; i < buffers.count && status == UCS_OK;
         offset += buffers.iov[i++].iov_len) {
        if (buffers.iov[i].iov_len > 0)
            status = copy_memory(target + offset, buffers.iov[i].iov_base, buffers.iov[i].iov_len,
                                 on_gpu);
    }
    return status;
}

static void scatter_results(fer_op_t *op)
{
    const char *source = op->copy;

    for (size_t i = 0; i < op->result_count && op->status == UCS_OK; i++) {
        op->status = copy_memory(op->results[i].iov_base, source, op->results[i].iov_len,
                                 op->results_on_gpu);
        source += op->results[i].iov_len;
    }
}

/* Takes no UCP lock, so the caller may hold the domain's `lock`. */
static inline void release_resources(fer_op_t *op)
{
    if (op->rkey)
        ucp_rkey_destroy(op->rkey);
    if (op->copy)
        free(op->copy);
    op->rkey = op->copy = nullptr;
}

void fer_op_complete_part(fer_op_t *op, ucs_status_t status)
{
    fer_domain_t *domain = op->ep->domain;

    fer_lock_domain(domain);
    if (fer_op_record_part(op, status)) {
        scatter_results(op);
        release_resources(op);
        op->ep->rma_op_count -= op->kind != FER_SEND;
        fer_op_complete(op, op->kind);
    }
    fer_unlock_domain(domain);
}

void fer_ops_free(fer_domain_t *domain, const ucs_list_t *ops)
{
    fer_lock_domain(domain);
    ucs_list_for_each(fer_op_t, op, ops, link) {
        if (op->kind != FER_RECV)
            release_resources(op);
        ucs_pool_put(&domain->ops, op);
    }
    fer_unlock_domain(domain);
}

void fer_op_handle_completion(void *request, ucs_status_t status, void *op)
{
    ucp_request_free(request);
    fer_op_complete_part(op, status);
}
