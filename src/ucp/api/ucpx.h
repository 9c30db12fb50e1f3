/** @file
 * Ferrule's extensions to UCP. These calls follow the conventions of ucp.h. */
#ifndef UCPX_H_
#define UCPX_H_

#include <ucp/api/ucp.h>
#include <ucp/api/ucpx_def.h>

BEGIN_C_DECLS

/** @defgroup ucpx_strided The strided datatype
 * @{ */

/** Creates a strided datatype, whose count is the number of rows. It is also valid as the
 * `remote_datatype` of a put or a get. @param row Bytes per row, below 128 MiB. @param stride Bytes
 * between row starts, from `row` to below 16 GiB. @param datatype_p Output; needs no
 * ucp_dt_destroy(). @return UCS_OK, or UCS_ERR_INVALID_PARAM. */
ucs_status_t ucpx_dt_make_strided(size_t row, size_t stride, ucp_datatype_t *datatype_p);

/** @}
 * @defgroup ucpx_window Groups and symmetric windows
 * Blocking calls progress the worker, and fail with UCS_ERR_BUSY inside its callbacks. Every rank
 * makes a group's collective calls in the same order, from one thread at a time. An
 * **address error** is UCS_ERR_INVALID_PARAM for a rank or an unaligned signal,
 * UCS_ERR_INVALID_ADDR for another group's address, or UCS_ERR_OUT_OF_RANGE.
 * @{ */

typedef struct ucpx_group *ucpx_group_h;

/** Gathers `length` bytes from each rank's `sendbuf` into `recvbuf`, in rank order; blocking. */
typedef ucs_status_t (*ucpx_allgather_callback_t)(void *arg, const void *sendbuf, void *recvbuf,
                                                  size_t length);

enum ucpx_group_params_field {
    UCPX_GROUP_PARAM_FIELD_RANK = UCS_BIT(0),      /**< Required: `rank` and `ranks`. */
    UCPX_GROUP_PARAM_FIELD_ALLGATHER = UCS_BIT(1), /**< Required, with `allgather_arg`. */
    UCPX_GROUP_PARAM_FIELD_WINDOW_SIZE = UCS_BIT(2),
    UCPX_GROUP_PARAM_FIELD_MEMORY_TYPE = UCS_BIT(3),
    UCPX_GROUP_PARAM_FIELD_NUMBER = UCS_BIT(4),
    UCPX_GROUP_PARAM_FIELD_FLAGS = UCS_BIT(5)
};

enum ucpx_group_flags {
    /** For ucpx_device.h: every rank must be mapped or reachable by an mlx5 NIC, and the current
     * GPU, if there is one, gets access to all that the context points to. */
    UCPX_GROUP_FLAG_KERNEL = UCS_BIT(0)
};

/** The window sizes, the number and the flags are the same on every rank. */
typedef struct {
    uint64_t field_mask;
    unsigned rank, ranks;
    ucpx_allgather_callback_t allgather; /**< Called only inside ucpx_group_create(). */
    void *allgather_arg;
    size_t window_size[UCPX_WINDOW_COUNT];            /**< At most 2^42 each; 0 if not given. */
    ucs_memory_type_t memory_type[UCPX_WINDOW_COUNT]; /**< Host, if not given, or CUDA. */
    unsigned number; /**< The group id in its addresses, from 0 (the default) to 3. */
    unsigned flags;
} ucpx_group_params_t;

/** Allocates zeroed windows and connects the ranks; collective. @param worker Must outlive the
 * group. @param params Rank and windows. @param group_p Output; free with ucpx_group_destroy().
 * @return UCS_OK, or an error on all ranks if one fails: UCS_ERR_INVALID_PARAM,
 * UCS_ERR_UNSUPPORTED, or that of `allgather` or ucp_ep_create(). */
ucs_status_t ucpx_group_create(ucp_worker_h worker, const ucpx_group_params_t *params,
                               ucpx_group_h *group_p);

/** Waits until each other rank has called it or has failed; collective. @param group Freed, unless
 * the result is UCS_ERR_BUSY. @return UCS_OK, or an endpoint error. */
ucs_status_t ucpx_group_destroy(ucpx_group_h group);

/** Waits until all ranks have called it and their earlier puts have arrived; collective.
 * @param group Group. @return UCS_OK, or an endpoint error. */
ucs_status_t ucpx_group_barrier(ucpx_group_h group);

/** Gets the data for kernels. @param group Group. @return A pointer, valid as long as `group`. */
const ucpx_group_context_t *ucpx_group_context(ucpx_group_h group);

/** Builds a symmetric address. @param fields Input. @param address_p Output. @return UCS_OK, or
 * UCS_ERR_OUT_OF_RANGE if a field does not fit. */
ucs_status_t ucpx_addr_encode(const ucpx_addr_fields_t *fields, ucpx_addr_t *address_p);

/** A symmetric address on one rank. The endpoint and the key belong to the group. */
typedef struct {
    void *pointer; /**< NULL unless the window is mapped here. */
    ucp_ep_h ep;   /**< These three are for ucp_put_nbx(), ucp_get_nbx() and ucp_atomic_op_nbx(). */
    uint64_t remote_addr;
    ucp_rkey_h rkey;
} ucpx_location_t;

/** Resolves a symmetric address. @param group Group. @param rank,address Target. @param location
 * Output. @return UCS_OK, or an address error. */
ucs_status_t ucpx_addr_resolve(ucpx_group_h group, unsigned rank, ucpx_addr_t address,
                               ucpx_location_t *location);

/** Puts data and then updates a signal, so a reader that observes the update observes the data. At
 * completion both are certain to arrive. @param group Group. @param rank,address Target.
 * @param buffer,count,param As for ucp_put_nbx(); `count` may be 0. @param signal An aligned 64-bit
 * word of `rank`. @param op,value The update. @return An operation result, or an address error. */
ucs_status_ptr_t ucpx_put_signal_nbx(ucpx_group_h group, unsigned rank, const void *buffer,
                                     size_t count, ucpx_addr_t address, ucpx_addr_t signal,
                                     ucpx_signal_op_t op, uint64_t value,
                                     const ucp_request_param_t *param);

enum ucpx_wait_params_field {
    UCPX_WAIT_PARAM_FIELD_FLAGS = UCS_BIT(0),
    UCPX_WAIT_PARAM_FIELD_TIMEOUT = UCS_BIT(1)
};

typedef struct {
    uint64_t field_mask;
    unsigned flags;      /**< Bits of ::ucpx_wait_flags. */
    uint64_t timeout_ns; /**< With 0, the call makes progress once and tests the condition. */
} ucpx_wait_params_t;

/** Waits until a word of this rank satisfies a comparison. @param group Group. @param signal An
 * aligned 64-bit word. @param cmp,value The condition. @param params Options, or NULL.
 * @param value_p Output: the word's value; may be NULL. @return UCS_OK, UCS_ERR_TIMED_OUT, an
 * address error, or an endpoint error if a rank has failed. */
ucs_status_t ucpx_wait_until(ucpx_group_h group, ucpx_addr_t signal, ucpx_cmp_t cmp, uint64_t value,
                             const ucpx_wait_params_t *params, uint64_t *value_p);

/** @}
 * @defgroup ucpx_worker Automatic progress
 * @{ */

enum ucpx_worker_params_field {
    UCPX_WORKER_PARAM_FIELD_FLAGS = UCS_BIT(0)
};

enum ucpx_worker_flags {
    /** The worker can block, as if its context had UCP_FEATURE_WAKEUP. */
    UCPX_WORKER_FLAG_WAKEUP = UCS_BIT(0),
    /** A thread makes progress whenever the application does not, and blocks while the worker is
     * idle. Callbacks may run on it. Implies UCS_THREAD_MODE_MULTI and the flag above. */
    UCPX_WORKER_FLAG_AUTO_PROGRESS = UCS_BIT(1)
};

typedef struct ucpx_worker_params {
    uint64_t field_mask;
    uint64_t flags; /**< ucpx_worker_flags */
} ucpx_worker_params_t;

/** Creates a worker. @param options Extensions, or NULL. @param context,params,worker_p As for
 * ucp_worker_create(). @return As that call. */
ucs_status_t ucpx_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                                const ucpx_worker_params_t *options, ucp_worker_h *worker_p);

/** @}
 * @defgroup ucpx_brief Addresses and keys of a fixed size
 * @{ */

enum {
    UCPX_BRIEF_ADDRESS_MIN = 64,    /**< The minimum size of a compact address. */
    UCPX_BRIEF_ADDRESS_GROWTH = 128 /**< The most bytes that ucpx_address_expand() adds. */
};

/** Packs a compact address, with as many transports and devices as fit, the best first, and no
 * worker name. @param address A worker's address. @param compact,size Output of exactly `size`
 * bytes; the minimum holds self, sm and one network device. @return UCS_OK, UCS_ERR_INVALID_PARAM
 * for `size`, or as ucp_worker_address_query(). */
ucs_status_t ucpx_address_shorten(const ucp_address_t *address, void *compact, size_t size);

/** Unpacks a compact address for ucp_ep_create(). @param compact,size From ucpx_address_shorten().
 * @param address Output: the caller's `size` + UCPX_BRIEF_ADDRESS_GROWTH bytes. @return UCS_OK,
 * UCS_ERR_INVALID_PARAM for `size`, or UCS_ERR_INVALID_ADDR. */
ucs_status_t ucpx_address_expand(const void *compact, size_t size, ucp_address_t *address);

/** Gets a raw remote key. @param memh Mapping. @return The key, valid until ucp_mem_unmap(). */
uint64_t ucpx_memh_brief_key(ucp_mem_h memh);

/** Creates a remote key from a raw one. Only the target checks its accesses: an invalid one fails a
 * get, a fetching atomic or the next flush with UCS_ERR_INVALID_ADDR. @param ep,rkey_p As for
 * ucp_ep_rkey_unpack(). @param raw_key From ucpx_memh_brief_key(). @return UCS_OK. */
ucs_status_t ucpx_ep_rkey_expand(ucp_ep_h ep, uint64_t raw_key, ucp_rkey_h *rkey_p);

/** @}
 * @defgroup ucpx_send Immediate data, inject, and delivery
 * These messages share the order and the receives of ucp_tag_send_nbx.
 * @{ */

enum ucpx_lib_attr_field {
    UCPX_LIB_ATTR_FIELD_MAX_INJECT = UCS_BIT(0)
};

typedef struct ucpx_lib_attr {
    uint64_t field_mask;
    size_t max_inject; /**< The maximum length for ucpx_tag_inject(), on any transport. */
} ucpx_lib_attr_t;

/** Gets the limits of the extensions. @param attr Output. @return UCS_OK. */
ucs_status_t ucpx_lib_query(ucpx_lib_attr_t *attr);

enum ucpx_send_params_field {
    UCPX_SEND_PARAM_FIELD_FLAGS = UCS_BIT(0),
    UCPX_SEND_PARAM_FIELD_IMMEDIATE = UCS_BIT(1)
};

enum ucpx_send_flags {
    /** A send completes only when the peer has all the data, in a receive buffer or as an
     * unexpected message. Once transmission has begun, it cannot be cancelled. */
    UCPX_SEND_FLAG_DELIVERED = UCS_BIT(0),
    /** An inject that the transport cannot accept at once fails with UCS_ERR_NO_RESOURCE. */
    UCPX_SEND_FLAG_NO_QUEUE = UCS_BIT(1)
};

typedef struct ucpx_send_params {
    uint64_t field_mask;
    uint64_t flags;     /**< ucpx_send_flags */
    uint64_t immediate; /**< For the receiver's ucpx_origin_t. */
} ucpx_send_params_t;

/** Sends a tagged message. @param options Extensions, or NULL. @param ep,buffer,count,tag,param As
 * for ucp_tag_send_nbx(). @return As that call. */
ucs_status_ptr_t ucpx_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                   const ucpx_send_params_t *options,
                                   const ucp_request_param_t *param);

/** Sends a tagged message with no request. If it cannot be transmitted at once it is copied, and
 * ucp_ep_flush_nbx() waits for it. @param ep,tag,options As for ucpx_tag_send_nbx().
 * @param buffer,length Contiguous bytes, reusable on return. @return UCS_OK, UCS_ERR_EXCEEDS_LIMIT
 * above `max_inject`, UCS_ERR_NO_RESOURCE while 4096 operations are queued on `ep`,
 * UCS_ERR_INVALID_PARAM, or an endpoint error. */
ucs_status_t ucpx_tag_inject(ucp_ep_h ep, const void *buffer, size_t length, ucp_tag_t tag,
                             const ucpx_send_params_t *options);

/** Copies host or GPU memory synchronously. @param target,source Buffers. @param length Byte count.
 * @return UCS_OK, UCS_ERR_INVALID_PARAM, or UCS_ERR_UNSUPPORTED. */
ucs_status_t ucpx_memory_copy(void *target, const void *source, size_t length);

/** Puts data, and completes when it and earlier puts on `ep` are in the target's memory.
 * @param ep,buffer,count,remote_addr,rkey,param As for ucp_put_nbx(). @return An operation result;
 * the target's error if it rejected one of those puts. */
ucs_status_ptr_t ucpx_put_delivered_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                        uint64_t remote_addr, ucp_rkey_h rkey,
                                        const ucp_request_param_t *param);

/** @}
 * @defgroup ucpx_recv Sources, and buffers for many messages
 * The source of a message is a worker, whichever of its endpoints sent it. A connection through a
 * listener is a source of its own, with a random uid. These receives are matched in order with
 * those of ucp_tag_recv_nbx(), against all tagged messages.
 * @{ */

enum ucpx_origin_field {
    UCPX_ORIGIN_FIELD_EP = UCS_BIT(0),
    UCPX_ORIGIN_FIELD_WORKER_UID = UCS_BIT(1),
    UCPX_ORIGIN_FIELD_IMMEDIATE = UCS_BIT(2) /**< Also `has_immediate`. */
};

/** A message's source and immediate data. `field_mask` selects the output fields. */
typedef struct ucpx_origin {
    uint64_t field_mask;
    ucp_ep_h ep;         /**< The oldest open endpoint to the source, or NULL if there is none. */
    uint64_t worker_uid; /**< The source's, as ucp_worker_address_query gives it. */
    uint64_t immediate;  /**< 0 if the sender set none. */
    int has_immediate;
} ucpx_origin_t;

/** One message in a multi-receive's buffer. With an error, `data` is invalid. */
typedef void (*ucpx_message_callback_t)(void *data, ucs_status_t status,
                                        const ucp_tag_recv_info_t *info,
                                        const ucpx_origin_t *origin, void *user_data);

enum ucpx_recv_params_field {
    UCPX_RECV_PARAM_FIELD_SOURCE = UCS_BIT(0),
    UCPX_RECV_PARAM_FIELD_SOURCE_UID = UCS_BIT(1),
    UCPX_RECV_PARAM_FIELD_ORIGIN = UCS_BIT(2),
    UCPX_RECV_PARAM_FIELD_MESSAGE_CB = UCS_BIT(3),
    UCPX_RECV_PARAM_FIELD_MIN_FREE = UCS_BIT(4)
};

typedef struct ucpx_recv_params {
    uint64_t field_mask;
    /** Only this endpoint's peer matches; NULL is any. The receive completes with the endpoint's
     * error if that fails, and with UCS_ERR_CANCELED if it is closed. */
    ucp_ep_h source;
    /** Only this worker matches; 0 is any. It needs no endpoint, so it detects no failure. */
    uint64_t source_uid;
    /** Filled in when a message matches, so it must last as long as the request. */
    ucpx_origin_t *origin;
    /** Selects a multi-receive: whole messages are packed into the contiguous buffer, with no
     * padding. The callback runs for each complete message, with the request's user data; for
     * unexpected messages, possibly inside the call. The request completes when fewer than
     * `min_free` bytes remain or the next message does not fit. A message that is longer than the
     * whole buffer is reported as truncated. */
    ucpx_message_callback_t message_cb;
    size_t min_free; /**< At least 1, which is the default. */
} ucpx_recv_params_t;

/** Receives tagged messages; a multi-receive completes with the number of bytes used.
 * @param options Extensions, or NULL. @param worker,buffer,count,tag,tag_mask,param As for
 * ucp_tag_recv_nbx(). @return As that call. */
ucs_status_ptr_t ucpx_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                   ucp_tag_t tag_mask, const ucpx_recv_params_t *options,
                                   const ucp_request_param_t *param);

/** Probes for a message. @param options `source`, `source_uid` and `origin`, or NULL.
 * @param worker,tag,tag_mask,remove,info As for ucp_tag_probe_nb(). @return As that call. */
ucp_tag_message_h ucpx_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask,
                                    int remove, const ucpx_recv_params_t *options,
                                    ucp_tag_recv_info_t *info);

/** @} */

END_C_DECLS

#endif
