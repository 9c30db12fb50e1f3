/* Encodes, validates and resolves symmetric addresses. */
#include <ucp/window/group.h>
#include <ucs/debug/log.h>

ucs_status_t ucpx_addr_encode(const ucpx_addr_fields_t *fields, ucpx_addr_t *address_p)
{
    ucpx_addr_t address = fields->offset | (uint64_t)fields->tiles << UCPX_ADDR_TILES_SHIFT |
                          (uint64_t)fields->group << UCPX_ADDR_GROUP_SHIFT |
                          (uint64_t)fields->window << UCPX_ADDR_WINDOW_SHIFT |
                          UCS_BIT(UCPX_ADDR_MARKER_SHIFT);
    ucpx_addr_fields_t decoded = ucpx_addr_decode(address);

    if (decoded.offset != fields->offset || decoded.tiles != fields->tiles ||
        decoded.group != fields->group || (unsigned)fields->window >= UCPX_WINDOW_COUNT)
        return ucs_fail(UCS_ERR_OUT_OF_RANGE,
                        "ucpx_addr_encode: offset %lu, tiles %u, group %u or window %u is out of "
                        "range; they must be below 2^42, 4096, 4 and 3",
                        fields->offset, fields->tiles, fields->group, fields->window);
    *address_p = address;
    return UCS_OK;
}

ucs_status_t ucp_group_check_range(const ucp_group_t *group, const char *function, unsigned rank,
                                   ucpx_addr_t address, size_t length)
{
    const ucpx_group_context_t *context = group->context;
    ucpx_addr_fields_t fields = ucpx_addr_decode(address);

    if (ucs_likely(ucpx_context_holds(context, rank, address, length)))
        return UCS_OK;
    if (rank >= context->ranks)
        return ucs_fail(UCS_ERR_INVALID_PARAM, "%s: rank %u is outside 0 to %u", function, rank,
                        context->ranks - 1);
    if (!ucpx_context_holds(context, rank, address - fields.offset, 0))
        return ucs_fail(UCS_ERR_INVALID_ADDR,
                        "%s: 0x%lx is not an address of group %u; get one from ucpx_addr_encode",
                        function, address, context->group);
    return ucs_fail(UCS_ERR_OUT_OF_RANGE,
                    "%s: %zu bytes at offset %lu are outside a window of %lu bytes", function,
                    length, fields.offset, context->window_size[fields.window]);
}

ucs_status_t ucp_group_check_signal(const ucp_group_t *group, const char *function, unsigned rank,
                                    ucpx_addr_t signal)
{
    if (signal % sizeof(uint64_t))
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "%s: the signal at offset %lu is not aligned; use a multiple of 8",
                        function, ucpx_addr_decode(signal).offset);
    return ucp_group_check_range(group, function, rank, signal, sizeof(uint64_t));
}

ucs_status_t ucpx_addr_resolve(ucpx_group_h group, unsigned rank, ucpx_addr_t address,
                               ucpx_location_t *location)
{
    ucs_status_t status = ucp_group_check_range(group, __func__, rank, address, 0);
    if (status != UCS_OK)
        return status;

    ucpx_addr_fields_t fields = ucpx_addr_decode(address);
    const ucp_member_t *member = &group->members[rank];
    ucp_rkey_t *key = member->keys[fields.window];
    *location = (ucpx_location_t){.pointer = ucpx_context_pointer(group->context, rank, address, 0),
                                  .ep = member->ep,
                                  .remote_addr = key->address + fields.offset,
                                  .rkey = key};
    return UCS_OK;
}
