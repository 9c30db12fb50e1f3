"""asyncio support: the event loop waits on each worker's descriptor. Called by the C module."""

from __future__ import annotations

import sys
from functools import partial
from threading import get_ident
from types import CoroutineType
from typing import TYPE_CHECKING, Any, TypeVar

from ferrule._errors import Error

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future, Task
    from collections.abc import Callable, Coroutine, Generator
    from contextvars import Context

    from ferrule._core import Listener, Request, Worker

T = TypeVar("T")


class Attachment:
    """Progresses a worker from a loop, until the worker closes or is attached to another loop."""

    def __init__(self, worker: Worker, loop: AbstractEventLoop) -> None:
        self.worker = worker
        self.loop = loop
        self.thread = get_ident()
        self.tasks: set[Task[object]] = set()
        self.futures: dict[Request[object], Future[None]] = {}
        self.fd = worker._attach(self)
        self.is_poll_scheduled = True
        loop.add_reader(self.fd, self.on_readable)
        loop.call_soon(self.poll_worker)

    def detach(self) -> None:
        """Runs before self.fd is closed, so that the descriptor number cannot have been reused."""
        self.loop.remove_reader(self.fd)

    def on_readable(self) -> None:
        if not self.is_poll_scheduled:
            self.poll_worker()

    def poll_worker(self) -> None:
        self.is_poll_scheduled = True
        try:
            self.is_poll_scheduled = self.worker._poll()
        finally:
            if self.is_poll_scheduled:
                self.loop.call_soon(self.poll_worker)

    def resolve_future(self, future: Future[None]) -> None:
        if future.done() or self.loop.is_closed():
            return
        if get_ident() == self.thread:
            future.set_result(None)
        else:
            self.loop.call_soon_threadsafe(self.resolve_future, future)

    def get_future(self, request: Request[object]) -> Future[None]:
        """Return the future that holds the done callbacks of request, until request completes."""
        future = self.futures.get(request)
        if future is None:
            future = self.futures[request] = self.loop.create_future()
            future.add_done_callback(lambda _: self.futures.pop(request))
            if not request._watch(partial(self.resolve_future, future)):
                future.set_result(None)
        return future

    def spawn_task(self, coroutine: Coroutine[Any, Any, object]) -> None:
        task = self.loop.create_task(coroutine)
        self.tasks.add(task)  # the loop keeps only a weak reference
        task.add_done_callback(self.tasks.discard)


def get_running_loop() -> AbstractEventLoop | None:
    """Does not import asyncio, which takes longer than all other imports of the package."""
    asyncio = sys.modules.get("asyncio")
    return asyncio._get_running_loop() if asyncio else None


def require_running_loop() -> AbstractEventLoop:
    loop = get_running_loop()
    if loop is None:
        raise RuntimeError("no asyncio loop is running; use Request.wait()")
    return loop


def attach_worker(worker: Worker) -> Attachment:
    loop, attachment = get_running_loop(), worker._attachment
    if attachment and attachment.loop is loop:
        attachment.thread = get_ident()
        return attachment
    loop = require_running_loop()
    if attachment and attachment.loop.is_running():
        raise RuntimeError("the worker is attached to another running loop; use a worker per loop")
    return Attachment(worker, loop)


def attach_if_running(worker: Worker) -> None:
    if get_running_loop() and not (worker._attachment and worker._attachment.loop.is_running()):
        attach_worker(worker)


def repeat_cancellation(task: Task[object], cancel_count: int, message: object = None) -> None:
    """Cancel task again, unless it has left an asyncio.timeout(), which lowers cancelling()."""
    if task.cancelling() >= cancel_count > 0:
        task.uncancel()
        task.cancel(message)


def defer_cancellation(request: Request[T], error: BaseException) -> bool:
    """If error cancels the task but request has a result, cancel the task's next await instead.

    Return True in that case. Raising error would discard a message, stream data or a client.
    """
    from asyncio import CancelledError, current_task  # not at import time: see get_running_loop

    task = current_task() if isinstance(error, CancelledError) else None
    if task is None or not request._has_result():
        return False
    task.get_loop().call_soon(repeat_cancellation, task, task.cancelling(), *error.args[:1])
    return True


def wait_for_completion(request: Request[T], attachment: Attachment) -> Generator[Any, None, None]:
    future = attachment.loop.create_future()
    if request._watch(partial(attachment.resolve_future, future)):
        yield from future


def await_request(request: Request[T], worker: Worker | None) -> Generator[Any, None, T]:
    """Implements Request.__await__. worker is None if the operation has completed."""
    if worker:
        attachment = attach_worker(worker)
        try:
            yield from wait_for_completion(request, attachment)
        except BaseException as error:
            from asyncio import CancelledError  # not at import time: see get_running_loop

            request.cancel()
            if isinstance(error, CancelledError) and request._consumes_input():
                yield from wait_for_completion(
                    request, attachment
                )  # a second cancellation ends this
            if not defer_cancellation(request, error):
                raise
    return request.wait()


class DoneCallback:
    """Passes request to callback in place of the future. Compares by value, for its removal."""

    def __init__(self, callback: Callable[[Any], object], request: Request[object]) -> None:
        self.callback = callback
        self.request = request

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DoneCallback) and self.callback == other.callback

    def __call__(self, future: Future[None]) -> None:
        self.callback(self.request)


def add_done_callback(
    request: Request[object],
    worker: Worker | None,
    callback: Callable[[Any], object],
    context: Context | None,
) -> None:
    """Implements Request.add_done_callback. worker is None if the operation has completed."""
    if worker:
        future = attach_worker(worker).get_future(request)
        future.add_done_callback(DoneCallback(callback, request), context=context)
    else:
        require_running_loop().call_soon(callback, request, context=context)


def remove_done_callback(
    request: Request[object], worker: Worker, callback: Callable[[Any], object]
) -> int:
    attachment = worker._attachment
    future = attachment.futures.get(request) if attachment else None
    return future.remove_done_callback(DoneCallback(callback, request)) if future else 0


def get_result(request: Request[T]) -> T:
    if not request.done():
        from asyncio import InvalidStateError  # not at import time: see get_running_loop

        raise InvalidStateError("the operation is still pending; await it, or call wait()")
    return request.wait()


def get_exception(request: Request[object]) -> Error | None:
    try:
        get_result(request)
    except Error as error:
        return error
    return None


def run_if_coroutine(worker: Worker, result: object) -> None:
    """Start a task for result, the return value of a handler, if result is a coroutine."""
    if isinstance(result, CoroutineType):
        attachment = worker._attachment
        if not attachment or not attachment.loop.is_running():
            attachment = attach_worker(worker)
        if get_ident() == attachment.thread:
            attachment.spawn_task(result)
        else:
            attachment.loop.call_soon_threadsafe(attachment.spawn_task, result)


async def enter_context(target: T, worker: Worker) -> T:
    attach_worker(worker)
    return target


async def exit_context(target: Worker | Listener) -> None:
    target.close()
