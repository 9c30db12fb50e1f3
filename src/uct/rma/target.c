#include <uct/rma/target.h>

bool uct_rma_target_parse_get(const void *payload, size_t length, uct_rma_get_t *get)
{
    const uct_rma_get_t *received = payload;

    if (length != uct_rma_get_request_size(0) && length != sizeof(*get))
        return false;
    *get = (uct_rma_get_t){.key = received->key,
                           .offset = received->offset,
                           .length = received->length,
                           .datatype = length == sizeof(*get) ? received->datatype : 0};
    return true;
}

ucs_status_t uct_rma_target_get(uct_region_reader_t *reader, uct_rma_get_t *get, size_t max_length,
                                uct_conn_t *conn, unsigned type, uint64_t imm)
{
    const char *source = uct_rma_target_enter(reader, get->key, get->offset, get->length,
                                              UCT_ACCESS_REMOTE_READ | UCT_ACCESS_CPU);
    if (!source)
        return UCT_ERR_STALE_KEY;

    size_t length = ucs_min(get->length, max_length);
    ucs_status_t status = uct_conn_send(conn, type, imm, source, length);
    uct_region_leave(reader);
    if (status == UCS_ERR_NO_RESOURCE)
        return status;
    get->offset += length;
    get->length -= length;
    return UCS_OK;
}

bool uct_rma_target_atomic(uct_region_reader_t *reader, uct_rma_atomic_imm_t imm,
                           const void *payload, size_t length, unsigned access,
                           uct_rma_result_t *result, ucs_status_t *deferred_error)
{
    const uct_rma_atomic_t *atomic = payload;
    size_t width = uct_rma_get_atomic_width(imm);

    if (ucs_unlikely(imm.op >= UCS_ATOMIC_OP_COUNT || length != uct_rma_get_atomic_size(imm)))
        return false;

    uint64_t compare = imm.op == UCS_ATOMIC_CSWAP ? atomic->compare : 0;
    char *target = uct_rma_target_enter(reader, atomic->key, imm.offset, width, access);
    *result = (uct_rma_result_t){};
    if (ucs_unlikely(!target || ((uintptr_t)target & (width - 1))))
        result->status = UCT_ERR_STALE_KEY;
    else if (ucs_likely(!reader->region->gpu))
        result->value = ucs_atomic_apply(imm.op, target, width, atomic->operand, compare);
    else
        result->status = uct_gpu_apply_atomic(reader->region->gpu, imm.op, target, width,
                                              atomic->operand, compare, &result->value);
    uct_region_leave(reader);
    if (ucs_unlikely(result->status != UCS_OK) && !imm.fetch)
        *deferred_error = result->status;
    return true;
}
