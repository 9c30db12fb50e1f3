/* The parameters of one measurement. The client sends the struct to the server byte for byte. */
#ifndef PERF_PARAMS_H
#define PERF_PARAMS_H

#include <ucs/sys/base.h>

constexpr size_t PERF_NAME_SIZE = 64;
constexpr size_t PERF_MAX_SEGMENTS = 1024;
constexpr size_t PERF_MAX_THREADS = 256;
constexpr size_t PERF_MAX_WINDOW = UCS_BIT(20);
constexpr size_t PERF_MAX_SIZE = UCS_BIT(40);

/* The two buffers of each process. */
typedef enum {
    PERF_SEND,
    PERF_RECV,
    PERF_BUFFER_COUNT
} perf_direction_t;

typedef enum {
    PERF_LAYOUT_DEFAULT,
    PERF_LAYOUT_CONTIG,
    PERF_LAYOUT_IOV,
    PERF_LAYOUT_SHORT,
    PERF_LAYOUT_SHORT_IOV,
    PERF_LAYOUT_BCOPY,
    PERF_LAYOUT_ZCOPY
} perf_layout_t;

/* NULL-terminated, and indexed by perf_layout_t and ucs_memory_type_t. */
extern const char *const perf_layout_names[], *const perf_memory_names[];

typedef struct {
    char test[PERF_NAME_SIZE], transport[PERF_NAME_SIZE], device[PERF_NAME_SIZE];
    uint64_t segment_count, segments[PERF_MAX_SEGMENTS], stride;
    uint64_t layout[PERF_BUFFER_COUNT], memory[PERF_BUFFER_COUNT];
    uint64_t window, flow_window, header_size, threads, thread_mode;
    /* Boolean options: 0 or 1. */
    uint64_t verify, heap, nonblock, pass_memh, idle_responder, probe_cores;
    uint64_t wildcard, unexpected, recv_data, copy_in_handler, wakeup, sleep, error_handling;
} perf_params_t;

static inline size_t perf_get_message_size(const perf_params_t *params)
{
    size_t size = 0;
    for (size_t i = 0; i < params->segment_count; i++)
        size += params->segments[i];
    return size;
}

#endif
