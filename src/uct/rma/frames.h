/* The frame layouts of software RMA. UCP and UCT each number the frame types themselves.
 *
 *   type    imm                    payload
 *   PUT     offset in the region   data, then the key
 *   GET     the initiator's id     uct_rma_get_t
 *   ATOMIC  uct_rma_atomic_imm_t   uct_rma_atomic_t
 *   FLUSH   0                      none
 *   RESULT  the fetched value      none, or an error status in one byte
 *
 * The target sends one RESULT for each FLUSH and each fetching ATOMIC, in their order. */
#pragma once

#include <ucs/arch/atomic.h>

/* In an offset: the other bits are an address, because a compact key has no base address. */
constexpr uint64_t UCT_RMA_OFFSET_IS_ADDRESS = UCS_BIT(55);

/* In the imm of a PUT: a uct_rma_strided_put_t follows the data, instead of the key alone. */
constexpr uint64_t UCT_RMA_PUT_STRIDED = UCS_BIT(63);

typedef struct {
    uint64_t datatype, key;
} uct_rma_strided_put_t;

/* A range of a region. The target also describes the range of a PUT with it. */
typedef struct {
    uint64_t key, offset, length;
    uint64_t datatype; /* sent only if the remote buffer is strided */
} uct_rma_get_t;

typedef union {
    struct {
        uint64_t op : 6, is_64bit : 1, fetch : 1, offset : 56; /* op is a ucs_atomic_op_t */
    };
    uint64_t imm;
} uct_rma_atomic_imm_t;

typedef struct {
    uint64_t key, operand;
    uint64_t compare; /* sent only for UCS_ATOMIC_CSWAP */
} uct_rma_atomic_t;

/* Follows the data of a put with signal. With no data, the signal is for the preceding put. */
typedef struct {
    uint64_t put_key;
    uct_rma_atomic_imm_t imm;
    uint64_t key, operand;
} uct_rma_put_signal_t;

static_assert(sizeof(uct_rma_strided_put_t) == 16 && sizeof(uct_rma_get_t) == 32 &&
              sizeof(uct_rma_atomic_imm_t) == 8 && sizeof(uct_rma_atomic_t) == 24 &&
              sizeof(uct_rma_put_signal_t) == 32);

/* Returns the payload size of a GET for `datatype`, which is 0 for a contiguous buffer. */
static inline size_t uct_rma_get_request_size(uint64_t datatype)
{
    return datatype ? sizeof(uct_rma_get_t) : offsetof(uct_rma_get_t, datatype);
}

/* Returns the operand width, in bytes, of the ATOMIC with `imm`. */
static inline size_t uct_rma_get_atomic_width(uct_rma_atomic_imm_t imm)
{
    return imm.is_64bit ? sizeof(uint64_t) : sizeof(uint32_t);
}

/* Returns the payload size of the ATOMIC with `imm`. */
static inline size_t uct_rma_get_atomic_size(uct_rma_atomic_imm_t imm)
{
    return imm.op == UCS_ATOMIC_CSWAP ? sizeof(uct_rma_atomic_t)
                                      : offsetof(uct_rma_atomic_t, compare);
}
