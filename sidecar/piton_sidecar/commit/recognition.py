"""Finding out which of a directory's files a run has already."""

from collections.abc import Iterable
from contextlib import suppress

from piton.errors import DamagedError, NotFoundError
from piton.run import Catalog, Checkpoint, Entry, FileRecord, Writer
from piton.run.catalog import Listing
from piton.run.entry import FIXED_NAME
from piton.run.names import unescape
from piton.transfer import Transfer
from piton_sidecar.commit.directory import WatchedDirectory
from piton_sidecar.commit.volume import VolumeState
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts.baseline import Baseline
from piton_sidecar.layouts.candidates import Candidate
from piton_sidecar.layouts.history import History


def base_of(catalog: Catalog, entry: Entry, checkpoint: Checkpoint | None) -> Listing:
    """The files that the next commit can refer to. If their manifest is damaged, there are none."""
    snapshot = checkpoint or entry.files
    with suppress(NotFoundError, DamagedError):
        return catalog.listing(snapshot, entry) if snapshot else Listing()
    return Listing()


def recognise(
    directory: WatchedDirectory,
    writer: Writer,
    volume: VolumeState,
    *,
    nodes: int = 1,
    by_content: Transfer | None = None,
) -> None:
    """Fill the directory's index, and have its timeline continue the run.

    On a volume that continues the run, size and mtime suffice. Any other is compared `by_content`,
    with the earlier checkpoints too.
    """
    entry, catalog, newest = writer.entry, writer.catalog, writer.entry.newest
    tree, listing = directory.watcher.tree(fresh=True), base_of(catalog, entry, newest)
    _index(directory, tree, [*listing.own.values(), *listing.side().values()], by_content)
    stems = {path.partition(".")[0] for path in tree} if by_content else set()
    for other in reversed(entry.checkpoints[:-1]):
        on_disk = other.name != FIXED_NAME and unescape(other.name).partition(".")[0] in stems
        if on_disk or (newest and other.id in newest.needs):
            with suppress(NotFoundError, DamagedError):
                _index(directory, tree, catalog.own(other).values(), by_content)
    head = None
    if newest:
        needs = tuple(unescape(each.name) for each in map(entry.find, newest.needs) if each)
        files = _as_on_disk(directory, tree, listing)
        head = Candidate(unescape(newest.name), files, None, newest.step, newest.metrics, needs)
    elif volume.init:
        name, paths = volume.init
        files = {p: tree[p] for p in paths if p in tree and volume.is_foreign(p, tree[p])}
        head = Candidate(name, files) if files else None
    pushed = by_content is not None
    baseline = Baseline(head, newest.id if newest else None, directory.index.has, backfills=pushed)
    directory.restart(baseline, History.decode(listing.top.shape), nodes=nodes, any_files=pushed)


def _index(
    directory: WatchedDirectory,
    tree: Tree,
    files: Iterable[FileRecord],
    by_content: Transfer | None,
) -> None:
    for file in files:
        stat = tree.get(file.path)
        if stat and _is_same_link(stat, file):
            directory.index.add(stat, file)
        if not (stat and file.content and stat.kind == "file" and stat.size == file.size):
            continue
        if by_content is None:
            same = stat.mtime_ns == file.mtime_ns
        else:
            known = directory.index.has(file.path, stat)
            same = not known and by_content.matches(directory.root / file.path, file.content)
        if same:
            directory.index.add(stat, file)


def _is_same_link(stat: FileStat, file: FileRecord) -> bool:
    """An absolute target is stored as a relative one, and then only the time shows it."""
    same = stat.mtime_ns == file.mtime_ns or stat.target == file.target
    return same and stat.kind == "link" == file.kind


def _as_on_disk(directory: WatchedDirectory, tree: Tree, listing: Listing) -> Tree:
    """The newest checkpoint's own files. One that is not here gets a version that no file has."""
    found = {}
    for path, file in listing.own.items():
        stat = tree.get(path)
        if file.kind == "dir" or file.node:
            continue
        if stat and directory.index.has(path, stat):
            found[path] = stat
        else:
            absent = FileStat(file.kind, file.size, file.mtime_ns, file.mode)
            found[path] = absent._replace(target=file.target)
            directory.index.add(found[path], file)
    return found
