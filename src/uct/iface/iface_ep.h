/* Endpoints and their operations. Each endpoint has its own connection, and each accepted
 * connection has an internal endpoint. */
#pragma once

#include <uct/iface/iface.h>
#include <uct/iface/iov.h>
#include <uct/rma/target.h>
#include <uct/rma/zcopy.h>

typedef struct {
    uct_ep_t super;
    uct_conn_t *conn;   /* nullptr before the connect and after a failure */
    size_t short_limit; /* a shorter payload needs no other check; 0 if instrumented or !can_send */
    bool can_send;      /* connected, not fenced, and nothing is queued for sending */
    bool is_instrumented;
    bool is_accepted;            /* internal; sends only replies */
    bool has_user;               /* the user has a handle */
    bool is_closing;             /* destroyed by the user, with frames not yet completed */
    bool in_pending;             /* a pending request is running, and may send */
    bool needs_flush;            /* only a flush can confirm some of the writes that were sent */
    bool is_fenced;              /* no operation starts until op_count is 0 */
    ucs_status_t deferred_error; /* of the peer's writes, for the peer's next flush */
    ucs_status_t status;         /* why nothing can be sent, or UCS_OK */
    ucs_status_t flush_error;    /* for the next local flush to report */
    size_t op_count;
    ucs_list_t outgoing; /* operations with frames to send */
    ucs_list_t awaiting; /* operations that wait for a reply or a local completion */
    ucs_list_t pending;  /* the user's uct_pending_req_t, linked through their `priv` */
    ucs_list_t iface_link, schedule_link;
    ucs_deferred_free_t deferred_free;
    ucs_stats_t stats;
    char name[UCT_TL_NAME_MAX + UCT_NAME_SIZE + 16];
} uct_base_ep_t;

/* What completes an operation that was sent. The last two are flushes. */
typedef enum {
    UCT_AWAIT_NOTHING,
    UCT_AWAIT_TRANSFER, /* CHUNK frames, or the RDMA completions of a put or a get */
    UCT_AWAIT_VALUE,
    UCT_AWAIT_REMOTE_FLUSH,
    UCT_AWAIT_TX_COMPLETION
} uct_await_t;

/* An operation that continues after its call returns. */
typedef struct uct_op {
    ucs_list_t link;
    /* Returns false if there is more to send, and the connection has no space. */
    bool (*send)(uct_base_ep_t *ep, struct uct_op *op);
    uct_await_t awaits;
    uct_completion_t *comp;
    uct_base_ep_t *ep;
    uct_rma_get_t range;     /* software RMA: the remote bytes that remain to send or to receive */
    uct_rma_result_t result; /* of a reply */
    uint64_t tx_posted;      /* a flush: the value that conn->tx_completed must reach */
    uct_zcopy_t zcopy;       /* RDMA */
    size_t unpack_length;    /* remaining bytes of a fetched value, or of a buffered RDMA get */
    uct_unpack_callback_t unpack;
    void *unpack_arg;
    uct_iov_iter_t iter;
    uct_iov_t iov[UCT_MAX_IOV];
} uct_op_t;

static inline uct_base_ep_t *uct_get_base_ep(uct_ep_h ep)
{
    return ucs_container_of(ep, uct_base_ep_t, super);
}

static inline uct_base_iface_t *uct_ep_get_iface(const uct_base_ep_t *ep)
{
    return uct_get_base_iface(ep->super.iface);
}

/* Returns why no operation may start on `ep`, whose can_send is false. */
static inline ucs_status_t uct_ep_get_send_error(const uct_base_ep_t *ep)
{
    return ep->status == UCS_OK ? UCS_ERR_NO_RESOURCE : ep->status;
}

/* Counts and traces an operation of `length` bytes, unless it failed. Returns `status`. */
static inline ucs_status_t uct_ep_update_stats(uct_base_ep_t *ep, ucs_op_t op, size_t length,
                                               ucs_status_t status)
{
    if (ucs_unlikely(ep->is_instrumented) && status >= UCS_OK)
        ucs_stats_update(&ep->stats, ep->name, op, length);
    return status;
}

/* Returns UCS_ERR_NO_RESOURCE, or UCS_OK: `payload` is reusable even before local completion. */
static inline ucs_status_t uct_ep_send(uct_base_ep_t *ep, unsigned type, uint64_t imm,
                                       const void *payload, size_t length)
{
    ucs_status_t status = uct_conn_send(ep->conn, type, imm, payload, length);
    return status > UCS_OK ? UCS_OK : status;
}

/* Sends the reserved `data` on `ep`, with `key` after its `length` bytes, as a PUT to `offset`. */
static inline void uct_ep_commit_put(uct_base_ep_t *ep, char *data, size_t length, uint64_t key,
                                     uint64_t offset)
{
    memcpy(data + length, &key, sizeof(key));
    ep->conn->ops.commit(ep->conn, UCT_FRAME_PUT, offset, length + sizeof(key));
}

/* Recomputes can_send and short_limit, after a change to the state of `ep`. */
void uct_ep_update_can_send(uct_base_ep_t *ep);

/* Makes progress calls serve `ep` until its operations and pending requests are done. */
void uct_ep_schedule(uct_base_ep_t *ep);

/* Returns an operation whose `iov` is uninitialized, or logs and returns nullptr. */
uct_op_t *uct_op_create(uct_base_ep_t *ep, uct_await_t awaits, uct_completion_t *comp);
void uct_op_free(uct_op_t *op);

/* Sends or queues `op`. Returns UCS_OK if `op` is complete and freed, else UCS_INPROGRESS. */
ucs_status_t uct_op_start(uct_op_t *op);

/* Makes `op` wait for its reply and returns UCS_INPROGRESS, or frees `op` and returns an error in
 * `send_status`. */
ucs_status_t uct_op_await(uct_op_t *op, ucs_status_t send_status);

/* Dequeues and frees `op`, and reports `status` to its completion. */
void uct_op_complete(uct_op_t *op, ucs_status_t status);

/* Completes the flushes at the head of ep->awaiting whose tx_posted is at most `tx_completed`,
 * and adds their number to *count_p. Returns the next operation there, or nullptr. */
uct_op_t *uct_ep_complete_flushes(uct_base_ep_t *ep, uint64_t tx_completed, unsigned *count_p);

/* Whether all operations of `ep` are complete, and confirmed by the peer. */
bool uct_ep_is_idle(const uct_base_ep_t *ep);

/* Sends and completes the operations of `ep`. Returns the number that made progress. */
unsigned uct_ep_progress_ops(uct_base_ep_t *ep);

/* Closes the connection of `ep`, and completes all operations with `status`. */
void uct_ep_fail(uct_base_ep_t *ep, ucs_status_t status);

/* Fails `ep` with UCS_ERR_CANCELED, and frees it. */
void uct_ep_release(uct_base_ep_t *ep);

unsigned uct_iface_progress_eps(uct_base_iface_t *iface);
ucs_status_t uct_base_ep_pending_add(uct_ep_h ep, uct_pending_req_t *request, unsigned flags);
void uct_base_ep_pending_purge(uct_ep_h ep, uct_pending_purge_callback_t callback, void *arg);

/* The first delivers active messages, and passes all other frames to the second. */
uct_rx_status_t uct_ep_on_frame(uct_conn_t *conn, unsigned type, uint64_t imm, void *payload,
                                size_t length);
uct_rx_status_t uct_ep_on_other_frame(uct_base_ep_t *ep, unsigned type, uint64_t imm, void *payload,
                                      size_t length);

/* Start `op`, which has `iov` or `unpack`, as a get or a put of `length` bytes at `address` in the
 * region of `key`: with the software target, or with the NIC. They free `op` on an error. */
ucs_status_t uct_op_start_sw(uct_op_t *op, bool is_get, const uct_key_t *key, uint64_t address,
                             size_t length);
ucs_status_t uct_op_start_rdma(uct_op_t *op, bool is_get, const uct_key_t *key, uint64_t address,
                               size_t length);

/* The uct_rma_done_cb_t of RDMA operations. `arg` is a uct_op_t. */
void uct_op_on_rdma_done(void *arg, ucs_status_t status, const void *data);
