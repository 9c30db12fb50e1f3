/* Assigns short indexes to the senders of unexpected messages, because an entry is too small for a
 * worker id and may outlive its peer. A zeroed ucp_sources_t is an empty table. */
#pragma once

#include <ucp/tag/unexpected.h>

typedef struct {
    uint64_t *worker_ids; /* by index, from 1; a free element holds the next free index */
    ucs_map_t indexes;    /* by worker id */
    uint32_t count, capacity, first_free;
    size_t live_count; /* after the last collect_unused_indexes */
} ucp_sources_t;

/* Returns the index of `worker_id`, or 0 if no unexpected message can be from that worker. */
static inline uint32_t ucp_sources_find(const ucp_sources_t *sources, uint64_t worker_id)
{
    return (uint32_t)(uintptr_t)ucs_map_get(&sources->indexes, worker_id);
}

/* Returns the index of `peer`, or 0 if out of memory. The index is valid while `peer` exists or an
 * unmatched entry of `queue` has that index. */
uint32_t ucp_sources_add(ucp_sources_t *sources, ucp_unexpected_t *queue, const ucp_peer_t *peer);

void ucp_sources_cleanup(ucp_sources_t *sources);
