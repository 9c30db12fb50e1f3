"""Tagged messages, streams, active messages and remote memory access, on any buffer.

Start with Worker. Each operation has two methods: ``send`` waits, and ``isend`` returns a Request
to wait for or to await.
"""

from ferrule._core import Endpoint, Listener, Memory, Message, RemoteMemory, Request, Worker
from ferrule._core import __version__ as __version__
from ferrule._errors import (
    CancelledError,
    ClosedError,
    Error,
    IncompleteError,
    InvalidError,
    OperationTimeoutError,
    PeerError,
    TruncatedError,
)

__all__ = [
    "CancelledError",
    "ClosedError",
    "Endpoint",
    "Error",
    "IncompleteError",
    "InvalidError",
    "Listener",
    "Memory",
    "Message",
    "OperationTimeoutError",
    "PeerError",
    "RemoteMemory",
    "Request",
    "TruncatedError",
    "Worker",
]
