// Compiles only if uct/cuda/driver.h agrees with CUDA's own header.
#include <uct/cuda/driver.h>

#include <cuda.h>

#define SAME(ours, theirs) static_assert(size_t(ours) == size_t(theirs), #ours)

SAME(UCT_CU_SUCCESS, CUDA_SUCCESS);
SAME(UCT_CU_INVALID_VALUE, CUDA_ERROR_INVALID_VALUE);
SAME(UCT_CU_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
SAME(UCT_CU_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
SAME(UCT_CU_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_BUFFER_ID);
SAME(UCT_CU_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_MANAGED);
SAME(UCT_CU_ATTRIBUTE_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
SAME(UCT_CU_ATTRIBUTE_RANGE_START, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
SAME(UCT_CU_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_RANGE_SIZE);
SAME(UCT_CU_MEMORY_DEVICE, CU_MEMORYTYPE_DEVICE);
SAME(UCT_CU_MEMORY_UNIFIED, CU_MEMORYTYPE_UNIFIED);
SAME(UCT_CU_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
SAME(UCT_CU_EVENT_NO_TIMING, CU_EVENT_DISABLE_TIMING);
SAME(UCT_CU_HOST_PORTABLE, CU_MEMHOSTALLOC_PORTABLE);
SAME(UCT_CU_HOST_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE);
SAME(UCT_CU_HOST_DEVICE_MAP, CU_MEMHOSTREGISTER_DEVICEMAP);
SAME(UCT_CU_HOST_IO_MEMORY, CU_MEMHOSTREGISTER_IOMEMORY);
SAME(UCT_CU_IPC_PEER_ACCESS, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);

SAME(sizeof(uct_cu_handle_t), sizeof(CUipcMemHandle));
SAME(sizeof(uct_cu_copy_t), sizeof(CUDA_MEMCPY2D));

#define SAME_PLACE(ours, theirs) \
    SAME(offsetof(uct_cu_copy_t, ours), offsetof(CUDA_MEMCPY2D, theirs))

SAME_PLACE(source.memory_type, srcMemoryType);
SAME_PLACE(source.device, srcDevice);
SAME_PLACE(source.pitch, srcPitch);
SAME_PLACE(target.memory_type, dstMemoryType);
SAME_PLACE(target.device, dstDevice);
SAME_PLACE(target.pitch, dstPitch);
SAME_PLACE(width, WidthInBytes);
SAME_PLACE(height, Height);

// Each function exists, with as many parameters of the same sizes.
template <typename... Ours, typename... Theirs>
constexpr bool alike(int (*)(Ours...), CUresult (*)(Theirs...))
{
    return ((sizeof(Ours) == sizeof(Theirs)) && ...);
}

#define CHECK_FUNCTION(name, parameters) \
    static_assert(alike(static_cast<int(*) parameters>(nullptr), name), #name);

UCT_CU_FUNCTIONS(CHECK_FUNCTION)
