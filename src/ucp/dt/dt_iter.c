#include <ucp/dt/dt_iter.h>
#include <ucp/dt/dt_staging.h>
#include <ucp/dt/strided.h>
#include <ucs/arch/copy.h>
#include <ucs/debug/assert.h>
#include <ucs/debug/log.h>
#include <ucs/profile/profile.h>

#include <stdlib.h>

constexpr size_t MAX_GATHER_SEGMENT = 2 * UCS_KIB;
constexpr size_t MIN_GATHER = 4 * UCS_KIB;

/* A generic datatype is the address of this struct, with the class in its low bits. */
typedef struct {
    ucp_generic_dt_ops_t ops;
    void *context;
} generic_type_t;

static generic_type_t *get_generic_type(ucp_datatype_t datatype)
{
    return (generic_type_t *)(uintptr_t)(datatype & ~(ucp_datatype_t)UCP_DATATYPE_CLASS_MASK);
}

static bool is_generic(ucp_datatype_t datatype)
{
    return (datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC &&
           get_generic_type(datatype);
}

static ucs_status_t fail_overflow(size_t count)
{
    return ucs_fail(UCS_ERR_INVALID_PARAM,
                    "count %zu of this datatype is more than 2^64 bytes; check the count", count);
}

static ucs_status_t init_iov(ucp_dt_iter_t *iter, const ucp_dt_iov_t *iov, size_t count)
{
    unsigned __int128 length = 0;

#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++)
        length += iov[i].length;
    if (length > SIZE_MAX)
        return fail_overflow(count);
    ucp_dt_iter_init_contig(iter, count == 1 ? iov->buffer : nullptr, (size_t)length);
    if (count != 1) {
        iter->kind = UCP_DT_ITER_IOV;
        iter->segment = iov;
        iter->segment_offset = 0;
    }
    return UCS_OK;
}

static ucs_status_t init_generic(ucp_dt_iter_t *iter, ucp_direction_t direction,
                                 const generic_type_t *type, const void *buffer, size_t count)
{
    const ucp_generic_dt_ops_t *ops = &type->ops;

    if (direction == UCP_PACK ? !ops->start_pack || !ops->pack : !ops->start_unpack || !ops->unpack)
        return ucs_fail(
            UCS_ERR_INVALID_PARAM,
            "this generic datatype lacks the callbacks to %s; give them to ucp_dt_create_generic",
            direction == UCP_PACK ? "pack" : "unpack");

    iter->kind = UCP_DT_ITER_GENERIC;
    iter->memory_type = UCS_MEMORY_TYPE_HOST;
    iter->offset = 0;
    iter->generic.finish = ops->finish;
    if (direction == UCP_PACK) {
        iter->generic.pack = ops->pack;
        iter->state = ops->start_pack(type->context, buffer, count);
    } else {
        iter->generic.unpack = ops->unpack;
        iter->state = ops->start_unpack(type->context, (void *)buffer, count);
    }
    iter->length = ops->packed_size(iter->state);
    return UCS_OK;
}

static UCS_F_ALWAYS_INLINE ucs_status_t init_layout(ucp_dt_iter_t *iter, ucp_direction_t direction,
                                                    const void *buffer, size_t count,
                                                    ucp_datatype_t datatype)
{
    size_t length;

    if (ucp_dt_is_contig(datatype)) {
        if (ckd_mul(&length, count, ucp_dt_get_element_size(datatype)))
            return fail_overflow(count);
        ucp_dt_iter_init_contig(iter, buffer, length);
        return UCS_OK;
    }
    if (datatype == ucp_dt_make_iov())
        return init_iov(iter, buffer, count);
    if (ucp_dt_is_strided(datatype)) {
        ucp_strided_t type = {.datatype = datatype};
        if (ckd_mul(&length, count, (size_t)type.stride))
            return fail_overflow(count);
        ucp_dt_iter_init_strided(iter, buffer, count * type.row, datatype);
        return UCS_OK;
    }
    if (is_generic(datatype))
        return init_generic(iter, direction, get_generic_type(datatype), buffer, count);
    return ucs_fail(
        UCS_ERR_INVALID_PARAM,
        "0x%lx is not a supported datatype; use a contiguous, IOV, strided or generic one",
        datatype);
}

ucs_status_t ucp_dt_iter_init(ucp_dt_iter_t *iter, ucp_direction_t direction, const void *buffer,
                              size_t count, const ucp_request_param_t *param)
{
    ucs_memory_type_t type = ucp_dt_get_memory_type(param);
    ucs_status_t status = init_layout(iter, direction, buffer, count, ucp_dt_from_param(param));

    return status == UCS_OK && uct_gpu_needs_detection(type) ? ucp_gpu_detect(iter) : status;
}

ucs_status_t ucp_dt_iter_release_state(ucp_dt_iter_t *iter)
{
    ucs_status_t status = ucp_dt_iter_is_on_gpu(iter) ? ucp_gpu_finish(iter) : UCS_OK;

    if (iter->kind == UCP_DT_ITER_GENERIC)
        iter->generic.finish(iter->state);
    iter->kind = UCP_DT_ITER_CONTIG;
    iter->memory_type = UCS_MEMORY_TYPE_HOST;
    return status;
}

static UCS_F_ALWAYS_INLINE void copy_segment(ucp_direction_t direction, char *packed, char *address,
                                             size_t length)
{
    ucs_copy_fragment(direction == UCP_PACK ? packed : address,
                      direction == UCP_PACK ? address : packed, length);
}

static UCS_F_ALWAYS_INLINE void copy_iov(ucp_dt_iter_t *iter, ucp_direction_t direction,
                                         char *packed, size_t length)
{
    const ucp_dt_iov_t *segment = iter->segment;
    size_t offset = iter->segment_offset;

    if (length == 0)
        return;
    if (direction == UCP_UNPACK && length >= UCS_KIB / 2) /* overlaps the cache misses */
        ucs_prefetch_range(packed, ucs_min(length, UCS_KIB));
    char *address = (char *)segment->buffer + offset;
    for (size_t part_length = segment->length - offset; part_length < length;) {
        ucp_dt_iov_t next = *++segment; /* loaded first, so that it does not wait for the stores */
        copy_segment(direction, packed, address, part_length);
        packed += part_length;
        length -= part_length;
        address = next.buffer;
        part_length = next.length;
    }
    copy_segment(direction, packed, address, length);
    iter->segment = segment;
    iter->segment_offset = address + length - (char *)segment->buffer;
}

/* Calls `pack` again only if all remaining bytes fit, because otherwise it may be out of space. */
static ucs_status_t pack_generic(const ucp_dt_iter_t *iter, char *target, size_t *length)
{
    size_t packed = 0;

    do {
        size_t part_length = iter->generic.pack(iter->state, iter->offset + packed, target + packed,
                                                *length - packed);
        if (part_length == 0 || part_length > *length - packed) {
            return ucs_fail(UCS_ERR_INVALID_PARAM,
                            "a generic datatype packed %zu bytes with max_length %zu; its pack and "
                            "packed_size must agree",
                            part_length, *length - packed);
        }
        packed += part_length;
    } while (packed < *length && *length == ucp_dt_iter_get_remaining(iter));
    *length = packed;
    return UCS_OK;
}

static void pack_segments(ucp_dt_iter_t *iter, char *target, size_t length)
{
    if (iter->kind == UCP_DT_ITER_IOV)
        copy_iov(iter, UCP_PACK, target, length);
    else
        ucp_strided_copy(iter, UCP_PACK, target, length);
    iter->offset += length;
}

/* `target` is often a ring that another CPU has just read. Short stores wait for each of its cache
 * lines, while a long memcpy replaces whole lines, so short segments are gathered on the stack. */
static UCS_F_NOINLINE void pack_gathered(ucp_dt_iter_t *iter, char *target, size_t length)
{
    alignas(UCS_CACHE_LINE) char gathered[2 * MIN_GATHER];

    while (length >= MIN_GATHER && ucs_copy_should_gather() &&
           (iter->kind == UCP_DT_ITER_IOV ? iter->segment->length : iter->strided.row) <=
               MAX_GATHER_SEGMENT) {
        size_t part_length = ucs_min(length, sizeof(gathered));
        pack_segments(iter, gathered, part_length);
        memcpy(target, gathered, part_length);
        target += part_length;
        length -= part_length;
    }
    pack_segments(iter, target, length);
}

ucs_status_t ucp_dt_iter_pack(ucp_dt_iter_t *iter, void *target, size_t max_length,
                              size_t *length_p)
{
    uint64_t start = ucs_profile_begin();
    size_t length = ucs_min(max_length, ucp_dt_iter_get_remaining(iter));
    ucs_status_t status = UCS_OK;
    size_t offset = iter->offset;

    if (ucp_dt_iter_is_on_gpu(iter))
        status = ucp_gpu_pack(iter, target, length);
    else if (iter->kind == UCP_DT_ITER_IOV || iter->kind == UCP_DT_ITER_STRIDED)
        (length < MIN_GATHER ? pack_segments : pack_gathered)(iter, target, length);
    else if (length > 0 && iter->kind == UCP_DT_ITER_GENERIC)
        status = pack_generic(iter, target, &length);
    else if (length > 0)
        ucs_copy(target, iter->buffer + iter->offset, length);
    iter->offset = offset + length;
    *length_p = length;
    ucs_profile_end(iter->kind == UCP_DT_ITER_GENERIC ? "pack_callback" : "pack_copy", start,
                    length);
    return status;
}

ucs_status_t ucp_dt_iter_unpack(ucp_dt_iter_t *iter, const void *source, size_t length)
{
    uint64_t start = ucs_profile_begin();
    ucs_status_t status = UCS_OK;

    ucs_assert(length <= ucp_dt_iter_get_remaining(iter));
    if (ucp_dt_iter_is_on_gpu(iter))
        status = ucp_gpu_unpack(iter, source, length);
    else if (iter->kind == UCP_DT_ITER_IOV)
        copy_iov(iter, UCP_UNPACK, (char *)source, length);
    else if (iter->kind == UCP_DT_ITER_STRIDED)
        ucp_strided_copy(iter, UCP_UNPACK, (char *)source, length);
    else if (length > 0 && iter->kind == UCP_DT_ITER_GENERIC)
        status = iter->generic.unpack(iter->state, iter->offset, source, length);
    else if (length > 0)
        ucs_copy(iter->buffer + iter->offset, source, length);
    iter->offset += length;
    ucs_profile_end(iter->kind == UCP_DT_ITER_GENERIC ? "unpack_callback" : "unpack_copy", start,
                    length);
    return UCS_STATUS_IS_ERR(status) ? status : UCS_OK;
}

/* Generic callbacks need a contiguous buffer, which is as large as the smallest fragment. */
static UCS_F_NOINLINE ucs_status_t copy_through_stack(ucp_dt_iter_t *target, ucp_dt_iter_t *source)
{
    alignas(max_align_t) char packed[8 * UCS_KIB];
    ucs_status_t status = UCS_OK;

    for (size_t length; status == UCS_OK && ucp_dt_iter_get_remaining(source) > 0;) {
        if ((status = ucp_dt_iter_pack(source, packed, sizeof(packed), &length)) == UCS_OK)
            status = ucp_dt_iter_unpack(target, packed, length);
    }
    return status;
}

ucs_status_t ucp_dt_iter_copy(ucp_dt_iter_t *target, ucp_dt_iter_t *source)
{
    size_t length = ucp_dt_iter_get_remaining(source);
    bool is_generic_copy =
        source->kind == UCP_DT_ITER_GENERIC || target->kind == UCP_DT_ITER_GENERIC;
    ucs_status_t status = UCS_OK;

    if (!is_generic_copy && (ucp_dt_iter_is_on_gpu(source) || ucp_dt_iter_is_on_gpu(target))) {
        status = ucp_gpu_copy(target, source);
    } else if (ucp_dt_iter_is_host_contig(source)) {
        status = ucp_dt_iter_unpack(target, source->buffer + source->offset, length);
        source->offset += length;
    } else if (ucp_dt_iter_is_host_contig(target)) {
        for (; status == UCS_OK && ucp_dt_iter_get_remaining(source) > 0; target->offset += length)
            status = ucp_dt_iter_pack(source, target->buffer + target->offset,
                                      ucp_dt_iter_get_remaining(source), &length);
    } else if (is_generic_copy) {
        status = copy_through_stack(target, source);
    } else {
        ucp_dt_iter_copy_2d(target, source, length);
    }
    return status;
}

ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype_p)
{
    if (!ops || !ops->packed_size || !ops->finish)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_dt_create_generic: set the packed_size and finish callbacks");

    generic_type_t *type = malloc(sizeof(*type));
    if (!type)
        return ucs_fail_errno("creating a datatype");
    *type = (generic_type_t){.ops = *ops, .context = context};
    *datatype_p = (uintptr_t)type | UCP_DATATYPE_GENERIC;
    return UCS_OK;
}

void ucp_dt_destroy(ucp_datatype_t datatype)
{
    if (is_generic(datatype))
        free(get_generic_type(datatype));
}

ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr)
{
    if (!(attr->field_mask & UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE))
        return UCS_OK;
    if (!ucp_dt_is_contig(datatype) && !(attr->field_mask & UCP_DATATYPE_ATTR_FIELD_BUFFER))
        return ucs_fail(UCS_ERR_INVALID_PARAM, "ucp_dt_query: this datatype's size depends on the "
                                               "buffer; set UCP_DATATYPE_ATTR_FIELD_BUFFER");

    ucp_dt_iter_t iter;
    ucs_status_t status = init_layout(
        &iter, UCP_PACK, UCS_FIELD_OR(attr, UCP_DATATYPE_ATTR_FIELD_BUFFER, buffer, nullptr),
        UCS_FIELD_OR(attr, UCP_DATATYPE_ATTR_FIELD_COUNT, count, 1), datatype);
    if (status == UCS_OK) {
        attr->packed_size = iter.length;
        ucp_dt_iter_finish(&iter);
    }
    return status;
}
