/* Puts and gets by RDMA: supplies the fragments of an I/O vector to uct/rma/zcopy.h. */
#include <ucs/debug/assert.h>
#include <uct/iface/iface_ep.h>

/* After an error in `status`, the connection fails, which completes the operation. */
void uct_op_on_rdma_done(void *arg, ucs_status_t status, const void *data)
{
    uct_op_t *op = arg;
    uct_base_ep_t *ep = op->ep;

    if (status != UCS_OK)
        return;
    if (op->unpack) {
        op->unpack(op->unpack_arg, data, op->unpack_length);
        if (ep->status != UCS_OK) /* `unpack` canceled `op` */
            return;
    } else if (op->unpack_length) {
        size_t length = ucs_min(op->unpack_length, uct_zcopy_get_max_fragment(ep->conn, nullptr));
        uct_iov_scatter(&op->iter, data, length);
        op->unpack_length -= length;
    }
    ucs_assert(op->zcopy.in_flight > 0);
    if (--op->zcopy.in_flight == 0 && op->zcopy.remaining == 0)
        uct_op_complete(op, UCS_OK);
}

/* Advances `iter` past the next fragment, of at most `limit` bytes, and returns the fragment. It is
 * zero-copy if the vector entry's memh has the flags in `access` for the NIC of `conn`. */
static uct_rma_op_t get_next_fragment(const uct_conn_t *conn, uct_iov_iter_t *iter, size_t limit,
                                      unsigned access)
{
    uct_iov_iter_t lookahead = *iter;
    char *buffer;

    size_t length = uct_iov_advance(&lookahead, limit, &buffer);
    const uct_mr_t *mr = uct_region_find_registration(lookahead.entry->memh, conn->rma_ops->domain,
                                                      buffer, length, access);
    length = uct_iov_advance(iter, ucs_min(length, uct_zcopy_get_max_fragment(conn, mr)), &buffer);
    return (uct_rma_op_t){.buffer = buffer, .length = length, .mr = mr};
}

static bool post_fragments(uct_base_ep_t *ep, uct_op_t *op)
{
    for (uct_zcopy_t *zcopy = &op->zcopy; zcopy->remaining > 0;) {
        /* In a buffered get, op->iter follows the completions, not the posts. */
        uct_iov_iter_t iter = op->iter;
        uct_rma_op_t fragment = {.length = zcopy->remaining}; /* a bcopy get is never split */
        if (op->unpack_length == 0)
            fragment = get_next_fragment(ep->conn, &iter, zcopy->remaining,
                                         zcopy->is_get ? UCT_ACCESS_LOCAL_WRITE : 0);
        else if (!op->unpack)
            fragment.length = uct_zcopy_get_fragment_length(zcopy, ep->conn, nullptr);
        if (uct_zcopy_post(zcopy, ep->conn, &fragment, uct_op_on_rdma_done, op) != UCS_OK)
            return false;
        op->iter = iter;
    }
    return true;
}

/* Whether the NIC of `conn` may write all `length` bytes from `iter` on. */
static bool is_all_registered(const uct_conn_t *conn, uct_iov_iter_t iter, size_t length)
{
    for (uct_rma_op_t fragment; length > 0; length -= fragment.length) {
        if (!(fragment = get_next_fragment(conn, &iter, length, UCT_ACCESS_LOCAL_WRITE)).mr)
            return false;
    }
    return true;
}

ucs_status_t uct_op_start_rdma(uct_op_t *op, bool is_get, const uct_key_t *key, uint64_t address,
                               size_t length)
{
    uct_base_ep_t *ep = op->ep;

    op->send = post_fragments;
    op->zcopy = (uct_zcopy_t){.remote_address = address,
                              .remaining = length,
                              .remote_key = uct_key_find_registration(key, ep->conn)->remote_key,
                              .is_get = is_get};
    if (is_get && (op->unpack || !is_all_registered(ep->conn, op->iter, length)))
        op->unpack_length = length;
    if (op->unpack) /* a bcopy get is not queued */
        return uct_op_await(op, post_fragments(ep, op) ? UCS_OK : UCS_ERR_NO_RESOURCE);
    return uct_op_start(op);
}
