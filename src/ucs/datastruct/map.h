/* A hash table from 64-bit keys to pointers. A zeroed struct is an empty table. */
#pragma once

#include <ucs/sys/base.h>

typedef struct {
    uint64_t key;
    void *value; /* nullptr in a free entry */
} ucs_map_entry_t;

typedef struct {
    ucs_map_entry_t *entries;
    size_t count;
    unsigned bits;
} ucs_map_t;

static inline ucs_map_entry_t *ucs_map_probe(const ucs_map_t *map, uint64_t key)
{
    size_t slot = ucs_hash_slot(key, map->bits);
    while (map->entries[slot].value && map->entries[slot].key != key)
        slot = (slot + 1) & (UCS_BIT(map->bits) - 1);
    return &map->entries[slot];
}

static inline void *ucs_map_get(const ucs_map_t *map, uint64_t key)
{
    return map->count ? ucs_map_probe(map, key)->value : nullptr;
}

/* Grows the table to hold `count` keys. */
ucs_status_t ucs_map_reserve(ucs_map_t *map, size_t count);

/* Returns the entry of `key`, or nullptr if out of memory. The caller sets a new entry's value. */
static inline ucs_map_entry_t *ucs_map_get_or_insert(ucs_map_t *map, uint64_t key)
{
    if (ucs_unlikely(2 * (map->count + 1) > UCS_BIT(map->bits)) &&
        ucs_map_reserve(map, map->count + 1) != UCS_OK)
        return nullptr;

    ucs_map_entry_t *entry = ucs_map_probe(map, key);
    map->count += !entry->value;
    entry->key = key;
    return entry;
}

/* Iterates over the values of an unchanging table; nullptr at the end. `*index` starts at 0. */
void *ucs_map_get_next(const ucs_map_t *map, size_t *index);

/* Adds the key or replaces its value, which must not be nullptr. */
ucs_status_t ucs_map_put(ucs_map_t *map, uint64_t key, void *value);
void ucs_map_remove(ucs_map_t *map, uint64_t key);
void ucs_map_cleanup(ucs_map_t *map);
