#include <ucs/debug/log.h>
#include <uct/mem/rkey.h>

#include <stdlib.h>
#include <unistd.h>

size_t uct_key_pack(const uct_region_t *region, uct_packed_magic_t magic, size_t min_size,
                    void *buffer)
{
    const uct_key_header_t header = {.key = region->key,
                                     .address = (uintptr_t)region->address,
                                     .length = region->length,
                                     .access = region->access,
                                     .registration_count = region->registration_count,
                                     .key_address = (uintptr_t)&region->key};

    memset(buffer, 0, min_size);
    char *end = mempcpy(buffer, &header, sizeof(header));
    for (unsigned i = 0; i < region->registration_count; i++) {
        const uct_key_registration_t entry = {.domain_id = region->registrations[i].domain->id,
                                              .remote_key = region->registrations[i].remote_key};
        end = mempcpy(end, &entry, sizeof(entry));
    }
    if (region->block.data) {
        uct_key_location_t location = {.block = region->block.ref, .owner_pid = getpid()};
        bool is_exported = region->gpu && region->gpu->ops->export_memory(
                                              region->gpu, region->address, &location.gpu_ref);
        end = mempcpy(end, &location,
                      is_exported ? sizeof(location) : offsetof(uct_key_location_t, gpu_ref));
    }

    size_t size = ucs_max(end - (char *)buffer, min_size);
    uct_packed_header_init(buffer, magic, size);
    return size;
}

ucs_status_t uct_key_create(uint64_t region_key, uint64_t address, size_t length, unsigned access,
                            uct_key_t **key_p)
{
    uct_key_t *key = aligned_alloc(UCS_CACHE_LINE, ucs_align_up(sizeof(*key), UCS_CACHE_LINE));
    if (!key)
        return ucs_fail_errno("unpacking a key");
    *key = (uct_key_t){.address = address,
                       .guard = &key->key,
                       .guard_value = region_key,
                       .key = region_key,
                       .length = length,
                       .access = access,
                       .refcount = 1};
    *key_p = key;
    return UCS_OK;
}

/* Points `key` at its region, if that is live in `table`. Returns whether it is. */
static bool map_local_region(uct_key_t *key, const uct_region_table_t *table)
{
    const uct_region_t *region = table ? uct_region_get_slot(table, key->key) : nullptr;

    /* The acquire pairs with the release in uct_region_create. */
    if (!region || ucs_load_acquire(&region->key) != key->key || region->length != key->length)
        return false;
    key->local = region->address;
    key->guard = &region->key;
    key->is_private_local = !region->block.data;
    return true;
}

/* Maps the arena block at `location` of process `owner_pid`, and makes it the guard of `key`.
 * Returns whether that succeeded. */
static bool attach_block(uct_key_t *key, const uct_key_location_t *location, pid_t owner_pid)
{
    if (!ucs_arena_attach(owner_pid, &location->block, &key->block))
        return false;
    key->guard = key->block.generation;
    key->guard_value = location->block.generation;
    return true;
}

/* Maps the host memory of `key` from `local_table`, or from `location` in process `owner_pid`. */
static void map_host_memory(uct_key_t *key, const uct_region_table_t *local_table,
                            const uct_key_location_t *location, pid_t owner_pid)
{
    if (!map_local_region(key, local_table)) {
        if (!owner_pid || key->length > location->block.length ||
            !attach_block(key, location, owner_pid))
            return;
        key->local = key->block.data;
    }
    key->direct_write = (key->access & UCT_ACCESS_REMOTE_WRITE) ? key->length : 0;
    key->direct_read = (key->access & UCT_ACCESS_REMOTE_READ) ? key->length : 0;
    key->direct_atomic = (key->access & UCT_ACCESS_REMOTE_ATOMIC) ? key->length : 0;
}

/* Maps the GPU memory of `key`, at `location` in process `owner_pid`, for the current GPU of the
 * calling thread. Does not initialize a GPU for a thread that has none. */
static void map_gpu_memory(uct_key_t *key, const uct_key_location_t *location, pid_t owner_pid)
{
    uct_gpu_t *gpu = nullptr;

    if (owner_pid && uct_gpu_load_drivers() &&
        uct_gpu_get_current(UCS_MEMORY_TYPE_UNKNOWN, &gpu) == UCS_OK && gpu &&
        attach_block(key, location, owner_pid) &&
        (key->local = gpu->ops->import_memory(gpu, &location->gpu_ref, key->length)))
        key->gpu = gpu;
}

ucs_status_t uct_key_unpack(const void *buffer, uct_packed_magic_t magic,
                            const uct_region_table_t *local_table, pid_t owner_pid,
                            uct_key_t **key_p)
{
    char packed[UCT_KEY_MAX_PACKED_SIZE] = {};
    uct_key_header_t header;
    uct_key_location_t location;
    size_t size;

    ucs_status_t status = uct_packed_header_check(buffer, magic, sizeof(header), &size);
    if (status != UCS_OK)
        return status;
    memcpy(packed, buffer, ucs_min(size, sizeof(packed)));
    memcpy(&header, packed, sizeof(header));

    size_t registrations_size = header.registration_count * sizeof(uct_key_registration_t);
    if (header.registration_count > UCT_MAX_DOMAINS || sizeof(header) + registrations_size > size)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "a remote key of %zu bytes claims %u registrations; pass it on unchanged",
                        size, (unsigned)header.registration_count);
    status = uct_key_create(header.key, header.address, header.length, header.access, key_p);
    if (status != UCS_OK)
        return status;

    uct_key_t *key = *key_p;
    key->key_address = header.key_address;
    memcpy(key->registrations, packed + sizeof(header), registrations_size);
    memcpy(&location, packed + sizeof(header) + registrations_size, sizeof(location));
    if (owner_pid == UCT_KEY_PACKED_PID)
        owner_pid = (pid_t)location.owner_pid;
    if (key->access & UCT_ACCESS_CPU)
        map_host_memory(key, local_table, &location, owner_pid);
    else
        map_gpu_memory(key, &location, owner_pid);
    return UCS_OK;
}

void uct_key_release(uct_key_t *key)
{
    if (!key || ucs_fetch_add(&key->refcount, -1) > 1)
        return;
    if (key->gpu)
        key->gpu->ops->release_import(key->gpu, key->local, false);
    if (key->block.data)
        ucs_arena_detach(&key->block);
    free(key);
}

/* Returns the names, in both APIs, of one of the remote access flags in `access`. */
static const char *get_access_flag_names(unsigned access)
{
    if (access & UCT_ACCESS_REMOTE_READ)
        return "UCP_MEM_MAP_PROT_REMOTE_READ (UCT: UCT_MD_MEM_ACCESS_REMOTE_GET)";
    if (access & UCT_ACCESS_REMOTE_WRITE)
        return "UCP_MEM_MAP_PROT_REMOTE_WRITE (UCT: UCT_MD_MEM_ACCESS_REMOTE_PUT)";
    return "UCT_MD_MEM_ACCESS_REMOTE_ATOMIC";
}

ucs_status_t uct_key_check(const uct_key_t *key, const char *caller, uint64_t address,
                           size_t length, unsigned access)
{
    if (!key)
        return ucs_fail(
            UCS_ERR_INVALID_PARAM,
            "%s: no key is given; get one from ucp_ep_rkey_unpack (UCT: uct_rkey_unpack)", caller);
    if (!ucs_range_contains(key->address, key->length, address, length))
        return ucs_fail(UCS_ERR_OUT_OF_RANGE,
                        "%s: %zu bytes at 0x%lx are outside the key's %zu bytes at 0x%lx; check "
                        "the address and the key",
                        caller, length, address, key->length, key->address);
    if (access & ~key->access)
        return ucs_fail(UCS_ERR_INVALID_PARAM,
                        "%s: the key does not allow this; its owner must map the memory with %s",
                        caller, get_access_flag_names(access & ~key->access));
    if (!uct_key_is_live(key))
        return ucs_fail(UCT_ERR_STALE_KEY,
                        "%s: the key's memory was unmapped; get a new key from its owner", caller);
    return UCS_OK;
}

ucs_status_t uct_key_get_pointer(const uct_key_t *key, uint64_t address, void **pointer_p)
{
    if (!key->local)
        return UCS_ERR_UNREACHABLE;
    if (!uct_key_allows(key, address, 0, 0))
        return UCS_ERR_INVALID_ADDR;
    *pointer_p = uct_key_translate(key, address);
    return UCS_OK;
}
