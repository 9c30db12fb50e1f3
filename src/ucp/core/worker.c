#include <ucp/core/address.h>
#include <ucp/core/lane.h>
#include <ucs/debug/assert.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <uct/cm/hello.h>
#include <uct/mem/memtype.h>
#include <uct/tl/tl_settings.h>

#include <stdlib.h>

/* With fewer unexpected bytes, UCX_MAX_UNEXPECTED=auto skips the slow query of the memory size. */
constexpr size_t MIN_AUTO_UNEXPECTED_LIMIT = 16UL * UCS_MIB;

static ucs_status_t open_ifaces(ucp_worker_t *worker)
{
    const ucs_config_t *config = worker->context->config;
    uct_tl_iface_params_t params = {.loop = &worker->loop,
                                    .callbacks = &worker->worker_class->conn_callbacks,
                                    .user = worker,
                                    .self = worker->identity,
                                    .config = config};
    size_t count = 0;

    for (const uct_tl_t *const *tl = worker->context->transports; *tl; tl++) {
        ucs_status_t status = (*tl)->open(&params, &worker->ifaces[count]);
        if (status == UCS_OK)
            count++;
        else if (status != UCS_ERR_NO_DEVICE)
            return status;
    }
    if (count == 0)
        return ucs_fail(
            UCS_ERR_NO_DEVICE,
            "no device matches UCX_TLS=%s and UCX_NET_DEVICES=%s; `ucx_info -d` lists them",
            uct_get_settings(config)->tls, uct_get_settings(config)->net_devices);
    return UCS_OK;
}

static void init_fields(ucp_worker_t *worker, ucp_context_t *context,
                        const ucp_worker_params_t *params, uint64_t flags)
{
    *worker = (ucp_worker_t){
        .context = context,
        .thread_mode = UCS_FIELD_OR(params, UCP_WORKER_PARAM_FIELD_THREAD_MODE, thread_mode,
                                    UCS_THREAD_MODE_SINGLE),
        .am_alignment =
            ucs_max(1, UCS_FIELD_OR(params, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, am_alignment, 1)),
        .client_id = UCS_FIELD_OR(params, UCP_WORKER_PARAM_FIELD_CLIENT_ID, client_id, 0),
        .identity =
            uct_identity_new((context->features & UCP_FEATURE_WAKEUP) ||
                             (flags & (UCPX_WORKER_FLAG_WAKEUP | UCPX_WORKER_FLAG_AUTO_PROGRESS))),
        .is_instrumented = ucs_is_instrumented(),
        .max_unexpected_bytes = context->settings->max_unexpected,
        .signal.fd = -1,
        .user_epoll_fd = -1,
    };
    if (flags & UCPX_WORKER_FLAG_AUTO_PROGRESS)
        worker->thread_mode = UCS_THREAD_MODE_MULTI;
    worker->threaded = worker->thread_mode == UCS_THREAD_MODE_MULTI;
    if (worker->threaded)
        ucs_lock_init(&worker->lock);
    ucp_set_name(worker->name, UCS_FIELD_OR(params, UCP_WORKER_PARAM_FIELD_NAME, name, nullptr),
                 "worker", worker);
    ucs_pool_init(&worker->requests,
                  &(ucs_pool_params_t){.object_size = sizeof(ucp_request_t) + context->request_size,
                                       .scratch_size = sizeof(ucp_request_t),
                                       .init = context->request_init,
                                       .cleanup = context->request_cleanup});
    ucs_list_init(&worker->scheduled);
    ucs_list_init(&worker->unflushed);
    ucs_list_init(&worker->stall_peers);
    ucs_list_init(&worker->postponed);
    ucs_list_init(&worker->rdescs);
    ucs_list_init(&worker->readable_streams);
    ucs_list_init(&worker->peers);
    ucs_list_init(&worker->listeners);

    uct_region_reader_init(&worker->region_reader, &context->region_table);
}

static ucs_status_t check_params(const ucp_context_t *context, const ucp_worker_params_t *params)
{
    if (!params)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "ucp_worker_create: `params` is NULL");
    if ((params->field_mask & UCP_WORKER_PARAM_FIELD_THREAD_MODE) &&
        (unsigned)params->thread_mode >= UCS_THREAD_MODE_LAST)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "ucp_worker_create: invalid thread mode %u",
                        params->thread_mode);
    if ((params->field_mask & UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT) &&
        __builtin_popcountl(params->am_alignment) > 1)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_worker_create: am_alignment %zu is not a power of two",
                        params->am_alignment);
    return ucp_context_check_not_inherited(context, "ucp_worker_create");
}

static void init_services(ucp_worker_t *worker, const ucp_worker_class_t *worker_class)
{
    worker->worker_class = worker_class;
    for (auto service = worker_class->services; *service; service++) {
        for (unsigned type = 0; type < UCP_FRAME_COUNT; type++) {
            if ((*service)->frame_handlers[type])
                worker->frame_handlers[type] = (*service)->frame_handlers[type];
        }
    }
    for (unsigned type = 0; type < UCP_FRAME_COUNT; type++)
        ucs_assert(worker->frame_handlers[type]);
    UCP_CALL_SERVICES(worker, init, worker);
}

ucs_status_t ucp_worker_new(const ucp_worker_class_t *worker_class, ucp_context_t *context,
                            const ucp_worker_params_t *params, const ucpx_worker_params_t *options,
                            ucp_worker_h *worker_p)
{
    uint64_t flags = options ? UCS_FIELD_OR(options, UCPX_WORKER_PARAM_FIELD_FLAGS, flags, 0) : 0;
    bool has_progress_thread = flags & UCPX_WORKER_FLAG_AUTO_PROGRESS;
    ucs_status_t status = check_params(context, params);
    if (status != UCS_OK)
        return status;

    ucp_worker_t *worker = aligned_alloc(alignof(ucp_worker_t), worker_class->worker_size);
    if (!worker)
        return ucs_fail_errno("creating a worker");

    init_fields(worker, context, params, flags);
    init_services(worker, worker_class);
    uct_gpu_load_drivers();
    status = ucs_loop_init(&worker->loop);
    if (status == UCS_OK &&
        (status = ucp_wakeup_init(worker, params, has_progress_thread)) == UCS_OK &&
        (status = open_ifaces(worker)) == UCS_OK)
        ucs_loop_boost_fd_polling(&worker->loop);
    if (status != UCS_OK ||
        (has_progress_thread && (status = ucp_progress_thread_start(worker)) != UCS_OK)) {
        ucp_worker_destroy(worker);
        return status;
    }
    *worker_p = worker;
    return UCS_OK;
}

void ucp_worker_destroy(ucp_worker_h worker)
{
    if (ucp_context_is_inherited(worker->context))
        return;

    ucp_progress_thread_stop(worker);
    worker->is_destroying = true;
    while (!ucs_list_is_empty(&worker->peers))
        ucp_peer_destroy(ucs_list_first(&worker->peers, ucp_peer_t, link));
    UCP_CALL_SERVICES(worker, cleanup, worker);
    for (uct_tl_iface_t **iface = worker->ifaces; *iface; iface++)
        (*iface)->tl->close(*iface);
    ucs_stats_report(&worker->stats, worker->name);

    uct_region_reader_cleanup(&worker->region_reader);
    ucp_wakeup_cleanup(worker);
    ucs_loop_cleanup(&worker->loop);
    ucs_map_cleanup(&worker->peers_by_id);
    ucs_map_cleanup(&worker->failed_epochs[0]);
    ucs_map_cleanup(&worker->failed_epochs[1]);
    ucs_map_cleanup(&worker->cm_conns);
    ucs_ids_cleanup(&worker->ids);
    ucs_pool_cleanup(&worker->requests);
    if (worker->threaded)
        ucs_lock_cleanup(&worker->lock);
    free(worker);
}

static UCS_F_ALWAYS_INLINE unsigned progress_worker(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->in_progress))
        return 0;

    worker->in_progress = true;
    unsigned work_count = ucs_loop_progress(&worker->loop);
    if (ucs_unlikely(!ucs_list_is_empty(&worker->scheduled)))
        work_count += ucp_worker_progress_lanes(worker);
    worker->in_progress = false;
    return work_count;
}

unsigned ucp_worker_progress_locked(ucp_worker_t *worker)
{
    return progress_worker(worker);
}

static UCS_F_NOINLINE void yield_cpu(ucp_worker_t *worker)
{
    worker->loop.yield_due = false;
    if (worker->loop.work)
        return;
    ucp_worker_leave(worker);
    ucs_loop_yield();
    ucp_worker_enter(worker);
}

static UCS_F_NOINLINE unsigned progress_threaded(ucp_worker_t *worker)
{
    if (!ucs_lock_try_biased(&worker->lock)) {
        ucs_lock_yield_to_waiters(&worker->lock);
        ucs_lock_acquire_shared(&worker->lock);
        ucs_store_relaxed(&worker->has_user_progress,
                          true); /* a progress thread revokes the bias */
    }
    unsigned work_count = progress_worker(worker);
    if (ucs_unlikely(worker->loop.yield_due))
        yield_cpu(worker);
    ucp_worker_unlock(worker);
    return work_count;
}

unsigned ucp_worker_progress(ucp_worker_h worker)
{
    if (ucs_unlikely(worker->threaded))
        return progress_threaded(worker);

    unsigned work_count = progress_worker(worker);
    if (ucs_unlikely(worker->loop.yield_due))
        yield_cpu(worker);
    return work_count;
}

bool ucp_worker_can_buffer_unexpected(ucp_worker_t *worker)
{
    if (worker->max_unexpected_bytes == UCS_SETTING_AUTO &&
        worker->unexpected_bytes >= MIN_AUTO_UNEXPECTED_LIMIT)
        worker->max_unexpected_bytes = ucs_get_memory_size() / 4;
    if (worker->unexpected_bytes <= worker->max_unexpected_bytes)
        return true;

    if (!worker->is_unexpected_limit_reported)
        ucs_warn("unexpected messages use %zu bytes, above UCX_MAX_UNEXPECTED=%zu; their senders "
                 "are paused until matching receives are posted",
                 worker->unexpected_bytes, worker->max_unexpected_bytes);
    worker->is_unexpected_limit_reported = true;
    return false;
}

void ucp_worker_report_no_memory(ucp_worker_t *worker)
{
    if (!worker->is_unexpected_limit_reported)
        ucs_fail_errno("storing an unexpected message, so its sender is paused");
    worker->is_unexpected_limit_reported = true;
}

void ucp_worker_defer_free(ucp_worker_t *worker, ucs_deferred_free_t *deferred_free)
{
    if (worker->in_progress)
        ucs_loop_defer_free(&worker->loop, deferred_free);
    else
        deferred_free->destroy(deferred_free);
}

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr)
{
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_THREAD_MODE)
        attr->thread_mode = worker->thread_mode;
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER)
        attr->max_am_header = UCP_MAX_HEADER;
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_NAME)
        memcpy(attr->name, worker->name, sizeof(attr->name));
    if (attr->field_mask & UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING)
        attr->max_debug_string = UCP_REQUEST_TEXT_SIZE;
    if (!(attr->field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS))
        return UCS_OK;

    uint32_t flags = UCS_FIELD_OR(attr, UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS, address_flags, 0);
    return ucp_address_pack(worker, flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY, &attr->address,
                            &attr->address_length);
}

void ucp_worker_print_info(ucp_worker_h worker, FILE *stream)
{
    UCP_WORKER_LOCK_SCOPE(worker);
    fprintf(stream, "#\n# Ferrule %s at %s\n#\n#   thread mode: %s\n#    transports:", worker->name,
            worker->identity.name, ucs_thread_mode_names[worker->thread_mode]);
    for (uct_tl_iface_t **iface = worker->ifaces; *iface; iface++)
        fprintf(stream, " %s", (*iface)->tl->name);
    fprintf(stream, "\n#         peers: %zu\n#    unexpected: %zu bytes\n#\n",
            worker->peers_by_id.count, worker->unexpected_bytes);
    if (worker->is_instrumented)
        ucs_stats_print(&worker->stats, worker->name, stream);
}
