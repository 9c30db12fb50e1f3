/* The libfabric provider. A domain is a UCP context, an endpoint is a worker, and an address vector
 * entry is a UCP endpoint, created on first use. The provider communicates only through UCP's
 * public API, and uses only containers and locks from the internals of ucs.
 *
 * Lock order: the domain's `setup_lock`, a wait set's `wait_lock`, that wait set's `eps_lock`, the
 * worker's lock, the domain's `lock`. UCP callbacks take the domain's `lock`, so no UCP call may be
 * made while it is held. */
#ifndef FER_PROVIDER_H
#define FER_PROVIDER_H

#include "fer_abi.h"

#include <ucp/api/ucpx.h>
#include <ucs/datastruct/list.h>
#include <ucs/datastruct/map.h>
#include <ucs/memory/pool.h>
#include <ucs/sys/lock.h>
#include <ucs/time/time.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_log.h>

#include <stdlib.h>

/* The tag bit that distinguishes fi_send messages from fi_tsend messages. */
constexpr uint64_t FER_UNTAGGED = 1ULL << 63;

constexpr uint64_t FER_TX_FLAGS =
    FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
constexpr uint64_t FER_RX_FLAGS = FI_COMPLETION | FI_MULTI_RECV;
/* An internal flag for the fi_inject calls: no completion entry unless the operation fails. */
constexpr uint64_t FER_NO_COMPLETION = 1ULL << 60;

constexpr size_t FER_IOV_LIMIT = 4;
constexpr size_t FER_QUEUE_SIZE = 16384;
constexpr size_t FER_MAX_ATOMIC_COUNT = 256;
constexpr size_t FER_MAX_NAME_SIZE = 1024;

typedef struct fer_ep fer_ep_t;
typedef struct fer_op fer_op_t;

/* `refcount` counts the open child objects; fi_close fails while it is nonzero. */
typedef struct {
    struct fid_fabric fid;
    _Atomic size_t refcount;
} fer_fabric_t;

typedef struct {
    struct fid_domain fid;
    fer_fabric_t *fabric;
    ucp_context_h context;
    size_t request_size, max_inject, name_size;
    bool is_multithreaded;  /* several threads may use a worker */
    bool has_auto_progress; /* each worker has a progress thread */
    bool has_gpus;          /* FI_HMEM: buffers have descriptors */
    bool has_keys;          /* regions get remote keys */
    pthread_mutex_t setup_lock;
    ucs_lock_t lock;
    ucs_pool_t ops;
    ucs_map_t writable; /* the regions that peers may write, by key */
    _Atomic size_t refcount, waiter_count;
} fer_domain_t;

/* The state that completion queues and counters share: the endpoints to progress, and the
 * descriptors to block on. */
typedef struct {
    fer_domain_t *domain;
    ucs_lock_t eps_lock; /* protects `eps` and `ep_count` */
    fer_ep_t **eps;
    size_t ep_count;
    int epoll_fd, event_fd;    /* -1 if there is no wait object */
    bool armed;                /* an event must signal `event_fd` */
    pthread_mutex_t wait_lock; /* protects the next three fields */
    bool has_blocked_thread;   /* a thread polls `epoll_fd` */
    bool has_futex_waiters;    /* other threads wait for `wakeup_count` to change */
    uint32_t wakeup_count;
} fer_wait_set_t;

typedef struct {
    struct fid_cq fid;
    fer_wait_set_t wait_set;
    ucs_list_t entries;
    size_t entry_size;
    bool is_readable; /* an entry or an overrun; read without the lock */
    bool signalled;
    bool overrun; /* an entry could not be allocated */
} fer_cq_t;

typedef struct {
    struct fid_cntr fid;
    fer_wait_set_t wait_set;
    uint64_t value, errors;
    bool changed; /* since the last fi_trywait */
} fer_counter_t;

typedef struct {
    struct fid_av fid;
    fer_domain_t *domain;
    struct fer_name **names; /* indexed by fi_addr_t; NULL for a removed entry */
    size_t count, capacity, first_free;
    ucs_map_t by_uid;
    ucs_list_t eps;
} fer_av_t;

/* fi_mr_desc returns a pointer to this struct. */
typedef struct {
    struct fid_mr fid;
    fer_domain_t *domain;
    ucp_mem_h memh; /* NULL without remote access */
    uint64_t start, length;
    bool on_gpu;
} fer_region_t;

typedef enum {
    FER_SEND,
    FER_WRITE,
    FER_READ,
    FER_RECV,
    FER_KIND_COUNT
} fer_kind_t;

/* One direction of an endpoint. */
typedef struct {
    fer_cq_t *cq;
    bool selective;
    uint64_t op_flags;
} fer_direction_t;

struct fer_ep {
    struct fid_ep fid;
    fer_domain_t *domain;
    ucp_worker_h worker; /* NULL until fi_enable or fi_getname */
    bool enabled, closing;
    uint64_t caps;
    fer_direction_t tx, rx;
    fer_counter_t *counters[FER_KIND_COUNT];
    ucp_ep_h *peers; /* indexed by fi_addr_t */
    size_t peer_capacity;
    ucs_list_t pending;
    size_t rma_op_count;         /* pending reads, writes and atomics */
    _Atomic size_t marker_count; /* pending sends of fer_rma_send_marker */
    size_t min_multi_recv;
    fer_av_t *av;
    ucs_list_t av_link;
};

/* A pending operation, which becomes a completion queue entry when it completes. */
struct fer_op {
    ucs_list_t link;
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    size_t overflow;
    ucs_status_t status;
    fer_kind_t kind;
    unsigned part_count; /* incomplete UCP requests, plus one during fi_cancel */
    bool is_reported;    /* success also produces an entry */
    bool is_counted;
    fer_ep_t *ep;
    void *request; /* of a receive that can be cancelled */
    ucpx_origin_t source_info;
    union {
        ucp_dt_iov_t iov[FER_IOV_LIMIT];
        struct iovec results[FER_IOV_LIMIT]; /* where `copy` is scattered on completion */
    };

    /* The fields from `peer` to `results_on_gpu` are not initialized for a receive. */
    ucp_ep_h peer; /* of a read, a write or an atomic */
    ucp_rkey_h rkey;
    void *copy; /* injected data, or the results of an atomic */
    size_t result_count;
    bool results_on_gpu;
    alignas(16) char tail[]; /* the UCP request of a receive */
};

/* The user's buffers in one call. */
typedef struct {
    const struct iovec *iov;
    void **desc;
    size_t count;
} fer_buffers_t;

extern struct fi_provider fer_provider;
extern struct fi_ops_msg fer_msg_ops;
extern struct fi_ops_tagged fer_tagged_ops;
extern struct fi_ops_rma fer_rma_ops;
extern struct fi_ops_atomic fer_atomic_ops;
extern struct fi_ops_mr fer_mr_ops;

/* Logs a warning and evaluates to -error. */
#define fer_fail(error, ...)                              \
    ({                                                    \
        FI_WARN(&fer_provider, FI_LOG_CORE, __VA_ARGS__); \
        -(error);                                         \
    })

/* Fills the table slots of unsupported calls, whatever their signature. Returns -FI_ENOSYS. */
ssize_t fer_return_enosys(void);
#define FER_UNSUPPORTED ((void *)fer_return_enosys)

/* Initializes a struct fi_ops. */
#define FER_FID_OPS(close_fn, bind_fn, control_fn) \
    {.size = sizeof(struct fi_ops),                \
     .close = close_fn,                            \
     .bind = bind_fn,                              \
     .control = control_fn,                        \
     .ops_open = FER_UNSUPPORTED,                  \
     .ops_set = FER_UNSUPPORTED}

/* `family` is FI_MSG or FI_TAGGED. */
static inline ucp_tag_t fer_make_tag(uint64_t family, uint64_t tag)
{
    return family == FI_MSG ? FER_UNTAGGED : tag & ~FER_UNTAGGED;
}

static inline void fer_lock_domain(fer_domain_t *domain)
{
    ucs_lock_acquire(&domain->lock);
}

static inline void fer_unlock_domain(fer_domain_t *domain)
{
    ucs_lock_release(&domain->lock);
}

/* fer_provider.c */
int fer_convert_status(ucs_status_t status); /* 0, or a negative error */
const char *fer_format_error(int prov_errno, char *buffer, size_t length);
size_t fer_get_name_size(void); /* 0 if FI_FERRULE_NAME_SIZE is out of range */
/* Copies at most *size_p bytes of `source`, and sets *size_p to `size`. */
int fer_copy_out(void *target, size_t *size_p, const void *source, size_t size);

/* fer_domain.c */
int fer_domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain_p,
                    void *context);

/* fer_info.c */
int fer_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                const struct fi_info *hints, struct fi_info **info_p);

/* fer_wait_set.c. Deadlines are in nanoseconds. */
int fer_check_wait_object(enum fi_wait_obj wait_obj);
/* Implements fi_control for an object whose wait descriptor is `fd`, or -1 if it has none. */
int fer_report_wait_object(int fd, int command, void *arg);
int fer_wait_set_init(fer_wait_set_t *wait_set, fer_domain_t *domain, enum fi_wait_obj wait_obj);
int fer_wait_set_cleanup(fer_wait_set_t *wait_set);
/* Add, watch and remove require the domain's `setup_lock`. Watch requires `ep->worker`. */
int fer_wait_set_add(fer_wait_set_t *wait_set, fer_ep_t *ep);
int fer_wait_set_watch(fer_wait_set_t *wait_set, fer_ep_t *ep);
void fer_wait_set_remove(fer_wait_set_t *wait_set, fer_ep_t *ep);
void fer_wait_set_signal(fer_wait_set_t *wait_set);
/* `is_ready` runs under the domain's `lock`. Returns true if the caller may block on `epoll_fd`. */
typedef bool (*fer_predicate_t)(void *arg);
bool fer_wait_set_arm(fer_wait_set_t *wait_set, fer_predicate_t is_ready, void *arg);
/* Makes progress until `is_ready` returns true. Returns false if `deadline` expires first, or
 * if the thread runs a signal handler after the initial spin. */
bool fer_wait_set_wait(fer_wait_set_t *wait_set, fer_predicate_t is_ready, void *arg,
                       uint64_t deadline);
uint64_t fer_compute_deadline(int timeout_ms);
int fer_get_remaining_ms(uint64_t deadline); /* in milliseconds, or -1 for no limit */

/* Safe on any thread. Pairs with the release store in enable_ep. */
static inline bool fer_ep_is_enabled(const fer_ep_t *ep)
{
    return ucs_load_acquire(&ep->enabled);
}

static inline void fer_wait_set_progress(fer_wait_set_t *wait_set)
{
    ucs_lock_acquire(&wait_set->eps_lock);
    for (size_t i = 0; i < wait_set->ep_count; i++) {
        if (ucs_likely(fer_ep_is_enabled(wait_set->eps[i])))
            ucp_worker_progress(wait_set->eps[i]->worker);
    }
    ucs_lock_release(&wait_set->eps_lock);
}

/* Call under the domain's `lock`, after a change that can satisfy a waiter's predicate. */
static inline void fer_wait_set_notify(fer_wait_set_t *wait_set)
{
    if (wait_set->armed)
        fer_wait_set_signal(wait_set);
}

/* fer_cq.c, fer_counter.c and fer_eq.c */
int fer_cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq_p,
                void *context);
bool fer_cq_try_arm(fer_cq_t *cq);
int fer_counter_open(struct fid_domain *domain, struct fi_cntr_attr *attr,
                     struct fid_cntr **counter_p, void *context);
bool fer_counter_try_arm(fer_counter_t *counter);
int fer_eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq_p,
                void *context);

/* fer_av.c. All functions except fer_av_open require the domain's `lock`. */
int fer_av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av_p,
                void *context);
uint64_t fer_av_get_uid(const fer_av_t *av, fi_addr_t address); /* 0 if there is no such entry */
const void *fer_av_get_name(const fer_av_t *av, fi_addr_t address);
fi_addr_t fer_av_find_address(const fer_av_t *av, uint64_t uid);

/* fer_mr.c */
bool fer_mr_allows_write(fer_domain_t *domain,
                         const struct fi_rma_iov *range); /* requires `lock` */

/* fer_endpoint.c */
int fer_ep_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep_p,
                void *context);

static inline fer_ep_t *fer_fid_to_ep(struct fid_ep *fid)
{
    return ucs_container_of(fid, fer_ep_t, fid);
}

/* fer_peers.c */
int fer_ep_connect(fer_ep_t *ep, fi_addr_t address, ucp_ep_h *peer_p);
void fer_ep_disconnect(fer_ep_t *ep, fi_addr_t address); /* requires `setup_lock` */

/* Returns the UCP endpoint for `address`, or NULL if none has been created. */
static inline ucp_ep_h fer_ep_find_peer(fer_ep_t *ep, fi_addr_t address)
{
    fer_domain_t *domain = ep->domain;

    fer_lock_domain(domain);
    ucp_ep_h peer = address < ep->peer_capacity ? ep->peers[address] : nullptr;
    fer_unlock_domain(domain);
    return peer;
}

static inline int fer_ep_get_peer(fer_ep_t *ep, fi_addr_t address, ucp_ep_h *peer_p)
{
    return (*peer_p = fer_ep_find_peer(ep, address)) ? 0 : fer_ep_connect(ep, address, peer_p);
}

/* fer_receive.c. fer_receive_untagged is fi_recv, and fer_receive_tagged is fi_trecv. */
ssize_t fer_receive(fer_ep_t *ep, const struct fi_msg_tagged *msg, uint64_t family, uint64_t flags);
ssize_t fer_receive_untagged(struct fid_ep *fid, void *buffer, size_t length, void *desc,
                             fi_addr_t source, void *context);
ssize_t fer_receive_tagged(struct fid_ep *fid, void *buffer, size_t length, void *desc,
                           fi_addr_t source, uint64_t tag, uint64_t ignore, void *context);
ssize_t fer_cancel_receive(fid_t fid, void *context);

/* fer_rma.c */

/* Creates an RMA or atomic operation. With FI_REMOTE_CQ_DATA in `flags` the operation has a second
 * part, which the caller posts with fer_rma_send_cq_data. */
int fer_rma_op_create(fer_ep_t *ep, fer_kind_t kind, uint64_t family, uint64_t flags,
                      const struct fi_msg_rma *msg, size_t inject_length, ucp_ep_h *peer_p,
                      fer_op_t **op_p);
void fer_rma_send_cq_data(fer_op_t *op, ucp_ep_h peer, const struct fi_rma_iov *range,
                          uint64_t data);
ucs_status_t fer_rma_set_am_handler(fer_ep_t *ep);

/* If a write or atomic with no completion entry is pending to `peer`, sends an empty message after
 * it. When `marker_count` is 0 again, those accesses arrive even if the worker is destroyed. */
void fer_rma_send_marker(fer_ep_t *ep, ucp_ep_h peer);

/* fer_atomic.c */
int fer_query_atomic(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op,
                     struct fi_atomic_attr *attr, uint64_t flags);

#endif
