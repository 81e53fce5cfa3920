"""What the bucket can tell an observer: how saves have looked, and which files it has."""

from contextlib import suppress

from piton.errors import DamagedError, NotFoundError
from piton.run import Entry, FileRecord, load_files
from piton.run.manifest import load_manifest
from piton.run.names import escape, unescape
from piton.store import Store
from piton.transfer import Transfer
from piton_sidecar.checkpoints.ledger import Held
from piton_sidecar.checkpoints.observer import HISTORY, Observer
from piton_sidecar.checkpoints.saves import mtimes
from piton_sidecar.layouts.model import Shape


def load_history(store: Store, entry: Entry) -> list[Shape]:
    shapes = []
    for checkpoint in entry.checkpoints[-HISTORY:]:
        with suppress(NotFoundError, DamagedError):
            shapes.append(tuple(map(unescape, load_manifest(store, checkpoint).shape)))
    return shapes


def recognise(observer: Observer, transfer: Transfer, entry: Entry) -> None:
    """Fills the observer's history, and its ledger by the files' contents."""
    if not (entry.checkpoints or entry.files):
        return
    observer.history = load_history(transfer.store, entry)
    view, ledger = observer.look(), observer.ledger

    def is_same(file: FileRecord) -> bool:
        local = view.tree.get(file.path)
        if local is None or local.kind != file.kind:
            return False
        return not file.content or transfer.matches(observer.root / file.path, file.content)

    by_name = {each.name: each for each in entry.checkpoints}
    for save in view.saves:
        stored = by_name.get(escape(save.name))
        with suppress(NotFoundError, DamagedError):
            files = load_files(transfer.store, stored) if stored else []
            own = [file for file in files if not file.pointer]
            if stored and own and all(map(is_same, own)):
                entries = {file.path: view.tree[file.path] for file in own}
                ledger.units[save.name] = Held(entries, stored.id, pointers=[*save.unit.pointers])
                if stored == entry.newest:
                    ledger.newest_name, ledger.newest_ns = save.name, max(mtimes(view.tree))
    with suppress(NotFoundError, DamagedError):
        files = load_files(transfer.store, entry.files) if entry.files else []
        ledger.loose = {f.path: view.tree[f.path] for f in files if not f.target and is_same(f)}
    observer.ledger_changed()
