/* Times MPI or OpenSHMEM patterns on two ranks, for contrib/sweep.
 *
 *   sweep mpi|shmem [PATTERN]
 *
 * Each slice of a case prints a line: its name, its size, the core-to-core latency before and
 * after the slice, and the time of one operation. Times are in nanoseconds. */
#include <mpi.h>
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SLICES = 4,
    WINDOW = 32,
    LINE = 64,
    MAX_SIZE = 6000000,
    MAX_SIZES = 10
};

#define SLICE_SECONDS 0.001

typedef struct {
    const char *interface, *name;
    void (*run)(long count);
    int sizes[MAX_SIZES];
} pattern_t;

static int rank, size;
static char *outgoing, *incoming, *heap;
static volatile long *shared; /* a line for each rank, and one for `overlap` */
static MPI_Win window;
static MPI_Datatype strided;

static void touch(char *data)
{
    for (int at = 0; at < size; at += LINE)
        data[at]++;
}

static void round_trips(long count, int elements, MPI_Datatype type)
{
    for (long i = 0; i < count; i++) {
        if ((i & 1) == rank) {
            touch(outgoing);
            MPI_Send(outgoing, elements, type, !rank, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(incoming, elements, type, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
    }
}

static void latency(long count)
{
    round_trips(count, size, MPI_BYTE);
}

static void strided_latency(long count)
{
    round_trips(count, 1, strided);
}

static void stream(long count)
{
    MPI_Request requests[WINDOW];

    for (; count > 0; count -= WINDOW) {
        int batch = count < WINDOW ? (int)count : WINDOW;
        for (int i = 0; i < batch; i++) {
            if (rank == 0)
                MPI_Isend(outgoing, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
            else
                MPI_Irecv(incoming, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
        }
        MPI_Waitall(batch, requests, MPI_STATUSES_IGNORE);
    }
}

/* Both sides send at once. */
static void exchange(long count)
{
    for (long i = 0; i < count; i++) {
        touch(outgoing);
        MPI_Sendrecv(outgoing, size, MPI_BYTE, !rank, 0, incoming, size, MPI_BYTE, !rank, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

/* The sender stays out of the library until the receive has ended, or for 20 ms. */
static void overlap(long count)
{
    static long round;
    volatile long *received = &shared[2 * LINE];
    MPI_Request request;

    for (long i = 0; i < count; i++) {
        round++;
        if (rank == 0) {
            touch(outgoing);
            MPI_Isend(outgoing, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request);
            for (double end = MPI_Wtime() + 0.02; *received < round && MPI_Wtime() < end;) {
            }
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        } else {
            MPI_Recv(incoming, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            *received = round;
        }
    }
}

static void all_reduce(long count)
{
    for (long i = 0; i < count; i++)
        MPI_Allreduce(outgoing, incoming, size / 4, MPI_UNSIGNED, MPI_SUM, MPI_COMM_WORLD);
}

static void window_put(long count)
{
    for (long i = 0; rank == 0 && i < count; i++) {
        MPI_Put(outgoing, size, MPI_BYTE, 1, 0, size, MPI_BYTE, window);
        MPI_Win_flush(1, window);
    }
}

static void window_get(long count)
{
    for (long i = 0; rank == 0 && i < count; i++) {
        MPI_Get(incoming, size, MPI_BYTE, 1, 0, size, MPI_BYTE, window);
        MPI_Win_flush(1, window);
    }
}

static void window_add(long count)
{
    for (long i = 0, old; rank == 0 && i < count; i++) {
        MPI_Fetch_and_op(&i, &old, MPI_LONG, 1, 0, MPI_SUM, window);
        MPI_Win_flush(1, window);
    }
}

static void heap_put(long count)
{
    for (long i = 0; rank == 0 && i < count; i++) {
        shmem_putmem(heap, outgoing, size, 1);
        shmem_quiet();
    }
}

static void heap_get(long count)
{
    for (long i = 0; rank == 0 && i < count; i++)
        shmem_getmem(incoming, heap, size, 1);
}

static void heap_add(long count)
{
    for (long i = 0; rank == 0 && i < count; i++)
        shmem_long_atomic_fetch_add((long *)heap, 1, 1);
}

static void static_add(long count)
{
    static long counter;

    for (long i = 0; rank == 0 && i < count; i++)
        shmem_long_atomic_fetch_add(&counter, 1, 1);
}

static const pattern_t patterns[] = {
    {"mpi", "latency", latency, {3, 77, 700, 3001, 12345, 40001, 70001, 333333, 5000011}},
    {"mpi", "stream", stream, {3, 77, 700, 3001, 12345, 40001, 70001, 333333, 5000011}},
    {"mpi", "exchange", exchange, {3, 3001, 40001, 333333, 5000011}},
    {"mpi", "strided", strided_latency, {1000, 24000, 100000, 2000000}},
    {"mpi", "overlap", overlap, {100003, 1000003, 5000011}},
    {"mpi", "allreduce", all_reduce, {12, 100004}},
    {"mpi", "put", window_put, {3, 12345, 1000003}},
    {"mpi", "get", window_get, {3, 12345, 1000003}},
    {"mpi", "fetch_add", window_add, {8}},
    {"shmem", "put", heap_put, {3, 12345, 1000003}},
    {"shmem", "get", heap_get, {3, 12345, 1000003}},
    {"shmem", "fetch_add", heap_add, {8}},
    {"shmem", "fetch_add_static", static_add, {8}},
};

static double handoff(void)
{
    enum {
        ROUNDS = 100
    };
    static long ball;
    volatile long *mine = &shared[rank ? LINE : 0], *theirs = &shared[rank ? 0 : LINE];
    double start = 0;

    for (int i = 0; i <= ROUNDS; i++) {
        ball++;
        if (rank == 0)
            *mine = ball;
        while (*theirs != ball) {
        }
        if (rank == 1)
            *mine = ball;
        if (i == 0)
            start = MPI_Wtime();
    }
    return (MPI_Wtime() - start) / ROUNDS / 2;
}

static double seconds_for(const pattern_t *pattern, long count)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    pattern->run(count);
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = MPI_Wtime() - start;
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    return seconds;
}

static void measure(const pattern_t *pattern)
{
    long count = 2;

    MPI_Type_vector(size / 8, 1, 2, MPI_DOUBLE, &strided);
    MPI_Type_commit(&strided);
    seconds_for(pattern, count);
    /* NOLINTNEXTLINE(misc-redundant-expression): twice, as one run may be slow by chance */
    while (seconds_for(pattern, count) < SLICE_SECONDS ||
           seconds_for(pattern, count) < SLICE_SECONDS)
        count *= 2;
    for (int slice = 0; slice < SLICES; slice++) {
        double before = handoff(), seconds = seconds_for(pattern, count), after = handoff();
        if (rank == 0)
            printf("%s %d %.1f %.1f %.2f\n", pattern->name, size, before * 1e9, after * 1e9,
                   seconds / (double)count * 1e9);
    }
    MPI_Type_free(&strided);
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return 2;
    int use_shmem = strcmp(argv[1], "shmem") == 0, unit;
    MPI_Win probe;
    MPI_Aint length;
    char *exposed = calloc(1, MAX_SIZE);

    outgoing = memset(malloc(MAX_SIZE), 1, MAX_SIZE);
    incoming = memset(malloc(MAX_SIZE), 2, MAX_SIZE);
    if (use_shmem) {
        shmem_init(); /* which starts MPI too */
        heap = shmem_calloc(1, MAX_SIZE);
    } else {
        MPI_Init(&argc, &argv);
    }
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_allocate_shared(rank ? 0 : 4096, 1, MPI_INFO_NULL, MPI_COMM_WORLD, (void *)&shared,
                            &probe);
    MPI_Win_shared_query(probe, 0, &length, &unit, (void *)&shared);
    MPI_Win_create(memset(exposed, 3, MAX_SIZE), MAX_SIZE, 1, MPI_INFO_NULL, MPI_COMM_WORLD,
                   &window);
    MPI_Win_lock_all(0, window);

    for (size_t i = 0; i < sizeof(patterns) / sizeof(*patterns); i++) {
        const pattern_t *pattern = &patterns[i];
        if (strcmp(pattern->interface, argv[1]) != 0 ||
            (argc > 2 && strcmp(pattern->name, argv[2]) != 0))
            continue;
        for (const int *each = pattern->sizes; (size = *each); each++)
            measure(pattern);
    }

    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    MPI_Win_free(&probe);
    if (use_shmem)
        shmem_finalize();
    else
        MPI_Finalize();
    free(exposed);
    return 0;
}
