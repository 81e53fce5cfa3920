"""One local file on its way to the bucket."""

import math
from dataclasses import dataclass
from pathlib import Path

from piton.errors import ChangedError
from piton.store import Store
from piton_sidecar.disk.writers import is_open_for_writing
from piton_sidecar.layouts.checks import flaw
from piton_sidecar.mirror import rules
from piton_sidecar.mirror.copy import Copy, Destination
from piton_sidecar.mirror.rules import Facts, Step, Urgency
from piton_sidecar.mirror.source import Signature, Source

PIECE_SECONDS = 1.0
"""The least time between two pieces of a file."""
_SNIFF_BYTES = 1024
_DOCUMENT_BYTES = 1 << 20
_IMAGE_ENDINGS = {b"\x89PNG": b"IEND\xaeB`\x82", b"\xff\xd8\xff": b"\xff\xd9"}


@dataclass(slots=True)
class Track:
    signature: Signature
    changed_at: float
    """When the signature was first seen, by the monotonic clock."""
    due: float
    key: str | None = None
    """None until the file is counted, and empty if it is left out."""
    copy: Copy | None = None
    """None while only the key is known: it is from an earlier launch, or the file was done."""
    done: Signature | None = None
    grow_at: float = 0.0

    @property
    def pending_bytes(self) -> int:
        if self.key == "" or self.done == self.signature:
            return 0
        return max(0, self.signature.size - (self.copy.stored if self.copy else 0))

    def observe(self, signature: Signature, now: float) -> None:
        if signature != self.signature:
            self.signature, self.changed_at = signature, now


class Visit:
    """One look at a file: `inspect`, then the mirror counts it if it is new, then `store`."""

    def __init__(self, path: str, track: Track, now: float, urgency: Urgency) -> None:
        self.path = path
        self.track = track
        self.step = Step.WAIT
        self.source: Source | None = None
        self.gone = False
        self.error: Exception | None = None
        self._now = now
        self._urgency = urgency
        self._final = urgency == "final"
        self._facts = Facts(None, None, complete=False, quiet=0.0, grows=False)
        self._boundary = 0

    def inspect(self, store: Store, root: Path, *, logs: bool) -> None:
        track = self.track
        source = self.source = Source.open(root, self.path)
        if source is None:
            self.gone = True
            return
        track.observe(source.signature, self._now)
        first_bytes = source.read(0, min(source.size, _SNIFF_BYTES))
        framing = rules.framing_of(self.path, first_bytes, logs=logs)
        if track.done != source.signature:
            self._forget_if_rewritten(store, source, framing)
        self._facts = self._gather(source, framing, logs=logs)
        step = rules.next_step(self._facts, self._urgency)
        if step is Step.GROW:
            stored = track.copy.stored if track.copy else 0
            early = self._urgency == "routine" and self._now < track.grow_at
            if early or self._boundary <= stored:
                step = Step.WAIT
        finishing = step is Step.FINISH and track.done != source.signature
        if finishing and track.copy and not track.copy.continues_in(source, thorough=True):
            track.key = track.copy = None
        self.step = step

    def store(self, to: Destination, *, delete: bool) -> None:
        source, track = self.source, self.track
        if source is None:
            return
        if track.key == "":
            track.done = source.signature
        elif track.copy and track.done != source.signature:
            self._send(to, source, track.copy, delete=delete)
        if track.done != source.signature:
            track.due = self._next_look()
        elif delete and track.key:
            self._delete(source)
        else:
            track.due = math.inf

    def close(self) -> None:
        if self.source:
            self.source.close()

    def _forget_if_rewritten(
        self, store: Store, source: Source, framing: rules.Framing | None
    ) -> None:
        track = self.track
        if track.key == "":
            old = track.done
            same = framing and old and old.inode == source.signature.inode
            if not (same and old and old.size < source.size):
                track.key = None
            return
        if track.key and track.copy is None:
            track.copy = Copy.inherit(store, track.key, source)
        elif track.copy and not track.copy.continues_in(source, thorough=False):
            track.copy = None
        copy = track.copy
        if copy is None or (not framing and copy.plain not in (None, source.size)):
            track.key = track.copy = None

    def _gather(self, source: Source, framing: rules.Framing | None, *, logs: bool) -> Facts:
        copy = self.track.copy
        writing = is_open_for_writing(source.path)
        quiet = self._now - self.track.changed_at
        if framing is None:
            complete = not (writing or flaw(source.path) or _is_cut_image(source))
            return Facts(None, writing, complete, quiet, grows=False)
        document = self.path.endswith(".json") and source.size <= _DOCUMENT_BYTES
        if document and not writing and flaw(source.path):
            return Facts(None, writing, complete=False, quiet=quiet, grows=False)
        self._boundary = source.last_boundary(framing, copy.boundary if copy else 0, source.size)
        last_byte = source.read(max(0, source.size - 1), source.size)
        complete = 0 < self._boundary == source.size or rules.ends_well(self.path, last_byte)
        return Facts(framing, writing, complete, quiet, grows=logs or bool(copy and copy.stored))

    def _send(self, to: Destination, source: Source, copy: Copy, *, delete: bool) -> None:
        framing = self._facts.framing
        if self.step is Step.GROW:
            copy.grow(to, source, framing, self._boundary)
            self.track.grow_at = self._now + PIECE_SECONDS
        elif self.step is Step.SALVAGE:
            copy.grow(to, source, framing, source.size)
        elif self.step is Step.FINISH:
            # A plain object is replaced once at most, when the file will not grow again. Sending
            # it after each pause would cost the square of its size.
            if copy.plain in (None, source.size) or self._final or delete:
                self._finish(to, source, copy)
            else:
                copy.grow(to, source, framing, source.size)
        if copy.stored >= self._boundary:
            copy.boundary = self._boundary

    def _finish(self, to: Destination, source: Source, copy: Copy) -> None:
        if self._facts.framing and copy.stored and not copy.fits_one_request(source):
            # The last lines first: the whole may take longer than a dying pod has.
            copy.grow(to, source, self._facts.framing, source.size)
        try:
            copy.finish(to, source, self._facts.framing)
        except ChangedError:
            if not (self._final and self._facts.framing and copy.crc is not None):
                raise
            # A log that outlives the trainer never holds still.
            copy.grow(to, source, self._facts.framing, source.size)
        else:
            self.track.done = source.signature

    def _delete(self, source: Source) -> None:
        wait = 0.0 if self._final else rules.delete_after(self._facts) - self._facts.quiet
        self.gone = wait <= 0 and source.delete()
        self.track.due = self._now + max(wait, rules.SETTLE_SECONDS)

    def _next_look(self) -> float:
        facts, track = self._facts, self.track
        if self.step is Step.FINISH:
            return math.inf
        needed = rules.patience(facts)
        # A close changes nothing in a listing, so an open file is asked again, ever less often.
        wait = min(max(1.0, facts.quiet / 4), 5.0) if facts.writing else math.inf
        if needed is not None:
            wait = needed - facts.quiet
        if self._boundary > (track.copy.stored if track.copy else 0):
            wait = min(wait, track.grow_at - self._now)
        return self._now + wait


def _is_cut_image(source: Source) -> bool:
    head = source.read(0, min(source.size, 4))
    tail = source.read(max(0, source.size - _SNIFF_BYTES), source.size)
    return any(head.startswith(start) and end not in tail for start, end in _IMAGE_ENDINGS.items())
