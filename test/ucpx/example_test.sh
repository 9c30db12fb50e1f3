#!/bin/bash
# Runs the example of docs/extensions.md.
# shellcheck disable=SC2317 # run_test calls the functions
# shellcheck source=test/common/results.sh
source "$(dirname "$0")/../common/results.sh"

test_multi_recv() {
    UCX_TLS=$1 UCX_NET_DEVICES=lo timeout 60 "$FERRULE_BUILD/docs/examples/multi_recv" >"$SCRATCH/output" 2>&1
    printf '%s\n' "client 1 sent hello" "client 2 sent message" \
        "the buffer is released, with 12 bytes" |
        diff - "$SCRATCH/output"
}

for transport in sm tcp; do
    run_test "ExtensionExamples.MultiRecv/$transport" test_multi_recv "$transport"
done
finish_tests
