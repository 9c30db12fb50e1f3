// Uses each call of ucpx_device.h in a kernel, for CUDA's and HIP's compilers to translate.
#include <ucp/api/ucpx_device.h>

extern "C" __attribute__((global)) void all_calls(const ucpx_group_context_t *context,
                                                  bool use_block_team, char *buffer, size_t length,
                                                  uint64_t *results)
{
    ucpx_device_team_t team = use_block_team ? ucpx_device_block() : ucpx_device_thread();
    ucpx_addr_t data = ucpx_context_start(context, UCPX_WINDOW_DATA);
    ucpx_addr_t signal = ucpx_context_start(context, UCPX_WINDOW_STATUS);

    results[0] = ucpx_device_put(team, context, 1, buffer, length, data);
    ucpx_device_fence(team);
    results[1] = ucpx_device_put_signal(team, context, 1, buffer, length, data, signal,
                                        ucpx_signal_op_t(length % 2), 1);
    results[2] = ucpx_device_get(team, context, 1, buffer, length, data);
    results[3] = ucpx_device_fetch_add(team, context, 1, signal, 1, &results[7]);
    results[4] = ucpx_device_compare_swap(team, context, 1, signal, 1, 2, &results[8]);
    results[5] =
        ucpx_device_wait_until(team, context, signal, UCPX_CMP_GE, 1, UCPX_WAIT_RESET, &results[9]);
    results[6] = ucpx_device_quiet(team, context);
}
