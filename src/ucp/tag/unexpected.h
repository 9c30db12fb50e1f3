/* The queue of unexpected messages: entries in slabs, in arrival order.
 *
 * An arrival is only an append. Searches are linear until they have cost about as much as an index
 * would; then a search creates an index for its mask, and extends it only up to its match.
 *
 * ucp_unexpected_free compacts sparse slabs, so it may move any UCP_UNEXPECTED_UNMATCHED entry. */
#pragma once

#include <ucp/proto/rdesc.h>
#include <ucp/tag/expected.h>

constexpr size_t UCP_UNEXPECTED_MAX_INLINE = 1024;
constexpr int UCP_SOURCE_BITS = 21;

typedef enum : uint8_t {
    UCP_UNEXPECTED_UNMATCHED,
    UCP_UNEXPECTED_MATCHED, /* searches skip the entry, but its memory is in use */
    UCP_UNEXPECTED_FREED
} ucp_unexpected_state_t;

/* A ucp_tag_message_h points to an entry. */
typedef struct ucp_recv_desc {
    ucp_tag_t tag;
    uint16_t offset; /* in its slab, or 0 after ucp_unexpected_detach */
    uint16_t length; /* of the payload */
    ucp_unexpected_state_t state;
    uint32_t is_rdesc : 1;             /* the payload starts with a ucp_rdesc_t pointer */
    uint32_t has_immediate : 1;        /* the payload ends with the immediate data */
    uint32_t is_excess : 1;            /* stored past UCX_MAX_UNEXPECTED; see flow_control.h */
    uint32_t source : UCP_SOURCE_BITS; /* see sources.h */
    alignas(8) char payload[];
} ucp_unexpected_entry_t;

static_assert(sizeof(ucp_unexpected_entry_t) == 16, "a message of 8 bytes takes 24");

typedef struct ucp_slab ucp_slab_t;

typedef struct {
    ucp_slab_t *slab; /* nullptr before the first append */
    size_t offset;
} ucp_unexpected_position_t;

typedef struct {
    ucp_tag_t mask;
    uint64_t salt; /* key = (tag & mask) + source * salt; 0 in an index for any source */
    ucp_unexpected_position_t end; /* of the indexed entries */
    ucs_map_t chains;              /* by key: an entry, or the last run of a circular list */
    struct ucp_run *runs;
    size_t run_count, run_capacity;
} ucp_unexpected_index_t;

typedef struct {
    size_t unmatched_count;
    ucp_unexpected_position_t head; /* no unmatched entry precedes this position */
    ucs_list_t slabs;
    size_t slab_count, empty_slab_count;
    size_t live_bytes;        /* total size of the entries that are not UCP_UNEXPECTED_FREED */
    size_t pinned_slab_count; /* slabs that the last compaction skipped */
    ucp_slab_t *spare;
    ucp_worker_t *worker; /* its `unexpected_bytes` counts the slabs */
    size_t scanned_count; /* entries that linear searches have visited */
    unsigned index_count;
    ucp_unexpected_index_t indexes[UCP_MAX_MASKS];
} ucp_unexpected_t;

void ucp_unexpected_init(ucp_unexpected_t *queue, ucp_worker_t *worker);
void ucp_unexpected_cleanup(ucp_unexpected_t *queue);

/* Returns an entry with `length` uninitialized bytes of payload, or nullptr if out of memory. */
ucp_unexpected_entry_t *ucp_unexpected_append(ucp_unexpected_t *queue, ucp_tag_t tag,
                                              uint32_t source, size_t length);

/* Returns the oldest unmatched entry that matches, or nullptr. A `source` of 0 matches any. */
ucp_unexpected_entry_t *ucp_unexpected_find(ucp_unexpected_t *queue, ucp_tag_t tag, ucp_tag_t mask,
                                            uint32_t source);

static inline ucp_rdesc_t *ucp_unexpected_entry_get_rdesc(const ucp_unexpected_entry_t *entry)
{
    return *(ucp_rdesc_t *const *)entry->payload;
}

static inline size_t ucp_unexpected_entry_get_length(const ucp_unexpected_entry_t *entry)
{
    return entry->is_rdesc ? ucp_unexpected_entry_get_rdesc(entry)->length
                           : entry->length - (size_t)entry->has_immediate * UCP_IMMEDIATE_SIZE;
}

/* Sets is_used[entry->source] for each unmatched entry. */
void ucp_unexpected_mark_sources(const ucp_unexpected_t *queue, bool *is_used);

static inline void ucp_unexpected_mark_matched(ucp_unexpected_t *queue,
                                               ucp_unexpected_entry_t *entry)
{
    ucs_assert(entry->state == UCP_UNEXPECTED_UNMATCHED);
    entry->state = UCP_UNEXPECTED_MATCHED;
    queue->unmatched_count--;
}

/* For a matched `entry` that the user may hold indefinitely. Returns `entry`, or a copy outside the
 * slabs that replaces it, which bounds the number of slabs that such entries pin. */
ucp_unexpected_entry_t *ucp_unexpected_detach(ucp_unexpected_t *queue,
                                              ucp_unexpected_entry_t *entry);

/* `entry` must be matched. */
void ucp_unexpected_free(ucp_unexpected_t *queue, ucp_unexpected_entry_t *entry);
