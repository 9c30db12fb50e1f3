/* What the files of the CUDA memory type share. */
#pragma once

#include <uct/cuda/cuda_driver.h>
#include <uct/mem/memtype.h>

#include <pthread.h>

typedef struct uct_cuda_gpu {
    uct_gpu_t super;
    void *context; /* the device's primary context, which CUDA's runtime also uses */
    /* A device reset destroys the context's resources and changes its id, but not its address. */
    unsigned long long context_id;
    void *stream;
    bool has_sync_memops;          /* UCT_CU_CONTEXT_SYNC_MEMOPS is set */
    struct uct_cuda_gpu *previous; /* from before a reset: regions and keys may point to it */
} uct_cuda_gpu_t;

static inline uct_cuda_gpu_t *uct_cuda_get_gpu(uct_gpu_t *gpu)
{
    return ucs_container_of(gpu, uct_cuda_gpu_t, super);
}

#define UCT_CU_MEMBER(name, parameters) int(*name) parameters;

typedef struct {
    UCT_CU_FUNCTIONS(UCT_CU_MEMBER)
} uct_cu_t;

extern UCS_HIDDEN uct_cu_t uct_cu;
extern const uct_memtype_ops_t uct_cuda_memtype_ops;

typedef struct {
    int error; /* nonzero if the context could not be made current */
    int capture_mode;
} uct_cuda_scope_t;

/* Makes the context of `gpu` current, and exempts the thread from other threads' graph captures,
 * until uct_cuda_leave_context. The error is UCT_CU_CONTEXT_DESTROYED if the device has been reset.
 */
uct_cuda_scope_t uct_cuda_enter_context(uct_gpu_t *gpu);
void uct_cuda_leave_context(uct_cuda_scope_t scope);

/* Evaluates the driver call `call` in the scope of `gpu`. Yields its result or scope error. */
#define UCT_CUDA_CALL(gpu, call)                               \
    ({                                                         \
        uct_cuda_scope_t scope_ = uct_cuda_enter_context(gpu); \
        int result_ = scope_.error ? scope_.error : (call);    \
        uct_cuda_leave_context(scope_);                        \
        result_;                                               \
    })

/* Converts a driver's `result`, and logs an error as a failure of `operation`. */
ucs_status_t uct_cuda_check_result(int result, const char *operation);

/* Members of uct_cuda_memtype_ops. */
bool uct_cuda_load_driver(void);
ucs_status_t uct_cuda_detect_memory(const void *pointer, uct_gpu_t **gpu_p);
ucs_status_t uct_cuda_get_current(ucs_memory_type_t type, uct_gpu_t **gpu_p);
bool uct_cuda_export_memory(uct_gpu_t *gpu, const void *pointer, uct_gpu_ref_t *ref);
char *uct_cuda_import_memory(uct_gpu_t *gpu, const uct_gpu_ref_t *ref, size_t length);
void uct_cuda_release_import(uct_gpu_t *gpu, const char *pointer, bool cache);
bool uct_cuda_trim_imports(uint64_t min_idle_time);
ucs_status_t uct_cuda_register_host(uct_gpu_host_regs_t *regs, void *start, size_t length,
                                    bool is_mmio, void **on_gpu_p);
void uct_cuda_unregister_host(uct_gpu_host_regs_t *regs);
