"""Deleting a run. One entry empties it first, so no cut can leave a damaged or an older run."""

from collections.abc import Callable

from piton.run import garbage
from piton.run.journal import entry_key
from piton.run.names import epoch_of, id_in
from piton.run.writer import LOCK_KEY, Writer

_BATCH = 1000


def empty(writer: Writer, is_ours: Callable[[str], bool]) -> tuple[int, str | None]:
    """Delete all but the newest entry. Gives the bytes freed, and a key that is not the run's."""
    writer.attempts = ()
    writer.commit((), unconfirmed=None, files=None)
    store, newest = writer.store, entry_key(writer.entry.sequence)
    size, foreign = 0, None
    keys: list[str] = []
    for info in store.list():
        if not is_ours(info.key) or _only_looks_ours(info.key, writer.entry.epoch):
            foreign = foreign or info.key
        elif info.key not in (newest, LOCK_KEY):
            size += info.size
            keys.append(info.key)
    # The old entries go last: their numbers fence any earlier writer that is only paused.
    keys.sort(key=lambda key: (key.startswith("journal/"), key.startswith("manifests/")))
    for start in range(0, len(keys), _BATCH):
        writer.beat()  # It raises if another has taken the run.
        garbage.delete(store, keys[start : start + _BATCH])
    return size, foreign


def _only_looks_ours(key: str, epoch: int) -> bool:
    """Such as checkpoints/20260301-103000/, which a sync loop stored before the run was adopted."""
    return key.startswith(garbage.AREAS) and not 0 < (epoch_of(id_in(key)) or 0) <= epoch


def remove_journal(writer: Writer) -> None:
    """Only after `empty`, and once the heartbeat has stopped."""
    writer.beat()
    writer.store.delete([LOCK_KEY])
    writer.store.delete([entry_key(writer.entry.sequence)])
