/* A worker, an endpoint and two mapped buffers, for the UCP tests.
 *
 * The tests use only public calls that UCX has had since 1.13, so that one program measures any
 * libucp. A test that needs a ucpx_* call declares it with `#pragma weak`. */
#ifndef UCP_PERF_CONTEXT_H
#define UCP_PERF_CONTEXT_H

#include <tools/perf/perf_test.h>
#include <ucp/api/ucp.h>

/* The requests in flight, oldest first. */
typedef struct {
    void **requests;
    size_t first, count, capacity;
} perf_window_t;

typedef struct {
    ucp_request_param_t param; /* the datatype or the memory handle */
    size_t count;              /* datatype elements in a message */
    ucp_dt_iov_t *iov;         /* `count` entries for each slot, or NULL */
    ucp_mem_h memh;
    uint64_t remote_address; /* of the peer's buffer for this direction */
    ucp_rkey_h rkey;
    perf_window_t window;
} perf_ucp_side_t;

typedef struct {
    perf_context_t base;
    ucp_context_h context;
    bool owns_context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    int efd; /* -1 unless -E sleep is set */
    perf_ucp_side_t sides[PERF_BUFFER_COUNT];
    void *header;            /* of active messages */
    size_t am_started_count; /* handler calls in the current slice */
} perf_ucp_context_t;

extern const perf_api_t perf_ucp_api;
extern const perf_test_t perf_ucp_tests[], perf_ucpx_tests[];

/* The functions that ucpx_tests.c shares with the UCP tests. */
void perf_ucp_open(perf_context_t *perf_context, const perf_context_t *first);
unsigned perf_ucp_progress(void *perf_context);
void perf_ucp_finish(perf_context_t *perf_context);
void perf_ucp_disconnect(perf_context_t *perf_context);
void perf_ucp_close(perf_context_t *perf_context);
void perf_ucp_tag_send(perf_context_t *perf_context);
void perf_ucp_tag_receive(perf_context_t *perf_context);

#define PERF_UCP_COMMON_OPS                                              \
    .name = "UCP", .open = perf_ucp_open, .progress = perf_ucp_progress, \
    .finish = perf_ucp_finish, .close = perf_ucp_close

static inline perf_ucp_context_t *perf_to_ucp(perf_context_t *perf_context)
{
    return (perf_ucp_context_t *)perf_context;
}

/* Returns the `buffer` argument of a UCP call for `message`. */
static inline void *perf_ucp_get_buffer(perf_ucp_context_t *ucp, perf_direction_t direction,
                                        size_t message)
{
    const perf_ucp_side_t *side = &ucp->sides[direction];

    if (side->iov)
        return side->iov + (message & ucp->base.slot_mask) * side->count;
    return perf_get_slot(&ucp->base, direction, message);
}

void perf_ucp_sleep(perf_ucp_context_t *ucp);

/* One iteration of a wait loop. */
static inline void perf_ucp_wait(perf_ucp_context_t *ucp, unsigned spin_count)
{
    if (!ucp_worker_progress(ucp->worker) && ucp->efd >= 0)
        perf_ucp_sleep(ucp);
    perf_peer_check_liveness(ucp->base.peer, spin_count);
}

/* Waits for `request` and frees it. On an error, exits with a message that names `call`. */
void perf_ucp_complete_request(perf_ucp_context_t *ucp, ucs_status_ptr_t request, const char *call);

void perf_ucp_complete_oldest(perf_ucp_context_t *ucp, perf_window_t *window);

/* Waits for a free entry in the window of `direction`, and returns that direction's state. */
static inline perf_ucp_side_t *perf_ucp_reserve_window(perf_context_t *perf_context,
                                                       perf_direction_t direction)
{
    perf_ucp_side_t *side = &perf_to_ucp(perf_context)->sides[direction];

    if (side->window.count == side->window.capacity)
        perf_ucp_complete_oldest(perf_to_ucp(perf_context), &side->window);
    return side;
}

static inline void perf_ucp_track_request(perf_window_t *window, ucs_status_ptr_t request,
                                          const char *call)
{
    if (!request)
        return;
    if (UCS_PTR_IS_ERR(request))
        tool_check_status(UCS_PTR_STATUS(request), call);

    size_t end = window->first + window->count++;
    window->requests[end < window->capacity ? end : end - window->capacity] = request;
}

constexpr ucp_tag_t PERF_TAG_DATA = 2;
constexpr ucp_tag_t PERF_TAG_DONE = 1;
constexpr unsigned PERF_AM_ID = 0;

ucs_status_t perf_ucp_handle_am(void *arg, const void *header, size_t header_length, void *data,
                                size_t length, const ucp_am_recv_param_t *param);

#endif
