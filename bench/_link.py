"""A link like the one to S3: a round trip of 20 ms, and 80 MB/s for each connection.

The first byte after each change of direction waits half a round trip, and a new connection a whole
one. Bytes are spliced in the kernel, so the link takes little CPU from what it measures.
"""

import fcntl
import os
import socket
import socketserver
import threading
import time
from contextlib import suppress

ROUND_TRIP = 0.020
BYTES_PER_SECOND = 80e6
_STEP = 256 * 1024

LINKS = {"tls": "TLS", "slow": "slow link, TLS", "plain": "no TLS"}
"""The ways to the server, and their names in the tables."""


class Link(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target, self.bytes = server.port, {"up": 0, "down": 0}
        self.endpoint = f"{server.endpoint.rpartition(':')[0]}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        time.sleep(ROUND_TRIP)
        self.direction = None
        with socket.create_connection(("127.0.0.1", self.server.target)) as server:
            for sock in (server, self.request):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self.carry, args=(server, self.request, "down"))
            back.start()
            self.carry(self.request, server, "up")
            back.join()

    def carry(self, source, target, direction):
        outlet, inlet = os.pipe()
        with suppress(PermissionError):  # Past the user's allowance for pipes.
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _STEP)
        due = 0.0
        with suppress(OSError):
            while count := os.splice(source.fileno(), inlet, _STEP):
                now = time.monotonic()
                if self.direction != direction:
                    self.direction, due = direction, now + ROUND_TRIP / 2
                # A sleep that overran is made up for, as a real link's buffers would do.
                due = max(due, now - ROUND_TRIP) + count / BYTES_PER_SECOND
                time.sleep(max(0, due - now))
                self.server.bytes[direction] += count
                while count:
                    count -= os.splice(outlet, target.fileno(), count)
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)
        os.close(outlet)
        os.close(inlet)
