"""HTTP/1.1 messages on a socket.

http.client reads headers with the email package, which nearly doubles the cost of a small object.
"""

import re
from collections.abc import Mapping
from http.client import BadStatusLine, HTTPException, RemoteDisconnected
from io import BufferedReader, RawIOBase

from piton.errors import ConfigError

_MAX_LINE = 64 * 1024
_MAX_HEADERS = 200
_STATUS = re.compile(rb"HTTP/1\.([01]) (\d{3})\b")
_CHUNK_SIZE = re.compile(rb"[0-9A-Fa-f]{1,16}")


def request_head(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    if lines.count("\n") != len(headers) or lines.count("\r") != len(headers):
        raise ConfigError("a header of a request to the store has a line break in it")
    return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode()


class Response:
    """Raises HTTPException if it is malformed or cut short."""

    def __init__(self, stream: "BufferedReader[RawIOBase]", method: str) -> None:
        self._stream = stream
        self.status = 100
        while self.status < 200:
            line = stream.readline(_MAX_LINE)
            if not (status := _STATUS.match(line)):
                raise BadStatusLine("not HTTP") if line else RemoteDisconnected("connection closed")
            self.status, self.headers = int(status[2]), self._fields()
            self._keeps_alive = status[1] == b"1"
        self._keeps_alive &= self.headers.get("connection", "").lower() != "close"
        self._chunked = "chunked" in self.headers.get("transfer-encoding", "").lower()
        length = self.headers.get("content-length", "")
        self._left: int | None = None
        """Of the body or the current chunk. None if the body ends with the connection."""
        if method == "HEAD" or self.status in (204, 304):
            self._left, self._chunked = 0, False
        elif self._chunked:
            self._left = 0
        elif length.isdecimal():
            self._left = int(length)

    @property
    def finished(self) -> bool:
        return self._left == 0 and not self._chunked

    @property
    def leaves_connection_usable(self) -> bool:
        return self._keeps_alive and self.finished

    def readinto(self, view: memoryview) -> int:
        if self._chunked and not self._left:
            self._next_chunk()
        if self._left is None:
            return self._stream.readinto(view)
        if not self._left:
            return 0
        count = self._stream.readinto(view[: self._left])
        if not count:
            raise HTTPException("the reply was cut short")
        self._left -= count
        if self._chunked and not self._left:
            self._line()
        return count

    def _next_chunk(self) -> None:
        if not (size := _CHUNK_SIZE.match(self._line())):
            raise HTTPException("the reply has a malformed chunk")
        self._left = int(size[0], 16)
        if not self._left:
            self._fields()
            self._chunked = False

    def _fields(self) -> dict[str, str]:
        head, end, _ = self._stream.peek().partition(b"\r\n\r\n")
        lines = head.decode("latin-1").split("\r\n")
        # Nearly always all the lines are here, and one read of them costs a third as much.
        if end and lines[0] and len(lines) == head.count(b"\n") + 1 < _MAX_HEADERS:
            self._stream.read(len(head) + len(end))
            pairs = [line.partition(":") for line in lines]
            return {name.lower(): value.strip() for name, _, value in pairs}
        fields: dict[str, str] = {}
        for _ in range(_MAX_HEADERS):
            name, colon, value = self._line().decode("latin-1").partition(":")
            if not colon and not name.strip():
                return fields
            fields[name.lower()] = value.strip()
        raise HTTPException(f"the reply has more than {_MAX_HEADERS} headers")

    def _line(self) -> bytes:
        line = self._stream.readline(_MAX_LINE)
        if not line.endswith(b"\n"):
            raise HTTPException("the reply was cut short")
        return line
