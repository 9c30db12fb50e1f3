#!/usr/bin/env bash
# The manual's client and server.
# shellcheck disable=SC2317 # run_test calls the function
# shellcheck source=test/common/results.sh
source "$(dirname "$0")/../common/results.sh"

test_client_server() {
    local example=$FERRULE_BUILD/docs/examples/client_server port
    export UCX_TLS=$1 UCX_NET_DEVICES=lo
    timeout 60 "$example" | {
        read -r port
        [[ $(timeout 60 "$example" 127.0.0.1 "$port" 2>&1) == HELLO ]]
    }
}

run_test Example.ClientServer/sm test_client_server sm
run_test Example.ClientServer/tcp test_client_server tcp
finish_tests
