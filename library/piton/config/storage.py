"""Where a run is stored."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from piton.config.base import Settings

BUCKET_PATTERN = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
ENDPOINT_PATTERN = r"^https?://(\[[0-9A-Fa-f:]+\]|[A-Za-z0-9._-]+)(:[0-9]{1,5})?/?$"


def clean_url(url: str) -> str:
    """An `s3://bucket/prefix` or a directory, without trailing slashes."""
    url = url.strip()
    if not url:
        raise ValueError("is empty; give s3://bucket/prefix or a directory")
    if not re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", url):
        return url.rstrip("/") or "/"
    if not url.startswith("s3://"):
        raise ValueError("must be s3://bucket/prefix or a directory; a server goes in the endpoint")
    bucket, _, prefix = url.removeprefix("s3://").rstrip("/").partition("/")
    if not re.fullmatch(BUCKET_PATTERN, bucket):
        raise ValueError("the bucket's name must be 3 to 63 of a-z, 0-9, '.' and '-'")
    if prefix and ({"", ".", ".."} & set(prefix.split("/")) or not prefix.isprintable()):
        raise ValueError("the prefix must have no empty, '.' or '..' part and no control character")
    return url.rstrip("/")


Url = Annotated[str, Field(max_length=512), AfterValidator(clean_url)]


class Storage(Settings):
    """The bucket and prefix that hold the run."""

    url: Url
    """s3://bucket/prefix. It is the run's identity: a job with the same URL resumes the run."""

    endpoint: str | None = Field(None, max_length=300, pattern=ENDPOINT_PATTERN)
    """The S3 server, such as http://minio:9000. Omit it for AWS."""

    region: str | None = Field(None, max_length=64, pattern=r"^[A-Za-z0-9_-]+$")
    """The bucket's region."""

    addressing: Literal["auto", "path", "virtual"] = "auto"
    """Whether the bucket's name goes in the path or the host. auto: the host on AWS only."""

    kms_key_id: str | None = Field(None, max_length=2048, pattern=r"^[!-~]+$")
    """Encrypt every object with this KMS key (SSE-KMS)."""

    allow_unfenced: bool = False
    """Accept a store without put-if-absent. A paused old writer can then damage the run."""

    max_bytes_per_second: int | None = Field(None, ge=64 * 1024)
    """Cap each pod's traffic with S3, to leave the network to the trainer. Omit it for no cap."""
