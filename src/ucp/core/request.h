/* An operation that outlives its call. The user's handle points just past the struct.
 *
 * A call creates a request, starts a protocol on it, and then calls ucp_request_return. Only that
 * attaches the user's callback, so a request that completes inside its call invokes none. */
#pragma once

#include <ucp/core/wire.h>
#include <ucp/core/worker.h>
#include <ucp/dt/dt_iter.h>
#include <ucs/debug/assert.h>
#include <uct/rma/zcopy.h>

enum : uint32_t {
    /* The member of `callback` to invoke, if any. */
    UCP_REQUEST_CB_SEND = UCS_BIT(0),
    UCP_REQUEST_CB_TAG = UCS_BIT(1),
    UCP_REQUEST_CB_LENGTH = UCS_BIT(2),
    UCP_REQUEST_CB_USER = UCP_REQUEST_CB_SEND | UCP_REQUEST_CB_TAG | UCP_REQUEST_CB_LENGTH,
    UCP_REQUEST_CB_INTERNAL = UCS_BIT(3),

    UCP_REQUEST_RELEASED = UCS_BIT(4), /* returns to the pool on completion */
    UCP_REQUEST_EXTERNAL = UCS_BIT(5), /* is in the user's memory */
    UCP_REQUEST_IN_CALLBACK = UCS_BIT(6),

    /* Properties of the buffer. */
    UCP_REQUEST_NEEDS_PACK = UCS_BIT(7), /* accessed only by ucp_dt_iter_pack and _unpack */
    UCP_REQUEST_HAS_MEMH = UCS_BIT(8),   /* dt_iter.memh is set */
    UCP_REQUEST_IN_REGION = UCS_BIT(9),  /* in the region op.region_key, which may be unmapped */

    /* Options of a message. */
    UCP_REQUEST_SYNC = UCS_BIT(10),         /* completes only after it is matched */
    UCP_REQUEST_RNDV = UCS_BIT(11),         /* must use rendezvous */
    UCP_REQUEST_EAGER = UCS_BIT(12),        /* must not use rendezvous */
    UCP_REQUEST_DELIVERY_ACK = UCS_BIT(13), /* the receiver acknowledges all of the data */

    /* Of a posted tagged receive; see tag/expected.h and tag/tag_recv.h. */
    UCP_REQUEST_INDEXED = UCS_BIT(14),
    UCP_REQUEST_HASHED = UCS_BIT(15),
    UCP_REQUEST_DIRECTED = UCS_BIT(16),
    UCP_REQUEST_MULTI = UCS_BIT(17),

    /* Fills an rdesc for which no receive waits, so a forced close does not cancel the request. */
    UCP_REQUEST_UNMATCHED = UCS_BIT(18),
    UCP_REQUEST_KEEP_ERRORS = UCS_BIT(19) /* of a flush: leaves rma.error for the next flush */
};

constexpr int UCP_MAX_HEADER = 8 * UCS_KIB; /* of a message, in bytes */
constexpr size_t UCP_MAX_CTRL = sizeof(ucp_rtr_t);
constexpr size_t UCP_REQUEST_TEXT_SIZE = 128;

/* A stage of a protocol. A request advances by changing its `proto`. Each function is optional. */
typedef struct {
    const char *name;
    /* Sends at most one frame, at the head of a send queue. UCS_ERR_NO_RESOURCE retries later. */
    ucs_status_t (*progress)(ucp_request_t *request);
    /* Implements ucp_request_cancel. */
    void (*cancel)(ucp_request_t *request);
    /* On a forced close: notifies the peer, and returns false if `request` cannot complete yet. */
    bool (*abort)(ucp_request_t *request);
    /* Releases the protocol's state, before the transfer completes for any reason. */
    void (*cleanup)(ucp_request_t *request);
    /* Handles a UCP_FRAME_ACK. By default an error completes `request`, and UCS_OK is invalid. */
    void (*on_ack)(ucp_request_t *request, ucs_status_t status);
    /* Set if the protocol accepts UCT_FRAME_DATA: completes the receive, possibly early. */
    void (*complete_recv)(ucp_request_t *request, ucs_status_t status);
    bool is_mid_message;   /* no other message may be sent before its remaining frames */
    bool has_final_status; /* completes with `final_status` even if the lane fails */
} ucp_proto_t;

struct ucp_request {
    ucs_list_t link;           /* in the one queue where the request waits */
    ucs_status_t status;       /* UCS_INPROGRESS until completion */
    ucs_status_t final_status; /* the status to complete with after the last stage */
    uint16_t padding;          /* zeroed, so that one store initializes the statuses and `flags` */
    uint32_t flags;
    ucp_worker_t *worker;
    const ucp_proto_t *proto; /* or nullptr; valid while `status` is UCS_INPROGRESS */
    ucp_tag_recv_info_t info; /* of the message that a receive has matched */
    ucp_dt_iter_t dt_iter;
    union {
        ucp_send_nbx_callback_t send;
        ucp_tag_recv_nbx_callback_t tag;
        ucp_stream_recv_nbx_callback_t length;
        void (*internal)(ucp_request_t *request, ucs_status_t status);
    } callback;
    void *user_data;

    union { /* the operation's arguments, which persist when `proto` changes */
        struct {
            ucp_tag_t tag, mask;
        } tag;
        struct { /* one message of a multi-receive */
            uint64_t source_uid, immediate;
            size_t offset;
            bool has_immediate;
        } multi;
        struct {
            uint64_t key, offset;
            ucp_datatype_t remote_datatype; /* strided, or 0 */
        } rma;
        struct {
            uint64_t imm, key, operand, compare;
        } atomic;
        uct_rma_put_signal_t signal;
        struct {
            unsigned type, length;
            uint64_t imm;
        } ctrl;
        uint64_t region_key;
    } op;

    /* Of a transfer, which is a request on a lane; see lane.h. */
    ucp_lane_t *lane;
    ucp_ep_t *ep;           /* the endpoint whose close waits for the request, or nullptr */
    uint64_t id, remote_id; /* of this request and of the peer's, in frames; or 0 */

    union { /* the state of `proto` */
        struct {
            ucs_list_t bucket_link;
            uint64_t sequence;
            /* The remaining fields are for UCP_REQUEST_DIRECTED. */
            uint64_t source; /* a worker's id, or 0 for any */
            ucs_list_t ep_link;
            union {
                struct ucpx_origin *origin;
                struct ucp_multi *multi;
            };
        } posted;
        struct {
            const struct ucp_message_type *type;
            uint64_t imm;
            const void *header;
            size_t header_length;
            uint64_t inline_header; /* the copy of a short header, while the message is queued */
            void *heap_header;      /* the copy of a longer one, or nullptr */
            uint64_t cma_guard;     /* nonzero while the peer may read the buffer by CMA */
            unsigned rts_flags;
        } send;
        struct {
            size_t end; /* the bytes from this offset to info.length were read by CMA */
            union {
                uct_remote_buffer_t source; /* for CMA */
                uct_mr_t mr;                /* for RDMA */
            };
            const char *mapped_source; /* in the shm cache, or nullptr */
            ucs_list_t stall_link;     /* see proto/stall.h */
            void (*on_stall)(ucp_request_t *request);
        } recv;
        struct {
            uct_mr_t mr;
            uct_zcopy_t chunker;
            bool is_started, is_fully_posted;
        } zcopy;
        struct { /* an access to mapped remote memory */
            ucp_rkey_t *rkey;
            ucs_status_t (*access)(ucp_request_t *request);
        } direct;
        struct {
            size_t element_size;
            bool is_waitall;
        } stream;
        size_t parent_refcount;          /* see ucp_rma_release_parent */
        ucp_tag_message_h matched_entry; /* of a multi-receive, before its data is received */
        uint64_t tx_sequence;            /* the awaited value of the connection's tx_completed */
        uint64_t result_sequence;        /* the number of the awaited UCP_FRAME_RESULT */
        uint64_t ctrl_payload[UCP_MAX_CTRL / sizeof(uint64_t)];
    };
};

static_assert(sizeof(ucp_request_t) <= 248, "with 8 bytes of the user's, four cache lines");

static inline ucp_request_t *ucp_request_from_handle(void *handle)
{
    return (ucp_request_t *)handle - 1;
}

static inline ucp_request_t *ucp_request_get_first(const ucs_list_t *queue)
{
    return ucs_list_first(queue, ucp_request_t, link);
}

/* The caller sets `proto` and `dt_iter`. */
static inline void ucp_request_init(ucp_request_t *request, ucp_worker_t *worker, uint32_t flags)
{
    request->flags = flags;
    request->status = UCS_INPROGRESS;
    request->final_status = UCS_OK;
    request->padding = 0;
    request->worker = worker;
}

/* Returns a request with no buffer, or nullptr if out of memory. `attrs` is param->op_attr_mask. */
static inline ucp_request_t *ucp_request_new(ucp_worker_t *worker, const ucp_request_param_t *param,
                                             uint32_t attrs)
{
    bool is_external = attrs & UCP_OP_ATTR_FIELD_REQUEST;
    ucp_request_t *request = is_external ? ucp_request_from_handle(param->request)
                                         : (ucp_request_t *)ucs_pool_get(&worker->requests);
    if (ucs_unlikely(!request))
        return nullptr;
    ucp_request_init(request, worker, is_external ? UCP_REQUEST_EXTERNAL : 0);
    ucp_dt_iter_init_contig(&request->dt_iter, nullptr, 0);
    request->proto = nullptr;
    return request;
}

/* Returns a request that is released on completion, or nullptr if out of memory. */
static inline ucp_request_t *ucp_request_new_internal(ucp_worker_t *worker)
{
    ucp_request_t *request = ucp_request_new(worker, nullptr, 0);
    if (request)
        request->flags = UCP_REQUEST_RELEASED;
    return request;
}

/* On completion, `request` invokes `callback` with `arg` in its user_data, and is released. */
static inline void
ucp_request_set_internal_callback(ucp_request_t *request,
                                  void (*callback)(ucp_request_t *, ucs_status_t), void *arg)
{
    request->flags |= UCP_REQUEST_CB_INTERNAL | UCP_REQUEST_RELEASED;
    request->callback.internal = callback;
    request->user_data = arg;
}

/* Sets the flags that describe the buffer, once `dt_iter` is initialized. */
static inline void ucp_request_set_dt_flags(ucp_request_t *request,
                                            const ucp_request_param_t *param)
{
    bool is_host_contig = ucp_dt_iter_is_host_contig(&request->dt_iter);

    if (!is_host_contig || request->worker->is_instrumented)
        request->flags |= UCP_REQUEST_NEEDS_PACK;
    if ((param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH) && is_host_contig) {
        request->dt_iter.memh = param->memh;
        request->flags |= UCP_REQUEST_HAS_MEMH;
    }
}

/* Creates a request for the user's buffer. On an error, pass the status to ucp_request_reject. */
[[nodiscard]] ucs_status_t ucp_request_new_typed(ucp_worker_t *worker,
                                                 const ucp_request_param_t *param,
                                                 ucp_direction_t direction, const void *buffer,
                                                 size_t count, ucp_request_t **request_p);

/* Returns the result of a call that ends with `status`, usually an error, and has no request. */
ucs_status_ptr_t ucp_request_reject(const ucp_request_param_t *param, ucs_status_t status);

/* Releases `request`, which was never started, and calls ucp_request_reject. */
ucs_status_ptr_t ucp_request_abort_unstarted(ucp_request_t *request,
                                             const ucp_request_param_t *param, ucs_status_t status);

/* `callback_flag` is the UCP_REQUEST_CB_* flag for the operation's type of callback. */
static inline void ucp_request_set_callback(ucp_request_t *request,
                                            const ucp_request_param_t *param, uint32_t attrs,
                                            uint32_t callback_flag)
{
    if ((attrs & UCP_OP_ATTR_FIELD_CALLBACK) && param->cb.send) {
        request->flags |= callback_flag;
        request->callback.send = param->cb.send;
        request->user_data = (attrs & UCP_OP_ATTR_FIELD_USER_DATA) ? param->user_data : nullptr;
    }
}

ucs_status_ptr_t ucp_request_return_completed(ucp_request_t *request,
                                              const ucp_request_param_t *param,
                                              uint32_t callback_flag);

/* Returns the result of the call that started `request`. */
static inline ucs_status_ptr_t
ucp_request_return(ucp_request_t *request, const ucp_request_param_t *param, uint32_t callback_flag)
{
    if (request->status != UCS_INPROGRESS)
        return ucp_request_return_completed(request, param, callback_flag);
    ucp_request_set_callback(request, param, param->op_attr_mask, callback_flag);
    return request + 1;
}

/* Returns the result of a call whose operation completed with `status` and no request. */
ucs_status_ptr_t ucp_request_return_status(ucp_worker_t *worker, const ucp_request_param_t *param,
                                           ucs_status_t status);

void ucp_request_complete_slow(ucp_request_t *request, ucs_status_t status);

/* Completes `request`, which is in no queue. It may be released when this returns. */
static inline void ucp_request_complete(ucp_request_t *request, ucs_status_t status)
{
    ucs_assert(request->status == UCS_INPROGRESS && status != UCS_INPROGRESS);
    if (request->flags & (UCP_REQUEST_CB_USER | UCP_REQUEST_CB_INTERNAL | UCP_REQUEST_RELEASED |
                          UCP_REQUEST_NEEDS_PACK))
        ucp_request_complete_slow(request, status);
    else
        ucs_store_release(&request->status, status); /* pairs with ucp_request_check_status */
}

/* Implements ucp_request_free, or with `keep_callback` ucp_request_release. */
void ucp_request_release_handle(void *handle, bool keep_callback);
