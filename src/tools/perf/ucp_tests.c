/* The tests of UCP. */
#include <tools/perf/ucp_perf_context.h>

#include <err.h>

static inline void *get_send_buffer(perf_context_t *perf_context)
{
    return perf_ucp_get_buffer(perf_to_ucp(perf_context), PERF_SEND, perf_context->sent_count);
}

static inline void *get_recv_buffer(perf_context_t *perf_context)
{
    return perf_ucp_get_buffer(perf_to_ucp(perf_context), PERF_RECV, perf_context->received_count);
}

static inline void track_receive(perf_context_t *perf_context, ucs_status_ptr_t request,
                                 const char *call)
{
    if (perf_context->test->pattern == PERF_PING_PONG)
        perf_ucp_complete_request(perf_to_ucp(perf_context), request, call);
    else
        perf_ucp_track_request(&perf_to_ucp(perf_context)->sides[PERF_RECV].window, request, call);
}

void perf_ucp_tag_send(perf_context_t *perf_context)
{
    perf_ucp_side_t *side = perf_ucp_reserve_window(perf_context, PERF_SEND);

    perf_ucp_track_request(&side->window,
                           ucp_tag_send_nbx(perf_to_ucp(perf_context)->ep,
                                            get_send_buffer(perf_context), side->count,
                                            PERF_TAG_DATA, &side->param),
                           "ucp_tag_send_nbx");
}

static void tag_send_sync(perf_context_t *perf_context)
{
    perf_ucp_side_t *side = perf_ucp_reserve_window(perf_context, PERF_SEND);

    perf_ucp_track_request(&side->window,
                           ucp_tag_send_sync_nbx(perf_to_ucp(perf_context)->ep,
                                                 get_send_buffer(perf_context), side->count,
                                                 PERF_TAG_DATA, &side->param),
                           "ucp_tag_send_sync_nbx");
}

void perf_ucp_tag_receive(perf_context_t *perf_context)
{
    perf_ucp_context_t *ucp = perf_to_ucp(perf_context);
    perf_ucp_side_t *side = perf_ucp_reserve_window(perf_context, PERF_RECV);
    ucp_tag_t mask = perf_context->params->wildcard ? 0 : UINT64_MAX;
    ucp_tag_recv_info_t info;

    for (unsigned spin_count = 1; perf_context->params->unexpected &&
                                  !ucp_tag_probe_nb(ucp->worker, PERF_TAG_DATA, mask, 0, &info);
         spin_count++)
        perf_ucp_wait(ucp, spin_count);
    track_receive(perf_context,
                  ucp_tag_recv_nbx(ucp->worker, get_recv_buffer(perf_context), side->count,
                                   PERF_TAG_DATA, mask, &side->param),
                  "ucp_tag_recv_nbx");
}

static void stream_send(perf_context_t *perf_context)
{
    perf_ucp_side_t *side = perf_ucp_reserve_window(perf_context, PERF_SEND);

    perf_ucp_track_request(&side->window,
                           ucp_stream_send_nbx(perf_to_ucp(perf_context)->ep,
                                               get_send_buffer(perf_context), side->count,
                                               &side->param),
                           "ucp_stream_send_nbx");
}

/* In this mode `arrived_count` counts bytes, not messages. */
static void stream_receive_data(perf_context_t *perf_context)
{
    perf_ucp_context_t *ucp = perf_to_ucp(perf_context);
    const perf_buffer_t *buffer = &perf_context->buffers[PERF_RECV];

    for (unsigned spin_count = 1;
         perf_context->arrived_count < (perf_context->received_count + 1) * perf_context->size;
         spin_count++) {
        size_t length;
        void *data = ucp_stream_recv_data_nb(ucp->ep, &length);
        if (!UCS_PTR_IS_PTR(data)) {
            tool_check_status(UCS_PTR_STATUS(data), "ucp_stream_recv_data_nb");
            perf_ucp_wait(ucp, spin_count);
            continue;
        }
        if (perf_context->params->verify &&
            perf_context->arrived_count + length <= perf_buffer_get_length(buffer))
            memcpy(buffer->base + perf_context->arrived_count, data, length);
        perf_context->arrived_count += length;
        ucp_stream_data_release(ucp->ep, data);
    }
}

static void stream_receive(perf_context_t *perf_context)
{
    if (perf_context->params->recv_data) {
        stream_receive_data(perf_context);
        return;
    }

    perf_ucp_side_t *side = perf_ucp_reserve_window(perf_context, PERF_RECV);
    size_t length;
    side->param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    side->param.flags = UCP_STREAM_RECV_FLAG_WAITALL;
    track_receive(perf_context,
                  ucp_stream_recv_nbx(perf_to_ucp(perf_context)->ep, get_recv_buffer(perf_context),
                                      side->count, &length, &side->param),
                  "ucp_stream_recv_nbx");
}

static void am_send(perf_context_t *perf_context)
{
    perf_ucp_context_t *ucp = perf_to_ucp(perf_context);
    perf_ucp_side_t *side = perf_ucp_reserve_window(perf_context, PERF_SEND);

    perf_ucp_track_request(
        &side->window,
        ucp_am_send_nbx(ucp->ep, PERF_AM_ID, ucp->header, perf_context->params->header_size,
                        get_send_buffer(perf_context), side->count, &side->param),
        "ucp_am_send_nbx");
}

static void complete_am_receive(void *request, ucs_status_t status, size_t, void *perf_context)
{
    tool_check_status(status, "receiving an active message's data");
    ((perf_context_t *)perf_context)->arrived_count++;
    ucp_request_free(request);
}

ucs_status_t perf_ucp_handle_am(void *arg, const void *, size_t header_length, void *data,
                                size_t length, const ucp_am_recv_param_t *param)
{
    perf_ucp_context_t *ucp = arg;
    perf_context_t *perf_context = &ucp->base;
    const perf_ucp_side_t *side = &ucp->sides[PERF_RECV];
    size_t message = ucp->am_started_count++;

    if (length != perf_context->size || header_length != perf_context->params->header_size)
        errx(1, "wrong data in %s: a message of %zu + %zu bytes", perf_context->test->name,
             header_length, length);
    if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
        perf_consume_message(perf_context, message, data);
        return UCS_OK;
    }

    ucp_request_param_t recv_param = side->param;
    recv_param.op_attr_mask |=
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    recv_param.cb.recv_am = complete_am_receive;
    recv_param.user_data = perf_context;
    void *request = ucp_am_recv_data_nbx(
        ucp->worker, data, perf_ucp_get_buffer(ucp, PERF_RECV, message), side->count, &recv_param);
    if (UCS_PTR_IS_ERR(request))
        tool_check_status(UCS_PTR_STATUS(request), "ucp_am_recv_data_nbx");
    return UCS_INPROGRESS;
}

static void am_receive(perf_context_t *perf_context)
{
    for (unsigned spin_count = 1; perf_context->arrived_count <= perf_context->received_count;
         spin_count++)
        perf_ucp_wait(perf_to_ucp(perf_context), spin_count);
}

/* Returns the address of the current operation's slot in the peer's `buffer`. */
static inline uint64_t get_remote_address(perf_context_t *perf_context, perf_direction_t buffer)
{
    return perf_to_ucp(perf_context)->sides[buffer].remote_address +
           perf_get_slot_offset(perf_context, buffer, perf_context->sent_count);
}

static void post_put(perf_context_t *perf_context)
{
    perf_ucp_context_t *ucp = perf_to_ucp(perf_context);
    perf_ucp_side_t *side = perf_ucp_reserve_window(perf_context, PERF_SEND);

    perf_ucp_track_request(&side->window,
                           ucp_put_nbx(ucp->ep, get_send_buffer(perf_context), perf_context->size,
                                       get_remote_address(perf_context, PERF_RECV),
                                       ucp->sides[PERF_RECV].rkey, &side->param),
                           "ucp_put_nbx");
}

static void post_marked_put(perf_context_t *perf_context)
{
    perf_ucp_reserve_window(perf_context, PERF_SEND);
    perf_write_mark(perf_context);
    post_put(perf_context);
}

static void post_get(perf_context_t *perf_context)
{
    perf_ucp_context_t *ucp = perf_to_ucp(perf_context);
    perf_ucp_side_t *side = perf_ucp_reserve_window(perf_context, PERF_RECV);

    perf_ucp_track_request(
        &side->window,
        ucp_get_nbx(ucp->ep, perf_get_slot(perf_context, PERF_RECV, perf_context->sent_count),
                    perf_context->size, get_remote_address(perf_context, PERF_SEND),
                    ucp->sides[PERF_SEND].rkey, &side->param),
        "ucp_get_nbx");
}

/* A fetching atomic targets the peer's send buffer; a posted atomic, its receive buffer. */
static inline void post_atomic(perf_context_t *perf_context, ucp_atomic_op_t op,
                               const void *operand, bool fetches)
{
    perf_ucp_context_t *ucp = perf_to_ucp(perf_context);
    perf_ucp_side_t *side = perf_ucp_reserve_window(perf_context, PERF_SEND);
    perf_direction_t target = fetches ? PERF_SEND : PERF_RECV;

    side->param.op_attr_mask =
        UCP_OP_ATTR_FIELD_DATATYPE | (fetches ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
    side->param.datatype = ucp_dt_make_contig(perf_context->size);
    side->param.reply_buffer = perf_get_slot(perf_context, PERF_RECV, perf_context->sent_count);
    perf_ucp_track_request(&side->window,
                           ucp_atomic_op_nbx(ucp->ep, op, operand, 1,
                                             get_remote_address(perf_context, target),
                                             ucp->sides[target].rkey, &side->param),
                           "ucp_atomic_op_nbx");
}

static void post_add(perf_context_t *perf_context)
{
    post_atomic(perf_context, UCP_ATOMIC_OP_ADD, get_send_buffer(perf_context), false);
}

static void post_fetch_add(perf_context_t *perf_context)
{
    post_atomic(perf_context, UCP_ATOMIC_OP_ADD, get_send_buffer(perf_context), true);
}

static void post_swap(perf_context_t *perf_context)
{
    static const uint64_t zero;
    post_atomic(perf_context, UCP_ATOMIC_OP_SWAP, &zero, true);
}

static void post_compare_swap(perf_context_t *perf_context)
{
    post_atomic(perf_context, UCP_ATOMIC_OP_CSWAP, get_send_buffer(perf_context), true);
}

#define UCP &perf_ucp_api

enum {
    TAG = UCP_FEATURE_TAG,
    AM = UCP_FEATURE_AM,
    STREAM = UCP_FEATURE_STREAM,
    RMA = UCP_FEATURE_RMA,
    AMO = UCP_FEATURE_AMO64
};

const perf_test_t perf_ucp_tests[] = {
    {.name = "tag_lat",
     .title = "tag match latency",
     .api = UCP,
     .pattern = PERF_PING_PONG,
     .window = 1,
     .send = perf_ucp_tag_send,
     .receive = perf_ucp_tag_receive,
     .required_features = TAG},
    {.name = "tag_bw",
     .title = "tag match bandwidth",
     .api = UCP,
     .pattern = PERF_STREAM,
     .window = 32,
     .send = perf_ucp_tag_send,
     .receive = perf_ucp_tag_receive,
     .required_features = TAG},
    {.name = "tag_sync_lat",
     .title = "synchronous tag latency",
     .api = UCP,
     .pattern = PERF_PING_PONG,
     .window = 1,
     .send = tag_send_sync,
     .receive = perf_ucp_tag_receive,
     .required_features = TAG},
    {.name = "tag_sync_bw",
     .title = "synchronous tag bandwidth",
     .api = UCP,
     .pattern = PERF_STREAM,
     .window = 32,
     .send = tag_send_sync,
     .receive = perf_ucp_tag_receive,
     .required_features = TAG},
    {.name = "ucp_am_lat",
     .title = "active message latency",
     .api = UCP,
     .pattern = PERF_PING_PONG,
     .window = 1,
     .send = am_send,
     .receive = am_receive,
     .required_features = AM},
    {.name = "ucp_am_bw",
     .title = "active message bandwidth",
     .api = UCP,
     .pattern = PERF_STREAM,
     .window = 32,
     .send = am_send,
     .receive = am_receive,
     .required_features = AM},
    {.name = "stream_lat",
     .title = "stream latency",
     .api = UCP,
     .pattern = PERF_PING_PONG,
     .window = 1,
     .send = stream_send,
     .receive = stream_receive,
     .required_features = STREAM},
    {.name = "stream_bw",
     .title = "stream bandwidth",
     .api = UCP,
     .pattern = PERF_STREAM,
     .window = 1,
     .send = stream_send,
     .receive = stream_receive,
     .required_features = STREAM},
    {.name = "ucp_put_lat",
     .title = "put latency",
     .api = UCP,
     .pattern = PERF_PING_PONG,
     .window = 1,
     .send = post_marked_put,
     .receive = perf_wait_for_mark,
     .required_features = RMA,
     .flags = PERF_MARKED},
    {.name = "ucp_put_bw",
     .title = "put bandwidth",
     .api = UCP,
     .pattern = PERF_WRITE,
     .window = 32,
     .send = post_put,
     .required_features = RMA},
    {.name = "ucp_get",
     .title = "get latency and bandwidth",
     .api = UCP,
     .pattern = PERF_READ,
     .window = 1,
     .send = post_get,
     .required_features = RMA},
    {.name = "ucp_add",
     .title = "atomic add rate",
     .api = UCP,
     .pattern = PERF_WRITE,
     .window = 1,
     .send = post_add,
     .required_features = AMO,
     .flags = PERF_ATOMIC},
    {.name = "ucp_fadd",
     .title = "fetch-and-add latency",
     .api = UCP,
     .pattern = PERF_FETCH,
     .window = 1,
     .send = post_fetch_add,
     .required_features = AMO,
     .flags = PERF_ATOMIC},
    {.name = "ucp_swap",
     .title = "atomic swap latency",
     .api = UCP,
     .pattern = PERF_FETCH,
     .window = 1,
     .send = post_swap,
     .required_features = AMO,
     .flags = PERF_ATOMIC},
    {.name = "ucp_cswap",
     .title = "compare-and-swap latency",
     .api = UCP,
     .pattern = PERF_FETCH,
     .window = 1,
     .send = post_compare_swap,
     .required_features = AMO,
     .flags = PERF_ATOMIC},
    {},
};
