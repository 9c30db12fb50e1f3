/* A pool of equal objects, for one thread at a time. It only grows. */
#pragma once

#include <ucs/sys/base.h>

typedef struct ucs_pool_chunk ucs_pool_chunk_t;

typedef struct {
    size_t object_size;
    /* The leading bytes of a free object that the pool may overwrite; at least sizeof(void *). */
    size_t scratch_size;
    /* Optional. Each runs once per object, on the bytes after `scratch_size`. */
    void (*init)(void *user_area);
    void (*cleanup)(void *user_area);
} ucs_pool_params_t;

typedef struct {
    void *free_list;
    ucs_pool_chunk_t *chunks;
    ucs_pool_params_t params;
} ucs_pool_t;

constexpr int UCS_POOL_POISON = 0xdb; /* fills released objects in a debug build */

void ucs_pool_init(ucs_pool_t *pool, const ucs_pool_params_t *params);

/* Frees all objects, also those still in use. */
void ucs_pool_cleanup(ucs_pool_t *pool);

bool ucs_pool_grow(ucs_pool_t *pool);
void ucs_pool_poison(const ucs_pool_t *pool, void *object);
void ucs_pool_unpoison(const ucs_pool_t *pool, void *object);

/* Only when the free list is not empty. */
static inline void *ucs_pool_pop_free(ucs_pool_t *pool)
{
    void *object = pool->free_list;
    if (UCS_DEBUG_BUILD)
        ucs_pool_unpoison(pool, object);
    pool->free_list = *(void **)object;
    return object;
}

/* Returns nullptr, and logs, when memory has run out. */
static inline void *ucs_pool_get(ucs_pool_t *pool)
{
    return ucs_likely(pool->free_list) || ucs_pool_grow(pool) ? ucs_pool_pop_free(pool) : nullptr;
}

static inline void ucs_pool_put(ucs_pool_t *pool, void *object)
{
    *(void **)object = pool->free_list;
    pool->free_list = object;
    if (UCS_DEBUG_BUILD)
        ucs_pool_poison(pool, object);
}
