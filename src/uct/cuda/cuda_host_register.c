/* Host memory that kernels may access. The driver registers a page only once, but the queues of
 * different groups share pages, so one table counts the references. */
#include <ucs/datastruct/map.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <uct/cuda/cuda_private.h>

#include <stdlib.h>

typedef struct {
    char *start, *gpu_address;
    size_t refcount;
} pages_t;

struct uct_gpu_host_reg {
    pages_t *pages;
    struct uct_gpu_host_reg *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_map_t pages_by_start;

static ucs_status_t register_pages(char *start, size_t length, unsigned flags, pages_t **pages_p)
{
    pages_t *pages = calloc(1, sizeof(*pages));
    if (!pages || ucs_map_reserve(&pages_by_start, pages_by_start.count + 1) != UCS_OK) {
        free(pages);
        return ucs_fail_errno("mapping host memory for a GPU");
    }

    int result = uct_cu.cuMemHostRegister_v2(start, length,
                                             UCT_CU_HOST_PORTABLE | UCT_CU_HOST_DEVICE_MAP | flags);
    if (!result &&
        (result = uct_cu.cuMemHostGetDevicePointer_v2((void **)&pages->gpu_address, start, 0)))
        uct_cu.cuMemHostUnregister(start);
    if (result) {
        free(pages);
        return uct_cuda_check_result(result,
                                     flags ? "mapping a NIC's doorbell for a GPU (which needs "
                                             "root, or the driver's PeerMappingOverride)"
                                           : "mapping host memory for a GPU");
    }
    pages->start = start;
    *pages_p = pages;
    return ucs_map_put(&pages_by_start, (uintptr_t)start, pages);
}

ucs_status_t uct_cuda_register_host(uct_gpu_host_regs_t *regs, void *start, size_t length,
                                    bool is_mmio, void **on_gpu_p)
{
    unsigned flags = is_mmio ? UCT_CU_HOST_IO_MEMORY : 0;
    size_t page_offset = (uintptr_t)start % ucs_get_page_size();
    char *first_page = (char *)start - page_offset;
    struct uct_gpu_host_reg *reg = malloc(sizeof(*reg));
    if (!reg)
        return ucs_fail_errno("mapping host memory for a GPU");

    uct_cuda_scope_t scope = uct_cuda_enter_context(regs->gpu);
    pthread_mutex_lock(&lock);
    pages_t *pages = ucs_map_get(&pages_by_start, (uintptr_t)first_page);
    ucs_status_t status =
        pages ? UCS_OK
              : register_pages(first_page, ucs_align_up(page_offset + length, ucs_get_page_size()),
                               flags, &pages);
    if (pages) {
        pages->refcount++;
        *reg = (struct uct_gpu_host_reg){.pages = pages, .next = regs->first};
        regs->first = reg;
        *on_gpu_p = pages->gpu_address + page_offset;
    } else {
        free(reg);
    }
    pthread_mutex_unlock(&lock);
    uct_cuda_leave_context(scope);
    return status;
}

void uct_cuda_unregister_host(uct_gpu_host_regs_t *regs)
{
    pthread_mutex_lock(&lock);
    for (struct uct_gpu_host_reg *reg; (reg = regs->first); free(reg)) {
        regs->first = reg->next;
        if (--reg->pages->refcount == 0) {
            UCT_CUDA_CALL(regs->gpu, uct_cu.cuMemHostUnregister(reg->pages->start));
            ucs_map_remove(&pages_by_start, (uintptr_t)reg->pages->start);
            free(reg->pages);
        }
    }
    pthread_mutex_unlock(&lock);
}
