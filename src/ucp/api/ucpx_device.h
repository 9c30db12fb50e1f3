/** @file
 * Communication from inside a CUDA or HIP kernel, or from host threads, on a copy of a group's
 * context. The group needs ::UCPX_GROUP_FLAG_KERNEL. No call here enters the library.
 *
 * All threads of a team make a call together, with the same arguments, and get the same result. A
 * call's buffer is reusable on return. A **device status** is UCS_OK, UCS_ERR_INVALID_PARAM for a
 * range outside the group's windows or an unaligned word, UCS_ERR_UNREACHABLE for a rank with no
 * mapping or queue, or UCS_ERR_IO_ERROR or UCS_ERR_ENDPOINT_TIMEOUT from the NIC. */
#ifndef UCPX_DEVICE_H_
#define UCPX_DEVICE_H_

#include <ucp/api/ucpx_def.h>
#include <uct/api/mlx5_queue.h>

/** A team's barrier and broadcast state. On the host, initialize it to zero. */
typedef struct {
    uint64_t arrivals;
    uint64_t status, value;
} ucpx_device_meeting_t;

/** The threads that make a call collectively. Host threads initialize the fields themselves. */
typedef struct {
    unsigned thread, threads;
    ucpx_device_meeting_t *meeting; /**< Not needed by a single thread. */
} ucpx_device_team_t;

/** Forms a team. @return The team of the calling thread alone. */
UCPX_INLINE ucpx_device_team_t ucpx_device_thread(void)
{
    ucpx_device_team_t team = {0, 1, NULL};
    return team;
}

#if defined(__CUDACC__) || defined(__HIP__)
/** Forms a team. @return The team of all threads of the caller's block. */
static inline __attribute__((device)) ucpx_device_team_t ucpx_device_block(void)
{
    static __attribute__((shared)) ucpx_device_meeting_t meeting;
#ifdef __AMDGCN__
    unsigned x = __builtin_amdgcn_workitem_id_x(), width = __builtin_amdgcn_workgroup_size_x();
    unsigned y = __builtin_amdgcn_workitem_id_y(), height = __builtin_amdgcn_workgroup_size_y();
    unsigned z = __builtin_amdgcn_workitem_id_z(), depth = __builtin_amdgcn_workgroup_size_z();
#elif defined(__CUDA_ARCH__)
    unsigned x = threadIdx.x, y = threadIdx.y, z = threadIdx.z;
    unsigned width = blockDim.x, height = blockDim.y, depth = blockDim.z;
#else /* the compiler's pass for the host, where this never runs */
    unsigned x = 0, y = 0, z = 0, width = 1, height = 1, depth = 1;
#endif
    ucpx_device_team_t team = {(z * height + y) * width + x, width * height * depth, &meeting};
    return team;
}
#endif

/** @cond INTERNAL */

/* Orders each thread's earlier accesses before the later accesses of all threads of `team`. */
UCPX_INLINE void ucpx_device_sync_team(ucpx_device_team_t team)
{
    if (team.threads == 1)
        return;
    ucs_device_fence();
#ifdef __CUDA_ARCH__
    __syncthreads();
#elif UCS_ON_GPU
    __builtin_amdgcn_s_barrier();
    ucs_device_fence();
#else
    uint64_t end_count =
        (ucs_device_add(&team.meeting->arrivals, 1) / team.threads + 1) * team.threads;
    for (unsigned iteration = 0; ucs_device_load(&team.meeting->arrivals) < end_count; iteration++)
        ucs_device_relax(iteration);
#endif
}

/* Returns thread 0's `status` to all threads, and on success stores its `value` in `*value_p`. */
UCPX_INLINE ucs_status_t ucpx_device_broadcast(ucpx_device_team_t team, ucs_status_t status,
                                               uint64_t value, uint64_t *value_p)
{
    if (team.threads > 1) {
        if (team.thread == 0) {
            team.meeting->status = (uint64_t)status;
            team.meeting->value = value;
        }
        ucpx_device_sync_team(team);
        status = (ucs_status_t)team.meeting->status;
        value = team.meeting->value;
        ucpx_device_sync_team(team);
    }
    if (status == UCS_OK && value_p)
        *value_p = value;
    return status;
}

/* The access paths to a remote range: a mapping, a NIC queue, or both. */
typedef struct {
    ucs_status_t status;
    void *pointer;
    uct_mlx5_queue_t *queue;
    uct_mlx5_sge_t remote;
} ucpx_device_route_t;

UCPX_INLINE ucpx_device_route_t ucpx_device_get_route(const ucpx_group_context_t *context,
                                                      unsigned rank, ucpx_addr_t address,
                                                      size_t length, size_t alignment)
{
    ucpx_device_route_t route = {UCS_ERR_INVALID_PARAM, NULL, NULL, {0, 0}};
    ucpx_addr_fields_t fields = ucpx_addr_decode(address);

    if (ucpx_context_holds(context, rank, address, length) && address % alignment == 0) {
        const ucpx_rank_t *entry = ucpx_context_rank(context, rank);
        route.pointer = ucpx_context_pointer(context, rank, address, length);
        route.queue = entry->queue;
        route.remote.address = entry->remote_base[fields.window] + fields.offset;
        route.remote.key = entry->remote_key[fields.window];
        route.status = route.pointer || route.queue || !length ? UCS_OK : UCS_ERR_UNREACHABLE;
    }
    return route;
}

/* Returns the address and lkey of `buffer` if it is inside a local window, or else address 0. */
UCPX_INLINE uct_mlx5_sge_t ucpx_device_get_local_sge(const ucpx_group_context_t *context,
                                                     const void *buffer, size_t length)
{
    const ucpx_rank_t *own = ucpx_context_rank(context, context->rank);
    uct_mlx5_sge_t sge = {0, 0};

    for (int window = 0; window < UCPX_WINDOW_COUNT; window++) {
        uint64_t offset = (uintptr_t)buffer - (uintptr_t)own->base[window];
        if (offset < context->window_size[window] &&
            length <= context->window_size[window] - offset) {
            sge.address = (uintptr_t)buffer;
            sge.key = context->local_key[window];
        }
    }
    return sge;
}

/* Transfers this thread's part of `buffer`. Errors are recorded in `route.queue`. Returns nonzero
 * if the NIC may still be reading `buffer`. */
UCPX_INLINE int ucpx_device_copy_part(ucpx_device_team_t team, const ucpx_group_context_t *context,
                                      ucpx_device_route_t route, int is_put, char *buffer,
                                      size_t length)
{
    if (route.pointer || length == 0) {
        ucs_device_copy(is_put ? route.pointer : buffer, is_put ? buffer : route.pointer, length,
                        team.thread, team.threads);
        return 0;
    }

    uct_mlx5_sge_t local = {0, 0};
    if (length > UCT_MLX5_SLOT_SIZE)
        local = ucpx_device_get_local_sge(context, buffer, length);
    size_t part = local.address ? UCT_MLX5_MAX_LENGTH : UCT_MLX5_SLOT_SIZE;
    ucs_status_t status = UCS_OK;

    for (size_t offset = team.thread * part; offset < length && status == UCS_OK;
         offset += team.threads * part) {
        uct_mlx5_sge_t remote_part = {route.remote.address + offset, route.remote.key};
        uct_mlx5_sge_t local_part = {local.address ? local.address + offset : 0, local.key};
        uint32_t size = (uint32_t)(length - offset < part ? length - offset : part);
        status =
            is_put
                ? uct_mlx5_queue_write(route.queue, remote_part, local_part, buffer + offset, size)
                : uct_mlx5_queue_read(route.queue, remote_part, local_part, buffer + offset, size);
    }
    return is_put && local.address;
}

/* NIC atomics are not atomic with CPU atomics, so `word.queue`, if set, is used also for mapped
 * memory. The call then waits, or else the caller's next store could overtake the update. */
UCPX_INLINE ucs_status_t ucpx_device_update_signal(ucpx_device_route_t word, ucpx_signal_op_t op,
                                                   uint64_t value)
{
    uct_mlx5_sge_t no_sge = {0, 0};

    if (!word.queue) {
        if (op == UCPX_SIGNAL_ADD)
            ucs_device_add((uint64_t *)word.pointer, value);
        else
            ucs_device_store((uint64_t *)word.pointer, value);
        return UCS_OK;
    }
    ucs_status_t status =
        op == UCPX_SIGNAL_ADD
            ? uct_mlx5_queue_atomic(word.queue, word.remote, UCT_MLX5_OP_FADD, value, 0, NULL)
            : uct_mlx5_queue_write(word.queue, word.remote, no_sge, &value, sizeof(value));
    return status == UCS_OK && word.pointer ? uct_mlx5_queue_quiet(word.queue, word.remote)
                                            : status;
}

UCPX_INLINE ucs_status_t ucpx_device_apply_atomic(ucpx_device_route_t word, uint32_t opcode,
                                                  uint64_t operand, uint64_t compare, uint64_t *old)
{
    if (word.queue)
        return uct_mlx5_queue_atomic(word.queue, word.remote, opcode, operand, compare, old);
    *old = opcode == UCT_MLX5_OP_FADD
               ? ucs_device_add((uint64_t *)word.pointer, operand)
               : ucs_device_compare_swap((uint64_t *)word.pointer, compare, operand);
    return UCS_OK;
}

/* Performs a put or a get, and then updates the signal `word` unless that is NULL. */
UCPX_INLINE ucs_status_t ucpx_device_transfer(ucpx_device_team_t team,
                                              const ucpx_group_context_t *context,
                                              ucpx_device_route_t route, int is_put, void *buffer,
                                              size_t length, const ucpx_device_route_t *word,
                                              ucpx_signal_op_t op, uint64_t value)
{
    ucs_status_t status = route.status;
    if (status != UCS_OK)
        return status;

    ucpx_device_sync_team(team);
    int in_use = ucpx_device_copy_part(team, context, route, is_put, (char *)buffer, length);
    ucpx_device_sync_team(team);
    if (!route.queue && !word)
        return UCS_OK;

    if (team.thread == 0) {
        if (word)
            status = ucpx_device_update_signal(*word, op, value);
        if (status == UCS_OK && route.queue)
            status =
                in_use ? uct_mlx5_queue_drain(route.queue) : uct_mlx5_queue_get_status(route.queue);
    }
    return ucpx_device_broadcast(team, status, 0, NULL);
}

UCPX_INLINE ucs_status_t ucpx_device_atomic(ucpx_device_team_t team,
                                            const ucpx_group_context_t *context, unsigned rank,
                                            ucpx_addr_t address, uint32_t opcode, uint64_t operand,
                                            uint64_t compare, uint64_t *old_p)
{
    ucpx_device_route_t word = ucpx_device_get_route(context, rank, address, 8, 8);
    ucs_status_t status = word.status;
    uint64_t old = 0;

    ucpx_device_sync_team(team);
    if (status == UCS_OK && team.thread == 0)
        status = ucpx_device_apply_atomic(word, opcode, operand, compare, &old);
    return ucpx_device_broadcast(team, status, old, old_p);
}

/* Reads `context->failure` before `word`, so a signal that a rank sent before failing counts. */
UCPX_INLINE ucs_status_t ucpx_device_poll_signal(const ucpx_group_context_t *context,
                                                 ucpx_device_route_t word, ucpx_cmp_t cmp,
                                                 uint64_t value, unsigned flags, uint64_t *observed)
{
    for (unsigned iteration = 0;; iteration++) {
        ucs_status_t failure =
            iteration % 64 == 63 ? (ucs_status_t)ucs_device_load(context->failure) : UCS_OK;
        uint64_t old = *observed = ucs_device_load((const uint64_t *)word.pointer);

        if (ucpx_compare(*observed, cmp, value)) {
            ucs_status_t status =
                (flags & UCPX_WAIT_RESET)
                    ? ucpx_device_apply_atomic(word, UCT_MLX5_OP_CSWAP, 0, *observed, &old)
                    : UCS_OK;
            if (status != UCS_OK || old == *observed)
                return status;
        } else if (failure != UCS_OK) {
            return failure;
        }
        ucs_device_relax(iteration);
    }
}

/** @endcond */

/** Writes remote memory; the data arrives by the next ucpx_device_quiet(). @param team Callers.
 * @param context Group. @param rank,address Target. @param buffer,length Local bytes. @return A
 * device status. */
UCPX_INLINE ucs_status_t ucpx_device_put(ucpx_device_team_t team,
                                         const ucpx_group_context_t *context, unsigned rank,
                                         const void *buffer, size_t length, ucpx_addr_t address)
{
    return ucpx_device_transfer(team, context,
                                ucpx_device_get_route(context, rank, address, length, 1), 1,
                                (void *)buffer, length, NULL, UCPX_SIGNAL_SET, 0);
}

/** Reads remote memory; `buffer` holds the data on return.
 * @param team,context,rank,buffer,length,address As for ucpx_device_put(). @return As that call. */
UCPX_INLINE ucs_status_t ucpx_device_get(ucpx_device_team_t team,
                                         const ucpx_group_context_t *context, unsigned rank,
                                         void *buffer, size_t length, ucpx_addr_t address)
{
    return ucpx_device_transfer(team, context,
                                ucpx_device_get_route(context, rank, address, length, 1), 0, buffer,
                                length, NULL, UCPX_SIGNAL_SET, 0);
}

/** Puts data and then updates a signal. @param team,context,rank,buffer,length,address As for
 * ucpx_device_put(). @param signal,op,value As for ucpx_put_signal_nbx(). @return A device
 * status. */
UCPX_INLINE ucs_status_t ucpx_device_put_signal(ucpx_device_team_t team,
                                                const ucpx_group_context_t *context, unsigned rank,
                                                const void *buffer, size_t length,
                                                ucpx_addr_t address, ucpx_addr_t signal,
                                                ucpx_signal_op_t op, uint64_t value)
{
    ucpx_device_route_t word = ucpx_device_get_route(context, rank, signal, 8, 8);

    if (word.status != UCS_OK)
        return word.status;
    return ucpx_device_transfer(
        team, context, length ? ucpx_device_get_route(context, rank, address, length, 1) : word, 1,
        (void *)buffer, length, &word, op, value);
}

/** Adds to an aligned 64-bit word, once per team. @param team,context,rank,address As for
 * ucpx_device_put(). @param value Addend. @param old Output, or NULL. @return A device status. */
UCPX_INLINE ucs_status_t ucpx_device_fetch_add(ucpx_device_team_t team,
                                               const ucpx_group_context_t *context, unsigned rank,
                                               ucpx_addr_t address, uint64_t value, uint64_t *old)
{
    return ucpx_device_atomic(team, context, rank, address, UCT_MLX5_OP_FADD, value, 0, old);
}

/** Replaces a word conditionally. @param compare Expected value. @param value New value.
 * @param team,context,rank,address,old As for ucpx_device_fetch_add(). @return As that call. */
UCPX_INLINE ucs_status_t ucpx_device_compare_swap(ucpx_device_team_t team,
                                                  const ucpx_group_context_t *context,
                                                  unsigned rank, ucpx_addr_t address,
                                                  uint64_t compare, uint64_t value, uint64_t *old)
{
    return ucpx_device_atomic(team, context, rank, address, UCT_MLX5_OP_CSWAP, value, compare, old);
}

/** Waits for a signal. It detects a rank's failure only while a host thread progresses the group's
 * worker. @param team Callers. @param context Group. @param signal,cmp,value,value_p As for
 * ucpx_wait_until(). @param flags Bits of ::ucpx_wait_flags. @return A device status, or the failed
 * rank's endpoint error. */
UCPX_INLINE ucs_status_t ucpx_device_wait_until(ucpx_device_team_t team,
                                                const ucpx_group_context_t *context,
                                                ucpx_addr_t signal, ucpx_cmp_t cmp, uint64_t value,
                                                unsigned flags, uint64_t *value_p)
{
    ucpx_device_route_t word = ucpx_device_get_route(context, context->rank, signal, 8, 8);
    ucs_status_t status = ucpx_cmp_is_valid(cmp) ? word.status : UCS_ERR_INVALID_PARAM;
    uint64_t observed = 0;

    if (status == UCS_OK && team.thread == 0)
        status = ucpx_device_poll_signal(context, word, cmp, value, flags, &observed);
    return ucpx_device_broadcast(team, status, observed, value_p);
}

/** Orders later puts and signals to each rank after earlier ones. @param team Callers. */
UCPX_INLINE void ucpx_device_fence(ucpx_device_team_t team)
{
    if (team.threads == 1)
        ucs_device_fence(); /* a NIC queue is already ordered */
    ucpx_device_sync_team(team);
}

/** Waits until the team's earlier puts and signals have arrived. @param team Callers.
 * @param context Group. @return A device status. */
UCPX_INLINE ucs_status_t ucpx_device_quiet(ucpx_device_team_t team,
                                           const ucpx_group_context_t *context)
{
    ucs_status_t status = UCS_OK;
    int window = 0;

    ucpx_device_fence(team);
    while (window < UCPX_WINDOW_DEBUG && context->window_size[window] == 0)
        window++;
    for (unsigned rank = 0; team.thread == 0 && rank < context->ranks; rank++) {
        ucpx_device_route_t route = ucpx_device_get_route(
            context, rank, ucpx_context_start(context, (ucpx_window_t)window), 0, 1);
        ucs_status_t result =
            route.queue ? uct_mlx5_queue_quiet(route.queue, route.remote) : UCS_OK;
        status = status != UCS_OK ? status : result;
    }
    return ucpx_device_broadcast(team, status, 0, NULL);
}

#endif
