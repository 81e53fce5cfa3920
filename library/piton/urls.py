"""The places that users name: `s3://` URLs and local paths. It needs only the standard library."""

import os
import re

from piton.errors import ConfigError

Location = str | os.PathLike[str]

BUCKET_PATTERN = r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]"
"""Google Cloud Storage allows the most: underscores, and 222 characters."""
ENDPOINT_PATTERN = r"^https?://(\[[0-9A-Fa-f:]+\]|[A-Za-z0-9._-]+)(:[0-9]{1,5})?/?$"

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:/")


def clean_url(url: str) -> str:
    """An `s3://bucket/prefix` or a directory, without trailing slashes. Raises ValueError."""
    url = url.strip()
    if not url:
        raise ValueError("is empty; give s3://bucket/prefix or a directory")
    if not _SCHEME.match(url):
        return url.rstrip("/") or "/"
    if not url.startswith("s3://"):
        raise ValueError(f"must be s3://bucket/prefix or a directory; {_scheme_remedy(url)}")
    bucket, _, prefix = url.removeprefix("s3://").rstrip("/").partition("/")
    if not re.fullmatch(BUCKET_PATTERN, bucket):
        raise ValueError("the bucket's name must be 3 to 222 of a-z, 0-9, '.', '_' and '-'")
    if prefix and ({"", ".", ".."} & set(prefix.split("/")) or not prefix.isprintable()):
        raise ValueError("the prefix must have no empty, '.' or '..' part and no control character")
    return url.rstrip("/")


def store_url(location: Location) -> str:
    """As `clean_url`, but it raises ConfigError."""
    try:
        return clean_url(os.fspath(location))
    except ValueError as error:
        raise ConfigError(f"the store's URL: {error}") from None


def split_url(url: str) -> tuple[str, str]:
    """`s3://bucket/a//b` gives `bucket` and `a//b`."""
    if not (isinstance(url, str) and re.match("s3://[^/]", url)):
        raise ConfigError(f"{url!r} is not of the form s3://bucket/key; {_scheme_remedy(str(url))}")
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def absolute(location: Location) -> str:
    """An `s3://` URL as it is, or a path made absolute. A trailing slash stays."""
    text = os.fspath(location).strip()
    if re.match("s3://[^/]", text):
        return text
    if not text or _SCHEME.match(text) or text.startswith("pipe:"):
        raise ConfigError(
            f"cannot read {text!r}, which is neither s3://bucket/key nor a local path; "
            + _scheme_remedy(text)
        )
    return os.path.abspath(os.path.expanduser(text)).rstrip("/") + "/" * text.endswith("/")


def _scheme_remedy(url: str) -> str:
    if url.startswith(("gs://", "gcs://")):
        return (
            "for Google Cloud Storage, write s3:// in place of gs://, "
            "set the endpoint to https://storage.googleapis.com, and use an HMAC key"
        )
    return "write s3:// before the bucket's name, and give the server as the endpoint"
