"""Generates docs/comparison.md and docs/comparison.svg."""

import math
import os
import platform
import re
from html import escape
from pathlib import Path
from statistics import median

from .sampling import ROOT
from .tables import Result, format_summary, format_table


def format_chart(results: list[Result], version: str) -> str:
    left, span, top, pitch, colors = 250, 460, 64, 20, ("#1f6fb2", "#e08a1e")
    ratios = [ratio for result in results for ratio in result.speedups.values()]
    low, high = math.floor(math.log2(min(*ratios, 1))), math.ceil(math.log2(max(*ratios, 2)))
    bottom = top + pitch * len(results)

    def get_x(ratio: float) -> float:
        return left + span * (math.log2(ratio) - low) / (high - low)

    def draw_text(x: float, y: float, label: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(label)}</text>'

    def draw_box(x: float, y: float, width: float, height: float, color: str) -> str:
        size = f'width="{width:.1f}" height="{height}"'
        return f'<rect x="{x:.1f}" y="{y}" {size} fill="{color}"/>'

    width, height = left + span + 100, bottom + 28
    title = f"Ferrule's speed as a multiple of UCX {version}'s (higher is better)"
    parts = [draw_box(0, 0, width, height, "white"), draw_text(12, 24, title, 'font-size="15"')]
    for index, label in enumerate(("against its defaults", "against a tuned UCX")):
        parts += [draw_box(left + 170 * index, 38, 12, 12, colors[index])]
        parts += [draw_text(left + 170 * index + 18, 48, label)]
    for ratio in (2.0**power for power in range(low, high + 1)):
        color = "#222" if ratio == 1 else "#ddd"
        parts += [draw_box(get_x(ratio) - 0.5, top, 1, bottom - top, color)]
        parts += [draw_text(get_x(ratio), bottom + 18, f"{ratio:g}×", 'text-anchor="middle"')]
    for row_index, result in enumerate(results):
        y = top + pitch * row_index
        parts += [draw_text(left - 10, y + 14, result.name, 'text-anchor="end"')]
        for index, ratio in enumerate(result.speedups.values()):
            start, end = sorted((get_x(1), get_x(ratio)))
            parts += [draw_box(start, y + 3 + 7 * index, end - start, 7, colors[index])]
        label = " / ".join(f"{ratio:.1f}×" for ratio in result.speedups.values())
        parts += [draw_text(get_x(max(*result.speedups.values(), 1)) + 5, y + 14, label)]
    body = "\n".join(parts)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'font-family="sans-serif" font-size="12" fill="#222">\n{body}\n</svg>\n'
    )


def format_page(results: list[Result], version: str, commands: str) -> str:
    """Returns docs/comparison.md with new text between each `<!-- NAME -->` and `<!-- end -->`."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{os.cpu_count()} CPUs ({model[1] if model else platform.machine()})"
    default, tuned = (median(r.speedups[side] for r in results) for side in ("UCX", "UCX tuned"))
    losses = [result for result in results if result.outcome != "faster"]
    sections = {
        "machine": f"The figures are for UCX {version}, on one host with {machine}.",
        "summary": f"In the median of these {len(results)} tests Ferrule has {default:.1f}× the "
        f"speed of UCX, and {tuned:.1f}× that of a tuned UCX.\n{format_summary(results)}",
        "results": format_table(results),
        "losses": format_table(losses) if losses else "In none of these tests.",
        "commands": commands,
    }
    page = (ROOT / "docs/comparison.md").read_text("utf-8")
    pattern = r"(?s)(<!-- (\w+) -->).*?<!-- end -->"
    return re.sub(pattern, lambda match: f"{match[1]}\n{sections[match[2]]}\n\n<!-- end -->", page)
