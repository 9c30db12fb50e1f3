#!/usr/bin/env bash
# Runs the examples of docs/tutorial.md, and checks that the manual quotes and links correctly.
# shellcheck disable=SC2317 # run_test calls the functions
# shellcheck source=test/common/results.sh
source "$(dirname "$0")/../common/results.sh"

examples=$FERRULE_BUILD/docs/examples
export UCX_NET_DEVICES=lo

test_hello() {
    [[ $(UCX_TLS=$1 timeout 60 "$examples/hello" 2>&1) == 'received "hello"' ]]
}

test_counter() {
    local server port result
    export UCX_TLS=$1
    exec {server}< <(timeout 60 "$examples/counter" 0 2>&1)
    read -r _ _ _ port <&"$server"
    [[ $(timeout 60 "$examples/counter" "$port" 23 2>&1) == 'the counter was 100' ]]
    result=$(cat <&"$server")
    [[ $result == 'the counter is now 123' ]] || fail "$result"
}

test_excerpts() {
    local source line
    cd "$FERRULE_SOURCE" || return
    source=$(cat docs/examples/{hello,counter}.c | tr -d ' \n')
    while read -r line; do
        [[ $source == *"${line// /}"* ]] || fail "no example has: $line"
    done < <(awk '/^```/ { inside = $0 == "```c"; next } inside' README.md docs/tutorial.md)
}

test_link_targets() {
    local page target
    for page in "$FERRULE_SOURCE"/*.md "$FERRULE_SOURCE"/docs/*.md; do
        for target in $(grep -oP '\]\(\K[^):#]+(?=[)#])' "$page" || true); do
            [[ -e ${page%/*}/$target ]] || fail "$page links to $target, which is missing"
        done
    done
}

for transport in sm tcp; do
    run_test "Tutorial.Hello/$transport" test_hello "$transport"
    run_test "Tutorial.Counter/$transport" test_counter "$transport"
done
run_test Manual.ExcerptsAreFromTheExamples test_excerpts
run_test Manual.LinkTargetsExist test_link_targets
finish_tests
