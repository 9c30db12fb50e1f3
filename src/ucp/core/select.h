/* Lane selection: pure functions of a remote address and the local interfaces, which reflect the
 * settings. `ifaces` is in order of preference, and ends with nullptr. Each function returns a
 * pointer into `ifaces`, to that nullptr if no interface qualifies. */
#pragma once

#include <ucp/core/address.h>

/* Selects the first interface that reaches `remote`. */
uct_tl_iface_t *const *ucp_select_iface(uct_tl_iface_t *const *ifaces,
                                        const ucp_address_view_t *remote);

/* The same, but skips interfaces with `supports_fallback`, which share the RDMA fabric. */
uct_tl_iface_t *const *ucp_select_fallback_iface(uct_tl_iface_t *const *ifaces,
                                                 const ucp_address_view_t *remote);
