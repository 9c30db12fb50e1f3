/* The region table: memory that peers may access, looked up by key with no lock.
 *
 * The struct of a region is reused, and is freed only with its table, so a stale key always leads
 * to a struct whose `key` can be compared. */
#pragma once

#include <ucs/datastruct/list.h>
#include <ucs/memory/arena.h>
#include <uct/mem/memtype.h>
#include <uct/tl/rma_ops.h>

#include <pthread.h>

/* The status of an access whose key is not that of a live region. */
constexpr ucs_status_t UCT_ERR_STALE_KEY = UCS_ERR_INVALID_ADDR;

/* An access flag beside those of UCT_ACCESS_ALL: CPU loads and stores reach the memory. */
constexpr unsigned UCT_ACCESS_CPU = UCT_ACCESS_ALL + 1;

constexpr unsigned UCT_MAX_DOMAINS = 8;        /* registrations of one region */
constexpr unsigned UCT_REGION_INDEX_BITS = 22; /* the low bits of a key; the others are random */
constexpr size_t UCT_REGION_CHUNK_COUNT = 1024;
constexpr size_t UCT_REGIONS_PER_CHUNK = UCS_BIT(UCT_REGION_INDEX_BITS) / UCT_REGION_CHUNK_COUNT;

typedef struct uct_region_table uct_region_table_t;

/* The regions of one UCP context or UCT memory domain. Protected by the table's `lock`. */
typedef struct {
    uct_region_table_t *table;
    ucs_arena_t arena;
    ucs_list_t regions;
} uct_region_set_t;

/* The struct tag is that of ucp_mem_h, so a handle of either API points to a region. */
typedef struct ucp_mem {
    uint64_t key; /* 0 while the struct is unused */
    char *address;
    size_t length;
    unsigned access; /* UCT_ACCESS_* */
    unsigned index;  /* in the table */
    uct_gpu_t *gpu;  /* nullptr for host memory */
    bool owns_gpu_memory;
    /* Allocated host memory. For GPU memory, one page that shows local peers whether the region is
     * live. Otherwise block.data is nullptr. */
    ucs_arena_block_t block;
    uct_region_set_t *set;
    ucs_list_t link; /* in set->regions or the table's free_regions */
    unsigned registration_count;
    uct_mr_t registrations[UCT_MAX_DOMAINS];
} uct_region_t;

struct uct_region_table {
    uct_region_t *chunks[UCT_REGION_CHUNK_COUNT]; /* a chunk never moves */

    pthread_mutex_t lock; /* for the next three fields; the data path never takes it */
    size_t region_count;
    ucs_list_t free_regions;
    ucs_list_t readers;

    pthread_rwlock_t allocations_lock; /* held only during one operation on the tree */
    void *allocations;                 /* a tsearch tree of the regions' blocks */
    bool has_allocations;              /* read with no lock */
};

/* A hazard pointer, for one thread at a time. Readers do not contend with each other. */
typedef struct {
    uct_region_t *region; /* between uct_region_enter and uct_region_leave; else nullptr */
    uct_region_table_t *table;
    ucs_list_t link;
} uct_region_reader_t;

typedef struct {
    void *address; /* with `allocate`: the fixed address of host memory, or nullptr for any */
    size_t length;
    unsigned access;               /* a subset of UCT_ACCESS_ALL */
    ucs_memory_type_t memory_type; /* without `allocate`, any type but HOST is detected */
    bool allocate;
} uct_region_params_t;

/* Cleanup follows that of all sets and readers of `table`. */
void uct_region_table_init(uct_region_table_t *table);
void uct_region_table_cleanup(uct_region_table_t *table);

/* Cleanup destroys the remaining regions of `set`, and its arena. */
void uct_region_set_init(uct_region_set_t *set, uct_region_table_t *table);
void uct_region_set_cleanup(uct_region_set_t *set);

/* Between init and cleanup, `reader` is in table->readers, for which uct_region_destroy waits. */
void uct_region_reader_init(uct_region_reader_t *reader, uct_region_table_t *table);
void uct_region_reader_cleanup(uct_region_reader_t *reader);

/* Sets *region_p to a new region of `set`, as `params` describes it, with no registration. */
[[nodiscard]] ucs_status_t uct_region_create(uct_region_set_t *set,
                                             const uct_region_params_t *params,
                                             uct_region_t **region_p);

/* Registers `region`, whose key no peer has yet, with `domain` for the flags in `access`. Holds no
 * lock. A failure is logged at `level`, and leaves the region valid. */
ucs_status_t uct_region_register(uct_region_t *region, uct_domain_t *domain, unsigned access,
                                 ucs_log_level_t level);

/* Invalidates the key of `region`, waits until no reader is inside, and releases its registrations
 * and allocated memory. Returns false if `region` is not a live region of `set`. */
bool uct_region_destroy(uct_region_set_t *set, uct_region_t *region);

/* Returns the region of `table` whose allocated memory contains `address`, or nullptr. */
const uct_region_t *uct_region_find_allocated(uct_region_table_t *table, const void *address);

/* Returns the registration of `region` with `domain`, if the region contains `length` bytes at
 * `buffer` and has all the flags in `access`. Otherwise, or with no `region`, returns nullptr. */
const uct_mr_t *uct_region_find_registration(const uct_region_t *region, const uct_domain_t *domain,
                                             const void *buffer, size_t length, unsigned access);

/* Returns the struct of `table` at the index in `key`, or nullptr. It may hold another key. */
static inline uct_region_t *uct_region_get_slot(const uct_region_table_t *table, uint64_t key)
{
    size_t index = key & UCS_MASK(UCT_REGION_INDEX_BITS);
    /* Pairs with the release in allocate_slot. */
    uct_region_t *chunk = ucs_load_acquire(&table->chunks[index / UCT_REGIONS_PER_CHUNK]);
    return chunk && key ? &chunk[index % UCT_REGIONS_PER_CHUNK] : nullptr;
}

/* Ends the access that uct_region_enter began with `reader`. */
static inline void uct_region_leave(uct_region_reader_t *reader)
{
    ucs_store_release(&reader->region, nullptr); /* pairs with the load in wait_for_readers */
}

/* Returns the live region with `key` in the table of `reader`, or nullptr. uct_region_destroy
 * blocks until uct_region_leave, so no user callback may run between the two calls. */
static inline uct_region_t *uct_region_enter(uct_region_reader_t *reader, uint64_t key)
{
    uct_region_t *region = uct_region_get_slot(reader->table, key);
    if (ucs_unlikely(!region))
        return nullptr;

    /* Either wait_for_readers sees this store, or the load below sees the invalidated key. */
    (void)ucs_exchange(&reader->region, region);
    if (ucs_likely(__atomic_load_n(&region->key, __ATOMIC_SEQ_CST) == key))
        return region;
    uct_region_leave(reader);
    return nullptr;
}
