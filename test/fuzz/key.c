/* Remote keys, corrupted but with a valid checksum, and accesses with them over shared memory. */
#include "fuzz.h"

#include <uct/mem/rkey.h>

#include <stdlib.h>

static void wait_request(ucp_worker_h worker, ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    ucp_request_free(request);
}

static void use_key(const fuzz_target_t *target, ucp_rkey_h rkey, uint64_t offset, size_t length)
{
    static char buffer[UINT8_MAX];
    const ucp_request_param_t no_attrs = {};
    uint64_t address = rkey->address + offset, old;
    ucp_ep_h ep = target->ep;

    wait_request(target->worker, ucp_put_nbx(ep, buffer, length, address, rkey, &no_attrs));
    wait_request(target->worker, ucp_get_nbx(ep, buffer, length, address, rkey, &no_attrs));
    wait_request(target->worker, ucp_atomic_fetch_nb(ep, UCP_ATOMIC_FETCH_OP_FADD, 1, &old, 8,
                                                     address, rkey, nullptr));
    wait_request(target->worker, ucp_ep_flush_nbx(ep, &no_attrs));
}

static void init_target(fuzz_target_t *target, ucp_mem_h *allocated)
{
    ucp_mem_map_params_t map = {.field_mask =
                                    UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                .length = 5000,
                                .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_address_t *address;
    size_t length;

    fuzz_target_init(target, "sm");
    REQUIRE(ucp_worker_get_address(target->worker, &address, &length) == UCS_OK);
    REQUIRE(ucp_ep_create(target->worker,
                          &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                             .address = address},
                          &target->ep) == UCS_OK);
    ucp_worker_release_address(target->worker, address);
    REQUIRE(ucp_mem_map(target->context, &map, allocated) == UCS_OK);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static fuzz_target_t target;
    static ucp_mem_h allocated;
    input_t input = {.data = data, .remaining = size};
    void *valid_key;
    size_t length;
    ucp_rkey_h rkey;

    if (!allocated)
        init_target(&target, &allocated);
    uint8_t choice = input_read_byte(&input), access_length = input_read_byte(&input);
    uint64_t offset = input_read_word(&input);
    REQUIRE(ucp_memh_pack(choice & 1 ? allocated : target.region, nullptr, &valid_key, &length) ==
            UCS_OK);

    size_t corrupted_length = choice & 2 ? sizeof(uct_packed_header_t) + choice / 2 : length;
    char *bytes = memcpy(calloc(1, corrupted_length), valid_key, ucs_min(corrupted_length, length));
    while (input.remaining > 0) {
        size_t index = input_read_byte(&input) % corrupted_length;
        input_corrupt(&input, bytes + index, 1);
    }
    uct_packed_header_init(bytes, UCT_MAGIC_KEY, corrupted_length);
    if (ucp_ep_rkey_unpack(target.ep, bytes, &rkey) == UCS_OK) {
        use_key(&target, rkey, offset, access_length);
        ucp_rkey_destroy(rkey);
    }
    free(bytes);
    ucp_memh_buffer_release(valid_key, nullptr);
    return 0;
}
