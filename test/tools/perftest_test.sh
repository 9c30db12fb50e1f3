#!/usr/bin/env bash
# ucx_perftest, as a user runs it.
# shellcheck disable=SC2317,SC2031 # run_test calls the functions, and sets SCRATCH
# shellcheck source=test/tools/common.sh
source "$(dirname "$0")/common.sh"

program=$FERRULE_BUILD/.libs/ucx_perftest

run_perftest() {
    timeout 60 "$program" "$@"
}

# assert_json EXPRESSION: evaluates a Python expression on `rows`, the JSON array on standard input.
assert_json() {
    python3 -c 'import json, sys
rows = json.load(sys.stdin)
sys.exit(0 if eval(sys.argv[1]) else f"assertion failed for {rows}")' "($1)"
}

# run_verified_batch [OPTION...]: runs the lines on standard input, each a test and its options.
run_verified_batch() {
    sed 's/^[^ ]*/& -t &/' >"$SCRATCH/batch"
    run_perftest -b "$SCRATCH/batch" -n 40 -w 0 --verify --json "$@" |
        assert_json "[row['iterations'] for row in rows] == [40] * $(wc -l <"$SCRATCH/batch")"
}

list_tests() {
    run_perftest -h | awk -v layer="$1" '$2 == layer && $1 !~ /^ucpx_/ { print $1 }'
}

list_ucp_cases() {
    list_tests UCP
    list_tests UCP | grep -vE 'add|swap' | sed 's/$/ -s 70001 --heap/'
}

test_ucp_tests() {
    [[ $(list_tests UCP | wc -l) == 15 ]]
    list_ucp_cases | run_verified_batch "$@"
}

run_over_tcp() {
    UCX_TLS=tcp "$@"
}

test_ucp_variants() {
    run_verified_batch --local <<'END'
tag_bw -s 0
tag_bw -s 3,0,40000,17 -D iov,contig -i 40001 -O 3
tag_lat -s 100:16 -D iov -C
tag_bw -s 300k -U -z -e
tag_lat -E sleep -M multi
tag_sync_bw -T 2 -I
ucp_am_bw -s 1000,300000 -D contig,iov -H 100
ucp_am_lat -s 10,20 -D iov -i 64 -y
stream_bw -s 1001 -r recv_data
stream_lat -s 70001 -r recv_data -E sleep
ucp_put_bw -s 4k -o -B
ucp_get -s 100 -O 16 -T 2 --heap
ucp_add -s 4 --heap
ucp_fadd -s 4
ucp_cswap -s 4 --heap -O 8
ucpx_put_signal_lat
ucpx_put_signal_lat -s 70001 --heap
ucpx_tile_bw
ucpx_tile_bw -s 24:100 -i 40 -D contig,iov --heap
END
}

test_uct_tests() {
    [[ $(list_tests UCT | wc -l) == 11 ]]
    {
        list_tests UCT
        list_tests UCT | grep -E 'add|swap' | sed 's/$/ -s 4 --heap/'
        list_tests UCT | grep -vE 'add|swap' | sed 's/.*/& -s 1001 -D bcopy\n& -s 30,500 -D zcopy --heap/'
        echo 'am_bw -s 3 -W 1'
        echo 'am_lat -s 10,20 -i 32 -D shortiov'
        echo 'am_bw -s 100,200 -H 24 -D zcopy -W 8'
    } | run_verified_batch "$@"
}

test_corruption() {
    LD_PRELOAD=$FERRULE_BUILD/test/tools/.libs/corrupt_message.so ASAN_OPTIONS=verify_asan_link_order=0 \
        expect_error 'byte 999 of message 49' run_perftest --local -t tag_bw -s 1000 -n 60 -w 0 --verify
}

# Sets `server` and `port`.
start_server() {
    mkfifo "$SCRATCH/server"
    "$program" -p 0 --bind 127.0.0.1 2>"$SCRATCH/server" &
    server=$!
    trap 'kill "$server" 2>/dev/null || true' EXIT
    exec 3<"$SCRATCH/server"
    read -r -u 3 _ _ _ _ _ port
    port=${port%...}
}

test_table_columns() {
    start_server
    run_perftest 127.0.0.1 -p "$port" -t tag_lat -n 100 | tee "$SCRATCH/table"
    wait "$server"
    grep -F '|    Stage     | # iterations | 50.0%ile | average | overall |' "$SCRATCH/table"
    grep -E '^Final: +100( +[0-9]+\.[0-9]+){5}( +[0-9]+){2}$' "$SCRATCH/table"
}

test_csv() {
    echo 'a,"b" -t tag_bw' >"$SCRATCH/batch"
    run_perftest -l -b "$SCRATCH/batch" -n 10 -R 99.9 -v | tee "$SCRATCH/csv"
    grep -x 'test,iterations,99.9_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr' \
        "$SCRATCH/csv"
    grep -E '^"a,""b""",10(,[0-9.]+){7}$' "$SCRATCH/csv"
}

test_json_metrics() {
    printf '%s\n' '# a comment' '' 'q"\ -t TAG_LAT -s 1KiB' >"$SCRATCH/batch"
    run_perftest --local -b "$SCRATCH/batch" --time 2ms --json | assert_json "
        (row := rows[0])['name'] == 'q\"\\\\' and row['size'] == 1024 and row['seconds'] >= 0.002
        and abs(row['seconds'] * 1e6 / row['iterations'] / 2 / row['latency_us'] - 1) < 0.01
        and abs(row['bandwidth_mib_s'] * 1024 / row['messages_per_s'] - 1) < 0.01
        and abs(row['messages_per_s'] * row['latency_us'] / 1e6 - 1) < 0.01"
}

test_sweep() {
    run_perftest -l -t tag_bw --sweep -n 2 --json | assert_json "[row['size'] for row in rows] == [2**i for i in range(23)]"
    run_perftest -l -t ucp_fadd --sweep -n 2 --json | assert_json "[row['size'] for row in rows] == [4, 8]"
    run_perftest -l -t tag_bw --sweep=3:20 -s 1:2 -D iov -n 2 --verify --json |
        assert_json "[row['size'] for row in rows] == [3, 6, 12]"
}

test_progress_output() {
    require_programs script
    script -qec "'$program' -l -t tag_lat -n 10" /dev/null | grep -a 'tag_lat, 8 bytes: 0%'
    [[ -z $(run_perftest -l -t tag_lat -n 10 2>&1 >/dev/null) ]]
}

test_server_failure() {
    start_server
    (run_perftest 127.0.0.1 -p "$port" -t "$@" --time 1h 2>&1 && echo succeeded || echo "status $?") |
        while read -r line; do
            [[ $line != *'# iterations'* ]] || kill -9 "$server"
            echo "$line"
        done | tee /dev/stderr | grep -x 'status 1'
}

test_invalid_hello() {
    start_server
    printf '%64s' '' >"/dev/tcp/127.0.0.1/$port"
    grep 'run the same program at both ends' <&3
}

test_invalid_input() {
    expect_error 'give a test, such as -t tag_lat' run_perftest --local
    expect_error "no test named 'tag'" run_perftest --local -t tag
    expect_error "'8q' is not valid for -s" run_perftest --local -t tag_lat -s 8q
    expect_error "'1:2000' is not valid for -s" run_perftest --local -t tag_lat -s 1:2000
    expect_error "'-1' is not valid for -n" run_perftest --local -t tag_lat -n -1
    expect_error 'poll|sleep' run_perftest --local -t tag_lat -E invalid
    expect_error 'give -s 4 or -s 8' run_perftest --local -t ucp_add -s 16
    expect_error 'raise -i' run_perftest --local -t tag_bw -s 8,100 -D iov -i 64
    expect_error 'leave out -o' run_perftest --local -t tag_bw -o
    expect_error 'lower -s' run_perftest --local -t am_lat -s 1m -D short
    expect_error 'no device matches' run_perftest --local -t am_lat -x nonexistent
    expect_error 'more than this host has' run_perftest --local -t tag_bw -s 1t:64 --heap
    expect_error 'only one of' run_perftest --local -l -t tag_bw
    expect_error 'cannot read' run_perftest --local -b "$SCRATCH/missing"
    expect_error '-h lists the options' run_perftest --nonsense
    UCX_TLS=none expect_error 'UCX_TLS=none' run_perftest --local -t tag_lat
}

test_ucx_library() {
    local library
    library=$(PATH=$PATH:/sbin ldconfig -p | awk '$1 == "libucp.so.0" && !seen++ { print $NF }')
    [[ $library ]] || skip "UCX is not installed"
    export LD_LIBRARY_PATH=${library%/*} UCX_TLS=sm,self
    run_perftest --local -t tag_lat -n 2 -w 0 --verify --json | assert_json "rows[0]['library'] == '$library'"
    "$FERRULE_BUILD/.libs/ucx_info" -v | grep 'Library version: 1\.22\.' ||
        expect_error 'UCT differs between releases' run_perftest -l -t am_lat
}

run_test Perftest.RunsEachUcpTest test_ucp_tests --local
run_test Perftest.RunsEachUcpTestInOneProcess test_ucp_tests -l
run_test Perftest.RunsUcpVariants test_ucp_variants
run_test Perftest.RunsEachUcpTestOverTcp run_over_tcp test_ucp_tests --local
run_test Perftest.RunsEachUctTest test_uct_tests --local
run_test Perftest.RunsEachUctTestInOneProcess test_uct_tests -l -x self
run_test Perftest.RunsEachUctTestOverTcp test_uct_tests --local -x tcp -d lo
run_test Perftest.VerifyDetectsCorruption test_corruption
run_test Perftest.ClientAndServerPrintUcxColumns test_table_columns
run_test Perftest.PrintsCsv test_csv
run_test Perftest.JsonMetricsAreConsistent test_json_metrics
run_test Perftest.Sweeps test_sweep
run_test Perftest.ShowsProgressOnlyOnATerminal test_progress_output
run_test Perftest.PollingClientExitsWhenTheServerIsKilled test_server_failure ucp_put_lat
run_test Perftest.SleepingClientExitsWhenTheServerIsKilled test_server_failure tag_lat -E sleep
run_test Perftest.ServerRejectsInvalidHello test_invalid_hello
run_test Perftest.RejectsInvalidInput test_invalid_input
run_test Perftest.MeasuresUcx test_ucx_library
finish_tests
