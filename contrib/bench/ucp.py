"""Times Ferrule beside UCX, default and tuned, with one ucx_perftest binary.

Installs UCX 1.22 with micromamba if it is missing.
"""

import socket
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import sampling
from .page import format_chart, format_page
from .sampling import CPUS, KIB, MIB, ROOT, Row, run_command
from .tables import print_results

DEFAULT_UCX_PREFIX = Path.home() / ".cache/ucx-1.22"
SETTINGS = {
    "sm": "UCX_TLS=sm,self",
    "tcp": "UCX_TLS=tcp UCX_NET_DEVICES=lo",
    "uct": "UCX_MEM_EVENTS=n",  # the hooks slow UCX's start, and the CPUs move meanwhile
}
TUNED_SETTINGS = {
    "sm": "UCX_TLS=posix,self UCX_MM_SEG_SIZE=32k",
    "tcp": "UCX_TCP_TX_SEG_SIZE=256k UCX_TCP_RX_SEG_SIZE=256k UCX_RNDV_SCHEME=put_zcopy",
}
# By title, whose first word is a key of SETTINGS: the options of ucx_perftest, and the sizes.
UCP_TESTS = {
    "sm tag latency": ("-t tag_lat --heap", [8, 256, 4 * KIB, 16 * KIB, 64 * KIB, MIB, 8 * MIB]),
    "sm tag stream": ("-t tag_bw --heap", [8, 256, 4 * KIB, 64 * KIB, MIB]),
    "sm tag stream, allocated": ("-t tag_bw", [MIB]),
    "sm active message latency": ("-t ucp_am_lat -y --heap", [8]),
    "sm active message stream": ("-t ucp_am_bw -y --heap", [8, 64 * KIB]),
    "sm byte stream": ("-t stream_bw -O 32 --heap", [64, MIB]),
    "sm put latency, allocated": ("-t ucp_put_lat", [8]),
    "sm put stream, allocated": ("-t ucp_put_bw", [8, MIB]),
    "sm put stream": ("-t ucp_put_bw --heap", [8, MIB]),
    "sm get latency, allocated": ("-t ucp_get", [8]),
    "sm get latency": ("-t ucp_get --heap", [8]),
    "sm fetch-and-add, allocated": ("-t ucp_fadd", [8]),
    "sm fetch-and-add": ("-t ucp_fadd --heap", [8]),
    "tcp tag latency": ("-t tag_lat --heap", [8, 64 * KIB]),
    "tcp tag stream": ("-t tag_bw --heap", [8, 4 * KIB, MIB]),
    "tcp put stream": ("-t ucp_put_bw --heap", [8]),
    "tcp get latency": ("-t ucp_get --heap", [MIB]),
}
UCT_SIZES = {
    "am_lat": 8001,
    "am_bw": 8001,
    "put_lat": 100001,
    "put_bw": 100001,
    "get": 100001,
    "fadd": 8,
}
UCT_TESTS = {
    f"uct {test}": (f"-t {test} -x posix -d memory", sorted({8, size}))
    for test, size in UCT_SIZES.items()
}


def parse_settings(text: str) -> dict[str, str]:
    return dict(word.split("=") for word in f"UCX_LOG_FILE=stderr {text}".split())


def run_ucx_program(library: Path, row: Row, count: int) -> float:
    """Returns nanoseconds an operation, over `count` iterations of UCX's own ucx_perftest."""
    is_bcopy = row.title == "uct get" or (row.title.startswith("uct am") and row.size > 100)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        options = f"{UCT_TESTS[row.title][0]} -p {probe.getsockname()[1]} -s {row.size} -fv"
    options += f" -D {'bcopy' if is_bcopy else 'short'} -n {count} -w {count // 10} -c"
    command = ["stdbuf", "-oL", str(library.parent / "bin/ucx_perftest"), *options.split()]
    env = parse_settings(SETTINGS["uct"])
    with subprocess.Popen([*command, str(CPUS[1])], env=env, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            server.stdout.readline()  # the server prints a line when it listens
            output = run_command(*command, CPUS[0], "127.0.0.1", env=env)
        finally:
            server.kill()
    return 1e9 / float(output.split(",")[-1])  # the message rate has more digits than the latency


def sample_row(row: Row, build: Path, ucx: Path) -> None:
    transport, libraries = row.title.split()[0], build.resolve() / ".libs"

    def sample_side(side: str, library: Path, settings: str = "") -> Any:
        env = parse_settings(f"{SETTINGS[transport]} {settings}") | {
            "LD_LIBRARY_PATH": str(library)
        }
        options = f"{(UCP_TESTS | UCT_TESTS)[row.title][0]} -s {row.size} --time 40ms"
        report = sampling.run_perftest(build, options, env)
        for each in report["slices"]:
            before_ns, after_ns = each["handoff_ns"]
            row.add_sample(side, before_ns, after_ns, each["latency_us"] * 1000)
        return report

    report = sample_side("UCX", ucx)
    if transport == "uct":  # UCX's program measures no handoff, so the adjacent runs do
        time_ns = run_ucx_program(ucx, row, report["iterations"])
        after_ns = sample_side("Ferrule", libraries)["slices"][0]["handoff_ns"][0]
        row.add_sample("UCX's program", report["slices"][-1]["handoff_ns"][1], after_ns, time_ns)
    else:
        sample_side("Ferrule", libraries)
        sample_side("UCX tuned", ucx, TUNED_SETTINGS[transport])


def find_ucx(prefix: Path) -> Path:
    """Returns the directory of UCX's libraries."""
    if prefix == DEFAULT_UCX_PREFIX and not prefix.exists():
        run_command("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "ucx=1.22")
    for directory in (prefix, prefix / "lib", prefix / "lib64"):
        if (directory / "libucp.so.0").exists():
            return directory
    sys.exit(f"there is no libucp.so.0 in {prefix} or its lib directory")


def format_commands() -> str:
    options = {title.split(maxsplit=1)[1]: test[0] for title, test in UCP_TESTS.items()}
    lines = ["| Test | Options |", "|---|---|"]
    lines += [f"| {title} | `{text}` |" for title, text in options.items()]
    lines += [
        "",
        "| Transport | Settings of all three | Changes for the tuned UCX |",
        "|---|---|---|",
    ]
    lines += [
        f"| {name} | `{SETTINGS[name]}` | `{text}` |" for name, text in TUNED_SETTINGS.items()
    ]
    return "\n".join(lines)


def main() -> None:
    parser = sampling.create_parser(__doc__)
    parser.add_argument("--ucx", type=Path, default=DEFAULT_UCX_PREFIX, help="UCX's prefix")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--uct", action="store_true", help="time UCT, beside UCX's own program too")
    mode.add_argument("--write", type=Path, nargs="?", const=ROOT / "docs", help="write the page")
    args = parser.parse_args()

    tests, third_side = (UCT_TESTS, "UCX's program") if args.uct else (UCP_TESTS, "UCX tuned")
    sides = ["Ferrule", "UCX", third_side]
    rows = [Row(title, size, sides) for title, (_, sizes) in tests.items() for size in sizes]
    rows, ucx = sampling.filter_rows(rows, args.match), find_ucx(args.ucx)

    def sample_rows(pending_rows: Iterable[Row]) -> None:
        for row in pending_rows:
            sample_row(row, args.build, ucx)

    sampling.collect_samples(rows, sample_rows, args.seconds)
    results = print_results(rows)
    if args.write:
        env = parse_settings(SETTINGS["sm"]) | {"LD_LIBRARY_PATH": str(ucx)}
        version = sampling.run_perftest(args.build, "-t tag_lat --time 2ms", env)["version"]
        args.write.mkdir(parents=True, exist_ok=True)
        page = format_page(results, version, format_commands())
        (args.write / "comparison.md").write_text(page, "utf-8")
        (args.write / "comparison.svg").write_text(format_chart(results, version), "utf-8")
