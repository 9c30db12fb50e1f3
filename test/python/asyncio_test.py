"""Workers on asyncio's loop."""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine

import ferrule
from support import LONG_SIZE, SIZES, WAIT_TIMEOUT, WorkerTestCase, make_random_bytes


def run_on_loop(test: Callable[[WorkerTestCase], Coroutine]) -> Callable[[WorkerTestCase], None]:
    @functools.wraps(test)
    def run(self: WorkerTestCase) -> None:
        asyncio.run(asyncio.wait_for(test(self), WAIT_TIMEOUT), debug=False)

    return run


class Asyncio(WorkerTestCase):
    def setUp(self) -> None:
        self.local_worker, self.remote_worker = self.create_worker(), self.create_worker()
        self.to_remote = self.local_worker.connect(self.remote_worker.address)
        self.to_local = self.remote_worker.connect(self.local_worker.address)

    @run_on_loop
    async def test_two_workers_share_one_loop(self) -> None:
        buffers = [bytearray(size) for size in SIZES]
        receives = [self.to_local.irecv(buffer, len(buffer)) for buffer in buffers]
        sends = [self.to_remote.isend(make_random_bytes(size), size) for size in reversed(SIZES)]
        results = await asyncio.gather(*receives, *sends)
        self.assertEqual(results, [*SIZES, *[None] * len(SIZES)])
        self.assertTrue(buffers == list(map(make_random_bytes, SIZES)))

    @run_on_loop
    async def test_an_idle_loop_sleeps(self) -> None:
        task = asyncio.ensure_future(self.remote_worker.irecv(bytearray(1)))
        await self.to_remote.isend(b"", 1)
        await asyncio.sleep(0.05)
        start = time.thread_time()
        await asyncio.sleep(0.3)
        self.assertLess(time.thread_time() - start, 0.03)
        await self.to_remote.isend(b"x")
        self.assertEqual(await task, 1)

    @run_on_loop
    async def test_a_timeout_cancels_the_operation(self) -> None:
        request = self.remote_worker.irecv(bytearray(1))
        with self.assertRaises(TimeoutError):
            await asyncio.wait_for(request, 0.01)
        with self.assertRaises(ferrule.CancelledError):
            await request

    @run_on_loop
    async def test_asyncio_wait_returns_requests_and_cancels_none(self) -> None:
        first, second = (self.remote_worker.irecv(bytearray(2), tag) for tag in (1, 2))
        self.assertEqual(
            await asyncio.wait([first, second], timeout=0.01), (set(), {first, second})
        )
        self.assertRaises(asyncio.InvalidStateError, first.result)
        self.assertRaises(asyncio.InvalidStateError, first.exception)
        await self.to_remote.isend(b"xy", 2)
        done, pending = await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        self.assertEqual((done, pending), ({second}, {first}))
        self.assertEqual((second.result(), second.exception(), second.tag), (2, None, 2))
        requests = {first, second, self.to_remote.isend(b"x", 1, sync=True)}
        self.assertEqual(await asyncio.wait(requests), (requests, set()))
        self.assertEqual(await first, 1)

    @run_on_loop
    async def test_asyncio_wait_reports_errors(self) -> None:
        truncated, cancelled, closed = (self.remote_worker.irecv(bytearray(1)) for _ in range(3))
        await self.to_remote.isend(b"xy")
        done, _ = await asyncio.wait([truncated, cancelled], return_when=asyncio.FIRST_EXCEPTION)
        self.assertEqual(done, {truncated})
        self.assertIsInstance(truncated.exception(), ferrule.TruncatedError)
        asyncio.get_running_loop().call_soon(cancelled.cancel)
        await asyncio.wait([cancelled])
        self.assertEqual((truncated.cancelled(), cancelled.cancelled()), (False, True))
        asyncio.get_running_loop().call_soon(self.remote_worker.close)
        await asyncio.wait([closed])
        self.assertRaises(ferrule.ClosedError, closed.result)

    @run_on_loop
    async def test_a_done_callback_can_be_removed(self) -> None:
        request, kept, removed = self.remote_worker.irecv(bytearray(1)), [], []
        request.add_done_callback(kept.append)
        request.add_done_callback(removed.append)
        self.assertEqual([request.remove_done_callback(removed.append) for _ in range(2)], [1, 0])
        await asyncio.gather(request, self.to_remote.isend(b"x"))
        self.assertEqual((kept, removed), ([request], []))
        self.assertEqual(self.remote_worker._attachment.futures, {})

    def complete_receive(self, request: ferrule.Request) -> None:
        self.to_remote.isend(b"x")
        self.wait_until(self.local_worker, request.done)

    @run_on_loop
    async def test_a_timeout_loses_no_message_that_has_arrived(self) -> None:
        loop, request = asyncio.get_running_loop(), self.remote_worker.irecv(bytearray(1))
        async with asyncio.timeout(0):
            loop.call_soon(self.complete_receive, request)
            length = await request
        await asyncio.sleep(0.001)
        self.assertEqual((length, asyncio.current_task().cancelling()), (1, 0))

    @run_on_loop
    async def test_a_timeout_loses_no_message_that_has_begun_to_arrive(self) -> None:
        expected, buffer = b"x" * 10 * LONG_SIZE, bytearray(10 * LONG_SIZE)
        request, send = self.remote_worker.irecv(buffer), self.to_remote.isend(expected)
        self.wait_until(self.local_worker, lambda: request.done() or buffer[0])
        sending = asyncio.ensure_future(send)
        async with asyncio.timeout(0):
            length = await request
        await sending
        self.assertTrue((length, buffer) == (len(expected), expected))

    @run_on_loop
    async def test_a_cancellation_after_the_result_applies_to_the_next_await(self) -> None:
        lengths, request = [], self.remote_worker.irecv(bytearray(1))

        async def receive_twice() -> None:
            lengths.append(await request)
            lengths.append(await self.remote_worker.irecv(bytearray(1)))

        task = asyncio.create_task(receive_twice())
        await asyncio.sleep(0)
        self.complete_receive(request)
        task.cancel()
        await asyncio.wait([task])
        self.assertEqual((lengths, task.cancelled(), task.cancelling()), ([1], True, 1))

    @run_on_loop
    async def test_an_entered_worker_progresses_with_nothing_awaited(self) -> None:
        async with self.remote_worker as worker:
            memory, buffer = worker.map(make_random_bytes(LONG_SIZE)), bytearray(LONG_SIZE)
            await self.to_remote.remote(memory.key).iget(buffer)
        self.assertEqual(buffer, make_random_bytes(LONG_SIZE))
        self.assertRaises(ferrule.ClosedError, self.remote_worker.progress)

    @run_on_loop
    async def test_a_handler_may_be_a_coroutine(self) -> None:
        async def reply_reversed(message: ferrule.Message) -> None:
            await message.reply.isend((await message.iread())[::-1])

        self.remote_worker.set_handler(1, reply_reversed)
        buffer = bytearray(LONG_SIZE)
        await self.to_remote.isend_am(1, make_random_bytes(LONG_SIZE), reply=True)
        await self.to_remote.irecv(buffer)
        self.assertEqual(buffer, make_random_bytes(LONG_SIZE)[::-1])

    @run_on_loop
    async def test_a_close_wakes_tasks(self) -> None:
        async with self.remote_worker.listen(("127.0.0.1", 0)) as listener:
            client = self.local_worker.connect(listener.address)
            accepted, _ = await asyncio.gather(listener.iaccept(), client.iflush())
        reading = asyncio.ensure_future(client.iread(bytearray(1)))
        receiving = asyncio.ensure_future(self.remote_worker.irecv(bytearray(1)))
        async with accepted:
            await asyncio.sleep(0.01)
        with self.assertRaises(ferrule.PeerError):
            await reading
        self.remote_worker.close()
        with self.assertRaises(ferrule.ClosedError):
            await receiving

    @run_on_loop
    async def test_threads_may_block_on_a_loops_worker(self) -> None:
        def reply_blocking() -> None:
            for _ in range(200):
                self.remote_worker.recv(bytearray(1), 1)
                self.to_local.send(b"x", 1)

        async def reply_async() -> None:
            for _ in range(200):
                await self.remote_worker.irecv(bytearray(1), 2)
                await self.to_local.isend(b"x", 2)

        async def send_requests(tag: int) -> int:
            total = 0
            for _ in range(200):
                await self.to_remote.isend(b"x", tag)
                total += await self.local_worker.irecv(bytearray(1), tag)
            return total

        results = await asyncio.gather(
            asyncio.to_thread(reply_blocking), reply_async(), send_requests(1), send_requests(2)
        )
        self.assertEqual(results[2:], [200, 200])

    def test_a_worker_outlives_its_loop(self) -> None:
        async def transfer_byte() -> int:
            return (
                await asyncio.gather(
                    self.remote_worker.irecv(bytearray(1)), self.to_remote.isend(b"x")
                )
            )[0]

        self.assertEqual([asyncio.run(transfer_byte()) for _ in range(2)], [1, 1])


class AsyncioOverTcp(Asyncio):
    transport = "tcp"


class AsyncioWithAutoProgress(Asyncio):
    def create_worker(self, **options: bool) -> ferrule.Worker:
        return super().create_worker(auto_progress=True)
