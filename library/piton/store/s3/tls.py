"""Whom to trust over TLS, and reading its records cheaply."""

import io
import os
import ssl
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from piton.errors import ConfigError

_WORTH_A_TURN = 64 * 1024


class RecordReader(io.RawIOBase):
    """Reads all the records that have arrived in one of a few `turns`.

    Python gives up its lock for each record of 16 KiB. With every stream doing so at once, handing
    that lock over costs a quarter of a download's CPU.
    """

    def __init__(self, sock: ssl.SSLSocket, turns: threading.Semaphore) -> None:
        self._socket, self._turns = sock, turns

    def readable(self) -> bool:
        return True

    def readinto(self, view: Any) -> int:
        sock = self._socket
        count = filled = sock.recv_into(view)
        if len(view) < _WORTH_A_TURN:
            return filled
        timeout = sock.gettimeout()
        sock.setblocking(False)  # A turn must never wait for the network.
        try:
            with self._turns, suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
                while count and filled < len(view):
                    count = sock.recv_into(view[filled:])
                    filled += count
        finally:
            sock.settimeout(timeout)
        return filled


def tls_context(verify: bool | str) -> ssl.SSLContext:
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
