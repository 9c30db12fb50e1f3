"""Core placement and sampling, for all suites.

A hypervisor moves virtual CPUs between physical cores, which changes every figure severalfold.
The core-to-core latency of one cache line (the "handoff") identifies the current placement.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
MIN_SAMPLE_COUNT, TARGET_SAMPLE_COUNT = 4, 20
KIB, MIB = 1 << 10, 1 << 20
SIZE_UNITS = [(MIB, "MiB"), (KIB, "KiB"), (1, "B")]
CPUS = sorted(os.sched_getaffinity(0))[:2]
HANDOFF_TOLERANCE = 1.3


class Sample(NamedTuple):
    handoff_ns: float
    time_ns: float


def is_same_placement(handoff_ns: float, other_handoff_ns: float) -> bool:
    return 1 / HANDOFF_TOLERANCE < handoff_ns / other_handoff_ns < HANDOFF_TOLERANCE


class Row:
    """One test at one message size, with the samples of each side. The first is Ferrule."""

    def __init__(self, title: str, size: int, sides: Iterable[str]) -> None:
        unit, name = next(each for each in SIZE_UNITS if size % each[0] == 0)
        self.title, self.size, self.name = title, size, f"{title}, {size // unit:,} {name}"
        self.samples: dict[str, list[Sample]] = {side: [] for side in sides}

    def add_sample(self, side: str, before_ns: float, after_ns: float, time_ns: float) -> None:
        """Drops the sample if the handoffs `before_ns` and `after_ns` show that the CPUs moved."""
        if is_same_placement(before_ns, after_ns):
            self.samples[side].append(Sample((before_ns + after_ns) / 2, time_ns))

    def select_samples(self) -> list[list[Sample]]:
        """Returns each side's samples in the placement where the lowest sample count is highest."""
        sides = self.samples.values()
        candidates = (
            [[s for s in side if is_same_placement(s.handoff_ns, center_ns)] for side in sides]
            for center_ns, _ in self.samples["Ferrule"]
        )
        return max(candidates, key=lambda candidate: min(map(len, candidate)), default=[[]])

    def count_samples(self) -> int:
        return min(map(len, self.select_samples()))


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the build directory")
    parser.add_argument("--match", default="", help="only the rows whose name contains this text")
    parser.add_argument("--seconds", type=float, default=120, help="the time limit for sampling")
    return parser


def filter_rows(rows: list[Row], text: str) -> list[Row]:
    matching_rows = [row for row in rows if text.lower() in row.name.lower()]
    return matching_rows or sys.exit(f"no row matches '{text}' in {[row.name for row in rows]}")


def run_command(*command: object, env: Mapping[str, str] | None = None) -> str:
    """Returns the output of `command`, or exits with its error output."""
    words = list(map(str, command))
    try:
        process = subprocess.run(words, env=env, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if process.returncode:
        sys.exit(f"{' '.join(words)} exited with {process.returncode}: {process.stderr.strip()}")
    return process.stdout


def run_perftest(build: Path, options: str, env: Mapping[str, str] | None = None) -> Any:
    """Returns the JSON report of ucx_perftest on CPUS. `env` may select another library."""
    program = build.resolve() / ".libs/ucx_perftest"
    if not program.exists():
        sys.exit(f"{program} is missing; run contrib/quickstart first")
    if len(CPUS) < 2:
        sys.exit("the benchmarks need two CPUs")
    env = env or {"LD_LIBRARY_PATH": str(program.parent), "UCX_NET_DEVICES": "lo"}
    command = ["taskset", "-c", f"{CPUS[0]},{CPUS[1]}", program, "--local", "--json"]
    report = json.loads(run_command(*command, "--probe-cores", *options.split(), env=env))[0]
    if not Path(report["library"]).parent.samefile(env["LD_LIBRARY_PATH"]):
        sys.exit(f"{program} loaded {report['library']}, expected {env['LD_LIBRARY_PATH']}")
    return report


def measure_handoff(build: Path) -> float:
    slices = run_perftest(build, "-t tag_lat --time 2ms")["slices"]
    return median(float(handoff_ns) for each in slices for handoff_ns in each["handoff_ns"])


def sample_sides(rows: Iterable[Row], build: Path, measure: Callable[[Row, str], float]) -> None:
    """Calls `measure`, which returns nanoseconds, for each row and side, between handoff probes."""
    after_ns = measure_handoff(build)
    for row in rows:
        for side in row.samples:
            before_ns, time_ns, after_ns = after_ns, measure(row, side), measure_handoff(build)
            row.add_sample(side, before_ns, after_ns, time_ns)


def collect_samples(
    rows: list[Row], sample_rows: Callable[[Iterable[Row]], None], seconds: float
) -> None:
    """Samples all rows once, and then the rows that lack samples, for at most `seconds` in all."""
    start_time = time.monotonic()
    sample_rows(rows)
    while True:
        # The last third of the time is reserved for rows below MIN_SAMPLE_COUNT.
        is_incomplete = any(row.count_samples() < MIN_SAMPLE_COUNT for row in rows)
        goal = MIN_SAMPLE_COUNT if is_incomplete else TARGET_SAMPLE_COUNT
        deadline = start_time + seconds * (1 if is_incomplete else 2 / 3)
        pending_rows = [row for row in rows if row.count_samples() < goal]
        if not pending_rows or time.monotonic() > deadline:
            return
        sample_rows(row for row in pending_rows if time.monotonic() < deadline)
