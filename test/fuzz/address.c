/* Full and compact worker addresses, corrupted but with a valid checksum. No connection is
 * opened. */
#include "fuzz.h"

#include <ucp/api/ucpx.h>
#include <ucp/core/address.h>
#include <ucs/sys/sys.h>
#include <uct/mem/packed_header.h>

#include <stdlib.h>

static void check_address(const ucp_worker_t *worker, const ucp_address_t *address)
{
    ucp_address_view_t view;

    if (ucp_address_unpack(address, &view) != UCS_OK)
        return;
    for (const uint8_t *part = view.parts; part < view.end;
         part = ucp_address_get_next_part(part)) {
        for (uct_tl_iface_t *const *iface = worker->ifaces; *iface; iface++)
            (*iface)->tl->is_reachable(*iface, &view.identity, part + UCP_PART_HEADER_SIZE,
                                       ucp_address_get_part_length(part));
    }
}

static void check_compact_address(const ucp_worker_t *worker, const ucp_address_t *address,
                                  size_t size, input_t *input)
{
    char *compact = malloc(size);
    ucp_address_t *expanded = malloc(size + UCPX_BRIEF_ADDRESS_GROWTH);

    if (ucpx_address_shorten(address, compact, size) == UCS_OK) {
        input_corrupt(input, compact, size);
        uint32_t checksum = ucs_checksum(compact + sizeof(checksum), size - sizeof(checksum));
        memcpy(compact, &checksum, sizeof(checksum));
        if (ucpx_address_expand(compact, size, expanded) == UCS_OK)
            check_address(worker, expanded);
    }
    free(expanded);
    free(compact);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static fuzz_target_t target;
    static ucp_address_t *valid_address;
    static size_t valid_length;
    input_t input = {.data = data, .remaining = size};

    if (!valid_address) {
        fuzz_target_init(&target, "self,sm,tcp,udp");
        REQUIRE(ucp_worker_get_address(target.worker, &valid_address, &valid_length) == UCS_OK);
    }
    size_t length = sizeof(uct_packed_header_t) + 4 * input_read_byte(&input);
    length += input_read_byte(&input) % 4;
    size_t compact_size = UCPX_BRIEF_ADDRESS_MIN + input_read_byte(&input);
    char *bytes = memcpy(calloc(1, length), valid_address, ucs_min(length, valid_length));

    input_corrupt(&input, bytes, length);
    uct_packed_header_init(bytes, UCT_MAGIC_ADDRESS, length);
    check_address(target.worker, (ucp_address_t *)bytes);
    check_compact_address(target.worker, (ucp_address_t *)bytes, compact_size, &input);
    free(bytes);
    return 0;
}
