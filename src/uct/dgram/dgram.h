/* Reliable, ordered connections over a medium that may lose, duplicate and reorder datagrams.
 * A transport embeds a dgram_iface_t, supplies dgram_ops_t, and uses dgram_connect and dgram_close.
 */
#pragma once

#include <ucs/sys/socket.h>
#include <uct/cm/drain.h>
#include <uct/cm/liveness.h>
#include <uct/dgram/dgram_wire.h>

#include <sys/uio.h>

constexpr size_t DGRAM_BATCH = 64; /* the most datagrams in one call of `send` */
constexpr size_t DGRAM_MAX_PATHS = 24;

typedef union {
    ucs_sockaddr_t inet;
    struct {
        void *ah;
        uint32_t qpn, mtu;
    } ib;
} dgram_path_t;

typedef struct dgram_iface dgram_iface_t;

typedef struct {
    /* Sends a prefix of `datagrams`, whose buffers are then free, and returns its length. */
    size_t (*send)(dgram_iface_t *iface, const dgram_path_t *path, const struct iovec *datagrams,
                   size_t count);
    /* Calls dgram_on_datagram and dgram_on_unreachable. Returns whether input may remain. */
    bool (*receive)(dgram_iface_t *iface);
    /* Optional: makes the next datagram signal the descriptor, or returns UCS_ERR_BUSY. */
    ucs_status_t (*arm)(dgram_iface_t *iface);
    /* Optional: consumes the events of the readable descriptor. */
    void (*disarm)(dgram_iface_t *iface);
    /* Returns the number of candidate paths to `address`, at most DGRAM_MAX_PATHS, best first. */
    size_t (*get_paths)(dgram_iface_t *iface, const void *address, size_t length,
                        dgram_path_t *paths);
    /* The largest datagram for `path`. Without `has_reply`, the size must suit any remote MTU. */
    size_t (*get_mtu)(dgram_iface_t *iface, const dgram_path_t *path, bool has_reply,
                      const char **device_p);
    /* Sets `address` and `netns_id` of `monitor` from a peer's address, which may be truncated.
     * With has_source_addresses, the connection's path later replaces `address.host`. */
    void (*init_monitor)(dgram_iface_t *iface, const void *address, size_t length,
                         uct_monitor_t *monitor);
    /* Optional: whether datagrams that `send` accepted during the drain have yet to leave. */
    bool (*is_sending)(dgram_iface_t *iface);
    /* Stops `liveness` and frees the interface, after the drain. */
    void (*destroy)(dgram_iface_t *iface);
    bool has_source_addresses; /* if false, the return path comes from the address in a HELLO */
} dgram_ops_t;

struct dgram_iface {
    /* The transport sets these four before dgram_iface_init. */
    uct_tl_iface_t super;
    size_t max_size;    /* of a datagram on any path; at most DGRAM_MAX_SIZE */
    size_t rx_capacity; /* bytes of receive buffers */
    size_t min_cost;    /* the bytes of rx_capacity that the smallest datagram occupies */

    const dgram_ops_t *ops;
    ucs_fd_handler_t fd_handler;
    uct_liveness_t *liveness;
    ucs_poller_t poller;
    ucs_timer_t wakeup_timer, sweep_timer;
    ucs_map_t conns_by_id;
    ucs_list_t conns;
    ucs_list_t active;          /* connections with output, undelivered input or a deadline */
    ucs_list_t free_packets[2]; /* small and large */
    size_t live_count;          /* connections not in DGRAM_TIME_WAIT */
    uint64_t progress_count, timeout;
    unsigned work_count; /* of the current progress call */
    uct_drain_t drain;
    bool is_failed;
    alignas(8) char scratch[DGRAM_MAX_FRAME]; /* for a reservation that is longer than a packet */
};

extern const ucs_setting_group_t dgram_settings;

/* Starts `liveness`. `fd` becomes readable on input, and remains the transport's to close. */
[[nodiscard]] ucs_status_t dgram_iface_init(dgram_iface_t *iface, const dgram_ops_t *ops, int fd,
                                            uct_liveness_t *liveness);
void dgram_close(uct_tl_iface_t *super);
ucs_status_t dgram_connect(uct_tl_iface_t *super, const uct_identity_t *peer, const void *address,
                           size_t length, uct_conn_t **conn_p);

/* `data` is aligned to 8 bytes. `source` is nullptr without has_source_addresses. */
void dgram_on_datagram(dgram_iface_t *iface, void *data, size_t length, const dgram_path_t *source);

/* A datagram with `header` was undeliverable: no socket is bound if `is_refused`, else no route. */
void dgram_on_unreachable(dgram_iface_t *iface, const dgram_header_t *header, bool is_refused);

/* The medium has failed, so all connections end. */
void dgram_iface_set_failed(dgram_iface_t *iface, const char *cause);

/* For uct_liveness_ops_t.add_unread_input: finds the packets that follow `next` without a gap. */
typedef struct {
    uint64_t conn_id;
    uint32_t next;
    bool is_queued[DGRAM_WINDOW];
} dgram_unread_t;

void dgram_unread_add(dgram_unread_t *unread, const void *datagram);
/* The first sequence number that is neither read nor queued. */
uint32_t dgram_unread_get_end(const dgram_unread_t *unread);
