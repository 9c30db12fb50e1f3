/* Memory that other processes on the host can map without the allocating process's participation.
 *
 * Blocks come from one file, and an offset is never reused, so a peer that still maps a freed block
 * cannot reach a live one. The page before a block holds its generation word. */
#pragma once

#include <ucs/arch/atomic.h>

#include <sys/types.h>

/* Not thread-safe. */
typedef struct {
    int fd; /* -1 until the first block */
    uint64_t inode, size;
} ucs_arena_t;

/* Wire format: with the allocating process's pid, it lets a peer map a block. */
typedef struct {
    uint64_t inode, offset, length;
    uint64_t generation; /* random; 0 in a null reference */
    int64_t fd;
} ucs_arena_ref_t;
static_assert(sizeof(ucs_arena_ref_t) == 40);

/* A block, as its owner or a peer maps it. */
typedef struct {
    char *data;
    uint64_t *generation; /* equals ref.generation until the owner frees the block */
    ucs_arena_ref_t ref;
} ucs_arena_block_t;

void ucs_arena_init(ucs_arena_t *arena);
void ucs_arena_cleanup(ucs_arena_t *arena);

/* Allocates zeroed whole pages. A non-null `fixed` is their address, as with MAP_FIXED. */
ucs_status_t ucs_arena_alloc(ucs_arena_t *arena, size_t length, void *fixed,
                             ucs_arena_block_t *block);
void ucs_arena_free(ucs_arena_t *arena, const ucs_arena_block_t *block);

/* Returns false, with no log line, if the kernel denies access or the block was freed. */
bool ucs_arena_attach(pid_t owner, const ucs_arena_ref_t *ref, ucs_arena_block_t *block);
void ucs_arena_detach(const ucs_arena_block_t *block);

static inline bool ucs_arena_is_live(const ucs_arena_block_t *block)
{
    return ucs_load_relaxed(block->generation) == block->ref.generation;
}
