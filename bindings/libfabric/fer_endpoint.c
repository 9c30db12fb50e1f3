/* Creating, binding, enabling and closing endpoints. */
#include "fer_op.h"

constexpr size_t DEFAULT_MIN_MULTI_RECV = 64;
constexpr int LINGER_MSEC = 1000;
constexpr long DRAIN_POLL_NSEC = 50000;
constexpr size_t MAX_WAIT_SETS = 2 + FER_KIND_COUNT;

static inline fer_ep_t *fid_to_ep(struct fid *fid)
{
    return ucs_container_of(fid, fer_ep_t, fid.fid);
}

/* Lists the wait sets of the queues and counters of `ep`, NULL-terminated. Duplicates are possible.
 */
static void list_wait_sets(const fer_ep_t *ep, fer_wait_set_t *wait_sets[MAX_WAIT_SETS + 1])
{
    if (ep->tx.cq)
        *wait_sets++ = &ep->tx.cq->wait_set;
    if (ep->rx.cq)
        *wait_sets++ = &ep->rx.cq->wait_set;
    for (int kind = 0; kind < FER_KIND_COUNT; kind++) {
        if (ep->counters[kind])
            *wait_sets++ = &ep->counters[kind]->wait_set;
    }
    *wait_sets = nullptr;
}

static int create_worker(fer_ep_t *ep, bool may_sleep)
{
    const fer_domain_t *domain = ep->domain;
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = domain->is_multithreaded
                                                     ? UCS_THREAD_MODE_MULTI
                                                     : UCS_THREAD_MODE_SERIALIZED};
    ucpx_worker_params_t options = {
        .field_mask = UCPX_WORKER_PARAM_FIELD_FLAGS,
        .flags = (may_sleep ? UCPX_WORKER_FLAG_WAKEUP : 0) |
                 (domain->has_auto_progress ? UCPX_WORKER_FLAG_AUTO_PROGRESS : 0)};

    if (ep->worker)
        return 0;
    ucs_status_t status = ucpx_worker_create(domain->context, &params, &options, &ep->worker);
    if (status == UCS_OK && (status = fer_rma_set_am_handler(ep)) != UCS_OK) {
        ucp_worker_destroy(ep->worker);
        ep->worker = nullptr;
    }
    return fer_convert_status(status);
}

/* Wake-up support adds overhead for senders, so the worker has it only if a bound queue or counter
 * has a wait object. */
static int enable_ep(fer_ep_t *ep)
{
    fer_wait_set_t *wait_sets[MAX_WAIT_SETS + 1];
    bool may_sleep = false;

    if (!ep->av)
        return fer_fail(FI_ENOAV, "bind an address vector before fi_enable\n");
    list_wait_sets(ep, wait_sets);
    if (!wait_sets[0] && !ep->domain->has_auto_progress)
        return fer_fail(FI_ENOCQ, "bind a completion queue or a counter before fi_enable; "
                                  "progress happens when the queue or counter is read\n");
    for (fer_wait_set_t **wait_set = wait_sets; *wait_set; wait_set++)
        may_sleep |= (*wait_set)->epoll_fd >= 0;

    int error = create_worker(ep, may_sleep);
    if (!error)
        ucs_store_release(&ep->enabled, true); /* pairs with fer_ep_is_enabled */
    for (fer_wait_set_t **wait_set = wait_sets; *wait_set && !error; wait_set++)
        error = fer_wait_set_watch(*wait_set, ep);
    return error;
}

static int bind_cq(fer_ep_t *ep, fer_cq_t *cq, uint64_t flags)
{
    if (!(flags & (FI_TRANSMIT | FI_RECV)) ||
        (flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)))
        return -FI_EBADFLAGS;
    if (cq->wait_set.domain != ep->domain || ((flags & FI_TRANSMIT) && ep->tx.cq) ||
        ((flags & FI_RECV) && ep->rx.cq))
        return fer_fail(FI_EINVAL,
                        "cannot bind with flags 0x%lx: the direction already has a completion "
                        "queue, or the queue belongs to another domain\n",
                        flags);

    int error = fer_wait_set_add(&cq->wait_set, ep);
    if (!error && (flags & FI_TRANSMIT))
        ep->tx = (fer_direction_t){
            .cq = cq, .selective = flags & FI_SELECTIVE_COMPLETION, .op_flags = ep->tx.op_flags};
    if (!error && (flags & FI_RECV))
        ep->rx = (fer_direction_t){
            .cq = cq, .selective = flags & FI_SELECTIVE_COMPLETION, .op_flags = ep->rx.op_flags};
    return error;
}

static int bind_counter(fer_ep_t *ep, fer_counter_t *counter, uint64_t flags)
{
    static const uint64_t events[FER_KIND_COUNT] = {
        [FER_SEND] = FI_SEND, [FER_WRITE] = FI_WRITE, [FER_READ] = FI_READ, [FER_RECV] = FI_RECV};
    const uint64_t local_events = FI_SEND | FI_WRITE | FI_READ | FI_RECV;

    /* FI_RMA_EVENT is not supported, so the remote flags are accepted and count nothing. */
    if (flags & ~(local_events | FI_REMOTE_READ | FI_REMOTE_WRITE))
        return -FI_EBADFLAGS;
    for (int kind = 0; kind < FER_KIND_COUNT; kind++) {
        if (counter->wait_set.domain != ep->domain ||
            ((flags & events[kind]) && ep->counters[kind]))
            return fer_fail(FI_EINVAL,
                            "cannot bind with flags 0x%lx: the event already has a counter, or the "
                            "counter belongs to another domain\n",
                            flags);
    }

    int error = (flags & local_events) ? fer_wait_set_add(&counter->wait_set, ep) : 0;
    for (int kind = 0; kind < FER_KIND_COUNT && !error; kind++) {
        if (flags & events[kind])
            ep->counters[kind] = counter;
    }
    return error;
}

static int bind_av(fer_ep_t *ep, fer_av_t *av)
{
    if (ep->av || av->domain != ep->domain)
        return fer_fail(FI_EINVAL, "the endpoint already has an address vector, or the address "
                                   "vector belongs to another domain\n");
    ep->av = av;
    ucs_list_append(&av->eps, &ep->av_link);
    return 0;
}

static int bind_object(fer_ep_t *ep, struct fid *object, uint64_t flags)
{
    if (ep->enabled)
        return fer_fail(FI_EOPBADSTATE, "bind objects before fi_enable\n");
    switch (object->fclass) {
    case FI_CLASS_CQ:
        return bind_cq(ep, ucs_container_of(object, fer_cq_t, fid.fid), flags);
    case FI_CLASS_CNTR:
        return bind_counter(ep, ucs_container_of(object, fer_counter_t, fid.fid), flags);
    case FI_CLASS_AV:
        return bind_av(ep, ucs_container_of(object, fer_av_t, fid.fid));
    case FI_CLASS_EQ:
        return 0;
    default:
        return -FI_EINVAL;
    }
}

static int bind_ep(struct fid *fid, struct fid *object, uint64_t flags)
{
    fer_ep_t *ep = fid_to_ep(fid);

    pthread_mutex_lock(&ep->domain->setup_lock);
    int error = bind_object(ep, object, flags);
    pthread_mutex_unlock(&ep->domain->setup_lock);
    return error;
}

static int access_op_flags(fer_ep_t *ep, int command, uint64_t *flags)
{
    uint64_t direction = *flags & (FI_TRANSMIT | FI_RECV);
    fer_direction_t *side = direction == FI_TRANSMIT ? &ep->tx
                            : direction == FI_RECV   ? &ep->rx
                                                     : nullptr;

    if (!side)
        return fer_fail(FI_EINVAL, "flags 0x%lx must have exactly one of FI_TRANSMIT and FI_RECV\n",
                        *flags);
    if (command == FI_GETOPSFLAG)
        *flags = side->op_flags;
    else if (*flags & ~(direction | (side == &ep->tx ? FER_TX_FLAGS : FER_RX_FLAGS)))
        return -FI_EBADFLAGS;
    else
        side->op_flags = *flags & ~direction;
    return 0;
}

static int control_ep(struct fid *fid, int command, void *arg)
{
    fer_ep_t *ep = fid_to_ep(fid);

    if (command == FI_GETOPSFLAG || command == FI_SETOPSFLAG)
        return access_op_flags(ep, command, arg);
    if (command != FI_ENABLE)
        return -FI_ENOSYS;
    pthread_mutex_lock(&ep->domain->setup_lock);
    int error = enable_ep(ep);
    pthread_mutex_unlock(&ep->domain->setup_lock);
    return error;
}

static int get_name(fid_t fid, void *name, size_t *length)
{
    fer_ep_t *ep = fid_to_ep(fid);
    char compact_address[FER_MAX_NAME_SIZE];
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};

    pthread_mutex_lock(&ep->domain->setup_lock);
    int error = create_worker(ep, true); /* the queues may not be bound yet */
    pthread_mutex_unlock(&ep->domain->setup_lock);
    if (error || (error = fer_convert_status(ucp_worker_query(ep->worker, &attr))))
        return error;

    error = fer_convert_status(
        ucpx_address_shorten(attr.address, compact_address, ep->domain->name_size));
    ucp_worker_release_address(ep->worker, attr.address);
    return error ? error : fer_copy_out(name, length, compact_address, ep->domain->name_size);
}

/* Gives outstanding operations LINGER_MSEC to complete. An injected write has no completion entry
 * that the user could have waited for, so no timeout applies until that write is transmitted. */
static void drain_ep(fer_ep_t *ep)
{
    ucs_status_ptr_t flush = ucp_worker_flush_nbx(ep->worker, &(ucp_request_param_t){});
    uint64_t deadline = fer_compute_deadline(LINGER_MSEC);

    if (!UCS_PTR_IS_PTR(flush))
        return;
    while (ucp_request_check_status(flush) == UCS_INPROGRESS && fer_get_remaining_ms(deadline) > 0)
        ucp_worker_progress(ep->worker);
    ucp_request_free(flush);

    for (size_t i = 0; i < ep->peer_capacity; i++)
        fer_rma_send_marker(ep, ep->peers[i]);
    while (ep->marker_count > 0) {
        if (!ucp_worker_progress(ep->worker))
            nanosleep(&(struct timespec){.tv_sec = 0, .tv_nsec = DRAIN_POLL_NSEC}, nullptr);
    }
}

static int close_ep(struct fid *fid)
{
    fer_ep_t *ep = fid_to_ep(fid);
    fer_domain_t *domain = ep->domain;
    fer_wait_set_t *wait_sets[MAX_WAIT_SETS + 1];

    pthread_mutex_lock(&domain->setup_lock);
    list_wait_sets(ep, wait_sets);
    for (fer_wait_set_t **wait_set = wait_sets; *wait_set; wait_set++)
        fer_wait_set_remove(*wait_set, ep);
    fer_lock_domain(domain);
    ep->closing = true;
    fer_unlock_domain(domain);
    if (ep->av)
        ucs_list_remove(&ep->av_link);
    pthread_mutex_unlock(&domain->setup_lock);

    if (ep->worker) {
        drain_ep(ep);
        ucp_worker_destroy(ep->worker);
    }
    fer_ops_free(domain, &ep->pending);
    free(ep->peers);
    free(ep);
    domain->refcount--;
    return 0;
}

static int get_option(fid_t fid, int level, int name, void *value, size_t *length)
{
    return level == FI_OPT_ENDPOINT && name == FI_OPT_MIN_MULTI_RECV
               ? fer_copy_out(value, length, &fid_to_ep(fid)->min_multi_recv, sizeof(size_t))
               : -FI_ENOPROTOOPT;
}

/* UCP calls the CUDA driver to copy GPU memory, and to detect a buffer's memory type. */
static int set_cuda_api_permitted(const bool *is_permitted, size_t length)
{
    if (length != sizeof(*is_permitted))
        return -FI_EINVAL;
    return *is_permitted ? 0
                         : fer_fail(FI_EOPNOTSUPP, "FI_OPT_CUDA_API_PERMITTED cannot be false\n");
}

static int set_option(fid_t fid, int level, int name, const void *value, size_t length)
{
    if (level == FI_OPT_ENDPOINT && name == FER_OPT_CUDA_API_PERMITTED)
        return set_cuda_api_permitted(value, length);
    if (level != FI_OPT_ENDPOINT || name != FI_OPT_MIN_MULTI_RECV)
        return -FI_ENOPROTOOPT;
    if (length != sizeof(size_t))
        return -FI_EINVAL;
    memcpy(&fid_to_ep(fid)->min_multi_recv, value, length);
    return 0;
}

static struct fi_ops fid_ops = FER_FID_OPS(close_ep, bind_ep, control_ep);

static struct fi_ops_ep ep_ops = {.size = sizeof(ep_ops),
                                  .cancel = fer_cancel_receive,
                                  .getopt = get_option,
                                  .setopt = set_option,
                                  .tx_ctx = FER_UNSUPPORTED,
                                  .rx_ctx = FER_UNSUPPORTED,
                                  .rx_size_left = FER_UNSUPPORTED,
                                  .tx_size_left = FER_UNSUPPORTED};

static struct fi_ops_cm cm_ops = {.size = sizeof(cm_ops),
                                  .setname = FER_UNSUPPORTED,
                                  .getname = get_name,
                                  .getpeer = FER_UNSUPPORTED,
                                  .connect = FER_UNSUPPORTED,
                                  .listen = FER_UNSUPPORTED,
                                  .accept = FER_UNSUPPORTED,
                                  .reject = FER_UNSUPPORTED,
                                  .shutdown = FER_UNSUPPORTED,
                                  .join = FER_UNSUPPORTED};

int fer_ep_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep_p,
                void *context)
{
    if (!info || (info->ep_attr && info->ep_attr->type != FI_EP_RDM))
        return fer_fail(FI_EINVAL,
                        "info must come from fi_getinfo, with ep_attr->type FI_EP_RDM\n");
    fer_ep_t *ep = malloc(sizeof(*ep));
    if (!ep)
        return -FI_ENOMEM;

    *ep = (fer_ep_t){.fid = {.fid = {.fclass = FI_CLASS_EP, .context = context, .ops = &fid_ops},
                             .ops = &ep_ops,
                             .cm = &cm_ops,
                             .msg = &fer_msg_ops,
                             .rma = &fer_rma_ops,
                             .tagged = &fer_tagged_ops,
                             .atomic = &fer_atomic_ops},
                     .domain = ucs_container_of(domain, fer_domain_t, fid),
                     .caps = info->caps,
                     .tx.op_flags = info->tx_attr ? info->tx_attr->op_flags : 0,
                     .rx.op_flags = info->rx_attr ? info->rx_attr->op_flags : 0,
                     .min_multi_recv = DEFAULT_MIN_MULTI_RECV};
    ucs_list_init(&ep->pending);
    ep->domain->refcount++;
    *ep_p = &ep->fid;
    return 0;
}
