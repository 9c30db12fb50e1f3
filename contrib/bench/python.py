"""Times the Python package's round trips beside mpi4py on UCX, C, and asyncio's streams.

Run `make && make python` first. Uses the mpi4py and the Open MPI of the running interpreter.
"""

import asyncio
import os
import shutil
import socket
import sys
import time
from collections.abc import Awaitable
from functools import partial
from itertools import repeat
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from . import sampling
from .sampling import CPUS, MIB, Row
from .tables import print_results

SAMPLE_SECONDS = 0.01
SIZES = [8, 1001, 70001, MIB]
# By title: the method of Ferrule, the method of the baseline, and the sizes.
TESTS = {
    "blocking, beside mpi4py": ("endpoint", "mpi4py", SIZES),
    "Worker.recv, beside mpi4py": ("worker", "mpi4py", [8]),
    "blocking, beside C": ("endpoint", "c", [8, MIB]),
    "asyncio, beside streams": ("asyncio", "streams", SIZES),
    "asyncio over tcp, beside streams": ("tcp", "streams", SIZES),
}


class Rank:
    """One of the two processes. Rank 0 takes the samples; rank 1 sleeps between them."""

    def __init__(self, build: Path) -> None:
        from mpi4py import MPI

        import ferrule

        self.build, self.world, self.loop = build, MPI.COMM_WORLD, asyncio.new_event_loop()
        self.is_initiator, self.peer_rank = self.world.rank == 0, 1 - self.world.rank
        os.sched_setaffinity(0, [CPUS[self.world.rank]])
        self.workers = {
            "endpoint": ferrule.Worker(),
            "asyncio": ferrule.Worker(),
            "tcp": ferrule.Worker({"TLS": "tcp"}),
        }
        self.endpoints = {
            method: worker.connect(self.world.sendrecv(worker.address, self.peer_rank))
            for method, worker in self.workers.items()
        }
        self.control = Connection(self.connect_socket().detach())
        opening = asyncio.open_connection(sock=self.connect_socket(), limit=16 * MIB)
        self.reader, self.writer = self.loop.run_until_complete(opening)

    def connect_socket(self) -> socket.socket:
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = self.world.sendrecv(server.getsockname(), self.peer_rank)
            peer = server.accept()[0] if self.is_initiator else socket.create_connection(address)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return peer

    def get_calls(self, method: str, size: int) -> list[tuple[Any, Any]]:
        """Returns the send and the receive of `method`, each as a function and its argument."""
        source, target = bytearray(b"x" * size), bytearray(size)
        if method == "mpi4py":
            return [(self.world.Send, source), (self.world.Recv, target)]
        if method == "streams":
            return [(self.write_stream, bytes(source)), (self.reader.readexactly, size)]
        endpoint = self.endpoints.get(method, self.endpoints["endpoint"])
        if method in ("asyncio", "tcp"):
            return [(endpoint.isend, source), (endpoint.irecv, target)]
        receive = self.workers["endpoint"].recv if method == "worker" else endpoint.recv
        return [(endpoint.send, source), (receive, target)]

    def write_stream(self, data: bytes) -> Awaitable[None]:
        self.writer.write(data)
        return self.writer.drain()

    async def time_round_trips(self, method: str, size: int) -> float:
        """Both ranks call this. Doubles `count` until a run takes SAMPLE_SECONDS."""
        calls, rank = self.get_calls(method, size), self.peer_rank
        (first, first_data), (second, second_data) = calls if self.is_initiator else calls[::-1]
        count, seconds = 2, 0.0
        while seconds < SAMPLE_SECONDS or count < 16:
            count, start_time = 2 * count, time.perf_counter()
            if method == "mpi4py":  # three loops, so that no wrapper is timed
                for _ in repeat(None, count):
                    first(first_data, rank)
                    second(second_data, rank)
            elif method in ("endpoint", "worker"):
                for _ in repeat(None, count):
                    first(first_data)
                    second(second_data)
            else:
                for _ in repeat(None, count):
                    await first(first_data)
                    await second(second_data)
            seconds = self.world.bcast(time.perf_counter() - start_time)
        return 1e9 * seconds / count

    def measure_side(self, row: Row, side: str) -> float:
        method = TESTS[row.title][0] if side == "Ferrule" else TESTS[row.title][1]
        if method == "c":
            report = sampling.run_perftest(
                self.build, f"-t tag_lat --heap -s {row.size} --time 20ms"
            )
            return 2000 * float(report["latency_us"])
        self.control.send((method, row.size))
        return self.loop.run_until_complete(self.time_round_trips(method, row.size))


def launch_ranks(build: Path) -> None:
    settings = [f"PYTHONPATH={build.resolve() / 'python'}", "UCX_NET_DEVICES=lo"]
    # Streams allocate a large buffer for each read, and are far slower if glibc maps each one.
    settings += [f"MALLOC_MMAP_THRESHOLD_={32 * MIB}", f"MALLOC_TRIM_THRESHOLD_={256 * MIB}"]
    directory = Path(sys.executable).parent
    launcher = shutil.which("mpirun.openmpi", path=directory) or str(directory / "mpirun")
    options = "--allow-run-as-root --bind-to none -n 2 --mca pml ucx"
    options += " --mca pml_ucx_tls any --mca pml_ucx_devices any"
    exports = [word for setting in settings for word in ("-x", setting)]
    program = [sys.executable, "-m", "mpi4py", *sys.argv]
    os.execv(launcher, [launcher, *options.split(), *exports, *program])


def main() -> None:
    args = sampling.create_parser(__doc__).parse_args()
    rows = [Row(title, n, ["Ferrule", "Baseline"]) for title in TESTS for n in TESTS[title][2]]
    rows = sampling.filter_rows(rows, args.match)
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        launch_ranks(args.build)
    rank = Rank(args.build)
    if rank.is_initiator:
        sample_rows = partial(sampling.sample_sides, build=args.build, measure=rank.measure_side)
        sampling.collect_samples(rows, sample_rows, args.seconds)
        rank.control.send(None)
        print_results(rows)
    else:
        while request := rank.control.recv():
            rank.loop.run_until_complete(rank.time_round_trips(*request))
