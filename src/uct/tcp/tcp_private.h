/* After the initiator's hello, a connection carries records in both directions: a header, a
 * payload, and padding to a multiple of TCP_ALIGN. */
#pragma once

#include <uct/cm/acceptor.h>
#include <uct/cm/inet.h>
#include <uct/tcp/tcp.h>
#include <uct/tl/tl_settings.h>

/* Replaces uct_hello_t.magic: the acceptor replies with its 8-byte id, and closes. */
constexpr uint32_t TCP_IDENTITY_QUERY = 0x6f685746; /* "FWho" */

typedef enum : uint8_t {
    TCP_RECORD_FRAME = 1,
    TCP_RECORD_ACK_REQUEST, /* requests an immediate TCP ACK */
    TCP_RECORD_DISCONNECT   /* an orderly close; only this byte of the header is sent */
} tcp_record_t;

typedef struct {
    uint8_t record, frame_type;
    uint16_t zero;
    uint32_t length;
    uint64_t imm;
} tcp_header_t;

static_assert(sizeof(tcp_header_t) == 16, "wire format");

constexpr size_t TCP_ALIGN = 8;
constexpr size_t TCP_MAX_FRAME = 64 * UCS_KIB + 256;
/* The kernel's cost is per GSO packet, which holds slightly less than 64 KiB. */
constexpr size_t TCP_PACKET = 64 * UCS_KIB - 512;
constexpr size_t TCP_MAX_DATA = 4 * TCP_PACKET;
constexpr size_t TCP_BATCH_SIZE = 56 * UCS_KIB; /* batched output is written at this size */
constexpr size_t TCP_BUFFER_SIZE = TCP_BATCH_SIZE + TCP_MAX_DATA + UCS_KIB;
constexpr size_t TCP_SPARE_BUFFERS = 4;
constexpr unsigned TCP_UNBATCHED_SENDS = 3;

/* `bytes` is nullptr while the buffer is empty, so an idle connection uses little memory. */
typedef struct {
    char *bytes;
    size_t start, end;
} tcp_buffer_t;

typedef struct tcp_conn tcp_conn_t;

typedef struct {
    uct_tl_iface_t super;
    ucs_poller_t poller;
    ucs_list_t active;        /* connections with work that no descriptor signals */
    tcp_conn_t *last_rx_conn; /* had the latest input; is read without epoll_wait */
    unsigned streak;          /* consecutive inputs on last_rx_conn */
    unsigned polls, idle_polls;
    size_t open_count, blocked_count;
    char *spare_buffers[TCP_SPARE_BUFFERS];
    size_t spare_count;
    bool is_out_of_memory;
    ucs_list_t conns;
    ucs_timer_t keepalive_timer;
    uct_acceptor_t acceptor;
    uct_inet_t inet;
} tcp_iface_t;

typedef enum {
    TCP_CONNECTING,
    TCP_OPEN,
    TCP_LINGERING, /* closed by the upper layer, with output still in flight */
    TCP_CLOSED
} tcp_state_t;

struct tcp_conn {
    uct_conn_t super;
    tcp_state_t state;
    ucs_fd_handler_t socket;
    ucs_list_t active_link;
    bool is_initiator, same_host;
    int error; /* the errno that ended the connection, or 0 */

    tcp_buffer_t out;
    uint64_t written;         /* bytes of records, the unit of tx_posted */
    uint64_t awaited;         /* if not 0, tx_completed follows `delivered` up to this value */
    unsigned burst;           /* sends since the last poll */
    unsigned unbatched_count; /* sends of a burst that are written immediately */
    bool blocked;             /* the socket accepts no output */
    bool has_partial_record;  /* the socket may hold an incomplete record */
    bool unconfirmed;         /* the socket may hold unacknowledged output */
    uint64_t unacked_since;   /* for ucs_socket_is_silent */

    tcp_buffer_t in;  /* offsets equal stream offsets, modulo TCP_ALIGN */
    size_t data_left; /* of a UCT_FRAME_DATA that is delivered in fragments */
    uint64_t data_imm;
    bool had_long_data; /* in the last frame */
    size_t peeked;      /* bytes that were read, and are still in the socket */
    unsigned one_way_reads;
    bool one_way; /* nothing was written between the last two inputs */
    uint64_t written_before_input;
    size_t read_budget; /* for this tcp_receive call; 0 once the socket is empty */
    bool backlog;       /* `in` holds frames for the next poll */
    bool is_eof, is_disconnect_received;
    bool has_new_input; /* since the last tcp_is_receiving */

    struct tcp_setup *setup;
    ucs_timer_t timer; /* compares `delivered` with `awaited` */
    uint64_t check_delay, delivered, delivered_at;
    ucs_list_t iface_link;
    ucs_deferred_free_t deferred_free;
};

static inline tcp_conn_t *tcp_get_conn(uct_conn_t *conn)
{
    return ucs_container_of(conn, tcp_conn_t, super);
}

static inline tcp_iface_t *tcp_conn_get_iface(const tcp_conn_t *conn)
{
    return ucs_container_of(conn->super.iface, tcp_iface_t, super);
}

static inline ucs_loop_t *tcp_conn_get_loop(const tcp_conn_t *conn)
{
    return conn->super.iface->params.loop;
}

static inline uint64_t tcp_get_keepalive_timeout(const tcp_iface_t *iface)
{
    return uct_get_keepalive_timeout(iface->super.params.config);
}

static inline size_t tcp_buffer_get_length(const tcp_buffer_t *buffer)
{
    return buffer->end - buffer->start;
}

/* Moves the contents to the start of `buffer`, and preserves their alignment. */
static inline void tcp_buffer_compact(tcp_buffer_t *buffer)
{
    size_t start = buffer->start % TCP_ALIGN;

    memmove(buffer->bytes + start, buffer->bytes + buffer->start, tcp_buffer_get_length(buffer));
    *buffer = (tcp_buffer_t){buffer->bytes, start, start + tcp_buffer_get_length(buffer)};
}

/* Schedules `conn` for the next poll. */
static inline void tcp_conn_activate(tcp_conn_t *conn)
{
    if (ucs_list_is_empty(&conn->active_link))
        ucs_list_append(&tcp_conn_get_iface(conn)->active, &conn->active_link);
}

/* tcp_iface.c */
/* Opens `conn` on the connected socket `fd`, and takes `fd` on success. */
ucs_status_t tcp_conn_start(tcp_conn_t *conn, int fd);
/* Stops polling `conn`. With TCP_CLOSED it also closes the socket. */
void tcp_conn_stop(tcp_conn_t *conn, tcp_state_t state);
void tcp_conn_discard(tcp_conn_t *conn);
bool tcp_buffer_acquire(tcp_conn_t *conn, tcp_buffer_t *buffer);
void tcp_buffer_release(tcp_conn_t *conn, tcp_buffer_t *buffer);

/* tcp_connect.c */
ucs_status_t tcp_start_connect(tcp_conn_t *conn, const void *address, size_t length);
void tcp_connect_cleanup(tcp_conn_t *conn);

/* tcp_send.c */
ucs_status_t tcp_send(uct_conn_t *super, unsigned type, uint64_t imm, const void *payload,
                      size_t length);
void *tcp_reserve(uct_conn_t *super, size_t length);
ucs_status_t tcp_commit(uct_conn_t *super, unsigned type, uint64_t imm, size_t length);
void tcp_request_ack(tcp_conn_t *conn);
/* Writes as much of `out` as the socket accepts. Returns whether it wrote anything. */
bool tcp_flush_output(tcp_conn_t *conn);
/* Ends a burst of sends. */
unsigned tcp_poll_output(tcp_conn_t *conn);

/* tcp_receive.c */
unsigned tcp_receive(tcp_conn_t *conn);
size_t tcp_recv_into(uct_conn_t *super, void *buffer, size_t length);
void tcp_consume_peeked(tcp_conn_t *conn);
bool tcp_is_receiving(uct_conn_t *super);

/* tcp_close.c */
ucs_status_t tcp_confirm_delivery(uct_conn_t *super);
void tcp_conn_close(uct_conn_t *super);
void tcp_conn_disconnect(tcp_conn_t *conn, ucs_status_t status);
unsigned tcp_check_delivery(ucs_timer_t *timer);
/* Closes all connections. Sockets with undelivered output pass to uct/cm/drain.h. */
void tcp_finish_lingering(tcp_iface_t *iface);
void tcp_start_keepalive(tcp_conn_t *conn);
unsigned tcp_check_keepalive(ucs_timer_t *timer);
