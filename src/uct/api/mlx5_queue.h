/** @file
 * Internal to ucpx_device.h: a multi-producer mlx5 send queue, for kernels and the host.
 *
 * A thread reserves a producer index, waits for its slot, writes one WQE and marks it written. The
 * thread that acquires `doorbell_lock` posts all consecutive written WQEs. No thread waits for a
 * later index or for a lock, which would deadlock threads that run in lockstep. */
#ifndef UCT_MLX5_QUEUE_H
#define UCT_MLX5_QUEUE_H

#include <ucs/arch/device.h>
#include <ucs/type/status.h>
#include <uct/api/mlx5_wqe.h>

enum {
    UCT_MLX5_SLOTS = 128,
    UCT_MLX5_SLOT_SIZE = 496,
    UCT_MLX5_MAX_INLINE = UCT_MLX5_BLOCK - 2 * UCT_MLX5_SEGMENT - UCT_MLX5_INLINE_HEADER,
    UCT_MLX5_MAX_LENGTH = 1 << 23, /**< Maximum length of one WQE, on any port. */
    UCT_MLX5_SYNDROME_RETRIES = 0x15
};

typedef struct {
    uint64_t written, released; /**< The last index in each state, plus 1. */
    /** Registered bounce buffer. */
    uint64_t bytes[UCT_MLX5_SLOT_SIZE / sizeof(uint64_t)];
} uct_mlx5_slot_t;

typedef struct uct_mlx5_queue {
    uct_mlx5_slot_t slots[UCT_MLX5_SLOTS];

    /** WQE counters. Each WQE has one block and one CQE. */
    uint64_t reserved_count, posted, completed;
    uint64_t quiet; /**< WQEs that are known to be remotely complete. */
    uint64_t doorbell_lock;
    uint64_t failure; /**< A ::ucs_status_t. After an error, the queue is unusable. */

    char *ring, *completions; /**< Each has at least UCT_MLX5_SLOTS entries. */
    uint32_t *send_dbrec, *completion_dbrec;
    uint64_t *doorbell[2]; /**< For the host, and for the GPU. */
    uint32_t blocks, entries, entry_size, qpn;
    uint32_t slot_key;
} uct_mlx5_queue_t;

/** A registered address and its key. A local `address` of 0 selects the slot's bounce buffer. */
typedef struct {
    uint64_t address;
    uint32_t key;
} uct_mlx5_sge_t;

UCS_DEVICE_FUNCTION ucs_status_t uct_mlx5_queue_get_status(const uct_mlx5_queue_t *queue)
{
    return (ucs_status_t)ucs_device_load(&queue->failure);
}

UCS_DEVICE_FUNCTION uct_mlx5_slot_t *uct_mlx5_queue_get_slot(uct_mlx5_queue_t *queue,
                                                             uint64_t index)
{
    return &queue->slots[index % UCT_MLX5_SLOTS];
}

/** Consumes the next CQE, if any. The CQE is not reused until `completed` advances, and the
 * compare-and-swap fails for a thread that read a stale count. */
UCS_DEVICE_FUNCTION void uct_mlx5_queue_poll(uct_mlx5_queue_t *queue)
{
    uint64_t next = ucs_device_load(&queue->completed);
    const volatile uint8_t *entry = (const uint8_t *)queue->completions - UCT_MLX5_BLOCK +
                                    ((next & (queue->entries - 1)) + 1) * queue->entry_size;
    uint8_t owner = entry[UCT_MLX5_CQE_OWNER];

    if (!uct_mlx5_cqe_is_new(owner, (uint32_t)next, queue->entries))
        return;
    ucs_device_fence(); /* the NIC wrote the CQE and any fetched data before `owner` */
    if (owner >> 4 == 0)
        ucs_device_compare_swap(&queue->completed, next, next + 1);
    else
        ucs_device_compare_swap(&queue->failure, UCS_OK,
                                (uint64_t)(entry[UCT_MLX5_CQE_SYNDROME] == UCT_MLX5_SYNDROME_RETRIES
                                               ? UCS_ERR_ENDPOINT_TIMEOUT
                                               : UCS_ERR_IO_ERROR));
}

/** Polls until `*counter` reaches `count`. Returns UCS_OK, or the queue's error. */
UCS_DEVICE_FUNCTION ucs_status_t uct_mlx5_queue_await(uct_mlx5_queue_t *queue,
                                                      const uint64_t *counter, uint64_t count)
{
    for (unsigned iteration = 0; ucs_device_load(counter) < count; iteration++) {
        ucs_status_t status = uct_mlx5_queue_get_status(queue);
        if (status != UCS_OK)
            return status;
        uct_mlx5_queue_poll(queue);
        ucs_device_relax(iteration);
    }
    return UCS_OK;
}

/** Reserves `*index_p` and starts `wqe`. After UCS_OK, uct_mlx5_queue_post() must follow. */
UCS_DEVICE_FUNCTION ucs_status_t uct_mlx5_queue_begin(uct_mlx5_queue_t *queue,
                                                      uct_mlx5_sge_t remote, uint64_t *index_p,
                                                      uct_mlx5_wqe_t *wqe)
{
    uint64_t index = *index_p = ucs_device_add(&queue->reserved_count, 1);
    uint64_t min_count = index < UCT_MLX5_SLOTS ? 0 : index - UCT_MLX5_SLOTS + 1;
    ucs_status_t status = uct_mlx5_queue_get_status(queue);

    if (status != UCS_OK ||
        (status = uct_mlx5_queue_await(queue, &queue->completed, min_count)) != UCS_OK ||
        (status = uct_mlx5_queue_await(queue, &uct_mlx5_queue_get_slot(queue, index)->released,
                                       min_count)) != UCS_OK)
        return status;
    *wqe = uct_mlx5_wqe_begin(queue->ring, queue->blocks, (uint32_t)index);
    uct_mlx5_wqe_remote(wqe, remote.address, remote.key);
    return UCS_OK;
}

UCS_DEVICE_FUNCTION int uct_mlx5_queue_is_written(uct_mlx5_queue_t *queue, uint64_t index)
{
    return ucs_device_load(&uct_mlx5_queue_get_slot(queue, index)->written) == index + 1;
}

/** Posts the written WQEs. The caller holds `doorbell_lock`. */
UCS_DEVICE_FUNCTION void uct_mlx5_queue_ring_doorbell(uct_mlx5_queue_t *queue)
{
    uint64_t start = ucs_device_load(&queue->posted), end = start;

    while (uct_mlx5_queue_is_written(queue, end))
        end++;
    if (end == start)
        return;

    uint64_t last =
        *(volatile uint64_t *)(queue->ring + ((end - 1) & (queue->blocks - 1)) * UCT_MLX5_BLOCK);
    *(volatile uint32_t *)queue->completion_dbrec =
        uct_mlx5_be32(ucs_device_load(&queue->completed) & 0xffffff);
    ucs_device_fence(); /* the NIC may read `send_dbrec` at once */
    *(volatile uint32_t *)queue->send_dbrec = uct_mlx5_be32(end & 0xffff);
    ucs_device_fence(); /* the NIC reads `send_dbrec` after the doorbell write */
    *(volatile uint64_t *)queue->doorbell[UCS_ON_GPU] = last;
    ucs_device_fence(); /* flushes the write-combining buffer */
    ucs_device_store(&queue->posted, end);
}

UCS_DEVICE_FUNCTION void uct_mlx5_queue_release(uct_mlx5_queue_t *queue, uint64_t index)
{
    ucs_device_store(&uct_mlx5_queue_get_slot(queue, index)->released, index + 1);
}

/** Finishes and posts `wqe`. A write is fenced, or else it could overtake an earlier atomic. */
UCS_DEVICE_FUNCTION void uct_mlx5_queue_post(uct_mlx5_queue_t *queue, uint64_t index,
                                             const uct_mlx5_wqe_t *wqe, uint32_t opcode)
{
    uct_mlx5_wqe_finish(wqe, opcode, queue->qpn,
                        UCT_MLX5_SIGNALLED | (opcode == UCT_MLX5_OP_WRITE ? UCT_MLX5_FENCED : 0),
                        0);
    ucs_device_store(&uct_mlx5_queue_get_slot(queue, index)->written, index + 1);
    for (;;) {
        ucs_device_fence(); /* pairs with itself: we see the unlock, or the holder sees our WQE */
        if (!uct_mlx5_queue_is_written(queue, ucs_device_load(&queue->posted)) ||
            ucs_device_compare_swap(&queue->doorbell_lock, 0, 1) != 0)
            return;
        uct_mlx5_queue_ring_doorbell(queue);
        ucs_device_store(&queue->doorbell_lock, 0);
    }
}

UCS_DEVICE_FUNCTION void uct_mlx5_queue_add_data(uct_mlx5_queue_t *queue, uint64_t index,
                                                 uct_mlx5_wqe_t *wqe, uct_mlx5_sge_t local,
                                                 uint32_t length)
{
    if (local.address)
        uct_mlx5_wqe_data(wqe, local.address, length, local.key);
    else
        uct_mlx5_wqe_data(wqe, (uintptr_t)uct_mlx5_queue_get_slot(queue, index)->bytes, length,
                          queue->slot_key);
}

/** Posts `wqe`, waits for its CQE, and copies `length` bytes from its slot to `target`. */
UCS_DEVICE_FUNCTION ucs_status_t uct_mlx5_queue_fetch(uct_mlx5_queue_t *queue, uint64_t index,
                                                      const uct_mlx5_wqe_t *wqe, uint32_t opcode,
                                                      void *target, size_t length)
{
    uct_mlx5_queue_post(queue, index, wqe, opcode);
    ucs_status_t status = uct_mlx5_queue_await(queue, &queue->completed, index + 1);
    if (status == UCS_OK)
        ucs_device_copy(target, uct_mlx5_queue_get_slot(queue, index)->bytes, length, 0, 1);
    uct_mlx5_queue_release(queue, index);
    return status;
}

/** Writes from `local`, which is in use until the request completes; or copies from `source`. */
UCS_DEVICE_FUNCTION ucs_status_t uct_mlx5_queue_write(uct_mlx5_queue_t *queue,
                                                      uct_mlx5_sge_t remote, uct_mlx5_sge_t local,
                                                      const void *source, uint32_t length)
{
    uct_mlx5_wqe_t wqe;
    uint64_t index;

    ucs_status_t status = uct_mlx5_queue_begin(queue, remote, &index, &wqe);
    if (status != UCS_OK)
        return status;
    if (length <= UCT_MLX5_MAX_INLINE) {
        uct_mlx5_wqe_inline(&wqe, source, length);
    } else {
        if (!local.address)
            ucs_device_copy(uct_mlx5_queue_get_slot(queue, index)->bytes, source, length, 0, 1);
        uct_mlx5_queue_add_data(queue, index, &wqe, local, length);
    }
    uct_mlx5_queue_release(queue, index);
    uct_mlx5_queue_post(queue, index, &wqe, UCT_MLX5_OP_WRITE);
    return UCS_OK;
}

/** Reads into `local`, or into `target` if `local.address` is 0, and waits for the data. */
UCS_DEVICE_FUNCTION ucs_status_t uct_mlx5_queue_read(uct_mlx5_queue_t *queue, uct_mlx5_sge_t remote,
                                                     uct_mlx5_sge_t local, void *target,
                                                     uint32_t length)
{
    uct_mlx5_wqe_t wqe;
    uint64_t index;

    ucs_status_t status = uct_mlx5_queue_begin(queue, remote, &index, &wqe);
    if (status != UCS_OK)
        return status;
    uct_mlx5_queue_add_data(queue, index, &wqe, local, length);
    return uct_mlx5_queue_fetch(queue, index, &wqe, UCT_MLX5_OP_READ, target,
                                local.address ? 0 : length);
}

/** Posts UCT_MLX5_OP_FADD or UCT_MLX5_OP_CSWAP, and waits for `*old` unless `old` is NULL. */
UCS_DEVICE_FUNCTION ucs_status_t uct_mlx5_queue_atomic(uct_mlx5_queue_t *queue,
                                                       uct_mlx5_sge_t remote, uint32_t opcode,
                                                       uint64_t operand, uint64_t compare,
                                                       uint64_t *old)
{
    uct_mlx5_sge_t slot = {0, 0};
    uct_mlx5_wqe_t wqe;
    uint64_t index;

    ucs_status_t status = uct_mlx5_queue_begin(queue, remote, &index, &wqe);
    if (status != UCS_OK)
        return status;
    uct_mlx5_wqe_atomic(&wqe, operand, compare);
    uct_mlx5_queue_add_data(queue, index, &wqe, slot, sizeof(*old));
    if (old)
        return uct_mlx5_queue_fetch(queue, index, &wqe, opcode, old, sizeof(*old));
    uct_mlx5_queue_release(queue, index);
    uct_mlx5_queue_post(queue, index, &wqe, opcode);
    return UCS_OK;
}

/** Waits until all reserved WQEs have completed, so their source buffers are reusable. */
UCS_DEVICE_FUNCTION ucs_status_t uct_mlx5_queue_drain(uct_mlx5_queue_t *queue)
{
    return uct_mlx5_queue_await(queue, &queue->completed, ucs_device_load(&queue->reserved_count));
}

/** Waits for remote completion of all reserved WQEs. A write completes when the peer's NIC has it,
 * but a zero-byte read of `remote` only when earlier writes are in memory. */
UCS_DEVICE_FUNCTION ucs_status_t uct_mlx5_queue_quiet(uct_mlx5_queue_t *queue,
                                                      uct_mlx5_sge_t remote)
{
    uct_mlx5_wqe_t wqe;
    uint64_t index, quiet = ucs_device_load(&queue->quiet);

    if (quiet == ucs_device_load(&queue->reserved_count))
        return UCS_OK;
    ucs_status_t status = uct_mlx5_queue_begin(queue, remote, &index, &wqe);
    if (status == UCS_OK &&
        (status = uct_mlx5_queue_fetch(queue, index, &wqe, UCT_MLX5_OP_READ, NULL, 0)) == UCS_OK)
        ucs_device_store(&queue->quiet, index + 1);
    return status;
}

#endif
