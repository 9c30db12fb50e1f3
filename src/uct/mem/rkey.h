/* Remote keys: the packed form of a region, and the unpacked key with which a peer accesses it. The
 * owner is the process that created the region; `key` fields are the region's 64-bit id. */
#pragma once

#include <uct/mem/packed_header.h>
#include <uct/mem/region.h>

/* A packed key is this header, `registration_count` registrations, and a prefix of the location. */
typedef struct {
    uct_packed_header_t packed_header;
    uint64_t key, address;
    uint64_t length : 48, access : 8, registration_count : 8;
    uint64_t key_address; /* of the region's `key`, in the owner's address space */
} uct_key_header_t;

typedef struct {
    uint32_t domain_id, remote_key;
} uct_key_registration_t;

/* What a process on the owner's host needs to map the region. Omitted bytes count as 0. */
typedef struct {
    ucs_arena_ref_t block;
    int64_t owner_pid; /* in the owner's pid namespace */
    uct_gpu_ref_t gpu_ref;
} uct_key_location_t;

static_assert(sizeof(uct_key_header_t) == 48 && sizeof(uct_key_registration_t) == 8 &&
              sizeof(uct_key_location_t) == 152);

constexpr size_t UCT_KEY_MAX_PACKED_SIZE = sizeof(uct_key_header_t) +
                                           UCT_MAX_DOMAINS * sizeof(uct_key_registration_t) +
                                           sizeof(uct_key_location_t);

/* The struct tag is that of ucp_rkey_h, so an rkey of either API points to a key. */
typedef struct ucp_rkey {
    /* The fast paths read only these fields, which fill one cache line. */
    uint64_t address;
    size_t direct_write, direct_read, direct_atomic; /* `length` if the CPU may do that; else 0 */
    char *local;           /* where `address` is mapped in this process, or nullptr */
    const uint64_t *guard; /* equals guard_value while `local` is the region */
    uint64_t guard_value;
    uint64_t key;

    size_t length;
    unsigned access; /* UCT_ACCESS_* */
    uint64_t key_address;
    uct_key_registration_t registrations[UCT_MAX_DOMAINS + 1]; /* ends with a domain_id of 0 */
    size_t refcount;
    bool is_private_local;       /* the region is in our table, and no other process can map it */
    unsigned local_atomic_count; /* of fetching atomics on such a region */
    uct_gpu_t *gpu;              /* if `local` is GPU memory */
    ucs_arena_block_t block;     /* block.data is nullptr unless this key mapped it */
} uct_key_t;

/* For uct_key_unpack: the caller has no connection to the owner, so the key's owner_pid is used. */
constexpr pid_t UCT_KEY_PACKED_PID = -1;

/* Packs the key of `region` with `magic` into `buffer`, which has any alignment, and pads it to
 * `min_size`. Returns the size, which is at most UCT_KEY_MAX_PACKED_SIZE. */
size_t uct_key_pack(const uct_region_t *region, uct_packed_magic_t magic, size_t min_size,
                    void *buffer);

/* Sets *key_p to the key in `buffer`, which must have `magic`. Maps the region if it is in
 * `local_table`, which may be nullptr, or if process `owner_pid`, which may be 0, shares it. */
[[nodiscard]] ucs_status_t uct_key_unpack(const void *buffer, uct_packed_magic_t magic,
                                          const uct_region_table_t *local_table, pid_t owner_pid,
                                          uct_key_t **key_p);

/* Sets *key_p to a key with no mapping and no registration, for `length` bytes at `address` in the
 * region with `region_key`, and with the flags in `access`. */
[[nodiscard]] ucs_status_t uct_key_create(uint64_t region_key, uint64_t address, size_t length,
                                          unsigned access, uct_key_t **key_p);

/* Adds a reference to `key`, and returns it. */
static inline uct_key_t *uct_key_retain(uct_key_t *key)
{
    ucs_fetch_add(&key->refcount, 1);
    return key;
}

/* Drops a reference to `key`, which may be nullptr. The last one unmaps and frees the key. */
void uct_key_release(uct_key_t *key);

/* Returns false if the region of `key` is mapped and its owner has destroyed it. */
static inline bool uct_key_is_live(const uct_key_t *key)
{
    return ucs_load_relaxed(key->guard) == key->guard_value;
}

/* Whether the CPU may access `length` bytes at `address` through key->local. `access` is one
 * UCT_ACCESS_REMOTE_* constant. */
static UCS_F_ALWAYS_INLINE bool uct_key_is_direct(const uct_key_t *key, unsigned access,
                                                  uint64_t address, size_t length)
{
    size_t direct_length = access == UCT_ACCESS_REMOTE_WRITE  ? key->direct_write
                           : access == UCT_ACCESS_REMOTE_READ ? key->direct_read
                                                              : key->direct_atomic;
    uint64_t offset = address - key->address;

    return offset < direct_length && length <= direct_length - offset && uct_key_is_live(key);
}

/* Whether `key` is live, contains `length` bytes at `address`, and has the flags in `access`. */
static UCS_F_ALWAYS_INLINE bool uct_key_allows(const uct_key_t *key, uint64_t address,
                                               size_t length, unsigned access)
{
    return !(access & ~key->access) &&
           ucs_range_contains(key->address, key->length, address, length) && uct_key_is_live(key);
}

/* Returns UCS_OK if uct_key_allows holds for `key`, `address`, `length` and `access`. Otherwise,
 * or with no `key`, logs the reason, prefixed with `caller`, and returns its status. */
[[nodiscard]] ucs_status_t uct_key_check(const uct_key_t *key, const char *caller, uint64_t address,
                                         size_t length, unsigned access);

/* Returns the local pointer for the remote `address`. `key` is mapped. */
static inline char *uct_key_translate(const uct_key_t *key, uint64_t address)
{
    return key->local + (address - key->address);
}

/* Sets *pointer_p to the local pointer for the remote `address`, if `key` is mapped and live. */
[[nodiscard]] ucs_status_t uct_key_get_pointer(const uct_key_t *key, uint64_t address,
                                               void **pointer_p);

/* Returns the registration of `key` that is valid on `conn`, or nullptr. `conn` may be nullptr. */
static inline const uct_key_registration_t *uct_key_find_registration(const uct_key_t *key,
                                                                      const uct_conn_t *conn)
{
    for (const uct_key_registration_t *entry = key->registrations; entry->domain_id; entry++) {
        if (conn && entry->domain_id == conn->peer_domain)
            return entry;
    }
    return nullptr;
}
