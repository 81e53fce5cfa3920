"""Runs in a pod: a TCP relay to the host in its argument, which /tmp/link slows or cuts.

That file holds "up", "down", "hang", or the bytes a second that may flow to the store.
"""

import asyncio
import socket
import sys
from contextlib import suppress
from pathlib import Path

PORT = 9000
CONTROL = Path("/tmp/link")


class Relay:
    def __init__(self):
        self.mode = "up"
        self.writers = set()
        self.wire = asyncio.Lock()

    async def copy(self, reader, writer, *, to_store):
        with suppress(OSError):
            while data := await reader.read(65536):
                while self.mode == "hang":
                    await asyncio.sleep(0.1)
                if to_store and self.mode.isdigit():
                    seconds = len(data) / int(self.mode)
                    async with self.wire:
                        await asyncio.sleep(seconds)
                writer.write(data)
                await writer.drain()
        writer.close()

    async def connect(self, client_reader, client_writer):
        store_reader, store_writer = await asyncio.open_connection(sys.argv[1], PORT)
        self.writers |= {client_writer, store_writer}
        await asyncio.gather(
            self.copy(client_reader, store_writer, to_store=True),
            self.copy(store_reader, client_writer, to_store=False),
        )
        self.writers -= {client_writer, store_writer}

    async def serve(self):
        server = None
        while True:
            if CONTROL.exists():
                self.mode = CONTROL.read_text().strip() or self.mode
            if self.mode == "down" and server:
                server.close()
                server = None
                for writer in self.writers:
                    writer.transport.abort()
            elif self.mode != "down" and not server:
                server = await asyncio.start_server(self.connect, "0.0.0.0", PORT)
                # A large buffer would swallow an upload at once, and then look like silence.
                server.sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
            CONTROL.with_suffix(".applied").write_text(self.mode)
            await asyncio.sleep(0.2)


if __name__ == "__main__":
    asyncio.run(Relay().serve())
