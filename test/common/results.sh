# shellcheck shell=bash
# Result lines for tests that are scripts, in the form that contrib/check counts.
#
#     source "$FERRULE_SOURCE/test/common/results.sh"
#     test_version() { require_programs ucx_info; ucx_info -v | grep Ferrule; }
#     run_test Info.PrintsVersion test_version
#     finish_tests

: "${FERRULE_SOURCE:=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)}"
: "${FERRULE_BUILD:=$FERRULE_SOURCE/build}"
export FERRULE_SOURCE FERRULE_BUILD
failed_tests=0

# run_test SUITE.NAME COMMAND...: runs a function or a program in a subshell, under errexit and
# pipefail, with an empty directory in $SCRATCH. Prints its output only on a failure or a skip.
# Do not call this in a condition or before || or &&, where bash ignores errexit.
run_test() {
    # The underscore prefix keeps these locals from shadowing the test's globals.
    local _name=$1 _start=${EPOCHREALTIME//[.,]/} _directory _status _result _options=$-
    shift
    _directory=$(mktemp -d)
    export SCRATCH=$_directory/scratch
    mkdir -m 755 "$SCRATCH"
    chmod 711 "$_directory"
    echo "[ RUN      ] $_name"

    set +e
    (
        set -eo pipefail
        "$@"
    ) >"$_directory/output" 2>&1 </dev/null
    _status=$?
    [[ $_options != *e* ]] || set -e

    case $_status in
    0) _result='      OK' ;;
    77) _result=' SKIPPED' ;;
    *)
        _result=' FAILED '
        failed_tests=$((failed_tests + 1))
        echo "exit status $_status" >>"$_directory/output"
        ;;
    esac
    # Indented, so that result lines in the output are not counted.
    ((_status == 0)) || sed 's/^/    /' "$_directory/output"
    rm -rf "$_directory"
    echo "[ $_result ] $_name ($(((${EPOCHREALTIME//[.,]/} - _start) / 1000)) ms)"
}

# fail MESSAGE, skip REASON: end the current test with that result.
fail() {
    echo "$*" >&2
    exit 1
}

skip() {
    echo "$*" >&2
    exit 77
}

# require_programs PROGRAM...: skips the test unless each PROGRAM is installed.
require_programs() {
    local program
    for program; do
        command -v "$program" >/dev/null || skip "$program is not installed"
    done
}

# Exits with status 1 if a test failed. Call this last.
finish_tests() {
    exit $((failed_tests > 0))
}
