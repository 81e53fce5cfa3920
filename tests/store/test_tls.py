"""Reading many TLS records at a time, from a real peer on a socket pair."""

import random
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from piton.store.s3.tls import RecordReader, tls_context

DATA = random.Random(0).randbytes(40_000)


@pytest.fixture
def ends(secure_minio):
    keys = secure_minio.directory / "certs"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(keys / "public.crt", keys / "private.key")
    near, far = socket.socketpair()
    near.settimeout(60)
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(context.wrap_socket, far, server_side=True)
        trust = tls_context(secure_minio.ca_bundle)
        with (
            trust.wrap_socket(near, server_hostname="127.0.0.1") as client,
            accepted.result() as server,
        ):
            yield client, server


def read(reader, size=2**20):
    view = memoryview(bytearray(size))
    return view[: reader.readinto(view)].tobytes()


def test_a_read_gives_all_that_has_arrived_and_waits_for_no_more(ends):
    client, server = ends
    turns = threading.Semaphore()
    reader = RecordReader(client, turns)
    for _ in range(2):
        server.sendall(DATA)
        assert read(reader) == DATA
    assert client.gettimeout() == 60
    assert turns.acquire(blocking=False)


def test_a_read_stops_at_the_end_of_its_buffer_and_at_the_end_of_the_stream(ends):
    client, server = ends
    server.sendall(DATA * 2)
    server.shutdown(socket.SHUT_WR)
    reader = RecordReader(client, threading.Semaphore())
    pieces = [read(reader, 70_000) for _ in range(3)]
    assert [len(piece) for piece in pieces] == [70_000, 10_000, 0]
    assert b"".join(pieces) == DATA * 2


def test_a_silent_peer_is_waited_for_outside_a_turn(ends):
    client, _ = ends
    client.settimeout(0.01)
    with pytest.raises(TimeoutError):
        read(RecordReader(client, threading.Semaphore(0)))
