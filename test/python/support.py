"""Fixtures for the Python package's tests."""

import importlib
import random
import subprocess
import sys
import textwrap
import time
import unittest
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from types import ModuleType

import ferrule

LONG_SIZE = 3_000_001  # large enough for the rendezvous protocol
SIZES = (0, 1, 8, 1001, 70_001, LONG_SIZE)
WAIT_TIMEOUT = 60


def make_random_bytes(size: int) -> bytes:
    return random.Random(size).randbytes(size)


def run_in_thread(function: Callable[..., object], *args: object) -> Future:
    future: Future = Future()

    def run_function() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run_function, daemon=True).start()
    return future


class WorkerTestCase(unittest.TestCase):
    transport = "sm"

    def create_worker(self, **options: bool) -> ferrule.Worker:
        return self.enterContext(ferrule.Worker({"TLS": f"self,{self.transport}"}, **options))

    def import_or_skip(self, name: str) -> ModuleType:
        try:
            return importlib.import_module(name)
        except ImportError:
            self.skipTest(f"{name} is not installed")

    def wait_until(self, worker: ferrule.Worker, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + WAIT_TIMEOUT
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            worker.progress(0.001)

    def start_process(self, program: str, *args: str) -> subprocess.Popen:
        """Runs program in another Python process, which is killed when the test ends."""
        code = "import ferrule, os, sys, time\n" + textwrap.dedent(program)
        command = [sys.executable, "-B", "-c", code, *args]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def assert_prints(self, process: subprocess.Popen, expected: str) -> None:
        self.assertEqual(process.stdout.read().decode().strip(), expected)
        self.assertEqual(process.wait(), 0)


class WorkerPairTestCase(WorkerTestCase):
    """Two connected workers. `remote_worker` has a progress thread, so a test needs one thread."""

    def setUp(self) -> None:
        self.local_worker, self.remote_worker = (
            self.create_worker(),
            self.create_worker(auto_progress=True),
        )
        self.to_remote = self.local_worker.connect(self.remote_worker.address)
        self.to_local = self.remote_worker.connect(self.local_worker.address)

    def wait_for_request(self, request: ferrule.Request) -> object:
        """Waits for a request of remote_worker, while it progresses local_worker."""
        self.wait_until(self.local_worker, request.done)
        return request.wait()

    def transfer_buffer(self, source: object, target: object) -> None:
        request = self.remote_worker.irecv(target)
        self.to_remote.send(source)
        self.wait_for_request(request)
