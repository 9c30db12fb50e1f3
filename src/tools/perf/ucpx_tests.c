/* The tests of windows and strided datatypes, whose calls only Ferrule's libucp exports. */
#include <tools/perf/ucp_perf_context.h>
#include <ucp/api/ucpx.h>

#include <err.h>
#include <stdlib.h>

#pragma weak ucpx_addr_encode
#pragma weak ucpx_dt_make_strided
#pragma weak ucpx_group_context
#pragma weak ucpx_group_create
#pragma weak ucpx_group_destroy
#pragma weak ucpx_put_signal_nbx
#pragma weak ucpx_wait_until

/* The data window contains the receive buffer and then the signal, so that a short message shares a
 * cache line with the signal. */
typedef struct {
    perf_ucp_context_t ucp;
    ucpx_group_h group;
    unsigned target;
    ucpx_addr_t data, signal;
    uint64_t signals_sent, signals_received;
    char *saved_recv_buffer; /* the receive buffer that perf_ucp_api allocated */
} window_perf_context_t;

static void check_library(const perf_test_t *test, const perf_params_t *params)
{
    if (!ucpx_group_create)
        errx(2, "%s needs Ferrule's libucp, and another one is loaded", test->name);
    perf_ucp_api.check(test, params);
}

static void check_window_params(const perf_test_t *test, const perf_params_t *params)
{
    check_library(test, params);
    if (params->sleep)
        errx(2, "a signal does not wake the target, so %s cannot sleep; leave out -E sleep",
             test->name);
}

static ucs_status_t allgather_over_socket(void *arg, const void *sendbuf, void *recvbuf,
                                          size_t length)
{
    perf_peer_t *peer = arg;
    void *remote_data = perf_peer_exchange_bytes(peer, sendbuf, length);

    memcpy(recvbuf, peer->is_client ? sendbuf : remote_data, length);
    if (peer->is_client != peer->is_server)
        memcpy((char *)recvbuf + length, peer->is_client ? remote_data : sendbuf, length);
    free(remote_data);
    return UCS_OK;
}

static void connect_window(perf_context_t *perf_context)
{
    window_perf_context_t *window = (window_perf_context_t *)perf_context;
    perf_buffer_t *buffer = &perf_context->buffers[PERF_RECV];
    size_t length = ucs_align_up(perf_buffer_get_length(buffer), sizeof(uint64_t));
    ucpx_group_params_t params = {
        .field_mask = UCPX_GROUP_PARAM_FIELD_RANK | UCPX_GROUP_PARAM_FIELD_ALLGATHER |
                      UCPX_GROUP_PARAM_FIELD_WINDOW_SIZE | UCPX_GROUP_PARAM_FIELD_MEMORY_TYPE,
        .rank = !perf_context->peer->is_client,
        .ranks = perf_context->peer->is_client == perf_context->peer->is_server ? 1 : 2,
        .allgather = allgather_over_socket,
        .allgather_arg = perf_context->peer,
        .window_size = {length + sizeof(uint64_t)},
        .memory_type = {perf_context->params->memory[PERF_RECV]}};

    perf_ucp_api.connect(perf_context);
    tool_check_status(ucpx_group_create(window->ucp.worker, &params, &window->group),
                      "ucpx_group_create");
    tool_check_status(ucpx_addr_encode(&(ucpx_addr_fields_t){}, &window->data), "ucpx_addr_encode");
    window->target = (params.rank + 1) % params.ranks;
    window->signal = window->data + length;
    window->saved_recv_buffer = buffer->base;
    buffer->base =
        ucpx_context_pointer(ucpx_group_context(window->group), params.rank, window->data, 0);
}

static void disconnect_window(perf_context_t *perf_context)
{
    window_perf_context_t *window = (window_perf_context_t *)perf_context;

    perf_context->buffers[PERF_RECV].base = window->saved_recv_buffer;
    tool_check_status(ucpx_group_destroy(window->group), "ucpx_group_destroy");
    perf_ucp_api.disconnect(perf_context);
}

static void put_signal(perf_context_t *perf_context)
{
    window_perf_context_t *window = (window_perf_context_t *)perf_context;
    perf_ucp_side_t *side = perf_ucp_reserve_window(perf_context, PERF_SEND);

    perf_ucp_track_request(
        &side->window,
        ucpx_put_signal_nbx(
            window->group, window->target,
            perf_get_slot(perf_context, PERF_SEND, perf_context->sent_count), perf_context->size,
            window->data + perf_get_slot_offset(perf_context, PERF_RECV, perf_context->sent_count),
            window->signal, UCPX_SIGNAL_SET, ++window->signals_sent, &side->param),
        "ucpx_put_signal_nbx");
}

static void wait_for_signal(perf_context_t *perf_context)
{
    window_perf_context_t *window = (window_perf_context_t *)perf_context;
    ucs_status_t status = ucpx_wait_until(window->group, window->signal, UCPX_CMP_EQ,
                                          ++window->signals_received, nullptr, nullptr);
    if (status != UCS_OK)
        tool_check_status(status, "ucpx_wait_until");
}

/* Each segment of -s is one row. */
static void set_strided_defaults(perf_params_t *params, bool is_default_size)
{
    constexpr size_t ROW_SIZE = 64;
    constexpr size_t ROW_COUNT = 1024;

    for (; is_default_size && params->segment_count < ROW_COUNT; params->segment_count++)
        params->segments[0] = params->segments[params->segment_count] = ROW_SIZE;
    if (!params->stride)
        params->stride = 2 * params->segments[0];
    for (int i = 0; i < PERF_BUFFER_COUNT; i++) {
        if (params->layout[i] == PERF_LAYOUT_DEFAULT)
            params->layout[i] = PERF_LAYOUT_IOV;
    }
}

static void check_strided_params(const perf_test_t *test, const perf_params_t *params)
{
    check_library(test, params);
    for (size_t i = 0; i < params->segment_count; i++) {
        if (params->segments[i] != params->segments[0] || !params->segments[i])
            errx(2,
                 "segment %zu has %lu bytes, but rows must have one nonzero size; give -s "
                 "SIZE:COUNT, such as 64:1024",
                 i, params->segments[i]);
    }
}

/* Replaces each IOV that perf_ucp_api created with a strided datatype. */
static void connect_strided(perf_context_t *perf_context)
{
    perf_ucp_api.connect(perf_context);
    for (int i = 0; i < PERF_BUFFER_COUNT; i++) {
        perf_ucp_side_t *side = &perf_to_ucp(perf_context)->sides[i];
        if (side->iov)
            tool_check_status(ucpx_dt_make_strided(perf_context->params->segments[0],
                                                   perf_context->params->stride,
                                                   &side->param.datatype),
                              "ucpx_dt_make_strided");
        free(side->iov);
        side->iov = nullptr;
    }
}

static const perf_api_t window_api = {
    PERF_UCP_COMMON_OPS,
    .context_size = sizeof(window_perf_context_t),
    .check = check_window_params,
    .connect = connect_window,
    .disconnect = disconnect_window,
};

static const perf_api_t strided_api = {
    PERF_UCP_COMMON_OPS,
    .context_size = sizeof(perf_ucp_context_t),
    .set_defaults = set_strided_defaults,
    .check = check_strided_params,
    .connect = connect_strided,
    .disconnect = perf_ucp_disconnect,
};

const perf_test_t perf_ucpx_tests[] = {
    {.name = "ucpx_put_signal_lat",
     .title = "put with signal latency",
     .api = &window_api,
     .pattern = PERF_PING_PONG,
     .window = 1,
     .send = put_signal,
     .receive = wait_for_signal,
     .required_features = UCP_FEATURE_RMA},
    {.name = "ucpx_tile_bw",
     .title = "tag match bandwidth of a strided datatype",
     .api = &strided_api,
     .pattern = PERF_STREAM,
     .window = 32,
     .send = perf_ucp_tag_send,
     .receive = perf_ucp_tag_receive,
     .required_features = UCP_FEATURE_TAG},
    {},
};
