#include <ucs/datastruct/map.h>

#include <stdlib.h>

ucs_status_t ucs_map_reserve(ucs_map_t *map, size_t count)
{
    ucs_map_t grown = {.count = map->count, .bits = 2};
    while (UCS_BIT(grown.bits) < 2 * count)
        grown.bits++;
    if (grown.bits <= map->bits)
        return UCS_OK;

    grown.entries = calloc(UCS_BIT(grown.bits), sizeof(*grown.entries));
    if (!grown.entries)
        return UCS_ERR_NO_MEMORY;

    for (size_t i = 0; map->entries && i < UCS_BIT(map->bits); i++) {
        if (map->entries[i].value)
            *ucs_map_probe(&grown, map->entries[i].key) = map->entries[i];
    }
    free(map->entries);
    *map = grown;
    return UCS_OK;
}

ucs_status_t ucs_map_put(ucs_map_t *map, uint64_t key, void *value)
{
    ucs_map_entry_t *entry = ucs_map_get_or_insert(map, key);
    if (!entry)
        return UCS_ERR_NO_MEMORY;
    entry->value = value;
    return UCS_OK;
}

void *ucs_map_get_next(const ucs_map_t *map, size_t *index)
{
    while (map->count && *index < UCS_BIT(map->bits)) {
        void *value = map->entries[(*index)++].value;
        if (value)
            return value;
    }
    return nullptr;
}

void ucs_map_remove(ucs_map_t *map, uint64_t key)
{
    if (!ucs_map_get(map, key))
        return;

    /* Backward-shift deletion: entries whose probe sequence crosses `hole` move into it. */
    size_t mask = UCS_BIT(map->bits) - 1, hole = ucs_map_probe(map, key) - map->entries;
    for (size_t index = (hole + 1) & mask; map->entries[index].value; index = (index + 1) & mask) {
        size_t home = ucs_hash_slot(map->entries[index].key, map->bits);
        if (((index - home) & mask) >= ((index - hole) & mask)) {
            map->entries[hole] = map->entries[index];
            hole = index;
        }
    }
    map->entries[hole].value = nullptr;
    map->count--;
}

void ucs_map_cleanup(ucs_map_t *map)
{
    free(map->entries);
    *map = (ucs_map_t){};
}
