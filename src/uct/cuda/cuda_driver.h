/* The subset of CUDA's driver API that is used, so that the build needs no CUDA. Addressing is
 * unified, so device pointers are plain pointers. test/gpu/abi_check.cu compares this with cuda.h.
 */
#pragma once

#include <stddef.h>

enum {
    UCT_CU_SUCCESS = 0,
    UCT_CU_INVALID_VALUE = 1,
    UCT_CU_OUT_OF_MEMORY = 2,
    UCT_CU_PEER_ACCESS_ALREADY_ENABLED = 704,
    UCT_CU_CONTEXT_DESTROYED = 709,

    UCT_CU_ATTRIBUTE_MEMORY_TYPE = 2, /* unsigned */
    UCT_CU_ATTRIBUTE_SYNC_MEMOPS = 6, /* unsigned */
    UCT_CU_ATTRIBUTE_BUFFER_ID = 7,   /* 64 bits */
    UCT_CU_ATTRIBUTE_IS_MANAGED = 8,  /* unsigned */
    UCT_CU_ATTRIBUTE_DEVICE = 9,      /* int */
    UCT_CU_ATTRIBUTE_RANGE_START = 11,
    UCT_CU_ATTRIBUTE_RANGE_SIZE = 12,

    UCT_CU_MEMORY_DEVICE = 2,
    UCT_CU_MEMORY_UNIFIED = 4,

    UCT_CU_DEVICE_RDMA_WRITES_ORDERING = 118,
    UCT_CU_RDMA_WRITES_ORDERING_OWNER = 100,

    UCT_CU_CONTEXT_SYNC_MEMOPS = 0x80,
    UCT_CU_CAPTURE_RELAXED = 2,
    UCT_CU_STREAM_NON_BLOCKING = 1,
    UCT_CU_EVENT_NO_TIMING = 2,
    UCT_CU_HOST_PORTABLE = 1,
    UCT_CU_HOST_DEVICE_MAP = 2,
    UCT_CU_HOST_IO_MEMORY = 4,
    UCT_CU_IPC_PEER_ACCESS = 1
};

typedef struct {
    char bytes[64];
} uct_cu_handle_t;

typedef struct {
    size_t x, y;
    int memory_type;
    const void *host, *device, *array;
    size_t pitch;
} uct_cu_side_t;

typedef struct {
    uct_cu_side_t source, target;
    size_t width, height;
} uct_cu_copy_t;

/* Each returns a result code. Contexts, streams and events are opaque pointers. */
/* clang-format off */
#define UCT_CU_FUNCTIONS(each) \
    each(cuInit, (unsigned flags)) \
    each(cuGetErrorString, (int result, const char **text)) \
    each(cuPointerGetAttributes, (unsigned count, int *names, void **values, const void *pointer)) \
    each(cuPointerSetAttribute, (const void *value, int attribute, const void *pointer)) \
    each(cuThreadExchangeStreamCaptureMode, (int *mode)) \
    each(cuCtxGetId, (void *context, unsigned long long *id)) \
    each(cuCtxGetFlags, (unsigned *flags)) \
    each(cuCtxSetFlags, (unsigned flags)) \
    each(cuCtxEnablePeerAccess, (void *peer_context, unsigned flags)) \
    each(cuCtxGetDevice, (int *device)) \
    each(cuDeviceGetAttribute, (int *value, int attribute, int device)) \
    each(cuDevicePrimaryCtxRetain, (void **context, int device)) \
    each(cuCtxPushCurrent_v2, (void *context)) \
    each(cuCtxPopCurrent_v2, (void **context)) \
    each(cuStreamCreate, (void **stream, unsigned flags)) \
    each(cuStreamSynchronize, (void *stream)) \
    each(cuEventCreate, (void **event, unsigned flags)) \
    each(cuEventRecord, (void *event, void *stream)) \
    each(cuEventSynchronize, (void *event)) \
    each(cuMemcpyAsync, (void *target, const void *source, size_t length, void *stream)) \
    each(cuMemcpy2DAsync_v2, (const uct_cu_copy_t *copy, void *stream)) \
    each(cuMemsetD8Async, (void *target, unsigned char value, size_t length, void *stream)) \
    each(cuMemAlloc_v2, (void **pointer, size_t length)) \
    each(cuMemFree_v2, (void *pointer)) \
    each(cuMemHostAlloc, (void **pointer, size_t length, unsigned flags)) \
    each(cuMemHostRegister_v2, (void *pointer, size_t length, unsigned flags)) \
    each(cuMemHostUnregister, (void *pointer)) \
    each(cuMemHostGetDevicePointer_v2, (void **on_device, void *pointer, unsigned flags)) \
    each(cuIpcGetMemHandle, (uct_cu_handle_t *handle, const void *start)) \
    each(cuIpcOpenMemHandle_v2, (void **start, uct_cu_handle_t handle, unsigned flags)) \
    each(cuIpcCloseMemHandle, (void *start))
/* clang-format on */
