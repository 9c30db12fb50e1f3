#include <ucs/debug/log.h>
#include <ucs/memory/pool.h>

#include <stdlib.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#endif

constexpr size_t FIRST_CHUNK_OBJECTS = 8;
constexpr size_t MAX_CHUNK_OBJECTS = 1024;

struct ucs_pool_chunk {
    ucs_pool_chunk_t *next;
    size_t count;
    alignas(UCS_CACHE_LINE) char objects[];
};

void ucs_pool_init(ucs_pool_t *pool, const ucs_pool_params_t *params)
{
    *pool = (ucs_pool_t){.params = *params};
    pool->params.object_size = ucs_align_up(params->object_size, UCS_CACHE_LINE);
}

bool ucs_pool_grow(ucs_pool_t *pool)
{
    const ucs_pool_params_t *params = &pool->params;
    size_t count =
        pool->chunks ? ucs_min(2 * pool->chunks->count, MAX_CHUNK_OBJECTS) : FIRST_CHUNK_OBJECTS;
    ucs_pool_chunk_t *chunk =
        aligned_alloc(UCS_CACHE_LINE, sizeof(*chunk) + count * params->object_size);
    if (!chunk) {
        ucs_fail_errno("growing a memory pool");
        return false;
    }

    chunk->next = pool->chunks;
    chunk->count = count;
    pool->chunks = chunk;
    for (size_t i = count; i-- > 0;) {
        char *object = chunk->objects + i * params->object_size;
        memset(object, 0, params->object_size);
        if (params->init)
            params->init(object + params->scratch_size);
        ucs_pool_put(pool, object);
    }
    return true;
}

void ucs_pool_cleanup(ucs_pool_t *pool)
{
    const ucs_pool_params_t *params = &pool->params;

    while (pool->chunks) {
        ucs_pool_chunk_t *chunk = pool->chunks;
        pool->chunks = chunk->next;
        for (size_t i = 0; params->cleanup && i < chunk->count; i++)
            params->cleanup(chunk->objects + i * params->object_size + params->scratch_size);
        free(chunk);
    }
    pool->free_list = nullptr;
}

void ucs_pool_poison(const ucs_pool_t *pool, void *object)
{
    memset((char *)object + sizeof(void *), UCS_POOL_POISON,
           pool->params.scratch_size - sizeof(void *));
    ASAN_POISON_MEMORY_REGION(object, pool->params.scratch_size);
}

void ucs_pool_unpoison(const ucs_pool_t *pool, void *object)
{
    ASAN_UNPOISON_MEMORY_REGION(object, pool->params.scratch_size);
}
