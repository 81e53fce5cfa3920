"""One pass over a directory: which files are due, in which order, and which are counted."""

import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import xxhash

from piton.config import Logs, Samples
from piton.errors import ChangedError, DiskError, PitonError, StoreError
from piton.store import CancelledError, Store
from piton.store.cancel import current_scope
from piton.transfer import Transfer
from piton_sidecar.disk.tree import Tree
from piton_sidecar.mirror import rules
from piton_sidecar.mirror.copy import Copy, Destination
from piton_sidecar.mirror.launch import Launch
from piton_sidecar.mirror.memory import Ledger, Note, recall
from piton_sidecar.mirror.rules import Step, Urgency
from piton_sidecar.mirror.source import Signature
from piton_sidecar.mirror.track import PIECE_SECONDS, Track, Visit

BATCH_FILES = 128
WORKERS = 8
PASS_SECONDS = 0.25
"""The least time between two passes that store something."""


class Mirror:
    """For one thread, except `pending_bytes`.

    `node` stays the same across attempts, and counts go by it. `origin` names this launch.
    While `should_yield` holds, no further file is begun.
    """

    def __init__(
        self,
        store: Store,
        settings: Samples | Logs,
        directory: Path,
        *,
        prefix: Literal["samples", "logs"],
        node: str,
        origin: str,
        work_dir: Path,
        should_yield: Callable[[], bool] = lambda: False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.pending_bytes = 0
        self._samples = settings if isinstance(settings, Samples) else Samples(path=settings.path)
        self._root = directory
        self._logs = prefix == "logs"
        self._should_yield = should_yield
        self._clock = clock
        self._launch = Launch(store, prefix, node, origin)
        self._to = Destination(store, Transfer(store), self._launch.wrote)
        identity = os.fsencode(f"{store.url}/{self._launch.node_prefix}\0{directory}")
        self._ledger = Ledger(work_dir / f"mirror-{xxhash.xxh3_64_hexdigest(identity)}.jsonl")
        self._created_ns = time.time_ns()
        self._tree: Tree | None = None
        self._tracks: dict[str, Track] = {}
        self._unsettled: set[str] = set()
        self._count = 0
        self._due = math.inf
        self._rest_until = self._notice_at = -math.inf

    def sync(self, tree: Tree, *, flush: bool = False, final: bool = False) -> float | None:
        """Store what is due, and give the seconds until a pass is wanted even with no change.

        With `flush`, every closed file and whole line is stored now. With `final`, so is all the
        rest, or this raises. After an error, call again: nothing is lost or stored twice.
        """
        news = tree is not self._tree
        put_off = news and not (flush or final) and self._clock() < self._notice_at
        if news and not put_off:
            self._notice(tree)
        now = self._clock()
        if flush or final or now >= max(self._due, self._rest_until):
            self._pass(now, "final" if final else "flush" if flush else "routine")
        due = min(max(self._due, self._rest_until), self._notice_at if put_off else math.inf)
        return None if due == math.inf else max(0.0, due - self._clock())

    def _notice(self, tree: Tree) -> None:
        if self._tree is None and not tree:
            return
        notes = self._resume(tree) if self._tree is None else None
        before, now = self._tree or {}, self._clock()
        for path in [path for path in self._tracks if path not in tree]:
            self._drop(path)
        for path, entry in tree.items():
            if before.get(path) == entry:
                continue
            if entry.kind != "file" or rules.is_temporary(path):
                self._drop(path)
            else:
                self._changed(path, Signature.of(entry), now, notes.get(path) if notes else None)
        if notes is not None:
            self._ledger.write(notes.items(), afresh=True)
        self._tree, self._notice_at = tree, now + rules.pause_between_listings(len(tree))
        self._take_stock()

    def _resume(self, tree: Tree) -> dict[str, Note]:
        self._launch.resume()
        past = recall(
            self._to.store,
            self._launch.node_prefix,
            tree,
            self._ledger.read(tree),
            before_ns=self._created_ns,
            limit=self._samples.max or 0,
        )
        self._count = past.count
        return past.notes

    def _changed(self, path: str, signature: Signature, now: float, note: Note | None) -> None:
        track = self._tracks.get(path)
        if track is None:
            track = self._tracks[path] = Track(signature, now, math.inf)
            track.grow_at = now + PIECE_SECONDS
            if note:
                track.key, track.done = note
        track.observe(signature, now)
        if track.done == signature and not (track.key and self._samples.delete_after_upload):
            return
        self._unsettled.add(path)
        if not rules.may_be_temporary(path):
            track.due = min(track.due, now + rules.SETTLE_SECONDS)

    def _pass(self, now: float, urgency: Urgency) -> None:
        urgent = urgency != "routine"
        paths = [path for path in self._unsettled if urgent or self._tracks[path].due <= now]
        paths.sort(key=rules.natural_order)
        paths.sort(key=lambda path: self._tracks[path].signature.mtime_ns)
        faults: list[PitonError] = []
        try:
            with ThreadPoolExecutor(WORKERS, thread_name_prefix="mirror") as pool:
                for start in range(0, len(paths), BATCH_FILES):
                    if not urgent and self._should_yield():
                        break
                    faults += self._visit(pool, paths[start : start + BATCH_FILES], urgency)
                    self._launch.announce()
            self._launch.announce()
        finally:
            self._take_stock()
            # Whatever went wrong, the next call looks again.
            self._due, due = now, self._due
        if faults:
            raise faults[0]
        self._due, self._rest_until = due, now + PASS_SECONDS

    def _visit(
        self, pool: ThreadPoolExecutor, paths: Sequence[str], urgency: Urgency
    ) -> list[PitonError]:
        """A fault of the store is raised. One file's fault is returned, and holds up no other."""
        store = self._to.store
        visits = [Visit(path, self._tracks[path], self._clock(), urgency) for path in paths]
        before = sum(visit.track.pending_bytes for visit in visits)
        try:
            _each(pool, visits, lambda visit: visit.inspect(store, self._root, logs=self._logs))
            for visit in visits:
                if visit.track.key is None and visit.step is not Step.WAIT and not visit.error:
                    self._admit(visit)
            _each(pool, visits, self._store_in_turn)
        finally:
            self._settle(visits)
        self.pending_bytes += sum(v.track.pending_bytes for v in visits if not v.gone) - before
        faults: list[PitonError] = []
        for visit in visits:
            if isinstance(visit.error, ChangedError) and urgency != "final":
                visit.track.due = self._clock() + rules.SETTLE_SECONDS
            elif isinstance(visit.error, PitonError):
                faults.append(visit.error)
            elif isinstance(visit.error, OSError):
                faults.append(_disk_error(self._root / visit.path, visit.error))
        return faults[:1]

    def _store_in_turn(self, visit: Visit) -> None:
        while self._should_yield():
            current_scope().sleep(0.05)
        visit.store(self._to, delete=self._samples.delete_after_upload)

    def _admit(self, visit: Visit) -> None:
        track, limit = visit.track, self._samples.max
        track.done = None
        if limit is not None and self._count >= limit:
            track.key = ""
            return
        chosen = (self._launch.seen + 1) % self._samples.every == 0
        track.key = self._launch.new_key(visit.path) if chosen else ""
        self._launch.seen += 1
        if track.key:
            track.copy = Copy(track.key)
            self._count += 1
            self._ledger.write([(visit.path, Note(track.key))])

    def _settle(self, visits: Sequence[Visit]) -> None:
        notes = []
        for visit in visits:
            visit.close()
            track = visit.track
            if visit.gone:
                self._drop(visit.path)
            elif track.done == track.signature and track.due == math.inf:
                self._unsettled.discard(visit.path)
                # Most files never change again. One that does is compared with the bucket.
                track.copy, track.done = None, track.signature
                notes.append((visit.path, Note(track.key or "", track.done)))
        if self._ledger.lines > 4 * len(self._tracks) + 10_000:
            kept = self._tracks.items()
            everything = ((p, Note(t.key, t.done)) for p, t in kept if t.key is not None)
            self._ledger.write(everything, afresh=True)
        elif notes:
            self._ledger.write(notes)

    def _drop(self, path: str) -> None:
        self._unsettled.discard(path)
        track = self._tracks.pop(path, None)
        if track and track.copy and not track.copy.claimed and track.copy.plain is None:
            self._count -= 1

    def _take_stock(self) -> None:
        tracks = [self._tracks[path] for path in self._unsettled]
        self.pending_bytes = sum(track.pending_bytes for track in tracks)
        self._due = min((track.due for track in tracks), default=math.inf)


def _each(pool: ThreadPoolExecutor, visits: Sequence[Visit], work: Callable[[Visit], None]) -> None:
    """Returns only when no thread is at work. After a fault of the store, nothing more is begun."""
    fatal: list[BaseException] = []
    scope = current_scope()

    def attempt(visit: Visit) -> None:
        if fatal or visit.error:
            return
        try:
            with scope.active():
                work(visit)
        except Exception as error:
            visit.error = error
            expected = isinstance(error, PitonError | OSError)
            if not expected or isinstance(error, StoreError | CancelledError):
                fatal.append(error)

    list(pool.map(attempt, visits))
    if fatal:
        raise fatal[0]


def _disk_error(path: Path, error: OSError) -> DiskError:
    return DiskError(
        f"cannot mirror {path}: {error.strerror}; run Piton as the trainer's user, or remove it"
    )
