/* Iterating over a user's I/O vector. */
#pragma once

#include <ucs/arch/copy.h>
#include <uct/api/uct_def.h>

constexpr size_t UCT_MAX_IOV = 8;

typedef struct {
    const uct_iov_t *entry;
    size_t offset; /* consumed bytes of `entry` */
} uct_iov_iter_t;

/* Sets *length_p to the total length of `iov`, or logs why `iov` or `count` is invalid. */
[[nodiscard]] ucs_status_t uct_iov_get_length(const uct_iov_t *iov, size_t count, size_t *length_p);

/* Advances `iter`, which is not at its end, past at most `limit` contiguous bytes. Sets *bytes_p to
 * their start, and returns their length. */
size_t uct_iov_advance(uct_iov_iter_t *iter, size_t limit, char **bytes_p);

void uct_iov_gather(uct_iov_iter_t *iter, void *target, size_t length);
void uct_iov_scatter(uct_iov_iter_t *iter, const void *source, size_t length);
