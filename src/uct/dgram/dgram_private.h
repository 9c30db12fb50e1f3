/* Internal interfaces of the reliability layer. */
#pragma once

#include <uct/dgram/dgram.h>

constexpr uint64_t DGRAM_ACK_DELAY = 50 * UCS_USEC; /* to piggyback the ACK on a reply */
constexpr size_t DGRAM_SMALL_PACKET = 2 * UCS_KIB;  /* the smaller of two allocation sizes */
constexpr size_t DGRAM_MAX_RWND = 4 * UCS_MIB;
constexpr size_t DGRAM_INITIAL_RWND = 256 * UCS_KIB;

typedef struct {
    ucs_list_t link;
    uint32_t length, capacity; /* from the header on */
    union {
        uint64_t tx_mark; /* sending: tx_completed once this packet is sent */
        size_t offset;    /* receiving: of the next unread fragment */
    };
    dgram_header_t header;
} dgram_packet_t;

typedef enum {
    DGRAM_OPEN,
    DGRAM_DISCONNECTED, /* on_disconnect was called, and `close` was not */
    DGRAM_CLOSING,      /* closed, with unacknowledged packets */
    DGRAM_TIME_WAIT     /* kept so that a duplicate HELLO does not reopen the connection */
} dgram_state_t;

typedef struct {
    ucs_list_t unsent;    /* packets never sent */
    ucs_list_t in_flight; /* in the order of their last transmission */
    ucs_list_t lost;
    size_t unsent_bytes, in_flight_cost;
    uint32_t sequence; /* of the next new packet */
    uint32_t peer_next, peer_ack_tx_seq;
    uint32_t tx_seq; /* of the last transmission */
    size_t size;     /* of a full packet */
    size_t peer_rwnd, window;
    bool has_loss;                   /* ends slow start */
    bool in_scratch;                 /* where the reservation is */
    unsigned unbatched_count;        /* sends in the progress call that progress_count names */
    uint64_t progress_count;         /* of the last send */
    uint64_t sent_mark;              /* tx_completed, unless confirm_mark limits that */
    uint64_t confirm_mark;           /* the first tx_posted that waits for ACKs, or 0 */
    uint32_t confirm_end;            /* the confirmation covers earlier sequence numbers */
    unsigned final_retransmit_count; /* since the peer last acknowledged a packet */
    uint32_t timed_tx_seq;           /* the transmission whose RTT is being measured */
    uint64_t timed_at;               /* or 0 */
    uint64_t srtt, rttvar;
    uint64_t deadline;      /* of the RTO, or 0 */
    uint64_t unacked_since; /* the time of the first transmission with no reply */
    unsigned probe_count;   /* ACK requests with no progress */
} dgram_tx_state_t;

typedef struct {
    ucs_list_t reorder_queue; /* out-of-order packets and those that got UCT_RX_AGAIN, sorted */
    size_t reorder_cost;
    uint32_t next, ack_tx_seq;
    uint64_t ack_due; /* or 0 */
    char *frame;      /* being reassembled, or nullptr */
    uint32_t frame_length, frame_offset;
    bool has_read; /* since the last is_receiving */
} dgram_rx_state_t;

typedef struct {
    uct_conn_t super;
    uint64_t conn_id;
    dgram_state_t state;
    ucs_status_t pending_error; /* reported once the input has been read; or UCS_OK */
    bool has_reply;
    unsigned idle_sweeps, error_delay;
    dgram_path_t path;
    dgram_path_t *candidates; /* if there are several, until a liveness reply selects `path` */
    size_t candidate_count;
    uct_monitor_t monitor;
    size_t max_size; /* of `path`, as measured locally */
    dgram_tx_state_t tx;
    dgram_rx_state_t rx;
    ucs_list_t iface_link, active_link;
} dgram_conn_t;

static_assert(sizeof(dgram_conn_t) <= 768, "an idle connection needs little memory");

static inline dgram_conn_t *dgram_get_conn(uct_conn_t *conn)
{
    return ucs_container_of(conn, dgram_conn_t, super);
}

static inline dgram_iface_t *dgram_conn_get_iface(const dgram_conn_t *conn)
{
    return ucs_container_of(conn->super.iface, dgram_iface_t, super);
}

static inline dgram_packet_t *dgram_get_first_packet(const ucs_list_t *packets)
{
    return ucs_list_is_empty(packets) ? nullptr : ucs_list_first(packets, dgram_packet_t, link);
}

/* Estimates the receive buffer space that a datagram occupies. */
static inline size_t dgram_get_packet_cost(const dgram_conn_t *conn, size_t length)
{
    return ucs_max(length + UCS_KIB, dgram_conn_get_iface(conn)->min_cost);
}

static inline void dgram_activate(dgram_conn_t *conn)
{
    if (ucs_list_is_empty(&conn->active_link))
        ucs_list_append(&dgram_conn_get_iface(conn)->active, &conn->active_link);
}

/* dgram_iface.c */
dgram_packet_t *dgram_alloc_packet(dgram_iface_t *iface, size_t capacity);
void dgram_free_packet(dgram_iface_t *iface, dgram_packet_t *packet);
void dgram_free_packets(dgram_iface_t *iface, ucs_list_t *packets);
void dgram_wake_iface(dgram_iface_t *iface);

/* dgram_conn.c */
dgram_conn_t *dgram_accept(dgram_iface_t *iface, const dgram_header_t *header, size_t length,
                           const dgram_path_t *source);
void dgram_on_first_reply(dgram_conn_t *conn, const dgram_header_t *header,
                          const dgram_path_t *source);
void dgram_send_liveness_probes(dgram_conn_t *conn);
/* Applies the path and the counter that the peer's internal thread has reported, if any. */
void dgram_read_liveness_report(dgram_conn_t *conn);
/* For a silent peer: sends a probe, or sets pending_error. */
void dgram_check_liveness(dgram_conn_t *conn);
void dgram_set_pending_error(dgram_conn_t *conn, ucs_status_t status);
void dgram_disconnect(dgram_conn_t *conn, ucs_status_t status, bool orderly);
void dgram_conn_close(uct_conn_t *super);
void dgram_set_time_wait(dgram_conn_t *conn);

/* dgram_frames.c */
ucs_status_t dgram_send(uct_conn_t *super, unsigned type, uint64_t imm, const void *payload,
                        size_t length);
void *dgram_reserve(uct_conn_t *super, size_t length);
ucs_status_t dgram_commit(uct_conn_t *super, unsigned type, uint64_t imm, size_t length);
/* Queues an empty packet. Without memory, sets pending_error and returns nullptr. */
dgram_packet_t *dgram_append_packet(dgram_conn_t *conn, dgram_type_t type, size_t capacity);
/* Delivers the frames from *offset on. Returns false after UCT_RX_AGAIN. */
bool dgram_read_frames(dgram_conn_t *conn, dgram_header_t *header, size_t length, size_t *offset);

/* dgram_send.c */
void dgram_transmit(dgram_conn_t *conn);
void dgram_send_ack(dgram_conn_t *conn, unsigned flags);
void dgram_on_ack(dgram_conn_t *conn, const dgram_header_t *header, size_t length);
/* On an expired RTO: requests an ACK, and backs off. */
void dgram_send_ack_request(dgram_conn_t *conn);
ucs_status_t dgram_confirm_delivery(uct_conn_t *super);
/* Clears confirm_mark if the packets before `sequence`, held by the peer's host, suffice. */
void dgram_update_confirmation(dgram_conn_t *conn, uint32_t sequence);

/* dgram_receive.c */
void dgram_read_reorder_queue(dgram_conn_t *conn);
/* Returns the length of the bitmap in bytes. */
size_t dgram_pack_sack(const dgram_conn_t *conn, uint64_t *sack_bits);

/* Whether `packet` holds a frame that is not advisory. */
bool dgram_has_user_data(const dgram_conn_t *conn, const dgram_packet_t *packet);

static inline bool dgram_has_output(const dgram_conn_t *conn)
{
    return conn->tx.in_flight_cost || conn->tx.unsent_bytes || !ucs_list_is_empty(&conn->tx.lost);
}

/* Whether the next packet in order is in reorder_queue, as after UCT_RX_AGAIN. */
static inline bool dgram_is_stalled(const dgram_conn_t *conn)
{
    const dgram_packet_t *packet = dgram_get_first_packet(&conn->rx.reorder_queue);
    return packet && packet->header.sequence == conn->rx.next;
}
