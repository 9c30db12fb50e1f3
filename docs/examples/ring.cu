/* The ranks' kernels pass a vector around a ring, and each adds 1 to it, without involving the
 * CPUs.
 *
 *     nvcc ring.cu $(pkg-config --cflags --libs ucx) -o ring && ./ring 2
 */
#include "job.h"

#include <ucp/api/ucpx_device.h>

enum {
    LENGTH = 1000,
    ROUND_COUNT = 10
};

/* The data window is the vector, and the status window counts the vector's arrivals. */
__global__ void forward_vector(const ucpx_group_context_t *context, ucs_status_t *result)
{
    const ucpx_device_team_t block = ucpx_device_block();
    const ucpx_addr_t vector = ucpx_context_start(context, UCPX_WINDOW_DATA);
    const ucpx_addr_t arrival_counter = ucpx_context_start(context, UCPX_WINDOW_STATUS);
    const unsigned rank = context->rank, next = (rank + 1) % context->ranks;
    int *local_vector = (int *)ucpx_context_pointer(context, rank, vector, LENGTH * sizeof(int));
    ucs_status_t status = UCS_OK;

    /* Rank 0 starts each round, and waits for the end of the last round. */
    for (int round = 0; round < ROUND_COUNT + (rank == 0) && status == UCS_OK; round++) {
        status = ucpx_device_wait_until(block, context, arrival_counter, UCPX_CMP_GE,
                                        round + (rank != 0), 0, NULL);
        if (status != UCS_OK || round == ROUND_COUNT)
            break;
        for (unsigned i = block.thread; i < LENGTH; i += block.threads)
            local_vector[i]++;
        status = ucpx_device_put_signal(block, context, next, local_vector, LENGTH * sizeof(int),
                                        vector, arrival_counter, UCPX_SIGNAL_ADD, 1);
    }
    if (block.thread == 0)
        *result = status;
}

static void check_cuda(cudaError_t error)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
        exit(1);
    }
}

int main(int argc, char **argv)
{
    job_t job = job_start(argc, argv);
    ucpx_group_params_t params = {UCPX_GROUP_PARAM_FIELD_WINDOW_SIZE |
                                  UCPX_GROUP_PARAM_FIELD_MEMORY_TYPE |
                                  UCPX_GROUP_PARAM_FIELD_FLAGS};
    ucpx_group_context_t *device_context;
    ucs_status_t *result;
    int gpu_count, vector[LENGTH], mismatch_count = 0;

    check_cuda(cudaGetDeviceCount(&gpu_count));
    check_cuda(cudaSetDevice(job.rank % gpu_count));
    check_cuda(cudaMallocHost(&result, sizeof(*result)));
    params.window_size[UCPX_WINDOW_DATA] = sizeof(vector);
    params.window_size[UCPX_WINDOW_STATUS] = sizeof(uint64_t);
    params.memory_type[UCPX_WINDOW_DATA] = UCS_MEMORY_TYPE_CUDA;
    params.memory_type[UCPX_WINDOW_STATUS] = UCS_MEMORY_TYPE_CUDA;
    params.flags = UCPX_GROUP_FLAG_KERNEL;
    job_create_group(&job, params);

    const ucpx_group_context_t *context = ucpx_group_context(job.group);
    check_cuda(cudaMalloc(&device_context, context->bytes));
    check_cuda(cudaMemcpy(device_context, context, context->bytes, cudaMemcpyHostToDevice));
    forward_vector<<<1, 256>>>(device_context, result);
    check_cuda(cudaGetLastError());
    while (cudaStreamQuery(0) == cudaErrorNotReady) /* reports a peer's failure to the kernel */
        ucp_worker_progress(job.worker);
    check_cuda(cudaMemcpy(vector, job_get_local_pointer(&job, get_window_start(UCPX_WINDOW_DATA)),
                          sizeof(vector), cudaMemcpyDeviceToHost));
    check_status(*result, "the kernel");

    for (int element : vector)
        mismatch_count += job.rank == 0 && element != ROUND_COUNT * (int)job.rank_count;
    if (job.rank == 0)
        printf("%d of %d elements have counted to %u\n", LENGTH - mismatch_count, LENGTH,
               ROUND_COUNT * job.rank_count);
    return job_end(&job) || mismatch_count;
}
