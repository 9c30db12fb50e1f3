/** @file
 * UCT's handles, limits and callback types. */
#ifndef UCT_DEF_H_
#define UCT_DEF_H_

#include <ucs/config/types.h>
#include <ucs/type/status.h>

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define UCT_COMPONENT_NAME_MAX 16
#define UCT_MD_NAME_MAX 16
#define UCT_TL_NAME_MAX 10
#define UCT_DEVICE_NAME_MAX 32
#define UCT_PENDING_REQ_PRIV_LEN 40
#define UCT_AM_ID_BITS 5
#define UCT_AM_ID_MAX UCS_BIT(UCT_AM_ID_BITS) /**< Message ids are below this. */
#define UCT_MEM_HANDLE_NULL NULL
#define UCT_INVALID_RKEY UINTPTR_MAX

typedef struct uct_component *uct_component_h; /**< A transport. */
typedef struct uct_md *uct_md_h;               /**< A memory domain: it registers memory. */
typedef struct uct_worker *uct_worker_h;       /**< Interfaces that progress together. */
typedef struct uct_iface *uct_iface_h;         /**< A transport, opened on one device. */
typedef struct uct_ep *uct_ep_h;               /**< A connection to another interface. */
typedef void *uct_mem_h;                       /**< Registered memory. */
typedef uintptr_t uct_rkey_t;                  /**< A key to a peer's registered memory. */

typedef struct uct_md_config uct_md_config_t;
typedef struct uct_iface_config uct_iface_config_t;
typedef struct uct_device_addr uct_device_addr_t;
typedef struct uct_iface_addr uct_iface_addr_t;
typedef struct uct_ep_addr uct_ep_addr_t;
typedef struct uct_md_attr uct_md_attr_t;
typedef struct uct_iface_attr uct_iface_attr_t;
typedef struct uct_iface_params uct_iface_params_t;
typedef struct uct_ep_params uct_ep_params_t;
typedef struct uct_completion uct_completion_t;
typedef struct uct_pending_req uct_pending_req_t;

/** A local buffer: @a count elements of @a length bytes, whose starts are @a stride apart. With a
 * stride of 0 they are contiguous. */
typedef struct uct_iov {
    void *buffer;
    size_t length;
    uct_mem_h memh; /**< Needed only if the memory domain has UCT_MD_FLAG_NEED_MEMH. */
    size_t stride;
    unsigned count;
} uct_iov_t;

/** Never set, so a handler must copy the data that it keeps. */
enum uct_cb_param_flags {
    UCT_CB_PARAM_FLAG_DESC = UCS_BIT(0),
    UCT_CB_PARAM_FLAG_FIRST = UCS_BIT(1),
    UCT_CB_PARAM_FLAG_MORE = UCS_BIT(2)
};

typedef enum uct_am_trace_type {
    UCT_AM_TRACE_TYPE_SEND,
    UCT_AM_TRACE_TYPE_RECV,
    UCT_AM_TRACE_TYPE_SEND_DROP,
    UCT_AM_TRACE_TYPE_RECV_DROP,
    UCT_AM_TRACE_TYPE_LAST
} uct_am_trace_type_t;

/** Handles an active message and returns UCS_OK. The data is aligned to 8 bytes, and valid only
 * during the call. It may send, and create or destroy endpoints. */
typedef ucs_status_t (*uct_am_callback_t)(void *arg, void *data, size_t length, unsigned flags);

/** Describes a message for the log, in a string of at most @a max bytes. */
typedef void (*uct_am_tracer_t)(void *arg, uct_am_trace_type_t type, uint8_t id, const void *data,
                                size_t length, char *buffer, size_t max);

typedef void (*uct_completion_callback_t)(uct_completion_t *self);

/** Tries to send. It returns UCS_OK when it is done, UCS_INPROGRESS to be called again at once, or
 * UCS_ERR_NO_RESOURCE to be called again later. */
typedef ucs_status_t (*uct_pending_callback_t)(uct_pending_req_t *self);
typedef void (*uct_pending_purge_callback_t)(uct_pending_req_t *self, void *arg);

/** Runs once when `ep` fails, after its operations have completed. It may destroy `ep`. */
typedef ucs_status_t (*uct_error_handler_t)(void *arg, uct_ep_h ep, ucs_status_t status);

/** Writes up to `max_bcopy` bytes and returns their count. It must not call UCT. */
typedef size_t (*uct_pack_callback_t)(void *dest, void *arg);
typedef void (*uct_unpack_callback_t)(void *arg, const void *data, size_t length);

/** @name Placeholder types, for struct layout only
 * Tag offload, connection managers and events outside progress calls are not supported.
 * @{ */
typedef uint64_t uct_tag_t;
typedef struct uct_tag_context uct_tag_context_t;
typedef struct uct_ep_connect_params uct_ep_connect_params_t;
typedef struct uct_cm *uct_cm_h;
typedef void *uct_conn_request_h;
struct uct_cm_ep_priv_data_pack_args;
struct uct_cm_ep_client_connect_args;
struct uct_cm_ep_server_conn_notify_args;
struct uct_cm_ep_resolve_args;
struct ucs_stats_node;
/** @} */

#endif
