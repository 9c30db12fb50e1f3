/* A worker: the event loop, the open transports, and all outstanding operations. */
#pragma once

#include <ucp/api/ucpx.h>
#include <ucp/core/context.h>
#include <ucp/core/service.h>
#include <ucs/datastruct/ids.h>
#include <ucs/datastruct/map.h>
#include <ucs/memory/pool.h>
#include <ucs/stats/stats.h>
#include <ucs/sys/lock.h>

struct ucp_worker {
    bool threaded;        /* calls take the lock */
    bool in_progress;     /* a progress call is on the stack */
    bool is_instrumented; /* operations are counted, traced or profiled, off the fast paths */
    bool is_destroying;   /* no more user callbacks run */
    struct ucp_am_handler *am_handlers; /* by id */
    size_t am_handler_count;
    ucs_pool_t requests;
    ucs_list_t scheduled; /* lanes with frames to send or local completions to wait for */
    bool rescheduled;     /* a lane was scheduled since ucp_worker_progress_lanes began */
    ucs_loop_t loop;
    ucs_lock_t lock;
    void *armed_by; /* a thread pointer or &progress_thread, if that thread may be blocked */
    bool has_user_progress; /* set by ucp_worker_progress, and cleared by the progress thread */

    ucs_ids_t ids;          /* id -> request, for frames from peers */
    ucs_list_t unflushed;   /* lanes that a flush or a fence may have to wait for */
    ucs_list_t stall_peers; /* peers whose rndv.stall_recvs is not empty */
    ucs_poller_t stall_poller;
    ucs_list_t postponed; /* receives with their data, to complete in the next progress call */
    ucs_poller_t postponed_poller;
    ucs_list_t rdescs;                             /* all receive descriptors */
    size_t unexpected_bytes, max_unexpected_bytes; /* the memory of unexpected messages */
    bool is_unexpected_limit_reported;
    struct {
        ucs_list_t lru; /* least recently used first */
        size_t count;
        size_t live_count; /* `count` after the last sweep for freed blocks */
    } mapping_cache;       /* see proto/shm_cache.h */
    ucs_list_t readable_streams;
    size_t am_alignment;
    ucs_map_t peers_by_id;
    ucs_list_t peers;
    uint32_t last_epoch;
    /* Peer id -> ucp_failed_epochs_t. Index 0 has the newer entries. */
    ucs_map_t failed_epochs[2];
    ucs_list_t listeners;
    ucs_map_t cm_conns; /* cm_id -> client's ucp_cm_conn_t that awaits its connection */
    uint32_t last_cm_id;

    ucp_frame_handler_t frame_handlers[UCP_FRAME_COUNT]; /* of all services */
    const ucp_worker_class_t *worker_class;
    ucp_context_t *context;
    uct_identity_t identity;
    uct_tl_iface_t *ifaces[UCT_MAX_TRANSPORTS + 1]; /* the best first; ends with nullptr */
    ucs_thread_mode_t thread_mode;
    uint64_t client_id;
    ucs_fd_handler_t signal; /* the eventfd of ucp_worker_signal, with UCP_FEATURE_WAKEUP */
    int user_epoll_fd;
    unsigned waiter_count; /* threads in ucp_worker_wait */
    struct {
        bool is_running, is_blocked, has_progressed, stop_requested;
        int event_fd; /* interrupts the thread's wait */
        pthread_t pthread;
    } progress_thread; /* with UCPX_WORKER_FLAG_AUTO_PROGRESS */
    char name[UCP_ENTITY_NAME_MAX];
    ucs_stats_t stats; /* of receives, which belong to no endpoint */

    alignas(UCS_CACHE_PAIR) uct_region_reader_t region_reader;
};

/* Implements ucpx_worker_create. */
ucs_status_t ucp_worker_new(const ucp_worker_class_t *worker_class, ucp_context_t *context,
                            const ucp_worker_params_t *params, const ucpx_worker_params_t *options,
                            ucp_worker_t **worker_p);

/* progress_thread.c */
[[nodiscard]] ucs_status_t ucp_progress_thread_start(ucp_worker_t *worker);
void ucp_progress_thread_stop(ucp_worker_t *worker);
/* Prepares for the user to block. Returns UCS_ERR_BUSY if the thread has done work since the
 * previous call. The caller holds the worker's lock. */
ucs_status_t ucp_progress_thread_arm(ucp_worker_t *worker);

/* wakeup.c */
[[nodiscard]] ucs_status_t ucp_wakeup_init(ucp_worker_t *worker, const ucp_worker_params_t *params,
                                           bool has_progress_thread);
void ucp_wakeup_cleanup(ucp_worker_t *worker);
void ucp_wakeup_signal_waiter(ucp_worker_t *worker);

static inline void ucp_worker_lock(ucp_worker_t *worker)
{
    ucs_lock_acquire(&worker->lock);
}

static inline void ucp_worker_unlock(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->armed_by))
        ucp_wakeup_signal_waiter(worker);
    ucs_lock_release(&worker->lock);
}

/* Every public call on a worker runs between ucp_worker_enter and ucp_worker_leave. Fast paths test
 * `threaded` themselves and lock in a separate function, so that they contain no call. */
static inline void ucp_worker_enter(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->threaded))
        ucp_worker_lock(worker);
}

static inline void ucp_worker_leave(ucp_worker_t *worker)
{
    if (ucs_unlikely(worker->threaded))
        ucp_worker_unlock(worker);
}

static inline void ucp_worker_leave_scope(ucp_worker_t **worker_p)
{
    ucp_worker_leave(*worker_p);
}

/* ucp_worker_enter, with ucp_worker_leave at the end of the enclosing block. */
#define UCP_WORKER_LOCK_SCOPE(worker)                                                \
    [[gnu::cleanup(ucp_worker_leave_scope)]] ucp_worker_t *locked_worker = (worker); \
    ucp_worker_enter(locked_worker)

static inline void ucp_worker_update_stats(ucp_worker_t *worker, ucs_op_t op, size_t bytes)
{
    if (ucs_unlikely(worker->is_instrumented))
        ucs_stats_update(&worker->stats, worker->name, op, bytes);
}

/* ucp_worker_progress for a caller that holds the lock. Never yields the CPU. */
unsigned ucp_worker_progress_locked(ucp_worker_t *worker);

/* Whether another message may be stored for a later receive; see proto/flow_control.h. */
bool ucp_worker_can_buffer_unexpected(ucp_worker_t *worker);
/* Logs, once, that the allocation for an unexpected message has failed. */
void ucp_worker_report_no_memory(ucp_worker_t *worker);

/* Destroys an object now, or at the end of the current progress call, which may still use it. */
void ucp_worker_defer_free(ucp_worker_t *worker, ucs_deferred_free_t *deferred_free);
