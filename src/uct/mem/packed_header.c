#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <uct/mem/packed_header.h>
#include <uct/tl/conn.h>

static uint32_t compute_checksum(const void *bytes, size_t length)
{
    return ucs_checksum((const char *)bytes + sizeof(uct_packed_header_t),
                        length - sizeof(uct_packed_header_t));
}

void uct_packed_header_init(void *bytes, uct_packed_magic_t magic, size_t length)
{
    uct_packed_header_t header = {.magic = magic,
                                  .version = UCT_WIRE_VERSION,
                                  .length = length,
                                  .inverted_length = ~length,
                                  .checksum = compute_checksum(bytes, length)};
    memcpy(bytes, &header, sizeof(header));
}

static const char *get_type_name(uct_packed_magic_t magic)
{
    switch (magic) {
    case UCT_MAGIC_ADDRESS:
        return "worker address";
    case UCT_MAGIC_DEVICE:
        return "device address";
    case UCT_MAGIC_IFACE:
        return "UCT address";
    default:
        return "remote key";
    }
}

ucs_status_t uct_packed_header_check(const void *bytes, uct_packed_magic_t magic, size_t min_length,
                                     size_t *length_p)
{
    const char *type_name = get_type_name(magic);
    bool is_key = magic == UCT_MAGIC_KEY || magic == UCT_MAGIC_MD_KEY;
    ucs_status_t error = is_key ? UCS_ERR_INVALID_PARAM : UCS_ERR_INVALID_ADDR;
    uct_packed_header_t header = {};

    if (bytes) /* another library's data may be shorter than `header` */
        memcpy(&header.magic, bytes, sizeof(header.magic));
    if (header.magic != magic)
        return ucs_fail(error,
                        "this is not a Ferrule %s; check that the peer runs Ferrule too "
                        "(ferrule-run), and that its bytes arrived unchanged",
                        type_name);

    memcpy(&header, bytes, sizeof(header));
    if (header.version != UCT_WIRE_VERSION)
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "a %s has wire version %u, but this library speaks %u; run the same "
                        "release of Ferrule at both ends",
                        type_name, header.version, UCT_WIRE_VERSION);
    if ((header.length ^ header.inverted_length) != UINT16_MAX || header.length < min_length ||
        header.checksum != compute_checksum(bytes, header.length))
        return ucs_fail(error, "a %s is damaged; pass on all of its bytes, unchanged", type_name);
    *length_p = header.length;
    return UCS_OK;
}
