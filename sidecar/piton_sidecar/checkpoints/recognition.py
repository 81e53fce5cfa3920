"""Finding out, with no ledger, which of the files on disk the run already has."""

from contextlib import suppress

from piton.errors import DamagedError, NotFoundError
from piton.run import Entry, FileRecord, load_files
from piton.run.names import escape
from piton.store import Transfer
from piton_sidecar.checkpoints.ledger import Held
from piton_sidecar.checkpoints.observer import Observer
from piton_sidecar.checkpoints.saves import mtimes


def recognise(observer: Observer, transfer: Transfer, entry: Entry) -> None:
    """Fills the observer's ledger, by the files' contents."""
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
