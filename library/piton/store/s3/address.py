"""Where a bucket's requests go."""

import ipaddress
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal
from urllib.parse import SplitResult, quote, urlsplit

from piton.config.storage import ENDPOINT_PATTERN
from piton.errors import ConfigError

Addressing = Literal["auto", "path", "virtual"]
REGION = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True)
class Address:
    bucket: str
    region: str
    endpoint: str | None
    """None for AWS, whose host depends on the region."""
    addressing: Addressing = "auto"

    def __post_init__(self) -> None:
        # The values stay out of the messages: an endpoint may have a password typed into it.
        if not REGION.fullmatch(self.region):
            raise ConfigError("the region must be a name such as us-east-1")
        if self.endpoint is not None and not _is_server(self.endpoint):
            raise ConfigError(
                "the endpoint must be http://host[:port] or https://host[:port], with no path"
            )

    @cached_property
    def server(self) -> SplitResult:
        domain = "amazonaws.com.cn" if self.region.startswith("cn-") else "amazonaws.com"
        url = urlsplit(self.endpoint or f"https://s3.{self.region}.{domain}")
        netloc = url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")
        return SplitResult(url.scheme, netloc, "", "", "")

    @cached_property
    def virtual(self) -> bool:
        if self.addressing != "auto":
            return self.addressing == "virtual"
        # A dot in the bucket's name would not match AWS's wildcard certificate.
        on_aws = re.fullmatch(r"s3[.-].*amazonaws\.com(\.cn)?", self.server.netloc)
        return bool(on_aws) and "." not in self.bucket

    @cached_property
    def origin(self) -> SplitResult:
        host = f"{self.bucket}.{self.server.netloc}" if self.virtual else self.server.netloc
        return self.server._replace(netloc=host)

    def path(self, key: str) -> str:
        if self.virtual:
            return "/" + quote(key)
        return f"/{self.bucket}/{quote(key)}" if key else f"/{self.bucket}"


def _is_server(url: str) -> bool:
    try:
        return bool(re.match(ENDPOINT_PATTERN, url)) and urlsplit(url).port != 0
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
