#include <ucs/debug/log.h>
#include <uct/iface/iov.h>
#include <uct/iface/md.h>

#include <stdckdint.h>

ucs_status_t uct_iov_get_length(const uct_iov_t *iov, size_t count, size_t *length_p)
{
    size_t total = 0;

    if (count > UCT_MAX_IOV)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "an I/O vector has %zu entries; split it into parts of at most %zu", count,
                        UCT_MAX_IOV);
    for (size_t i = 0, length; i < count; i++, total += length) {
        if (ckd_mul(&length, iov[i].length, iov[i].count) || length > UCT_MAX_LENGTH)
            return ucs_fail(UCS_ERR_INVALID_PARAM, "iov[%zu] is too large: length %zu, count %u", i,
                            iov[i].length, iov[i].count);
    }
    *length_p = total;
    return UCS_OK;
}

size_t uct_iov_advance(uct_iov_iter_t *iter, size_t limit, char **bytes_p)
{
    while (iter->offset == iter->entry->length * iter->entry->count)
        *iter = (uct_iov_iter_t){.entry = iter->entry + 1};

    const uct_iov_t *entry = iter->entry;
    size_t start = iter->offset, run = entry->length * entry->count - start;
    if (entry->count > 1 && entry->stride) {
        size_t block_offset = start % entry->length;
        start = start / entry->length * entry->stride + block_offset;
        run = entry->length - block_offset;
    }
    run = ucs_min(run, limit);
    iter->offset += run;
    *bytes_p = (char *)entry->buffer + start;
    return run;
}

void uct_iov_gather(uct_iov_iter_t *iter, void *target, size_t length)
{
    char *bytes;
    for (size_t done = 0, run; done < length; done += run) {
        run = uct_iov_advance(iter, length - done, &bytes);
        ucs_copy((char *)target + done, bytes, run);
    }
}

void uct_iov_scatter(uct_iov_iter_t *iter, const void *source, size_t length)
{
    char *bytes;
    for (size_t done = 0, run; done < length; done += run) {
        run = uct_iov_advance(iter, length - done, &bytes);
        ucs_copy(bytes, (const char *)source + done, run);
    }
}
