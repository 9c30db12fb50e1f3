/** @file
 * UCP's handles and callbacks, and the structs that both ucp.h and ucp_compat.h use. */
#ifndef UCP_DEF_H_
#define UCP_DEF_H_

#include <ucs/config/types.h>
#include <ucs/memory/memory_type.h>
#include <ucs/type/status.h>

#include <stddef.h>
#include <stdint.h>

#define UCP_ENTITY_NAME_MAX 32 /**< The size of a name, with its terminating zero. */
#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID NULL

typedef struct ucp_config ucp_config_t;              /**< Settings, for ucp_init(). */
typedef struct ucp_context *ucp_context_h;           /**< Settings in effect, and mapped memory. */
typedef struct ucp_worker *ucp_worker_h;             /**< A progress engine. */
typedef struct ucp_address ucp_address_t;            /**< A serialized worker address. */
typedef struct ucp_ep *ucp_ep_h;                     /**< A connection to one peer. */
typedef struct ucp_listener *ucp_listener_h;         /**< A listening TCP port. */
typedef struct ucp_conn_request *ucp_conn_request_h; /**< A pending client connection. */
typedef struct ucp_mem *ucp_mem_h;                   /**< Memory that peers may access. */
typedef struct ucp_rkey *ucp_rkey_h;                 /**< A key to a peer's memory. */
typedef struct ucp_recv_desc *ucp_tag_message_h;     /**< A message that a probe found. */
typedef uint64_t ucp_tag_t;                          /**< All 64 bits are the caller's. */
typedef uint64_t ucp_datatype_t;                     /**< How a buffer is laid out. */

typedef struct ucp_tag_recv_info {
    ucp_tag_t sender_tag;
    size_t length; /**< In bytes, as sent, even if the receive was truncated. */
} ucp_tag_recv_info_t;

/** Attributes of a received active message. */
typedef struct ucp_am_recv_param {
    uint64_t recv_attr; /**< Bits of ::ucp_am_recv_attr_t. */
    ucp_ep_h reply_ep;
} ucp_am_recv_param_t;

/** @name Callbacks
 * They run inside ucp_worker_progress(), unless a call says otherwise. They may send, receive,
 * close and free, but not wait: a progress call from inside a callback does nothing.
 * @{ */
typedef void (*ucp_request_init_callback_t)(void *request);
typedef void (*ucp_request_cleanup_callback_t)(void *request);
typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);
typedef void (*ucp_tag_recv_callback_t)(void *request, ucs_status_t status,
                                        ucp_tag_recv_info_t *info);
typedef void (*ucp_tag_recv_nbx_callback_t)(void *request, ucs_status_t status,
                                            const ucp_tag_recv_info_t *info, void *user_data);
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);
typedef void (*ucp_stream_recv_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                               void *user_data);
typedef void (*ucp_am_recv_data_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                                void *user_data);
typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h conn_request, void *arg);

/** For ucp_worker_set_am_handler(). With UCP_CB_PARAM_FLAG_DATA it may keep the data by returning
 * UCS_INPROGRESS. */
typedef ucs_status_t (*ucp_am_callback_t)(void *arg, void *data, size_t length, ucp_ep_h reply_ep,
                                          unsigned flags);

/** Handles an active message. The header is valid only during the call, and so is the data unless
 * `param->recv_attr` says otherwise:
 * - UCP_AM_RECV_ATTR_FLAG_DATA: return UCS_INPROGRESS to keep the data until ucp_am_data_release().
 * - UCP_AM_RECV_ATTR_FLAG_RNDV: `data` is a descriptor. Pass it to ucp_am_recv_data_nbx() here, or
 *   later after returning UCS_INPROGRESS. Otherwise the message is dropped, and its send completes
 *   with the status that the handler returned. */
typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg, const void *header, size_t header_length,
                                               void *data, size_t length,
                                               const ucp_am_recv_param_t *param);
/** @} */

/** Peer failure is detected in every mode, so NONE and PEER are equivalent. */
typedef enum {
    UCP_ERR_HANDLING_MODE_NONE,
    UCP_ERR_HANDLING_MODE_PEER,
    UCP_ERR_HANDLING_MODE_FAILOVER /**< Not supported. */
} ucp_err_handling_mode_t;

/** Runs once when an endpoint's peer fails or disconnects. The endpoint must still be closed. */
typedef struct ucp_err_handler {
    ucp_err_handler_cb_t cb;
    void *arg; /**< The endpoint's `user_data` overrides it, and defaults to it. */
} ucp_err_handler_t;

/** Gets each client's request, to pass to ucp_ep_create() or ucp_listener_reject(). */
typedef struct ucp_listener_conn_handler {
    ucp_listener_conn_callback_t cb;
    void *arg;
} ucp_listener_conn_handler_t;

/** Gets a connected endpoint to each client. */
typedef struct ucp_listener_accept_handler {
    ucp_listener_accept_callback_t cb;
    void *arg;
} ucp_listener_accept_handler_t;

/** A worker wakes for every kind of event, so only UCP_WAKEUP_EDGE has an effect. */
typedef enum ucp_wakeup_event_types {
    UCP_WAKEUP_RMA = UCS_BIT(0),
    UCP_WAKEUP_AMO = UCS_BIT(1),
    UCP_WAKEUP_TAG_SEND = UCS_BIT(2),
    UCP_WAKEUP_TAG_RECV = UCS_BIT(3),
    UCP_WAKEUP_TX = UCS_BIT(10),
    UCP_WAKEUP_RX = UCS_BIT(11),
    UCP_WAKEUP_EDGE = UCS_BIT(16) /**< Report to the caller's `event_fd` edge-triggered. */
} ucp_wakeup_event_t;

/** One of `address`, `sockaddr` and `conn_request` is required. */
typedef struct ucp_ep_params {
    uint64_t field_mask;          /**< Bits of ::ucp_ep_params_field. */
    const ucp_address_t *address; /**< Read only during the call; it need not be aligned. */
    ucp_err_handling_mode_t err_mode;
    ucp_err_handler_t err_handler;
    void *user_data;
    unsigned flags;           /**< Bits of ::ucp_ep_params_flags_field. */
    ucs_sock_addr_t sockaddr; /**< A listener. */
    ucp_conn_request_h conn_request;
    const char *name;
    ucs_sock_addr_t local_sockaddr; /**< Source address of a sockaddr connection. */
} ucp_ep_params_t;

enum ucp_mem_attr_field {
    UCP_MEM_ATTR_FIELD_ADDRESS = UCS_BIT(0),
    UCP_MEM_ATTR_FIELD_LENGTH = UCS_BIT(1),
    UCP_MEM_ATTR_FIELD_MEM_TYPE = UCS_BIT(2)
};

typedef struct ucp_mem_attr {
    uint64_t field_mask; /**< Bits of ::ucp_mem_attr_field. */
    void *address;
    size_t length;
    ucs_memory_type_t mem_type;
} ucp_mem_attr_t;

typedef struct {
    const char *transport_name;
    const char *device_name;
} ucp_transport_entry_t;

/** The caller sets all fields; the call lowers `num_entries` to the number written. */
typedef struct {
    ucp_transport_entry_t *entries;
    unsigned num_entries;
    size_t entry_size;
} ucp_transports_t;

#endif
