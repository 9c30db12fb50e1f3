/* The compact worker address: a compact_header_t, then parts as in address.h but with 1-byte
 * lengths, then zero padding. */
#include <ucp/api/ucpx.h>
#include <ucp/core/address.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>

typedef struct __attribute__((packed)) {
    uint32_t checksum; /* of all following bytes */
    uint8_t version, may_sleep;
    uint64_t id, token;
} compact_header_t;

constexpr int COMPACT_PART_HEADER_SIZE = 2;
/* A transport's address starts with its best device, which fits in this many bytes. */
constexpr size_t MIN_TRUNCATED_PART = 32;

static_assert(sizeof(compact_header_t) == 22, "wire format");
static_assert(UCP_ADDRESS_HEADER_SIZE - sizeof(compact_header_t) + UCT_MAX_TRANSPORTS <=
                  UCPX_BRIEF_ADDRESS_GROWTH,
              "each part grows by a byte");

static uint32_t compute_checksum(const void *compact, size_t size)
{
    return ucs_checksum((const char *)compact + sizeof(uint32_t), size - sizeof(uint32_t));
}

static ucs_status_t check_size(size_t size)
{
    return size >= UCPX_BRIEF_ADDRESS_MIN && size <= UINT16_MAX - UCPX_BRIEF_ADDRESS_GROWTH
               ? UCS_OK
               : ucs_fail(UCS_ERR_INVALID_PARAM,
                          "compact address size %zu is not in the range %d..%d", size,
                          UCPX_BRIEF_ADDRESS_MIN, UINT16_MAX - UCPX_BRIEF_ADDRESS_GROWTH);
}

ucs_status_t ucpx_address_shorten(const ucp_address_t *address, void *compact, size_t size)
{
    ucp_address_view_t view;
    ucs_status_t status = check_size(size);
    if (status != UCS_OK || (status = ucp_address_unpack(address, &view)) != UCS_OK)
        return status;

    compact_header_t *header = memset(compact, 0, size);
    uint8_t *dest = (uint8_t *)(header + 1), *end = (uint8_t *)compact + size;
    for (const uint8_t *part = view.parts; part < view.end;
         part = ucp_address_get_next_part(part)) {
        size_t length = ucs_min(ucp_address_get_part_length(part), UINT8_MAX);
        size_t space = end - dest;
        if (space < COMPACT_PART_HEADER_SIZE + ucs_min(length, MIN_TRUNCATED_PART))
            continue;
        length = ucs_min(length, space - COMPACT_PART_HEADER_SIZE);
        *dest++ = part[0];
        *dest++ = (uint8_t)length;
        dest = mempcpy(dest, part + UCP_PART_HEADER_SIZE, length);
    }
    *header = (compact_header_t){.version = UCT_WIRE_VERSION,
                                 .may_sleep = view.identity.may_sleep != 0,
                                 .id = view.identity.id,
                                 .token = view.identity.token};
    header->checksum = compute_checksum(compact, size);
    return UCS_OK;
}

ucs_status_t ucpx_address_expand(const void *compact, size_t size, ucp_address_t *address)
{
    const compact_header_t *header = compact;
    ucs_status_t status = check_size(size);

    if (status != UCS_OK)
        return status;
    if (header->checksum != compute_checksum(compact, size) || header->version != UCT_WIRE_VERSION)
        return ucs_fail(UCS_ERR_INVALID_ADDR,
                        "invalid compact address of %zu bytes: wrong checksum or wire version; "
                        "pass it unchanged, with the same size and release of Ferrule at both ends",
                        size);

    uct_identity_t identity = {
        .id = header->id, .token = header->token, .may_sleep = header->may_sleep};
    const uint8_t *part = (const uint8_t *)(header + 1), *end = (const uint8_t *)compact + size;
    uint8_t *bytes = (uint8_t *)address;
    snprintf(identity.name, sizeof(identity.name), "worker %016lx", identity.id);
    uint8_t *dest = mempcpy(bytes + sizeof(uct_packed_header_t), &identity, sizeof(identity));

    for (size_t count = 0; count < UCT_MAX_TRANSPORTS && end - part >= COMPACT_PART_HEADER_SIZE &&
                           part[0] && part[1] <= end - part - COMPACT_PART_HEADER_SIZE;
         count++, part += COMPACT_PART_HEADER_SIZE + part[1])
        dest = ucp_address_write_part(dest, part[0], part + COMPACT_PART_HEADER_SIZE, part[1]);
    uct_packed_header_init(bytes, UCT_MAGIC_ADDRESS, dest - bytes);
    return UCS_OK;
}
