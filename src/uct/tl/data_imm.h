/* The `imm` of a UCT_FRAME_DATA. Bits 22 to 62 hold the position of the frame's first byte, modulo
 * 2^41. The other bits belong to the transport's user. */
#pragma once

#include <ucs/sys/base.h>

constexpr unsigned UCT_DATA_POSITION_SHIFT = 22;
constexpr uint64_t UCT_DATA_POSITION_MASK = UCS_MASK(41) << UCT_DATA_POSITION_SHIFT;

/* Returns the `imm` of the bytes that start `length` bytes into a UCT_FRAME_DATA with `imm`. A
 * transport that splits such a frame gives each part its own `imm`. */
static inline uint64_t uct_data_imm_advance(uint64_t imm, size_t length)
{
    return (imm & ~UCT_DATA_POSITION_MASK) |
           ((imm + (length << UCT_DATA_POSITION_SHIFT)) & UCT_DATA_POSITION_MASK);
}

/* Returns the number of bytes from the position in `base` forward to the position in `imm`. */
static inline size_t uct_data_imm_get_offset(uint64_t imm, uint64_t base)
{
    return (((imm & UCT_DATA_POSITION_MASK) - (base & UCT_DATA_POSITION_MASK)) &
            UCT_DATA_POSITION_MASK) >>
           UCT_DATA_POSITION_SHIFT;
}
