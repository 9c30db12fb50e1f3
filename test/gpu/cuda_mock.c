/* A mock for libcuda.so.1, with two GPUs. It is as strict as CUDA's documentation allows:
 *
 *   - a device pointer faults when the CPU accesses it;
 *   - a copy happens only when something waits for it, so a missing wait shows as wrong data;
 *   - cuMemcpy to GPU or managed memory returns before it has copied, unless SYNC_MEMOPS is set on
 *     the allocation, which memory of cuMemCreate rejects, or on the context;
 *   - a wait or an allocation invalidates a graph capture, unless the thread's mode is relaxed;
 *   - a device reset destroys the streams, events and memory of its context;
 *   - calls need a current context, and streams and events belong to one;
 *   - a handle opens only in another process, and only once at a time.
 *
 * A copy of memory that has been freed or unmapped terminates the process. */
#include <gpu/cuda_mock.h>
#include <ucs/datastruct/list.h>

#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

constexpr int NOT_INITIALIZED = 3;
constexpr int INVALID_DEVICE = 101;
constexpr int INVALID_CONTEXT = 201;
constexpr int ALREADY_MAPPED = 208;
constexpr int INVALID_HANDLE = 400;
constexpr int ALREADY_REGISTERED = 712;
constexpr int NOT_SUPPORTED = 801;
constexpr int CAPTURE_UNSUPPORTED = 900;
constexpr int CAPTURE_INVALIDATED = 901;
constexpr int GPU_COUNT = 2;
constexpr int MAX_PITCH = 1 << 20; /* far below a real GPU's limit, so that tests can exceed it */
constexpr int MAX_DEPTH = 8;

constexpr size_t GPU_MEMORY_SIZE = UCS_BIT(32);

typedef enum {
    DEVICE,
    VMM,
    IMPORTED,
    MANAGED,
    PINNED
} kind_t;

typedef struct {
    ucs_list_t link;
    kind_t kind;
    char *start, *contents; /* equal, except for GPU memory */
    size_t size;
    int gpu, fd;
    uint64_t id; /* on a GPU, the inode of its file */
    bool has_sync_memops;
} range_t;

typedef struct {
    ucs_list_t copies;
    uint64_t enqueued, completed, context_id;
    int gpu;
    unsigned context_flags, peer_mask; /* in a default stream only */
} stream_t;

typedef struct {
    ucs_list_t link;
    uct_cu_copy_t params; /* a null source means a fill with zeros */
    bool on_gpu[2];       /* the source and the target, when it was enqueued */
} copy_t;

typedef struct {
    ucs_list_t link;
    stream_t *stream;
    uint64_t position, context_id;
} event_t;

typedef struct {
    pid_t pid;
    int fd;
    uint64_t id, size;
} handle_t;

#define CALL_ENTRY(function, parameters) {.name = #function},

static struct call {
    const char *name;
    unsigned count;
    int injected_result;
} calls[] = {UCT_CU_FUNCTIONS(CALL_ENTRY) CUDA_MOCK_TEST_FUNCTIONS(CALL_ENTRY)};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool initialized;
static ucs_list_t ranges = {.next = &ranges, .prev = &ranges},
                  events = {.next = &events, .prev = &events};
static stream_t
    default_streams[GPU_COUNT]; /* a context handle is the address of its default stream */
static thread_local stream_t *contexts[MAX_DEPTH + 1];
static thread_local int depth, capture_mode;
static uint64_t last_context_id;
static bool is_capturing, is_capture_valid;

static struct call *find_call(const char *name)
{
    for (size_t i = 0; i < ucs_array_size(calls); i++) {
        if (!strcmp(calls[i].name, name))
            return &calls[i];
    }
    errx(70, "CUDA mock: unknown function %s", name);
}

unsigned cuda_mock_get_call_count(const char *name)
{
    return find_call(name)->count;
}

void cuda_mock_set_result(const char *name, int result)
{
    find_call(name)->injected_result = result;
}

/* Returns with `lock` held, also on error. */
static int begin_call(const char *name, bool needs_context)
{
    struct call *call = find_call(name);

    pthread_mutex_lock(&lock);
    call->count++;
    if (!initialized)
        return NOT_INITIALIZED;
    if (is_capturing && capture_mode != UCT_CU_CAPTURE_RELAXED &&
        (strstr(name, "Synchronize") || strstr(name, "Alloc"))) {
        is_capture_valid = false;
        return CAPTURE_UNSUPPORTED;
    }
    return needs_context && depth == 0 ? INVALID_CONTEXT : call->injected_result;
}

static int end_call(int result)
{
    pthread_mutex_unlock(&lock);
    return result;
}

static range_t *find_range(const void *pointer)
{
    ucs_list_for_each(range_t, range, &ranges, link) {
        if (ucs_range_contains((uintptr_t)range->start, range->size, (uintptr_t)pointer, 1))
            return range;
    }
    return nullptr;
}

static bool is_on_gpu(const range_t *range)
{
    return range && range->start != range->contents;
}

int cuda_mock_is_visible(const void *pointer)
{
    pthread_mutex_lock(&lock);
    const range_t *range = find_range(pointer);
    return end_call(range && (range->kind != DEVICE || range->gpu == contexts[depth]->gpu ||
                              (contexts[depth]->peer_mask & UCS_BIT(range->gpu))));
}

static void *check_allocation(void *memory)
{
    if (!memory || memory == MAP_FAILED)
        err(70, "CUDA mock");
    return memory;
}

/* For GPU memory, `fd` is the backing file and `start` is null. */
static void *add_range(kind_t kind, void *start, size_t size, int fd)
{
    range_t *range = check_allocation(malloc(sizeof(*range)));
    struct stat file = {0};

    *range = (range_t){.kind = kind,
                       .start = start,
                       .contents = start,
                       .size = size,
                       .gpu = contexts[depth]->gpu,
                       .fd = fd};
    if (!start && fstat(fd, &file) == 0) {
        range->start =
            check_allocation(mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        range->contents =
            check_allocation(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
        range->id = file.st_ino;
    }
    ucs_list_append(&ranges, &range->link);
    return range->start;
}

static void destroy_range(range_t *range)
{
    if (is_on_gpu(range)) {
        munmap(range->start, range->size);
        munmap(range->contents, range->size);
        close(range->fd);
    }
    ucs_list_remove(&range->link);
    free(range);
}

static int remove_range(const char *call, void *start, kind_t kind)
{
    int result = begin_call(call, true);
    range_t *range = find_range(start);

    if (result || !range || range->start != start || range->kind != kind)
        return end_call(result ? result : UCT_CU_INVALID_VALUE);
    destroy_range(range);
    return end_call(UCT_CU_SUCCESS);
}

int cuInit(unsigned)
{
    begin_call(__func__, false);
    for (int gpu = 0; !initialized && gpu < GPU_COUNT; gpu++) {
        default_streams[gpu].gpu = gpu;
        default_streams[gpu].context_id = ++last_context_id;
        ucs_list_init(&default_streams[gpu].copies);
    }
    initialized = true;
    return end_call(UCT_CU_SUCCESS);
}

int cuGetErrorString(int, const char **text)
{
    *text = "mock driver error";
    return UCT_CU_SUCCESS;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, const void *pointer)
{
    int result = begin_call(__func__, false);
    const range_t *range = find_range(pointer), no_range = {.gpu = -2};
    unsigned type = !range ? 0 : range->kind == PINNED ? 1 : UCT_CU_MEMORY_DEVICE;

    range = range ? range : &no_range;
    for (unsigned i = 0; !result && i < count; i++) {
        if (attributes[i] == UCT_CU_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)values[i] = type;
        else if (attributes[i] == UCT_CU_ATTRIBUTE_IS_MANAGED)
            *(unsigned *)values[i] = range->kind == MANAGED;
        else if (attributes[i] == UCT_CU_ATTRIBUTE_SYNC_MEMOPS)
            *(unsigned *)values[i] = range->has_sync_memops;
        else if (attributes[i] == UCT_CU_ATTRIBUTE_DEVICE)
            *(int *)values[i] = range->gpu;
        else if (attributes[i] == UCT_CU_ATTRIBUTE_BUFFER_ID)
            *(uint64_t *)values[i] = range->id;
        else if (attributes[i] == UCT_CU_ATTRIBUTE_RANGE_START)
            *(uint64_t *)values[i] = (uintptr_t)range->start;
        else if (attributes[i] == UCT_CU_ATTRIBUTE_RANGE_SIZE)
            *(size_t *)values[i] = range->size;
        else
            result = UCT_CU_INVALID_VALUE;
    }
    return end_call(result);
}

int cuCtxGetDevice(int *device)
{
    int result = begin_call(__func__, true);
    if (!result)
        *device = contexts[depth]->gpu;
    return end_call(result);
}

/* GPU 1 does not order RDMA writes. */
int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    int result = begin_call(__func__, false);

    if (result || attribute != UCT_CU_DEVICE_RDMA_WRITES_ORDERING)
        return end_call(result ? result : UCT_CU_INVALID_VALUE);
    *value = device == 0 ? UCT_CU_RDMA_WRITES_ORDERING_OWNER : 0;
    return end_call(UCT_CU_SUCCESS);
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    int result = begin_call(__func__, false);
    if (!result && !(result = device < 0 || device >= GPU_COUNT ? INVALID_DEVICE : 0))
        *context = &default_streams[device];
    return end_call(result);
}

int cuCtxPushCurrent_v2(void *context)
{
    int result = begin_call(__func__, false);
    if (!result && !(result = !context || depth == MAX_DEPTH ? INVALID_CONTEXT : 0))
        contexts[++depth] = context;
    return end_call(result);
}

int cuCtxPopCurrent_v2(void **context)
{
    int result = begin_call(__func__, true);
    if (!result)
        *context = contexts[depth--];
    return end_call(result);
}

int cuStreamCreate(void **stream_p, unsigned)
{
    int result = begin_call(__func__, true);
    if (!result) {
        stream_t *stream = *stream_p = check_allocation(calloc(1, sizeof(*stream)));
        stream->gpu = contexts[depth]->gpu;
        stream->context_id = contexts[depth]->context_id;
        ucs_list_init(&stream->copies);
    }
    return end_call(result);
}

/* Like begin_call. A null *stream selects the default stream of the context. */
static int begin_stream_call(const char *name, stream_t **stream)
{
    int result = begin_call(name, true);

    if (!result && !*stream)
        *stream = contexts[depth];
    return result || (*stream)->context_id == contexts[depth]->context_id ? result : INVALID_HANDLE;
}

/* Returns the host address of the rows, or nullptr if they extend past their allocation. */
static char *get_host_pointer(const uct_cu_copy_t *params, const uct_cu_side_t *side)
{
    const range_t *range = find_range(side->device);
    size_t offset = range ? (const char *)side->device - range->start : 0;

    if (!range)
        return (char *)side->device;
    return ucs_range_contains(0, range->size, offset,
                              (params->height - 1) * side->pitch + params->width)
               ? range->contents + offset
               : nullptr;
}

static void run_until(stream_t *stream, uint64_t position)
{
    for (; stream->completed < position; stream->completed++) {
        copy_t *copy = ucs_list_first(&stream->copies, copy_t, link);
        const uct_cu_copy_t *params = &copy->params;
        char *target = get_host_pointer(params, &params->target),
             *source = get_host_pointer(params, &params->source);

        if (copy->on_gpu[0] != is_on_gpu(find_range(params->source.device)) ||
            copy->on_gpu[1] != is_on_gpu(find_range(params->target.device)) || !target)
            errx(70, "CUDA mock: memory was freed or unmapped during a copy");
        if (!source)
            memset(target, 0, params->width);
        for (size_t row = 0; source && row < params->height; row++)
            memmove(target + row * params->target.pitch, source + row * params->source.pitch,
                    params->width);
        ucs_list_remove(&copy->link);
        free(copy);
    }
}

static int enqueue_copy(const char *name, uct_cu_copy_t params, stream_t *stream)
{
    int result = begin_stream_call(name, &stream);
    if (result)
        return end_call(result);
    if (!get_host_pointer(&params, &params.target) ||
        (params.source.device && !get_host_pointer(&params, &params.source)))
        return end_call(UCT_CU_INVALID_VALUE);

    copy_t *copy = check_allocation(malloc(sizeof(*copy)));
    *copy = (copy_t){.params = params,
                     .on_gpu = {is_on_gpu(find_range(params.source.device)),
                                is_on_gpu(find_range(params.target.device))}};
    ucs_list_append(&stream->copies, &copy->link);
    stream->enqueued++;
    return end_call(UCT_CU_SUCCESS);
}

int cuMemcpyAsync(void *target, const void *source, size_t length, void *stream)
{
    return enqueue_copy(__func__,
                        (uct_cu_copy_t){.source = {.device = source},
                                        .target = {.device = target},
                                        .width = length,
                                        .height = 1},
                        stream);
}

static bool is_valid_copy_side(const uct_cu_side_t *side, size_t width)
{
    return side->memory_type == UCT_CU_MEMORY_UNIFIED && side->device && !side->x && !side->y &&
           side->pitch >= width && side->pitch <= MAX_PITCH;
}

int cuMemcpy2DAsync_v2(const uct_cu_copy_t *copy, void *stream)
{
    return is_valid_copy_side(&copy->source, copy->width) &&
                   is_valid_copy_side(&copy->target, copy->width)
               ? enqueue_copy(__func__, *copy, stream)
               : UCT_CU_INVALID_VALUE;
}

int cuMemsetD8Async(void *target, unsigned char value, size_t length, void *stream)
{
    return value
               ? UCT_CU_INVALID_VALUE
               : enqueue_copy(
                     __func__,
                     (uct_cu_copy_t){
                         .source = {}, .target = {.device = target}, .width = length, .height = 1},
                     stream);
}

int cuStreamSynchronize(void *handle)
{
    stream_t *stream = handle;
    int result = begin_stream_call(__func__, &stream);
    if (!result)
        run_until(stream, stream->enqueued);
    return end_call(result);
}

int cuEventCreate(void **event_p, unsigned)
{
    int result = begin_call(__func__, true);
    if (!result) {
        event_t *event = *event_p = check_allocation(calloc(1, sizeof(*event)));
        event->context_id = contexts[depth]->context_id;
        ucs_list_append(&events, &event->link);
    }
    return end_call(result);
}

int cuEventRecord(void *handle, void *stream_handle)
{
    event_t *event = handle;
    stream_t *stream = stream_handle;
    int result = begin_stream_call(__func__, &stream);

    if (!result && !(result = event->context_id == stream->context_id ? 0 : INVALID_HANDLE)) {
        event->stream = stream;
        event->position = stream->enqueued;
    }
    return end_call(result);
}

int cuEventSynchronize(void *handle)
{
    const event_t *event = handle;
    int result = begin_call(__func__, false);
    if (!result && event->stream)
        run_until(event->stream, event->position);
    return end_call(result);
}

/* New memory is filled with a nonzero pattern. */
static int allocate_on_gpu(kind_t kind, void **pointer, size_t length)
{
    int result = begin_call("cuMemAlloc_v2", true);
    if (result || length == 0 || length > GPU_MEMORY_SIZE)
        return end_call(result ? result : length ? UCT_CU_OUT_OF_MEMORY : UCT_CU_INVALID_VALUE);

    int fd = memfd_create("gpu", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, (off_t)length) != 0)
        err(70, "CUDA mock");
    *pointer = add_range(kind, nullptr, length, fd);
    memset(find_range(*pointer)->contents, 0xa5, length);
    return end_call(UCT_CU_SUCCESS);
}

int cuMemAlloc_v2(void **pointer, size_t length)
{
    return allocate_on_gpu(DEVICE, pointer, length);
}

int cuda_mock_alloc_vmm(void **pointer, size_t length)
{
    return allocate_on_gpu(VMM, pointer, length);
}

int cuMemFree_v2(void *pointer)
{
    return remove_range(__func__, pointer, DEVICE);
}

static int allocate_on_host(const char *name, kind_t kind, void **pointer, size_t length)
{
    int result = begin_call(name, true);
    if (!result)
        *pointer = add_range(kind, check_allocation(malloc(length)), length, -1);
    return end_call(result);
}

int cuMemAllocManaged(void **pointer, size_t length, unsigned)
{
    return allocate_on_host(__func__, MANAGED, pointer, length);
}

int cuMemHostAlloc(void **pointer, size_t length, unsigned)
{
    return allocate_on_host(__func__, PINNED, pointer, length);
}

int cuMemHostRegister_v2(void *pointer, size_t length, unsigned)
{
    int result = begin_call(__func__, true);

    ucs_list_for_each(range_t, range, &ranges, link) {
        if (!result && range->start < (char *)pointer + length &&
            (char *)pointer < range->start + range->size)
            result = ALREADY_REGISTERED;
    }
    if (!result)
        add_range(PINNED, pointer, length, -1);
    return end_call(result);
}

int cuMemHostUnregister(void *pointer)
{
    return remove_range(__func__, pointer, PINNED);
}

int cuMemHostGetDevicePointer_v2(void **on_device, void *pointer, unsigned)
{
    int result = begin_call(__func__, true);
    if (!result && !(result = find_range(pointer) ? 0 : UCT_CU_INVALID_VALUE))
        *on_device = pointer;
    return end_call(result);
}

int cuIpcGetMemHandle(uct_cu_handle_t *handle, const void *start)
{
    int result = begin_call(__func__, true);
    const range_t *range = find_range(start);

    if (result || !range || range->kind != DEVICE || range->start != start)
        return end_call(result ? result : UCT_CU_INVALID_VALUE);
    *handle = (uct_cu_handle_t){.bytes = {0}};
    memcpy(handle,
           &(handle_t){.pid = getpid(), .fd = range->fd, .id = range->id, .size = range->size},
           sizeof(handle_t));
    return end_call(UCT_CU_SUCCESS);
}

int cuIpcOpenMemHandle_v2(void **start, uct_cu_handle_t bytes, unsigned)
{
    int result = begin_call(__func__, true);
    handle_t handle;
    char path[64];
    struct stat file;

    memcpy(&handle, &bytes, sizeof(handle));
    ucs_list_for_each(range_t, range, &ranges, link) {
        if (!result && range->id == handle.id && range->gpu == contexts[depth]->gpu)
            result = ALREADY_MAPPED;
    }
    if (result || handle.pid == getpid())
        return end_call(result ? result : INVALID_CONTEXT);

    snprintf(path, sizeof(path), "/proc/%d/fd/%d", handle.pid, handle.fd);
    int fd =
        stat(path, &file) == 0 && file.st_ino == handle.id ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd >= 0)
        *start = add_range(IMPORTED, nullptr, handle.size, fd);
    return end_call(fd >= 0 ? UCT_CU_SUCCESS : INVALID_HANDLE);
}

int cuIpcCloseMemHandle(void *start)
{
    return remove_range(__func__, start, IMPORTED);
}

int cuMemcpy(void *target, const void *source, size_t length)
{
    int result = enqueue_copy(__func__,
                              (uct_cu_copy_t){.source = {.device = source},
                                              .target = {.device = target},
                                              .width = length,
                                              .height = 1},
                              nullptr);
    if (result)
        return result;

    pthread_mutex_lock(&lock);
    const range_t *range = find_range(target);
    stream_t *context = contexts[depth];
    if (!range || range->kind == PINNED || range->has_sync_memops ||
        (context->context_flags & UCT_CU_CONTEXT_SYNC_MEMOPS))
        run_until(context, context->enqueued);
    return end_call(UCT_CU_SUCCESS);
}

int cuPointerSetAttribute(const void *value, int attribute, const void *pointer)
{
    int result = begin_call(__func__, false);
    range_t *range = find_range(pointer);

    if (result || !range || attribute != UCT_CU_ATTRIBUTE_SYNC_MEMOPS)
        return end_call(result ? result : UCT_CU_INVALID_VALUE);
    if (range->kind == VMM)
        return end_call(NOT_SUPPORTED);
    range->has_sync_memops = *(const unsigned *)value;
    run_until(&default_streams[range->gpu], default_streams[range->gpu].enqueued);
    return end_call(UCT_CU_SUCCESS);
}

int cuCtxGetFlags(unsigned *flags)
{
    int result = begin_call(__func__, true);
    if (!result)
        *flags = contexts[depth]->context_flags;
    return end_call(result);
}

int cuCtxSetFlags(unsigned flags)
{
    int result = begin_call(__func__, true);
    if (!result)
        contexts[depth]->context_flags = flags;
    return end_call(result);
}

int cuCtxGetId(void *context, unsigned long long *id)
{
    int result = begin_call(__func__, false);
    if (!result)
        *id = ((const stream_t *)context)->context_id;
    return end_call(result);
}

int cuCtxEnablePeerAccess(void *peer_context, unsigned)
{
    unsigned peer_bit = UCS_BIT(((const stream_t *)peer_context)->gpu);
    int result = begin_call(__func__, true);

    if (result || (contexts[depth]->peer_mask & peer_bit))
        return end_call(result ? result : UCT_CU_PEER_ACCESS_ALREADY_ENABLED);
    contexts[depth]->peer_mask |= peer_bit;
    return end_call(UCT_CU_SUCCESS);
}

int cuDevicePrimaryCtxReset_v2(int device)
{
    stream_t *context = &default_streams[device];
    int result = begin_call(__func__, false);

    run_until(context, context->enqueued);
    ucs_list_for_each(range_t, range, &ranges, link) {
        if (range->gpu == device)
            destroy_range(range);
    }
    context->context_id = ++last_context_id;
    context->context_flags = context->peer_mask = 0;
    return end_call(result);
}

int cuThreadExchangeStreamCaptureMode(int *mode)
{
    int previous_mode = capture_mode;

    capture_mode = *mode;
    *mode = previous_mode;
    return UCT_CU_SUCCESS;
}

/* Each capture is in global mode. */
int cuStreamBeginCapture_v2(void *, int)
{
    int result = begin_call(__func__, true);
    is_capturing = is_capture_valid = !result;
    return end_call(result);
}

int cuStreamEndCapture(void *, void **)
{
    int result = begin_call(__func__, true);
    is_capturing = false;
    return end_call(result || is_capture_valid ? result : CAPTURE_INVALIDATED);
}
