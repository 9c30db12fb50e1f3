#include <tools/perf/perf_buffer.h>

#include <err.h>
#include <stdlib.h>
#include <unistd.h>

void *perf_allocate_zeroed(size_t size)
{
    void *memory;
    if (posix_memalign(&memory, sysconf(_SC_PAGESIZE), ucs_max(size, 1)) != 0)
        errx(1, "cannot allocate %zu bytes; lower -s or -O", size);
    return memset(memory, 0, size);
}

void perf_buffer_init_layout(perf_buffer_t *buffer, const perf_params_t *params,
                             perf_direction_t direction, size_t slot_count)
{
    perf_layout_t layout = params->layout[direction];
    bool is_scattered =
        layout == PERF_LAYOUT_IOV || layout == PERF_LAYOUT_SHORT_IOV || layout == PERF_LAYOUT_ZCOPY;

    *buffer = (perf_buffer_t){.slot_count = slot_count,
                              .segment_count = params->segment_count,
                              .stride = is_scattered ? params->stride : 0,
                              .lengths = params->segments};
    for (size_t i = 0; i < buffer->segment_count; i++)
        buffer->extent += perf_buffer_get_segment_stride(buffer, i);
}

void perf_buffer_store(const perf_buffer_t *buffer, char *slot, const char *message)
{
    for (size_t i = 0; i < buffer->segment_count;
         slot += perf_buffer_get_segment_stride(buffer, i++)) {
        memcpy(slot, message, buffer->lengths[i]);
        message += buffer->lengths[i];
    }
}

static char get_pattern_byte(uint64_t seed, size_t message_offset)
{
    return (char)(ucs_hash_slot(seed << 40 ^ message_offset, 8) % 255 + 1);
}

void perf_buffer_fill(const perf_buffer_t *buffer, size_t slot, uint64_t seed)
{
    char *segment = buffer->base + slot * buffer->extent;

    for (size_t i = 0, message_offset = 0; i < buffer->segment_count;
         segment += perf_buffer_get_segment_stride(buffer, i++)) {
        for (size_t offset = 0, length = buffer->lengths[i]; offset < length; offset++)
            segment[offset] = get_pattern_byte(seed, message_offset++);
    }
}

size_t perf_buffer_compare(const perf_buffer_t *buffer, size_t slot, uint64_t seed)
{
    const char *segment = buffer->base + slot * buffer->extent;

    for (size_t i = 0, message_offset = 0; i < buffer->segment_count;
         segment += perf_buffer_get_segment_stride(buffer, i++)) {
        for (size_t offset = 0; offset < buffer->lengths[i]; offset++, message_offset++) {
            if (segment[offset] != get_pattern_byte(seed, message_offset))
                return message_offset;
        }
    }
    return SIZE_MAX;
}
