#include <ucp/proto/shm_cache.h>

#include <stdlib.h>

constexpr size_t MAX_MAPPINGS = 1024; /* per worker */
constexpr size_t MIN_SWEEP_COUNT = 16;

typedef struct {
    ucs_arena_block_t block;
    ucp_peer_t *peer;
    ucs_list_t lru_link;
} mapping_t;

static void unmap_entry(mapping_t *mapping)
{
    ucp_worker_t *worker = mapping->peer->worker;

    worker->mapping_cache.count--;
    worker->mapping_cache.live_count =
        ucs_min(worker->mapping_cache.live_count, worker->mapping_cache.count);
    ucs_list_remove(&mapping->lru_link);
    ucs_arena_detach(&mapping->block);
    free(mapping);
}

void ucp_shm_cache_clear(ucp_peer_t *peer)
{
    mapping_t *mapping;

    for (size_t index = 0; (mapping = ucs_map_get_next(&peer->rndv.mappings, &index));)
        unmap_entry(mapping);
    ucs_map_cleanup(&peer->rndv.mappings);
}

/* Returns false, and keeps `mapping`, if a receive may still read from it. */
static bool evict_entry(mapping_t *mapping)
{
    const ucs_arena_block_t *block = &mapping->block;

    ucs_list_for_each(ucp_request_t, request, &mapping->peer->rndv.stall_recvs, recv.stall_link) {
        if ((uintptr_t)request->recv.mapped_source - (uintptr_t)block->data < block->ref.length)
            return false;
    }
    ucs_map_remove(&mapping->peer->rndv.mappings, block->ref.generation);
    unmap_entry(mapping);
    return true;
}

/* Evicts the blocks that the peers have freed, each time the cache has doubled, and then the
 * least recently used block if the cache is full. Returns whether an entry can be added. */
static bool reserve_entry(ucp_worker_t *worker)
{
    auto cache = &worker->mapping_cache;

    if (cache->count >= 2 * cache->live_count + MIN_SWEEP_COUNT) {
        ucs_list_for_each(mapping_t, mapping, &cache->lru, lru_link) {
            if (!ucs_arena_is_live(&mapping->block))
                evict_entry(mapping);
        }
        cache->live_count = cache->count;
    }
    if (cache->count < MAX_MAPPINGS)
        return true;
    ucs_list_for_each(mapping_t, mapping, &cache->lru, lru_link) {
        if (evict_entry(mapping))
            return true;
    }
    return false;
}

static mapping_t *add_entry(ucp_lane_t *lane, const ucs_arena_ref_t *ref)
{
    if (!lane->conn->pid || lane->peer->rndv.cannot_map || !reserve_entry(lane->worker))
        return nullptr;

    mapping_t *mapping = malloc(sizeof(*mapping));
    if (mapping && ucs_arena_attach(lane->conn->pid, ref, &mapping->block)) {
        if (ucs_map_put(&lane->peer->rndv.mappings, ref->generation, mapping) == UCS_OK) {
            mapping->peer = lane->peer;
            ucs_list_init(&mapping->lru_link);
            lane->worker->mapping_cache.count++;
            return mapping;
        }
        ucs_arena_detach(&mapping->block);
    }
    free(mapping);
    lane->peer->rndv.cannot_map = true;
    return nullptr;
}

char *ucp_shm_cache_get(ucp_lane_t *lane, const ucp_shm_ref_t *shm_ref, size_t length)
{
    mapping_t *mapping = ucs_map_get(&lane->peer->rndv.mappings, shm_ref->block.generation);

    if (!mapping && !(mapping = add_entry(lane, &shm_ref->block)))
        return nullptr;
    ucs_list_remove(&mapping->lru_link);
    ucs_list_append(&lane->worker->mapping_cache.lru, &mapping->lru_link);
    return ucs_range_contains(0, mapping->block.ref.length, shm_ref->offset, length)
               ? mapping->block.data + shm_ref->offset
               : nullptr;
}
