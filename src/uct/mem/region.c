#include <ucs/debug/assert.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <uct/mem/region.h>

#include <sched.h>
#include <search.h>
#include <stdlib.h>

void uct_region_table_init(uct_region_table_t *table)
{
    *table = (uct_region_table_t){.lock = PTHREAD_MUTEX_INITIALIZER,
                                  .allocations_lock = PTHREAD_RWLOCK_INITIALIZER};
    ucs_list_init(&table->free_regions);
    ucs_list_init(&table->readers);
}

void uct_region_table_cleanup(uct_region_table_t *table)
{
    for (size_t i = 0; i < UCT_REGION_CHUNK_COUNT && table->chunks[i]; i++)
        free(table->chunks[i]);
}

void uct_region_set_init(uct_region_set_t *set, uct_region_table_t *table)
{
    set->table = table;
    ucs_arena_init(&set->arena);
    ucs_list_init(&set->regions);
}

void uct_region_set_cleanup(uct_region_set_t *set)
{
    ucs_list_for_each(uct_region_t, region, &set->regions, link)
        uct_region_destroy(set, region);
    ucs_arena_cleanup(&set->arena);
}

void uct_region_reader_init(uct_region_reader_t *reader, uct_region_table_t *table)
{
    *reader = (uct_region_reader_t){.table = table};
    pthread_mutex_lock(&table->lock);
    ucs_list_append(&table->readers, &reader->link);
    pthread_mutex_unlock(&table->lock);
}

void uct_region_reader_cleanup(uct_region_reader_t *reader)
{
    pthread_mutex_lock(&reader->table->lock);
    ucs_list_remove(&reader->link);
    pthread_mutex_unlock(&reader->table->lock);
}

/* Orders the arena blocks `left` and `right` by address. Blocks that overlap compare equal. */
static int compare_blocks(const void *left, const void *right)
{
    const ucs_arena_block_t *a = left, *b = right;
    return (uintptr_t)a->data + a->ref.length <= (uintptr_t)b->data
               ? -1
               : (uintptr_t)b->data + b->ref.length <= (uintptr_t)a->data;
}

/* Returns a region of `table` whose block overlaps `length` bytes at `address`, or nullptr. */
static const uct_region_t *find_overlap(uct_region_table_t *table, const void *address,
                                        size_t length)
{
    const ucs_arena_block_t range = {.data = (char *)address, .ref.length = length};

    pthread_rwlock_rdlock(&table->allocations_lock);
    ucs_arena_block_t **node = tfind(&range, &table->allocations, compare_blocks);
    const uct_region_t *region = node ? ucs_container_of(*node, uct_region_t, block) : nullptr;
    pthread_rwlock_unlock(&table->allocations_lock);
    return region;
}

const uct_region_t *uct_region_find_allocated(uct_region_table_t *table, const void *address)
{
    return ucs_load_relaxed(&table->has_allocations) ? find_overlap(table, address, 1) : nullptr;
}

/* Sets *region_p to an unused struct of `table`, whose `lock` the caller holds. */
static ucs_status_t allocate_slot(uct_region_table_t *table, uct_region_t **region_p)
{
    size_t index = table->region_count;

    if (!ucs_list_is_empty(&table->free_regions)) {
        *region_p = ucs_list_first(&table->free_regions, uct_region_t, link);
        ucs_list_remove(&(*region_p)->link);
        return UCS_OK;
    }
    if (index == UCS_BIT(UCT_REGION_INDEX_BITS))
        return ucs_fail(UCS_ERR_EXCEEDS_LIMIT,
                        "the limit of %zu memory regions is reached; unmap some", index);

    uct_region_t **chunk = &table->chunks[index / UCT_REGIONS_PER_CHUNK];
    if (!*chunk) /* pairs with the acquire in uct_region_get_slot */
        ucs_store_release(chunk, calloc(UCT_REGIONS_PER_CHUNK, sizeof(**chunk)));
    if (!*chunk)
        return ucs_fail_errno("mapping memory");
    *region_p = &(*chunk)[index % UCT_REGIONS_PER_CHUNK];
    (*region_p)->index = table->region_count++;
    return UCS_OK;
}

/* Gives `region` an arena block of `length` bytes, at `fixed_address` unless that is nullptr. */
static ucs_status_t allocate_block(uct_region_t *region, size_t length, void *fixed_address)
{
    uct_region_table_t *table = region->set->table;

    pthread_mutex_lock(&table->lock);
    ucs_status_t status =
        fixed_address && find_overlap(table, fixed_address, length)
            ? ucs_fail(UCS_ERR_ALREADY_EXISTS,
                       "the fixed address %p is inside an earlier allocation; unmap that first",
                       fixed_address)
            : ucs_arena_alloc(&region->set->arena, length, fixed_address, &region->block);
    if (status == UCS_OK && !region->gpu) {
        region->address = region->block.data;
        pthread_rwlock_wrlock(&table->allocations_lock);
        if (!tsearch(&region->block, &table->allocations, compare_blocks))
            status = ucs_fail_errno("mapping memory");
        pthread_rwlock_unlock(&table->allocations_lock);
        ucs_store_relaxed(&table->has_allocations, true);
    }
    pthread_mutex_unlock(&table->lock);
    return status;
}

/* Allocates the memory of `region`, or detects its GPU, as `params` requests. */
static ucs_status_t acquire_memory(uct_region_t *region, const uct_region_params_t *params)
{
    ucs_status_t status = UCS_OK;

    if (!params->allocate) {
        if (params->memory_type != UCS_MEMORY_TYPE_HOST && uct_gpu_load_drivers())
            status = uct_gpu_detect_memory(region->address, &region->gpu);
    } else if (!uct_gpu_is_memory_type(params->memory_type)) {
        return allocate_block(region, region->length, params->address);
    } else if ((status = uct_gpu_get_current(params->memory_type, &region->gpu)) == UCS_OK) {
        status = region->gpu->ops->alloc(region->gpu, region->length, (void **)&region->address);
        region->owns_gpu_memory = status == UCS_OK;
    }
    return status == UCS_OK && region->gpu ? allocate_block(region, 1, nullptr) : status;
}

/* Releases the resources of `region`, and returns its struct to the table. Its `key` is 0. */
static void release_region(uct_region_t *region)
{
    uct_region_table_t *table = region->set->table;
    uct_gpu_t *gpu = region->gpu;
    void *gpu_allocation = region->owns_gpu_memory ? region->address : nullptr;

    for (unsigned i = 0; i < region->registration_count; i++)
        region->registrations[i].domain->mem_dereg(&region->registrations[i]);

    pthread_mutex_lock(&table->lock);
    if (region->block.data) {
        pthread_rwlock_wrlock(&table->allocations_lock);
        tdelete(&region->block, &table->allocations, compare_blocks);
        pthread_rwlock_unlock(&table->allocations_lock);
        ucs_arena_free(&region->set->arena, &region->block);
    }
    ucs_list_remove(&region->link);
    ucs_list_prepend(&table->free_regions, &region->link);
    pthread_mutex_unlock(&table->lock);

    if (gpu) /* the copies of a transfer continue between its frames */
        gpu->ops->synchronize(gpu);
    if (gpu_allocation)
        gpu->ops->free(gpu, gpu_allocation);
}

ucs_status_t uct_region_create(uct_region_set_t *set, const uct_region_params_t *params,
                               uct_region_t **region_p)
{
    uct_region_t *region = nullptr;

    pthread_mutex_lock(&set->table->lock);
    ucs_status_t status = allocate_slot(set->table, &region);
    if (region)
        ucs_list_append(&set->regions, &region->link);
    pthread_mutex_unlock(&set->table->lock);
    if (!region)
        return status;

    /* Not a struct assignment, because readers with stale keys load region->key at any time. */
    region->set = set;
    region->address = params->address;
    region->length = params->length;
    region->gpu = nullptr;
    region->owns_gpu_memory = false;
    region->block = (ucs_arena_block_t){};
    region->registration_count = 0;
    if (region->length > 0 && (status = acquire_memory(region, params)) != UCS_OK) {
        release_region(region);
        return status;
    }
    region->access = params->access | (region->gpu ? 0 : UCT_ACCESS_CPU);
    /* Pairs with the load in uct_region_enter. */
    ucs_store_release(&region->key, (ucs_random() | 1) << UCT_REGION_INDEX_BITS | region->index);
    *region_p = region;
    return UCS_OK;
}

/* Waits until no reader is inside `region`, whose key was invalidated. */
static void wait_for_readers(const uct_region_t *region)
{
    uct_region_table_t *table = region->set->table;

    pthread_mutex_lock(&table->lock);
    ucs_list_for_each(uct_region_reader_t, reader, &table->readers, link) {
        while (__atomic_load_n(&reader->region, __ATOMIC_SEQ_CST) == region)
            sched_yield();
    }
    pthread_mutex_unlock(&table->lock);
}

bool uct_region_destroy(uct_region_set_t *set, uct_region_t *region)
{
    if (!region || region->set != set || !ucs_exchange(&region->key, 0))
        return false;
    wait_for_readers(region);
    release_region(region);
    return true;
}

ucs_status_t uct_region_register(uct_region_t *region, uct_domain_t *domain, unsigned access,
                                 ucs_log_level_t level)
{
    ucs_assert(region->registration_count < UCT_MAX_DOMAINS);
    if (region->length == 0)
        return UCS_OK;

    ucs_status_t status = domain->mem_reg(domain, region->address, region->length, access, level,
                                          &region->registrations[region->registration_count]);
    region->registration_count += status == UCS_OK;
    return status;
}

const uct_mr_t *uct_region_find_registration(const uct_region_t *region, const uct_domain_t *domain,
                                             const void *buffer, size_t length, unsigned access)
{
    if (!region || (access & ~region->access) ||
        !ucs_range_contains((uintptr_t)region->address, region->length, (uintptr_t)buffer, length))
        return nullptr;
    for (unsigned i = 0; i < region->registration_count; i++) {
        if (region->registrations[i].domain == domain)
            return &region->registrations[i];
    }
    return nullptr;
}
