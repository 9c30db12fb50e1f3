#!/bin/bash
# Runs the examples of docs/windows.md on 4 ranks, and compares their output with independent computations.
# shellcheck disable=SC2317 # run_test calls the functions
# shellcheck source=test/common/results.sh
source "$(dirname "$0")/../common/results.sh"

run_example() {
    UCX_TLS=$2 UCX_NET_DEVICES=lo timeout 60 "$FERRULE_BUILD/docs/examples/$1" 4 2>&1 | sort
}

# The reference computes the whole grid in one process.
test_halo() {
    run_example halo "$1" >"$SCRATCH/output"
    awk 'BEGIN {
        n = 32; old[0, 0] = 1000
        for (step = 0; step < 50; step++) {
            for (y = 0; y < n; y++) for (x = 0; x < n; x++) {
                sum = 4 * old[y, x] + old[y, (x + n - 1) % n] + old[y, (x + 1) % n]
                new[y, x] = (sum + old[(y + 1) % n, x] + old[(y + n - 1) % n, x]) / 8
            }
            for (cell in new) old[cell] = new[cell]
        }
        for (y = 0; y < n; y++) for (x = 0; x < n; x++) {
            heat[int(x / 8)] += old[y, x]; weighted[int(x / 8)] += old[y, x] * y
        }
        for (r = 0; r < 4; r++)
            printf "rank %d holds %.6f, at row %.3f on average\n", r, heat[r], weighted[r] / heat[r]
    }' | diff - "$SCRATCH/output"
}

# Element i becomes 4i + 6, and two more rounds make that 16 times as much.
test_allreduce() {
    local n=80000 rank
    run_example allreduce "$1" >"$SCRATCH/output"
    for rank in 0 1 2 3; do
        echo "rank $rank: first 96, last $((64 * (n - 1) + 96)), total $((32 * n * (n - 1) + 96 * n))"
    done | diff - "$SCRATCH/output"
}

for transport in sm tcp; do
    run_test "WindowExamples.Halo/$transport" test_halo "$transport"
    run_test "WindowExamples.Allreduce/$transport" test_allreduce "$transport"
done
finish_tests
