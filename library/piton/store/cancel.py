"""Ending store calls from another thread, even those that wait on a silent server."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from piton.errors import PitonError


class CancelledError(PitonError):
    """A call was cancelled. A write that was on its way may still land."""

    reason = "Cancelled"


class Scope:
    """Store calls made inside `with scope.active()` end soon after `scope.cancel()`.

    It takes no lock, so a signal handler may cancel it.
    """

    def __init__(self, *parents: "Scope") -> None:
        self._lineage: list[Scope] = [self, *(old for parent in parents for old in parent._lineage)]
        self._cancelled = False
        self._sockets: set[socket.socket] = set()

    def cancel(self) -> None:
        self._cancelled = True
        for sock in self._sockets.copy():
            with suppress(OSError):
                # SSLSocket's own shutdown drops the TLS state under the thread that is using it.
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def check(self) -> None:
        for scope in self._lineage:
            if scope._cancelled:
                raise CancelledError("the transfer was cancelled")

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.check()
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))
            self.check()

    def watch(self, sock: socket.socket) -> None:
        for scope in self._lineage:
            scope._sockets.add(sock)
        self.check()

    def unwatch(self, sock: socket.socket) -> None:
        for scope in self._lineage:
            scope._sockets.discard(sock)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Scope] = ContextVar("scope")


def current_scope() -> Scope:
    return _current.get(None) or Scope()
