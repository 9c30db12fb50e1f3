/* Uses of MPI windows that fail if ferrule-run forces Open MPI's osc/ucx or MPICH's NOLOCAL. It
 * runs on 2 ranks of one host. Rank 0 prints "all correct". */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, peer_rank;

static void expect_equal(long actual, long expected, const char *description)
{
    if (actual == expected)
        return;
    fprintf(stderr, "rank %d, %s: %ld, expected %ld\n", rank, description, actual, expected);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void check_shared_window(void)
{
    int node_size, displacement_unit, *segment, *peer_segment;
    MPI_Aint segment_size;
    MPI_Comm node;
    MPI_Win window;

    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &node_size);
    expect_equal(node_size, 2, "ranks that share memory");
    MPI_Win_allocate_shared(sizeof(int), sizeof(int), MPI_INFO_NULL, node, &segment, &window);
    *segment = 100 + rank;
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, peer_rank, &segment_size, &displacement_unit, &peer_segment);
    expect_equal(*peer_segment, 100 + peer_rank, "shared segment");
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    MPI_Comm_free(&node);
}

/* Rank 0 only polls its own window while rank 1 increments the counter in that window. */
static void check_passive_target_progress(void)
{
    static long counter;
    const long increment = 1, increment_count = 200;
    long previous_value = 0;
    MPI_Win window;

    MPI_Win_create(&counter, sizeof(counter), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (long index = 0; rank == 1 && index < increment_count; index++) {
        MPI_Fetch_and_op(&increment, &previous_value, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
        expect_equal(previous_value, index, "fetch-and-add");
    }
    while (rank == 0 && previous_value < increment_count) {
        MPI_Fetch_and_op(&increment, &previous_value, MPI_LONG, 0, 0, MPI_NO_OP, window);
        MPI_Win_flush_local(0, window);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

static void check_dynamic_window(void)
{
    MPI_Win window;

    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (long value = 1; value <= 10; value++) {
        long *region = calloc(1000 * value, sizeof(long));
        MPI_Aint address, peer_address;

        MPI_Win_attach(window, region, (MPI_Aint)sizeof(long) * 1000 * value);
        MPI_Get_address(region, &address);
        MPI_Sendrecv(&address, 1, MPI_AINT, peer_rank, 0, &peer_address, 1, MPI_AINT, peer_rank, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Win_lock(MPI_LOCK_SHARED, peer_rank, 0, window);
        MPI_Put(&value, 1, MPI_LONG, peer_rank, peer_address, 1, MPI_LONG, window);
        MPI_Win_unlock(peer_rank, window);
        MPI_Barrier(MPI_COMM_WORLD);
        expect_equal(*region, value, "put to an attached region");
        MPI_Win_detach(window, region);
        free(region);
    }
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    peer_rank = 1 - rank;
    check_shared_window();
    check_dynamic_window();
    check_passive_target_progress();
    MPI_Finalize();
    if (rank == 0)
        puts("all correct");
    return 0;
}
