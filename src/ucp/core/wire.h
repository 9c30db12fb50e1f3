/* The frames that two workers exchange. Changing anything here needs a new UCT_WIRE_VERSION.
 * Fields are in the byte order of the hosts, which must agree. */
#pragma once

#include <ucs/memory/arena.h>
#include <uct/mem/memtype.h>
#include <uct/rma/frames.h>
#include <uct/tl/conn.h>
#include <uct/tl/data_imm.h>

/* The first five types are the services, the operations that send messages. A message has an `imm`
 * (the frame's 64-bit field; not the immediate data of ucpx.h), data, and an optional header. If it
 * fits one frame, that frame has the service's type, and the header follows the data. */
typedef enum {
    UCP_FRAME_TAG,           /* imm: the tag */
    UCP_FRAME_TAG_IMMEDIATE, /* imm: the tag; header: UCP_IMMEDIATE_SIZE bytes */
    UCP_FRAME_AM,            /* imm: ucp_am_imm_t; header: the user's */
    UCP_FRAME_PUT,           /* see uct/rma/frames.h */
    UCP_FRAME_STREAM,        /* imm: the receiving endpoint's id. Each frame is a whole message */

    /* Starts a longer eager message. imm: the service's; payload: ucp_msg_hdr_t, header. The data
     * follows in UCT_FRAME_DATA for the id 0, before any other message. */
    UCP_FRAME_BEGIN,
    /* Starts a rendezvous. imm: the service's; payload: ucp_msg_hdr_t, the descriptor of each
     * scheme in its flags, the header, and with UCP_RTS_INLINE the data. */
    UCP_FRAME_RTS,
    UCP_FRAME_RTR,         /* imm: the id in the RTS; payload: the start of a ucp_rtr_t */
    UCP_FRAME_RNDV_CANCEL, /* imm: the id in the RTS */
    /* Completes a transfer. imm: its id at the frame's receiver, or 0 for the message of the last
     * UCP_FRAME_BEGIN; payload: a status, in one byte. */
    UCP_FRAME_ACK,

    /* Except for UCP_FRAME_GET_CANCEL, these have the layouts of uct/rma/frames.h. */
    UCP_FRAME_GET,        /* the reply is UCT_FRAME_DATA, or UCP_FRAME_ACK on an error */
    UCP_FRAME_GET_CANCEL, /* imm: the id of a get that needs no more data. The reply is an ACK */
    UCP_FRAME_ATOMIC,
    UCP_FRAME_PUT_SIGNAL,
    UCP_FRAME_FLUSH,
    UCP_FRAME_RESULT,

    /* The next two have no payload. imm: the id of the receiver's endpoint. */
    UCP_FRAME_EP_CLOSED, /* the paired endpoint is closed, and all its stream data has been sent */
    UCP_FRAME_EP_QUERY,  /* requests a UCP_FRAME_EP_CLOSED if that endpoint is already closed */

    UCP_FRAME_FLOW, /* imm: 1 to pause tagged and stream sends, 0 to resume them */
    /* An acceptor's first frame after a failure. imm: the epoch of its last failed connection. */
    UCP_FRAME_FAILED_EPOCH,
    UCP_FRAME_COUNT
} ucp_frame_type_t;

/* Marks the id of a receive. The imm of a UCT_FRAME_DATA is that id, or 0, advanced by the offset
 * of the frame in its message (uct_data_imm_advance). */
constexpr uint64_t UCP_RECV_ID_FLAG = UCS_BIT(63);

/* In order of preference. */
typedef enum : uint32_t {
    UCP_RNDV_GPU_IPC, /* descriptor: uct_gpu_ref_t */
    UCP_RNDV_SHM,     /* descriptor: ucp_shm_ref_t */
    UCP_RNDV_RDMA,
    UCP_RNDV_CMA, /* descriptor: uct_remote_buffer_t */
    UCP_RNDV_PIPELINE
} ucp_rndv_scheme_id_t;

constexpr unsigned UCP_RNDV_SCHEME_COUNT = UCP_RNDV_PIPELINE + 1;

enum : uint8_t {
    UCP_RTS_SCHEME_MASK = UCS_MASK(UCP_RNDV_SCHEME_COUNT), /* a bit for each descriptor */
    UCP_RTS_INLINE = UCS_BIT(5),                           /* the data is in the RTS */
    UCP_RTS_DELIVERY_ACK = UCS_BIT(6), /* is received even if unmatched, and then acknowledged */
    UCP_RTS_BUFFERABLE = UCS_BIT(7)    /* is received into an rdesc if it stays unmatched */
};

constexpr size_t UCP_IMMEDIATE_SIZE = sizeof(uint64_t);
constexpr uint64_t UCP_MAX_LENGTH = UCS_MASK(48);

typedef struct {
    uint64_t length : 48, service : 8, flags : 8;
    uint64_t id; /* of the sender's request in an RTS; otherwise 0 */
} ucp_msg_hdr_t;

/* A buffer inside memory that the peer can map. */
typedef struct {
    ucs_arena_ref_t block;
    uint64_t offset;
} ucp_shm_ref_t;

typedef struct {
    uint64_t id; /* of the receive */
    ucp_rndv_scheme_id_t scheme;
    uint32_t remote_key;       /* with UCP_RNDV_RDMA */
    union {                    /* the receive buffer; sent only as far as `scheme` needs it */
        uint64_t address;      /* with UCP_RNDV_RDMA */
        ucp_shm_ref_t shm_ref; /* with UCP_RNDV_SHM */
    };
} ucp_rtr_t;

constexpr size_t UCP_RTR_MIN_SIZE = offsetof(ucp_rtr_t, address);

typedef union {
    struct {
        uint16_t id, header_length;
        uint32_t reply_ep; /* the id of the receiver's endpoint, or 0 */
    };
    uint64_t raw;
} ucp_am_imm_t;

static_assert(sizeof(ucp_msg_hdr_t) == 16 && sizeof(ucp_am_imm_t) == 8);
static_assert(sizeof(ucp_rtr_t) == 64 && UCP_RTR_MIN_SIZE == 16);
static_assert(sizeof(ucp_shm_ref_t) == 48 && sizeof(uct_remote_buffer_t) == 24);
static_assert(sizeof(uct_gpu_ref_t) == 104);
static_assert(UCP_RTS_SCHEME_MASK < UCP_RTS_INLINE);

/* Returns a peer's status as UCS_OK or a valid error, never UCS_INPROGRESS. */
static inline ucs_status_t ucp_wire_read_status(const void *byte)
{
    ucs_status_t status = (ucs_status_t) * (const int8_t *)byte;
    return status <= UCS_OK && status > UCS_ERR_LAST ? status : UCS_ERR_IO_ERROR;
}
