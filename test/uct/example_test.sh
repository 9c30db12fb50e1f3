#!/usr/bin/env bash
# The manual's example, built with our headers and with UCX's.
# shellcheck disable=SC2317 # run_test calls the functions
# shellcheck source=test/common/results.sh
source "$(dirname "$0")/../common/results.sh"

test_delivery() {
    local transport
    for transport in self sm tcp udp; do
        UCX_NET_DEVICES=lo UCX_LOG_LEVEL=info timeout 60 "$1" "$transport" >"$SCRATCH/output" 2>&1
        grep "Ferrule .* opened UCT interface $transport/" "$SCRATCH/output"
        grep -x delivered "$SCRATCH/output"
    done
}

test_with_headers() {
    local libraries=$FERRULE_BUILD/.libs
    [[ -e $1/uct/api/uct.h ]] || skip "UCX's headers are not in $1"
    cc -O1 -I"$1" "$FERRULE_SOURCE/docs/examples/uct_notify.c" -o "$SCRATCH/example" \
        -L"$libraries" -Wl,-rpath,"$libraries" -luct -lucs
    test_delivery "$SCRATCH/example"
}

run_test Example.UctNotify test_delivery "$FERRULE_BUILD/docs/examples/uct_notify"
run_test Example.UctNotifyWithTheSystemsUcxHeaders test_with_headers /usr/include
run_test Example.UctNotifyWithUcx122Headers test_with_headers \
    "${FERRULE_UCX_PREFIX:-$HOME/.cache/ucx-1.22}/include"
finish_tests
