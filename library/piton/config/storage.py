"""Where a run is stored."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from piton.config.base import Settings
from piton.urls import BUCKET_PATTERN as BUCKET_PATTERN  # The operator may import only settings.
from piton.urls import ENDPOINT_PATTERN, clean_url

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
