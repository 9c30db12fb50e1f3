#!/usr/bin/env bash
# The summary line that contrib/check ends with.
# shellcheck source=test/common/results.sh
source "$FERRULE_SOURCE/test/common/results.sh"

# expect_summary STATUS SUMMARY LINE...: a log with each LINE and exit STATUS must give SUMMARY.
expect_summary() {
    printf '%s\n' "${@:3}" "FAIL program (exit status: $1)" >"$SCRATCH/log"
    local status=0
    "$FERRULE_SOURCE/test/common/summarize" "$SCRATCH/log" >"$SCRATCH/count" || status=$?
    diff <(echo "$2") <(tail -n 1 "$SCRATCH/count")
    [[ $status == 0 && $2 == *' 0 failed'* || $status != 0 && $2 != *' 0 failed'* ]]
}

passed='[       OK ] A.B (1 ms)'
run_test Summarize.CountsEachResultOnce expect_summary 1 '1 passed, 1 failed, 1 skipped' "$passed" \
    '[  SKIPPED ] A.C (0 ms)' '[  FAILED  ] A.D/sm, where GetParam() = "sm" (2 ms)' '[  FAILED  ] A.D/sm'
run_test Summarize.PassesACleanRun expect_summary 0 '1 passed, 0 failed, 0 skipped' "$passed"
run_test Summarize.CountsAHang expect_summary 124 '1 passed, 1 failed, 0 skipped' "$passed" '[ RUN      ] A.C'
run_test Summarize.CountsACrashAfterTheLastTest expect_summary 139 '1 passed, 1 failed, 0 skipped' "$passed"
run_test Summarize.CountsAnExitInsideATest expect_summary 0 '0 passed, 1 failed, 0 skipped' '[ RUN      ] A.B'
finish_tests
