/** @file
 * UCP: tagged messages, active messages, streams and remote memory access.
 *
 * Parameter and attribute structs begin with a `field_mask`. A field is read or written only if its
 * bit is set, and unknown bits are ignored. Inputs are read only during the call unless stated
 * otherwise. Any call that allocates can also fail with UCS_ERR_NO_MEMORY, UCS_ERR_EXCEEDS_LIMIT or
 * UCS_ERR_IO_ERROR.
 *
 * An **operation** takes a ::ucp_request_param_t `param`, and `count` elements of its datatype in
 * `buffer`. An **operation result** is NULL after immediate completion, an error (test with
 * UCS_PTR_IS_ERR), or a request, which completes exactly once and is released with
 * ucp_request_free(). `buffer` and its IOV array are in use until completion, and reusable after.
 *
 * An operation can fail with UCS_ERR_INVALID_PARAM or UCS_ERR_UNSUPPORTED for its arguments,
 * UCS_ERR_NO_RESOURCE with UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL, UCS_ERR_CANCELED, or an
 * **endpoint error**: UCS_ERR_CONNECTION_RESET, UCS_ERR_ENDPOINT_TIMEOUT, UCS_ERR_UNREACHABLE,
 * UCS_ERR_NOT_CONNECTED or UCS_ERR_REJECTED. */
#ifndef UCP_H_
#define UCP_H_

#include <ucp/api/ucp_compat.h>
#include <ucp/api/ucp_def.h>
#include <ucp/api/ucp_version.h>
#include <ucs/type/cpu_set.h>
#include <ucs/type/thread_mode.h>

#include <stdio.h>
#include <sys/types.h>

BEGIN_C_DECLS

/** @defgroup ucp_context The library, settings and contexts
 * @{ */

enum ucp_lib_attr_field {
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = UCS_BIT(0)
};

typedef struct ucp_lib_attr {
    uint64_t field_mask;
    ucs_thread_mode_t max_thread_level;
} ucp_lib_attr_t;

/** Gets the library's attributes. @param attr Output. @return UCS_OK. */
ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

/** Gets the UCX version whose API is implemented. @param major,minor,release Outputs. */
void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release);
/** Formats ucp_get_version(). @return A static string, "major.minor.release". */
const char *ucp_get_version_string(void);

/** Reads the settings from the environment and from a file. @param env_prefix NULL, or makes
 * `UCX_<env_prefix>_NAME` override `UCX_NAME`. @param filename NULL, or a file of `UCX_NAME=value`
 * lines, which the environment overrides. @param config_p Output; free with ucp_config_release().
 * @return UCS_OK, or UCS_ERR_INVALID_PARAM for an invalid value. */
ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p);
/** Changes one setting. @param config Settings. @param name Without `UCX_`; ignored if unknown.
 * @param value Copied. @return UCS_OK, or UCS_ERR_INVALID_PARAM for an invalid `value`. */
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value);
/** Prints settings. @param config Settings. @param stream Destination. @param title Heading for
 * UCS_CONFIG_PRINT_HEADER. @param flags What to print. */
void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t flags);
/** Frees settings; contexts keep their own copy. @param config From ucp_config_read(). */
void ucp_config_release(ucp_config_t *config);

enum ucp_feature {
    UCP_FEATURE_TAG = UCS_BIT(0),
    UCP_FEATURE_RMA = UCS_BIT(1),
    UCP_FEATURE_AMO32 = UCS_BIT(2),
    UCP_FEATURE_AMO64 = UCS_BIT(3),
    UCP_FEATURE_WAKEUP = UCS_BIT(4), /**< Workers may block; peers pay one fence per message. */
    UCP_FEATURE_STREAM = UCS_BIT(5),
    UCP_FEATURE_AM = UCS_BIT(6),
    UCP_FEATURE_EXPORTED_MEMH = UCS_BIT(7), /**< Not supported. */
    UCP_FEATURE_DEVICE = UCS_BIT(8)         /**< Not supported. */
};

enum ucp_params_field {
    UCP_PARAM_FIELD_FEATURES = UCS_BIT(0),
    UCP_PARAM_FIELD_REQUEST_SIZE = UCS_BIT(1),
    UCP_PARAM_FIELD_REQUEST_INIT = UCS_BIT(2),
    UCP_PARAM_FIELD_REQUEST_CLEANUP = UCS_BIT(3),
    UCP_PARAM_FIELD_TAG_SENDER_MASK = UCS_BIT(4),
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = UCS_BIT(5),
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = UCS_BIT(6),
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = UCS_BIT(7),
    UCP_PARAM_FIELD_NAME = UCS_BIT(8),
    UCP_PARAM_FIELD_NODE_LOCAL_ID = UCS_BIT(9)
};

typedef struct ucp_params {
    uint64_t field_mask;
    uint64_t features;   /**< Bits of ::ucp_feature. Required. */
    size_t request_size; /**< Size of the caller's private area at each request handle. */
    ucp_request_init_callback_t request_init;       /**< Runs once per pooled request. */
    ucp_request_cleanup_callback_t request_cleanup; /**< Runs when the worker is destroyed. */
    uint64_t tag_sender_mask;                       /**< Ignored. */
    int mt_workers_shared;    /**< Ignored: a context is always thread-safe. */
    size_t estimated_num_eps; /**< Ignored. */
    size_t estimated_num_ppn; /**< Ignored. */
    const char *name;
    size_t node_local_id; /**< Ignored. */
} ucp_params_t;

enum ucp_context_attr_field {
    UCP_ATTR_FIELD_REQUEST_SIZE = UCS_BIT(0),
    UCP_ATTR_FIELD_THREAD_MODE = UCS_BIT(1),
    UCP_ATTR_FIELD_MEMORY_TYPES = UCS_BIT(2),
    UCP_ATTR_FIELD_NAME = UCS_BIT(3),
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = UCS_BIT(4)
};

typedef struct ucp_context_attr {
    uint64_t field_mask;
    size_t request_size; /**< Bytes that the library needs in front of a caller-owned request. */
    ucs_thread_mode_t thread_mode;
    uint64_t memory_types; /**< One bit for each supported ::ucs_memory_type_t. */
    char name[UCP_ENTITY_NAME_MAX];
    size_t device_counter_size;
} ucp_context_attr_t;

/** Implements ucp_init(). @param api_major,api_minor The caller's API version.
 * @param params,config,context_p As for ucp_init(). @return As ucp_init(). */
ucs_status_t ucp_init_version(unsigned api_major, unsigned api_minor, const ucp_params_t *params,
                              const ucp_config_t *config, ucp_context_h *context_p);

/** Creates a context. @param params `features` is required. @param config Settings, or NULL to read
 * the environment. @param context_p Output; free with ucp_cleanup(). @return UCS_OK,
 * UCS_ERR_INVALID_PARAM, UCS_ERR_UNSUPPORTED for a feature, or UCS_ERR_NO_DEVICE if no transport is
 * usable. */
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config,
                                    ucp_context_h *context_p)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context_p);
}

/** Destroys a context and unmaps its memory. @param context Must have no workers. */
void ucp_cleanup(ucp_context_h context);
/** Gets attributes. @param context Context. @param attr Output. @return UCS_OK. */
ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr);
/** Prints the transports and devices, in the format that Open MPI parses. @param context Context.
 * @param stream Destination. */
void ucp_context_print_info(ucp_context_h context, FILE *stream);

/** @}
 * @defgroup ucp_worker Workers
 * @{ */

typedef enum {
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = UCS_BIT(0)
} ucp_worker_flags_t;

enum ucp_worker_params_field {
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = UCS_BIT(0),
    UCP_WORKER_PARAM_FIELD_CPU_MASK = UCS_BIT(1),
    UCP_WORKER_PARAM_FIELD_EVENTS = UCS_BIT(2),
    UCP_WORKER_PARAM_FIELD_USER_DATA = UCS_BIT(3),
    UCP_WORKER_PARAM_FIELD_EVENT_FD = UCS_BIT(4),
    UCP_WORKER_PARAM_FIELD_FLAGS = UCS_BIT(5),
    UCP_WORKER_PARAM_FIELD_NAME = UCS_BIT(6),
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = UCS_BIT(7),
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = UCS_BIT(8)
};

typedef struct ucp_worker_params {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode; /**< SINGLE if not given. */
    ucs_cpu_set_t cpu_mask;        /**< Ignored: memory is local to the connecting thread. */
    unsigned events;               /**< Bits of ::ucp_wakeup_event_t. */
    void *user_data;               /**< What `event_fd` reports for this worker. */
    int event_fd;   /**< The caller's epoll descriptor, instead of ucp_worker_get_efd(). */
    uint64_t flags; /**< Bits of ::ucp_worker_flags_t. */
    const char *name;
    size_t am_alignment; /**< Of the data that active-message handlers get; a power of two. */
    uint64_t client_id;  /**< For listeners, with UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID. */
} ucp_worker_params_t;

typedef enum {
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = UCS_BIT(0) /**< Omit intra-node transports. */
} ucp_worker_address_flags_t;

enum ucp_worker_attr_field {
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = UCS_BIT(0),
    UCP_WORKER_ATTR_FIELD_ADDRESS = UCS_BIT(1),
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = UCS_BIT(2),
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = UCS_BIT(3),
    UCP_WORKER_ATTR_FIELD_NAME = UCS_BIT(4),
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = UCS_BIT(5)
};

typedef struct ucp_worker_attr {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode;
    uint32_t address_flags; /**< Input: bits of ::ucp_worker_address_flags_t. */
    ucp_address_t *address; /**< Contains a secret. Free with ucp_worker_release_address(). */
    size_t address_length;
    size_t max_am_header;
    char name[UCP_ENTITY_NAME_MAX];
    size_t max_debug_string; /**< Sufficient string size for ucp_request_query(). */
} ucp_worker_attr_t;

enum ucp_worker_address_attr_field {
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = UCS_BIT(0)
};

typedef struct ucp_worker_address_attr {
    uint64_t field_mask;
    uint64_t worker_uid;
} ucp_worker_address_attr_t;

/** Creates a worker. @param context Must outlive the worker. @param params Options. @param worker_p
 * Output; free with ucp_worker_destroy(). @return UCS_OK, UCS_ERR_INVALID_PARAM, or
 * UCS_ERR_NO_DEVICE if no transport opens. */
ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p);
/** Destroys a worker with its endpoints, listeners and requests, and runs no callback. Completed
 * sends still arrive. @param worker Worker. */
void ucp_worker_destroy(ucp_worker_h worker);
/** Gets attributes. @param worker Worker. @param attr Output. @return UCS_OK. */
ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr);
/** Prints a description. @param worker Worker. @param stream Destination. */
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);
/** Frees an address. @param worker Its worker. @param address From ucp_worker_query(). */
void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address);
/** Decodes an address. @param address Any worker's address. @param attr Output. @return UCS_OK,
 * UCS_ERR_INVALID_ADDR if it is corrupt, or UCS_ERR_UNSUPPORTED for another wire version. */
ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr);

/** Advances all communication and runs callbacks, without blocking. @param worker Worker.
 * @return Nonzero if any event was handled; 0 inside a callback. */
unsigned ucp_worker_progress(ucp_worker_h worker);

/** Gets the descriptor that becomes readable when an armed worker has an event. @param worker
 * Worker. @param fd Output; the worker owns it. @return UCS_OK, UCS_ERR_UNSUPPORTED if the worker
 * has an `event_fd`, or UCS_ERR_INVALID_PARAM without UCP_FEATURE_WAKEUP, as the next three calls
 * do. */
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);
/** Enables event notification. @param worker Worker. @return UCS_OK if the caller may block on the
 * descriptor, or UCS_ERR_BUSY if it must call ucp_worker_progress() first. */
ucs_status_t ucp_worker_arm(ucp_worker_h worker);
/** Arms a worker and blocks until it may have an event. @param worker Worker. @return UCS_OK. */
ucs_status_t ucp_worker_wait(ucp_worker_h worker);
/** Ends the current or the next wait; safe in any thread. @param worker Worker. @return UCS_OK. */
ucs_status_t ucp_worker_signal(ucp_worker_h worker);
/** Pauses the CPU for one iteration of a polling loop. @param worker,address Unused. */
void ucp_worker_wait_mem(ucp_worker_h worker, void *address);

/** @}
 * @defgroup ucp_datatype Datatypes
 * Sender and receiver may use different datatypes.
 * @{ */

enum ucp_dt_type {
    UCP_DATATYPE_CONTIG = 0,
    UCP_DATATYPE_STRIDED = 1,
    UCP_DATATYPE_IOV = 2,
    UCP_DATATYPE_SGL = 4, /**< Not supported. */
    UCP_DATATYPE_GENERIC = 7,
    UCP_DATATYPE_SHIFT = 3,
    UCP_DATATYPE_CLASS_MASK = UCS_MASK(UCP_DATATYPE_SHIFT)
};

/** Contiguous elements of `size` bytes each. */
#define ucp_dt_make_contig(size) \
    (UCP_DATATYPE_CONTIG + (ucp_datatype_t)(size) * (UCP_DATATYPE_CLASS_MASK + 1))

/** The buffer is an array of ::ucp_dt_iov_t, which must last as long as the operation. */
#define ucp_dt_make_iov() (UCP_DATATYPE_IOV + (ucp_datatype_t)0)

typedef struct ucp_dt_iov {
    void *buffer;
    size_t length;
} ucp_dt_iov_t;

/** Data that the caller packs and unpacks. Each operation calls one start function and `finish`
 * exactly once, unless its worker is destroyed first. Offsets increase, and fragments end only at
 * multiples of 16 bytes, or where the sender's `pack` ended. */
typedef struct ucp_generic_dt_ops {
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    size_t (*packed_size)(void *state);
    /** Returns the number of bytes written, from 1 to `max_length`. */
    size_t (*pack)(void *state, size_t offset, void *dest, size_t max_length);
    /** An error becomes the status of the receive. */
    ucs_status_t (*unpack)(void *state, size_t offset, const void *src, size_t length);
    void (*finish)(void *state);
} ucp_generic_dt_ops_t;

enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = UCS_BIT(0),
    UCP_DATATYPE_ATTR_FIELD_BUFFER = UCS_BIT(1),
    UCP_DATATYPE_ATTR_FIELD_COUNT = UCS_BIT(2)
};

typedef struct ucp_datatype_attr {
    uint64_t field_mask;
    size_t packed_size;
    const void *buffer; /**< Input, for all but contiguous types. */
    size_t count;       /**< Input; 1 if not given. */
} ucp_datatype_attr_t;

/** Creates a generic datatype. @param ops Copied. @param context Passed to the start functions.
 * @param datatype_p Output; free with ucp_dt_destroy(). @return UCS_OK, or
 * UCS_ERR_INVALID_PARAM. */
ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype_p);
/** Releases a datatype; started operations keep a reference. @param datatype Any datatype. */
void ucp_dt_destroy(ucp_datatype_t datatype);
/** Computes a packed size. @param datatype Any datatype. @param attr Input and output.
 * @return UCS_OK, or UCS_ERR_INVALID_PARAM for an invalid datatype or a missing `buffer`. */
ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);

/** @}
 * @defgroup ucp_request Requests
 * @{ */

typedef enum {
    UCP_OP_ATTR_FIELD_REQUEST = UCS_BIT(0),
    UCP_OP_ATTR_FIELD_CALLBACK = UCS_BIT(1),
    UCP_OP_ATTR_FIELD_USER_DATA = UCS_BIT(2),
    UCP_OP_ATTR_FIELD_DATATYPE = UCS_BIT(3),
    UCP_OP_ATTR_FIELD_FLAGS = UCS_BIT(4),
    UCP_OP_ATTR_FIELD_REPLY_BUFFER = UCS_BIT(5),
    UCP_OP_ATTR_FIELD_MEMORY_TYPE = UCS_BIT(6),
    UCP_OP_ATTR_FIELD_RECV_INFO = UCS_BIT(7),
    UCP_OP_ATTR_FIELD_MEMH = UCS_BIT(8),
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = UCS_BIT(9),
    UCP_OP_ATTR_FIELD_REMOTE = UCS_BIT(10),
    UCP_OP_ATTR_FIELD_REMOTE_COUNT = UCS_BIT(11),
    /** Return a request even if it is complete; its callback may then run inside the call. */
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = UCS_BIT(16),
    UCP_OP_ATTR_FLAG_FAST_CMPL = UCS_BIT(17), /**< Ignored. */
    /** Complete inside the call, or do nothing and return UCS_ERR_NO_RESOURCE. */
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = UCS_BIT(18),
    UCP_OP_ATTR_FLAG_MULTI_SEND = UCS_BIT(19) /**< Ignored. */
} ucp_op_attr_t;

/** The options of one operation. They are read only during the call. */
typedef struct {
    uint32_t op_attr_mask; /**< Bits of ::ucp_op_attr_t. */
    uint32_t flags;        /**< Their meaning depends on the call. */
    /** A caller-owned request: the end of `request_size` bytes (see ucp_context_query()), aligned
     * to 8. Do not pass it to ucp_request_free(). */
    void *request;
    /** Runs when a request completes, so not if the call returns NULL or an error. */
    union {
        ucp_send_nbx_callback_t send;
        ucp_tag_recv_nbx_callback_t recv;
        ucp_stream_recv_nbx_callback_t recv_stream;
        ucp_am_recv_data_nbx_callback_t recv_am;
    } cb;
    ucp_datatype_t datatype; /**< Bytes if not given. */
    void *user_data;
    void *reply_buffer; /**< For an atomic's old value. */
    ucs_memory_type_t memory_type;
    /** Filled in when a receive completes inside the call. */
    union {
        size_t *length;
        ucp_tag_recv_info_t *tag_info;
    } recv_info;
    ucp_mem_h memh; /**< A mapping that covers the buffer. */
    ucp_datatype_t remote_datatype;
    const void *remote;
    size_t remote_count;
} ucp_request_param_t;

typedef enum {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = UCS_BIT(0),
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = UCS_BIT(1),
    UCP_REQUEST_ATTR_FIELD_STATUS = UCS_BIT(2),
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = UCS_BIT(3)
} ucp_req_attr_field;

typedef struct {
    uint64_t field_mask;
    char *debug_string; /**< The caller's buffer, for a description. */
    size_t debug_string_size;
    ucs_status_t status;
    ucs_memory_type_t mem_type;
} ucp_request_attr_t;

/** Gets a request's status, without making progress. @param request Request.
 * @return UCS_INPROGRESS, or the completion status. */
ucs_status_t ucp_request_check_status(void *request);
/** Gets attributes. @param request Request. @param attr Output. @return UCS_OK, or
 * UCS_ERR_INVALID_PARAM for a `debug_string` without its size. */
ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);

/** Completes an unmatched tag receive, a stream receive or a queued message with UCS_ERR_CANCELED
 * inside the call. A send that awaits its match completes with UCS_ERR_CANCELED and is never
 * received, or with UCS_OK and is. Other operations continue. @param worker The request's worker.
 * @param request Must still be freed. */
void ucp_request_cancel(ucp_worker_h worker, void *request);

/** Releases a request, also from its callback. An incomplete operation continues and uses its
 * buffer, but runs no callback. @param request Invalid afterwards. */
void ucp_request_free(void *request);

/** @}
 * @defgroup ucp_ep Endpoints
 * @{ */

enum ucp_ep_params_field {
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = UCS_BIT(0),
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = UCS_BIT(1),
    UCP_EP_PARAM_FIELD_ERR_HANDLER = UCS_BIT(2),
    UCP_EP_PARAM_FIELD_USER_DATA = UCS_BIT(3),
    UCP_EP_PARAM_FIELD_SOCK_ADDR = UCS_BIT(4),
    UCP_EP_PARAM_FIELD_FLAGS = UCS_BIT(5),
    UCP_EP_PARAM_FIELD_CONN_REQUEST = UCS_BIT(6),
    UCP_EP_PARAM_FIELD_NAME = UCS_BIT(7),
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = UCS_BIT(8)
};

enum ucp_ep_params_flags_field {
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = UCS_BIT(0), /**< Connect to the listener at `sockaddr`. */
    /** Two such endpoints from a worker to itself pair with each other, not each with itself. */
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = UCS_BIT(1),
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = UCS_BIT(2)
};

typedef enum {
    /** Do not flush; complete outstanding requests with UCS_ERR_CANCELED. For the last endpoint to
     * a peer, that includes the receives that have matched its messages. */
    UCP_EP_CLOSE_FLAG_FORCE = UCS_BIT(0)
} ucp_ep_close_flags_t;

enum ucp_ep_attr_field {
    UCP_EP_ATTR_FIELD_NAME = UCS_BIT(0),
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = UCS_BIT(1),
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = UCS_BIT(2),
    UCP_EP_ATTR_FIELD_TRANSPORTS = UCS_BIT(3),
    UCP_EP_ATTR_FIELD_USER_DATA = UCS_BIT(4)
};

typedef struct ucp_ep_attr {
    uint64_t field_mask;
    char name[UCP_ENTITY_NAME_MAX];
    struct sockaddr_storage local_sockaddr;  /**< Only for sockaddr connections. */
    struct sockaddr_storage remote_sockaddr; /**< Only for sockaddr connections. */
    ucp_transports_t transports;
    void *user_data;
} ucp_ep_attr_t;

typedef enum ucp_ep_perf_param_field {
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = UCS_BIT(0)
} ucp_ep_perf_param_field_t;
typedef enum ucp_ep_perf_attr_field {
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = UCS_BIT(0)
} ucp_ep_perf_attr_field_t;

typedef struct {
    uint64_t field_mask;
    size_t message_size;
} ucp_ep_evaluate_perf_param_t;

typedef struct {
    uint64_t field_mask;
    double estimated_time; /**< Seconds, from the transport's nominal latency and bandwidth. */
} ucp_ep_evaluate_perf_attr_t;

/** Creates an endpoint without waiting for the peer, which need not connect back. A worker's n-th
 * endpoint to a peer pairs with the peer's n-th, for streams and `reply_ep`. @param worker Worker.
 * @param params The peer and options. @param ep_p Output; free with ucp_ep_close_nbx().
 * @return UCS_OK, UCS_ERR_INVALID_PARAM, UCS_ERR_INVALID_ADDR for a corrupt address,
 * UCS_ERR_UNSUPPORTED for an option or a wire version, or an endpoint error. */
ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p);

/** Waits for an endpoint's requests, flushes puts and atomics to its peer, and releases it. With
 * none outstanding, it needs no progress call from the peer. @param ep Invalid after the call, also
 * if the close fails. @param param `flags` holds ::ucp_ep_close_flags_t. @return An operation
 * result; an error if a request fails with the connection, the target rejected an access, or data
 * without a request may be lost. */
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

/** Gets attributes. @param ep Endpoint. @param attr Output. @return UCS_OK, or
 * UCS_ERR_NOT_CONNECTED for a socket address of an endpoint that has none. */
ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr);
/** Prints the peer, the transport and the protocol thresholds. @param ep Endpoint. @param stream
 * Destination. */
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);
/** Estimates a transfer time. @param ep Endpoint. @param param `message_size` is required.
 * @param attr Output; `estimated_time` is required. @return UCS_OK, UCS_ERR_INVALID_PARAM, or
 * UCS_ERR_NOT_CONNECTED if `ep` has no connection. */
ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr);

/** @}
 * @defgroup ucp_listener Listeners
 * @{ */

enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = UCS_BIT(0),
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = UCS_BIT(1),
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = UCS_BIT(2)
};

/** `sockaddr` and one of the two handlers are required. */
typedef struct ucp_listener_params {
    uint64_t field_mask;
    ucs_sock_addr_t sockaddr; /**< With port 0, ucp_listener_query() returns the port. */
    ucp_listener_accept_handler_t accept_handler;
    ucp_listener_conn_handler_t conn_handler;
} ucp_listener_params_t;

enum ucp_listener_attr_field {
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = UCS_BIT(0)
};

typedef struct ucp_listener_attr {
    uint64_t field_mask;
    struct sockaddr_storage sockaddr;
} ucp_listener_attr_t;

enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = UCS_BIT(0),
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = UCS_BIT(1)
};

typedef struct ucp_conn_request_attr {
    uint64_t field_mask;
    struct sockaddr_storage client_address;
    uint64_t client_id;
} ucp_conn_request_attr_t;

/** Listens on a TCP port. @param worker Runs the handler. @param params Address and handler.
 * @param listener_p Output; free with ucp_listener_destroy(). @return UCS_OK,
 * UCS_ERR_INVALID_PARAM, UCS_ERR_INVALID_ADDR, or UCS_ERR_BUSY if the port is in use. */
ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p);
/** Destroys a listener, and rejects and frees its pending connection requests. Accepted endpoints
 * stay open. @param listener Listener. */
void ucp_listener_destroy(ucp_listener_h listener);
/** Gets attributes. @param listener Listener. @param attr Output. @return UCS_OK. */
ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);
/** Fails a client's endpoint with UCS_ERR_REJECTED. @param listener Listener. @param conn_request
 * Freed by the call. @return UCS_OK. */
ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request);
/** Gets a client's attributes. @param conn_request Pending request. @param attr Output.
 * @return UCS_OK. */
ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr);

/** @}
 * @defgroup ucp_tag Tagged messages
 * A message matches a receive when `(sent_tag ^ tag) & tag_mask` is 0. The oldest matching receive
 * gets it. Messages from one worker to another are matched in the order of their sends.
 * @{ */

/** Sends a tagged message; a long one completes only after its match. @param ep Destination.
 * @param buffer,count Data. @param tag Message tag. @param param Options. @return An operation
 * result. */
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param);
/** Sends a tagged message, and completes only after a receive has matched it.
 * @param ep,buffer,count,tag,param As for ucp_tag_send_nbx(). @return An operation result. */
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param);
/** Receives a tagged message from any peer. @param worker Worker. @param buffer,count Destination.
 * @param tag,tag_mask Match criteria. @param param Options. @return An operation result;
 * UCS_ERR_MESSAGE_TRUNCATED consumes a longer message and writes nothing. */
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t tag_mask, const ucp_request_param_t *param);
/** Finds the oldest matching unexpected message, without making progress. @param worker Worker.
 * @param tag,tag_mask Match criteria. @param remove If nonzero, no receive can match the message,
 * and it must be passed to ucp_tag_msg_recv_nbx(). @param info Output. @return The message, or
 * NULL. */
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask,
                                   int remove, ucp_tag_recv_info_t *info);
/** Receives a probed message. @param worker,buffer,count,param As for ucp_tag_recv_nbx().
 * @param message Removed by ucp_tag_probe_nb(); consumed. @return As ucp_tag_recv_nbx(). */
ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param);
/** Tests a tag receive. @param request Request. @param info Output, once it is complete. @return As
 * ucp_request_check_status(). */
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);

/** @}
 * @defgroup ucp_am Active messages
 * Handlers run in the order of the sends, for all ids, and after earlier puts are visible.
 * @{ */

enum ucp_am_cb_flags {
    UCP_AM_FLAG_WHOLE_MSG = UCS_BIT(0),      /**< Always implied. */
    UCP_AM_FLAG_PERSISTENT_DATA = UCS_BIT(1) /**< The handler may keep eager data. */
};

enum ucp_send_am_flags {
    UCP_AM_SEND_FLAG_REPLY = UCS_BIT(0),       /**< Give the handler a `reply_ep`. */
    UCP_AM_SEND_FLAG_EAGER = UCS_BIT(1),       /**< The handler gets the data itself. */
    UCP_AM_SEND_FLAG_RNDV = UCS_BIT(2),        /**< The handler gets a descriptor. */
    UCP_AM_SEND_FLAG_COPY_HEADER = UCS_BIT(3), /**< Always implied. */
    UCP_AM_SEND_REPLY = UCP_AM_SEND_FLAG_REPLY
};

enum ucp_cb_param_flags {
    UCP_CB_PARAM_FLAG_DATA = UCS_BIT(0)
};

/** See ::ucp_am_recv_callback_t. */
typedef enum {
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = UCS_BIT(0),
    UCP_AM_RECV_ATTR_FLAG_DATA = UCS_BIT(16),
    UCP_AM_RECV_ATTR_FLAG_RNDV = UCS_BIT(17)
} ucp_am_recv_attr_t;

enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID = UCS_BIT(0),
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = UCS_BIT(1),
    UCP_AM_HANDLER_PARAM_FIELD_CB = UCS_BIT(2),
    UCP_AM_HANDLER_PARAM_FIELD_ARG = UCS_BIT(3)
};

typedef struct ucp_am_handler_param {
    uint64_t field_mask;
    unsigned id;               /**< 0 to 65535. Required. */
    uint32_t flags;            /**< Bits of ::ucp_am_cb_flags. */
    ucp_am_recv_callback_t cb; /**< Required; NULL removes the handler. */
    void *arg;
} ucp_am_handler_param_t;

/** Sets the handler of one id. @param worker Worker. @param param Id and handler. @return UCS_OK,
 * or UCS_ERR_INVALID_PARAM. */
ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param);
/** Sends an active message. @param ep Destination. @param id Handler id.
 * @param header,header_length At most `max_am_header` bytes; copied. @param buffer,count Data.
 * @param param `flags` holds ::ucp_send_am_flags. @return An operation result. */
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count,
                                 const ucp_request_param_t *param);
/** Receives an active message's data. @param worker Worker. @param data_desc A handler's `data`
 * with the RNDV or DATA attribute; consumed. @param buffer,count Destination. @param param Options.
 * @return An operation result; UCS_ERR_MESSAGE_TRUNCATED if `buffer` is too short. */
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data_desc, void *buffer,
                                      size_t count, const ucp_request_param_t *param);
/** Frees data that a handler kept. @param worker Worker. @param data The handler's `data`. */
void ucp_am_data_release(ucp_worker_h worker, void *data);

/** @}
 * @defgroup ucp_stream Streams
 * Ordered bytes between two paired endpoints, with no message boundaries.
 * @{ */

typedef enum {
    UCP_STREAM_RECV_FLAG_WAITALL = UCS_BIT(0) /**< Complete only when the buffer is full. */
} ucp_stream_recv_flags_t;

typedef struct ucp_stream_poll_ep {
    ucp_ep_h ep;
    void *user_data;
    unsigned flags;
    uint8_t reserved[16];
} ucp_stream_poll_ep_t;

/** Appends to a stream, without waiting for a receive. @param ep Destination. @param buffer,count
 * Data. @param param Options. @return An operation result. */
ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param);
/** Receives one or more whole elements. @param ep Source. @param buffer,count Destination.
 * @param length Output: the byte count, if the call returns NULL. @param param `flags` holds
 * ::ucp_stream_recv_flags_t. @return An operation result; UCS_ERR_CONNECTION_RESET at the end of
 * the stream. */
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param);
/** Takes the next buffered bytes without a copy. @param ep Source. @param length Output: the byte
 * count. @return The data, valid until ucp_stream_data_release(); NULL if there is none; or an
 * endpoint error. */
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length);
/** Frees stream data. @param ep Unused. @param data From ucp_stream_recv_data_nb(). */
void ucp_stream_data_release(ucp_ep_h ep, void *data);
/** Tests a stream receive. @param request Request. @param length_p Output: the byte count, once it
 * is complete. @return As ucp_request_check_status(). */
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p);
/** Lists endpoints with newly buffered stream data. @param worker Worker. @param poll_eps,max_eps
 * Output array and its capacity. @param flags Unused. @return The number of entries written. */
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *poll_eps, size_t max_eps,
                               unsigned flags);

/** @}
 * @defgroup ucp_mem Memory and keys
 * @{ */

enum {
    UCP_MEM_MAP_NONBLOCK = UCS_BIT(0), /**< Allocate pages on first access. */
    UCP_MEM_MAP_ALLOCATE = UCS_BIT(1), /**< Zeroed memory that local peers map. */
    UCP_MEM_MAP_FIXED = UCS_BIT(2), /**< Allocate at `address`, replacing what is mapped there. */
    UCP_MEM_MAP_SYMMETRIC_RKEY = UCS_BIT(3), /**< Ignored. */
    UCP_MEM_MAP_LOCK = UCS_BIT(4)            /**< Ignored. */
};

enum {
    UCP_MEM_MAP_PROT_LOCAL_READ = UCS_BIT(0),
    UCP_MEM_MAP_PROT_LOCAL_WRITE = UCS_BIT(1),
    UCP_MEM_MAP_PROT_REMOTE_READ = UCS_BIT(8),
    UCP_MEM_MAP_PROT_REMOTE_WRITE = UCS_BIT(9)
};

enum ucp_mem_map_params_field {
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS = UCS_BIT(0),
    UCP_MEM_MAP_PARAM_FIELD_LENGTH = UCS_BIT(1),
    UCP_MEM_MAP_PARAM_FIELD_FLAGS = UCS_BIT(2),
    UCP_MEM_MAP_PARAM_FIELD_PROT = UCS_BIT(3),
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = UCS_BIT(4),
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = UCS_BIT(5)
};

typedef struct ucp_mem_map_params {
    uint64_t field_mask;
    void *address; /**< Any memory, at any alignment. */
    size_t length; /**< Required; it may be 0. */
    unsigned flags;
    unsigned prot; /**< All flags by default. Fetching atomics need both remote flags. */
    ucs_memory_type_t memory_type;
    const void *exported_memh_buffer; /**< Not supported. */
} ucp_mem_map_params_t;

typedef enum ucp_mem_advice {
    UCP_MADV_NORMAL = 0,
    UCP_MADV_WILLNEED
} ucp_mem_advice_t;

enum ucp_mem_advise_params_field {
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = UCS_BIT(0),
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = UCS_BIT(1),
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = UCS_BIT(2)
};

/** All three fields are required. */
typedef struct ucp_mem_advise_params {
    uint64_t field_mask;
    void *address;
    size_t length;
    ucp_mem_advice_t advice;
} ucp_mem_advise_params_t;

enum ucp_memh_pack_params_field {
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = UCS_BIT(0)
};

enum ucp_memh_pack_flags {
    UCP_MEMH_PACK_FLAG_EXPORT = UCS_BIT(0) /**< Not supported. */
};

typedef struct ucp_memh_pack_params {
    uint64_t field_mask;
    uint64_t flags;
} ucp_memh_pack_params_t;

typedef struct ucp_memh_buffer_release_params {
    uint64_t field_mask;
} ucp_memh_buffer_release_params_t;

typedef struct ucp_rkey_compare_params {
    uint64_t field_mask;
} ucp_rkey_compare_params_t;

/** Registers or allocates memory for remote access through any worker of a context. @param context
 * Context. @param params The range, which must stay valid until ucp_mem_unmap(). @param memh_p
 * Output. @return UCS_OK, UCS_ERR_INVALID_PARAM, or UCS_ERR_UNSUPPORTED for a memory type or an
 * exported handle. */
ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p);
/** Revokes all remote access to a mapping, and frees memory that it allocated. @param context
 * Context. @param memh Freed by the call. @return UCS_OK, or UCS_ERR_INVALID_PARAM if `memh` is not
 * mapped in `context`. */
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);
/** Gets attributes. @param memh Mapping. @param attr Output. @return UCS_OK. */
ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);
/** Passes a paging hint to the kernel. @param context Unused. @param memh Mapping. @param params A
 * range inside `memh`. @return UCS_OK, or UCS_ERR_INVALID_PARAM. */
ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params);

/** Serializes a remote key. @param memh Mapping. @param params Options, or NULL.
 * @param buffer_p,size_p Outputs; free with ucp_memh_buffer_release(). @return UCS_OK,
 * UCS_ERR_INVALID_PARAM, or UCS_ERR_UNSUPPORTED for an export. */
ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **buffer_p,
                           size_t *size_p);
/** Frees a packed key. @param buffer From ucp_memh_pack(). @param params Unused. */
void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params);

/** Creates a remote key, with no call from the peer. @param ep Endpoint to the memory's owner.
 * @param buffer From ucp_memh_pack(). @param rkey_p Output; free with ucp_rkey_destroy().
 * @return UCS_OK, UCS_ERR_INVALID_PARAM for a corrupt key, or UCS_ERR_UNSUPPORTED for another wire
 * version. */
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *buffer, ucp_rkey_h *rkey_p);
/** Translates a remote address to a local pointer. @param rkey Key. @param remote_addr In the key's
 * range. @param addr_p Output, valid until ucp_rkey_destroy(). @return UCS_OK,
 * UCS_ERR_INVALID_ADDR, or UCS_ERR_UNREACHABLE unless the memory is mapped in this process, as
 * memory that the library allocated on this host is. */
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t remote_addr, void **addr_p);
/** Orders two keys. @param worker,params Unused. @param rkey1,rkey2 Keys. @param result Output:
 * negative, positive, or 0 for the same mapping. @return UCS_OK, or UCS_ERR_INVALID_PARAM for
 * NULL. */
ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h rkey1, ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *params, int *result);
/** Releases a key; started operations continue. @param rkey Key. */
void ucp_rkey_destroy(ucp_rkey_h rkey);

/** @}
 * @defgroup ucp_rma Remote memory access
 * An invalid access writes nothing. The call fails with UCS_ERR_OUT_OF_RANGE outside the key's
 * range, and with UCS_ERR_INVALID_PARAM if its access flags forbid it. After ucp_mem_unmap(), the
 * call, its request or the next flush fails with UCS_ERR_INVALID_ADDR.
 * @{ */

typedef enum {
    UCP_ATOMIC_OP_ADD,
    UCP_ATOMIC_OP_SWAP,
    UCP_ATOMIC_OP_CSWAP,
    UCP_ATOMIC_OP_AND,
    UCP_ATOMIC_OP_OR,
    UCP_ATOMIC_OP_XOR,
    UCP_ATOMIC_OP_LAST
} ucp_atomic_op_t;

/** Writes remote memory; completion is local, and a flush confirms delivery. @param ep Target.
 * @param buffer,count Data. @param remote_addr,rkey Target address and its key. @param param
 * Options. @return An operation result. */
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);
/** Reads remote memory. @param buffer,count Destination, valid at completion.
 * @param ep,remote_addr,rkey,param As for ucp_put_nbx(). @return An operation result. */
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);

/** Updates one aligned remote word; atomics to one peer take effect in order.
 * @param ep,remote_addr,rkey As for ucp_put_nbx(). @param opcode Operation. @param buffer The
 * operand, or for CSWAP the expected value; copied. @param count 1. @param param `datatype` is
 * contiguous, of 4 or 8 bytes. `reply_buffer`, if set, holds the old value at completion, and for
 * CSWAP supplies the new one. @return An operation result. */
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer,
                                   size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param);

/** Orders later remote accesses to each peer after earlier ones. @param worker Worker.
 * @return UCS_OK. */
ucs_status_t ucp_worker_fence(ucp_worker_h worker);
/** Completes when earlier puts and atomics are in the target's memory, gets have their data, and
 * sends have been transmitted. It waits for no match. @param ep Endpoint. @param param Options.
 * @return An operation result, which reports an access that the target rejected. */
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param);
/** Flushes all endpoints. @param worker Worker. @param param Options. @return As
 * ucp_ep_flush_nbx(). */
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param);

/** @} */

END_C_DECLS

#endif
