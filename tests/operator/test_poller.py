"""Whatever listens on a sidecar's port may answer anything."""

import asyncio
import gzip

import aiohttp
import pytest

from piton_operator.runtime import poller

OK = b"HTTP/1.1 200 OK\r\n"


def ask(answer, endless=b""):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        while endless and not writer.is_closing():
            writer.write(endless)
            await asyncio.sleep(0.001)
        writer.close()

    async def main():
        server = await asyncio.start_server(serve, "127.0.0.1")
        async with server, aiohttp.ClientSession() as session:
            return await poller.fetch_status(session, *server.sockets[0].getsockname())

    return asyncio.run(main())


def test_field_of_a_later_release_is_ignored():
    assert ask(OK + b'\r\n{"phase": "Running", "novelty": 1}').phase == "Running"


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"not http",
        OK + b"\r\n\xff\xfe",
        OK + b"\r\n" + b"[" * 100_000,
        OK + b'\r\n{"phase": "Succeeded"}',
        OK + b'\r\n{"pendingSeconds": NaN}',
        OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(b"{}" + b" " * 10**7),
        b"HTTP/1.1 302 Found\r\nLocation: /status\r\n\r\n{}",
    ],
    ids=lambda answer: ascii(answer[:40]),
)
def test_malformed_answer_is_refused(answer):
    with pytest.raises(poller.BadAnswerError):
        ask(answer)


def test_endless_answer_is_cut_off_by_size(monkeypatch):
    monkeypatch.setattr(poller, "TIMEOUT_SECONDS", 120)
    with pytest.raises(poller.BadAnswerError, match="oversized"):
        ask(OK + b"\r\n", endless=b" " * 65536)


def test_trickling_answer_is_cut_off_by_time(monkeypatch):
    monkeypatch.setattr(poller, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(poller.BadAnswerError, match="does not answer"):
        ask(OK + b"\r\n", endless=b" ")
