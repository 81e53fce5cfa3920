"""The bucket format: journal, lock, manifests, retention and restore. Not a public API."""

from piton.run.entry import Checkpoint, Entry, Holder, LooseFiles
from piton.run.journal import Journal
from piton.run.lock import Contender, Liveness
from piton.run.manifest import FileRecord, load_files
from piton.run.restore import fetch_files, newest_whole
from piton.run.writer import Writer

__all__ = [
    "Checkpoint",
    "Contender",
    "Entry",
    "FileRecord",
    "Holder",
    "Journal",
    "Liveness",
    "LooseFiles",
    "Writer",
    "fetch_files",
    "load_files",
    "newest_whole",
]
