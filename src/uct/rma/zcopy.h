/* Splits a put or a get into fragments, each of which is one RDMA operation. A fragment whose local
 * buffer is registered is zero-copy; another is copied through the transport's buffers. */
#pragma once

#include <uct/tl/rma_ops.h>

typedef struct {
    uint64_t remote_address; /* of the next fragment */
    size_t remaining;        /* bytes that are not yet posted */
    uint32_t remote_key;
    unsigned in_flight : 31; /* completion callbacks to come; each one decrements it */
    bool is_get : 1;
} uct_zcopy_t;

/* Returns the maximum length of a fragment on `conn` whose local buffer has `registration`, which
 * is nullptr for an unregistered buffer. */
static inline size_t uct_zcopy_get_max_fragment(const uct_conn_t *conn,
                                                const uct_mr_t *registration)
{
    return registration ? conn->rma_ops->max_access : conn->sizes.fragment;
}

/* Returns the length of the next fragment of `zcopy` on `conn`, for a contiguous local buffer with
 * `registration`. */
static inline size_t uct_zcopy_get_fragment_length(const uct_zcopy_t *zcopy, const uct_conn_t *conn,
                                                   const uct_mr_t *registration)
{
    return ucs_min(zcopy->remaining, uct_zcopy_get_max_fragment(conn, registration));
}

/* Posts `fragment`, which has its buffer, length and mr, on `conn` as the next part of `zcopy`,
 * and advances `zcopy` past it. Its completion calls `callback` with `arg`; only a put from an
 * unregistered buffer may have no callback. Returns UCS_OK or UCS_ERR_NO_RESOURCE. */
[[nodiscard]] static inline ucs_status_t uct_zcopy_post(uct_zcopy_t *zcopy, uct_conn_t *conn,
                                                        uct_rma_op_t *fragment,
                                                        uct_rma_done_cb_t callback, void *arg)
{
    fragment->address = zcopy->remote_address;
    fragment->remote_key = zcopy->remote_key;
    fragment->done = callback;
    fragment->arg = arg;

    ucs_status_t status = (zcopy->is_get ? conn->rma_ops->get : conn->rma_ops->put)(conn, fragment);
    if (status == UCS_OK) {
        zcopy->remote_address += fragment->length;
        zcopy->remaining -= fragment->length;
        zcopy->in_flight += callback != nullptr;
    }
    return status;
}
