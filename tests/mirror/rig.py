"""A mirror on a clock that the test moves."""

import struct
from collections import Counter

import google_crc32c

from piton.config import Logs, Samples
from piton.run.streams import list_streams, read_stream
from piton_sidecar.disk.tree import scan
from piton_sidecar.mirror import Mirror


class Rig:
    def __init__(self, store, volume, prefix="samples", node="node-0", hooks=None, **options):
        self.store, self.prefix, self.now = store, prefix, 0.0
        self.directory = volume / "out"
        self.directory.mkdir(parents=True, exist_ok=True)
        kind = Samples if prefix == "samples" else Logs
        self.mirror = Mirror(
            store,
            kind(path=str(self.directory), **options),
            self.directory,
            prefix=prefix,
            node=node,
            origin="abc",
            work_dir=volume / "work",
            clock=lambda: self.now,
            **hooks or {},
        )

    def write(self, name, data):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def open(self, name):
        return (self.directory / name).open("ab", buffering=0)

    def sync(self, **options):
        return self.mirror.sync(scan(self.directory), **options)

    def wait(self, seconds=2):
        """Pass the time as the engine would: with a pass whenever the mirror asks for one."""
        end, tree = self.now + seconds, scan(self.directory)
        while (delay := self.mirror.sync(tree)) is not None and self.now + delay <= end:
            self.now += delay + 0.001
        self.now = max(self.now, end)

    def streams(self):
        return list_streams(self.store, self.prefix)

    def contents(self):
        """Each stream's path and bytes, oldest first."""
        return [(s.path, b"".join(read_stream(self.store, s))) for s in self.streams()]

    def objects(self):
        keys = (info.key for info in self.store.list(f"{self.prefix}/"))
        return [key for key in keys if "/.heads/" not in key]

    def plain(self):
        return {s.path: self.store.get(s.key) for s in self.streams() if s.whole}


class Spy:
    """A store that counts calls, and lets a test act before or after one."""

    def __init__(self, store):
        self._store = store
        self.calls, self.sent = Counter(), 0
        self.before = self.after = lambda method, key: None

    def __getattr__(self, name):
        value = getattr(self._store, name)
        if not callable(value):
            return value

        def call(*args, **options):
            self.calls[name] += 1
            key = args[0] if args else None
            self.before(name, key)
            if name == "put" and "/.heads/" not in key:
                self.sent += len(args[1])
            result = value(*args, **options)
            self.after(name, key)
            return result

        return call


def event_record(data):
    def masked(value):
        crc = google_crc32c.value(value)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    length = struct.pack("<Q", len(data))
    return length + masked(length) + data + masked(data)
