/* Sums a vector over all ranks. Each rank receives one slice of every rank's vector, sums those
 * slices, and sends the result to all ranks. A counter signals the end of each phase.
 *
 *     cc allreduce.c $(pkg-config --cflags --libs ucx) -o allreduce && ./allreduce 4
 */
#include "job.h"

enum {
    SLICE_LENGTH = 20000, /* elements for each rank */
    ROUND_COUNT = 3
};

typedef uint64_t slice_t[SLICE_LENGTH];

/* The data window has two areas, each with one slice from every rank, and the status window has a
 * counter for each area. The phases alternate, so no rank can overwrite an area that its owner is
 * still reading. */
enum {
    INPUT_AREA,
    RESULT_AREA
};

/* Sends the slice at `source + n * stride` to each rank n. Returns the local copy of `area` once it
 * has a slice from every rank. */
static const slice_t *exchange_slices(const job_t *job, int area, const uint64_t *source,
                                      size_t stride)
{
    const ucpx_addr_t start =
        get_window_start(UCPX_WINDOW_DATA) + area * job->rank_count * sizeof(slice_t);
    const ucpx_addr_t counter = get_window_start(UCPX_WINDOW_STATUS) + area * 64;
    const ucpx_wait_params_t wait_params = {.field_mask = UCPX_WAIT_PARAM_FIELD_FLAGS,
                                            .flags = UCPX_WAIT_RESET};
    const ucp_request_param_t put_param = {0};
    void *requests[MAX_RANKS] = {NULL};

    for (unsigned i = 0; i < job->rank_count; i++) {
        unsigned target = (job->rank + i) % job->rank_count;
        requests[i] = ucpx_put_signal_nbx(job->group, target, source + target * stride,
                                          sizeof(slice_t), start + job->rank * sizeof(slice_t),
                                          counter, UCPX_SIGNAL_ADD, 1, &put_param);
    }
    for (unsigned i = 0; i < job->rank_count; i++)
        job_wait_for_request(job, requests[i]);
    check_status(
        ucpx_wait_until(job->group, counter, UCPX_CMP_EQ, job->rank_count, &wait_params, NULL),
        "ucpx_wait_until");
    return job_get_local_pointer(job, start);
}

static void run_allreduce(const job_t *job, uint64_t *vector)
{
    const slice_t *slices = exchange_slices(job, INPUT_AREA, vector, SLICE_LENGTH);

    memset(vector, 0, sizeof(slice_t));
    for (unsigned rank = 0; rank < job->rank_count; rank++) {
        for (size_t i = 0; i < SLICE_LENGTH; i++)
            vector[i] += slices[rank][i];
    }
    memcpy(vector, exchange_slices(job, RESULT_AREA, vector, 0), job->rank_count * sizeof(slice_t));
}

int main(int argc, char **argv)
{
    static uint64_t vector[MAX_RANKS * SLICE_LENGTH];
    job_t job = job_start(argc, argv);
    size_t length = (size_t)job.rank_count * SLICE_LENGTH;
    uint64_t total = 0;

    job_create_group(&job,
                     (ucpx_group_params_t){.field_mask = UCPX_GROUP_PARAM_FIELD_WINDOW_SIZE,
                                           .window_size = {2 * length * sizeof(*vector), 128}});
    for (size_t i = 0; i < length; i++)
        vector[i] = i + job.rank;
    for (int round = 0; round < ROUND_COUNT; round++)
        run_allreduce(&job, vector);

    for (size_t i = 0; i < length; i++)
        total += vector[i];
    printf("rank %u: first %lu, last %lu, total %lu\n", job.rank, vector[0], vector[length - 1],
           total);
    return job_end(&job);
}
