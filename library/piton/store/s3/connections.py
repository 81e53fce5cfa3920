"""Kept-alive HTTP connections, each with a timeout on everything that it does."""

import base64
import http.client
import os
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from urllib.parse import SplitResult, unquote, urlsplit

from piton.errors import ChangedError, ConfigError
from piton.store.base import Counters
from piton.store.body import CHUNK, Body
from piton.store.cancel import current_scope
from piton.store.s3.address import is_loopback
from piton.store.s3.profile import variable

NETWORK_ERRORS = (OSError, http.client.HTTPException)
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
        self._verify, self._proxy = verify, proxy
        self._idle: dict[SplitResult, deque[Connection]] = {}
        self._tls_lock = threading.Lock()

    def __del__(self) -> None:
        for idle in self._idle.values():
            for connection in idle:
                connection.http.close()

    def take(self, origin: SplitResult) -> "Connection":
        idle = self._idle.setdefault(origin, deque())
        with suppress(IndexError):
            while time.monotonic() - (connection := idle.pop()).idle_since > _IDLE_SECONDS:
                connection.http.close()
            return connection
        return self._connect(origin)

    def give_back(self, connection: "Connection") -> None:
        connection.idle_since = time.monotonic()
        self._idle[connection.origin].append(connection)

    def drop_idle(self, origin: SplitResult) -> None:
        with suppress(IndexError):
            while True:
                self._idle[origin].pop().http.close()

    def _connect(self, origin: SplitResult) -> "Connection":
        proxy = _proxy_for(origin, self._proxy)
        peer = proxy.netloc.rpartition("@")[2] if proxy else origin.netloc
        timeout = min(self.timeout, _CONNECT_SECONDS)
        link: http.client.HTTPConnection
        if origin.scheme == "https":
            with self._tls_lock:
                context = _tls_context(self._verify)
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
        return Connection(self, origin, link, proxy if origin.scheme == "http" else None)


class Connection:
    """Carries one exchange at a time: `send`, then reads, then `release`."""

    def __init__(
        self,
        pool: Pool,
        origin: SplitResult,
        link: http.client.HTTPConnection,
        proxy: SplitResult | None,
    ) -> None:
        self.origin, self.http, self.idle_since = origin, link, 0.0
        self._pool, self._proxy = pool, proxy
        self._socket: socket.socket = link.sock
        self._scope = current_scope()
        self._response: http.client.HTTPResponse | None = None
        self._reusable = False

    def send(
        self, method: str, target: str, headers: Mapping[str, str], body: Body | None, direct: bool
    ) -> http.client.HTTPResponse:
        """With `direct`, the kernel may send a body straight from its file."""
        self._scope, self._response, self._reusable = current_scope(), None, True
        self._scope.watch(self._socket)
        self._pool.counters.requests += 1
        if self._proxy:
            target = f"http://{self.origin.netloc}{target}"
            headers = {**headers, **_proxy_headers(self._proxy)}
        self.http.putrequest(method, target, skip_host=True)
        for name, value in headers.items():
            self.http.putheader(name, value)
        try:
            self.http.endheaders()
            if body:
                self._send_body(body, direct)
        except (ConnectionError, ssl.SSLEOFError):
            # A server that refuses a request hangs up on its body, and its reply says why.
            self._reusable = False
        self._response = self.http.getresponse()
        return self._response

    def readinto(self, view: memoryview) -> int:
        assert self._response
        pace = self._pool.pace
        count = self._response.readinto(view[: pace.step] if pace else view)
        if not count and self._response.length:
            raise http.client.IncompleteRead(b"", self._response.length)
        self._pool.counters.bytes_received += count
        if pace:
            pace.wait(count)
        return count

    def release(self) -> None:
        self._scope.unwatch(self._socket)
        response, self._response = self._response, None
        finished = response and (response.length == 0 or (response.chunked and response.isclosed()))
        if response:
            response.close()
        if finished and self._reusable and self.http.sock:
            self._pool.give_back(self)
        else:
            self.http.close()

    def _send_body(self, body: Body, direct: bool) -> None:
        pace, counters = self._pool.pace, self._pool.counters
        if direct and body.file and not pace and self.origin.scheme == "http":
            descriptor, offset = body.file
            with open(descriptor, "rb", buffering=0, closefd=False) as file:
                sent = self._socket.sendfile(file, offset, body.size)
            counters.bytes_sent += sent
            if sent < body.size:
                raise ChangedError("a file shrank while it was being sent")
            return
        # The timeout covers a whole sendall, so a large one would fail on a slow link.
        step = pace.step if pace else CHUNK
        for chunk in body.chunks():
            for start in range(0, len(chunk), step):
                piece = memoryview(chunk)[start : start + step]
                if pace:
                    pace.wait(len(piece))
                self._socket.sendall(piece)
                counters.bytes_sent += len(piece)


def _tls_context(verify: bool | str) -> ssl.SSLContext:
    if not isinstance(verify, str):
        return _load_tls_context(verify, 0)
    try:
        return _load_tls_context(verify, os.stat(verify).st_mtime_ns)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load the CA bundle {verify}: {error}; give a PEM file") from None


@cache
def _load_tls_context(verify: bool | str, version: int) -> ssl.SSLContext:
    """`version` makes a rotated bundle load again."""
    if isinstance(verify, str):
        return ssl.create_default_context(cafile=verify)
    context = ssl.create_default_context()
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif not context.get_ca_certs():
        import certifi  # A slim image may have no certificates of its own.

        context.load_verify_locations(certifi.where())
    return context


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
