/* Solves the heat equation on a periodic grid. Each rank owns one block of columns, and at each
 * step puts its outer columns into its neighbours' halos with a strided datatype.
 *
 *     cc halo.c $(pkg-config --cflags --libs ucx) -o halo && ./halo 4
 */
#include "job.h"

enum {
    ROWS = 32,
    COLUMNS = 8, /* of each rank; columns 0 and COLUMNS + 1 are its halo */
    STEPS = 50
};

typedef double grid_t[ROWS][COLUMNS + 2];

/* The data window. Steps alternate between two grids, as a neighbour may be one step ahead. */
typedef struct {
    grid_t grids[2];
} data_t;

/* The status window: the number of halos that each neighbour has delivered. */
typedef struct {
    _Alignas(64) uint64_t from_left;
    _Alignas(64) uint64_t from_right;
} status_t;

static void exchange_halos(const job_t *job, const data_t *data, int step)
{
    const ucpx_addr_t status = get_window_start(UCPX_WINDOW_STATUS);
    const ucpx_addr_t from_left = status + offsetof(status_t, from_left),
                      from_right = status + offsetof(status_t, from_right);
    const ucpx_addr_t grid = get_window_start(UCPX_WINDOW_DATA) + step % 2 * sizeof(grid_t);
    const double *top_row = data->grids[step % 2][0];
    ucp_request_param_t column_param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE |
                                                        UCP_OP_ATTR_FIELD_REMOTE_DATATYPE};

    check_status(
        ucpx_dt_make_strided(sizeof(double), sizeof(data->grids[0][0]), &column_param.datatype),
        "ucpx_dt_make_strided");
    column_param.remote_datatype = column_param.datatype;

    void *to_right =
        ucpx_put_signal_nbx(job->group, (job->rank + 1) % job->rank_count, &top_row[COLUMNS], ROWS,
                            grid, from_left, UCPX_SIGNAL_ADD, 1, &column_param);
    void *to_left = ucpx_put_signal_nbx(
        job->group, (job->rank + job->rank_count - 1) % job->rank_count, &top_row[1], ROWS,
        grid + (COLUMNS + 1) * sizeof(double), from_right, UCPX_SIGNAL_ADD, 1, &column_param);
    job_wait_for_request(job, to_right);
    job_wait_for_request(job, to_left);
    check_status(ucpx_wait_until(job->group, from_left, UCPX_CMP_GT, step, NULL, NULL),
                 "waiting for the left halo");
    check_status(ucpx_wait_until(job->group, from_right, UCPX_CMP_GT, step, NULL, NULL),
                 "waiting for the right halo");
}

static void relax_grid(grid_t old, grid_t next)
{
    for (int y = 0; y < ROWS; y++) {
        for (int x = 1; x <= COLUMNS; x++)
            next[y][x] = (4 * old[y][x] + old[y][x - 1] + old[y][x + 1] + old[(y + 1) % ROWS][x] +
                          old[(y + ROWS - 1) % ROWS][x]) /
                         8;
    }
}

int main(int argc, char **argv)
{
    job_t job = job_start(argc, argv);
    job_create_group(&job,
                     (ucpx_group_params_t){.field_mask = UCPX_GROUP_PARAM_FIELD_WINDOW_SIZE,
                                           .window_size = {sizeof(data_t), sizeof(status_t)}});

    data_t *data = job_get_local_pointer(&job, get_window_start(UCPX_WINDOW_DATA));
    if (job.rank == 0)
        data->grids[0][0][1] = 1000;
    for (int step = 0; step < STEPS; step++) {
        exchange_halos(&job, data, step);
        relax_grid(data->grids[step % 2], data->grids[(step + 1) % 2]);
    }

    double heat = 0, weighted = 0;
    for (int y = 0; y < ROWS; y++) {
        for (int x = 1; x <= COLUMNS; x++) {
            heat += data->grids[STEPS % 2][y][x];
            weighted += data->grids[STEPS % 2][y][x] * y;
        }
    }
    printf("rank %u holds %.6f, at row %.3f on average\n", job.rank, heat, weighted / heat);
    return job_end(&job);
}
