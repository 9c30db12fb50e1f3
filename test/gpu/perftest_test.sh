#!/usr/bin/env bash
# ucx_perftest's -m cuda, on the mock driver.
# shellcheck disable=SC2317 # run_test calls the functions
# shellcheck source=test/common/results.sh
source "$(dirname "$0")/../common/results.sh"

test_gpu_buffers() {
    local test
    for test in tag_lat tag_bw ucp_am_bw stream_bw ucp_put_bw ucp_get ucpx_put_signal_lat; do
        UCX_TLS=$1 UCX_NET_DEVICES=lo LD_LIBRARY_PATH=$FERRULE_BUILD/.libs:$FERRULE_BUILD/test/gpu/.libs \
            timeout 60 "$FERRULE_BUILD/.libs/ucx_perftest" --local -t "$test" -m cuda -s 100k -n 5 \
            -w 0 --json | grep '"iterations": 5'
    done
}

run_test GpuPerftest.RunsOnGpuBuffers/sm test_gpu_buffers sm
run_test GpuPerftest.RunsOnGpuBuffers/tcp test_gpu_buffers tcp
finish_tests
