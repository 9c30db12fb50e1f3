#include <ucp/tag/unexpected.h>

#include <stdlib.h>
#include <sys/mman.h>

constexpr size_t SLAB_SIZE = 64 * UCS_KIB; /* a mapping, so freeing a slab returns its memory */
constexpr size_t MIN_SLABS = 16;           /* up to this many are never compacted */
constexpr size_t MAX_SPARSITY = 8;         /* slab bytes per live byte before a compaction */
constexpr size_t MIN_SCAN_COUNT = 64; /* entries that searches visit before creating an index */
constexpr size_t MAX_INITIAL_KEYS = 64 * UCS_KIB;

struct ucp_slab {
    ucs_list_t link;
    uint32_t used_size;  /* including this header */
    uint32_t live_count; /* entries that are not UCP_UNEXPECTED_FREED */
};

/* Makes equal keys for different sources unlikely. */
constexpr uint64_t SOURCE_SALT = 0x9e3779b97f4a7c15;

/* Adjacent entries with one key. */
typedef struct ucp_run {
    char *start;
    uint32_t bytes, next;
} run_t;

static inline size_t get_entry_size(size_t length)
{
    return sizeof(ucp_unexpected_entry_t) + ucs_align_up(length, alignof(ucp_unexpected_entry_t));
}

static inline ucp_slab_t *get_last_slab(const ucp_unexpected_t *queue)
{
    return ucs_container_of(queue->slabs.prev, ucp_slab_t, link);
}

static inline ucp_unexpected_entry_t *get_entry(const ucp_slab_t *slab, size_t offset)
{
    return (ucp_unexpected_entry_t *)((char *)slab + offset);
}

/* Returns the start of the slab after `node`, which is the link of a slab or the list head. */
static inline ucp_unexpected_position_t get_next_slab(const ucs_list_t *node)
{
    return (ucp_unexpected_position_t){.slab = ucs_list_first(node, ucp_slab_t, link),
                                       .offset = sizeof(ucp_slab_t)};
}

/* Advances `position` to the next unmatched entry and returns that entry, or nullptr. */
static inline ucp_unexpected_entry_t *find_unmatched(const ucp_unexpected_t *queue,
                                                     ucp_unexpected_position_t *position,
                                                     size_t *visit_count)
{
    for (;;) {
        while (position->offset == position->slab->used_size || position->slab->live_count == 0) {
            if (position->slab == get_last_slab(queue))
                return nullptr;
            *position = get_next_slab(&position->slab->link);
        }
        ucp_unexpected_entry_t *entry = get_entry(position->slab, position->offset);
        ++*visit_count;
        if (entry->state == UCP_UNEXPECTED_UNMATCHED)
            return entry;
        position->offset += get_entry_size(entry->length);
    }
}

void ucp_unexpected_init(ucp_unexpected_t *queue, ucp_worker_t *worker)
{
    *queue = (ucp_unexpected_t){.worker = worker};
    ucs_list_init(&queue->slabs);
}

static void destroy_indexes(ucp_unexpected_t *queue)
{
    while (queue->index_count > 0) {
        ucp_unexpected_index_t *index = &queue->indexes[--queue->index_count];
        ucs_map_cleanup(&index->chains);
        free(index->runs);
    }
    queue->scanned_count = 0;
}

void ucp_unexpected_cleanup(ucp_unexpected_t *queue)
{
    destroy_indexes(queue);
    ucs_list_for_each(ucp_slab_t, slab, &queue->slabs, link)
        munmap(slab, SLAB_SIZE);
    if (queue->spare)
        munmap(queue->spare, SLAB_SIZE);
}

static void free_slab(ucp_unexpected_t *queue, ucp_slab_t *slab)
{
    ucs_assert(slab != get_last_slab(queue) && queue->index_count == 0);
    if (queue->head.slab == slab)
        queue->head = get_next_slab(&slab->link);
    ucs_list_remove(&slab->link);
    queue->slab_count--;
    queue->pinned_slab_count = ucs_min(queue->pinned_slab_count, queue->slab_count);
    queue->worker->unexpected_bytes -= SLAB_SIZE;
    if (queue->spare)
        munmap(slab, SLAB_SIZE);
    else
        queue->spare = slab;
}

/* Indexes point into empty slabs, so the indexes are destroyed first. */
static UCS_F_NOINLINE void free_empty_slabs(ucp_unexpected_t *queue)
{
    destroy_indexes(queue);
    ucs_list_for_each(ucp_slab_t, slab, &queue->slabs, link) {
        if (slab->live_count == 0 && slab != get_last_slab(queue))
            free_slab(queue, slab);
    }
    queue->empty_slab_count = 0;
}

static UCS_F_NOINLINE void retire_slab(ucp_unexpected_t *queue, ucp_slab_t *slab)
{
    if (queue->index_count == 0)
        free_slab(queue, slab);
    else if (2 * ++queue->empty_slab_count > queue->slab_count + MIN_SLABS)
        free_empty_slabs(queue);
}

static UCS_F_NOINLINE bool add_slab(ucp_unexpected_t *queue)
{
    ucp_slab_t *previous = queue->slab_count ? get_last_slab(queue) : nullptr;
    ucp_slab_t *slab =
        queue->spare ? queue->spare
                     : mmap(nullptr, SLAB_SIZE, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | (previous ? MAP_POPULATE : 0), -1, 0);
    if (slab == MAP_FAILED)
        return false;

    *slab = (ucp_slab_t){.used_size = sizeof(*slab)};
    ucs_list_append(&queue->slabs, &slab->link);
    queue->spare = nullptr;
    queue->slab_count++;
    if (!previous) { /* the last slab is never freed, so the limit does not count it */
        queue->head = get_next_slab(&queue->slabs);
        return true;
    }
    queue->worker->unexpected_bytes += SLAB_SIZE;
    if (previous->live_count == 0)
        retire_slab(queue, previous);
    return true;
}

ucp_unexpected_entry_t *ucp_unexpected_append(ucp_unexpected_t *queue, ucp_tag_t tag,
                                              uint32_t source, size_t length)
{
    size_t size = get_entry_size(length);
    if (ucs_unlikely(queue->slab_count == 0 ||
                     get_last_slab(queue)->used_size + size > SLAB_SIZE) &&
        !add_slab(queue))
        return nullptr;

    ucp_slab_t *slab = get_last_slab(queue);
    ucp_unexpected_entry_t *entry = get_entry(slab, slab->used_size);
    *entry = (ucp_unexpected_entry_t){.tag = tag,
                                      .offset = (uint16_t)slab->used_size,
                                      .length = (uint16_t)length,
                                      .source = source};
    slab->used_size += size;
    slab->live_count++;
    queue->unmatched_count++;
    queue->live_bytes += size;
    return entry;
}

/* Whether `slab` has a UCP_UNEXPECTED_MATCHED entry, to which a caller holds a pointer. */
static bool is_slab_pinned(const ucp_slab_t *slab)
{
    for (size_t offset = sizeof(*slab); offset < slab->used_size;) {
        const ucp_unexpected_entry_t *entry = get_entry(slab, offset);
        if (entry->state == UCP_UNEXPECTED_MATCHED)
            return true;
        offset += get_entry_size(entry->length);
    }
    return false;
}

/* Appends the unmatched entries of `slab` to `target`, an earlier slab or nullptr, and those that
 * do not fit to the start of `slab`. Returns the slab to append to next. */
static ucp_slab_t *move_entries(ucp_slab_t *target, ucp_slab_t *slab)
{
    size_t end = slab->used_size;

    slab->used_size = sizeof(*slab);
    slab->live_count = 0;
    for (size_t offset = sizeof(*slab), size; offset < end; offset += size) {
        ucp_unexpected_entry_t *entry = get_entry(slab, offset);
        size = get_entry_size(entry->length);
        if (entry->state != UCP_UNEXPECTED_UNMATCHED)
            continue;
        if (!target || target->used_size + size > SLAB_SIZE)
            target = slab;
        entry = memmove(get_entry(target, target->used_size), entry, size);
        entry->offset = (uint16_t)target->used_size;
        if (entry->is_rdesc)
            ucp_unexpected_entry_get_rdesc(entry)->entry = entry;
        target->used_size += size;
        target->live_count++;
    }
    return target;
}

/* Packs the unmatched entries into the fewest slabs, in arrival order, and frees the rest. */
static UCS_F_NOINLINE void compact_slabs(ucp_unexpected_t *queue)
{
    ucp_slab_t *target = nullptr;

    queue->pinned_slab_count = 0;
    ucs_list_for_each(ucp_slab_t, slab, &queue->slabs, link) {
        bool is_pinned = is_slab_pinned(slab);
        queue->pinned_slab_count += is_pinned;
        target = is_pinned ? nullptr : move_entries(target, slab);
    }
    queue->head = get_next_slab(&queue->slabs);
    free_empty_slabs(queue);
}

/* A pinned slab also keeps its successor from being merged, so it counts twice; the third count
 * amortizes the compaction. */
static inline bool is_queue_sparse(const ucp_unexpected_t *queue)
{
    return queue->slab_count > MIN_SLABS &&
           queue->slab_count - MIN_SLABS >
               MAX_SPARSITY * queue->live_bytes / SLAB_SIZE + 3 * queue->pinned_slab_count;
}

ucp_unexpected_entry_t *ucp_unexpected_detach(ucp_unexpected_t *queue,
                                              ucp_unexpected_entry_t *entry)
{
    size_t size = get_entry_size(entry->length);
    ucp_rdesc_t *storage =
        queue->slab_count > MIN_SLABS ? ucp_rdesc_new(queue->worker, size, 1) : nullptr;
    if (!storage)
        return entry;

    ucp_unexpected_entry_t *copy = memcpy(ucp_rdesc_to_user_data(storage), entry, size);
    copy->offset = 0;
    if (copy->is_rdesc)
        ucp_unexpected_entry_get_rdesc(copy)->entry = copy;
    ucp_unexpected_free(queue, entry);
    return copy;
}

void ucp_unexpected_free(ucp_unexpected_t *queue, ucp_unexpected_entry_t *entry)
{
    ucs_assert(entry->state == UCP_UNEXPECTED_MATCHED);
    if (ucs_unlikely(entry->offset == 0)) {
        ucp_rdesc_release(ucp_rdesc_from_user_data(entry));
        return;
    }

    ucp_slab_t *slab = (ucp_slab_t *)((char *)entry - entry->offset);
    entry->state = UCP_UNEXPECTED_FREED;
    queue->live_bytes -= get_entry_size(entry->length);
    if (--slab->live_count == 0 && slab != get_last_slab(queue))
        retire_slab(queue, slab);
    if (ucs_unlikely(is_queue_sparse(queue)))
        compact_slabs(queue);
    if (queue->unmatched_count > 0)
        return;

    if (ucs_unlikely(queue->index_count > 0))
        free_empty_slabs(queue);
    slab = get_last_slab(queue);
    if (slab->live_count == 0) /* reuse the cache lines */
        slab->used_size = sizeof(*slab);
    queue->head = (ucp_unexpected_position_t){.slab = slab, .offset = slab->used_size};
    queue->scanned_count = 0;
}

void ucp_unexpected_mark_sources(const ucp_unexpected_t *queue, bool *is_used)
{
    ucp_unexpected_position_t position = queue->head;
    size_t visit_count = 0;

    for (ucp_unexpected_entry_t *entry;
         queue->unmatched_count && (entry = find_unmatched(queue, &position, &visit_count));
         position.offset += get_entry_size(entry->length))
        is_used[entry->source] = true;
}

static inline bool is_match(const ucp_unexpected_entry_t *entry, ucp_tag_t tag, ucp_tag_t mask,
                            uint32_t source)
{
    return ((entry->tag ^ tag) & mask) == 0 && (ucs_likely(!source) || entry->source == source);
}

static inline uint64_t make_key(const ucp_unexpected_index_t *index, ucp_tag_t tag, uint32_t source)
{
    return (tag & index->mask) + source * index->salt;
}

static ucp_unexpected_entry_t *search_linear(ucp_unexpected_t *queue,
                                             ucp_unexpected_position_t position, ucp_tag_t tag,
                                             ucp_tag_t mask, uint32_t source)
{
    ucp_unexpected_entry_t *entry;
    size_t visit_count = 0;

    while ((entry = find_unmatched(queue, &position, &visit_count)) &&
           !is_match(entry, tag, mask, source))
        position.offset += get_entry_size(entry->length);
    queue->scanned_count += visit_count;
    return entry;
}

/* `chain` is an entry pointer if its key has one entry, and otherwise 2 * run index + 1. */
static inline run_t *get_last_run(const ucp_unexpected_index_t *index, const void *chain)
{
    return (uintptr_t)chain % 2 ? &index->runs[(uintptr_t)chain / 2] : nullptr;
}

static void add_run(ucp_unexpected_index_t *index, ucs_map_entry_t *chain,
                    ucp_unexpected_entry_t *entry)
{
    run_t *last = get_last_run(index, chain->value);
    uint32_t size = get_entry_size(entry->length);

    if (last && last->start + last->bytes == (char *)entry) {
        last->bytes += size;
        return;
    }
    uint32_t run_index = index->run_count++;
    index->runs[run_index] =
        (run_t){.start = (char *)entry, .bytes = size, .next = last ? last->next : run_index};
    if (last)
        last->next = run_index;
    chain->value = (void *)(2 * (uintptr_t)run_index + 1);
}

static bool extend_chain(ucp_unexpected_index_t *index, ucs_map_entry_t *chain,
                         ucp_unexpected_entry_t *entry)
{
    if (index->run_count + 2 > index->run_capacity) {
        size_t capacity = 2 * index->run_capacity + 64;
        run_t *runs =
            capacity <= UINT32_MAX ? realloc(index->runs, capacity * sizeof(*runs)) : nullptr;
        if (!runs)
            return false;
        index->runs = runs;
        index->run_capacity = capacity;
    }
    if (!get_last_run(index, chain->value))
        add_run(index, chain, chain->value);
    add_run(index, chain, entry);
    return true;
}

static inline bool index_entry(ucp_unexpected_index_t *index, ucp_unexpected_entry_t *entry)
{
    ucs_map_entry_t *chain =
        ucs_map_get_or_insert(&index->chains, make_key(index, entry->tag, entry->source));

    if (!chain || chain->value)
        return chain && extend_chain(index, chain, entry);
    chain->value = entry;
    return true;
}

/* Also removes the matched entries at the front of the chain. */
static inline ucp_unexpected_entry_t *find_in_chain(ucp_unexpected_index_t *index, ucp_tag_t key)
{
    ucp_unexpected_entry_t *chain = ucs_map_get(&index->chains, key);
    run_t *last = get_last_run(index, chain);

    if (!last)
        return chain && chain->state == UCP_UNEXPECTED_UNMATCHED ? chain : nullptr;
    for (;;) {
        run_t *first = &index->runs[last->next];
        while (first->bytes > 0) {
            ucp_unexpected_entry_t *entry = (ucp_unexpected_entry_t *)first->start;
            if (entry->state == UCP_UNEXPECTED_UNMATCHED)
                return entry;
            first->start += get_entry_size(entry->length);
            first->bytes -= get_entry_size(entry->length);
        }
        if (first == last)
            return nullptr;
        last->next = first->next;
    }
}

static ucp_unexpected_entry_t *search_index(ucp_unexpected_t *queue, ucp_unexpected_index_t *index,
                                            ucp_tag_t tag, uint32_t source)
{
    ucp_unexpected_entry_t *entry = find_in_chain(index, make_key(index, tag, source));
    size_t visit_count = 0;

    if (entry)
        return !source || is_match(entry, tag, index->mask, source)
                   ? entry
                   : search_linear(queue, queue->head, tag, index->mask, source);
    while ((entry = find_unmatched(queue, &index->end, &visit_count)) &&
           !is_match(entry, tag, index->mask, source)) {
        if (!index_entry(index, entry))
            return search_linear(queue, index->end, tag, index->mask, source);
        index->end.offset += get_entry_size(entry->length);
    }
    return entry;
}

static ucp_unexpected_index_t *get_index(ucp_unexpected_t *queue, ucp_tag_t mask, uint64_t salt)
{
    for (unsigned i = 0; i < queue->index_count; i++) {
        if (queue->indexes[i].mask == mask && queue->indexes[i].salt == salt)
            return &queue->indexes[i];
    }
    if (queue->scanned_count <= queue->unmatched_count / 2 + MIN_SCAN_COUNT ||
        queue->index_count == UCP_MAX_MASKS)
        return nullptr;

    ucp_unexpected_index_t *index = &queue->indexes[queue->index_count++];
    *index = (ucp_unexpected_index_t){.mask = mask, .salt = salt, .end = queue->head};
    ucs_map_reserve(&index->chains, ucs_min(queue->unmatched_count, MAX_INITIAL_KEYS));
    return index;
}

ucp_unexpected_entry_t *ucp_unexpected_find(ucp_unexpected_t *queue, ucp_tag_t tag, ucp_tag_t mask,
                                            uint32_t source)
{
    size_t visit_count = 0;
    ucp_unexpected_entry_t *oldest =
        queue->unmatched_count ? find_unmatched(queue, &queue->head, &visit_count) : nullptr;

    if (!oldest || is_match(oldest, tag, mask, source))
        return oldest;
    ucp_unexpected_index_t *index = get_index(queue, mask, source ? SOURCE_SALT : 0);
    return index ? search_index(queue, index, tag, source)
                 : search_linear(queue, queue->head, tag, mask, source);
}
