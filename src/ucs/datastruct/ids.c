#include <ucs/datastruct/ids.h>
#include <ucs/debug/log.h>

#include <stdlib.h>

bool ucs_ids_grow(ucs_ids_t *ids)
{
    size_t capacity = ucs_max(16, 2 * ids->capacity);
    if (capacity > UCS_BIT(UCS_ID_INDEX_BITS)) {
        ucs_error("more than %zu operations are waiting for a peer; complete some first",
                  ids->capacity);
        return false;
    }

    ucs_id_entry_t *entries = realloc(ids->entries, capacity * sizeof(*entries));
    if (!entries) {
        ucs_fail_errno("growing the table of operations");
        return false;
    }
    for (size_t i = ids->capacity; i < capacity; i++)
        entries[i] = (ucs_id_entry_t){.next_free = i + 1};
    ids->entries = entries;
    ids->capacity = capacity;
    return true;
}

void ucs_ids_cleanup(ucs_ids_t *ids)
{
    free(ids->entries);
    *ids = (ucs_ids_t){};
}
