/* Test interface of the mock CUDA driver. */
#ifndef TEST_CUDA_MOCK_H
#define TEST_CUDA_MOCK_H

#include <uct/cuda/cuda_driver.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The driver's calls that only the tests make. */
/* clang-format off */
#define CUDA_MOCK_TEST_FUNCTIONS(each) \
    each(cuMemAllocManaged, (void **pointer, size_t length, unsigned flags)) \
    each(cuMemcpy, (void *target, const void *source, size_t length)) \
    each(cuDevicePrimaryCtxReset_v2, (int device)) \
    each(cuStreamBeginCapture_v2, (void *stream, int mode)) \
    each(cuStreamEndCapture, (void *stream, void **graph))
/* clang-format on */

#define CUDA_MOCK_DECLARE(name, parameters) int name parameters;
UCT_CU_FUNCTIONS(CUDA_MOCK_DECLARE)
CUDA_MOCK_TEST_FUNCTIONS(CUDA_MOCK_DECLARE)

/* Memory like that of cuMemCreate and cuMemMap. It lasts as long as the process. */
int cuda_mock_alloc_vmm(void **pointer, size_t length);

/* Returns the number of calls of the driver function `name`. */
unsigned cuda_mock_get_call_count(const char *name);

/* Makes the driver function `name` return `result` from now on; 0 restores it. */
void cuda_mock_set_result(const char *name, int result);

/* Whether a kernel in the thread's current context could access the byte. */
int cuda_mock_is_visible(const void *pointer);

#ifdef __cplusplus
}
#endif

#endif
