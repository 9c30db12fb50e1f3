/* The table of an interface's calls. On a worker that threads share, each call on an endpoint is
 * wrapped in the worker's lock. Other workers' interfaces have no wrappers. */
#include <ucs/debug/log.h>
#include <uct/iface/iface_ep.h>

/* The return type, name, parameters and arguments of each call that returns a value. */
/* clang-format off */
#define EP_CALLS(each) \
    each(ucs_status_t, ep_put_short, (uct_ep_h ep, const void *buffer, unsigned length, \
         uint64_t address, uct_rkey_t rkey), (ep, buffer, length, address, rkey)) \
    each(ssize_t, ep_put_bcopy, (uct_ep_h ep, uct_pack_callback_t pack, void *arg, \
         uint64_t address, uct_rkey_t rkey), (ep, pack, arg, address, rkey)) \
    each(ucs_status_t, ep_get_short, (uct_ep_h ep, void *buffer, unsigned length, \
         uint64_t address, uct_rkey_t rkey), (ep, buffer, length, address, rkey)) \
    each(ucs_status_t, ep_get_bcopy, (uct_ep_h ep, uct_unpack_callback_t unpack, void *arg, \
         size_t length, uint64_t address, uct_rkey_t rkey, uct_completion_t *comp), \
         (ep, unpack, arg, length, address, rkey, comp)) \
    ZCOPY_CALL(each, ep_put_zcopy) ZCOPY_CALL(each, ep_get_zcopy) \
    ATOMIC_CALLS(each, 32) ATOMIC_CALLS(each, 64) \
    each(ucs_status_t, ep_am_short, (uct_ep_h ep, uint8_t id, uint64_t header, \
         const void *payload, unsigned length), (ep, id, header, payload, length)) \
    each(ucs_status_t, ep_am_short_iov, (uct_ep_h ep, uint8_t id, const uct_iov_t *iov, \
         size_t count), (ep, id, iov, count)) \
    each(ssize_t, ep_am_bcopy, (uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg, \
         unsigned flags), (ep, id, pack, arg, flags)) \
    each(ucs_status_t, ep_am_zcopy, (uct_ep_h ep, uint8_t id, const void *header, \
         unsigned header_length, const uct_iov_t *iov, size_t count, unsigned flags, \
         uct_completion_t *comp), (ep, id, header, header_length, iov, count, flags, comp)) \
    each(ucs_status_t, ep_pending_add, (uct_ep_h ep, uct_pending_req_t *request, unsigned flags), \
         (ep, request, flags)) \
    each(ucs_status_t, ep_flush, (uct_ep_h ep, unsigned flags, uct_completion_t *comp), \
         (ep, flags, comp)) \
    each(ucs_status_t, ep_fence, (uct_ep_h ep, unsigned flags), (ep, flags))
#define ZCOPY_CALL(each, name) \
    each(ucs_status_t, name, (uct_ep_h ep, const uct_iov_t *iov, size_t count, uint64_t address, \
         uct_rkey_t rkey, uct_completion_t *comp), (ep, iov, count, address, rkey, comp))
#define ATOMIC_CALLS(each, bits) \
    each(ucs_status_t, ep_atomic##bits##_post, (uct_ep_h ep, unsigned opcode, \
         uint##bits##_t value, uint64_t address, uct_rkey_t rkey), \
         (ep, opcode, value, address, rkey)) \
    each(ucs_status_t, ep_atomic##bits##_fetch, (uct_ep_h ep, unsigned opcode, \
         uint##bits##_t value, uint##bits##_t *result, uint64_t address, uct_rkey_t rkey, \
         uct_completion_t *comp), (ep, opcode, value, result, address, rkey, comp)) \
    each(ucs_status_t, ep_atomic_cswap##bits, (uct_ep_h ep, uint##bits##_t compare, \
         uint##bits##_t swap, uint64_t address, uct_rkey_t rkey, uint##bits##_t *result, \
         uct_completion_t *comp), (ep, compare, swap, address, rkey, result, comp))
/* clang-format on */

#define DEFINE_LOCKED(type, name, parameters, arguments)                   \
    static type name##_locked parameters                                   \
    {                                                                      \
        UCT_LOCK_WORKER(ep->iface);                                        \
        return uct_get_base_iface(ep->iface)->unlocked_ops.name arguments; \
    }
#define INSTALL_LOCKED(type, name, ...) ops->name = name##_locked;

EP_CALLS(DEFINE_LOCKED)

static void purge_pending_locked(uct_ep_h ep, uct_pending_purge_callback_t callback, void *arg)
{
    UCT_LOCK_WORKER(ep->iface);
    uct_base_ep_pending_purge(ep, callback, arg);
}

/* Programs built with UCX's headers can reach the tag entries. The caller cleans up the arguments,
 * and each result is a sign-extended status, so one function serves all. */
static ssize_t reject_tag_offload(void)
{
    return ucs_fail(UCS_ERR_UNSUPPORTED, "no interface offloads tag matching; use UCP's tag calls");
}

void uct_iface_init_ops(uct_base_iface_t *iface)
{
    uct_iface_ops_t *ops = &iface->super.ops;
    void *reject = (void *)reject_tag_offload;

    *ops = (uct_iface_ops_t){.ep_tag_eager_short = reject,
                             .ep_tag_eager_bcopy = reject,
                             .ep_tag_eager_zcopy = reject,
                             .ep_tag_rndv_zcopy = reject,
                             .ep_tag_rndv_cancel = reject,
                             .ep_tag_rndv_request = reject,
                             .iface_tag_recv_zcopy = reject,
                             .iface_tag_recv_cancel = reject,
                             .ep_pending_add = uct_base_ep_pending_add,
                             .ep_pending_purge = uct_base_ep_pending_purge};
    uct_am_fill_ops(ops);
    uct_rma_fill_ops(ops);
    uct_flush_fill_ops(ops);
    uct_progress_fill_ops(ops, iface->worker->is_shared);
    if (iface->worker->is_shared) {
        iface->unlocked_ops = *ops;
        ops->ep_pending_purge = purge_pending_locked;
        EP_CALLS(INSTALL_LOCKED)
    }
}
