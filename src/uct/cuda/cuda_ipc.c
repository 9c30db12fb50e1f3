/* Other processes' GPU memory. Mapping takes far longer than most copies, and a process may map an
 * allocation only once, so all workers share one cache. */
#include <ucs/datastruct/list.h>
#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <ucs/time/time.h>
#include <uct/cuda/cuda_private.h>

#include <stdlib.h>

/* Of mappings with no references. Each pins memory that the exporter may have freed. */
constexpr size_t MAX_CACHED_MAPPINGS = 16;

static_assert(sizeof(uct_cu_handle_t) == sizeof((uct_gpu_ref_t){}.handle), "wire format");

typedef struct {
    ucs_list_t link; /* the least recently used first */
    uct_gpu_t *gpu;
    uct_gpu_ref_t ref;
    char *start;
    size_t refcount;
    uint64_t release_time;
} mapping_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_list_t mappings = {.next = &mappings, .prev = &mappings};

/* Returns a random id, which unlike a pid is the same in every namespace. */
static uint64_t get_process_id(void)
{
    static uint64_t process_id;

    if (!ucs_load_relaxed(&process_id))
        (void)__sync_val_compare_and_swap(&process_id, 0, ucs_random() | UCS_BIT(63));
    return ucs_load_relaxed(&process_id);
}

bool uct_cuda_export_memory(uct_gpu_t *gpu, const void *pointer, uct_gpu_ref_t *ref)
{
    int attributes[] = {UCT_CU_ATTRIBUTE_BUFFER_ID, UCT_CU_ATTRIBUTE_RANGE_START,
                        UCT_CU_ATTRIBUTE_RANGE_SIZE};
    uct_gpu_ref_t new_ref = {.process = get_process_id()};

    bool is_exported =
        !gpu->is_host_accessible &&
        !uct_cu.cuPointerGetAttributes(
            ucs_array_size(attributes), attributes,
            (void *[]){&new_ref.allocation, &new_ref.start, &new_ref.size}, pointer) &&
        !UCT_CUDA_CALL(gpu, uct_cu.cuIpcGetMemHandle((uct_cu_handle_t *)new_ref.handle,
                                                     (const void *)new_ref.start));
    new_ref.offset = (uintptr_t)pointer - new_ref.start;
    if (is_exported)
        *ref = new_ref;
    return is_exported;
}

static void close_mapping(mapping_t *mapping)
{
    UCT_CUDA_CALL(mapping->gpu, uct_cu.cuIpcCloseMemHandle(mapping->start));
    ucs_list_remove(&mapping->link);
    free(mapping);
}

/* Closes the unreferenced mappings that have been idle for `min_idle_time` nanoseconds, and the
 * least recently used ones beyond MAX_CACHED_MAPPINGS. Returns the number that remain. */
static size_t evict_mappings(uint64_t min_idle_time)
{
    uint64_t now = ucs_now();
    size_t cached_count = 0;

    ucs_list_for_each(mapping_t, mapping, &mappings, link)
        cached_count += !mapping->refcount;
    ucs_list_for_each(mapping_t, mapping, &mappings, link) {
        if (!mapping->refcount &&
            (cached_count > MAX_CACHED_MAPPINGS || now - mapping->release_time >= min_idle_time)) {
            close_mapping(mapping);
            cached_count--;
        }
    }
    return cached_count;
}

static bool has_same_context(uct_gpu_t *gpu, uct_gpu_t *other)
{
    return uct_cuda_get_gpu(gpu)->context_id == uct_cuda_get_gpu(other)->context_id;
}

/* Also closes cached mappings that overlap `ref`, since the exporter has freed their memory. */
static mapping_t *find_mapping(uct_gpu_t *gpu, const uct_gpu_ref_t *ref)
{
    ucs_list_for_each(mapping_t, mapping, &mappings, link) {
        const uct_gpu_ref_t *old = &mapping->ref;
        if (old->process != ref->process || !has_same_context(mapping->gpu, gpu))
            continue;
        if (old->allocation == ref->allocation)
            return mapping;
        if (!mapping->refcount && old->start < ref->start + ref->size &&
            ref->start < old->start + old->size)
            close_mapping(mapping);
    }
    return nullptr;
}

static mapping_t *open_mapping(uct_gpu_t *gpu, const uct_gpu_ref_t *ref)
{
    mapping_t *mapping = malloc(sizeof(*mapping));
    void *start = nullptr;
    if (!mapping)
        return nullptr;

    int result = UCT_CUDA_CALL(
        gpu, uct_cu.cuIpcOpenMemHandle_v2(&start, *(const uct_cu_handle_t *)ref->handle,
                                          UCT_CU_IPC_PEER_ACCESS));
    if (result) {
        ucs_debug(
            "a peer's GPU memory cannot be mapped (CUDA error %d), so bounce buffers are used",
            result);
        free(mapping);
        return nullptr;
    }
    *mapping = (mapping_t){.gpu = gpu, .ref = *ref, .start = start};
    ucs_list_append(&mappings, &mapping->link);
    return mapping;
}

/* The driver opens no handle of this process. `pointer` is valid unchanged, but the kernels of
 * another device need peer access. */
static char *import_own_memory(uct_gpu_t *gpu, char *pointer)
{
    uct_gpu_t *source_gpu = nullptr;

    if (uct_cuda_detect_memory(pointer, &source_gpu) != UCS_OK || !source_gpu)
        return nullptr;
    if (has_same_context(gpu, source_gpu))
        return pointer;

    int result =
        UCT_CUDA_CALL(gpu, uct_cu.cuCtxEnablePeerAccess(uct_cuda_get_gpu(source_gpu)->context, 0));
    return !result || result == UCT_CU_PEER_ACCESS_ALREADY_ENABLED ? pointer : nullptr;
}

char *uct_cuda_import_memory(uct_gpu_t *gpu, const uct_gpu_ref_t *ref, size_t length)
{
    char *pointer = nullptr;

    if (!ref->process || !ucs_range_contains(0, ref->size, ref->offset, length))
        return nullptr;
    if (ref->process == get_process_id())
        return import_own_memory(gpu, (char *)ref->start + ref->offset);

    pthread_mutex_lock(&lock);
    mapping_t *mapping = find_mapping(gpu, ref);
    if ((mapping || (mapping = open_mapping(gpu, ref))) && mapping->ref.size == ref->size) {
        mapping->refcount++;
        ucs_list_remove(&mapping->link);
        ucs_list_append(&mappings, &mapping->link);
        pointer = mapping->start + ref->offset;
    }
    pthread_mutex_unlock(&lock);
    return pointer;
}

void uct_cuda_release_import(uct_gpu_t *gpu, const char *pointer, bool cache)
{
    pthread_mutex_lock(&lock);
    ucs_list_for_each(mapping_t, mapping, &mappings, link) {
        if (mapping->refcount && has_same_context(mapping->gpu, gpu) &&
            ucs_range_contains((uintptr_t)mapping->start, mapping->ref.size, (uintptr_t)pointer,
                               1)) {
            mapping->release_time = ucs_now();
            if (--mapping->refcount == 0 && !cache)
                close_mapping(mapping);
            break;
        }
    }
    evict_mappings(UINT64_MAX);
    pthread_mutex_unlock(&lock);
}

bool uct_cuda_trim_imports(uint64_t min_idle_time)
{
    pthread_mutex_lock(&lock);
    bool has_cached = evict_mappings(min_idle_time) > 0;
    pthread_mutex_unlock(&lock);
    return has_cached;
}
