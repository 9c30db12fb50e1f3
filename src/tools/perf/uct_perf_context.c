#include <tools/perf/uct_perf_context.h>

#include <stdlib.h>

static void check_uct_params(const perf_test_t *test, const perf_params_t *params)
{
    perf_layout_t layout = params->layout[PERF_SEND];

    if (layout == PERF_LAYOUT_CONTIG || layout == PERF_LAYOUT_IOV ||
        layout != params->layout[PERF_RECV])
        errx(2, "for UCT's tests, -D is one of short, shortiov, bcopy and zcopy");
    if (params->threads > 1 || params->sleep || params->memory[PERF_SEND] ||
        params->memory[PERF_RECV])
        errx(2, "-T, -E and -m are for UCP's tests; leave them out");
    if (params->header_size > params->segments[0])
        errx(2,
             "-H %lu exceeds the first segment of %lu bytes, which contains the header; lower -H",
             params->header_size, params->segments[0]);
    if (params->stride && test->required_features != PERF_UCT_AM)
        errx(2, "%s needs a contiguous remote buffer; leave out -i", test->name);
}

/* Without -x and -d, selects shared memory. */
static bool is_requested_device(const tool_device_t *device, const void *arg)
{
    const perf_params_t *params = arg;

    if (*params->device)
        return !strcmp(params->device, device->resource.dev_name) &&
               (*params->transport ? tool_device_has_transport(device, params->transport)
                                   : device->resource.dev_type != UCT_DEVICE_TYPE_SELF);
    return *params->transport ? tool_device_has_transport(device, params->transport)
                              : device->resource.dev_type == UCT_DEVICE_TYPE_SHM;
}

/* Returns the maximum message size for `layout`, or 0 if the interface does not support it. */
static size_t get_max_size(const perf_uct_context_t *uct, perf_layout_t layout)
{
    const uct_iface_attr_t *attr = &uct->iface.attr;
    const size_t limits[][PERF_LAYOUT_ZCOPY - PERF_LAYOUT_SHORT + 1] = {
        [PERF_UCT_AM] = {attr->cap.am.max_short, attr->cap.am.max_short, attr->cap.am.max_bcopy,
                         attr->cap.am.max_zcopy},
        [PERF_UCT_PUT] = {attr->cap.put.max_short, 0, attr->cap.put.max_bcopy,
                          attr->cap.put.max_zcopy},
        [PERF_UCT_GET] = {attr->cap.get.max_short, 0, attr->cap.get.max_bcopy,
                          attr->cap.get.max_zcopy},
        [PERF_UCT_ATOMIC] = {attr->cap.atomic64.fop_flags ? sizeof(uint64_t) : 0}};

    return limits[uct->base.test->required_features][layout - PERF_LAYOUT_SHORT];
}

/* Without -D, selects the first layout that supports the message size. Skips get_short, which may
 * require mapped memory. */
static void choose_layout(perf_uct_context_t *uct)
{
    static const perf_layout_t layouts[] = {PERF_LAYOUT_SHORT, PERF_LAYOUT_BCOPY,
                                            PERF_LAYOUT_ZCOPY};
    perf_context_t *perf_context = &uct->base;

    uct->layout = perf_context->params->layout[PERF_SEND];
    perf_context->max_size = uct->layout ? get_max_size(uct, uct->layout) : 0;
    for (size_t i = perf_context->test->required_features == PERF_UCT_GET;
         i < ucs_array_size(layouts); i++) {
        size_t limit = perf_context->params->layout[PERF_SEND] ? 0 : get_max_size(uct, layouts[i]);
        if (!uct->layout && limit >= ucs_max(perf_context->size, 1))
            uct->layout = layouts[i];
        perf_context->max_size = ucs_max(perf_context->max_size, limit);
    }
    if (!perf_context->max_size)
        errx(2, "%s does not support %s with -D %s; `ucx_info -d` shows its capabilities",
             perf_context->transport, perf_context->test->name,
             perf_layout_names[perf_context->params->layout[PERF_SEND]]);
}

static ucs_status_t handle_data(void *perf_context, void *data, size_t length, unsigned)
{
    perf_uct_context_t *uct = perf_context;

    if (length != uct->base.size)
        errx(1, "wrong data in %s: a message of %zu bytes", uct->base.test->name, length);
    perf_consume_message(perf_context, uct->base.arrived_count, data);
    return UCS_OK;
}

static ucs_status_t handle_ack(void *perf_context, void *data, size_t, unsigned)
{
    uint64_t count;

    memcpy(&count, data, sizeof(count));
    perf_to_uct(perf_context)->unacked_count -= count;
    return UCS_OK;
}

void perf_uct_send_ack(perf_uct_context_t *uct)
{
    ucs_status_t status;

    for (unsigned spin_count = 1;
         (status = uct_ep_am_short(uct->ep, PERF_UCT_ID_ACK, uct->pending_ack_count, "", 0)) ==
         UCS_ERR_NO_RESOURCE;
         spin_count++)
        perf_uct_wait(uct, spin_count);
    tool_check_status(status, "sending an ACK");
    uct->pending_ack_count = 0;
}

static void ignore_completion(uct_completion_t *) {}

static void open_uct(perf_context_t *perf_context, const perf_context_t *)
{
    perf_uct_context_t *uct = perf_to_uct(perf_context);

    if (!tool_find_device(is_requested_device, perf_context->params, &uct->device))
        errx(1, "no device matches -x '%s' -d '%s'; `ucx_info -d` lists them",
             perf_context->params->transport, perf_context->params->device);
    tool_check_status(tool_iface_open(&uct->device, &uct->iface), "uct_iface_open");
    snprintf(perf_context->transport, sizeof(perf_context->transport), "%s/%s",
             uct->device.resource.tl_name, uct->device.resource.dev_name);
    choose_layout(uct);
    uct->in_flight = (uct_completion_t){.func = ignore_completion, .count = 1, .status = UCS_OK};

    uct_iface_h iface = uct->iface.iface;
    if (perf_context->test->required_features == PERF_UCT_AM) {
        tool_check_status(
            uct_iface_set_am_handler(iface, PERF_UCT_ID_DATA, handle_data, perf_context, 0),
            "uct_iface_set_am_handler");
        tool_check_status(
            uct_iface_set_am_handler(iface, PERF_UCT_ID_ACK, handle_ack, perf_context, 0),
            "uct_iface_set_am_handler");
    }
    uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
}

static void create_endpoint(perf_uct_context_t *uct)
{
    const uct_iface_attr_t *attr = &uct->iface.attr;
    bool to_iface = attr->cap.flags & UCT_IFACE_FLAG_CONNECT_TO_IFACE;
    size_t length = to_iface ? attr->iface_addr_len : attr->ep_addr_len;
    void *local_address = perf_allocate_zeroed(ucs_max(attr->device_addr_len, length));
    uct_ep_params_t ep_params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = uct->iface.iface};

    tool_check_status(uct_iface_get_device_address(ep_params.iface, local_address),
                      "uct_iface_get_device_address");
    void *device = perf_peer_exchange_bytes(uct->base.peer, local_address, attr->device_addr_len);
    if (!to_iface)
        tool_check_status(uct_ep_create(&ep_params, &uct->ep), "uct_ep_create");
    tool_check_status(to_iface ? uct_iface_get_address(ep_params.iface, local_address)
                               : uct_ep_get_address(uct->ep, local_address),
                      "querying the local address");
    void *remote_data = perf_peer_exchange_bytes(uct->base.peer, local_address, length);

    if (to_iface && !uct_iface_is_reachable(ep_params.iface, device, remote_data))
        errx(1, "%s does not reach the peer; choose another with -x and -d", uct->base.transport);
    ep_params.field_mask |= UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR;
    ep_params.dev_addr = device;
    ep_params.iface_addr = remote_data;
    tool_check_status(to_iface ? uct_ep_create(&ep_params, &uct->ep)
                               : uct_ep_connect_to_ep(uct->ep, device, remote_data),
                      "connecting");
    free(remote_data);
    free(device);
    free(local_address);
}

static void allocate_buffer(perf_uct_context_t *uct, perf_direction_t direction)
{
    perf_buffer_t *buffer = &uct->base.buffers[direction];
    uct_allocated_memory_t *memory = &uct->sides[direction].memory;
    size_t length = perf_buffer_get_length(buffer);
    unsigned flags =
        UCT_MD_MEM_ACCESS_ALL | (uct->base.params->nonblock ? UCT_MD_MEM_FLAG_NONBLOCK : 0);

    if (uct->base.params->heap) {
        memory->address = perf_allocate_zeroed(length);
        tool_check_status(
            uct_md_mem_reg(uct->device.md, memory->address, length, flags, &memory->memh),
            "uct_md_mem_reg");
    } else {
        tool_check_status(uct_iface_mem_alloc(uct->iface.iface, length, flags, "perftest", memory),
                          "uct_iface_mem_alloc");
    }
    buffer->base = memset(memory->address, 0, length);
}

/* An active message's header is the start of its first segment. */
static void create_iov(perf_uct_context_t *uct, perf_direction_t direction)
{
    const perf_buffer_t *buffer = &uct->base.buffers[direction];
    perf_uct_side_t *side = &uct->sides[direction];
    char *segment = buffer->base;

    side->iov =
        perf_allocate_zeroed(buffer->slot_count * buffer->segment_count * sizeof(*side->iov));
    for (size_t i = 0; i < buffer->slot_count * buffer->segment_count; i++) {
        size_t index = i % buffer->segment_count, skipped = index ? 0 : uct->header_size;
        side->iov[i] = (uct_iov_t){.buffer = segment + skipped,
                                   .length = buffer->lengths[index] - skipped,
                                   .memh = side->memory.memh,
                                   .count = 1};
        segment += perf_buffer_get_segment_stride(buffer, index);
    }
}

static void exchange_rkeys(perf_uct_context_t *uct, perf_direction_t direction)
{
    perf_uct_side_t *side = &uct->sides[direction];
    size_t length = uct->iface.md_attr.rkey_packed_size;
    void *packed = perf_allocate_zeroed(length);

    tool_check_status(uct_md_mkey_pack(uct->device.md, side->memory.memh, packed),
                      "uct_md_mkey_pack");
    void *remote_data = perf_peer_exchange_bytes(uct->base.peer, packed, length);
    tool_check_status(uct_rkey_unpack(uct->device.component, remote_data, &side->key),
                      "uct_rkey_unpack");
    side->remote_address = perf_peer_exchange_u64(uct->base.peer, (uintptr_t)side->memory.address);
    free(remote_data);
    free(packed);
}

static void connect_uct(perf_context_t *perf_context)
{
    perf_uct_context_t *uct = perf_to_uct(perf_context);
    bool is_am = perf_context->test->required_features == PERF_UCT_AM;

    uct->iov_count = perf_context->params->segment_count;
    uct->header_size =
        is_am && uct->layout == PERF_LAYOUT_ZCOPY ? perf_context->params->header_size : 0;
    create_endpoint(uct);
    for (int i = 0; i < PERF_BUFFER_COUNT; i++) {
        allocate_buffer(uct, i);
        create_iov(uct, i);
        if (!is_am)
            exchange_rkeys(uct, i);
    }
}

static unsigned progress_uct(void *perf_context)
{
    return uct_worker_progress(perf_to_uct(perf_context)->iface.worker);
}

static void finish_uct_slice(perf_context_t *perf_context)
{
    perf_uct_context_t *uct = perf_to_uct(perf_context);
    ucs_status_t status;
    unsigned spin_count = 1;

    if (uct->pending_ack_count)
        perf_uct_send_ack(uct);
    while (uct->in_flight.count > 1 || uct->unacked_count)
        perf_uct_wait(uct, spin_count++);
    tool_check_status(uct->in_flight.status, perf_context->test->name);

    uct->in_flight.count++;
    while ((status = uct_ep_flush(uct->ep, 0, &uct->in_flight)) == UCS_ERR_NO_RESOURCE)
        perf_uct_wait(uct, spin_count++);
    uct->in_flight.count -= status != UCS_INPROGRESS;
    while (uct->in_flight.count > 1)
        perf_uct_wait(uct, spin_count++);
    tool_check_status(status == UCS_INPROGRESS ? uct->in_flight.status : status, "uct_ep_flush");
}

static void disconnect_uct(perf_context_t *perf_context)
{
    perf_uct_context_t *uct = perf_to_uct(perf_context);

    for (int i = 0; i < PERF_BUFFER_COUNT && perf_context->test->required_features != PERF_UCT_AM;
         i++)
        uct_rkey_release(uct->device.component, &uct->sides[i].key);
    uct_ep_destroy(uct->ep);
}

static void close_uct(perf_context_t *perf_context)
{
    perf_uct_context_t *uct = perf_to_uct(perf_context);

    for (perf_uct_side_t *side = uct->sides; side < uct->sides + PERF_BUFFER_COUNT; side++) {
        if (side->memory.address && perf_context->params->heap) {
            uct_md_mem_dereg(uct->device.md, side->memory.memh);
            free(side->memory.address);
        } else if (side->memory.address) {
            uct_iface_mem_free(&side->memory);
        }
        free(side->iov);
    }
    tool_iface_close(&uct->iface);
    uct_md_close(uct->device.md);
}

const perf_api_t perf_uct_api = {
    .name = "UCT",
    .context_size = sizeof(perf_uct_context_t),
    .check = check_uct_params,
    .open = open_uct,
    .connect = connect_uct,
    .progress = progress_uct,
    .finish = finish_uct_slice,
    .disconnect = disconnect_uct,
    .close = close_uct,
};
