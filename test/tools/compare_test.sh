#!/usr/bin/env bash
# The results that contrib/bench computes from given samples. Nothing is timed.
# shellcheck disable=SC2317 # run_test calls the functions
# shellcheck source=test/common/results.sh
source "$(dirname "$0")/../common/results.sh"

run_python() {
    PYTHONPATH=$FERRULE_SOURCE/contrib python3 -B -
}

test_results() {
    run_python <<'END'
from xml.etree import ElementTree
from bench import page, sampling, tables

def create_row(size, *times_ns):
    row = sampling.Row("sm a<b", size, ["Ferrule", "UCX", "UCX tuned"])
    for side, time_ns in 5 * list(zip(row.samples, times_ns)):
        row.add_sample(side, 280, 280, time_ns)
    # Only Ferrule has many samples with low core-to-core latency, which are ten times as fast.
    for side in ["UCX"] + 20 * ["Ferrule"]:
        row.add_sample(side, 60, 60, times_ns[0] / 10)
    return row

rows = [create_row(8, 100, 400, 200), create_row(4096, 100, 300, 105), create_row(1 << 20, 100, 50, 200)]
results = [tables.compute_result(row) for row in rows]
assert [list(each.speedups.values()) for each in results] == [[4, 2], [3, 1.05], [0.5, 2]], results
assert [each.outcome for each in results] == ["faster", "tie", "slower"], results

losses = page.format_page(results, "1.22.0", "").split("only ties or loses")[1]
assert "4 KiB" in losses and "1 MiB" in losses and "8 B" not in losses, losses
assert "sm a<b, 1 MiB" in ElementTree.fromstring(page.format_chart(results, "1.22.0")).itertext()
END
}

test_sampling() {
    run_python <<'END'
from bench import sampling

row = sampling.Row("test", 8, ["Ferrule", "UCX"])
row.add_sample("Ferrule", 60, 280, 1000)
row.add_sample("Ferrule", 290, 270, 500)
assert row.samples == {"Ferrule": [(280, 500)], "UCX": []}, row.samples

def sample_rows(rows):
    for each in rows:
        for side in each.samples:
            each.add_sample(side, 60, 60, 100)

sampling.collect_samples([row], sample_rows, seconds=0)
assert row.count_samples() == 1, row.samples
sampling.collect_samples([row], sample_rows, seconds=600)
assert row.count_samples() == sampling.TARGET_SAMPLE_COUNT, row.samples
END
}

test_help() {
    PYTHONDONTWRITEBYTECODE=1 python3 "$FERRULE_SOURCE/contrib/$1" --help | grep -e --seconds
}

run_test Compare.UsesOnePlacementAndReportsLosses test_results
run_test Compare.DropsMovedSamplesAndStopsAtTheTargetCount test_sampling
for command in compare compare-libfabric compare-python sweep; do
    run_test "Compare.PrintsHelp/$command" test_help "$command"
done
finish_tests
