/* OpenSHMEM on the symmetric heap and on static memory, with every result checked. PE 0 prints
 * "all correct". */
#include <shmem.h>
#include <stdio.h>

enum {
    COUNT = 100000,
    ROUNDS = 200
};

typedef struct {
    long data[COUNT], flag, counter;
} symmetric_t;

static void expect_equal(long actual, long expected, const char *description)
{
    if (actual == expected)
        return;
    fprintf(stderr, "PE %d, %s: %ld, expected %ld\n", shmem_my_pe(), description, actual, expected);
    shmem_global_exit(1);
}

static void check_symmetric_memory(symmetric_t *memory)
{
    static long local[COUNT];
    int my_pe = shmem_my_pe(), pe_count = shmem_n_pes(), next_pe = (my_pe + 1) % pe_count;
    long previous_pe = (my_pe + pe_count - 1) % pe_count;

    for (long i = 0; i < COUNT; i++)
        local[i] = (long)my_pe * COUNT + i;
    shmem_barrier_all();
    shmem_long_put_nbi(memory->data, local, COUNT, next_pe);
    shmem_fence();
    shmem_long_p(&memory->flag, 1, next_pe);
    shmem_long_wait_until(&memory->flag, SHMEM_CMP_EQ, 1);
    for (long i = 0; i < COUNT; i++)
        expect_equal(memory->data[i], previous_pe * COUNT + i, "put before a fence");

    shmem_barrier_all();
    shmem_long_get(local, memory->data, COUNT, my_pe);
    expect_equal(local[COUNT - 1], previous_pe * COUNT + COUNT - 1, "get from the local PE");
    shmem_long_get(local, memory->data, COUNT, next_pe);
    expect_equal(local[COUNT - 1], (long)my_pe * COUNT + COUNT - 1, "get");

    for (int round = 0; round < ROUNDS; round++) {
        shmem_long_atomic_fetch_add(&memory->counter, 2, 0);
        shmem_long_atomic_inc(&memory->counter, 0);
    }
    shmem_barrier_all();
    expect_equal(shmem_long_g(&memory->counter, 0), 3L * ROUNDS * pe_count, "atomics");
    shmem_barrier_all();
}

int main(void)
{
    static symmetric_t in_static_memory;

    shmem_init();
    symmetric_t *on_heap = shmem_calloc(1, sizeof(*on_heap));
    check_symmetric_memory(on_heap);
    check_symmetric_memory(&in_static_memory);
    shmem_free(on_heap);
    if (shmem_my_pe() == 0)
        puts("all correct");
    shmem_finalize();
    return 0;
}
