/* An interface, an endpoint and two registered buffers, for the tests of UCT. */
#ifndef UCT_PERF_CONTEXT_H
#define UCT_PERF_CONTEXT_H

#include <tools/common/tool_device.h>
#include <tools/perf/perf_test.h>

/* The values of perf_test_t::needs. */
typedef enum {
    PERF_UCT_AM,
    PERF_UCT_PUT,
    PERF_UCT_GET,
    PERF_UCT_ATOMIC
} perf_uct_kind_t;

enum {
    PERF_UCT_ID_DATA,
    PERF_UCT_ID_ACK /* the header is the number of acknowledged messages */
};

typedef struct {
    uct_allocated_memory_t memory;
    uct_iov_t *iov;          /* `iov_count` entries for each slot */
    uint64_t remote_address; /* of the peer's buffer for this direction */
    uct_rkey_bundle_t key;
} perf_uct_side_t;

typedef struct {
    perf_context_t base;
    tool_device_t device;
    tool_iface_t iface;
    uct_ep_h ep;
    perf_layout_t layout;
    size_t iov_count, header_size;
    perf_uct_side_t sides[PERF_BUFFER_COUNT];
    uct_completion_t in_flight; /* `count` is 1 + the operations in flight, so never 0 */
    uint64_t unacked_count;     /* sent messages that the peer has not acknowledged */
    uint64_t pending_ack_count; /* received messages that are not yet acknowledged */
} perf_uct_context_t;

extern const perf_api_t perf_uct_api;
extern const perf_test_t perf_uct_tests[];

static inline perf_uct_context_t *perf_to_uct(perf_context_t *perf_context)
{
    return (perf_uct_context_t *)perf_context;
}

/* One iteration of a wait loop. */
static inline void perf_uct_wait(perf_uct_context_t *uct, unsigned spin_count)
{
    uct_worker_progress(uct->iface.worker);
    perf_peer_check_liveness(uct->base.peer, spin_count);
}

void perf_uct_send_ack(perf_uct_context_t *uct);

#endif
