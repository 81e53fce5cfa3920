"""The bucket format: journal, lock, manifests, retention and restore. Not a public API."""

from piton.run.catalog import Catalog
from piton.run.entry import Checkpoint, Entry, Holder, SideFiles
from piton.run.journal import Journal
from piton.run.lock import Contender, Liveness
from piton.run.manifest import FileRecord
from piton.run.restore import fetch_files, newest_whole
from piton.run.writer import Writer

__all__ = [
    "Catalog",
    "Checkpoint",
    "Contender",
    "Entry",
    "FileRecord",
    "Holder",
    "Journal",
    "Liveness",
    "SideFiles",
    "Writer",
    "fetch_files",
    "newest_whole",
]
