"""The exceptions for the library's status codes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ferrule._core import Request


class Error(Exception):
    """An operation failed.

    ``status`` is the library's status code. ``length`` is the size of a truncated message, or the
    number of bytes that a stream read had stored when it failed.
    """

    def __init__(self, message: str, status: int = 0, length: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.length = length


class PeerError(Error, ConnectionError):
    """The peer has closed or failed, is unreachable, or has rejected the connection."""


class TruncatedError(Error):
    """A message was longer than its buffer, and has been dropped."""


class CancelledError(Error):
    """The operation was cancelled, or its endpoint or listener was closed."""


class OperationTimeoutError(Error, TimeoutError):
    """The timeout of a blocking call expired.

    ``request`` is None if the operation was cancelled, and otherwise its pending Request.
    """

    request: Request[Any] | None = None


class IncompleteError(Error):
    """A receive timed out and cannot be cancelled. ``request`` returns its result.

    This is not a TimeoutError, because a retry of the call would skip the message.
    """

    request: Request[Any]


class ClosedError(Error):
    """The worker or another object is closed, or was created before a fork."""


class InvalidError(Error, ValueError):
    """The library rejected a setting, an address, a key or an access."""
