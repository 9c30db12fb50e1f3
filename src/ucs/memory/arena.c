#include <ucs/arch/atomic.h>
#include <ucs/debug/log.h>
#include <ucs/memory/arena.h>
#include <ucs/memory/shm.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/sys.h>

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

constexpr size_t MAX_BLOCK = UCS_BIT(47);

void ucs_arena_init(ucs_arena_t *arena)
{
    *arena = (ucs_arena_t){.fd = -1};
}

void ucs_arena_cleanup(ucs_arena_t *arena)
{
    ucs_fd_close(arena->fd);
}

static bool map_block(int fd, const ucs_arena_ref_t *ref, void *fixed, ucs_arena_block_t *block)
{
    const int access = PROT_READ | PROT_WRITE;
    size_t page = ucs_get_page_size();

    /* Map the data first, or the generation page could be placed inside the `fixed` range. */
    void *data = mmap(fixed, ref->length, access, MAP_SHARED | (fixed ? MAP_FIXED : 0), fd,
                      (off_t)ref->offset);
    if (data == MAP_FAILED)
        return false;
    void *generation = mmap(nullptr, page, access, MAP_SHARED, fd, (off_t)(ref->offset - page));
    if (generation == MAP_FAILED) {
        munmap(data, ref->length);
        return false;
    }
    *block = (ucs_arena_block_t){.data = data, .generation = generation, .ref = *ref};
    return true;
}

static void unmap_block(const ucs_arena_block_t *block)
{
    munmap(block->data, block->ref.length);
    munmap(block->generation, ucs_get_page_size());
}

ucs_status_t ucs_arena_alloc(ucs_arena_t *arena, size_t length, void *fixed,
                             ucs_arena_block_t *block)
{
    if (length > MAX_BLOCK)
        return ucs_fail(UCS_ERR_NO_MEMORY,
                        "cannot allocate %zu bytes: more than an address space holds", length);
    if (arena->fd < 0) {
        struct stat file;
        arena->fd = ucs_shm_create("ferrule-arena", 0);
        if (arena->fd < 0 || fstat(arena->fd, &file) != 0)
            return ucs_fail_errno("creating shared memory");
        arena->inode = file.st_ino;
    }

    size_t page = ucs_get_page_size();
    ucs_arena_ref_t ref = {.inode = arena->inode,
                           .offset = arena->size + page,
                           .length = ucs_align_up(ucs_max(length, 1), page),
                           .generation = ucs_random(),
                           .fd = arena->fd};
    if (!ucs_shm_grow(arena->fd, ref.offset + ref.length))
        return ucs_fail_errno("allocating shared memory");
    arena->size = ref.offset + ref.length;
    if (!map_block(arena->fd, &ref, fixed, block))
        return ucs_fail_errno("mapping shared memory");
    *block->generation = ref.generation;
    return UCS_OK;
}

void ucs_arena_free(ucs_arena_t *arena, const ucs_arena_block_t *block)
{
    size_t page = ucs_get_page_size();

    ucs_store_release(block->generation, 0); /* read by ucs_arena_is_live in peers */
    fallocate(arena->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              (off_t)(block->ref.offset - page), (off_t)(block->ref.length + page));
    unmap_block(block);
}

static bool contains_block(int fd, const ucs_arena_ref_t *ref)
{
    uint64_t generation;
    return ref->length <= MAX_BLOCK && ref->offset >= ucs_get_page_size() &&
           ref->offset <= INT64_MAX && ucs_shm_is_valid(fd, ref->offset + ref->length) &&
           pread(fd, &generation, sizeof(generation), (off_t)(ref->offset - ucs_get_page_size())) ==
               sizeof(generation) &&
           generation == ref->generation;
}

bool ucs_arena_attach(pid_t owner, const ucs_arena_ref_t *ref, ucs_arena_block_t *block)
{
    char path[64];
    struct stat file;

    /* stat precedes open, because ref->fd may have been reused for a device or a pipe. */
    snprintf(path, sizeof(path), "/proc/%d/fd/%ld", owner, (long)ref->fd);
    if (!ref->generation || stat(path, &file) != 0 || !S_ISREG(file.st_mode) ||
        file.st_ino != ref->inode)
        return false;

    int fd = ucs_fd_own(open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK));
    bool mapped = fd >= 0 && contains_block(fd, ref) && map_block(fd, ref, nullptr, block);
    ucs_fd_close(fd);
    return mapped;
}

void ucs_arena_detach(const ucs_arena_block_t *block)
{
    /* An access to a freed block allocates pages, which only this process can release. */
    if (!ucs_arena_is_live(block)) {
        madvise(block->data, block->ref.length, MADV_REMOVE);
        madvise(block->generation, ucs_get_page_size(), MADV_REMOVE);
    }
    unmap_block(block);
}
