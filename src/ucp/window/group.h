/* A group: an endpoint to each rank, and a remote key for each window of each rank. */
#pragma once

#include <ucp/api/ucpx.h>
#include <ucp/rma/rma.h>
#include <uct/tl/device_queues.h>

/* After the user's windows, each rank has a control window in host memory: a ucp_control_t. */
constexpr int UCP_WINDOW_CONTROL = UCPX_WINDOW_COUNT;
constexpr int UCP_WINDOW_COUNT = UCP_WINDOW_CONTROL + 1;

typedef struct {
    uint64_t failure; /* see ucpx_group_context_t */
    struct {
        /* The number of barriers in which this round's partner has reached this round. */
        alignas(UCS_CACHE_PAIR) uint64_t barrier_count;
    } rounds[32];
    uint64_t is_leaving[]; /* by rank: 1 once that rank is in ucpx_group_destroy */
} ucp_control_t;

typedef struct {
    ucp_ep_t *ep;
    ucp_rkey_t *keys[UCP_WINDOW_COUNT];
    ucs_status_t status;      /* the error that `ep` reported, or UCS_OK */
    ucs_status_ptr_t request; /* of the collective call in progress */
    struct ucpx_group *group;
} ucp_member_t;

typedef struct ucpx_group {
    ucpx_group_context_t *context;
    ucp_worker_t *worker;
    bool is_all_mapped; /* every window is mapped, and the local ones are in host memory */
    bool is_leaving;
    uint32_t flags;
    uint64_t barrier_count;
    ucp_control_t *control;
    uct_region_t *windows[UCP_WINDOW_COUNT];

    uct_gpu_host_regs_t host_regs;
    uct_device_queues_t *queues; /* or nullptr */
    uct_mr_t window_mrs[UCPX_WINDOW_COUNT];

    ucp_member_t members[];
} ucp_group_t;

typedef struct {
    int64_t status;
    uint64_t value;
} ucp_rank_status_t;

/* The state of ucpx_group_create. Each ucp_exchange_* function is collective: it takes the local
 * `status`, and fails on every rank if that is an error on any rank. */
typedef struct {
    ucp_group_t *group;
    const ucpx_group_params_t *params;
    ucp_rank_status_t *rank_statuses; /* by rank */
} ucp_exchange_t;

/* If `value` is not nullptr, also sets *value to its maximum over all ranks. */
[[nodiscard]] ucs_status_t ucp_exchange_reduce_status(const ucp_exchange_t *exchange,
                                                      ucs_status_t status, uint64_t *value);

/* Gathers each rank's `header` followed by its `payload`, whose length may differ between ranks,
 * and calls `connect_rank` for each rank. `conn_info` is aligned to 8 bytes. */
[[nodiscard]] ucs_status_t ucp_exchange_connect(
    const ucp_exchange_t *exchange, ucs_status_t status, const void *header, size_t header_length,
    const void *payload, size_t payload_length,
    ucs_status_t (*connect_rank)(ucp_group_t *group, unsigned rank, const void *conn_info));

static inline ucpx_rank_t *ucp_group_get_rank_entry(ucp_group_t *group, unsigned rank)
{
    return (ucpx_rank_t *)(group->context + 1) + rank;
}

/* Returns the error of the first member that failed, or UCS_OK. Pairs with handle_member_error. */
static inline ucs_status_t ucp_group_get_failure(const ucp_group_t *group)
{
    return (ucs_status_t)ucs_load_acquire(&group->control->failure);
}

/* Destroys the keys of each member's first `window_count` windows. */
void ucp_group_destroy_keys(ucp_group_t *group, int window_count);

/* These validate the arguments of the public `function`, and log an error if they are invalid. */
[[nodiscard]] ucs_status_t ucp_group_check_range(const ucp_group_t *group, const char *function,
                                                 unsigned rank, ucpx_addr_t address, size_t length);
[[nodiscard]] ucs_status_t ucp_group_check_signal(const ucp_group_t *group, const char *function,
                                                  unsigned rank, ucpx_addr_t signal);
[[nodiscard]] ucs_status_t ucp_group_check_can_wait(const ucp_group_t *group, const char *function);

/* Writes `value` at `offset` in the control window of `member`. Flushes do not wait for it. */
ucs_status_ptr_t ucp_member_write_control(const ucp_member_t *member, size_t offset,
                                          uint64_t value);

/* Makes progress until *counter, in host memory, is at least `minimum`, or the group has failed. */
ucs_status_t ucp_group_wait_counter(ucp_group_t *group, uint64_t *counter, uint64_t minimum);

/* Waits until no access between this rank and any other rank is outstanding or can start. */
ucs_status_t ucp_group_leave(ucp_group_t *group);

/* Collective. The members must be connected. */
ucs_status_t ucp_group_open_device_queues(const ucp_exchange_t *exchange);
/* Waits for the operations that kernels have posted. */
ucs_status_t ucp_group_quiet_device_queues(ucp_group_t *group);
void ucp_group_close_device_queues(ucp_group_t *group);
