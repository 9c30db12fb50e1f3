/* Creating, connecting and destroying endpoints, and their pending requests. */
#include <ucs/debug/log.h>
#include <uct/iface/iface_ep.h>

#include <stdlib.h>

/* Pending requests that one progress call runs for an endpoint, so that input is served too. */
constexpr unsigned PENDING_BUDGET = 1024;

void uct_ep_update_can_send(uct_base_ep_t *ep)
{
    ep->can_send = ep->status == UCS_OK && !ep->is_fenced && ucs_list_is_empty(&ep->outgoing) &&
                   (ep->in_pending || ucs_list_is_empty(&ep->pending));
    ep->short_limit = ep->can_send && !ep->is_instrumented ? UCT_MAX_SPLIT + 1 : 0;
}

void uct_ep_schedule(uct_base_ep_t *ep)
{
    uct_base_iface_t *iface = uct_ep_get_iface(ep);

    iface->has_new_work = true;
    if (ucs_list_is_empty(&ep->schedule_link))
        ucs_list_append(&iface->scheduled_eps, &ep->schedule_link);
    uct_ep_update_can_send(ep);
}

static void free_ep(ucs_deferred_free_t *deferred_free)
{
    free(ucs_container_of(deferred_free, uct_base_ep_t, deferred_free));
}

static uct_base_ep_t *create_ep(uct_base_iface_t *iface)
{
    uct_base_ep_t *ep = malloc(sizeof(*ep));
    if (!ep) {
        ucs_fail_errno("creating an endpoint");
        return nullptr;
    }

    *ep = (uct_base_ep_t){.super.iface = &iface->super,
                          .is_instrumented = iface->is_instrumented,
                          .status = UCS_ERR_NOT_CONNECTED,
                          .deferred_free.destroy = free_ep};
    ucs_list_init(&ep->outgoing);
    ucs_list_init(&ep->awaiting);
    ucs_list_init(&ep->pending);
    ucs_list_init(&ep->schedule_link);
    ucs_list_append(&iface->eps, &ep->iface_link);
    return ep;
}

static void attach_conn(uct_base_ep_t *ep, uct_conn_t *conn)
{
    conn->user = ep;
    ep->conn = conn;
    ep->status = UCS_OK;
    snprintf(ep->name, sizeof(ep->name), "%s endpoint to %s", conn->iface->tl->name,
             conn->peer.name);
    uct_ep_update_can_send(ep);
}

static ucs_status_t accept_conn(uct_conn_t *conn)
{
    uct_base_ep_t *ep = create_ep(conn->iface->params.user);
    if (!ep)
        return UCS_ERR_NO_MEMORY;
    ep->is_accepted = true;
    attach_conn(ep, conn);
    return UCS_OK;
}

ucs_status_t uct_ep_connect_to_ep(uct_ep_h ep, const uct_device_addr_t *dev_addr,
                                  const uct_ep_addr_t *ep_addr)
{
    UCT_LOCK_WORKER(ep->iface);
    uct_base_ep_t *base = uct_get_base_ep(ep);
    uct_conn_t *conn;

    if (*base->name)
        return ucs_fail(UCS_ERR_ALREADY_EXISTS,
                        "uct_ep_connect_to_ep: the %s has been connected before; create another",
                        base->name);
    ucs_status_t status = uct_iface_connect(uct_ep_get_iface(base), dev_addr, ep_addr, &conn);
    if (status == UCS_OK)
        attach_conn(base, conn);
    return status;
}

ucs_status_t uct_ep_get_address(uct_ep_h ep, uct_ep_addr_t *addr)
{
    return uct_iface_get_address(ep->iface, (uct_iface_addr_t *)addr);
}

ucs_status_t uct_ep_create(const uct_ep_params_t *params, uct_ep_h *ep_p)
{
    uct_iface_h iface = UCS_FIELD_OR(params, UCT_EP_PARAM_FIELD_IFACE, iface, nullptr);

    if (params->field_mask & (UCT_EP_PARAM_FIELD_SOCKADDR | UCT_EP_PARAM_FIELD_CM))
        return ucs_fail(UCS_ERR_UNSUPPORTED, "uct_ep_create: UCT does not connect to a socket "
                                             "address; give the peer's addresses, or use UCP");
    if (!iface)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "uct_ep_create: set `iface` and UCT_EP_PARAM_FIELD_IFACE");

    UCT_LOCK_WORKER(iface);
    uct_base_ep_t *ep = create_ep(uct_get_base_iface(iface));
    if (!ep)
        return UCS_ERR_NO_MEMORY;
    if (params->field_mask & (UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR)) {
        ucs_status_t status = uct_ep_connect_to_ep(
            &ep->super, UCS_FIELD_OR(params, UCT_EP_PARAM_FIELD_DEV_ADDR, dev_addr, nullptr),
            (const void *)UCS_FIELD_OR(params, UCT_EP_PARAM_FIELD_IFACE_ADDR, iface_addr, nullptr));
        if (status != UCS_OK) {
            uct_ep_release(ep);
            return status;
        }
    }
    ep->has_user = true;
    *ep_p = &ep->super;
    return UCS_OK;
}

static void complete_all_ops(uct_base_ep_t *ep, ucs_status_t status)
{
    ep->status = status;
    ep->needs_flush = false;
    uct_ep_update_can_send(ep);
    while (ep->op_count > 0) {
        ucs_list_t *oldest = ucs_list_is_empty(&ep->awaiting) ? &ep->outgoing : &ep->awaiting;
        uct_op_complete(ucs_list_first(oldest, uct_op_t, link), status);
    }
}

void uct_ep_fail(uct_base_ep_t *ep, ucs_status_t status)
{
    uct_conn_t *conn = ep->conn;

    ep->conn = nullptr;
    if (conn)
        conn->ops.close(conn);
    complete_all_ops(ep, status);
}

static void detach_user(uct_base_ep_t *ep)
{
    if (ep->has_user && ep->is_instrumented && *ep->name)
        ucs_stats_report(&ep->stats, ep->name);
    ep->has_user = false;
    ucs_list_init(&ep->pending);
}

void uct_ep_release(uct_base_ep_t *ep)
{
    detach_user(ep);
    uct_ep_fail(ep, UCS_ERR_CANCELED);
    ep->is_closing = false;
    ucs_list_remove(&ep->iface_link);
    ucs_list_detach(&ep->schedule_link);
    ucs_loop_defer_free(&uct_ep_get_iface(ep)->loop, &ep->deferred_free);
}

static bool send_last_frame(uct_base_ep_t *ep, uct_op_t *)
{
    return uct_ep_send(ep, UCT_FRAME_LAST, 0, nullptr, 0) == UCS_OK;
}

void uct_ep_destroy(uct_ep_h ep)
{
    uct_base_ep_t *base = uct_get_base_ep(ep);
    if (uct_md_is_inherited(uct_ep_get_iface(base)->md))
        return;

    UCT_LOCK_WORKER(ep->iface);
    if (base->conn && base->conn->rma_ops) { /* only a close stops the NIC's access to buffers */
        uct_ep_release(base);
        return;
    }
    detach_user(base);
    complete_all_ops(base, UCS_ERR_CANCELED);
    base->is_closing = true;

    uct_op_t *last;
    if (base->conn && base->conn->same_worker &&
        (last = uct_op_create(base, UCT_AWAIT_NOTHING, nullptr))) {
        last->send = send_last_frame; /* closing now would drop the undelivered frames */
        uct_op_start(last);
    } else if (uct_ep_is_idle(base)) {
        uct_ep_release(base);
    } else {
        uct_ep_schedule(base);
    }
}

static void handle_disconnect(uct_conn_t *conn, ucs_status_t status, bool orderly)
{
    uct_base_ep_t *ep = conn->user;
    uct_base_iface_t *iface = uct_ep_get_iface(ep);

    if (!ep->has_user) {
        uct_ep_release(ep);
        return;
    }
    if (!orderly || !uct_ep_is_idle(ep)) {
        ep->flush_error = status;
        if (!iface->error_handler)
            ucs_error("the %s failed: %s; set err_handler to recover", ep->name,
                      ucs_status_string(status));
    }
    uct_ep_fail(ep, status);
    if (ep->has_user && !ucs_list_is_empty(&ep->pending))
        uct_ep_schedule(ep);
    if (ep->has_user && iface->error_handler)
        iface->error_handler(iface->error_arg, &ep->super, status);
}

const uct_conn_callbacks_t uct_base_conn_callbacks = {
    .on_frame = uct_ep_on_frame, .on_accept = accept_conn, .on_disconnect = handle_disconnect};

ucs_status_t uct_ep_check(uct_ep_h ep, unsigned, uct_completion_t *)
{
    UCT_LOCK_WORKER(ep->iface);
    uct_base_ep_t *base = uct_get_base_ep(ep);

    if (base->conn) /* with no space for a probe, the frames in flight detect a failure */
        uct_ep_send(base, UCT_FRAME_PROBE, 0, nullptr, 0);
    return base->status;
}

static uct_pending_req_t *dequeue_pending(ucs_list_t *queue)
{
    uct_pending_req_t *request = ucs_list_first(queue, uct_pending_req_t, priv);
    ucs_list_remove((ucs_list_t *)request->priv);
    return request;
}

ucs_status_t uct_base_ep_pending_add(uct_ep_h ep, uct_pending_req_t *request, unsigned)
{
    uct_base_ep_t *base = uct_get_base_ep(ep);

    ucs_list_append(&base->pending, (ucs_list_t *)request->priv);
    uct_ep_schedule(base);
    return UCS_OK;
}

void uct_base_ep_pending_purge(uct_ep_h ep, uct_pending_purge_callback_t callback, void *arg)
{
    uct_base_ep_t *base = uct_get_base_ep(ep);
    ucs_list_t purged;

    ucs_list_init(&purged);
    ucs_list_splice(&purged, &base->pending);
    uct_ep_update_can_send(base);
    while (callback && !ucs_list_is_empty(&purged))
        callback(dequeue_pending(&purged), arg);
}

/* A request is dequeued while it runs, since it may free itself. Requests also run on a failed
 * `ep`, where their sends return ep->status. */
static unsigned run_pending(uct_base_ep_t *ep)
{
    unsigned work_count = 0;

    ep->in_pending = true;
    uct_ep_update_can_send(ep);
    while (!ucs_list_is_empty(&ep->pending) && (ep->can_send || ep->status != UCS_OK)) {
        if (work_count == PENDING_BUDGET) {
            uct_ep_schedule(ep);
            break;
        }
        uct_pending_req_t *request = dequeue_pending(&ep->pending);
        ucs_status_t status = request->func(request);
        if (status != UCS_OK && ep->has_user)
            ucs_list_prepend(&ep->pending, (ucs_list_t *)request->priv);
        if (status < UCS_OK)
            break;
        work_count++;
    }
    ep->in_pending = false;
    uct_ep_update_can_send(ep);
    return work_count;
}

static unsigned progress_ep(uct_base_ep_t *ep)
{
    unsigned work_count = uct_ep_progress_ops(ep);

    work_count += run_pending(ep);
    if (ep->is_closing && ep->conn && !ep->conn->same_worker) {
        if (uct_ep_is_idle(ep))
            uct_ep_release(ep);
    } else if (ep->op_count == 0 && ucs_list_is_empty(&ep->pending)) {
        ucs_list_detach(&ep->schedule_link);
    }
    return work_count;
}

unsigned uct_iface_progress_eps(uct_base_iface_t *iface)
{
    ucs_list_t batch;
    unsigned work_count = 0;

    iface->has_new_work = false;
    ucs_list_init(&batch);
    ucs_list_splice(&batch, &iface->scheduled_eps);
    while (!ucs_list_is_empty(&batch)) {
        uct_base_ep_t *ep = ucs_list_first(&batch, uct_base_ep_t, schedule_link);
        ucs_list_remove(&ep->schedule_link);
        ucs_list_append(&iface->scheduled_eps, &ep->schedule_link);
        work_count += progress_ep(ep);
    }
    iface->loop.work |= work_count;
    return work_count;
}
