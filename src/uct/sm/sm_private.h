/* A connection is a shared segment with a ring in each direction, and a Unix socket. The socket
 * passes the segment, wakes a sleeping peer, and signals the peer's disconnection. */
#pragma once

#include <ucs/arch/copy_profile.h>
#include <uct/cm/acceptor.h>
#include <uct/sm/sm.h>
#include <uct/tl/ring.h>

/* Control messages on the socket, after the hello. */
enum : uint8_t {
    SM_CTRL_WAKE = 1,
    SM_CTRL_DOORBELL,  /* comes with the doorbell's descriptor */
    SM_CTRL_DISCONNECT /* the close that follows is graceful */
};

/* One side's requests to its peer, which tests `any` after each frame that it writes. */
typedef union {
    struct {
        uint8_t is_idle;      /* the ring is not polled, so the writer rings the doorbell */
        uint8_t may_sleep;    /* constant; the writer must fence before reading the others */
        uint8_t asleep;       /* requests SM_CTRL_WAKE after a frame */
        uint8_t needs_credit; /* requests SM_CTRL_WAKE after returning credit */
    };
    uint32_t any;
} sm_notify_flags_t;

typedef struct {
    alignas(UCS_CACHE_PAIR) sm_notify_flags_t notify_flags;
    alignas(UCS_CACHE_PAIR) uint64_t credit; /* of the ring that this side reads */
    uint32_t bucket;                         /* the connection's index in this side's doorbell */
} sm_side_t;

/* Index 0 belongs to the initiator: its side, the ring that it writes, its claim_words_out. */
typedef struct {
    sm_side_t sides[2];
    alignas(4096) uct_ring_t rings[2];
    uint64_t claim_words[2][UCT_CLAIM_WORD_COUNT];
} sm_segment_t;

/* Up to this many connections, all are polled with no doorbell, and may use more of their rings. */
constexpr size_t SM_FEW_CONNS = 4;

constexpr int SM_BUCKETS = 56;

/* One cache line for each interface, shared by the writers of all its idle rings. */
typedef struct {
    uint32_t is_set, asleep;
    uint8_t buckets[SM_BUCKETS];
} sm_doorbell_t;

typedef struct {
    uct_tl_iface_t super;
    ucs_poller_t poller;
    ucs_list_t active;       /* connections whose rings are polled */
    sm_doorbell_t *doorbell; /* local_doorbell until a connection first becomes idle */
    bool armed, is_cma_allowed;
    size_t conn_count;
    ucs_list_t conns; /* in any state */
    ucs_list_t idle[SM_BUCKETS];
    unsigned next_bucket;
    int doorbell_fd;
    sm_doorbell_t local_doorbell;
    ucs_timer_t deactivate_timer, trim_timer;
    uct_acceptor_t acceptor;
    uint64_t netns_id; /* the address: abstract sockets do not cross network namespaces */
} sm_iface_t;

typedef enum {
    SM_CONNECTING, /* the hello has not been sent */
    SM_OPEN,
    SM_DISCONNECTING, /* the socket has closed, and the ring is being drained */
    SM_DISCONNECTED
} sm_state_t;

constexpr size_t SM_TUNER_MIN_LENGTH = 2 * UCS_COPY_LONG;

/* Selects cached or non-temporal stores for long payloads. */
typedef struct {
    int64_t bytes_to_calibration; /* until the next timing of both modes */
    bool is_non_temporal;
    uint8_t win_count; /* consecutive calibrations that the other mode has won */
} sm_copy_tuner_t;

typedef struct sm_conn {
    uct_ring_reader_t reader;
    ucs_list_t poll_link; /* in iface->active, or in a bucket of iface->idle */
    uct_ring_writer_t writer;
    sm_side_t *local, *remote;
    uct_conn_t super;
    /* The contiguous source range of the latest long frames, and the length of the previous one. */
    uintptr_t range_end;
    size_t range_length, last_range_length;
    uint32_t tx_frames_at_last_rx; /* frames written when a frame last arrived */
    struct sm_conn *reverse_conn;  /* the second connection after a simultaneous connect */
    sm_copy_tuner_t tuner;
    bool uses_bounce_buffer; /* `reserve` has returned the ring's bounce_buffer */
    sm_state_t state;
    bool is_active, is_out_of_credit, is_doorbell_sent, is_disconnect_received;
    uint32_t deactivate_mark, trim_mark; /* get_frame_count at each timer's last expiry */
    uint32_t trimmed_at; /* frames written when the ring's pages were last released */
    sm_segment_t *segment;
    int segment_fd; /* only in SM_CONNECTING */
    sm_doorbell_t *peer_doorbell;
    ucs_fd_handler_t socket;
    ucs_timer_t timer;
    ucs_list_t iface_link;
    ucs_deferred_free_t deferred_free;
} sm_conn_t;

static inline sm_conn_t *sm_get_conn(uct_conn_t *conn)
{
    return ucs_container_of(conn, sm_conn_t, super);
}

static inline sm_iface_t *sm_conn_get_iface(const sm_conn_t *conn)
{
    return ucs_container_of(conn->super.iface, sm_iface_t, super);
}

static inline ucs_loop_t *sm_conn_get_loop(const sm_conn_t *conn)
{
    return conn->super.iface->params.loop;
}

/* Whether `conn` has written many frames since the last input. */
static inline bool sm_is_streaming(const sm_conn_t *conn)
{
    return conn->writer.position.frames - conn->tx_frames_at_last_rx >= 8;
}

/* sm_connect.c */
void sm_conn_close(uct_conn_t *super);
void sm_conn_disconnect(sm_conn_t *conn, ucs_status_t status);
bool sm_send_ctrl(const sm_conn_t *conn, uint8_t ctrl, int fd);
/* Returns false once the peer's end has closed. */
bool sm_read_ctrl(sm_conn_t *conn);

/* sm_conn.c */
extern const uct_conn_ops_t sm_conn_ops, sm_connecting_ops;
unsigned sm_poll(ucs_poller_t *poller);
unsigned sm_receive(sm_conn_t *conn);
void sm_return_credit(sm_conn_t *conn);

/* sm_copy.c */

/* Counts `length`, and returns whether the payload must be copied by sm_copy. */
static inline bool sm_tuner_needs_copy(sm_copy_tuner_t *tuner, size_t length)
{
    return length >= SM_TUNER_MIN_LENGTH && ucs_copy_profile->use_vector_loops &&
           ((tuner->bytes_to_calibration -= (int64_t)length) <= 0 || tuner->is_non_temporal);
}

uct_conn_sizes_t sm_get_sizes(void);
size_t sm_get_data_size(uct_conn_t *super, size_t sent_length, size_t remaining_length);
void sm_copy_data(uct_conn_t *conn, char *buffer, size_t message_length, size_t offset,
                  const void *payload, size_t length);
void sm_copy(sm_conn_t *conn, char *dest, const char *payload, size_t length);

/* sm_notify.c */
void sm_notify_init(sm_iface_t *iface);
void sm_notify_cleanup(sm_iface_t *iface);
void sm_notify_add_conn(sm_conn_t *conn);
void sm_notify_remove_conn(sm_conn_t *conn);
void sm_conn_activate(sm_conn_t *conn);
void sm_notify_peer(sm_conn_t *conn);
/* Disarms `iface`, and activates the idle connections whose writers have rung the doorbell. */
void sm_wake_up(sm_iface_t *iface);
ucs_status_t sm_arm(ucs_poller_t *poller);
