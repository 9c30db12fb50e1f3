/* A 2-D copy: `rows` rows of `row` bytes, with separate source and target strides. */
#pragma once

#include <ucs/sys/base.h>

constexpr size_t UCS_SHORT_ROW = 256; /* a longer row is copied by a call to memcpy */

typedef struct {
    char *target;
    const char *source;
    size_t target_stride, source_stride;
    size_t row, rows;
} ucs_copy_2d_t;

/* For host memory. */
void ucs_copy_2d(const ucs_copy_2d_t *copy_2d);
