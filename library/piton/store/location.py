"""From a URL, or a job's settings, to a store."""

import os
from typing import TYPE_CHECKING

from piton.store.base import Store
from piton.store.directory import DirectoryStore
from piton.store.s3.store import S3Store
from piton.urls import Location, store_url

if TYPE_CHECKING:  # The settings need pydantic, which takes longer to import than all the rest.
    from piton.config import Storage


def open_store(location: "Location | Storage") -> Store:
    """`s3://bucket[/prefix]` or a directory. It makes no request."""
    url = store_url(location if isinstance(location, str | os.PathLike) else location.url)
    if not url.startswith("s3://"):
        return DirectoryStore(os.path.expanduser(url))
    if isinstance(location, str | os.PathLike):
        return S3Store(url)
    return S3Store(
        url,
        endpoint=location.endpoint,
        region=location.region,
        addressing=location.addressing,
        kms_key_id=location.kms_key_id,
        max_bytes_per_second=location.max_bytes_per_second,
    )
