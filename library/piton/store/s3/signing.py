"""The headers of Signature Version 4. libcurl computes the signature itself."""

import re
import time
from datetime import UTC, datetime
from urllib.parse import urlsplit

from piton.store.http.session import Signer
from piton.store.s3.credentials import Credentials

GOOGLE_IF_ABSENT = "x-goog-if-generation-match"

_UNSIGNED = "UNSIGNED-PAYLOAD"
_EMPTY_SHA256 = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
_NEEDS_NO_ESCAPE = re.compile(r"[A-Za-z0-9._~-]+")


def sign(
    method: str,
    url: str,
    headers: dict[str, str],
    *,
    has_body: bool,
    credentials: Credentials,
    region: str,
    now: float,
) -> tuple[dict[str, str], Signer | None]:
    """The headers to send, and what libcurl signs them with, unless they are signed already."""
    headers = headers | {
        "x-amz-content-sha256": _UNSIGNED if has_body else _EMPTY_SHA256,
        "x-amz-date": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now)),
    }
    if credentials.session_token:
        headers["x-amz-security-token"] = credentials.session_token
    scope = f"aws:amz:{region}:s3"
    if GOOGLE_IF_ABSENT in headers:
        headers, scope = _in_googles_names(headers), f"goog:goog:{region}:storage"
    elif not _NEEDS_NO_ESCAPE.fullmatch(credentials.access_key):
        return _signed_by_minio(method, url, headers, credentials, region, now), None
    return headers, Signer(scope, credentials.access_key, credentials.secret_key.encode())


def _in_googles_names(headers: dict[str, str]) -> dict[str, str]:
    """Google Cloud Storage refuses a request that has both x-amz and x-goog headers."""
    renamed = {re.sub("^x-amz-", "x-goog-", name): value for name, value in headers.items()}
    if checksum := renamed.pop("x-goog-checksum-crc32c", None):
        renamed["x-goog-hash"] = f"crc32c={checksum}"
    return renamed


def _signed_by_minio(
    method: str,
    url: str,
    headers: dict[str, str],
    credentials: Credentials,
    region: str,
    now: float,
) -> dict[str, str]:
    """libcurl would percent-encode an access key such as `tenant:user`, which no store expects."""
    from minio.credentials.credentials import Credentials as Keys
    from minio.signer import sign_v4_s3

    parts = urlsplit(url)
    signed = sign_v4_s3(
        method=method,
        url=parts,
        region=region,
        headers={"host": parts.netloc, **headers},
        credentials=Keys(credentials.access_key, credentials.secret_key),
        content_sha256=headers["x-amz-content-sha256"],
        date=datetime.fromtimestamp(int(now), UTC),
    )
    return headers | {"authorization": str(signed["Authorization"])}
