/* Sockaddr connections: endpoints that are created through a listener.
 *
 * The client sends a request and its worker address over TCP. The server selects the transport:
 * either it connects back to the client, or both ends pass the TCP socket to a transport that
 * adopts it, so that one open port suffices. In the first case the client sends one byte once it
 * has accepted the connection, and the server then closes the socket. Until then, EOF on the socket
 * means that the other end has disconnected.
 *
 * Each such endpoint has its own peer and connection. Closing the endpoint closes the connection,
 * which notifies the remote endpoint. */
#pragma once

#include <ucp/core/ep.h>
#include <ucs/sys/socket.h>
#include <uct/cm/connector.h>

constexpr uint32_t UCP_CM_MAGIC = 0x6c614346; /* "FCal" */

/* The wait after EOF on the socket, for messages that are still unread on the connection. */
constexpr uint64_t UCP_CM_LATE_CONN_TIMEOUT = 20 * UCS_MSEC;

/* Followed by the client's worker address. */
typedef struct {
    uint32_t magic, version;
    uint32_t cm_id;           /* the server connects back with this uct_identity_t.cm_id */
    uint8_t adopting_wire_id; /* of the client's transport that can adopt the socket, or 0 */
    uint8_t zero[3];
    uint64_t client_id; /* or 0 */
} ucp_cm_request_t;

typedef struct {
    uint32_t magic;
    int8_t status;
    uint8_t adopting_wire_id; /* as in the request if the socket is adopted; else 0 */
    uint16_t zero;
    uct_identity_t server; /* with no token */
} ucp_cm_reply_t;

static_assert(sizeof(ucp_cm_request_t) == 24 && sizeof(ucp_cm_reply_t) == 88, "wire format");

struct ucp_cm_conn {
    ucp_ep_t *ep;
    ucs_sockaddr_t local, remote;
    ucs_fd_handler_t socket; /* open until the client has its connection */
    ucs_timer_t timer;

    /* The remaining fields are used only by a client. */
    ucp_cm_request_t request;
    ucp_cm_reply_t reply;
    size_t reply_length;
    uct_connector_t connector;  /* holds the socket until the server's host has the request */
    ucs_status_t pending_error; /* reported when `timer` expires */
};

/* Creates a sockaddr connection with its peer, an unattached lane and its endpoint. Returns nullptr
 * if out of memory. */
ucp_cm_conn_t *ucp_cm_conn_new(ucp_worker_t *worker, const uct_identity_t *identity);
void ucp_cm_on_peer_error(ucp_peer_t *peer);

/* Like ucp_select_iface, for the first interface that can adopt the socket `fd`. */
uct_tl_iface_t *const *ucp_cm_select_adopting_iface(const ucp_worker_t *worker, int fd);

/* Validates and copies a user's socket address. `field_name` names the call and the field. */
[[nodiscard]] ucs_status_t ucp_cm_read_sockaddr(const ucs_sock_addr_t *sockaddr,
                                                const char *field_name, ucs_sockaddr_t *address);

/* The client side. */
[[nodiscard]] ucs_status_t ucp_cm_connect(ucp_worker_t *worker, const ucp_ep_params_t *params,
                                          ucp_ep_t **ep_p);
ucs_status_t ucp_cm_on_conn_accept(uct_conn_t *conn);

/* The server side, in cm_listener.c. ucp_cm_accept frees `request`, also on an error. */
[[nodiscard]] ucs_status_t ucp_cm_accept(ucp_worker_t *worker, ucp_conn_request_h request,
                                         ucp_ep_t **ep_p);
void ucp_listeners_cleanup(ucp_worker_t *worker);
