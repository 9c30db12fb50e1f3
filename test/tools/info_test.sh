#!/usr/bin/env bash
# ucx_info, and the pages that describe the tools and the settings.
# shellcheck disable=SC2317,SC2031 # run_test calls the functions, and sets SCRATCH
# shellcheck source=test/tools/common.sh
source "$(dirname "$0")/common.sh"

run_info() {
    timeout 60 "$FERRULE_BUILD/.libs/ucx_info" "$@"
}

test_version() {
    run_info -v | grep -Fx "# Library path: $FERRULE_BUILD/.libs/libucp.so.0"
    run_info --version | grep -E '^# Ferrule [0-9.]+$'
}

test_device_list() {
    [[ $(run_info -d | awk '$2 == "Transport:" && $3 ~ /^(self|sm|tcp)$/ { print $3 }' | xargs) == 'self sm tcp' ]]
    [[ $(run_info -d -t posix | awk '$2 ~ /^(Transport|Device):/ { print $3 }' | xargs) == 'sm memory' ]]
    run_info -d -t TCP | grep -E 'am_bcopy: <= [0-9]+'
}

test_settings() {
    UCX_RNDV_THRESH=4k run_info -c | grep -x UCX_RNDV_THRESH=4k
    [[ -z $(run_info -c | sed '/^UCX_[A-Z0-9_]*=/d') ]]
    [[ $(env -i LD_LIBRARY_PATH="$LD_LIBRARY_PATH" UCX_TLS=sm "$FERRULE_BUILD/.libs/ucx_info" -C |
        grep -v '^#') == UCX_TLS=sm ]]
    [[ $(run_info -f -F rndv_thresh | xargs -d '\n') == *' # From this size'*'# Syntax: '*' UCX_RNDV_THRESH=auto' ]]
}

test_protocols_by_size() {
    UCX_RNDV_THRESH=5000 run_info -e -u t | tee "$SCRATCH/output"
    grep -E 'tag send +0\.\.4999 +sm/memory: eager' "$SCRATCH/output"
    grep -E 'tag send +5000\.\.inf +sm/memory: rendezvous' "$SCRATCH/output"
    [[ $(grep -c stream "$SCRATCH/output") == 0 ]]
    run_info -e -P self | grep 'remote access .* self/'
    UCX_TLS=sm,tcp run_info -e -P inter | grep 'stream send .* tcp/lo'
    run_info -p -w -D shm | grep -E 'transports: sm$'
}

test_invalid_input() {
    expect_error Usage run_info
    expect_error 'letters among' run_info -e -u tq
    expect_error 'one of self, intra, inter' run_info -e -P invalid
    expect_error '-t '"'nonexistent'"': the transport has no device' run_info -d -t nonexistent
    UCX_RNDV_THRESH=big expect_error 'UCX_RNDV_THRESH=big is not valid' run_info -c
}

# A build without some transport has fewer settings than the page.
test_settings_page() {
    local hint='run: contrib/settings-page >docs/settings.md'
    "$FERRULE_SOURCE/contrib/settings-page" "$FERRULE_BUILD" >"$SCRATCH/page"
    diff "$FERRULE_SOURCE/docs/settings.md" "$SCRATCH/page" >"$SCRATCH/changes" || true
    ! grep '^>' "$SCRATCH/changes" || fail "the page lacks these lines; $hint"
    sed -n 's/^< //p' "$SCRATCH/changes" | while read -r line; do
        [[ $line =~ ^...UCX_([A-Z0-9_]+) ]] || fail "the page has a stray line: $line; $hint"
        grep -rqF ".name = \"${BASH_REMATCH[1]}\"," "$FERRULE_SOURCE/src" ||
            fail "the page has a stale line: $line; $hint"
    done
}

test_manual_options() {
    local option page
    page=$(tr -d '\134' <"$FERRULE_SOURCE/docs/man/$1.1")
    for option in $("$FERRULE_BUILD/.libs/$1" -h | grep -oE '^  --?[a-zA-Z0-9-]+'); do
        grep -E -- "^\.BI? $option( |$)" <<<"$page" || fail "docs/man/$1.1 lacks $option"
    done
}

run_test Info.PrintsTheVersion test_version
run_test Info.ListsDevices test_device_list
run_test Info.PrintsSettings test_settings
run_test Info.ShowsProtocolsBySize test_protocols_by_size
run_test Info.RejectsInvalidInput test_invalid_input
run_test Docs.SettingsPageIsCurrent test_settings_page
run_test Docs.ManualNamesEachOptionOfInfo test_manual_options ucx_info
run_test Docs.ManualNamesEachOptionOfPerftest test_manual_options ucx_perftest
finish_tests
