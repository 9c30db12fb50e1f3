/* The UCP endpoints of a libfabric endpoint, each created on first use. */
#include "fer_provider.h"

static bool grow_peer_array(fer_ep_t *ep)
{
    size_t capacity = ep->av->capacity;
    ucp_ep_h *peers = capacity > ep->peer_capacity
                          ? reallocarray(ep->peers, capacity, sizeof(ucp_ep_h))
                          : ep->peers;

    if (!peers)
        return false;
    while (ep->peer_capacity < capacity)
        peers[ep->peer_capacity++] = nullptr;
    ep->peers = peers;
    return true;
}

static void set_peer(fer_ep_t *ep, fi_addr_t address, ucp_ep_h peer)
{
    fer_lock_domain(ep->domain);
    ep->peers[address] = peer;
    fer_unlock_domain(ep->domain);
}

static int connect_peer(fer_ep_t *ep, fi_addr_t address, ucp_ep_h *peer_p)
{
    char expanded[FER_MAX_NAME_SIZE + UCPX_BRIEF_ADDRESS_GROWTH];
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (ucp_address_t *)expanded};

    if (!ep->enabled)
        return fer_fail(FI_EOPBADSTATE, "call fi_enable first\n");
    fer_lock_domain(ep->domain);
    const void *name = fer_av_get_name(ep->av, address); /* valid while `setup_lock` is held */
    bool has_capacity = name && grow_peer_array(ep);
    fer_unlock_domain(ep->domain);
    if (!name)
        return fer_fail(FI_EINVAL, "address %lu is not in the address vector\n", address);
    if (!has_capacity)
        return -FI_ENOMEM;

    ucpx_address_expand(name, ep->domain->name_size, (ucp_address_t *)expanded);
    ucs_status_t status = ucp_ep_create(ep->worker, &params, peer_p);
    if (status == UCS_OK)
        set_peer(ep, address, *peer_p);
    return fer_convert_status(status);
}

int fer_ep_connect(fer_ep_t *ep, fi_addr_t address, ucp_ep_h *peer_p)
{
    pthread_mutex_lock(&ep->domain->setup_lock);
    int error = (*peer_p = fer_ep_find_peer(ep, address)) ? 0 : connect_peer(ep, address, peer_p);
    pthread_mutex_unlock(&ep->domain->setup_lock);
    return error;
}

void fer_ep_disconnect(fer_ep_t *ep, fi_addr_t address)
{
    ucp_ep_h peer = fer_ep_find_peer(ep, address);

    if (!peer)
        return;
    set_peer(ep, address, nullptr);
    fer_rma_send_marker(ep, peer);
    ucs_status_ptr_t close_request = ucp_ep_close_nbx(peer, &(ucp_request_param_t){});
    if (UCS_PTR_IS_PTR(close_request))
        ucp_request_free(close_request);
}
