/* Allocating and copying GPU memory, and CUDA's row in the table of memory types. */
#include <ucs/debug/log.h>
#include <uct/cuda/cuda_private.h>

static int alloc_zeroed(void *stream, size_t length, void **pointer_p)
{
    void *pointer;
    int result = uct_cu.cuMemAlloc_v2(&pointer, length);
    if (result)
        return result;

    if ((result = uct_cu.cuMemsetD8Async(pointer, 0, length, stream)) ||
        (result = uct_cu.cuStreamSynchronize(stream)))
        uct_cu.cuMemFree_v2(pointer);
    else
        *pointer_p = pointer;
    return result;
}

static void free_memory(uct_gpu_t *gpu, void *pointer)
{
    UCT_CUDA_CALL(gpu, uct_cu.cuMemFree_v2(pointer));
}

/* uct_cuda_detect_memory enables SYNC_MEMOPS, which no later operation on the region would do. */
static ucs_status_t alloc_memory(uct_gpu_t *gpu, size_t length, void **pointer_p)
{
    void *pointer = nullptr;

    if (gpu->memory_type == UCS_MEMORY_TYPE_CUDA_MANAGED)
        return ucs_fail(UCS_ERR_UNSUPPORTED,
                        "managed memory is not allocated; call cudaMallocManaged, and map that");

    ucs_status_t status = uct_cuda_check_result(
        UCT_CUDA_CALL(gpu, alloc_zeroed(uct_cuda_get_gpu(gpu)->stream, length, &pointer)),
        "allocating GPU memory");
    if (status == UCS_OK && (status = uct_cuda_detect_memory(pointer, &gpu)) != UCS_OK)
        free_memory(gpu, pointer);
    if (status == UCS_OK)
        *pointer_p = pointer;
    return status;
}

static uct_cu_side_t describe_side(const void *start, size_t stride)
{
    return (uct_cu_side_t){.memory_type = UCT_CU_MEMORY_UNIFIED, .device = start, .pitch = stride};
}

/* If the driver rejects a stride, each row is a separate copy. */
static int submit_copy(void *stream, const ucs_copy_2d_t *copy_2d)
{
    uct_cu_copy_t copy = {.source = describe_side(copy_2d->source, copy_2d->source_stride),
                          .target = describe_side(copy_2d->target, copy_2d->target_stride),
                          .width = copy_2d->row,
                          .height = copy_2d->rows};
    int result =
        copy_2d->rows == 1 ? UCT_CU_INVALID_VALUE : uct_cu.cuMemcpy2DAsync_v2(&copy, stream);
    if (result != UCT_CU_INVALID_VALUE)
        return result;

    result = UCT_CU_SUCCESS;
    for (size_t i = 0; i < copy_2d->rows && !result; i++)
        result = uct_cu.cuMemcpyAsync(copy_2d->target + i * copy_2d->target_stride,
                                      copy_2d->source + i * copy_2d->source_stride, copy_2d->row,
                                      stream);
    return result;
}

static ucs_status_t copy_async(uct_gpu_t *gpu, const ucs_copy_2d_t *copy_2d)
{
    return uct_cuda_check_result(
        UCT_CUDA_CALL(gpu, submit_copy(uct_cuda_get_gpu(gpu)->stream, copy_2d)),
        "copying GPU memory");
}

/* After a device reset, no copy is pending. */
static ucs_status_t synchronize_stream(uct_gpu_t *gpu)
{
    int result = UCT_CUDA_CALL(gpu, uct_cu.cuStreamSynchronize(uct_cuda_get_gpu(gpu)->stream));
    return result == UCT_CU_CONTEXT_DESTROYED
               ? UCS_OK
               : uct_cuda_check_result(result, "waiting for a GPU's copy");
}

static ucs_status_t init_bounce(uct_gpu_t *gpu, uct_gpu_bounce_t *bounce)
{
    int result = UCT_CU_SUCCESS;
    void *data = nullptr;

    if (!bounce->event)
        result = UCT_CUDA_CALL(gpu, uct_cu.cuEventCreate(&bounce->event, UCT_CU_EVENT_NO_TIMING));
    if (!result)
        result = UCT_CUDA_CALL(
            gpu, uct_cu.cuMemHostAlloc(&data, UCT_GPU_BOUNCE_SIZE, UCT_CU_HOST_PORTABLE));
    if (!result)
        bounce->data = data;
    return uct_cuda_check_result(result, "allocating pinned memory");
}

static ucs_status_t record_event(uct_gpu_t *gpu, void *event)
{
    return uct_cuda_check_result(
        UCT_CUDA_CALL(gpu, uct_cu.cuEventRecord(event, uct_cuda_get_gpu(gpu)->stream)),
        "copying GPU memory");
}

static ucs_status_t wait_event(uct_gpu_t *gpu, void *event)
{
    return uct_cuda_check_result(UCT_CUDA_CALL(gpu, uct_cu.cuEventSynchronize(event)),
                                 "waiting for a GPU's copy");
}

const uct_memtype_ops_t uct_cuda_memtype_ops = {
    .memory_types = UCS_BIT(UCS_MEMORY_TYPE_CUDA) | UCS_BIT(UCS_MEMORY_TYPE_CUDA_MANAGED),
    .load_driver = uct_cuda_load_driver,
    .detect_memory = uct_cuda_detect_memory,
    .get_current = uct_cuda_get_current,
    .alloc = alloc_memory,
    .free = free_memory,
    .copy_async = copy_async,
    .synchronize = synchronize_stream,
    .init_bounce = init_bounce,
    .record_event = record_event,
    .wait_event = wait_event,
    .export_memory = uct_cuda_export_memory,
    .import_memory = uct_cuda_import_memory,
    .release_import = uct_cuda_release_import,
    .trim_imports = uct_cuda_trim_imports,
    .register_host = uct_cuda_register_host,
    .unregister_host = uct_cuda_unregister_host,
};
