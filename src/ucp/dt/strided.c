#include <ucp/api/ucpx.h>
#include <ucp/dt/strided.h>
#include <ucs/debug/log.h>

ucs_status_t ucpx_dt_make_strided(size_t row, size_t stride, ucp_datatype_t *datatype_p)
{
    ucp_strided_t type = {.kind = UCP_DATATYPE_STRIDED, .row = row, .stride = stride};

    if (type.row != row || type.stride != stride || !ucp_dt_is_strided(type.datatype))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucpx_dt_make_strided: invalid row %zu or stride %zu; "
                        "expected 0 < row < 128 MiB and row <= stride < 16 GiB",
                        row, stride);
    *datatype_p = type.datatype;
    return UCS_OK;
}

size_t ucp_strided_get_span(ucp_datatype_t datatype, size_t length)
{
    ucp_strided_t type = {.datatype = datatype};
    size_t gaps;

    if (!datatype || length == 0)
        return length;
    if (!ucp_dt_is_strided(datatype) || length % type.row ||
        ckd_mul(&gaps, length / type.row - 1, (size_t)type.stride - type.row) ||
        gaps > SIZE_MAX - length)
        return SIZE_MAX;
    return length + gaps;
}

void ucp_dt_iter_init_strided(ucp_dt_iter_t *iter, const void *buffer, size_t length,
                              ucp_datatype_t datatype)
{
    ucp_strided_t type = {.datatype = datatype};

    ucp_dt_iter_init_contig(iter, buffer, length);
    if (type.stride != type.row && length > type.row) {
        iter->kind = UCP_DT_ITER_STRIDED;
        iter->strided.row = type.row;
        iter->strided.stride = type.stride;
    }
}

/* Rows of equal length at an iterator's position. */
typedef struct {
    char *start;
    size_t row, rows, stride;
} run_t;

static run_t make_single_row(char *start, size_t length)
{
    return (run_t){.start = start, .row = length, .rows = 1, .stride = length};
}

static run_t peek_rows(ucp_dt_iter_t *iter, size_t max_length)
{
    if (iter->kind == UCP_DT_ITER_CONTIG)
        return make_single_row(iter->buffer + iter->offset, max_length);
    if (iter->kind == UCP_DT_ITER_IOV) {
        for (; iter->segment_offset == iter->segment->length; iter->segment++)
            iter->segment_offset = 0;
        return make_single_row((char *)iter->segment->buffer + iter->segment_offset,
                               ucs_min(max_length, iter->segment->length - iter->segment_offset));
    }

    size_t row = iter->strided.row, stride = iter->strided.stride, row_offset = iter->offset % row;
    char *start = iter->buffer + iter->offset / row * stride + row_offset;
    return row_offset > 0 || max_length < row
               ? make_single_row(start, ucs_min(max_length, row - row_offset))
               : (run_t){.start = start, .row = row, .rows = max_length / row, .stride = stride};
}

/* If the rows of `run` are longer than `row`, splits only the first into adjacent rows. */
static run_t split_rows(run_t run, size_t row)
{
    return run.row == row
               ? run
               : (run_t){.start = run.start, .row = row, .rows = run.row / row, .stride = row};
}

static void advance_iter(ucp_dt_iter_t *iter, size_t length)
{
    iter->offset += length;
    if (iter->kind == UCP_DT_ITER_IOV)
        iter->segment_offset += length;
}

size_t ucp_dt_iter_next_2d(ucp_dt_iter_t *target, ucp_dt_iter_t *source, size_t max_length,
                           ucs_copy_2d_t *copy_2d)
{
    run_t to = peek_rows(target, max_length), from = peek_rows(source, max_length);
    size_t row = ucs_min(to.row, from.row);

    to = split_rows(to, row);
    from = split_rows(from, row);
    *copy_2d = (ucs_copy_2d_t){.target = to.start,
                               .source = from.start,
                               .target_stride = to.stride,
                               .source_stride = from.stride,
                               .row = row,
                               .rows = ucs_min(to.rows, from.rows)};
    advance_iter(target, row * copy_2d->rows);
    advance_iter(source, row * copy_2d->rows);
    return row * copy_2d->rows;
}

void ucp_dt_iter_copy_2d(ucp_dt_iter_t *target, ucp_dt_iter_t *source, size_t length)
{
    for (ucs_copy_2d_t copy_2d; length > 0;) {
        length -= ucp_dt_iter_next_2d(target, source, length, &copy_2d);
        ucs_copy_2d(&copy_2d);
    }
}

void ucp_strided_copy(const ucp_dt_iter_t *iter, ucp_direction_t direction, char *packed_data,
                      size_t length)
{
    ucp_dt_iter_t rows = *iter, packed;

    ucp_dt_iter_init_contig(&packed, packed_data, length);
    ucp_dt_iter_copy_2d(direction == UCP_PACK ? &packed : &rows,
                        direction == UCP_PACK ? &rows : &packed, length);
}
