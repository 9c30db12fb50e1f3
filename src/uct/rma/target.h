/* The software RMA target: executes the frames of frames.h on the regions of a table.
 *
 * Each access is checked against the range and access flags of a live key. The initiator has
 * checked both unless its key is compact, so each rejection is reported as UCT_ERR_STALE_KEY.
 *
 * A write with no reply stores its error in `deferred_error`, which the caller keeps for each
 * initiator, until the next FLUSH. The caller queues the replies. */
#pragma once

#include <ucs/arch/copy.h>
#include <uct/mem/region.h>
#include <uct/rma/frames.h>

/* The contents of a RESULT frame. */
typedef struct {
    uint64_t value;
    ucs_status_t status;
} uct_rma_result_t;

/* Returns the address of `length` bytes at `offset` in the region with `key`, if the region has all
 * the flags in `access`; then call uct_region_leave with `reader`. Otherwise returns nullptr. */
static UCS_F_ALWAYS_INLINE char *uct_rma_target_enter(uct_region_reader_t *reader, uint64_t key,
                                                      uint64_t offset, size_t length,
                                                      unsigned access)
{
    const uct_region_t *region = uct_region_enter(reader, key);

    if (ucs_unlikely(!region))
        return nullptr;
    if (ucs_unlikely(offset & UCT_RMA_OFFSET_IS_ADDRESS))
        offset -= UCT_RMA_OFFSET_IS_ADDRESS + (uintptr_t)region->address;
    if (ucs_likely(length > 0 && ucs_range_contains(0, region->length, offset, length) &&
                   !(access & ~region->access)))
        return region->address + offset;
    uct_region_leave(reader);
    return nullptr;
}

/* Executes with `reader` the PUT at `offset` whose `payload` has `length` bytes, key included.
 * Returns false, having written nothing, unless it is a valid contiguous put to host memory. */
static UCS_F_ALWAYS_INLINE bool uct_rma_target_put(uct_region_reader_t *reader, uint64_t offset,
                                                   const char *payload, size_t length)
{
    if (ucs_unlikely(length < sizeof(uint64_t)))
        return false;

    size_t data_length = length - sizeof(uint64_t);
    char *target =
        uct_rma_target_enter(reader, ucs_word_read(payload + data_length, sizeof(uint64_t)), offset,
                             data_length, UCT_ACCESS_REMOTE_WRITE | UCT_ACCESS_CPU);
    if (ucs_unlikely(!target))
        return false;
    ucs_copy(target, payload, data_length);
    uct_region_leave(reader);
    return true;
}

/* Reads into `get` the GET whose `payload` has `length` bytes. Returns false if it is malformed. */
bool uct_rma_target_parse_get(const void *payload, size_t length, uct_rma_get_t *get);

/* Reads with `reader` the first bytes of the contiguous `get`, at most `max_length`, sends them on
 * `conn` in one frame with `type` and `imm`, and advances `get` past them. Returns UCS_OK,
 * UCS_ERR_NO_RESOURCE, or UCT_ERR_STALE_KEY unless it is a valid get from host memory. */
[[nodiscard]] ucs_status_t uct_rma_target_get(uct_region_reader_t *reader, uct_rma_get_t *get,
                                              size_t max_length, uct_conn_t *conn, unsigned type,
                                              uint64_t imm);

/* Executes with `reader` the ATOMIC with `imm`, whose `payload` has `length` bytes, if the region
 * has the flags in `access`. A fetching one sets *result; another that fails sets *deferred_error.
 * Returns false if the frame is malformed. */
[[nodiscard]] bool uct_rma_target_atomic(uct_region_reader_t *reader, uct_rma_atomic_imm_t imm,
                                         const void *payload, size_t length, unsigned access,
                                         uct_rma_result_t *result, ucs_status_t *deferred_error);

/* Executes a FLUSH: returns a result with *deferred_error, and resets that to UCS_OK. */
static inline uct_rma_result_t uct_rma_target_flush(ucs_status_t *deferred_error)
{
    uct_rma_result_t result = {.status = *deferred_error};
    *deferred_error = UCS_OK;
    return result;
}

/* Returns the payload size of the RESULT frame for `result`. The payload is result->status. */
static inline size_t uct_rma_get_result_size(const uct_rma_result_t *result)
{
    return result->status == UCS_OK ? 0 : sizeof(result->status);
}
