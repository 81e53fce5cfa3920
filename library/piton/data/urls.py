"""The places that users name."""

import os

from piton.errors import ConfigError

Location = str | os.PathLike[str]


def split_url(url: str) -> tuple[str, str]:
    """`s3://bucket/a//b` gives `bucket` and `a//b`."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    if not (url.startswith("s3://") and bucket):
        raise ConfigError(f"{url!r} is not of the form s3://bucket/key")
    return bucket, key
