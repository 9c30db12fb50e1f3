#!/usr/bin/env bash
# rdma-core's and perftest's programs run on the model without violations.
# shellcheck disable=SC2317,SC2031 # run_test calls the functions, and sets SCRATCH for them
# shellcheck source=test/common/results.sh
source "$(dirname "$0")/../common/results.sh"

run_on_model() {
    "$FERRULE_SOURCE/contrib/with-mlx5-model" "$@"
}

run_pair() {
    require_programs "$1" ip ss
    unshare -rn true || skip "cannot make a network namespace"
    run_on_model unshare -rn "$FERRULE_SOURCE/test/common/run-pair" "$@"
}

test_device_is_listed() {
    require_programs ibv_devinfo
    run_on_model ibv_devinfo -d mlx5_0 | grep PORT_ACTIVE
}

expect_exit_status() {
    local status=0
    run_on_model "${@:2}" || status=$?
    [ "$status" = "$1" ] || fail "exit status $status, expected $1"
}

test_exit_status_is_propagated() {
    expect_exit_status 3 sh -c 'exit 3'
    expect_exit_status 137 sh -c 'kill -KILL $$'
    expect_exit_status 127 "$SCRATCH/absent"
    MLX5_MODEL=drop_percent=101 expect_exit_status 64 true
}

run_test Mlx5Model.IsListed test_device_is_listed
run_test Mlx5Model.PropagatesExitStatus test_exit_status_is_propagated
run_test Mlx5Model.RcPingpong run_pair ibv_rc_pingpong --iters 50 --chk
run_test Mlx5Model.RcPingpongWithEvents run_pair ibv_rc_pingpong --iters 600 --size 20 --events
run_test Mlx5Model.RcPingpongWithNewSendApi run_pair ibv_rc_pingpong --iters 50 --new_send
run_test Mlx5Model.SrqPingpong run_pair ibv_srq_pingpong --iters 1200 --events
run_test Mlx5Model.UdPingpong run_pair ibv_ud_pingpong --iters 50 --chk --events
MLX5_MODEL=roce=1 run_test Mlx5Model.RcPingpongOnRoce run_pair ibv_rc_pingpong --iters 50 --gid-idx 3
MLX5_MODEL=roce=1 run_test Mlx5Model.UdPingpongOnRoce run_pair ibv_ud_pingpong --iters 50 --gid-idx 3
run_test Mlx5Model.WriteBandwidth run_pair ib_write_bw -F --iters 300 --size 100 --inline_size 100
run_test Mlx5Model.ReadBandwidth run_pair ib_read_bw -F --iters 300
run_test Mlx5Model.AtomicBandwidth run_pair ib_atomic_bw -F --iters 300
finish_tests
