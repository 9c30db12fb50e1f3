/* The datatype iterator: a position in a buffer of any datatype. It only moves forward. */
#pragma once

#include <ucp/api/ucp.h>
#include <uct/mem/memtype.h>

#include <stdckdint.h>

/* The layout of a buffer, in any type of memory. */
typedef enum {
    UCP_DT_ITER_CONTIG,
    UCP_DT_ITER_IOV,
    UCP_DT_ITER_STRIDED,
    UCP_DT_ITER_GENERIC
} ucp_dt_iter_kind_t;

typedef enum {
    UCP_PACK,
    UCP_UNPACK
} ucp_direction_t;

typedef struct {
    union {
        char *buffer;
        const ucp_dt_iov_t *segment; /* at `offset` */
        void *state;                 /* of a generic datatype, or for GPU memory of dt_staging.c */
    };
    size_t length, offset; /* in packed bytes */
    ucp_dt_iter_kind_t kind;
    ucs_memory_type_t memory_type; /* adjacent to `kind`, so that one instruction tests both */
    union {
        ucp_mem_h memh; /* of a contiguous buffer, with UCP_REQUEST_HAS_MEMH */
        size_t segment_offset;
        struct {
            size_t row, stride;
        } strided;
        struct { /* copied, because the type may be destroyed first */
            union {
                size_t (*pack)(void *state, size_t offset, void *dest, size_t max_length);
                ucs_status_t (*unpack)(void *state, size_t offset, const void *src, size_t length);
            };
            void (*finish)(void *state);
        } generic;
    };
} ucp_dt_iter_t;

static inline bool ucp_dt_iter_is_on_gpu(const ucp_dt_iter_t *iter)
{
    return iter->memory_type != UCS_MEMORY_TYPE_HOST;
}

static inline ucs_memory_type_t ucp_dt_iter_get_memory_type(const ucp_dt_iter_t *iter)
{
    return iter->memory_type;
}

/* Whether the buffer is contiguous host memory, which protocols may address as iter->buffer. */
static inline bool ucp_dt_iter_is_host_contig(const ucp_dt_iter_t *iter)
{
    return iter->kind == UCP_DT_ITER_CONTIG && !ucp_dt_iter_is_on_gpu(iter);
}

static inline bool ucp_dt_is_contig(ucp_datatype_t datatype)
{
    return (datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_CONTIG;
}

static inline size_t ucp_dt_get_element_size(ucp_datatype_t datatype)
{
    return ucp_dt_is_contig(datatype) ? datatype >> UCP_DATATYPE_SHIFT : 1;
}

static inline ucp_datatype_t ucp_dt_from_param(const ucp_request_param_t *param)
{
    return (param->op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE) ? param->datatype
                                                              : ucp_dt_make_contig(1);
}

static inline ucs_memory_type_t ucp_dt_get_memory_type(const ucp_request_param_t *param)
{
    return (param->op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE) ? param->memory_type
                                                                 : UCS_MEMORY_TYPE_UNKNOWN;
}

/* Whether the operation's buffers are host memory without a query of a GPU driver. `attrs` is
 * param->op_attr_mask. */
static UCS_F_ALWAYS_INLINE bool ucp_dt_is_known_host(const ucp_request_param_t *param,
                                                     uint32_t attrs)
{
    return (attrs & UCP_OP_ATTR_FIELD_MEMORY_TYPE) ? param->memory_type == UCS_MEMORY_TYPE_HOST
                                                   : !uct_gpu_has_driver();
}

/* Whether the buffer is contiguous host memory and `attrs`, which is param->op_attr_mask, has none
 * of `slow_path_attrs`. Converts *count to bytes if so. */
static UCS_F_ALWAYS_INLINE bool ucp_dt_is_contig_host(const ucp_request_param_t *param,
                                                      uint32_t attrs, uint32_t slow_path_attrs,
                                                      size_t *count)
{
    size_t bytes;

    if (ucs_likely(!(attrs & (slow_path_attrs | UCP_OP_ATTR_FIELD_DATATYPE |
                              UCP_OP_ATTR_FIELD_MEMORY_TYPE))))
        return ucs_likely(!uct_gpu_has_driver());
    if ((attrs & slow_path_attrs) || !ucp_dt_is_known_host(param, attrs))
        return false;
    if (!(attrs & UCP_OP_ATTR_FIELD_DATATYPE))
        return true;
    if (!ucp_dt_is_contig(param->datatype) ||
        ckd_mul(&bytes, *count, param->datatype >> UCP_DATATYPE_SHIFT))
        return false;
    *count = bytes;
    return true;
}

static inline void ucp_dt_iter_init_contig(ucp_dt_iter_t *iter, const void *buffer, size_t length)
{
    iter->buffer = (char *)buffer;
    iter->length = length;
    iter->offset = 0;
    iter->kind = UCP_DT_ITER_CONTIG;
    iter->memory_type = UCS_MEMORY_TYPE_HOST;
}

/* Logs an invalid datatype or memory type. On success, ucp_dt_iter_finish must follow. */
[[nodiscard]] ucs_status_t ucp_dt_iter_init(ucp_dt_iter_t *iter, ucp_direction_t direction,
                                            const void *buffer, size_t count,
                                            const ucp_request_param_t *param);

/* Validates the memory type in `param`. `unknown_type` is the context's `unknown_mem_type`. */
static inline ucs_status_t ucp_dt_check_memory_type(const ucp_request_param_t *param,
                                                    ucs_memory_type_t unknown_type)
{
    ucs_memory_type_t type = ucp_dt_get_memory_type(param);
    return type == unknown_type ? UCS_OK : uct_gpu_check_mem_type(type);
}

/* ucp_dt_check_memory_type and ucp_dt_iter_init, with no call for contiguous host memory. */
static UCS_F_ALWAYS_INLINE ucs_status_t ucp_dt_iter_start(ucp_dt_iter_t *iter,
                                                          ucp_direction_t direction,
                                                          const void *buffer, size_t count,
                                                          const ucp_request_param_t *param,
                                                          ucs_memory_type_t unknown_type)
{
    if (!ucp_dt_is_contig_host(param, param->op_attr_mask, 0, &count)) {
        ucs_status_t status = ucp_dt_check_memory_type(param, unknown_type);
        return status == UCS_OK ? ucp_dt_iter_init(iter, direction, buffer, count, param) : status;
    }
    ucp_dt_iter_init_contig(iter, buffer, count);
    return UCS_OK;
}

ucs_status_t ucp_dt_iter_release_state(ucp_dt_iter_t *iter);

/* Releases `iter`. Fails if the last copy of unpacked data to a GPU fails. */
static inline ucs_status_t ucp_dt_iter_finish(ucp_dt_iter_t *iter)
{
    return iter->kind == UCP_DT_ITER_GENERIC || ucp_dt_iter_is_on_gpu(iter)
               ? ucp_dt_iter_release_state(iter)
               : UCS_OK;
}

static inline size_t ucp_dt_iter_get_remaining(const ucp_dt_iter_t *iter)
{
    return iter->length - iter->offset;
}

/* Packs all remaining bytes if they fit `max_length`, and otherwise 1 to `max_length` bytes. */
[[nodiscard]] ucs_status_t ucp_dt_iter_pack(ucp_dt_iter_t *iter, void *target, size_t max_length,
                                            size_t *length_p);

/* `length` is at most the remaining length. The offset advances even on an error. */
[[nodiscard]] ucs_status_t ucp_dt_iter_unpack(ucp_dt_iter_t *iter, const void *source,
                                              size_t length);

/* Copies the remaining bytes of `source` to `target`, which has at least as many remaining. */
[[nodiscard]] ucs_status_t ucp_dt_iter_copy(ucp_dt_iter_t *target, ucp_dt_iter_t *source);
