/* The optional RDMA part of a transport: the NIC accesses registered memory without the target
 * process. Such a transport sets open_domain, and rma_ops in its interfaces and connections. */
#pragma once

#include <ucs/arch/atomic.h>
#include <uct/tl/conn.h>

/* Access flags of a registration. Local reads are always allowed. */
enum : unsigned {
    UCT_ACCESS_LOCAL_WRITE = 1,
    UCT_ACCESS_REMOTE_READ = 2,
    UCT_ACCESS_REMOTE_WRITE = 4,
    UCT_ACCESS_REMOTE_ATOMIC = 8,
    UCT_ACCESS_ALL = 15
};

/* A registration of the pages that were mapped in a range at the time of mem_reg. */
typedef struct {
    uct_domain_t *domain;
    uint32_t local_key, remote_key;
    void *handle; /* private to the transport */
} uct_mr_t;

/* A protection domain of a NIC, shared by the process's interfaces on that NIC. Thread-safe. */
struct uct_domain {
    uint32_t id; /* random and nonzero. Keys are valid on connections with this peer_domain */
    /* Logs a failure at `level`, with the resource limit if one was reached. */
    ucs_status_t (*mem_reg)(uct_domain_t *domain, void *address, size_t length, unsigned access,
                            ucs_log_level_t level, uct_mr_t *mr);
    /* After the call, the NIC no longer accesses the memory. */
    void (*mem_dereg)(uct_mr_t *mr);
    /* Reverses open_domain. All memory must be deregistered first. */
    void (*close)(uct_domain_t *domain);
};

/* Called once from the event loop, in posting order, before on_disconnect and never after `close`.
 * `data` is the result of an atomic, or of a get without `mr`, and is valid during the call. */
typedef void (*uct_rma_done_cb_t)(void *arg, ucs_status_t status, const void *data);

typedef struct {
    uint64_t address;
    uint32_t remote_key;
    /* With `mr`, `buffer` is inside the registration and in use until `done`, and `length` is at
     * most max_access. Without, up to max_frame bytes pass through a bounce buffer: a put copies
     * `buffer` unless it came from ops.reserve, and a get ignores `buffer`. */
    void *buffer;
    size_t length;
    const uct_mr_t *mr;
    uct_rma_done_cb_t done; /* optional only for an atomic, and for a put without `mr` */
    void *arg;
} uct_rma_op_t;

/* Each operation returns UCS_OK once posted, or UCS_ERR_NO_RESOURCE like `send`. Operations are
 * ordered with frames, and a put is visible before any later operation or frame. A remote access
 * error disconnects `conn`. */
struct uct_rma_ops {
    ucs_status_t (*put)(uct_conn_t *conn, const uct_rma_op_t *rma_op);
    ucs_status_t (*get)(uct_conn_t *conn, const uct_rma_op_t *rma_op);
    /* On an aligned value of rma_op->length bytes. Not atomic with respect to CPU atomics. */
    ucs_status_t (*atomic)(uct_conn_t *conn, const uct_rma_op_t *rma_op, ucs_atomic_op_t op,
                           uint64_t operand, uint64_t compare);
    /* Calls `done` once all earlier operations have taken effect at the peer's NIC. */
    ucs_status_t (*flush)(uct_conn_t *conn, uct_rma_done_cb_t done, void *arg);
    /* Later operations wait for earlier gets and atomics. */
    void (*fence)(uct_conn_t *conn);
    /* Blocks until the NIC has finished the operations with this `arg`, and does not call their
     * `done`. On a timeout it disconnects `conn`. `close` does the same for all operations. */
    void (*drain)(uct_conn_t *conn, void *arg);
    /* Before `close`, which leaves the connection open until its output is delivered: makes the NIC
     * reject all further puts from the peer. A rejected put ends the connection. */
    void (*revoke_writes)(uct_conn_t *conn);

    uct_domain_t *domain;
    size_t max_access;             /* the longest put or get with `mr`, in bytes */
    size_t min_reg_length;         /* from this length, a registration is cheaper than a copy */
    unsigned atomics32, atomics64; /* a bit for each ucs_atomic_op_t */
};
