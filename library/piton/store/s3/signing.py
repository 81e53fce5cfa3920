"""AWS Signature Version 4.

minio has a signer, but importing it takes a third of the start-up, and it derives its key anew for
each request. The tests hold this one to minio's output.
"""

import hashlib
import hmac
import time
from collections.abc import Mapping
from functools import lru_cache

from piton.store.s3.credentials import Credentials

UNSIGNED = "UNSIGNED-PAYLOAD"
EMPTY = hashlib.sha256().hexdigest()


def signed(
    method: str,
    target: str,
    headers: Mapping[str, str],
    *,
    payload: str,
    credentials: Credentials,
    region: str,
    now: float,
) -> dict[str, str]:
    """`headers`, whose names are in lower case, and those that sign them. `target` is escaped."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    result = {**headers, "x-amz-content-sha256": payload, "x-amz-date": stamp}
    if credentials.session_token:
        result["x-amz-security-token"] = credentials.session_token
    path, _, query = target.partition("?")
    query = "&".join(sorted(query.split("&"), key=lambda pair: pair.partition("=")))
    names = sorted(result)
    lines = "".join([f"{name}:{' '.join(result[name].split())}\n" for name in names])
    listed, scope = ";".join(names), f"{stamp[:8]}/{region}/s3/aws4_request"
    request = f"{method}\n{path}\n{query}\n{lines}\n{listed}\n{payload}"
    digest = hashlib.sha256(request.encode()).hexdigest()
    signature = _signer(credentials.secret_key, scope).copy()
    signature.update(f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{digest}".encode())
    result["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
        f"SignedHeaders={listed}, Signature={signature.hexdigest()}"
    )
    return result


@lru_cache(16)
def _signer(secret: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
