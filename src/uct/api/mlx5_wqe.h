/** @file
 * Internal: writes work requests (WQEs) into an mlx5 send queue. It calls no library, and compiles
 * as C, C++, CUDA and HIP for little-endian CPUs.
 *
 * The queue is a ring of 64-byte blocks. A request is a run of 16-byte segments that starts at a
 * block and may continue past the end of the ring, at its start. Begin one, add its segments in the
 * order shown, and finish it. Barriers and the doorbell are the caller's.
 *
 *     send            [dc]                   inline or data
 *     write           [dc]  remote           inline or data
 *     read            [dc]  remote           data
 *     atomic          [dc]  remote  atomic   data, of the operand's width
 *     zero-byte read  [dc]  remote           (its completion shows that earlier writes are done) */
#ifndef UCT_MLX5_WQE_H
#define UCT_MLX5_WQE_H

#include <stdint.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define UCT_MLX5_FUNCTION static inline __attribute__((host, device, always_inline))
#else
#define UCT_MLX5_FUNCTION static inline __attribute__((always_inline))
#endif

enum {
    UCT_MLX5_SEGMENT = 16,
    UCT_MLX5_BLOCK = 64,
    UCT_MLX5_INLINE_HEADER = 4
};

/** Opcodes, with their modifier in the top byte. */
enum {
    UCT_MLX5_OP_NOP = 0x00,
    UCT_MLX5_OP_WRITE = 0x08,
    UCT_MLX5_OP_WRITE_IMM = 0x09,
    UCT_MLX5_OP_SEND = 0x0a,
    UCT_MLX5_OP_SEND_IMM = 0x0b,
    UCT_MLX5_OP_READ = 0x10,
    UCT_MLX5_OP_CSWAP = 0x11,
    UCT_MLX5_OP_FADD = 0x12,
    UCT_MLX5_OP_MASKED_CSWAP32 = 0x08000014,
    UCT_MLX5_OP_MASKED_FADD32 = 0x08000015,
    UCT_MLX5_OP_MASKED_CSWAP64 = 0x09000014,
    UCT_MLX5_OP_MASKED_FADD64 = 0x09000015
};

enum {
    UCT_MLX5_SOLICITED = 0x02,
    UCT_MLX5_SIGNALLED = 0x08, /**< Generates a CQE, which also completes all earlier WQEs. */
    UCT_MLX5_FENCED = 0x80     /**< Waits for earlier reads and atomics. */
};

/** A request that is being written. */
typedef struct {
    char *ring;
    uint32_t mask;   /**< The ring's size in bytes, less one. */
    uint32_t index;  /**< Producer index of its first block. */
    uint32_t length; /**< Bytes so far. */
} uct_mlx5_wqe_t;

/** Converts to or from the NIC's byte order (big-endian). */
UCT_MLX5_FUNCTION uint32_t uct_mlx5_be32(uint32_t value)
{
#ifdef __CUDA_ARCH__
    return value << 24 | (value & 0xff00) << 8 | (value >> 8 & 0xff00) | value >> 24;
#else
    return __builtin_bswap32(value);
#endif
}

UCT_MLX5_FUNCTION uint64_t uct_mlx5_be64(uint64_t value)
{
#ifdef __CUDA_ARCH__
    return (uint64_t)uct_mlx5_be32((uint32_t)value) << 32 | uct_mlx5_be32((uint32_t)(value >> 32));
#else
    return __builtin_bswap64(value);
#endif
}

/** Packs `first` and `second` as adjacent big-endian fields. */
UCT_MLX5_FUNCTION uint64_t uct_mlx5_pair(uint32_t first, uint32_t second)
{
    return uct_mlx5_be64((uint64_t)first << 32 | second);
}

/** Returns the block count of a WQE of `length` bytes, including its control segment. */
UCT_MLX5_FUNCTION uint32_t uct_mlx5_blocks(uint32_t length)
{
    return (length + UCT_MLX5_BLOCK - 1) / UCT_MLX5_BLOCK;
}

/** Starts a request at block `index` of a ring of `blocks` blocks, a power of two. */
UCT_MLX5_FUNCTION uct_mlx5_wqe_t uct_mlx5_wqe_begin(void *ring, uint32_t blocks, uint32_t index)
{
    uct_mlx5_wqe_t wqe = {(char *)ring, blocks * UCT_MLX5_BLOCK - 1, index, UCT_MLX5_SEGMENT};
    return wqe;
}

/** Returns the address of byte `offset` of `wqe` in the ring. */
UCT_MLX5_FUNCTION char *uct_mlx5_wqe_at(const uct_mlx5_wqe_t *wqe, uint32_t offset)
{
    uint32_t block = wqe->index + offset / UCT_MLX5_BLOCK;
    return wqe->ring + (block * UCT_MLX5_BLOCK & wqe->mask) + offset % UCT_MLX5_BLOCK;
}

UCT_MLX5_FUNCTION void uct_mlx5_wqe_segment(uct_mlx5_wqe_t *wqe, uint64_t first, uint64_t second)
{
    uint64_t *segment = (uint64_t *)uct_mlx5_wqe_at(wqe, wqe->length);
    segment[0] = first;
    segment[1] = second;
    wqe->length += UCT_MLX5_SEGMENT;
}

/** Adds a DC address vector, in the short form for a single InfiniBand subnet. */
UCT_MLX5_FUNCTION void uct_mlx5_wqe_dc(uct_mlx5_wqe_t *wqe, uint64_t access_key,
                                       uint32_t target_number, uint16_t lid, uint8_t service_level)
{
    uct_mlx5_wqe_segment(wqe, uct_mlx5_be64(access_key),
                         uct_mlx5_pair(target_number, (uint32_t)service_level << 24 | lid));
}

UCT_MLX5_FUNCTION void uct_mlx5_wqe_remote(uct_mlx5_wqe_t *wqe, uint64_t address, uint32_t rkey)
{
    uct_mlx5_wqe_segment(wqe, uct_mlx5_be64(address), uct_mlx5_be32(rkey));
}

/** Adds an atomic segment; `operand` is added or stored. For UCT_MLX5_OP_FADD, `compare` is 0. */
UCT_MLX5_FUNCTION void uct_mlx5_wqe_atomic(uct_mlx5_wqe_t *wqe, uint64_t operand, uint64_t compare)
{
    uct_mlx5_wqe_segment(wqe, uct_mlx5_be64(operand), uct_mlx5_be64(compare));
}

/** Adds a masked add segment of `width` 4 or 8. No carry propagates from a bit of `boundaries`. */
UCT_MLX5_FUNCTION void uct_mlx5_wqe_masked_fadd(uct_mlx5_wqe_t *wqe, unsigned width,
                                                uint64_t operand, uint64_t boundaries)
{
    if (width == 4)
        uct_mlx5_wqe_segment(wqe, uct_mlx5_pair((uint32_t)operand, (uint32_t)boundaries), 0);
    else
        uct_mlx5_wqe_atomic(wqe, operand, boundaries);
}

/** Adds a segment that stores the bits of `swap_mask` if those of `compare_mask` are equal. */
UCT_MLX5_FUNCTION void uct_mlx5_wqe_masked_cswap(uct_mlx5_wqe_t *wqe, unsigned width, uint64_t swap,
                                                 uint64_t compare, uint64_t swap_mask,
                                                 uint64_t compare_mask)
{
    if (width == 4) {
        uct_mlx5_wqe_segment(wqe, uct_mlx5_pair((uint32_t)swap, (uint32_t)compare),
                             uct_mlx5_pair((uint32_t)swap_mask, (uint32_t)compare_mask));
    } else {
        uct_mlx5_wqe_atomic(wqe, swap, compare);
        uct_mlx5_wqe_atomic(wqe, swap_mask, compare_mask);
    }
}

/** Adds a registered buffer, unless `length` is 0, which the NIC would read as 2 GiB. */
UCT_MLX5_FUNCTION void uct_mlx5_wqe_data(uct_mlx5_wqe_t *wqe, uint64_t address, uint32_t length,
                                         uint32_t lkey)
{
    if (length)
        uct_mlx5_wqe_segment(wqe, uct_mlx5_pair(length, lkey), uct_mlx5_be64(address));
}

/** Starts an inline segment, the last of its request. uct_mlx5_wqe_append adds its bytes. */
UCT_MLX5_FUNCTION void uct_mlx5_wqe_open_inline(uct_mlx5_wqe_t *wqe, uint32_t length)
{
    *(uint32_t *)uct_mlx5_wqe_at(wqe, wqe->length) = uct_mlx5_be32(length | 0x80000000U);
    wqe->length += UCT_MLX5_INLINE_HEADER;
}

UCT_MLX5_FUNCTION void uct_mlx5_copy(char *to, const char *from, uint32_t length)
{
    if (__builtin_expect(length >= 8, 1)) {
        __builtin_memcpy(to, from, 8);
        for (uint32_t at = 8; at + 8 < length; at += 8)
            __builtin_memcpy(to + at, from + at, 8);
        __builtin_memcpy(to + length - 8, from + length - 8, 8);
    } else if (length >= 4) {
        __builtin_memcpy(to, from, 4);
        __builtin_memcpy(to + length - 4, from + length - 4, 4);
    } else if (length > 0) {
        to[0] = from[0];
        if (length > 1)
            __builtin_memcpy(to + length - 2, from + length - 2, 2);
    }
}

UCT_MLX5_FUNCTION void uct_mlx5_wqe_append(uct_mlx5_wqe_t *wqe, const void *bytes, uint32_t length)
{
    char *to = uct_mlx5_wqe_at(wqe, wqe->length);
    uint32_t space = wqe->mask + 1 - (uint32_t)(to - wqe->ring);

    if (wqe->length + length <= UCT_MLX5_BLOCK || length <= space) {
        uct_mlx5_copy(to, (const char *)bytes, length);
    } else {
        uct_mlx5_copy(to, (const char *)bytes, space);
        uct_mlx5_copy(wqe->ring, (const char *)bytes + space, length - space);
    }
    wqe->length += length;
}

/** Adds `bytes` as an inline segment, unless `length` is 0. */
UCT_MLX5_FUNCTION void uct_mlx5_wqe_inline(uct_mlx5_wqe_t *wqe, const void *bytes, uint32_t length)
{
    if (length) {
        uct_mlx5_wqe_open_inline(wqe, length);
        uct_mlx5_wqe_append(wqe, bytes, length);
    }
}

/** Writes the control segment and returns its first 8 bytes, which are the doorbell value.
 * `immediate` is in the host's byte order. The next request starts uct_mlx5_blocks(wqe->length)
 * blocks on. */
UCT_MLX5_FUNCTION uint64_t uct_mlx5_wqe_finish(const uct_mlx5_wqe_t *wqe, uint32_t opcode,
                                               uint32_t qpn, uint32_t flags, uint32_t immediate)
{
    uint64_t *control = (uint64_t *)uct_mlx5_wqe_at(wqe, 0);
    uint32_t segments = (wqe->length + UCT_MLX5_SEGMENT - 1) / UCT_MLX5_SEGMENT;
    uint64_t doorbell = uct_mlx5_pair(opcode | (wqe->index & 0xffff) << 8, qpn << 8 | segments);

    control[0] = doorbell;
    control[1] = uct_mlx5_pair(flags, immediate);
    return doorbell;
}

/** Bytes of a 64-byte completion. */
enum {
    UCT_MLX5_CQE_SYNDROME = 55, /**< Why it failed, if it did. */
    UCT_MLX5_CQE_INDEX = 60,    /**< Of the request's first block: 16 bits, big-endian. */
    UCT_MLX5_CQE_OWNER = 63     /**< Its top four bits are 0 if a request succeeded. */
};

/** Returns nonzero if the NIC has written the CQE at `position` of a queue of `entries`. */
UCT_MLX5_FUNCTION int uct_mlx5_cqe_is_new(uint8_t owner_byte, uint32_t position, uint32_t entries)
{
    return (owner_byte & 1) == !!(position & entries) && owner_byte >> 4 != 0xf;
}

#endif
