"""Turns samples into results, and results into Markdown tables."""

import math
import sys
from statistics import geometric_mean, median
from typing import NamedTuple

from .sampling import MIN_SAMPLE_COUNT, Row

TIE_TOLERANCE = 1.1


class Result(NamedTuple):
    name: str
    handoff_ns: float
    times_ns: dict[str, float]  # by side
    speedups: dict[str, float]  # by baseline: its time divided by Ferrule's
    outcome: str  # against the fastest baseline


def compute_result(row: Row) -> Result:
    samples = dict(zip(row.samples, row.select_samples(), strict=True))
    times = {side: median(each.time_ns for each in samples[side]) for side in samples}
    speedups = {side: times[side] / times["Ferrule"] for side in times if side != "Ferrule"}
    lowest = min(speedups.values())
    outcome = (
        "faster" if lowest > TIE_TOLERANCE else "tie" if lowest > 1 / TIE_TOLERANCE else "slower"
    )
    handoff_ns = median(each.handoff_ns for each in samples["Ferrule"])
    return Result(row.name, handoff_ns, times, speedups, outcome)


def format_number(value: float | None, unit: str = "") -> str:
    """Formats `value` with at least three significant digits."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}{unit}" if value else "-"


def format_table(results: list[Result]) -> str:
    sides = list(dict.fromkeys(side for result in results for side in result.times_ns))
    ratio_titles = [f"Against {side.split()[-1]}" for side in sides[1:]]
    lines = [["Test", "Handoff", *sides, *ratio_titles, "Outcome"]]
    for result in results:
        times = [format_number(result.times_ns.get(side)) for side in sides]
        ratios = [format_number(result.speedups.get(side), "×") for side in sides[1:]]
        lines.append([result.name, f"{result.handoff_ns:.0f}", *times, *ratios, result.outcome])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(
        f"| {first:{widths[0]}} | " + " | ".join(map(str.rjust, rest, widths[1:])) + " |"
        for first, *rest in lines
    )


def format_summary(results: list[Result]) -> str:
    speedups = [min(result.speedups.values()) for result in results]
    count = [result.outcome for result in results].count
    return (
        f"Against the fastest baseline of each test, Ferrule is faster in {count('faster')}, ties "
        f"in {count('tie')} and is slower in {count('slower')}.\nThe geometric mean of its speedup "
        f"is {geometric_mean(speedups):.2f}×, and the lowest is {min(speedups):.2f}×."
    )


def print_results(rows: list[Row]) -> list[Result]:
    """Prints the table, and then exits with an error if a row has too few samples."""
    results = [compute_result(row) for row in rows if row.count_samples() >= MIN_SAMPLE_COUNT]
    if results:
        print(
            "Nanoseconds an operation", format_table(results), format_summary(results), sep="\n\n"
        )
    if names := [row.name for row in rows if row.count_samples() < MIN_SAMPLE_COUNT]:
        sys.exit(f"too few samples in one core placement (is the host busy?): {'; '.join(names)}")
    return results
