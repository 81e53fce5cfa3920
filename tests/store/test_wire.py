import io
from http.client import HTTPException

import pytest

from piton.errors import ConfigError
from piton.store.s3.wire import Response, request_head

SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello"
CHUNKED = (
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"2;name=value\r\nhe\r\n3\r\nllo\r\n0\r\nTrailer: x\r\n\r\n"
)


@pytest.fixture(params=[1, 4096], ids=["byte by byte", "at once"])
def arriving(request):
    return lambda data: io.BufferedReader(io.BytesIO(data), request.param)


def read(stream, method="GET"):
    response, body, view = Response(stream, method), b"", memoryview(bytearray(2))
    while count := response.readinto(view):
        body += view[:count]
    return body, response.leaves_connection_usable


def test_each_reply_ends_exactly_where_the_next_begins(arriving):
    stream = arriving(SIZED + CHUNKED + SIZED.removesuffix(b"hello") + SIZED)
    bodies = [read(stream, method) for method in ("GET", "GET", "HEAD", "GET")]
    assert bodies == [(b"hello", True), (b"hello", True), (b"", True), (b"hello", True)]


@pytest.mark.parametrize("reply", [SIZED, CHUNKED])
def test_a_reply_that_is_cut_at_any_byte_is_an_error(arriving, reply):
    for end in range(len(reply)):
        with pytest.raises(HTTPException):
            read(arriving(reply[:end]))


@pytest.mark.parametrize("header", [b"Connection: close\r\nContent-Length: 5", b"Server: x"])
def test_a_connection_that_the_server_will_close_is_not_kept(arriving, header):
    assert read(arriving(b"HTTP/1.1 200 OK\r\n%s\r\n\r\nhello" % header)) == (b"hello", False)


@pytest.mark.parametrize(
    "rest", [b"a: b\r\n" * 1000, b"a" * 100_000 + b"\r\n"], ids=["many", "long"]
)
def test_endless_headers_are_refused(arriving, rest):
    with pytest.raises(HTTPException):
        read(arriving(b"HTTP/1.1 200 OK\r\n" + rest + b"\r\n"))


def test_a_value_cannot_add_a_header():
    with pytest.raises(ConfigError):
        request_head("GET", "/", {"if-match": "x\r\nrange: bytes=0-0"})
