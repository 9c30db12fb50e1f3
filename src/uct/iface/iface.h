/* Workers and interfaces. An interface is a uct_tl_iface_t with its own event loop. */
#pragma once

#include <ucs/memory/pool.h>
#include <ucs/stats/stats.h>
#include <ucs/sys/lock.h>
#include <uct/iface/iface_frames.h>
#include <uct/iface/md.h>

typedef struct {
    uct_worker_t super;
    ucs_list_t enabled_ifaces;
    bool is_shared; /* UCS_THREAD_MODE_MULTI: each call holds `lock` */
    bool yield_due; /* after `lock` is released */
    ucs_lock_t lock;
} uct_base_worker_t;

typedef struct {
    uct_am_callback_t callback;
    void *arg;
} uct_am_handler_t;

typedef struct {
    uct_iface_t super;
    ucs_loop_t loop;
    bool in_progress;
    bool is_instrumented;     /* operations are counted and traced */
    bool has_new_work;        /* an endpoint was scheduled since the last progress pass began */
    bool is_published;        /* a peer may have our identity, including its may_sleep */
    ucs_list_t scheduled_eps; /* endpoints with operations or pending requests */
    ucs_list_t worker_link;
    uct_base_worker_t *worker;
    unsigned progress_flags;
    uct_am_handler_t handlers[UCT_AM_ID_MAX];
    uint64_t message[1 + UCT_MAX_SPLIT / sizeof(uint64_t)]; /* a reassembled AM_SPLIT */

    uct_md_t *md;
    uct_region_reader_t region_reader;
    ucs_config_t *config;
    uct_tl_iface_t *tl_iface;
    ucs_list_t eps;
    ucs_pool_t op_pool;
    ucs_timer_t poll_timer;
    uct_error_handler_t error_handler;
    void *error_arg;
    uct_am_tracer_t tracer;
    void *tracer_arg;
    ucs_stats_t stats;
    char device[UCT_DEVICE_NAME_MAX];
    char name[UCT_TL_NAME_MAX + UCT_DEVICE_NAME_MAX + 16];
    uct_iface_ops_t unlocked_ops; /* on a shared worker: the entries that super.ops wraps */
} uct_base_iface_t;

static inline uct_base_iface_t *uct_get_base_iface(uct_iface_h iface)
{
    return ucs_container_of(iface, uct_base_iface_t, super);
}

static inline ucs_lock_t *uct_worker_lock(uct_base_worker_t *worker)
{
    if (!worker->is_shared)
        return nullptr;
    ucs_lock_acquire(&worker->lock);
    return &worker->lock;
}

static inline void uct_worker_unlock(ucs_lock_t **lock_p)
{
    if (*lock_p)
        ucs_lock_release(*lock_p);
}

/* If threads share the worker of `iface`, holds the worker's lock until the end of the block. */
#define UCT_LOCK_WORKER(iface)                                                  \
    [[gnu::cleanup(uct_worker_unlock), maybe_unused]] ucs_lock_t *worker_lock = \
        uct_worker_lock(uct_get_base_iface(iface)->worker)

extern const uct_conn_callbacks_t uct_base_conn_callbacks;

/* Sets iface->super.ops. Each of the next four functions sets the entries that its file defines. */
void uct_iface_init_ops(uct_base_iface_t *iface);
void uct_am_fill_ops(uct_iface_ops_t *ops);
void uct_rma_fill_ops(uct_iface_ops_t *ops);
void uct_flush_fill_ops(uct_iface_ops_t *ops);
void uct_progress_fill_ops(uct_iface_ops_t *ops, bool is_shared);

/* Opens a connection from `iface` to the interface with `device_address` and `iface_address`. */
[[nodiscard]] ucs_status_t uct_iface_connect(uct_base_iface_t *iface, const void *device_address,
                                             const void *iface_address, uct_conn_t **conn_p);
