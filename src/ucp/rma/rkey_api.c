/* The public functions for remote keys. */
#include <ucp/api/ucpx.h>
#include <ucp/core/ep.h>
#include <ucs/debug/log.h>
#include <uct/mem/rkey.h>
#include <uct/rma/frames.h>

#include <stdlib.h>

ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **buffer_p,
                           size_t *size_p)
{
    if (params && (UCS_FIELD_OR(params, UCP_MEMH_PACK_PARAM_FIELD_FLAGS, flags, 0) &
                   UCP_MEMH_PACK_FLAG_EXPORT))
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "ucp_memh_pack: UCP_MEMH_PACK_FLAG_EXPORT is not supported");
    if (!memh || !memh->key)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_memh_pack: `memh` is not a mapped handle from ucp_mem_map");

    if (!(*buffer_p = malloc(UCT_KEY_MAX_PACKED_SIZE)))
        return ucs_fail_errno("packing a key");
    *size_p = uct_key_pack(memh, UCT_MAGIC_KEY, 0, *buffer_p);
    return UCS_OK;
}

void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *)
{
    free(buffer);
}

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *buffer, ucp_rkey_h *rkey_p)
{
    ucp_worker_enter(ep->worker);
    const uct_conn_t *conn = ep->lane->conn;
    const uct_region_table_t *local_table =
        conn && conn->same_worker ? &ep->worker->context->region_table : nullptr;
    pid_t peer_pid = conn ? conn->pid : 0;
    ucp_worker_leave(ep->worker);

    ucs_status_t status = uct_key_unpack(buffer, UCT_MAGIC_KEY, local_table, peer_pid, rkey_p);
    if (status == UCS_OK && (*rkey_p)->is_private_local)
        (*rkey_p)->direct_atomic = 0; /* see should_force_progress in atomic.c */
    return status;
}

uint64_t ucpx_memh_brief_key(ucp_mem_h memh)
{
    return memh->key;
}

/* The base address is -UCT_RMA_OFFSET_IS_ADDRESS, so each offset is an address with that bit. */
ucs_status_t ucpx_ep_rkey_expand(ucp_ep_h, uint64_t raw_key, ucp_rkey_h *rkey_p)
{
    return uct_key_create(raw_key, -UCT_RMA_OFFSET_IS_ADDRESS, 2 * UCT_RMA_OFFSET_IS_ADDRESS,
                          UCT_ACCESS_REMOTE_READ | UCT_ACCESS_REMOTE_WRITE, rkey_p);
}

void ucp_rkey_destroy(ucp_rkey_h rkey)
{
    uct_key_release(rkey);
}

ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t remote_addr, void **addr_p)
{
    return uct_key_get_pointer(rkey, remote_addr, addr_p);
}

ucs_status_t ucp_rkey_compare(ucp_worker_h, ucp_rkey_h rkey1, ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *, int *result)
{
    if (!rkey1 || !rkey2 || !result)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "ucp_rkey_compare: `rkey1`, `rkey2` or `result` is NULL");

    /* Keys from different processes can collide, so the addresses are compared too. */
    uint64_t first[] = {rkey1->key, rkey1->address, rkey1->key_address},
             second[] = {rkey2->key, rkey2->address, rkey2->key_address};
    *result = memcmp(first, second, sizeof(first));
    return UCS_OK;
}
