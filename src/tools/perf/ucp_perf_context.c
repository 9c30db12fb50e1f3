#include <tools/perf/ucp_perf_context.h>

#include <dlfcn.h>
#include <err.h>
#include <stdlib.h>

constexpr unsigned MIN_API_MINOR = 13;

static const ucp_request_param_t default_request_param;

static bool is_one_sided(const perf_test_t *test)
{
    return test->required_features & (UCP_FEATURE_RMA | UCP_FEATURE_AMO64);
}

static void check_ucp_params(const perf_test_t *test, const perf_params_t *params)
{
    for (int i = 0; i < PERF_BUFFER_COUNT; i++) {
        if (params->layout[i] > PERF_LAYOUT_IOV)
            errx(2, "-D %s is for UCT's tests; UCP has contig and iov",
                 perf_layout_names[params->layout[i]]);
        if (params->layout[i] == PERF_LAYOUT_IOV && is_one_sided(test))
            errx(2, "%s needs contiguous buffers; leave out -D", test->name);
    }
    if (params->recv_data && params->layout[PERF_RECV] == PERF_LAYOUT_IOV)
        errx(2, "-r recv_data has no receive buffer to describe; give -D iov,contig");
    if ((test->required_features & UCP_FEATURE_STREAM) && perf_get_message_size(params) == 0)
        errx(2, "a stream has no empty messages; give -s 1 or more");
    if (*params->transport || *params->device)
        errx(2, "-x and -d are for UCT's tests; for %s set UCX_TLS and UCX_NET_DEVICES",
             test->name);
}

static ucp_context_h create_ucp_context(const perf_context_t *perf_context)
{
    const perf_params_t *params = perf_context->params;
    ucp_params_t context_params = {.field_mask =
                                       UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                                   .features = perf_context->test->required_features,
                                   .mt_workers_shared = params->threads > 1};
    ucp_context_h context;

    if ((perf_context->test->flags & PERF_ATOMIC) && perf_context->size == sizeof(uint32_t))
        context_params.features = UCP_FEATURE_AMO32;
    if (perf_context->test->pattern == PERF_STREAM)
        context_params.features |= UCP_FEATURE_TAG; /* for PERF_TAG_DONE */
    if ((params->memory[PERF_SEND] || params->memory[PERF_RECV]) &&
        !dlopen("libcuda.so.1", RTLD_LAZY))
        errx(1, "-m needs CUDA's driver: %s", dlerror());
    if (params->wakeup || params->sleep)
        context_params.features |= UCP_FEATURE_WAKEUP;
    tool_check_status(
        ucp_init_version(UCP_API_MAJOR, MIN_API_MINOR, &context_params, nullptr, &context),
        "ucp_init");
    return context;
}

void perf_ucp_open(perf_context_t *perf_context, const perf_context_t *first)
{
    perf_ucp_context_t *ucp = perf_to_ucp(perf_context);
    ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = perf_context->params->thread_mode};
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                      .id = PERF_AM_ID,
                                      .cb = perf_ucp_handle_am,
                                      .arg = ucp};

    ucp->owns_context = !first;
    ucp->context =
        first ? ((const perf_ucp_context_t *)first)->context : create_ucp_context(perf_context);
    tool_check_status(ucp_worker_create(ucp->context, &worker_params, &ucp->worker),
                      "ucp_worker_create");
    ucp->efd = -1;
    if (perf_context->params->sleep)
        tool_check_status(ucp_worker_get_efd(ucp->worker, &ucp->efd), "ucp_worker_get_efd");
    if (perf_context->test->required_features & UCP_FEATURE_AM)
        tool_check_status(ucp_worker_set_am_recv_handler(ucp->worker, &handler),
                          "ucp_worker_set_am_recv_handler");
    ucp->header = perf_allocate_zeroed(perf_context->params->header_size);
}

static void map_buffer(perf_ucp_context_t *ucp, perf_direction_t direction)
{
    const perf_params_t *params = ucp->base.params;
    perf_buffer_t *buffer = &ucp->base.buffers[direction];
    ucp_mem_h *memh = &ucp->sides[direction].memh;
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_map_params_t map_params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .length = perf_buffer_get_length(buffer),
        .flags = params->nonblock ? UCP_MEM_MAP_NONBLOCK : 0,
        .memory_type = params->memory[direction]};

    if (params->heap)
        map_params.address = buffer->base = perf_allocate_zeroed(map_params.length);
    else
        map_params.flags |= UCP_MEM_MAP_ALLOCATE;
    if (params->heap && !params->pass_memh && !is_one_sided(ucp->base.test))
        return;

    tool_check_status(ucp_mem_map(ucp->context, &map_params, memh), "ucp_mem_map");
    tool_check_status(ucp_mem_query(*memh, &attr), "ucp_mem_query");
    if (!params->heap)
        buffer->base = attr.address;
    if (map_params.memory_type == UCS_MEMORY_TYPE_HOST)
        memset(buffer->base, 0, map_params.length);
}

static ucp_dt_iov_t *create_iov(const perf_buffer_t *buffer)
{
    ucp_dt_iov_t *iov =
        perf_allocate_zeroed(buffer->slot_count * buffer->segment_count * sizeof(*iov));
    char *segment = buffer->base;

    for (size_t i = 0; i < buffer->slot_count * buffer->segment_count; i++) {
        iov[i] =
            (ucp_dt_iov_t){.buffer = segment, .length = buffer->lengths[i % buffer->segment_count]};
        segment += perf_buffer_get_segment_stride(buffer, i % buffer->segment_count);
    }
    return iov;
}

static void init_request_params(perf_ucp_context_t *ucp, perf_direction_t direction)
{
    const perf_params_t *params = ucp->base.params;
    perf_ucp_side_t *side = &ucp->sides[direction];

    side->count = ucp->base.size;
    if (params->layout[direction] == PERF_LAYOUT_IOV) {
        side->param.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
        side->param.datatype = ucp_dt_make_iov();
        side->count = params->segment_count;
        side->iov = create_iov(&ucp->base.buffers[direction]);
    } else if (params->pass_memh) {
        side->param.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
        side->param.memh = side->memh;
    }
    side->window.capacity = params->window;
    side->window.requests = perf_allocate_zeroed(params->window * sizeof(void *));
}

static void exchange_rkeys(perf_ucp_context_t *ucp, perf_direction_t direction)
{
    perf_ucp_side_t *side = &ucp->sides[direction];
    uint64_t address = (uintptr_t)ucp->base.buffers[direction].base;
    void *packed;
    size_t length;

    tool_check_status(ucp_rkey_pack(ucp->context, side->memh, &packed, &length), "ucp_rkey_pack");
    void *remote_data = perf_peer_exchange_bytes(ucp->base.peer, packed, length);
    ucp_rkey_buffer_release(packed);
    tool_check_status(ucp_ep_rkey_unpack(ucp->ep, remote_data, &side->rkey), "ucp_ep_rkey_unpack");
    free(remote_data);
    side->remote_address = perf_peer_exchange_u64(ucp->base.peer, address);
}

/* The failed operation or the control socket reports the peer's failure. */
static void ignore_failure(void *, ucp_ep_h, ucs_status_t) {}

static void create_endpoint(perf_ucp_context_t *ucp)
{
    ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                 .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                 .err_handler = {.cb = ignore_failure}};
    ucp_address_t *address;
    size_t length;

    if (ucp->base.params->error_handling)
        ep_params.field_mask |=
            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    tool_check_status(ucp_worker_get_address(ucp->worker, &address, &length),
                      "ucp_worker_get_address");
    void *remote_data = perf_peer_exchange_bytes(ucp->base.peer, address, length);
    ucp_worker_release_address(ucp->worker, address);
    ep_params.address = remote_data;
    tool_check_status(ucp_ep_create(ucp->worker, &ep_params, &ucp->ep), "ucp_ep_create");
    free(remote_data);
}

/* UCX 1.13 does not fill `entry`. */
static void query_transport_name(perf_ucp_context_t *ucp)
{
    ucp_transport_entry_t entry = {};
    ucp_ep_attr_t attr = {
        .field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
        .transports = {.entries = &entry, .num_entries = 1, .entry_size = sizeof(entry)}};

    if (ucp_ep_query(ucp->ep, &attr) == UCS_OK && entry.transport_name && entry.device_name)
        snprintf(ucp->base.transport, sizeof(ucp->base.transport), "%s/%s", entry.transport_name,
                 entry.device_name);
}

static void connect_ucp(perf_context_t *perf_context)
{
    perf_ucp_context_t *ucp = perf_to_ucp(perf_context);

    create_endpoint(ucp);
    for (int i = 0; i < PERF_BUFFER_COUNT; i++) {
        map_buffer(ucp, i);
        init_request_params(ucp, i);
        if (is_one_sided(perf_context->test))
            exchange_rkeys(ucp, i);
    }
    perf_ucp_complete_request(ucp, ucp_ep_flush_nbx(ucp->ep, &default_request_param), "connecting");
    query_transport_name(ucp);
}

unsigned perf_ucp_progress(void *perf_context)
{
    return ucp_worker_progress(perf_to_ucp(perf_context)->worker);
}

void perf_ucp_sleep(perf_ucp_context_t *ucp)
{
    ucs_status_t status = ucp_worker_arm(ucp->worker);

    if (status == UCS_ERR_BUSY)
        return;
    tool_check_status(status, "ucp_worker_arm");
    perf_peer_wait_fd(ucp->base.peer, ucp->efd);
}

static ucs_status_t wait_for_request(perf_ucp_context_t *ucp, ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    for (unsigned spin_count = 1; (status = ucp_request_check_status(request)) == UCS_INPROGRESS;
         spin_count++)
        perf_ucp_wait(ucp, spin_count);
    ucp_request_free(request);
    return status;
}

void perf_ucp_complete_request(perf_ucp_context_t *ucp, ucs_status_ptr_t request, const char *call)
{
    tool_check_status(wait_for_request(ucp, request), call);
}

void perf_ucp_complete_oldest(perf_ucp_context_t *ucp, perf_window_t *window)
{
    perf_ucp_complete_request(ucp, window->requests[window->first], ucp->base.test->name);
    window->count--;
    if (++window->first == window->capacity)
        window->first = 0;
}

void perf_ucp_finish(perf_context_t *perf_context)
{
    perf_ucp_context_t *ucp = perf_to_ucp(perf_context);

    for (int i = 0; i < PERF_BUFFER_COUNT; i++) {
        while (ucp->sides[i].window.count)
            perf_ucp_complete_oldest(ucp, &ucp->sides[i].window);
    }
    ucp->am_started_count = 0;
    if (is_one_sided(perf_context->test))
        perf_ucp_complete_request(ucp, ucp_ep_flush_nbx(ucp->ep, &default_request_param),
                                  "ucp_ep_flush_nbx");
    if (perf_context->test->pattern != PERF_STREAM ||
        perf_context->peer->is_client == perf_context->peer->is_server)
        return;
    perf_ucp_complete_request(
        ucp,
        perf_context->peer->is_server
            ? ucp_tag_send_nbx(ucp->ep, nullptr, 0, PERF_TAG_DONE, &default_request_param)
            : ucp_tag_recv_nbx(ucp->worker, nullptr, 0, PERF_TAG_DONE, UINT64_MAX,
                               &default_request_param),
        "confirming the last message");
}

/* Ignores the status of the close, because the peer may have closed first. */
void perf_ucp_disconnect(perf_context_t *perf_context)
{
    perf_ucp_context_t *ucp = perf_to_ucp(perf_context);

    for (int i = 0; i < PERF_BUFFER_COUNT; i++) {
        if (ucp->sides[i].rkey)
            ucp_rkey_destroy(ucp->sides[i].rkey);
    }
    wait_for_request(ucp, ucp_ep_close_nbx(ucp->ep, &default_request_param));
}

void perf_ucp_close(perf_context_t *perf_context)
{
    perf_ucp_context_t *ucp = perf_to_ucp(perf_context);

    ucp_worker_destroy(ucp->worker);
    for (int i = 0; i < PERF_BUFFER_COUNT; i++) {
        if (ucp->sides[i].memh)
            ucp_mem_unmap(ucp->context, ucp->sides[i].memh);
        if (perf_context->params->heap)
            free(perf_context->buffers[i].base);
        free(ucp->sides[i].iov);
        free(ucp->sides[i].window.requests);
    }
    free(ucp->header);
    if (ucp->owns_context)
        ucp_cleanup(ucp->context);
}

const perf_api_t perf_ucp_api = {
    PERF_UCP_COMMON_OPS,    .context_size = sizeof(perf_ucp_context_t), .check = check_ucp_params,
    .connect = connect_ucp, .disconnect = perf_ucp_disconnect,
};
