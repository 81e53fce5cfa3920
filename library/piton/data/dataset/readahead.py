"""Objects as files whose next blocks are already on their way, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from piton.data.dataset.sources import Blob
from piton.errors import ConfigError

MIB = 1 << 20
Fetch = Callable[[Blob, int, int], bytes]
"""Gives exactly `length` bytes of a blob from `start`, or raises."""

_UNPLANNED_READ = 64 << 10
_REQUESTS_PER_THREAD = 4


@dataclass(frozen=True, slots=True)
class Limits:
    memory: int = 32 * MIB
    """No request is made ahead of need while this many bytes are held or on their way."""
    block: int = 4 * MIB
    threads: int = 16


class ReadAhead:
    """Yields a file for each (blob, first offset). A file is good until the next is taken."""

    def __init__(self, fetch: Fetch, spans: Iterable[tuple[Blob, int]], limits: Limits) -> None:
        self.fetch, self.limits = fetch, limits
        self._spans = iter(spans)
        self._files: deque[BlobFile] = deque()
        self._held = self._requests = 0
        self._pool = ThreadPoolExecutor(limits.threads, thread_name_prefix="piton-read")
        self._pid = os.getpid()

    def __enter__(self) -> "ReadAhead":
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._pid:  # A forked copy has the pool's locks but not its threads.
            self._pool.shutdown(wait=False, cancel_futures=True)

    def __iter__(self) -> Iterator["BlobFile"]:
        while self._files or self._open_next():
            file = self._files[0]
            self.top_up()
            yield file
            self.drop(file, file.blob.size)
            self._files.popleft()

    def _open_next(self) -> bool:
        span = next(self._spans, None)
        if span is not None:
            self._files.append(BlobFile(self, *span))
        return span is not None

    def top_up(self) -> None:
        if os.getpid() != self._pid:
            raise ConfigError("a dataset's iterator crossed a fork; call iter() in the new process")
        most = self.limits.threads * _REQUESTS_PER_THREAD
        while self._held < self.limits.memory and self._requests < most:
            file = self._files[-1]
            if file.requested < file.blob.size:
                start = file.requested
                length = min(self.limits.block, file.blob.size - start)
                file.blocks[start] = self._pool.submit(self.fetch, file.blob, start, length)
                file.requested += length
                self._held += length
                self._requests += 1
            elif len(self._files) >= most or not self._open_next():
                return

    def drop(self, file: "BlobFile", end: int) -> None:
        """Give up the blocks of `file` that start before `end`, requested or not."""
        for start in [start for start in file.blocks if start < end]:
            file.blocks.pop(start).cancel()
            self._held -= min(self.limits.block, file.blob.size - start)
            self._requests -= 1
        file.requested = max(file.requested, end)


class BlobFile:
    """A seekable binary file. Not an io class: their layers would copy every byte again."""

    def __init__(self, ahead: ReadAhead, blob: Blob, start: int) -> None:
        self.blob = blob
        self.blocks: dict[int, Future[bytes]] = {}
        self.requested = start - start % ahead.limits.block
        self.in_order = True
        """While true, a read gives up the blocks before it."""
        self._ahead = ahead
        self._position = start
        self._buffer, self._base = b"", 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self.blob.size if whence == os.SEEK_END else self._position
        if offset < 0:
            raise OSError("seek before the start")
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        at = self._position - self._base
        if 0 <= at <= at + size <= len(self._buffer):
            self._position += size
            return self._buffer[at : at + size]
        end = self.blob.size if size < 0 else min(self.blob.size, self._position + size)
        parts = []
        while (wanted := end - self._position) > 0:
            if not 0 <= self._position - self._base < len(self._buffer):
                self._load(wanted)
            at = self._position - self._base
            parts.append(self._buffer[at : at + wanted])
            self._position += len(parts[-1])
        return b"".join(parts)

    def _load(self, wanted: int) -> None:
        ahead, size = self._ahead, self.blob.size
        start = self._position - self._position % ahead.limits.block
        if self.in_order and start:
            ahead.drop(self, start)
            ahead.top_up()
        if start in self.blocks:
            self._buffer, self._base = self.blocks[start].result(), start
        else:
            # Near the end this takes in the whole tail, where a zip's reader hops about.
            start = min(self._position, max(0, size - _UNPLANNED_READ))
            length = min(max(wanted, _UNPLANNED_READ), size - start)
            self._buffer, self._base = ahead.fetch(self.blob, start, length), start
