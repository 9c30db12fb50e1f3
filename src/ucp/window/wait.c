/* Waits for a signal in a local window. */
#include <ucp/window/group.h>
#include <ucs/debug/log.h>

/* If every signal arrives as a store, a wait polls this often before its first progress call. */
constexpr int SPIN_COUNT = 1024;

typedef struct {
    uint64_t *signal;
    ucpx_cmp_t cmp;
    uint64_t value;
    bool reset;
    uct_gpu_t *gpu; /* the GPU whose memory contains `signal`, or nullptr */
} condition_t;

/* The load pairs with apply_signal, and with the atomic of the software target. */
static UCS_F_ALWAYS_INLINE bool test_host_signal(const condition_t *condition, uint64_t *current)
{
    *current = ucs_load_acquire(condition->signal);
    return ucpx_compare(*current, condition->cmp, condition->value) &&
           (!condition->reset || __sync_bool_compare_and_swap(condition->signal, *current, 0));
}

/* Returns UCS_INPROGRESS if `condition` is false. */
static ucs_status_t test_signal(const condition_t *condition, uint64_t *current)
{
    if (!condition->gpu)
        return test_host_signal(condition, current) ? UCS_OK : UCS_INPROGRESS;

    ucs_status_t status = uct_gpu_apply_atomic(condition->gpu, UCS_ATOMIC_ADD, condition->signal,
                                               sizeof(*current), 0, 0, current);
    uint64_t old = *current;
    if (status != UCS_OK || !ucpx_compare(*current, condition->cmp, condition->value))
        return ucs_first_error(status, UCS_INPROGRESS);
    if (condition->reset)
        status = uct_gpu_apply_atomic(condition->gpu, UCS_ATOMIC_CSWAP, condition->signal,
                                      sizeof(*current), 0, *current, &old);
    return ucs_first_error(status, old == *current ? UCS_OK : UCS_INPROGRESS);
}

ucs_status_t ucp_group_check_can_wait(const ucp_group_t *group, const char *function)
{
    UCP_WORKER_LOCK_SCOPE(group->worker);
    if (!group->worker->in_progress)
        return UCS_OK;
    return ucs_fail(
        UCS_ERR_BUSY,
        "%s cannot wait inside a callback; call it after ucp_worker_progress has returned",
        function);
}

/* Reads the failure before the signal: once a failure is visible, every operation of the failed
 * member has been applied. */
static ucs_status_t progress_until(ucp_group_t *group, const condition_t *condition,
                                   uint64_t timeout, uint64_t *current)
{
    uint64_t start = timeout == UCS_TIME_NEVER ? 0 : ucs_now();

    for (;;) {
        ucp_worker_progress(group->worker);
        ucs_status_t failure = ucp_group_get_failure(group);
        ucs_status_t status = test_signal(condition, current);
        if (status != UCS_INPROGRESS)
            return status;
        if (failure != UCS_OK)
            return failure;
        if (timeout != UCS_TIME_NEVER && ucs_now() - start >= timeout)
            return UCS_ERR_TIMED_OUT;
    }
}

ucs_status_t ucp_group_wait_counter(ucp_group_t *group, uint64_t *counter, uint64_t minimum)
{
    uint64_t current;
    return progress_until(group,
                          &(condition_t){.signal = counter, .cmp = UCPX_CMP_GE, .value = minimum},
                          UCS_TIME_NEVER, &current);
}

static UCS_F_ALWAYS_INLINE condition_t make_condition(const ucp_group_t *group, ucpx_addr_t signal,
                                                      ucpx_cmp_t cmp, uint64_t value,
                                                      const ucpx_wait_params_t *params)
{
    return (condition_t){
        .signal =
            ucpx_context_pointer(group->context, group->context->rank, signal, sizeof(uint64_t)),
        .cmp = cmp,
        .value = value,
        .reset = params &&
                 (UCS_FIELD_OR(params, UCPX_WAIT_PARAM_FIELD_FLAGS, flags, 0) & UCPX_WAIT_RESET)};
}

static UCS_F_NOINLINE ucs_status_t wait_slow(ucp_group_t *group, ucpx_addr_t signal, ucpx_cmp_t cmp,
                                             uint64_t value, const ucpx_wait_params_t *params,
                                             uint64_t *value_p)
{
    const char *function = "ucpx_wait_until";
    condition_t condition = make_condition(group, signal, cmp, value, params);
    uint64_t timeout =
        params ? UCS_FIELD_OR(params, UCPX_WAIT_PARAM_FIELD_TIMEOUT, timeout_ns, UCS_TIME_NEVER)
               : UCS_TIME_NEVER;
    uint64_t current;

    ucs_status_t status = ucp_group_check_signal(group, function, group->context->rank, signal);
    if (status != UCS_OK)
        return status;
    if (!ucpx_cmp_is_valid(cmp))
        return ucs_fail(UCS_ERR_INVALID_PARAM, "%s: `cmp` %u is not a UCPX_CMP_* value", function,
                        cmp);

    condition.gpu = group->windows[ucpx_addr_decode(signal).window]->gpu;
    if ((status = test_signal(&condition, &current)) == UCS_INPROGRESS &&
        (!timeout || (status = ucp_group_check_can_wait(group, function)) == UCS_OK))
        status = progress_until(group, &condition, timeout, &current);
    if (status == UCS_OK && value_p)
        *value_p = current;
    return status;
}

ucs_status_t ucpx_wait_until(ucpx_group_h group, ucpx_addr_t signal, ucpx_cmp_t cmp, uint64_t value,
                             const ucpx_wait_params_t *params, uint64_t *value_p)
{
    condition_t condition = make_condition(group, signal, cmp, value, params);
    bool can_spin = group->is_all_mapped && condition.signal && signal % sizeof(uint64_t) == 0 &&
                    ucpx_cmp_is_valid(cmp) &&
                    !(params && (params->field_mask & UCPX_WAIT_PARAM_FIELD_TIMEOUT));
    uint64_t current;

    for (int spin_count = can_spin ? SPIN_COUNT : 0; spin_count > 0; spin_count--) {
        if (test_host_signal(&condition, &current)) {
            if (value_p)
                *value_p = current;
            return UCS_OK;
        }
    }
    return wait_slow(group, signal, cmp, value, params, value_p);
}
