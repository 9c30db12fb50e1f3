/* The transport interface, on which UCP and UCT's public calls (the upper layer) are built.
 *
 * An interface (uct_tl_iface_t) is a transport opened on an event loop. A connection joins two
 * interfaces and carries frames in both directions, reliably and in order. A frame has an 8-bit
 * type, a 64-bit immediate value (`imm`) and a payload.
 *
 * A transport invokes uct_conn_callbacks_t only from the event loop, never from an operation that
 * the upper layer called. The callbacks may call any connection operation. */
#pragma once

#include <ucs/async/loop.h>
#include <ucs/config/config.h>

#include <sys/types.h>

constexpr uint32_t UCT_WIRE_VERSION = 3; /* of all formats that two processes exchange */
constexpr size_t UCT_NAME_SIZE = 48;
constexpr size_t UCT_MAX_ADDRESS = 512;
constexpr size_t UCT_MIN_FRAME = 8 * UCS_KIB + 256; /* the least max_frame of any transport */
constexpr unsigned UCT_CLAIM_WORD_COUNT = 1024;
/* The only frame type that a transport interprets. Its payload is a byte sequence, which the
 * transport may deliver in several frames, split at multiples of UCT_DATA_UNIT. */
constexpr uint8_t UCT_FRAME_DATA = 0xff;
constexpr size_t UCT_DATA_UNIT = 16;

typedef struct uct_tl uct_tl_t;
typedef struct uct_conn uct_conn_t;
typedef struct uct_tl_iface uct_tl_iface_t;
typedef struct uct_ring_reader uct_ring_reader_t;
typedef struct uct_rma_ops uct_rma_ops_t;
typedef struct uct_domain uct_domain_t;
typedef struct uct_device_queue_ops uct_device_queue_ops_t;

/* The result of a receive callback. */
typedef enum {
    UCT_RX_OK,
    UCT_RX_OK_LAST,    /* consumed; further frames should wait for the next progress call */
    UCT_RX_AGAIN,      /* not consumed; redeliver later, before any following frame */
    UCT_RX_PROTO_ERROR /* protocol violation; disconnect */
} uct_rx_status_t;

typedef struct {
    /* `payload` is valid only during the call, and is aligned to 8 bytes. */
    uct_rx_status_t (*on_frame)(uct_conn_t *conn, unsigned type, uint64_t imm, void *payload,
                                size_t length);
    /* Optional: the next `length` bytes of input are UCT_FRAME_DATA payload. Returns true after
     * calling ops.recv_into for some of them, or false to receive them through on_frame. */
    bool (*on_data_readable)(uct_conn_t *conn, uint64_t imm, size_t length);
    /* A peer has connected. If the result is an error, the transport closes `conn`. */
    ucs_status_t (*on_accept)(uct_conn_t *conn);
    /* The last callback for `conn`, after all its frames. `is_graceful` is true if the peer closed
     * or exited, and false if it failed. The upper layer must stop sending, and call ops.close. */
    void (*on_disconnect)(uct_conn_t *conn, ucs_status_t status, bool is_graceful);
    /* Optional, for ring.h: consumes zero or more consecutive inline frames, faster than on_frame.
     * Returns the status of the last one. */
    uct_rx_status_t (*on_short_frames)(uct_conn_t *conn, uct_ring_reader_t *reader);
    /* Optional: whether frames of `type` carry nothing of the user's, so that neither
     * confirm_delivery nor the drain needs to wait for them. */
    bool (*is_advisory)(unsigned type);
} uct_conn_callbacks_t;

/* A buffer in the peer's address space (wire format). Data read from `address` is valid only if the
 * value at `guard_address` still equals `guard` afterwards. */
typedef struct {
    uint64_t address, guard_address, guard;
} uct_remote_buffer_t;

/* `send` and `commit` return:
 *   UCS_OK               the frame will arrive with no further call from this side;
 *   UCS_INPROGRESS       the same, once tx_completed reaches the current value of tx_posted;
 *   UCS_ERR_NO_RESOURCE  retry after progress. A sleeping worker is woken when there is space.
 * `payload` is reusable on return. Failures are reported through on_disconnect. */
typedef struct {
    /* `length` is at most sizes.max_frame, or sizes.max_data for UCT_FRAME_DATA. */
    ucs_status_t (*send)(uct_conn_t *conn, unsigned type, uint64_t imm, const void *payload,
                         size_t length);
    /* Returns an 8-byte aligned buffer for `length` (at most max_frame) bytes, or nullptr if there
     * is no space. The next `send` or `reserve` cancels an uncommitted reservation. */
    void *(*reserve)(uct_conn_t *conn, size_t length);
    /* Sends the first `length` reserved bytes. Never returns UCS_ERR_NO_RESOURCE. */
    ucs_status_t (*commit)(uct_conn_t *conn, unsigned type, uint64_t imm, size_t length);
    /* Completed frames still arrive. No further callback is invoked for `conn`. */
    void (*close)(uct_conn_t *conn);
    /* With can_cma_read: copies from `source` without the peer's involvement. Any call may return
     * false, which leaves the contents of `buffer` undefined. */
    bool (*cma_read)(uct_conn_t *conn, void *buffer, const uct_remote_buffer_t *source,
                     size_t length);
    /* Only inside on_data_readable: receives 0 to `length` bytes, and returns their number. */
    size_t (*recv_into)(uct_conn_t *conn, void *buffer, size_t length);
    /* Optional, if killing this process could lose completed frames. Returns UCS_OK if the peer's
     * host has all frames, or UCS_INPROGRESS if it will when tx_completed reaches tx_posted. */
    ucs_status_t (*confirm_delivery)(uct_conn_t *conn);
    /* Optional, if frames can arrive after another connection of the same peer has ended: whether
     * input is pending, or has arrived since the last call. */
    bool (*is_receiving)(uct_conn_t *conn);
    /* Optional: the payload size, at most max_data, for the next UCT_FRAME_DATA of a message that
     * is alone in the send queue, and of which `sent_length` bytes have been sent. */
    size_t (*get_data_size)(uct_conn_t *conn, size_t sent_length, size_t remaining_length);
    /* Optional: copies the payload of a delivered UCT_FRAME_DATA to `offset` in `buffer`, which
     * receives a message of `message_length` bytes. */
    void (*copy_data)(uct_conn_t *conn, char *buffer, size_t message_length, size_t offset,
                      const void *payload, size_t length);
} uct_conn_ops_t;

/* Identifies the worker at one end of a connection. */
typedef struct {
    uint64_t id;    /* random, and public */
    uint64_t token; /* random; known only to processes that have the address */
    uint32_t may_sleep;
    /* Opaque to the transport. The values in the `peer` argument of `connect` appear in the `peer`
     * field of the accepted connection. */
    uint32_t cm_id, epoch, failed_epoch;
    char name[UCT_NAME_SIZE]; /* "host:pid", for messages */
} uct_identity_t;

/* Payload sizes of a connection. Each is a multiple of UCT_DATA_UNIT. */
typedef struct {
    size_t max_frame;  /* at least UCT_MIN_FRAME */
    size_t fragment;   /* preferred fragment size of a long message; at most max_frame */
    size_t max_data;   /* limit for a UCT_FRAME_DATA that is sent from a contiguous buffer */
    size_t eager_size; /* largest message for which eager is faster than rendezvous */
    size_t eager_size_in_place; /* if not 0, replaces eager_size for data read from the frame */
} uct_conn_sizes_t;

struct uct_conn {
    uct_conn_ops_t ops; /* a copy, to save a load */
    void *user;         /* set by the upper layer */
    void *iface_user;   /* the upper layer's copy of iface->params.user */
    uct_tl_iface_t *iface;
    uct_conn_sizes_t sizes;
    /* Output counters, in a unit that the transport chooses. See uct_conn_ops_t. */
    uint64_t tx_posted, tx_completed;
    bool more_follows; /* hint for one send: the next send follows immediately */
    /* May be set right after `connect` if iface->supports_fallback. The transport then accepts no
     * frame until the peer has replied, and clears the flag. So after UCS_ERR_UNREACHABLE with the
     * flag set, another transport can take over with no loss. */
    bool can_fall_back;
    bool can_cma_read;
    bool same_worker; /* both ends are one interface, so the peer's pointers are valid here */
    pid_t pid;        /* of the peer, if it is visible in this pid namespace; else 0 */
    /* UCT_CLAIM_WORD_COUNT zero-initialized values that both ends update atomically, or nullptr.
     * The local claim_words_out are the peer's claim_words_in. UCP's rendezvous uses them. */
    uint64_t *claim_words_out, *claim_words_in;
    const uct_rma_ops_t *rma_ops; /* or nullptr */
    uint32_t peer_domain;         /* the peer's uct_domain_t.id; 0 without rma_ops */
    const char *device;
    uct_identity_t peer; /* peer.token is 0 on an accepted connection */
};

typedef struct {
    ucs_loop_t *loop;
    const uct_conn_callbacks_t *callbacks;
    void *user;
    uct_identity_t self;
    const ucs_config_t *config; /* has uct_settings and tl->settings; outlives the interface */
    const char *device;         /* the device to use, or nullptr for all that the settings allow */
} uct_tl_iface_params_t;

struct uct_tl_iface {
    const uct_tl_t *tl;
    uct_tl_iface_params_t params;
    const void *address; /* for the peer's `connect`; at most UCT_MAX_ADDRESS bytes */
    size_t address_length;
    const uct_rma_ops_t *rma_ops; /* of the interface's connections, or nullptr */
    bool supports_fallback;       /* see uct_conn.can_fall_back */
};

typedef enum {
    UCT_REACH_SELF,
    UCT_REACH_HOST,
    UCT_REACH_NETWORK
} uct_reach_t;

typedef void (*uct_device_cb_t)(const char *device, void *arg);

struct uct_tl {
    const char *name;
    /* Names for UCX_TLS, separated by spaces. A transport that replaces several of UCX's has a list
     * for each, separated by |, and is enabled if any of the lists is allowed. */
    const char *aliases;
    bool opt_in;     /* enabled only if UCX_TLS names the transport */
    uint8_t wire_id; /* identifies the transport's part of a worker address */
    uct_reach_t reach;
    double latency, bandwidth;           /* typical values, in seconds and bytes/s */
    const ucs_setting_group_t *settings; /* or nullptr */

    /* Calls device_cb for each device that `config` allows. */
    void (*list_devices)(const ucs_config_t *config, uct_device_cb_t device_cb, void *arg);
    /* Returns UCS_ERR_NO_DEVICE, without logging, if no device is usable. */
    ucs_status_t (*open)(const uct_tl_iface_params_t *params, uct_tl_iface_t **iface_p);
    /* The upper layer closes all connections of `iface` first. */
    void (*close)(uct_tl_iface_t *iface);
    /* Whether `connect` may succeed. `address` is unaligned, and may be invalid. */
    bool (*is_reachable)(const uct_tl_iface_t *iface, const uct_identity_t *peer,
                         const void *address, size_t length);
    /* Requires is_reachable, and never waits for the peer. Two errors are not logged:
     * UCS_ERR_NOT_CONNECTED (the peer's interface is closed) and UCS_ERR_UNREACHABLE. */
    ucs_status_t (*connect)(uct_tl_iface_t *iface, const uct_identity_t *peer, const void *address,
                            size_t length, uct_conn_t **conn_p);
    /* Optional, both or neither: whether the connected TCP socket `fd` uses an allowed device, and
     * a connection on `fd`. Both ends call `adopt`, with no hello; on success it takes `fd`. */
    bool (*can_adopt)(const uct_tl_iface_t *iface, int fd);
    ucs_status_t (*adopt)(uct_tl_iface_t *iface, int fd, const uct_identity_t *peer,
                          uct_conn_t **conn_p);
    /* Optional: the domain of the device that `open` would choose. Errors are as for `open`. */
    ucs_status_t (*open_domain)(const ucs_config_t *config, const char *device,
                                uct_domain_t **domain_p);
    const uct_device_queue_ops_t *device_queue_ops; /* or nullptr */
};

static inline ucs_status_t uct_conn_send(uct_conn_t *conn, unsigned type, uint64_t imm,
                                         const void *payload, size_t length)
{
    return conn->ops.send(conn, type, imm, payload, length);
}
