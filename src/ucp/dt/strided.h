/* The strided datatype, and copies between any two buffers whose layouts are known. */
#pragma once

#include <ucp/dt/dt_iter.h>
#include <ucs/arch/copy_2d.h>

/* The datatype holds the row length and the stride, so it needs no storage and means the same to a
 * peer. */
typedef union {
    struct {
        uint64_t kind : UCP_DATATYPE_SHIFT, row : 27, stride : 34;
    };
    ucp_datatype_t datatype;
} ucp_strided_t;

static inline bool ucp_dt_is_strided(ucp_datatype_t datatype)
{
    ucp_strided_t type = {.datatype = datatype};
    return type.kind == UCP_DATATYPE_STRIDED && type.row > 0 && type.stride >= type.row;
}

/* Returns the extent in memory of `length` packed bytes of `datatype`, which is strided, or 0 for
 * contiguous. Returns SIZE_MAX if `datatype` is invalid or `length` is not whole rows. */
size_t ucp_strided_get_span(ucp_datatype_t datatype, size_t length);

/* `datatype` is strided, or 0 for contiguous. */
void ucp_dt_iter_init_strided(ucp_dt_iter_t *iter, const void *buffer, size_t length,
                              ucp_datatype_t datatype);

/* Describes the next 1 to `max_length` bytes of a copy, advances both iterators, and returns the
 * length. Neither iterator is generic, and both have `max_length` bytes remaining. */
size_t ucp_dt_iter_next_2d(ucp_dt_iter_t *target, ucp_dt_iter_t *source, size_t max_length,
                           ucs_copy_2d_t *copy_2d);

/* Copies between two iterators in host memory, neither of which is generic. */
void ucp_dt_iter_copy_2d(ucp_dt_iter_t *target, ucp_dt_iter_t *source, size_t length);

/* Packs or unpacks `length` bytes of the strided `iter`. Does not advance iter->offset. */
void ucp_strided_copy(const ucp_dt_iter_t *iter, ucp_direction_t direction, char *packed_data,
                      size_t length);
