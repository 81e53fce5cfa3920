"""Finding and deleting what no restore can reach."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import xxhash

from piton.errors import DamagedError, NotFoundError
from piton.run.entry import MAX_RECORD_BYTES, Entry, Record, decode
from piton.run.names import epoch_of
from piton.store import Store
from piton.transfer import Upload

AREAS = ("checkpoints/", "files/", "manifests/")
_SMALLEST_PART = 5 << 20


class _Intent(Record):
    keys: tuple[str, ...]


def note_uploads(store: Store, owner_id: str, uploads: Sequence[Upload]) -> None:
    """MinIO cannot list multipart uploads by prefix, so their keys are written down first."""
    keys = tuple(each.key for each in uploads if each.path.lstat().st_size > _SMALLEST_PART)
    if keys:
        data = _Intent(keys=keys).encode()
        store.put(f"manifests/{owner_id}/uploads-{xxhash.xxh3_64_hexdigest(data)}.json", data)


def orphans(store: Store, entry: Entry, *, below_epoch: int) -> set[str]:
    """Ids of earlier epochs that `entry` does not name. No later entry can name them again."""
    names = {name.rstrip("/") for area in AREAS for name in store.children(area)}
    return {name for name in names if 0 < (epoch_of(name) or 0) < below_epoch} - entry.ids()


def delete_id(store: Store, owner_id: str) -> None:
    """Manifests go last: they hold the keys of unfinished uploads, should this be cut short."""
    folders = tuple(f"{area}{owner_id}/" for area in AREAS[:2])
    manifests = [info.key for info in store.list(f"manifests/{owner_id}/")]
    store.abort_uploads(key for key in _intents(store, manifests) if key.startswith(folders))
    store.delete([info.key for folder in folders for info in store.list(folder)])
    store.delete(manifests)


def _intents(store: Store, keys: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for key in keys:
        if "/uploads-" in key:
            with suppress(NotFoundError, DamagedError):
                found.update(decode(_Intent, store.get(key, limit=MAX_RECORD_BYTES), key).keys)
    return found


def delete_old_generations(store: Store, entry: Entry) -> None:
    """The nodes' messages of generations that began before this one."""
    current = int(entry.generation.partition("-")[0])
    for folder in list(store.children("nodes/")):
        epoch = folder.partition("-")[0]
        if len(epoch) >= 6 and epoch.isdecimal() and int(epoch) < current:
            store.delete([info.key for info in store.list(f"nodes/{folder}")])
