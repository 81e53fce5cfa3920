"""Objects in S3 or in a directory, and parallel, verified transfer of files."""

from piton.store.base import Counters, Multipart, ObjectInfo, Store
from piton.store.body import Body
from piton.store.cancel import CancelledError, Scope
from piton.store.content import Content, Download, Stored, Upload
from piton.store.directory import DirectoryStore
from piton.store.fence import check_put_if_absent
from piton.store.location import open_store
from piton.store.s3.credentials import Credentials
from piton.store.s3.store import S3Store
from piton.store.transfer import Transfer

__all__ = [
    "Body",
    "CancelledError",
    "Content",
    "Counters",
    "Credentials",
    "DirectoryStore",
    "Download",
    "Multipart",
    "ObjectInfo",
    "S3Store",
    "Scope",
    "Store",
    "Stored",
    "Transfer",
    "Upload",
    "check_put_if_absent",
    "open_store",
]
