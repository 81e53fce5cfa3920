"""Kept-alive HTTP connections, each with a timeout on everything that it does."""

import base64
import http.client
import io
import socket
import ssl
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import SplitResult, unquote, urlsplit

from piton.errors import ChangedError, ConfigError
from piton.store.base import Counters
from piton.store.body import CHUNK, Body
from piton.store.cancel import Scope, current_scope
from piton.store.s3.address import is_loopback
from piton.store.s3.profile import variable
from piton.store.s3.tls import RecordReader, tls_context
from piton.store.s3.wire import Response, request_head
from piton.transfer.limits import usable_cores

NETWORK_ERRORS = (OSError, http.client.HTTPException)
_BUFFER = 32 * 1024
"""Takes in a small object together with its headers."""
_CONNECT_SECONDS = 10.0
_IDLE_SECONDS = 15.0
"""Below the time after which S3 closes an idle connection, or a NAT silently forgets one."""


class Pace:
    """Spaces out the chunks of all connections to a number of bytes per second."""

    def __init__(self, rate: int) -> None:
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()
        self.step = max(1024, min(CHUNK, rate // 64))
        """Small enough that each of many connections moves well within its timeout."""

    def wait(self, size: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - 0.05) + size / self._rate
            delay = self._free_at - now
        current_scope().sleep(delay)


class Pool:
    def __init__(
        self,
        counters: Counters,
        *,
        timeout: float,
        verify: bool | str,
        proxy: str | None,
        max_bytes_per_second: int | None,
    ) -> None:
        self.counters, self.timeout = counters, timeout
        self.pace = Pace(max_bytes_per_second) if max_bytes_per_second else None
        self.decrypting = threading.Semaphore(max(1, int(usable_cores() / 2)))
        self._verify, self._proxy = verify, proxy
        self._idle: dict[SplitResult, deque[Connection]] = {}
        self._tls_lock = threading.Lock()

    def __del__(self) -> None:
        for idle in self._idle.values():
            for connection in idle:
                connection.close()

    def take(self, origin: SplitResult) -> "Connection":
        idle = self._idle.setdefault(origin, deque())
        with suppress(IndexError):
            while time.monotonic() - (connection := idle.pop()).idle_since > _IDLE_SECONDS:
                connection.close()
            return connection
        return self._connect(origin)

    def give_back(self, connection: "Connection") -> None:
        connection.idle_since = time.monotonic()
        self._idle[connection.origin].append(connection)

    def drop_idle(self, origin: SplitResult) -> None:
        with suppress(IndexError):
            while True:
                self._idle[origin].pop().close()

    def _connect(self, origin: SplitResult) -> "Connection":
        proxy = _proxy_for(origin, self._proxy)
        peer = proxy.netloc.rpartition("@")[2] if proxy else origin.netloc
        timeout = min(self.timeout, _CONNECT_SECONDS)
        link: http.client.HTTPConnection
        if origin.scheme == "https":
            with self._tls_lock:
                context = tls_context(self._verify)
            link = http.client.HTTPSConnection(peer, timeout=timeout, context=context)
            if proxy:
                link.set_tunnel(origin.netloc, headers=_proxy_headers(proxy))
        else:
            link = http.client.HTTPConnection(peer, timeout=timeout)
        try:
            link.connect()
        except BaseException:
            link.close()
            raise
        link.sock.settimeout(self.timeout)
        return Connection(self, origin, link.sock, proxy if origin.scheme == "http" else None)


class Connection:
    """Carries one exchange at a time: `send`, then reads, then `release`."""

    def __init__(
        self, pool: Pool, origin: SplitResult, sock: socket.socket, proxy: SplitResult | None
    ) -> None:
        self.origin, self.idle_since = origin, 0.0
        # Not the pool itself: that cycle would keep the sockets of a dropped store open.
        self._counters, self._pace, self._pool = pool.counters, pool.pace, weakref.ref(pool)
        self._socket, self._proxy = sock, proxy
        raw: io.RawIOBase = (
            RecordReader(sock, pool.decrypting)
            if isinstance(sock, ssl.SSLSocket)
            else sock.makefile("rb", buffering=0)
        )
        self._stream = io.BufferedReader(raw, _BUFFER)
        self._scope: Scope | None = None
        self._response: Response | None = None
        self._reusable = False

    def send(
        self, method: str, target: str, headers: Mapping[str, str], body: Body | None, direct: bool
    ) -> Response:
        """With `direct`, the kernel may send a body straight from its file."""
        self._scope, self._reusable = current_scope(), True
        self._scope.watch(self._socket)
        self._counters.requests += 1
        if self._proxy:
            target = f"http://{self.origin.netloc}{target}"
            headers = {**headers, **_proxy_headers(self._proxy)}
        head = request_head(method, target, headers)
        try:
            if not body or not body.size:
                self._socket.sendall(head)
            elif direct and body.file and not self._pace and self.origin.scheme == "http":
                self._send_file(head, *body.file, body.size)
            else:
                self._send_chunks(head, body)
        except (ConnectionError, ssl.SSLEOFError):
            # A server that refuses a request hangs up on its body, and its reply says why.
            self._reusable = False
        self._response = Response(self._stream, method)
        return self._response

    def readinto(self, view: memoryview) -> int:
        assert self._response
        count = self._response.readinto(view[: self._pace.step] if self._pace else view)
        self._counters.bytes_received += count
        if self._pace:
            self._pace.wait(count)
        return count

    def release(self) -> None:
        if self._scope:
            self._scope.unwatch(self._socket)
        response, self._response, pool = self._response, None, self._pool()
        if pool and self._reusable and response and response.leaves_connection_usable:
            pool.give_back(self)
        else:
            self.close()

    def close(self) -> None:
        self._stream.close()
        self._socket.close()

    def _send_file(self, head: bytes, descriptor: int, offset: int, size: int) -> None:
        self._socket.sendall(head)
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            sent = self._socket.sendfile(file, offset, size)
        self._counters.bytes_sent += sent
        if sent < size:
            raise ChangedError("a file shrank while it was being sent")

    def _send_chunks(self, head: bytes, body: Body) -> None:
        # The timeout covers a whole sendall, so a large one would fail on a slow link.
        step = self._pace.step if self._pace else CHUNK
        for chunk in body.chunks():
            for start in range(0, len(chunk), step):
                piece = memoryview(chunk)[start : start + step]
                if self._pace:
                    self._pace.wait(len(piece))
                self._socket.sendall(head + piece if head else piece)
                self._counters.bytes_sent += len(piece)
                head = b""


def _proxy_for(origin: SplitResult, proxy: str | None) -> SplitResult | None:
    if not proxy and not is_loopback(origin.hostname or ""):
        proxy = variable(f"{origin.scheme}_proxy", f"{origin.scheme.upper()}_PROXY")
        if proxy:
            from urllib.request import proxy_bypass

            proxy = None if proxy_bypass(origin.netloc) else proxy
    if not proxy:
        return None
    url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if url.scheme != "http":
        raise ConfigError(f"the proxy must be an http:// URL, not {url.scheme}://")
    return url


def _proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return {"Proxy-Authorization": "Basic " + base64.b64encode(login).decode()}
