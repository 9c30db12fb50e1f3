#include <ucp/core/address.h>
#include <ucp/core/worker.h>
#include <ucs/debug/log.h>

#include <stdlib.h>

ucs_status_t ucp_address_pack(const ucp_worker_t *worker, bool network_only,
                              ucp_address_t **address_p, size_t *length_p)
{
    uint8_t bytes[UCP_MAX_ADDRESS];
    size_t length = UCP_ADDRESS_HEADER_SIZE;

    memcpy(bytes + sizeof(uct_packed_header_t), &worker->identity, sizeof(worker->identity));
    for (uct_tl_iface_t *const *iface = worker->ifaces; *iface; iface++) {
        if (network_only && (*iface)->tl->reach != UCT_REACH_NETWORK)
            continue;
        length = ucp_address_write_part(bytes + length, (*iface)->tl->wire_id, (*iface)->address,
                                        (*iface)->address_length) -
                 bytes;
    }
    uct_packed_header_init(bytes, UCT_MAGIC_ADDRESS, length);

    void *address = malloc(length);
    if (!address)
        return ucs_fail_errno("packing an address");
    *address_p = memcpy(address, bytes, length);
    *length_p = length;
    return UCS_OK;
}

ucs_status_t ucp_address_unpack(const ucp_address_t *address, ucp_address_view_t *view)
{
    const uint8_t *bytes = (const uint8_t *)address;
    size_t length;

    ucs_status_t status =
        uct_packed_header_check(bytes, UCT_MAGIC_ADDRESS, UCP_ADDRESS_HEADER_SIZE, &length);
    if (status != UCS_OK)
        return status;

    const uint8_t *end = bytes + length;
    for (const uint8_t *part = bytes + UCP_ADDRESS_HEADER_SIZE; part < end;
         part = ucp_address_get_next_part(part)) {
        if ((size_t)(end - part) < UCP_PART_HEADER_SIZE ||
            ucp_address_get_part_length(part) > (size_t)(end - part) - UCP_PART_HEADER_SIZE)
            return ucs_fail(UCS_ERR_INVALID_ADDR,
                            "malformed worker address: a part exceeds its %zu bytes", length);
    }
    *view = (ucp_address_view_t){.parts = bytes + UCP_ADDRESS_HEADER_SIZE, .end = end};
    memcpy(&view->identity, bytes + sizeof(uct_packed_header_t), sizeof(view->identity));
    view->identity.name[sizeof(view->identity.name) - 1] = '\0';
    return UCS_OK;
}

const uint8_t *ucp_address_find_part(const ucp_address_view_t *view, const uct_tl_t *tl)
{
    const uint8_t *part = view->parts;
    while (part < view->end && part[0] != tl->wire_id)
        part = ucp_address_get_next_part(part);
    return part < view->end ? part : nullptr;
}

void ucp_worker_release_address(ucp_worker_h, ucp_address_t *address)
{
    free(address);
}

ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr)
{
    ucp_address_view_t view;
    ucs_status_t status = ucp_address_unpack(address, &view);

    if (status == UCS_OK && (attr->field_mask & UCP_WORKER_ADDRESS_ATTR_FIELD_UID))
        attr->worker_uid = view.identity.id;
    return status;
}
