#include <ucp/dt/dt_staging.h>
#include <ucp/dt/strided.h>
#include <ucs/debug/log.h>

#include <stdlib.h>

/* The CPU copies the FRONT bounce buffer, and the GPU the BACK one. */
enum {
    FRONT,
    BACK,
    BOUNCE_COUNT
};

typedef struct {
    ucp_dt_iter_t layout; /* where the next copy starts on the GPU */
    uct_gpu_t *gpu;
    bool is_region;
    uct_gpu_bounce_t *bounces[BOUNCE_COUNT];
    size_t fetched[BOUNCE_COUNT]; /* bytes that were copied from the GPU */
    size_t packed;                /* bytes of fetched[FRONT] that were consumed */
    size_t unpacked;              /* bytes in FRONT that are not yet submitted to the GPU */
} staging_t;

ucs_status_t ucp_gpu_adopt(ucp_dt_iter_t *iter, uct_gpu_t *gpu, bool is_region)
{
    staging_t *staging = malloc(sizeof(*staging));
    if (!staging)
        return ucs_fail_errno("starting a transfer of GPU memory");

    *staging = (staging_t){.layout = *iter, .gpu = gpu, .is_region = is_region};
    iter->state = staging;
    iter->memory_type = gpu->memory_type;
    return UCS_OK;
}

/* The driver copies host memory too, so an IOV may mix both. Each segment is detected, because that
 * also waits for the program's copies to the segment. */
ucs_status_t ucp_gpu_detect(ucp_dt_iter_t *iter)
{
    ucs_status_t status = UCS_OK;
    uct_gpu_t *gpu = nullptr;

    if (iter->kind == UCP_DT_ITER_IOV) {
        const ucp_dt_iov_t *segment = iter->segment;
        for (size_t remaining = iter->length; remaining > 0 && status == UCS_OK; segment++) {
            uct_gpu_t *segment_gpu = nullptr;
            status =
                segment->length ? uct_gpu_detect_memory(segment->buffer, &segment_gpu) : UCS_OK;
            gpu = gpu ? gpu : segment_gpu;
            remaining -= segment->length;
        }
    } else if (iter->kind != UCP_DT_ITER_GENERIC && iter->length > 0) {
        status = uct_gpu_detect_memory(iter->buffer, &gpu);
    }
    return status == UCS_OK && gpu ? ucp_gpu_adopt(iter, gpu, false) : status;
}

static ucs_status_t submit_copies(uct_gpu_t *gpu, ucp_dt_iter_t *target, ucp_dt_iter_t *source,
                                  size_t length)
{
    ucs_status_t status = UCS_OK;

    for (ucs_copy_2d_t copy_2d; length > 0 && status == UCS_OK;) {
        length -= ucp_dt_iter_next_2d(target, source, length, &copy_2d);
        status = gpu->ops->copy_async(gpu, &copy_2d);
    }
    return status;
}

/* Starts to copy the next `length` bytes of the buffer to `bounce`, or from it. */
static ucs_status_t start_copy(staging_t *staging, uct_gpu_bounce_t *bounce,
                               ucp_direction_t direction, size_t length)
{
    ucp_dt_iter_t bounce_iter;

    ucp_dt_iter_init_contig(&bounce_iter, bounce->data, length);
    ucs_status_t status = direction == UCP_PACK
                              ? submit_copies(staging->gpu, &bounce_iter, &staging->layout, length)
                              : submit_copies(staging->gpu, &staging->layout, &bounce_iter, length);
    return ucs_first_error(status, uct_gpu_record_bounce(staging->gpu, bounce));
}

/* Allocates the bounce buffer `index`, or waits until no copy uses it. */
static ucs_status_t acquire_bounce(staging_t *staging, int index)
{
    return staging->bounces[index] ? uct_gpu_wait_bounce(staging->gpu, staging->bounces[index])
                                   : uct_gpu_get_bounce(staging->gpu, &staging->bounces[index]);
}

static void swap_bounces(staging_t *staging)
{
    uct_gpu_bounce_t *front = staging->bounces[FRONT];

    staging->bounces[FRONT] = staging->bounces[BACK];
    staging->bounces[BACK] = front;
}

static ucs_status_t fetch_into_back(staging_t *staging)
{
    size_t length = ucs_min(ucp_dt_iter_get_remaining(&staging->layout), UCT_GPU_BOUNCE_SIZE);
    ucs_status_t status = length ? acquire_bounce(staging, BACK) : UCS_OK;

    staging->fetched[BACK] = length;
    return length && status == UCS_OK
               ? start_copy(staging, staging->bounces[BACK], UCP_PACK, length)
               : status;
}

static ucs_status_t refill_front(staging_t *staging)
{
    ucs_status_t status = staging->fetched[BACK] ? UCS_OK : fetch_into_back(staging);
    if (status != UCS_OK)
        return status;

    swap_bounces(staging);
    staging->fetched[FRONT] = staging->fetched[BACK];
    staging->packed = 0;
    status = fetch_into_back(staging);
    return ucs_first_error(status, acquire_bounce(staging, FRONT));
}

ucs_status_t ucp_gpu_pack(const ucp_dt_iter_t *iter, char *target, size_t length)
{
    staging_t *staging = iter->state;

    for (size_t part_length; length > 0; length -= part_length, target += part_length) {
        ucs_status_t status =
            staging->packed == staging->fetched[FRONT] ? refill_front(staging) : UCS_OK;
        if (status != UCS_OK)
            return status;
        part_length = ucs_min(length, staging->fetched[FRONT] - staging->packed);
        memcpy(target, staging->bounces[FRONT]->data + staging->packed, part_length);
        staging->packed += part_length;
    }
    return UCS_OK;
}

static ucs_status_t submit_front(staging_t *staging)
{
    size_t length = staging->unpacked;
    if (length == 0)
        return UCS_OK;

    staging->unpacked = 0;
    swap_bounces(staging);
    return start_copy(staging, staging->bounces[BACK], UCP_UNPACK, length);
}

static ucs_status_t wait_copies(staging_t *staging, ucs_status_t status)
{
    for (int index = 0; index < BOUNCE_COUNT; index++) {
        if (staging->bounces[index])
            status = ucs_first_error(status, acquire_bounce(staging, index));
    }
    return status;
}

ucs_status_t ucp_gpu_unpack(const ucp_dt_iter_t *iter, const char *source, size_t length)
{
    staging_t *staging = iter->state;
    bool is_last = length == ucp_dt_iter_get_remaining(iter);
    ucs_status_t status = UCS_OK;

    while (length > 0 && status == UCS_OK && (status = acquire_bounce(staging, FRONT)) == UCS_OK) {
        size_t part_length = ucs_min(length, UCT_GPU_BOUNCE_SIZE - staging->unpacked);
        memcpy(staging->bounces[FRONT]->data + staging->unpacked, source, part_length);
        source += part_length;
        length -= part_length;
        if ((staging->unpacked += part_length) == UCT_GPU_BOUNCE_SIZE)
            status = submit_front(staging);
    }
    return is_last && status == UCS_OK ? wait_copies(staging, submit_front(staging)) : status;
}

ucs_status_t ucp_gpu_finish(const ucp_dt_iter_t *iter)
{
    staging_t *staging = iter->state;
    ucs_status_t status = wait_copies(staging, staging->is_region ? UCS_OK : submit_front(staging));

    for (int index = 0; index < BOUNCE_COUNT; index++) {
        if (staging->bounces[index])
            uct_gpu_put_bounce(staging->gpu, staging->bounces[index]);
    }
    free(staging);
    return status;
}

static ucp_dt_iter_t *get_layout(ucp_dt_iter_t *iter)
{
    return ucp_dt_iter_is_on_gpu(iter) ? &((staging_t *)iter->state)->layout : iter;
}

static ucs_status_t copy_sync(uct_gpu_t *gpu, ucp_dt_iter_t *target, ucp_dt_iter_t *source)
{
    ucs_status_t status = submit_copies(gpu, get_layout(target), get_layout(source),
                                        ucp_dt_iter_get_remaining(source));

    target->offset = get_layout(target)->offset;
    source->offset = get_layout(source)->offset;
    return ucs_first_error(status, gpu->ops->synchronize(gpu));
}

ucs_status_t ucp_gpu_copy(ucp_dt_iter_t *target, ucp_dt_iter_t *source)
{
    const staging_t *staging = (ucp_dt_iter_is_on_gpu(target) ? target : source)->state;
    return copy_sync(staging->gpu, target, source);
}

bool ucp_gpu_export(const ucp_dt_iter_t *iter, uct_gpu_ref_t *ref)
{
    const staging_t *staging = iter->state;
    return iter->kind == UCP_DT_ITER_CONTIG &&
           staging->gpu->ops->export_memory(staging->gpu, staging->layout.buffer, ref);
}

ucs_status_t ucp_gpu_fetch(ucp_dt_iter_t *iter, const uct_gpu_ref_t *ref, size_t length)
{
    uct_gpu_t *gpu = ((const staging_t *)iter->state)->gpu;
    const char *mapped = gpu->ops->import_memory(gpu, ref, length);
    ucp_dt_iter_t source;
    if (!mapped)
        return UCS_ERR_UNREACHABLE;

    ucp_dt_iter_init_contig(&source, mapped, length);
    ucs_status_t status = copy_sync(gpu, iter, &source);
    gpu->ops->release_import(gpu, mapped, true);
    return status;
}
