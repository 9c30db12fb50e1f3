/* Loading CUDA's driver, opening the process's GPUs, and finding the GPU of a pointer. */
#include <ucs/debug/log.h>
#include <uct/cuda/cuda_private.h>

#include <dlfcn.h>
#include <stdlib.h>

constexpr int MAX_GPUS = 64;

uct_cu_t uct_cu;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uct_cuda_gpu_t *gpus[MAX_GPUS][2]; /* by device, and whether the memory is managed */

#define RESOLVE_FUNCTION(name, parameters) \
    is_complete = is_complete && (functions.name = dlsym(library, #name));

/* `lock` is not held across dlopen, since a library's constructor may call ucp_init. */
bool uct_cuda_load_driver(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
    bool is_complete = library;
    uct_cu_t functions;

    UCT_CU_FUNCTIONS(RESOLVE_FUNCTION)
    if (!is_complete) {
        const char *error = dlerror();
        ucs_log(library ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_DEBUG,
                "GPU memory is not supported: %s; it needs a driver for CUDA 12.1 or later", error);
        return false;
    }
    pthread_mutex_lock(&lock);
    if (!uct_cu.cuInit)
        uct_cu = functions;
    pthread_mutex_unlock(&lock);
    return true;
}

ucs_status_t uct_cuda_check_result(int result, const char *operation)
{
    const char *text = nullptr;

    if (result == UCT_CU_SUCCESS)
        return UCS_OK;
    uct_cu.cuGetErrorString(result, &text);
    return ucs_fail(result == UCT_CU_OUT_OF_MEMORY ? UCS_ERR_NO_MEMORY : UCS_ERR_IO_ERROR,
                    "%s failed: %s (CUDA error %d)", operation, text ? text : "unknown error",
                    result);
}

static bool is_context_alive(const uct_cuda_gpu_t *gpu)
{
    unsigned long long id;
    return gpu && !uct_cu.cuCtxGetId(gpu->context, &id) && id == gpu->context_id;
}

uct_cuda_scope_t uct_cuda_enter_context(uct_gpu_t *gpu)
{
    const uct_cuda_gpu_t *cuda = uct_cuda_get_gpu(gpu);
    uct_cuda_scope_t scope = {.capture_mode = UCT_CU_CAPTURE_RELAXED};

    scope.error = is_context_alive(cuda) ? uct_cu.cuCtxPushCurrent_v2(cuda->context)
                                         : UCT_CU_CONTEXT_DESTROYED;
    if (!scope.error)
        uct_cu.cuThreadExchangeStreamCaptureMode(&scope.capture_mode);
    return scope;
}

void uct_cuda_leave_context(uct_cuda_scope_t scope)
{
    void *context;

    if (scope.error)
        return;
    uct_cu.cuThreadExchangeStreamCaptureMode(&scope.capture_mode);
    uct_cu.cuCtxPopCurrent_v2(&context);
}

/* The stream is non-blocking, because a kernel in the program's streams may wait for a copy. */
static int open_gpu(int device, bool is_managed)
{
    int ordering = 0;
    uct_cu.cuDeviceGetAttribute(&ordering, UCT_CU_DEVICE_RDMA_WRITES_ORDERING, device);

    uct_cuda_gpu_t *gpu = malloc(sizeof(*gpu));
    if (!gpu)
        return UCT_CU_OUT_OF_MEMORY;

    *gpu = (uct_cuda_gpu_t){
        .super = {.ops = &uct_cuda_memtype_ops,
                  .memory_type = is_managed ? UCS_MEMORY_TYPE_CUDA_MANAGED : UCS_MEMORY_TYPE_CUDA,
                  .is_host_accessible = is_managed,
                  .orders_rdma_writes = ordering >= UCT_CU_RDMA_WRITES_ORDERING_OWNER},
        .previous = gpus[device][is_managed]};
    int result = uct_cu.cuDevicePrimaryCtxRetain(&gpu->context, device);
    if (!result)
        result = uct_cu.cuCtxGetId(gpu->context, &gpu->context_id);
    if (!result)
        result = UCT_CUDA_CALL(&gpu->super,
                               uct_cu.cuStreamCreate(&gpu->stream, UCT_CU_STREAM_NON_BLOCKING));
    if (result)
        free(gpu);
    else
        ucs_store_release(&gpus[device][is_managed], gpu); /* pairs with find_gpu */
    return result;
}

static ucs_status_t find_gpu(int device, bool is_managed, uct_gpu_t **gpu_p)
{
    int result = UCT_CU_SUCCESS;

    if (device < 0 || device >= MAX_GPUS)
        return ucs_fail(UCS_ERR_EXCEEDS_LIMIT,
                        "GPU %d is not among the first %d; set CUDA_VISIBLE_DEVICES", device,
                        MAX_GPUS);

    uct_cuda_gpu_t **entry = &gpus[device][is_managed];
    if (!is_context_alive(ucs_load_acquire(entry))) {
        pthread_mutex_lock(&lock);
        result = is_context_alive(*entry) ? UCT_CU_SUCCESS : open_gpu(device, is_managed);
        pthread_mutex_unlock(&lock);
    }
    if (result == UCT_CU_SUCCESS)
        *gpu_p = &ucs_load_acquire(entry)->super;
    return uct_cuda_check_result(result, "opening a GPU");
}

/* cuMemcpy and cuMemset may return before they have written GPU memory. SYNC_MEMOPS on an
 * allocation waits for such calls, and makes later ones synchronous. Where an allocation does not
 * support the attribute (cuMemCreate), the flag is set on the context, which waits for nothing. */
static int enable_sync_memops(uct_cuda_gpu_t *gpu, const void *pointer)
{
    unsigned flags;

    if (!uct_cu.cuPointerSetAttribute(&(unsigned){1}, UCT_CU_ATTRIBUTE_SYNC_MEMOPS, pointer))
        return UCT_CU_SUCCESS;

    int result = uct_cu.cuCtxGetFlags(&flags);
    if (!result && !(result = uct_cu.cuCtxSetFlags(flags | UCT_CU_CONTEXT_SYNC_MEMOPS)) &&
        !(result = uct_cu.cuStreamSynchronize(nullptr)))
        ucs_store_relaxed(&gpu->has_sync_memops, true);
    return result;
}

/* The query fails before cuInit, when there can be no GPU memory. */
ucs_status_t uct_cuda_detect_memory(const void *pointer, uct_gpu_t **gpu_p)
{
    int attributes[] = {UCT_CU_ATTRIBUTE_MEMORY_TYPE, UCT_CU_ATTRIBUTE_IS_MANAGED,
                        UCT_CU_ATTRIBUTE_DEVICE, UCT_CU_ATTRIBUTE_SYNC_MEMOPS};
    unsigned type = 0, is_managed = 0, has_sync_memops = 0;
    int device = 0;
    uct_gpu_t *gpu;

    if (uct_cu.cuPointerGetAttributes(ucs_array_size(attributes), attributes,
                                      (void *[]){&type, &is_managed, &device, &has_sync_memops},
                                      pointer) ||
        type != UCT_CU_MEMORY_DEVICE)
        return UCS_OK;

    ucs_status_t status = find_gpu(device, is_managed, &gpu);
    if (status == UCS_OK && !has_sync_memops &&
        !ucs_load_relaxed(&uct_cuda_get_gpu(gpu)->has_sync_memops))
        status = uct_cuda_check_result(
            UCT_CUDA_CALL(gpu, enable_sync_memops(uct_cuda_get_gpu(gpu), pointer)),
            "waiting for the program's copies to GPU memory");
    if (status == UCS_OK)
        *gpu_p = gpu;
    return status;
}

ucs_status_t uct_cuda_get_current(ucs_memory_type_t type, uct_gpu_t **gpu_p)
{
    bool is_managed = type == UCS_MEMORY_TYPE_CUDA_MANAGED;
    int device;

    if (uct_cu.cuCtxGetDevice(&device) == UCT_CU_SUCCESS)
        return find_gpu(device, is_managed, gpu_p);
    if (type != UCS_MEMORY_TYPE_UNKNOWN) {
        ucs_status_t status = uct_cuda_check_result(uct_cu.cuInit(0), "starting CUDA");
        return status != UCS_OK ? status : find_gpu(0, is_managed, gpu_p);
    }
    for (device = 0; device < MAX_GPUS; device++) {
        if (is_context_alive(ucs_load_acquire(&gpus[device][false])))
            return find_gpu(device, false, gpu_p);
    }
    return UCS_OK;
}
