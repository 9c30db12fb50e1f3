#include "fuzz.h"

#include <ucp/tag/expected.h>

#include <uct/mem/packed_header.h>

#include <stdlib.h>

enum {
    REGION_SIZE = 20000,
    BUFFER_SIZE = 255 << 8
};

const uct_identity_t fuzz_peer = {.id = 1, .name = "fuzzer"};

/* Each operation's buffer ends at the end of `buffer`, so that AddressSanitizer detects an
 * overrun. */
alignas(8) static char buffer[BUFFER_SIZE], memory[REGION_SIZE];

static ucs_status_t on_message(void *arg, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    fuzz_target_t *target = arg;

    memcpy(buffer, header, ucs_min(header_length, BUFFER_SIZE));
    if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        memcpy(buffer, data, ucs_min(length, BUFFER_SIZE));
    if (target->retained_data || param->recv_attr < UCP_AM_RECV_ATTR_FLAG_DATA)
        return UCS_OK;
    target->retained_data = data;
    return UCS_INPROGRESS;
}

static ucs_status_t on_whole_message(void *, void *data, size_t length, ucp_ep_h, unsigned)
{
    memcpy(buffer, data, ucs_min(length, BUFFER_SIZE));
    return UCS_OK;
}

static ucp_context_h make_context(const char *transports, uct_region_t **region_p)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                              UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                .address = memory,
                                .length = sizeof(memory)};
    ucp_context_h context;

    fuzz_discard_log();
    setenv("UCX_TLS", transports, 1);
    setenv("UCX_NET_DEVICES", "lo", 1);
    REQUIRE(ucp_init(&params, nullptr, &context) == UCS_OK);
    REQUIRE(ucp_mem_map(context, &map, region_p) == UCS_OK);
    (*region_p)->key = FUZZ_KEY;
    return context;
}

void fuzz_target_init(fuzz_target_t *target, const char *transports)
{
    static ucp_context_h context;
    static uct_region_t *region;

    if (!context)
        context = make_context(transports, &region);
    *target = (fuzz_target_t){.context = context, .region = region};
    REQUIRE(ucp_worker_create(context, &(ucp_worker_params_t){}, &target->worker) == UCS_OK);
    for (unsigned id = 0; id < 2; id++) {
        ucp_am_handler_param_t handler = {.field_mask = UINT64_MAX,
                                          .id = id,
                                          .flags = id ? UCP_AM_FLAG_PERSISTENT_DATA : 0,
                                          .cb = on_message,
                                          .arg = target};
        REQUIRE(ucp_worker_set_am_recv_handler(target->worker, &handler) == UCS_OK);
    }
    REQUIRE(ucp_worker_set_am_handler(target->worker, 2, on_whole_message, nullptr, 0) == UCS_OK);
}

/* The address lists no transport, so ucp_ep_create succeeds only while the peer has a
 * connection. */
static bool connect_to_peer(fuzz_target_t *target)
{
    struct {
        uct_packed_header_t header;
        uct_identity_t identity;
    } address = {.identity = fuzz_peer};
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (ucp_address_t *)&address};
    void *packed;
    size_t size;

    uct_packed_header_init(&address, UCT_MAGIC_ADDRESS, sizeof(address));
    if (ucp_ep_create(target->worker, &params, &target->ep) != UCS_OK)
        return false;
    ucp_rkey_destroy(target->rkey);
    REQUIRE(ucp_memh_pack(target->region, nullptr, &packed, &size) == UCS_OK);
    REQUIRE(ucp_ep_rkey_unpack(target->ep, packed, &target->rkey) == UCS_OK);
    ucp_memh_buffer_release(packed, nullptr);
    return true;
}

static void complete_request(fuzz_target_t *target, void *request)
{
    REQUIRE(target->pending_count-- > 0);
    for (size_t i = 0; i < ucs_array_size(target->requests); i++) {
        if (target->requests[i] == request)
            target->requests[i] = nullptr;
    }
    ucp_request_free(request);
}

static void on_send_complete(void *request, ucs_status_t, void *target)
{
    complete_request(target, request);
}

static void on_tag_recv_complete(void *request, ucs_status_t, const ucp_tag_recv_info_t *,
                                 void *target)
{
    complete_request(target, request);
}

static void on_data_recv_complete(void *request, ucs_status_t, size_t, void *target)
{
    complete_request(target, request);
}

static ucs_status_ptr_t post_receive(fuzz_target_t *target, unsigned action, char *start,
                                     size_t length, ucp_request_param_t *param)
{
    void *descriptor;

    param->cb.recv = on_tag_recv_complete;
    if (action < 2)
        return ucp_tag_recv_nbx(target->worker, start, length, action, action, param);
    if (action == 2 && !target->message) {
        target->message = ucp_tag_probe_nb(target->worker, 0, 0, 1, nullptr);
        return nullptr;
    }
    if (action == 2) {
        descriptor = target->message;
        target->message = nullptr;
        return ucp_tag_msg_recv_nbx(target->worker, start, length, descriptor, param);
    }
    descriptor = target->retained_data;
    target->retained_data = nullptr;
    param->cb.recv_am = on_data_recv_complete;
    return descriptor ? ucp_am_recv_data_nbx(target->worker, descriptor, start, length, param)
                      : nullptr;
}

static ucs_status_ptr_t post_endpoint_operation(fuzz_target_t *target, unsigned action, char *start,
                                                size_t length, ucp_request_param_t *param)
{
    uint64_t remote = (uintptr_t)memory;
    ucp_ep_h ep = target->ep;

    switch (action) {
    case 0:
        return ucp_tag_send_nbx(ep, start, length, 0, param);
    case 1:
        return ucp_tag_send_sync_nbx(ep, start, length, 0, param);
    case 2:
        return ucp_am_send_nbx(ep, 0, start, ucs_min(length, 9), start, length, param);
    case 3:
        return ucp_put_nbx(ep, start, length, remote, target->rkey, param);
    case 4:
        return ucp_get_nbx(ep, start, length, remote, target->rkey, param);
    case 5:
        param->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        param->datatype = ucp_dt_make_contig(8);
        param->reply_buffer = length % 2 ? buffer + BUFFER_SIZE - 8 : nullptr;
        return ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, buffer, 1, remote, target->rkey, param);
    case 6:
        return ucp_ep_flush_nbx(ep, param);
    case 7:
        return ucp_worker_flush_nbx(target->worker, param);
    case 8:
        return UCS_STATUS_PTR(ucp_worker_fence(target->worker));
    case 9:
        param->cb.recv_stream = on_data_recv_complete;
        return ucp_stream_recv_nbx(ep, start, length, &length, param);
    default:
        target->ep = nullptr;
        return ucp_ep_close_nbx(ep, param);
    }
}

void fuzz_target_run_call(fuzz_target_t *target, input_t *input)
{
    size_t choice = input_read_byte(input), action = choice % 16;
    size_t length = (size_t)input_read_byte(input) << (choice & 16 ? 8 : 0);
    void **slot = &target->requests[length % ucs_array_size(target->requests)];
    char *start = buffer + BUFFER_SIZE - length;
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                     UCP_OP_ATTR_FIELD_FLAGS,
                                 choice / 32, .cb.send = on_send_complete, .user_data = target};
    ucs_status_ptr_t result = nullptr;

    for (size_t i = 0; action < 15 && *slot && i < ucs_array_size(target->requests); i++)
        slot = &target->requests[i];
    if (*slot)
        ucp_request_cancel(target->worker, *slot);
    else if (action < 4)
        result = post_receive(target, action, start, length, &param);
    else if (action < 15 && (target->ep || connect_to_peer(target)))
        result = post_endpoint_operation(target, action - 4, start, length, &param);
    if (UCS_PTR_IS_PTR(result)) {
        *slot = result;
        target->pending_count++;
    }
}

static ucp_lane_t *find_connected_lane(const ucp_worker_t *worker)
{
    ucs_list_for_each(ucp_peer_t, peer, &worker->peers, link) {
        ucp_peer_for_each_lane(lane, peer) {
            if (lane->conn)
                return lane;
        }
    }
    return nullptr;
}

void fuzz_target_cleanup(fuzz_target_t *target)
{
    ucp_worker_t *worker = target->worker;

    worker->in_progress = true;
    for (ucp_lane_t *lane; (lane = find_connected_lane(worker));)
        ucp_peer_on_lane_error(lane, UCS_ERR_CONNECTION_RESET, false);
    worker->in_progress = false;
    for (size_t i = 0; i < ucs_array_size(target->requests); i++) {
        void *request = target->requests[i];
        if (request && ucp_request_check_status(request) == UCS_INPROGRESS &&
            ucp_expected_is_posted(ucp_request_from_handle(request)))
            ucp_request_cancel(worker, request);
    }
    REQUIRE(target->pending_count == 0);
    ucp_rkey_destroy(target->rkey);
    ucp_worker_destroy(worker);
}
