"""A connection that drops a client which keeps us waiting too long."""

import errno
import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from cas import limits

# The kernel calls a socket writable only when much of its buffer is free. Trying this often shows slower progress too.
_TRY_AGAIN_SECONDS = 2.0
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER with no time to linger: unsent bytes are thrown away.


class ClientSocket(socket.socket):
    """`recv` and `sendall` block as usual, but for a limited time. Only time spent waiting for the client counts."""

    def __init__(self, accepted: socket.socket) -> None:
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        super().setblocking(False)
        self.expect_headers()

    def expect_headers(self) -> None:
        """A request's headers get a fixed time, however they trickle in."""
        self._seconds_left: float = limits.HEADER_SECONDS
        self._bytes_due: int | None = None
        self._while_waiting: Callable[[], AbstractContextManager[None]] = nullcontext

    def expect_transfer(self, while_waiting: Callable[[], AbstractContextManager[None]]) -> None:
        """A body and its reply may take any time, as long as they keep moving. Each wait is inside `while_waiting`."""
        self._while_waiting = while_waiting
        self._renew()

    def setblocking(self, flag: bool, /) -> None:
        """Ignored. The socket stays non-blocking underneath, which is how we know when the client keeps us waiting."""

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        while True:
            try:
                received = super().recv(size, flags)
            except BlockingIOError:
                self._wait(select.POLLIN)
            else:
                self._count(len(received))
                return received

    def sendall(self, content: Any, flags: int = 0, /) -> None:
        rest = memoryview(content)
        while rest:
            try:
                sent = self.send(rest, flags)
            except BlockingIOError:
                self._wait(select.POLLOUT)
            else:
                self._count(sent)
                rest = rest[sent:]

    def _renew(self) -> None:
        self._seconds_left, self._bytes_due = limits.STALL_SECONDS, limits.STALL_BYTES

    def _count(self, moved: int) -> None:
        if self._bytes_due is not None:
            self._bytes_due -= moved
            if self._bytes_due <= 0:
                self._renew()

    def _wait(self, event: int) -> None:
        if self._seconds_left <= 0:
            self.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self.shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError(errno.ECONNRESET, "The client stalled")  # gunicorn logs no traceback for this.
        poller = select.poll()
        poller.register(self, event)
        with self._while_waiting():
            start = time.monotonic()
            poller.poll(1000 * min(self._seconds_left, _TRY_AGAIN_SECONDS))
            self._seconds_left -= time.monotonic() - start
