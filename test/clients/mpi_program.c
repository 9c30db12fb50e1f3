/* Point-to-point, collective and one-sided MPI, with every result checked. It runs on any number
 * of ranks. Rank 0 prints "all correct". */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_COUNT = 400000,
    TAG = 5
};

static int rank, size, next_rank, previous_rank;
static int sent[2 * MAX_COUNT], received[2 * MAX_COUNT];

static void expect_equal(long actual, long expected, const char *description)
{
    if (actual == expected)
        return;
    fprintf(stderr, "rank %d, %s: %ld, expected %ld\n", rank, description, actual, expected);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static int get_expected_value(int owner_rank, int index)
{
    return owner_rank * 1000003 + index;
}

/* Sends around the ring from a strided to a contiguous buffer, and then the reverse. */
static void check_strided_messages(void)
{
    for (int count = 1; count <= MAX_COUNT; count = 5 * count + 2) {
        MPI_Datatype strided_type;
        MPI_Type_vector(count, 1, 2, MPI_INT, &strided_type);
        MPI_Type_commit(&strided_type);
        MPI_Sendrecv(sent, 1, strided_type, next_rank, TAG, received, count, MPI_INT,
                     MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++)
            expect_equal(received[i], get_expected_value(previous_rank, 2 * i), "strided send");
        MPI_Sendrecv(sent, count, MPI_INT, next_rank, TAG, received, 1, strided_type, previous_rank,
                     TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < 2 * count; i += 2)
            expect_equal(received[i], get_expected_value(previous_rank, i / 2), "strided receive");
        MPI_Type_free(&strided_type);
    }
}

static void check_probe_and_cancel(void)
{
    MPI_Request request;
    MPI_Message message;
    MPI_Status status;
    int count, cancelled;

    MPI_Issend(sent, MAX_COUNT, MPI_INT, next_rank, TAG, MPI_COMM_WORLD, &request);
    MPI_Mprobe(previous_rank, TAG, MPI_COMM_WORLD, &message, &status);
    MPI_Get_count(&status, MPI_INT, &count);
    expect_equal(count, MAX_COUNT, "probed count");
    MPI_Mrecv(received, count, MPI_INT, &message, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect_equal(received[count - 1], get_expected_value(previous_rank, count - 1),
                 "matched receive");

    MPI_Irecv(received, 1, MPI_INT, previous_rank, TAG + 1, MPI_COMM_WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    expect_equal(cancelled, 1, "cancel");
}

static void check_collectives(void)
{
    MPI_Allreduce(sent, received, MAX_COUNT, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    for (int i = 0; i < MAX_COUNT; i++)
        expect_equal(received[i], get_expected_value(size - 1, i), "all-reduce");
    MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
    for (int i = 0; i < size; i++)
        expect_equal(received[i], get_expected_value(i, rank), "all-to-all");
}

static void check_window(MPI_Win window, int *memory)
{
    enum {
        ROUNDS = 50
    };
    const int one = 1;
    int old_value;

    memory[MAX_COUNT] = 0;
    MPI_Win_fence(0, window);
    MPI_Put(sent, MAX_COUNT, MPI_INT, next_rank, 0, MAX_COUNT, MPI_INT, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < MAX_COUNT; i++)
        expect_equal(memory[i], get_expected_value(previous_rank, i), "put");
    MPI_Get(received, MAX_COUNT, MPI_INT, next_rank, 0, MAX_COUNT, MPI_INT, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    for (int i = 0; i < MAX_COUNT; i++)
        expect_equal(received[i], get_expected_value(rank, i), "get");

    for (int round = 0; round < ROUNDS; round++) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Fetch_and_op(&one, &old_value, MPI_INT, 0, MAX_COUNT, MPI_SUM, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    MPI_Get(&old_value, 1, MPI_INT, 0, MAX_COUNT, 1, MPI_INT, window);
    MPI_Win_unlock(0, window);
    expect_equal(old_value, (long)ROUNDS * size, "fetch-and-add");
    MPI_Win_free(&window);
}

static void check_windows(void)
{
    static int static_memory[MAX_COUNT + 1];
    MPI_Win window;
    int *allocated;

    MPI_Win_create(static_memory, sizeof(static_memory), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD,
                   &window);
    check_window(window, static_memory);
    MPI_Win_allocate(sizeof(static_memory), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &allocated,
                     &window);
    check_window(window, allocated);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    next_rank = (rank + 1) % size;
    previous_rank = (rank + size - 1) % size;
    for (int i = 0; i < 2 * MAX_COUNT; i++)
        sent[i] = get_expected_value(rank, i);

    check_strided_messages();
    check_probe_and_cancel();
    check_collectives();
    check_windows();
    MPI_Finalize();
    if (rank == 0)
        puts("all correct");
    return 0;
}
