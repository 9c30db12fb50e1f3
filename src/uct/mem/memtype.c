/* The table of GPU memory types, and the logic that all its rows share. */
#include <ucs/debug/log.h>
#include <uct/mem/memtype.h>

#include <link.h>
#include <pthread.h>
#include <stdlib.h>

extern const uct_memtype_ops_t uct_cuda_memtype_ops;

static const uct_memtype_ops_t *const drivers[] = {&uct_cuda_memtype_ops};

uint32_t uct_gpu_memory_types;
static pthread_mutex_t bounces_lock = PTHREAD_MUTEX_INITIALIZER; /* for each GPU's free_bounces */

static bool is_driver_loaded(const uct_memtype_ops_t *driver)
{
    /* Pairs with uct_gpu_load_drivers. */
    return ucs_load_acquire(&uct_gpu_memory_types) & driver->memory_types;
}

static int read_load_count(struct dl_phdr_info *object, size_t, void *load_count)
{
    *(uint64_t *)load_count = object->dlpi_adds;
    return 1;
}

uint32_t uct_gpu_load_drivers(void)
{
    static uint64_t searched_load_count;
    uint64_t load_count = 0;

    dl_iterate_phdr(read_load_count, &load_count);
    if (ucs_load_acquire(&searched_load_count) != load_count) {
        for (size_t i = 0; i < ucs_array_size(drivers); i++) {
            if (!is_driver_loaded(drivers[i]) && drivers[i]->load_driver())
                __atomic_fetch_or(&uct_gpu_memory_types, drivers[i]->memory_types,
                                  __ATOMIC_RELEASE);
        }
        ucs_store_release(&searched_load_count, load_count); /* pairs with the load above */
    }
    return ucs_load_relaxed(&uct_gpu_memory_types);
}

ucs_status_t uct_gpu_check_mem_type(ucs_memory_type_t type)
{
    if (type == UCS_MEMORY_TYPE_HOST || type == UCS_MEMORY_TYPE_UNKNOWN ||
        uct_gpu_is_memory_type(type) || (uct_gpu_load_drivers() && uct_gpu_is_memory_type(type)))
        return UCS_OK;
    return ucs_fail(UCS_ERR_UNSUPPORTED,
                    "memory type %s is not supported; use host memory, or CUDA memory with a "
                    "driver for CUDA 12.1 or later",
                    ucs_memory_type_names[ucs_min(type, UCS_MEMORY_TYPE_LAST)]);
}

ucs_status_t uct_gpu_detect_memory(const void *pointer, uct_gpu_t **gpu_p)
{
    ucs_status_t status = UCS_OK;

    *gpu_p = nullptr;
    for (size_t i = 0; i < ucs_array_size(drivers) && status == UCS_OK && !*gpu_p; i++) {
        if (is_driver_loaded(drivers[i]))
            status = drivers[i]->detect_memory(pointer, gpu_p);
    }
    return status;
}

ucs_status_t uct_gpu_get_current(ucs_memory_type_t type, uct_gpu_t **gpu_p)
{
    ucs_status_t status = UCS_OK;

    *gpu_p = nullptr;
    for (size_t i = 0; i < ucs_array_size(drivers) && status == UCS_OK && !*gpu_p; i++) {
        if (is_driver_loaded(drivers[i]) &&
            (type == UCS_MEMORY_TYPE_UNKNOWN || (drivers[i]->memory_types & UCS_BIT(type))))
            status = drivers[i]->get_current(type, gpu_p);
    }
    return status;
}

bool uct_gpu_trim_imports(uint64_t min_idle_time)
{
    bool has_cached = false;

    for (size_t i = 0; i < ucs_array_size(drivers); i++)
        has_cached |= is_driver_loaded(drivers[i]) && drivers[i]->trim_imports(min_idle_time);
    return has_cached;
}

static ucs_status_t copy_sync(uct_gpu_t *gpu, void *target, const void *source, size_t length)
{
    ucs_status_t status = gpu->ops->copy_async(
        gpu, &(ucs_copy_2d_t){.target = target, .source = source, .row = length, .rows = 1});
    return status != UCS_OK ? status : gpu->ops->synchronize(gpu);
}

ucs_status_t uct_gpu_apply_atomic(uct_gpu_t *gpu, ucs_atomic_op_t op, void *target, size_t width,
                                  uint64_t operand, uint64_t compare, uint64_t *old_value_p)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    uint64_t copy = 0;

    if (gpu->is_host_accessible) {
        *old_value_p = ucs_atomic_apply(op, target, width, operand, compare);
        return UCS_OK;
    }
    pthread_mutex_lock(&lock);
    ucs_status_t status = copy_sync(gpu, &copy, target, width);
    *old_value_p = ucs_atomic_apply(op, &copy, width, operand, compare);
    if (status == UCS_OK && ucs_word_read(&copy, width) != *old_value_p)
        status = copy_sync(gpu, target, &copy, width);
    pthread_mutex_unlock(&lock);
    return status;
}

ucs_status_t uct_gpu_get_bounce(uct_gpu_t *gpu, uct_gpu_bounce_t **bounce_p)
{
    pthread_mutex_lock(&bounces_lock);
    uct_gpu_bounce_t *bounce = gpu->free_bounces;
    if (bounce)
        gpu->free_bounces = bounce->next;
    pthread_mutex_unlock(&bounces_lock);
    if (!bounce && !(bounce = calloc(1, sizeof(*bounce))))
        return ucs_fail_errno("allocating a bounce buffer");

    ucs_status_t status = bounce->data ? UCS_OK : gpu->ops->init_bounce(gpu, bounce);
    if (status == UCS_OK)
        *bounce_p = bounce;
    else
        uct_gpu_put_bounce(gpu, bounce); /* the next caller retries init_bounce */
    return status;
}

void uct_gpu_put_bounce(uct_gpu_t *gpu, uct_gpu_bounce_t *bounce)
{
    pthread_mutex_lock(&bounces_lock);
    bounce->next = gpu->free_bounces;
    gpu->free_bounces = bounce;
    pthread_mutex_unlock(&bounces_lock);
}

ucs_status_t uct_gpu_register_host(uct_gpu_host_regs_t *regs, void *start, size_t length)
{
    void *gpu_address = start;
    ucs_status_t status = regs->gpu && length ? regs->gpu->ops->register_host(regs, start, length,
                                                                              false, &gpu_address)
                                              : UCS_OK;

    if (status == UCS_OK && gpu_address != start)
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "the GPU maps host address %p at %p, so its kernels cannot use a group",
                        start, gpu_address);
    return status;
}
