#include <ucs/arch/copy.h>
#include <ucs/arch/copy_2d.h>

/* Rows of `part` to 2 * `part` bytes. `part` is a constant. */
static UCS_F_ALWAYS_INLINE void copy_short_rows(ucs_copy_2d_t copy_2d, size_t part)
{
    for (; copy_2d.rows > 0; copy_2d.rows--) {
        ucs_copy_ends(copy_2d.target, copy_2d.source, copy_2d.row, part);
        copy_2d.target += copy_2d.target_stride;
        copy_2d.source += copy_2d.source_stride;
    }
}

void ucs_copy_2d(const ucs_copy_2d_t *copy_2d)
{
    size_t row = copy_2d->row;

    if (row > UCS_SHORT_ROW) {
        for (size_t i = 0; i < copy_2d->rows; i++)
            ucs_copy_call(copy_2d->target + i * copy_2d->target_stride,
                          copy_2d->source + i * copy_2d->source_stride, row);
    } else if (row > 128) {
        copy_short_rows(*copy_2d, 128);
    } else if (row > 64) {
        copy_short_rows(*copy_2d, 64);
    } else if (row > 32) {
        copy_short_rows(*copy_2d, 32);
    } else if (row > 16) {
        copy_short_rows(*copy_2d, 16);
    } else if (row > 8) {
        copy_short_rows(*copy_2d, 8);
    } else if (row > 4) {
        copy_short_rows(*copy_2d, 4);
    } else if (row > 2) {
        copy_short_rows(*copy_2d, 2);
    } else {
        copy_short_rows(*copy_2d, 1);
    }
}
