# shellcheck shell=bash
# Shared by the tools' tests, which run the binaries and not libtool's wrapper scripts.
# shellcheck source=test/common/results.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common/results.sh"

export UCX_NET_DEVICES=lo LD_LIBRARY_PATH=$FERRULE_BUILD/.libs

# expect_error MESSAGE COMMAND...: COMMAND exits with status 1 or 2, and its stderr contains MESSAGE.
expect_error() {
    local status=0 errors
    errors=$("${@:2}" 2>&1 >/dev/null) || status=$?
    ((status == 1 || status == 2)) || fail "exit status $status from ${*:2}"
    [[ $errors == *"$1"* ]] || fail "from ${*:2}: $errors"
}
