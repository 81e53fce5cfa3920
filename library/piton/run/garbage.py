"""Finding and deleting what no restore can reach."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import xxhash

from piton.errors import DamagedError, NotFoundError
from piton.run.catalog import Catalog
from piton.run.entry import MAX_RECORD_BYTES, Entry, Record, decode
from piton.run.names import epoch_of, id_in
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


def orphans(catalog: Catalog, entry: Entry, *, below_epoch: int) -> set[str]:
    """Keys of earlier epochs that `entry` does not name. No later entry can name them again."""
    store, listed = catalog.store, {each.id for each in entry.checkpoints}
    folders = [
        f"{area}{name}"
        for area in AREAS
        for name in store.children(area)
        if 0 < (epoch_of(name.rstrip("/")) or 0) < below_epoch and name.rstrip("/") not in listed
    ]
    return catalog.unreferenced(
        entry, (info.key for folder in folders for info in store.list(folder))
    )


def keys_of(store: Store, owner_id: str) -> list[str]:
    return [info.key for area in AREAS for info in store.list(f"{area}{owner_id}/")]


def delete(store: Store, keys: Collection[str]) -> None:
    """Manifests go last: they hold the keys of unfinished uploads, should this be cut short."""
    manifests = sorted(key for key in keys if key.startswith("manifests/"))
    store.abort_uploads(sorted(_intents(store, manifests)))
    store.delete(sorted(key for key in keys if not key.startswith("manifests/")))
    store.delete(manifests)


def _intents(store: Store, keys: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for key in keys:
        if "/uploads-" in key:
            with suppress(NotFoundError, DamagedError):
                noted = decode(_Intent, store.get(key, limit=MAX_RECORD_BYTES), key).keys
                folders = tuple(f"{area}{id_in(key)}/" for area in AREAS[:2])
                found.update(each for each in noted if each.startswith(folders))
    return found


def delete_old_generations(store: Store, entry: Entry) -> None:
    """The nodes' messages of generations that began before this one."""
    current = int(entry.generation.partition("-")[0])
    for folder in list(store.children("nodes/")):
        epoch = folder.partition("-")[0]
        if len(epoch) >= 6 and epoch.isdecimal() and int(epoch) < current:
            store.delete([info.key for info in store.list(f"nodes/{folder}")])
