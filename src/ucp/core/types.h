/* The objects of UCP's core. A peer is a remote worker. A lane is one connection to a peer, with
 * its send queues. An endpoint is the user's handle for a peer. */
#pragma once

#include <ucp/api/ucp.h>
#include <uct/tl/conn.h>

typedef struct ucp_context ucp_context_t;
typedef struct ucp_worker ucp_worker_t;
typedef struct ucp_peer ucp_peer_t;
typedef struct ucp_lane ucp_lane_t;
typedef struct ucp_ep ucp_ep_t;
typedef struct ucp_cm_conn ucp_cm_conn_t;
typedef struct ucp_request ucp_request_t;
typedef struct ucp_rkey ucp_rkey_t; /* uct_key_t */
