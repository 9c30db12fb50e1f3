#include <ucp/core/peer.h>
#include <ucp/tag/sources.h>

#include <stdlib.h>

constexpr size_t MIN_SOURCES = 64;

/* Frees the indexes that belong to no peer of `worker` and to no unmatched entry of `queue`. */
static void collect_unused_indexes(ucp_sources_t *sources, ucp_unexpected_t *queue,
                                   const ucp_worker_t *worker)
{
    bool *is_used = calloc(sources->count + 1, sizeof(*is_used));
    if (!is_used)
        return;

    ucp_unexpected_mark_sources(queue, is_used);
    ucs_list_for_each(ucp_peer_t, peer, &worker->peers, link)
        is_used[ucp_sources_find(sources, peer->id)] = true;
    for (uint32_t index = 1; index <= sources->count; index++) {
        if (is_used[index])
            continue;
        ucs_map_remove(&sources->indexes, sources->worker_ids[index]);
        sources->worker_ids[index] = sources->first_free;
        sources->first_free = index;
    }
    sources->live_count = sources->indexes.count;
    free(is_used);
}

static void add_free_index(ucp_sources_t *sources)
{
    if (sources->count + 1 >= sources->capacity) {
        uint32_t capacity = ucs_max(2UL * sources->capacity, MIN_SOURCES);
        uint64_t *worker_ids = capacity <= UCS_BIT(UCP_SOURCE_BITS)
                                   ? realloc(sources->worker_ids, capacity * sizeof(*worker_ids))
                                   : nullptr;
        if (!worker_ids)
            return;
        sources->worker_ids = worker_ids;
        sources->capacity = capacity;
    }
    sources->first_free = ++sources->count;
    sources->worker_ids[sources->count] = 0;
}

uint32_t ucp_sources_add(ucp_sources_t *sources, ucp_unexpected_t *queue, const ucp_peer_t *peer)
{
    uint32_t index = ucp_sources_find(sources, peer->id);
    if (index)
        return index;

    /* A collection scans all of `queue`, so this threshold amortizes it over the new indexes. */
    if (!sources->first_free && sources->count >= 2 * sources->live_count + MIN_SOURCES +
                                                      queue->unmatched_count / MIN_SOURCES)
        collect_unused_indexes(sources, queue, peer->worker);
    if (!sources->first_free)
        add_free_index(sources);
    if (!(index = sources->first_free) ||
        ucs_map_put(&sources->indexes, peer->id, (void *)(uintptr_t)index) != UCS_OK)
        return 0;
    sources->first_free = (uint32_t)sources->worker_ids[index];
    sources->worker_ids[index] = peer->id;
    return index;
}

void ucp_sources_cleanup(ucp_sources_t *sources)
{
    ucs_map_cleanup(&sources->indexes);
    free(sources->worker_ids);
}
