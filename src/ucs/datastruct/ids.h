/* Ids by which a peer names local objects. An id is never reused, so a stale or forged id finds
 * nothing. Ids increase in order of allocation. A zeroed struct is an empty table. */
#pragma once

#include <ucs/sys/base.h>

/* An id holds the index of its entry in its low bits, and a serial number above them. */
constexpr unsigned UCS_ID_INDEX_BITS = 22;

typedef struct {
    uint64_t id; /* 0 while free */
    union {
        void *object;
        size_t next_free;
    };
} ucs_id_entry_t;

typedef struct {
    ucs_id_entry_t *entries;
    size_t capacity, first_free;
    uint64_t serial;
} ucs_ids_t;

bool ucs_ids_grow(ucs_ids_t *ids);
void ucs_ids_cleanup(ucs_ids_t *ids);

static inline size_t ucs_id_get_index(uint64_t id)
{
    return id & UCS_MASK(UCS_ID_INDEX_BITS);
}

/* Returns 0 when the table or memory is full. */
static inline uint64_t ucs_ids_add(ucs_ids_t *ids, void *object)
{
    if (ucs_unlikely(ids->first_free == ids->capacity) && !ucs_ids_grow(ids))
        return 0;

    ucs_id_entry_t *entry = &ids->entries[ids->first_free];
    entry->id = ++ids->serial << UCS_ID_INDEX_BITS | ids->first_free;
    ids->first_free = entry->next_free;
    entry->object = object;
    return entry->id;
}

static inline void *ucs_ids_find(const ucs_ids_t *ids, uint64_t id)
{
    size_t index = ucs_id_get_index(id);
    return id && index < ids->capacity && ids->entries[index].id == id ? ids->entries[index].object
                                                                       : nullptr;
}

/* Returns the object whose id has `index`, or nullptr. */
static inline void *ucs_ids_find_by_index(const ucs_ids_t *ids, size_t index)
{
    return index < ids->capacity && ids->entries[index].id ? ids->entries[index].object : nullptr;
}

/* Makes `id` the id of the object that has the same index. The caller keeps `id` unique. */
static inline void ucs_ids_replace(ucs_ids_t *ids, uint64_t id)
{
    ids->entries[ucs_id_get_index(id)].id = id;
}

static inline void ucs_ids_remove(ucs_ids_t *ids, uint64_t id)
{
    ucs_id_entry_t *entry = &ids->entries[ucs_id_get_index(id)];
    entry->id = 0;
    entry->next_free = ids->first_free;
    ids->first_free = ucs_id_get_index(id);
}
