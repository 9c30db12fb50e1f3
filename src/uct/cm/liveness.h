/* The liveness check of rc, ud_verbs and udp: it distinguishes a peer that makes no progress calls
 * from one that is dead or unreachable.
 *
 * Each interface has a probe endpoint on its own medium (a UD queue pair or a UDP socket). One
 * internal thread per process reads all probe endpoints: it replies to probes, and records replies.
 *
 * Each interface also has a listening abstract socket. For a peer in the same network namespace, it
 * shows at once that the interface is closed, and that the process is stopped by a signal or
 * debugger.
 */
#pragma once

#include <ucs/arch/atomic.h>
#include <ucs/datastruct/map.h>
#include <uct/tl/conn.h>

#include <pthread.h>

typedef struct {
    uint8_t host[28]; /* a uct_ib_address_t or a ucs_sockaddr_t */
    uint32_t number;  /* the probe endpoint's queue pair number or UDP port */
} uct_probe_address_t;

/* What a reply reports besides liveness. */
typedef struct {
    uint32_t counter;   /* with has_counter: the value for the probe's counter_key */
    uint8_t path_index; /* copied from the probe */
    uint8_t has_counter;
    uint8_t is_valid, unused;
} uct_probe_report_t;

/* The wire format of a probe and of its reply. */
typedef struct {
    uint64_t target_id;  /* uct_identity_t.id of the probed interface; 0 in a reply */
    uint64_t monitor_id; /* copied to the reply */
    uct_probe_address_t source;
    uint64_t counter_key; /* or 0 */
    uct_probe_report_t report;
} uct_probe_t;

static_assert(sizeof(uct_probe_t) == 64, "wire format");

typedef struct uct_liveness uct_liveness_t;

typedef struct {
    /* Called by the worker's thread and the internal thread, concurrently. May drop `probe`. */
    void (*send)(uct_liveness_t *liveness, const uct_probe_address_t *destination,
                 const uct_probe_t *probe);
    /* Called by the internal thread when `fd` is readable. Passes a bounded number of datagrams to
     * uct_liveness_handle_probe. */
    void (*receive)(uct_liveness_t *liveness);
    /* Optional, called by the internal thread: advances `counter`, published under `key` or else 0,
     * past the input that the host holds and the worker has not read. */
    uint32_t (*add_unread_input)(uct_liveness_t *liveness, uint64_t key, uint32_t counter);
} uct_liveness_ops_t;

struct uct_liveness {
    /* The transport sets these three before uct_liveness_start, and closes `fd`. */
    const uct_liveness_ops_t *ops;
    int fd;
    uct_probe_address_t address;

    const uct_tl_iface_t *iface; /* nullptr unless started */
    uint64_t netns_id;           /* for the interface's address: the namespace of `local_fd` */
    uint64_t timeout;
    int local_fd;
    unsigned fork_generation;
    pthread_mutex_t lock; /* of both maps, and of each monitor's `report` */
    ucs_map_t monitors, counters;
};

/* The state of the check for one connection. Zeroed but for the first two fields, it is stopped. */
typedef struct {
    uct_probe_address_t address; /* of the peer */
    uint64_t netns_id;           /* of the peer; 0 if unknown */
    uint64_t id;                 /* 0 unless it is in `monitors` */
    uint64_t checked_at, silent_time;
    bool has_new_reply;        /* set by the internal thread */
    bool was_reached;          /* the peer has replied to a probe, or has sent on the connection */
    uint8_t path_index;        /* for the next probe */
    uct_probe_report_t report; /* of the first reply since uct_liveness_take_report */
    uint64_t counter_key;      /* for the next probe */
} uct_monitor_t;

typedef enum {
    UCT_LIVENESS_OK,
    UCT_LIVENESS_PROBE_DUE, /* call uct_liveness_send_probe */
    UCT_LIVENESS_CLOSED,    /* see uct_liveness_is_closed */
    UCT_LIVENESS_TIMED_OUT
} uct_liveness_result_t;

/* Starts the internal thread if this is the process's first interface. Logs an error. */
[[nodiscard]] ucs_status_t uct_liveness_start(uct_liveness_t *liveness,
                                              const uct_tl_iface_t *iface);

/* Afterwards no function of `ops` runs. Does nothing unless `liveness` was started. */
void uct_liveness_stop(uct_liveness_t *liveness);

/* Makes the internal thread, if there is one, call uct_drain_progress_background. */
void uct_liveness_wake_thread(void);

void uct_liveness_handle_probe(uct_liveness_t *liveness, const uct_probe_t *probe);

/* The longest time between two calls of uct_liveness_check for a silent peer. */
uint64_t uct_liveness_get_interval(const uct_liveness_t *liveness);

/* Whether `peer` is in this network namespace, and has closed its interface of this transport. */
bool uct_liveness_is_closed(const uct_liveness_t *liveness, const uct_identity_t *peer,
                            uint64_t netns_id);

/* Adds the time since the last call to the peer's silent time, unless a reply has arrived or the
 * peer is known to be stopped. */
uct_liveness_result_t uct_liveness_check(uct_liveness_t *liveness, uct_monitor_t *monitor,
                                         const uct_conn_t *conn);

void uct_liveness_send_probe(uct_liveness_t *liveness, uct_monitor_t *monitor,
                             const uct_conn_t *conn);

/* Call it when the peer has sent on the connection, and before `monitor` is freed. */
void uct_liveness_reset_monitor(uct_liveness_t *liveness, uct_monitor_t *monitor);

/* All zeros if no reply has arrived since the last call. */
uct_probe_report_t uct_liveness_take_report(uct_liveness_t *liveness, uct_monitor_t *monitor);

/* Has the internal thread report *counter to probes that name `key`. nullptr removes the key. */
ucs_status_t uct_liveness_publish_counter(uct_liveness_t *liveness, uint64_t key,
                                          const uint32_t *counter);

static inline bool uct_monitor_is_reachable(const uct_monitor_t *monitor)
{
    return monitor->was_reached || ucs_load_relaxed(&monitor->has_new_reply);
}
