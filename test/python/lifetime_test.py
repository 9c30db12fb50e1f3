"""Connecting, closing, threads, signals, forks and peer failures."""

import gc
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

import ferrule
from support import (
    LONG_SIZE,
    WAIT_TIMEOUT,
    WorkerPairTestCase,
    WorkerTestCase,
    make_random_bytes,
    run_in_thread,
)

LOOPBACK = ("127.0.0.1", 0)


class Listeners(WorkerTestCase):
    def test_clients_are_accepted_early_or_late(self) -> None:
        server, client = self.create_worker(), self.create_worker(auto_progress=True)
        with server.listen(("localhost", 0)) as listener:
            self.assertEqual(listener.address[0], "127.0.0.1")
            for early in True, False:
                request = listener.iaccept() if early else None
                client.connect(listener.address).iwrite(b"hello")
                while not early and server.progress(0.02):
                    pass
                with request.wait() if early else listener.accept() as endpoint:
                    self.assertEqual(endpoint.read(bytearray(5), exact=True), 5)
                    self.assertEqual(endpoint.peer[0], "127.0.0.1")
                    self.assertEqual(endpoint.transport, self.transport)
        self.assertIsNone(server.connect(client.address).peer)

    def test_an_accept_can_be_cancelled(self) -> None:
        listener = self.create_worker().listen(LOOPBACK)
        first, second = listener.iaccept(), listener.iaccept()
        first.cancel()
        self.assertRaises(ferrule.CancelledError, first.wait)
        self.assertFalse(second.done())
        listener.close()
        self.assertRaises(ferrule.CancelledError, second.wait)
        self.assertRaisesRegex(ferrule.ClosedError, "listener", listener.accept)

    def test_a_refused_connection_and_a_port_in_use(self) -> None:
        worker = self.create_worker()
        with socket.socket() as non_listening_socket:
            non_listening_socket.bind(LOOPBACK)
            self.assertRaises(
                ConnectionError, worker.connect(non_listening_socket.getsockname()).send, b"x"
            )
        used_address = worker.listen(LOOPBACK).address
        self.assertRaisesRegex(ferrule.Error, "is taken", worker.listen, used_address)


class ListenersOverTcp(Listeners):
    transport = "tcp"


class Lifetime(WorkerPairTestCase):
    def test_invalid_addresses_and_settings_are_named(self) -> None:
        for address in b"", b"invalid!", self.remote_worker.address[:20]:
            self.assertRaisesRegex(
                ferrule.InvalidError, "address", self.local_worker.connect, address
            )
        self.assertRaisesRegex(
            TypeError, r"\(host, port\)", self.local_worker.connect, "127.0.0.1:1"
        )
        self.assertRaisesRegex(ValueError, "port", self.local_worker.listen, ("127.0.0.1", 65536))
        for name in "RNDV_THRESH", "UCX_RNDV_THRESH":
            self.assertRaisesRegex(ValueError, "RNDV_THRESH", ferrule.Worker, {name: "invalid"})

    def test_errors_survive_pickling(self) -> None:
        for kind in ferrule.PeerError, ferrule.TruncatedError:
            error = pickle.loads(pickle.dumps(kind("reason", -9, 3)))
            self.assertEqual((str(error), error.status, error.length), ("reason", -9, 3))

    def test_closing_an_endpoint_waits_for_its_sends(self) -> None:
        send, receive = (
            self.to_remote.isend(make_random_bytes(LONG_SIZE), sync=True),
            self.to_remote.irecv(bytearray(1)),
        )
        closing = self.to_remote.iclose()
        self.assertRaises(ferrule.CancelledError, receive.wait)
        self.assertRaisesRegex(ferrule.ClosedError, "endpoint", self.to_remote.send, b"")
        self.assertRaises(TimeoutError, closing.wait, 0.01)
        self.remote_worker.irecv(bytearray(LONG_SIZE))
        self.assertEqual((closing.wait(), send.wait(), self.to_remote.close()), (None, None, None))

    def test_an_exception_closes_an_endpoint_by_force(self) -> None:
        with self.assertRaises(KeyError), self.to_remote:
            send = self.to_remote.isend(b"x", sync=True)
            raise KeyError
        self.assertRaises(ferrule.CancelledError, send.wait)

    def test_closing_a_worker_aborts_all_operations(self) -> None:
        buffer, memory = bytearray(1), self.remote_worker.allocate(8)
        remote, listener = self.to_remote.remote(memory.key), self.local_worker.listen(LOOPBACK)
        requests = [
            self.local_worker.irecv(buffer),
            self.to_remote.isend(b"", sync=True),
            listener.iaccept(),
        ]
        self.local_worker.close()
        buffer.clear()
        calls = [
            self.local_worker.progress,
            self.local_worker.flush,
            self.local_worker.probe,
            listener.accept,
        ]
        calls += [
            lambda: self.to_remote.send(b""),
            lambda: remote.put(b""),
            lambda: self.local_worker.address,
        ]
        for call in calls + [request.wait for request in requests]:
            self.assertRaisesRegex(ferrule.ClosedError, "worker", call)
        for each in self.local_worker, self.to_remote, listener:
            each.close()

    def test_a_collected_worker_leaks_no_descriptor(self) -> None:
        def use_and_drop_worker() -> None:
            worker, references = ferrule.Worker(), []
            worker.set_handler(1, lambda message: references.append((message, worker)))
            endpoint = worker.connect(worker.address)
            endpoint.send_am(1, b"x", reply=True)
            self.wait_until(worker, lambda: references)
            references += [worker.irecv(bytearray(1)), worker.listen(LOOPBACK).iaccept()]
            references.append(endpoint.remote(worker.allocate(8).key))

        self.remote_worker.close()
        gc.collect()
        before = len(os.listdir("/proc/self/fd"))
        use_and_drop_worker()
        gc.collect()
        self.assertEqual(len(os.listdir("/proc/self/fd")), before)

    def assert_cycle_is_collected(self, make_attribute: Callable[[bytearray], object]) -> None:
        """Stores make_attribute(buffer) in an attribute of buffer, and drops buffer."""

        class Buffer(bytearray):
            pass

        buffer = Buffer(8)
        buffer.attribute = make_attribute(buffer)
        del buffer
        gc.collect()  # this clears weak references to a resurrected object too, so none is used
        self.assertFalse([each for each in gc.get_objects() if isinstance(each, Buffer)])

    def test_a_cycle_through_mapped_memory_is_collected(self) -> None:
        self.assert_cycle_is_collected(self.local_worker.map)
        self.assert_cycle_is_collected(lambda buffer: self.local_worker.map(memoryview(buffer)))
        self.assert_cycle_is_collected(lambda buffer: memoryview(self.local_worker.map(buffer)))
        self.assert_cycle_is_collected(
            lambda buffer: self.local_worker.map(self.local_worker.map(buffer))
        )

    def test_a_cycle_through_a_pending_operation_is_collected(self) -> None:
        def watch_request(buffer: bytearray) -> ferrule.Request:
            request = ferrule.Worker().irecv(bytearray(1))
            request._watch(buffer.__len__)
            return request

        self.assert_cycle_is_collected(lambda buffer: ferrule.Worker().irecv(buffer))
        self.assert_cycle_is_collected(lambda buffer: ferrule.Worker().irecv(memoryview(buffer)))
        self.assert_cycle_is_collected(watch_request)

    def test_a_cycle_through_an_undispatched_message_is_collected(self) -> None:
        def queue_message(buffer: bytearray) -> ferrule.Worker:
            worker = ferrule.Worker()
            endpoint = worker.connect(worker.address)

            def send_and_exit(message: ferrule.Message) -> None:
                endpoint.isend_am(1, bytes(buffer), reply=True)
                endpoint.isend(b"")
                endpoint.recv(bytearray(1))
                raise SystemExit

            worker.set_handler(1, send_and_exit)
            with self.assertRaises(SystemExit):
                endpoint.isend_am(1, b"")
                self.wait_until(worker, lambda: False)
            return worker

        self.assert_cycle_is_collected(queue_message)

    def test_an_export_of_collected_memory_stays_valid(self) -> None:
        resurrected = []

        class Owner:
            def __del__(self) -> None:
                resurrected.append(self.view)

        owner = Owner()
        owner.cycle, owner.view = (
            owner,
            memoryview(self.local_worker.map(memoryview(bytearray(b"abc")))),
        )
        del owner
        gc.collect()
        self.assertEqual(resurrected[0], b"abc")

    def test_operations_leak_no_memory(self) -> None:
        worker, buffer, memory = self.local_worker, bytearray(8), self.local_worker.allocate(8)
        worker.set_handler(1, ferrule.Message.read)

        def count_blocks_after(rounds: int) -> int:
            for _ in range(rounds):
                with worker.connect(worker.address) as endpoint:
                    worker.irecv(buffer, 1000)
                    endpoint.send(buffer, 1000)
                    endpoint.isend_am(1, buffer, b"header").wait()
                    endpoint.remote(memory.key).atomic("add", 0, 1000)
                    endpoint.irecv(buffer).cancel()
                    self.assertRaises(BufferError, endpoint.read, b"")
                worker.progress()
            gc.collect()
            return sys.getallocatedblocks()

        before = count_blocks_after(100)
        self.assertLess(count_blocks_after(1000) - before, 100)


class Threads(WorkerPairTestCase):
    def test_a_waiting_thread_sleeps_without_the_gil(self) -> None:
        def receive() -> float:
            start = time.thread_time()
            self.local_worker.recv(bytearray(1))
            return time.thread_time() - start

        waiters = [run_in_thread(receive) for _ in range(3)]
        time.sleep(0.3)
        for _ in waiters:
            self.to_local.isend(b"x")
        self.assertLess(sum(waiter.result(WAIT_TIMEOUT) for waiter in waiters), 0.1)

    def test_many_threads_share_two_workers(self) -> None:
        def run_ping_pong(endpoint: ferrule.Endpoint, tag: int, sends_on_odd: bool) -> None:
            for iteration in range(200):
                data = bytes([tag, iteration]) * (50_000 if iteration % 50 == 0 else 4)
                buffer = bytearray(len(data))
                if iteration % 2 == sends_on_odd:
                    endpoint.send(data, tag)
                else:
                    endpoint.recv(buffer, tag)
                    self.assertEqual(buffer, data)

        futures = [run_in_thread(run_ping_pong, self.to_remote, tag, True) for tag in range(4)]
        futures += [run_in_thread(run_ping_pong, self.to_local, tag, False) for tag in range(4)]
        for future in futures:
            future.result(WAIT_TIMEOUT)

    def test_a_cancel_or_a_close_wakes_other_threads(self) -> None:
        requests = [
            self.local_worker.irecv(bytearray(1)),
            self.local_worker.listen(LOOPBACK).iaccept(),
        ]
        waiters = [run_in_thread(request.wait) for request in requests]
        others = [run_in_thread(self.local_worker.recv, bytearray(1)) for _ in range(2)]
        for request, waiter in zip(requests, waiters, strict=True):
            time.sleep(0.02)
            request.cancel()
            self.assertIsInstance(waiter.exception(WAIT_TIMEOUT), ferrule.CancelledError)
        self.local_worker.close()
        for waiter in others:
            self.assertIsInstance(waiter.exception(WAIT_TIMEOUT), ferrule.ClosedError)


class ThreadsOverTcp(Threads):
    transport = "tcp"


class Processes(WorkerTestCase):
    def wait_until_sleeping(self, pid: int) -> None:
        status = Path(f"/proc/{pid}/status")
        self.wait_until(self.create_worker(), lambda: "(sleeping)" in status.read_text())

    def test_an_interrupted_receive_that_has_matched_keeps_its_result(self) -> None:
        child = self.start_process("""
            import signal
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            sender, receiver = (ferrule.Worker({"TLS": "tcp"}) for _ in range(2))
            endpoint, buffer = sender.connect(receiver.address), bytearray(30_000_000)
            send, marker = endpoint.isend(b"x" * len(buffer)), receiver.irecv(bytearray(), 1)
            endpoint.isend(b"", 1)
            while not marker.done():
                sender.progress()
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                receiver.recv(buffer)
            except KeyboardInterrupt as error:
                while not error.request.done():
                    sender.progress()
                print(error.request.wait(), buffer.count(b"x"))
            """)
        self.assert_prints(child, "30000000 30000000")

    def test_ctrl_c_ends_a_wait_and_cancels_it(self) -> None:
        child = self.start_process("""
            import signal
            signal.signal(signal.SIGINT, signal.default_int_handler)
            worker, buffer = ferrule.Worker(), bytearray(1)
            try:
                print(flush=True)
                worker.recv(buffer)
            except KeyboardInterrupt:
                worker.connect(worker.address).send(b"x")
                print(worker.recv(bytearray(1)), buffer[0])
            """)
        child.stdout.readline()
        self.wait_until_sleeping(child.pid)
        child.send_signal(signal.SIGINT)
        self.assert_prints(child, "1 0")

    def test_a_signal_reaches_a_thread_that_does_not_own_progress(self) -> None:
        child = self.start_process("""
            import signal, threading
            worker = ferrule.Worker()
            threading.Thread(target=worker.recv, args=[bytearray(1)], daemon=True).start()
            signal.signal(signal.SIGALRM, lambda *_: worker.connect(worker.address).send(b"ab", 1))
            time.sleep(0.02)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            print(worker.recv(bytearray(2), 1))
            """)
        self.assert_prints(child, "2")

    def test_a_peer_failure_completes_pending_operations(self) -> None:
        with self.create_worker().listen(LOOPBACK) as listener:
            program = """
                ferrule.Worker().connect(("127.0.0.1", int(sys.argv[1]))).recv(bytearray(1), 1)
                """
            child = self.start_process(program, str(listener.address[1]))
            endpoint = listener.accept()
        requests = [endpoint.irecv(bytearray(1)), endpoint.iread(bytearray(1))]
        requests.append(endpoint.isend(bytes(LONG_SIZE), sync=True))
        child.kill()
        for request in requests:
            self.assertRaises(ferrule.PeerError, request.wait)

    def test_an_inherited_worker_is_closed_in_a_forked_child(self) -> None:
        child = self.start_process("""
            worker = ferrule.Worker()
            address, endpoint = worker.address, worker.connect(worker.address)
            if os.fork() == 0:
                try:
                    endpoint.send(b"x")
                except ferrule.ClosedError as error:
                    worker.close()
                    with ferrule.Worker() as child_worker:
                        child_worker.connect(address).send(str(error).encode())
                sys.exit()
            buffer = bytearray(100)
            print(buffer[: worker.recv(buffer)].decode(), os.wait()[1])
            """)
        self.assert_prints(child, "the worker was created before a fork; create one in the child 0")

    def test_the_module_coexists_with_ucx_and_mpi4py(self) -> None:
        self.import_or_skip("mpi4py")
        child = self.start_process("""
            import ctypes
            os.environ["OMPI_MCA_ess_singleton_isolated"] = "1"
            for name, value in ("pml", "ucx"), ("pml_ucx_tls", "any"), ("pml_ucx_devices", "any"):
                os.environ["OMPI_MCA_" + name] = value
            from mpi4py import MPI
            worker, buffer = ferrule.Worker(), bytearray(2)
            worker.connect(MPI.COMM_SELF.sendrecv(worker.address, 0)).send(b"ok")
            worker.recv(buffer)
            module = ctypes.CDLL(ferrule._core.__file__)
            print(buffer.decode(), "libuct.so" in open("/proc/self/maps").read(),
                  any(hasattr(module, name) for name in ("ucp_cleanup", "ucs_status_string")))
            """)
        self.assert_prints(child, "ok True False")
