#include <ucp/core/select.h>

static bool is_reachable(const uct_tl_iface_t *iface, const ucp_address_view_t *remote)
{
    const uint8_t *part = ucp_address_find_part(remote, iface->tl);

    /* A sockaddr connection needs two distinct ends, which a loopback transport lacks. */
    return part && !(remote->identity.cm_id && iface->tl->reach == UCT_REACH_SELF) &&
           iface->tl->is_reachable(iface, &remote->identity, part + UCP_PART_HEADER_SIZE,
                                   ucp_address_get_part_length(part));
}

uct_tl_iface_t *const *ucp_select_iface(uct_tl_iface_t *const *ifaces,
                                        const ucp_address_view_t *remote)
{
    while (*ifaces && !is_reachable(*ifaces, remote))
        ifaces++;
    return ifaces;
}

uct_tl_iface_t *const *ucp_select_fallback_iface(uct_tl_iface_t *const *ifaces,
                                                 const ucp_address_view_t *remote)
{
    while (*ifaces && ((*ifaces)->supports_fallback || !is_reachable(*ifaces, remote)))
        ifaces++;
    return ifaces;
}
