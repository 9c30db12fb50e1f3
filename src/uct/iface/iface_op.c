/* Operations in progress, and flush and fence, which wait for them. */
#include <ucs/debug/assert.h>
#include <ucs/debug/log.h>
#include <uct/iface/iface_ep.h>

#include <stdlib.h>

uct_op_t *uct_op_create(uct_base_ep_t *ep, uct_await_t awaits, uct_completion_t *comp)
{
    uct_op_t *op = ucs_pool_get(&uct_ep_get_iface(ep)->op_pool);

    if (op) {
        memset(op, 0, offsetof(uct_op_t, iov));
        op->awaits = awaits;
        op->comp = comp;
        op->ep = ep;
        ep->op_count++;
    }
    return op;
}

void uct_op_free(uct_op_t *op)
{
    uct_base_ep_t *ep = op->ep;

    ucs_assert(ep->op_count > 0);
    ucs_pool_put(&uct_ep_get_iface(ep)->op_pool, op);
    if (--ep->op_count == 0 && ep->is_fenced) {
        ep->is_fenced = false;
        uct_ep_update_can_send(ep);
    }
}

ucs_status_t uct_op_await(uct_op_t *op, ucs_status_t send_status)
{
    if (send_status != UCS_OK) {
        uct_op_free(op);
        return send_status;
    }
    ucs_list_append(&op->ep->awaiting, &op->link);
    return UCS_INPROGRESS;
}

ucs_status_t uct_op_start(uct_op_t *op)
{
    uct_base_ep_t *ep = op->ep;

    if (!ucs_list_is_empty(&ep->outgoing) || !op->send(ep, op)) {
        ucs_list_append(&ep->outgoing, &op->link);
    } else if (op->awaits != UCT_AWAIT_NOTHING) {
        ucs_list_append(&ep->awaiting, &op->link);
    } else {
        uct_op_free(op);
        return UCS_OK;
    }
    uct_ep_schedule(ep);
    return UCS_INPROGRESS;
}

static ucs_status_t take_flush_error(uct_base_ep_t *ep)
{
    ucs_status_t error = ep->flush_error;
    ep->flush_error = UCS_OK;
    return error;
}

static void decrement_completion(uct_completion_t *comp, ucs_status_t status)
{
    uct_completion_update_status(comp, status);
    if (--comp->count == 0 && comp->func)
        comp->func(comp);
}

void uct_op_complete(uct_op_t *op, ucs_status_t status)
{
    uct_base_ep_t *ep = op->ep;
    uct_completion_t *comp = op->comp;
    bool is_flush = op->awaits >= UCT_AWAIT_REMOTE_FLUSH;

    ucs_list_remove(&op->link);
    uct_op_free(op);
    if (ep->is_accepted) /* a reply that the peer did not receive fails no local flush */
        status = UCS_OK;
    if (comp && is_flush)
        uct_completion_update_status(comp, take_flush_error(ep));
    if (comp)
        decrement_completion(comp, status);
    else if (status != UCS_ERR_CANCELED)
        ep->flush_error = ucs_first_error(ep->flush_error, status);
}

uct_op_t *uct_ep_complete_flushes(uct_base_ep_t *ep, uint64_t tx_completed, unsigned *count_p)
{
    for (; !ucs_list_is_empty(&ep->awaiting); ++*count_p) {
        uct_op_t *op = ucs_list_first(&ep->awaiting, uct_op_t, link);
        if (op->awaits != UCT_AWAIT_TX_COMPLETION || op->tx_posted > tx_completed)
            return op;
        uct_op_complete(op, UCS_OK);
    }
    return nullptr;
}

unsigned uct_ep_progress_ops(uct_base_ep_t *ep)
{
    unsigned work_count = 0;

    for (; !ucs_list_is_empty(&ep->outgoing); work_count++) {
        uct_op_t *op = ucs_list_first(&ep->outgoing, uct_op_t, link);
        size_t remaining = op->range.length + op->zcopy.remaining;
        if (!op->send(ep, op)) {
            work_count += op->range.length + op->zcopy.remaining != remaining;
            break;
        }
        if (op->awaits == UCT_AWAIT_NOTHING) {
            uct_op_complete(op, UCS_OK);
        } else {
            ucs_list_remove(&op->link);
            ucs_list_append(&ep->awaiting, &op->link);
        }
    }
    if (ep->conn)
        uct_ep_complete_flushes(ep, ep->conn->tx_completed, &work_count);
    return work_count;
}

bool uct_ep_is_idle(const uct_base_ep_t *ep)
{
    return ep->op_count == 0 && !ep->needs_flush &&
           (!ep->conn || ep->conn->tx_completed >= ep->conn->tx_posted);
}

static bool send_flush(uct_base_ep_t *ep, uct_op_t *op)
{
    op->tx_posted = ep->conn->tx_posted;
    op->zcopy.in_flight = 1;
    if (op->awaits == UCT_AWAIT_REMOTE_FLUSH && ep->conn->rma_ops)
        return ep->conn->rma_ops->flush(ep->conn, uct_op_on_rdma_done, op) == UCS_OK;
    return op->awaits == UCT_AWAIT_TX_COMPLETION ||
           uct_ep_send(ep, UCT_FRAME_FLUSH, 0, nullptr, 0) == UCS_OK;
}

/* Without `comp` the user polls this, so only new writes cause a FLUSH frame. */
static ucs_status_t start_flush(uct_base_ep_t *ep, uct_completion_t *comp)
{
    if (uct_ep_is_idle(ep))
        return take_flush_error(ep);
    if (!ep->conn) /* called from the completion callback of an operation that failed with `ep` */
        return ep->status;
    if (!comp && !ep->needs_flush)
        return UCS_INPROGRESS;

    uct_op_t *op =
        uct_op_create(ep, ep->needs_flush ? UCT_AWAIT_REMOTE_FLUSH : UCT_AWAIT_TX_COMPLETION, comp);
    if (!op)
        return UCS_ERR_NO_MEMORY;
    op->send = send_flush;
    ep->needs_flush = false;
    return uct_op_start(op);
}

static ucs_status_t flush_ep(uct_ep_h super, unsigned flags, uct_completion_t *comp)
{
    uct_base_ep_t *ep = uct_get_base_ep(super);

    if (flags & UCT_FLUSH_FLAG_CANCEL) {
        uct_ep_fail(ep, UCS_ERR_CANCELED);
        return UCS_OK;
    }
    if (ep->conn && !ep->in_pending && !ucs_list_is_empty(&ep->pending))
        return UCS_ERR_NO_RESOURCE;

    ucs_status_t status = start_flush(ep, comp);
    if (status == UCS_OK || comp)
        uct_ep_update_stats(ep, UCS_OP_FLUSH, 0, UCS_OK);
    return status;
}

/* Joins the flushes of an interface's endpoints into the user's completion. */
typedef struct {
    uct_completion_t super;
    uct_completion_t *user_comp;
} iface_flush_t;

static void complete_iface_flush(uct_completion_t *super)
{
    iface_flush_t flush = *(iface_flush_t *)super;

    free(super);
    decrement_completion(flush.user_comp, flush.super.status);
}

static ucs_status_t flush_iface(uct_iface_h iface, unsigned flags, uct_completion_t *comp)
{
    UCT_LOCK_WORKER(iface);
    uct_completion_t total = {.func = complete_iface_flush};
    iface_flush_t *flush = nullptr;

    if (flags & UCT_FLUSH_FLAG_CANCEL)
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "uct_iface_flush cannot cancel; call uct_ep_flush on each endpoint");
    if (comp && !(flush = malloc(sizeof(*flush))))
        return ucs_fail_errno("flushing an interface");

    ucs_list_for_each(uct_base_ep_t, ep, &uct_get_base_iface(iface)->eps, iface_link) {
        ucs_status_t status = start_flush(ep, (uct_completion_t *)flush);
        if (status == UCS_INPROGRESS)
            total.count++;
        else if (ep->has_user)
            uct_completion_update_status(&total, status);
    }
    if (flush && total.count > 0) {
        *flush = (iface_flush_t){.super = total, .user_comp = comp};
        return UCS_INPROGRESS; /* NOLINT(clang-analyzer-unix.Malloc): see the callback */
    }
    free(flush);
    return total.status == UCS_OK && total.count > 0 ? UCS_INPROGRESS : total.status;
}

/* The target applies writes in the connection's order. So a fence waits only if a get may still be
 * reading, or if the next operation could bypass the connection. */
static ucs_status_t fence_ep(uct_ep_h super, unsigned)
{
    uct_base_ep_t *ep = uct_get_base_ep(super);

    ucs_full_fence(); /* for accesses to mapped memory; pairs with the peer's own fences */
    if (ep->needs_flush && ep->conn->iface->tl->reach != UCT_REACH_NETWORK &&
        start_flush(ep, nullptr) != UCS_INPROGRESS)
        return UCS_ERR_NO_MEMORY;
    ep->is_fenced = ep->op_count > 0;
    if (ep->conn && ep->conn->rma_ops) {
        ep->conn->rma_ops->fence(ep->conn);
        ep->is_fenced = !ucs_list_is_empty(&ep->outgoing);
    }
    uct_ep_update_can_send(ep);
    return UCS_OK;
}

static ucs_status_t fence_iface(uct_iface_h iface, unsigned flags)
{
    UCT_LOCK_WORKER(iface);
    ucs_status_t status = UCS_OK;

    ucs_list_for_each(uct_base_ep_t, ep, &uct_get_base_iface(iface)->eps, iface_link) {
        if (ep->has_user && status == UCS_OK)
            status = fence_ep(&ep->super, flags);
    }
    return status;
}

void uct_flush_fill_ops(uct_iface_ops_t *ops)
{
    ops->ep_flush = flush_ep;
    ops->ep_fence = fence_ep;
    ops->iface_flush = flush_iface;
    ops->iface_fence = fence_iface;
}
