"""The timeout of blocking calls, and of a probe."""

import time

import ferrule
from support import (
    LONG_SIZE,
    WAIT_TIMEOUT,
    WorkerPairTestCase,
    make_random_bytes,
    run_in_thread,
)

SHORT_TIMEOUT = 0.01


class Timeouts(WorkerPairTestCase):
    def test_a_receive_is_cancelled(self) -> None:
        for receive in self.local_worker.recv, self.to_remote.recv, self.to_remote.read:
            for timeout in 0, SHORT_TIMEOUT:
                buffer, start = bytearray(1), time.monotonic()
                with self.assertRaises(TimeoutError) as caught:
                    receive(buffer, timeout=timeout)
                self.assertGreaterEqual(time.monotonic() - start, timeout)
                self.assertIsInstance(caught.exception, ferrule.OperationTimeoutError)
                self.assertIsNone(caught.exception.request)
                buffer.clear()  # raises BufferError if the operation still exports the buffer
        self.to_local.isend(b"xy")
        self.assertEqual(self.local_worker.recv(bytearray(2), timeout=None), 2)

    def test_retries_lose_no_message(self) -> None:
        messages = [make_random_bytes(size) for size in (1, LONG_SIZE, 70_001, LONG_SIZE + 1)]
        for message in messages:
            self.to_local.isend(message)
        received, deadline = [], time.monotonic() + WAIT_TIMEOUT
        while len(received) < len(messages):
            self.assertLess(time.monotonic(), deadline)
            buffer = bytearray(LONG_SIZE + 1)
            try:
                received.append(buffer[: self.local_worker.recv(buffer, timeout=0)])
            except ferrule.IncompleteError as error:
                received.append(buffer[: error.request.wait(WAIT_TIMEOUT)])
            except TimeoutError:
                continue
        self.assertTrue(received == messages)

    def test_an_exact_read_leaves_its_bytes_in_the_stream(self) -> None:
        buffer = bytearray(5)
        self.wait_for_request(self.to_local.iwrite(b"abc"))
        while buffer[:3] != b"abc":
            self.assertRaises(TimeoutError, self.to_remote.read, buffer, True, timeout=0.01)
        buffer = bytearray(5)
        self.to_local.iwrite(b"de")
        self.to_remote.read(buffer, exact=True, timeout=WAIT_TIMEOUT)
        self.assertEqual(buffer, b"abcde")

    def test_an_unmatched_send_is_cancelled(self) -> None:
        with self.assertRaises(TimeoutError) as caught:
            self.to_remote.send(bytes(LONG_SIZE), sync=True, timeout=SHORT_TIMEOUT)
        if caught.exception.request:
            self.assertRaises(ferrule.CancelledError, caught.exception.request.wait, WAIT_TIMEOUT)
        self.to_remote.send(b"x", timeout=WAIT_TIMEOUT)
        self.assertEqual(self.wait_for_request(self.remote_worker.irecv(bytearray(1))), 1)

    def test_an_accept_loses_no_client(self) -> None:
        listener = self.local_worker.listen(("127.0.0.1", 0))
        self.assertRaises(TimeoutError, listener.accept, timeout=SHORT_TIMEOUT)
        self.remote_worker.connect(listener.address).isend(b"x")
        endpoint, deadline = None, time.monotonic() + WAIT_TIMEOUT
        while endpoint is None:
            try:
                endpoint = listener.accept(timeout=0)
            except TimeoutError:
                self.assertLess(time.monotonic(), deadline)
        self.assertEqual(endpoint.recv(bytearray(1), timeout=WAIT_TIMEOUT), 1)

    def test_an_operation_that_cannot_be_cancelled_continues(self) -> None:
        target = self.create_worker()
        memory, endpoint = target.map(bytearray(8)), self.local_worker.connect(target.address)
        remote, requests = endpoint.remote(memory.key), []
        for call, args in (
            (remote.atomic, ("add", 0, 5)),
            (endpoint.flush, ()),
            (endpoint.close, ()),
        ):
            with self.assertRaises(TimeoutError) as caught:
                call(*args, timeout=SHORT_TIMEOUT)
            requests.append(caught.exception.request)
        self.wait_until(target, lambda: all(request.done() for request in requests))
        self.assertEqual([request.wait() for request in requests], [0, None, None])
        self.assertEqual(memoryview(memory).cast("q")[0], 5)

    def test_a_matched_receive_with_a_stalled_sender_continues(self) -> None:
        sender, expected = self.create_worker(), make_random_bytes(LONG_SIZE)
        # Only the sender's progress calls can pack a buffer with a negative stride.
        sender.connect(self.local_worker.address).isend(memoryview(expected[::-1])[::-1])
        self.wait_until(sender, self.local_worker.probe)
        buffer = bytearray(LONG_SIZE)
        with self.assertRaises(ferrule.IncompleteError) as caught:
            self.local_worker.recv(buffer, timeout=0)
        self.assertNotIsInstance(caught.exception, TimeoutError)
        self.wait_until(sender, caught.exception.request.done)
        self.assertTrue((caught.exception.request.wait(), buffer) == (LONG_SIZE, expected))

    def test_a_probe_waits_for_a_matching_message(self) -> None:
        for worker, endpoint in (
            (self.local_worker, self.to_local),
            (self.remote_worker, self.to_remote),
        ):
            start = time.monotonic()
            self.assertIsNone(worker.probe(7, timeout=SHORT_TIMEOUT))
            self.assertGreaterEqual(time.monotonic() - start, SHORT_TIMEOUT)
            probes = [run_in_thread(worker.probe, 7, None, None) for _ in range(2)]
            for message, tag in (b"x", 6), (b"abc", 7):
                time.sleep(SHORT_TIMEOUT)
                endpoint.send(message, tag)
                if endpoint is self.to_remote:  # no other call progresses its worker
                    endpoint.flush()
            self.assertEqual([probe.result(WAIT_TIMEOUT) for probe in probes], [(7, 3)] * 2)
            self.assertEqual(worker.probe(7, timeout=None), (7, 3))
            self.assertEqual(worker.recv(bytearray(3), 7), 3)

    def test_an_invalid_timeout_starts_no_operation(self) -> None:
        self.assertRaisesRegex(ValueError, "timeout is -1", self.to_remote.send, b"", timeout=-1)
        self.assertRaises(TypeError, self.to_remote.send, b"", timeout="1")
        self.assertRaisesRegex(TypeError, "'timeout'", self.to_remote.isend, b"", timeout=1)
        self.to_remote.send(b"x")
        self.assertEqual(self.wait_for_request(self.remote_worker.irecv(bytearray(1))), 1)


class TimeoutsOverTcp(Timeouts):
    transport = "tcp"
