"""Times one way of fi_pingpong on the ferrule provider and on libfabric's shm provider."""

import argparse
import os
import subprocess
import sys
import time
from functools import partial

from . import sampling
from .sampling import CPUS, Row, run_command
from .tables import print_results

SIZES = [64, 256, 1024, 4096, 65536, 1048576]  # the defaults of fi_pingpong


def measure_pingpong(row: Row, side: str) -> float:
    count = 10**9 // (row.size + 10_000) + 1  # makes the time to connect negligible
    command = f"timeout 60 fi_pingpong -p {side.lower()} -e rdm -S {row.size} -I {count}".split()
    server_command, client_command = (["taskset", "-c", str(cpu), *command] for cpu in CPUS)
    with subprocess.Popen(server_command, stdout=subprocess.DEVNULL) as server:
        while server.poll() is None and not run_command("ss", "-Hltn"):
            time.sleep(0.005)
        output = run_command(*client_command, "127.0.0.1")
    return 1000 * row.size / float(output.split()[-3])  # MB/s has more digits than the latency


def main() -> None:
    parser = sampling.create_parser(__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:  # fi_pingpong has a fixed port, so it needs its own network namespace
        unshare = ["unshare", "--map-root-user", "--net"]
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv, "--isolated"])
    run_command("ip", "link", "set", "lo", "up")
    os.environ["FI_PROVIDER_PATH"] = str(args.build / "bindings/libfabric/.libs")

    rows = sampling.filter_rows(
        [Row("pingpong", n, ["Ferrule", "shm"]) for n in args.sizes], args.match
    )
    sample_rows = partial(sampling.sample_sides, build=args.build, measure=measure_pingpong)
    sampling.collect_samples(rows, sample_rows, args.seconds)
    print_results(rows)
