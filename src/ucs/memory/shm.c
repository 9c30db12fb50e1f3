#include <ucs/memory/shm.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/sys.h>

#include <errno.h>
#include <fcntl.h>
#include <numa.h>
#include <numaif.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

bool ucs_shm_grow(int fd, size_t size)
{
    /* Past this limit ftruncate would raise SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
        errno = EFBIG;
        return false;
    }
    return ftruncate(fd, (off_t)size) == 0;
}

int ucs_shm_create(const char *name, size_t size)
{
    int fd = ucs_fd_own(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd >= 0 &&
        (!ucs_shm_grow(fd, size) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0)) {
        ucs_fd_close(fd);
        return -1;
    }
    return fd;
}

bool ucs_shm_is_valid(int fd, size_t size)
{
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    return seals >= 0 && (seals & F_SEAL_SHRINK) && fstat(fd, &file) == 0 &&
           (size_t)file.st_size >= size;
}

void *ucs_shm_map(int fd, size_t size)
{
    void *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (address == MAP_FAILED)
        return nullptr;
    madvise(address, size, MADV_DONTFORK);
    return address;
}

void ucs_numa_prefer_local(void *address, size_t size)
{
    unsigned node;
    if (numa_max_node() <= 0 || getcpu(nullptr, &node) != 0)
        return;

    uintptr_t start = ucs_align_up((uintptr_t)address, ucs_get_page_size());
    uintptr_t end = ucs_align_down((uintptr_t)address + size, ucs_get_page_size());
    struct bitmask *nodes = numa_bitmask_setbit(numa_allocate_nodemask(), node);
    /* A preference, not a binding: a full node must not fail the job. Containers may refuse it. */
    if (start < end)
        mbind((void *)start, end - start, MPOL_PREFERRED, nodes->maskp, nodes->size + 1, 0);
    numa_bitmask_free(nodes);
}
