/* Memory types other than host memory: detection, copies, and sharing between processes. Each GPU
 * vendor is one uct_memtype_ops_t, and a row of the table in memtype.c.
 *
 * Any thread may call these functions. They leave the thread's current GPU context unchanged, and
 * log their errors unless stated otherwise. */
#pragma once

#include <ucs/arch/atomic.h>
#include <ucs/arch/copy_2d.h>
#include <ucs/memory/memory_type.h>

typedef struct uct_memtype_ops uct_memtype_ops_t;

constexpr size_t UCT_GPU_BOUNCE_SIZE = 256UL * UCS_KIB;

/* A bounce buffer: UCT_GPU_BOUNCE_SIZE bytes of pinned host memory, for asynchronous copies. */
typedef struct uct_gpu_bounce {
    char *data;
    void *event;
    bool busy; /* `event` is recorded, and has not been waited for */
    struct uct_gpu_bounce *next;
} uct_gpu_bounce_t;

/* One memory type of one device, and an ordered queue of copies. The struct is never freed. */
typedef struct uct_gpu {
    const uct_memtype_ops_t *ops;
    ucs_memory_type_t memory_type;
    bool is_host_accessible; /* by loads and stores, though the pages may migrate */
    bool orders_rdma_writes; /* a running kernel sees a NIC's writes in order */
    /* Never freed: freeing pinned memory waits for kernels, which may be waiting for a transfer. */
    uct_gpu_bounce_t *free_bounces;
} uct_gpu_t;

/* Host memory that is registered for access by the kernels of `gpu`, which may be nullptr. */
typedef struct {
    uct_gpu_t *gpu;
    struct uct_gpu_host_reg *first;
} uct_gpu_host_regs_t;

/* An address in GPU memory that a process on the same host can map. This is a wire format. */
typedef struct {
    uint64_t process; /* a random id; 0 in an empty reference */
    uint64_t allocation, start, size, offset;
    char handle[64]; /* the driver's IPC handle */
} uct_gpu_ref_t;

struct uct_memtype_ops {
    /* Allocates `length` bytes, filled with zeros. */
    ucs_status_t (*alloc)(uct_gpu_t *gpu, size_t length, void **pointer_p);
    void (*free)(uct_gpu_t *gpu, void *pointer);
    /* Starts a copy between any two types of memory. The copies of one `gpu` run in order. */
    ucs_status_t (*copy_async)(uct_gpu_t *gpu, const ucs_copy_2d_t *copy_2d);
    /* Waits for all copies that were started on `gpu`. */
    ucs_status_t (*synchronize)(uct_gpu_t *gpu);
    /* Returns false, and logs nothing, if the allocation at `pointer` cannot be shared. */
    bool (*export_memory)(uct_gpu_t *gpu, const void *pointer, uct_gpu_ref_t *ref);
    /* Maps `length` bytes at `ref` for `gpu`. Returns nullptr, and logs no error, on failure. */
    char *(*import_memory)(uct_gpu_t *gpu, const uct_gpu_ref_t *ref, size_t length);
    /* With `cache`, the mapping remains for the next import, and keeps the peer's memory in use. */
    void (*release_import)(uct_gpu_t *gpu, const char *pointer, bool cache);

    /* The other members are called only through the functions below. */
    uint64_t memory_types; /* a bit for each ucs_memory_type_t */
    /* Loads the driver library without initializing a device. Returns false if it is not found. */
    bool (*load_driver)(void);
    ucs_status_t (*detect_memory)(const void *pointer, uct_gpu_t **gpu_p);
    ucs_status_t (*get_current)(ucs_memory_type_t type, uct_gpu_t **gpu_p);
    /* Sets bounce->event unless already set, then bounce->data, which stays nullptr on failure. */
    ucs_status_t (*init_bounce)(uct_gpu_t *gpu, uct_gpu_bounce_t *bounce);
    ucs_status_t (*record_event)(uct_gpu_t *gpu, void *event);
    ucs_status_t (*wait_event)(uct_gpu_t *gpu, void *event);
    bool (*trim_imports)(uint64_t min_idle_time);
    /* Adds the pages of the range to `regs`, and sets *on_gpu_p to the GPU's address of `start`. */
    ucs_status_t (*register_host)(uct_gpu_host_regs_t *regs, void *start, size_t length,
                                  bool is_mmio, void **on_gpu_p);
    void (*unregister_host)(uct_gpu_host_regs_t *regs);
};

/* The bits of the memory types whose drivers are loaded, without UCS_MEMORY_TYPE_HOST. */
extern UCS_HIDDEN uint32_t uct_gpu_memory_types;

/* For fast paths. While no GPU driver is loaded, all buffers are host memory. */
static inline bool uct_gpu_has_driver(void)
{
    return ucs_load_relaxed(&uct_gpu_memory_types);
}

/* Whether a buffer that the user declares as `type` needs uct_gpu_detect_memory. */
static inline bool uct_gpu_needs_detection(ucs_memory_type_t type)
{
    return type != UCS_MEMORY_TYPE_HOST && uct_gpu_has_driver();
}

/* Loads each driver that the dynamic loader finds, or that the program has loaded by path, and
 * returns uct_gpu_memory_types. Searches again only after the process has loaded a library. */
uint32_t uct_gpu_load_drivers(void);

/* Returns UCS_ERR_UNSUPPORTED if no driver for `type` can be loaded. */
[[nodiscard]] ucs_status_t uct_gpu_check_mem_type(ucs_memory_type_t type);

/* Sets *gpu_p to the GPU that holds the byte at `pointer`, or to nullptr for host memory. For a
 * GPU, the program's earlier synchronous copies to the allocation have completed on return, and
 * later ones complete before they return. */
[[nodiscard]] ucs_status_t uct_gpu_detect_memory(const void *pointer, uct_gpu_t **gpu_p);

/* Sets *gpu_p to memory of `type` on the thread's current GPU, or else on the first GPU. For
 * UCS_MEMORY_TYPE_UNKNOWN no GPU is initialized: *gpu_p is the device memory of the current one, or
 * else of the first in use, or else nullptr. `type` has passed uct_gpu_check_mem_type. */
ucs_status_t uct_gpu_get_current(ucs_memory_type_t type, uct_gpu_t **gpu_p);

/* Whether `type`, which has passed uct_gpu_check_mem_type, names the memory of a GPU. */
static inline bool uct_gpu_is_memory_type(ucs_memory_type_t type)
{
    return type < UCS_MEMORY_TYPE_LAST && (ucs_load_relaxed(&uct_gpu_memory_types) & UCS_BIT(type));
}

/* `gpu` is nullptr for host memory. */
static inline ucs_memory_type_t uct_gpu_get_memory_type(const uct_gpu_t *gpu)
{
    return gpu ? gpu->memory_type : UCS_MEMORY_TYPE_HOST;
}

/* ucs_atomic_apply on the memory of `gpu`. Unless gpu->is_host_accessible, `width` bytes at
 * `target` are copied out and back, which is atomic only against this process's other calls. */
ucs_status_t uct_gpu_apply_atomic(uct_gpu_t *gpu, ucs_atomic_op_t op, void *target, size_t width,
                                  uint64_t operand, uint64_t compare, uint64_t *old_value_p);

/* Takes a bounce buffer from the pool of `gpu`, and returns one that is not busy to the pool. */
[[nodiscard]] ucs_status_t uct_gpu_get_bounce(uct_gpu_t *gpu, uct_gpu_bounce_t **bounce_p);
void uct_gpu_put_bounce(uct_gpu_t *gpu, uct_gpu_bounce_t *bounce);

/* Makes `bounce` busy until the copies that were started on `gpu` so far have completed. */
static inline ucs_status_t uct_gpu_record_bounce(uct_gpu_t *gpu, uct_gpu_bounce_t *bounce)
{
    bounce->busy = true;
    return gpu->ops->record_event(gpu, bounce->event);
}

/* Waits until `bounce` is not busy. */
static inline ucs_status_t uct_gpu_wait_bounce(uct_gpu_t *gpu, uct_gpu_bounce_t *bounce)
{
    if (!bounce->busy)
        return UCS_OK;
    bounce->busy = false;
    return gpu->ops->wait_event(gpu, bounce->event);
}

/* Adds `length` bytes at `start` to `regs`, at the same address on the GPU. Two ranges of the
 * process may share a page only if each lies inside that page. */
ucs_status_t uct_gpu_register_host(uct_gpu_host_regs_t *regs, void *start, size_t length);

/* Adds the device register at `mmio` to `regs`, and sets *on_gpu_p to its address on the GPU. */
static inline ucs_status_t uct_gpu_register_mmio(uct_gpu_host_regs_t *regs, uint64_t *mmio,
                                                 uint64_t **on_gpu_p)
{
    return regs->gpu
               ? regs->gpu->ops->register_host(regs, mmio, sizeof(*mmio), true, (void **)on_gpu_p)
               : UCS_OK;
}

/* Releases all registrations in `regs`. */
static inline void uct_gpu_unregister_host(uct_gpu_host_regs_t *regs)
{
    if (regs->first)
        regs->gpu->ops->unregister_host(regs);
}

/* Unmaps the cached imports that have been unused for `min_idle_time` nanoseconds. Returns whether
 * any cached import remains. */
bool uct_gpu_trim_imports(uint64_t min_idle_time);
