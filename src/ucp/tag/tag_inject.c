/* The tagged sends of ucpx.h: immediate data, delivery, and inject. */
#include <ucp/api/ucpx.h>
#include <ucp/tag/tag.h>
#include <ucs/debug/log.h>

#include <stdlib.h>

constexpr size_t MAX_INJECT = 8 * UCS_KIB;
constexpr size_t MAX_QUEUED = 4096; /* an endpoint with this many transfers queues no inject */

static_assert(MAX_INJECT + UCP_IMMEDIATE_SIZE <= UCT_MIN_FRAME, "an inject is one frame");

static const ucp_message_type_t immediate_message = {.frame_type = UCP_FRAME_TAG_IMMEDIATE,
                                                     .stats_op = UCS_OP_TAG_SEND,
                                                     .proto = &ucp_send_proto,
                                                     .is_flow_controlled = true,
                                                     .is_bufferable = true};

ucs_status_t ucpx_lib_query(ucpx_lib_attr_t *attr)
{
    if (attr->field_mask & UCPX_LIB_ATTR_FIELD_MAX_INJECT)
        attr->max_inject = MAX_INJECT;
    return UCS_OK;
}

static inline uint64_t get_flags(const ucpx_send_params_t *options)
{
    return options ? UCS_FIELD_OR(options, UCPX_SEND_PARAM_FIELD_FLAGS, flags, 0) : 0;
}

static inline bool has_immediate(const ucpx_send_params_t *options)
{
    return options && (options->field_mask & UCPX_SEND_PARAM_FIELD_IMMEDIATE);
}

static inline ucp_message_t make_message(const void *buffer, size_t count, ucp_tag_t tag,
                                         const ucpx_send_params_t *options)
{
    ucp_message_t message = {
        .type = &ucp_tag_message, .imm = tag, .buffer = buffer, .count = count};

    if (has_immediate(options)) {
        message.type = &immediate_message;
        message.header = &options->immediate;
        message.header_length = UCP_IMMEDIATE_SIZE;
    }
    return message;
}

ucs_status_ptr_t ucpx_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                   const ucpx_send_params_t *options,
                                   const ucp_request_param_t *param)
{
    ucp_message_t message = make_message(buffer, count, tag, options);
    bool is_delivered = get_flags(options) & UCPX_SEND_FLAG_DELIVERED;

    message.flags = is_delivered ? UCP_REQUEST_SYNC | UCP_REQUEST_DELIVERY_ACK : 0;
    UCP_WORKER_LOCK_SCOPE(ep->worker);
    return ucp_send_inline(ep, message, param);
}

static void free_copy(ucp_request_t *request, ucs_status_t)
{
    free(request->user_data);
}

static UCS_F_NOINLINE ucs_status_t queue_copy(ucp_ep_t *ep, ucp_message_t message)
{
    void *copy = malloc(message.count + 1);
    if (!copy)
        return ucs_fail_errno("queueing a message");

    ucs_copy(copy, message.buffer, message.count);
    message.buffer = copy;
    message.flags = UCP_REQUEST_EAGER;
    ucs_status_ptr_t result = ucp_send(ep, &message, &(ucp_request_param_t){});
    if (!UCS_PTR_IS_PTR(result)) {
        free(copy);
        return UCS_PTR_STATUS(result);
    }
    ucp_request_set_internal_callback(ucp_request_from_handle(result), free_copy, copy);
    return UCS_OK;
}

static ucs_status_t inject_message(ucp_ep_t *ep, const ucp_message_t *message, bool may_queue)
{
    ucp_lane_t *lane = ep->lane;
    ucs_status_t status =
        !lane->is_paused && message->count + message->header_length < lane->max_frame_short
            ? ucp_send_frame(lane->conn, message->type->frame_type, message->imm, message->buffer,
                             message->count, message->header, message->header_length)
            : UCS_ERR_NO_RESOURCE;

    if (ucs_likely(status != UCS_ERR_NO_RESOURCE)) {
        if (status == UCS_INPROGRESS)
            ucp_lane_mark_unflushed(lane);
        ucp_ep_update_stats(ep, UCS_OP_TAG_SEND, message->count);
        return UCS_OK;
    }
    if (lane->status != UCS_OK)
        return lane->status;
    return may_queue && ep->refcount < MAX_QUEUED ? queue_copy(ep, *message) : status;
}

/* Copies the data to host memory first, because the buffer may be on a GPU. */
static UCS_F_NOINLINE ucs_status_t inject_gpu_buffer(ucp_ep_t *ep, ucp_message_t message,
                                                     bool may_queue)
{
    char host_copy[MAX_INJECT];
    ucp_dt_iter_t iter;

    ucs_status_t status =
        ucp_dt_iter_init(&iter, UCP_PACK, message.buffer, message.count, &(ucp_request_param_t){});
    if (status != UCS_OK)
        return status;
    status = ucp_dt_iter_pack(&iter, host_copy, sizeof(host_copy), &message.count);
    ucp_dt_iter_finish(&iter);
    message.buffer = host_copy;
    return status != UCS_OK ? status : inject_message(ep, &message, may_queue);
}

static UCS_F_NOINLINE ucs_status_t inject_slow(ucp_ep_h ep, const void *buffer, size_t length,
                                               ucp_tag_t tag, const ucpx_send_params_t *options)
{
    ucp_message_t message = make_message(buffer, length, tag, options);

    if (ucs_unlikely(length > MAX_INJECT))
        return ucs_fail(UCS_ERR_EXCEEDS_LIMIT,
                        "ucpx_tag_inject: `length` %zu is above %zu; use ucpx_tag_send_nbx", length,
                        MAX_INJECT);
    if (ucs_unlikely(get_flags(options) & UCPX_SEND_FLAG_DELIVERED))
        return ucs_fail(UCS_ERR_INVALID_PARAM, "ucpx_tag_inject: cannot report delivery for "
                                               "UCPX_SEND_FLAG_DELIVERED; use ucpx_tag_send_nbx");

    bool may_queue = !(get_flags(options) & UCPX_SEND_FLAG_NO_QUEUE);
    return uct_gpu_has_driver() ? inject_gpu_buffer(ep, message, may_queue)
                                : inject_message(ep, &message, may_queue);
}

ucs_status_t ucpx_tag_inject(ucp_ep_h ep, const void *buffer, size_t length, ucp_tag_t tag,
                             const ucpx_send_params_t *options)
{
    ucs_status_t status = UCS_ERR_NO_RESOURCE;

    UCP_WORKER_LOCK_SCOPE(ep->worker);
    if (ucs_likely(length <= MAX_INJECT && ucp_send_fits_short(ep->lane, length, 0) &&
                   !uct_gpu_has_driver() && !has_immediate(options) &&
                   !(get_flags(options) & UCPX_SEND_FLAG_DELIVERED)))
        status = uct_conn_send(ep->lane->conn, UCP_FRAME_TAG, tag, buffer, length);
    if (ucs_unlikely(status == UCS_ERR_NO_RESOURCE)) {
        status = inject_slow(ep, buffer, length, tag, options);
    } else if (ucs_unlikely(status == UCS_INPROGRESS)) {
        ucp_lane_mark_unflushed(ep->lane);
        status = UCS_OK;
    }
    return status;
}
