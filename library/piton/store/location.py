"""From a URL, or a job's settings, to a store."""

import os

from piton.config.storage import Storage, clean_url
from piton.errors import ConfigError
from piton.store.base import Store
from piton.store.directory import DirectoryStore
from piton.store.s3.store import S3Store


def open_store(location: str | os.PathLike[str] | Storage) -> Store:
    """`s3://bucket[/prefix]` or a directory. It makes no request."""
    storage = location if isinstance(location, Storage) else None
    try:
        url = clean_url(location.url if isinstance(location, Storage) else os.fspath(location))
    except ValueError as error:
        raise ConfigError(f"the store's URL: {error}") from None
    if not url.startswith("s3://"):
        return DirectoryStore(os.path.expanduser(url))
    if storage is None:
        return S3Store(url)
    return S3Store(
        url,
        endpoint=storage.endpoint,
        region=storage.region,
        addressing=storage.addressing,
        kms_key_id=storage.kms_key_id,
        max_bytes_per_second=storage.max_bytes_per_second,
    )
