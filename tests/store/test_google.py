"""Google Cloud Storage, as a stand-in: MinIO behind a proxy that applies Google's rules."""

import base64
import hashlib
import hmac
import pickle
import re
import subprocess
import sys
from functools import reduce

import pytest

from piton.config import Storage
from piton.data import Dataset
from piton.errors import AlreadyExistsError, ConfigError, UnavailableError, UnfencedStoreError
from piton.store import check_put_if_absent, open_store
from piton.store.body import crc32c
from tests.store.files import write

CONDITION = "x-goog-if-generation-match"


def has(request, start):
    return any(name.startswith(start) for name in request.headers)


def is_signed_for_google(request, secret):
    headers = request.headers
    pattern = r"GOOG4-HMAC-SHA256 Credential=[^/]+/(\S+), SignedHeaders=(\S+), Signature=(\S+)"
    scope, names, signature = re.fullmatch(pattern, headers["authorization"]).groups()
    lines = [f"{name}:{headers[name]}" for name in names.split(";")]
    text = [request.method, request.target, "", *lines, "", names, headers["x-goog-content-sha256"]]
    digest = hashlib.sha256("\n".join(text).encode()).hexdigest()
    steps = [*scope.split("/"), f"GOOG4-HMAC-SHA256\n{headers['x-goog-date']}\n{scope}\n{digest}"]
    expected = reduce(
        lambda key, step: hmac.digest(key, step.encode(), "sha256"),
        steps,
        f"GOOG4{secret}".encode(),
    )
    return scope.endswith("/storage/goog4_request") and signature == expected.hex()


@pytest.fixture
def google(minio, proxy):
    def is_wrong(request):
        checksum = base64.b64encode(crc32c(request.body).to_bytes(4)).decode()
        return has(request, "x-goog-") and (
            has(request, "x-amz-")
            or not is_signed_for_google(request, minio.secret_key)
            or request.headers["x-goog-hash"] != f"crc32c={checksum}"
        )

    def translate(request):
        ours = {name: request.headers.pop(name) for name in list(request.headers) if "goog" in name}
        request.headers |= {"if-none-match": "*"} if ours[CONDITION] == "0" else {}
        request.headers |= {f"x-amz-{n}": ours[f"x-goog-{n}"] for n in ("date", "content-sha256")}
        proxy.sign(request)

    proxy.answer(400, "ExcessHeaderValues", when=is_wrong)
    proxy.strip("If-None-Match")  # noqa: B005
    proxy.call(translate, when=lambda request: has(request, "x-goog-"))
    return proxy


def test_the_probe_finds_googles_condition_and_the_store_keeps_it(google, faulty):
    for _ in range(2):
        check_put_if_absent(faulty, ".probe")
    faulty.put("k", b"first", if_absent=True)
    with pytest.raises(AlreadyExistsError):
        pickle.loads(pickle.dumps(faulty)).put("k", b"second", if_absent=True)
    assert faulty.get("k") == b"first"


def test_a_checkpoint_is_pushed_and_restored(google, s3_url, tmp_path):
    saved = write(tmp_path / "out/step-1/DONE", 9)
    piton = [sys.executable, "-m", "piton_sidecar"]
    subprocess.run([*piton, "push", tmp_path / "out", s3_url, "--marker", "DONE"], check=True)
    subprocess.run([*piton, "restore", s3_url, tmp_path / "in"], check=True)
    assert (tmp_path / "in/step-1/DONE").read_bytes() == saved.read_bytes()
    assert google.count(key="journal/", when=lambda request: "if-none-match" in request.headers)


def test_an_outage_during_the_probe_is_no_verdict(google, faulty):
    outage = google.answer(503, when=lambda request: CONDITION in request.headers)
    with pytest.raises(UnavailableError):
        check_put_if_absent(faulty, ".probe")
    outage.remove()
    check_put_if_absent(faulty, ".probe")


def test_another_store_is_never_left_with_googles_condition(faulty, proxy):
    check_put_if_absent(faulty, ".probe")
    assert not proxy.count(when=lambda request: has(request, "x-goog-"))
    proxy.strip("If-None-Match")  # noqa: B005
    with pytest.raises(UnfencedStoreError, match="ignores"):
        check_put_if_absent(faulty, ".probe")
    faulty.put("k", b"x", if_absent=True)
    assert not has(proxy.requests[-1], "x-goog-")


def test_googles_bucket_names_are_accepted_and_its_scheme_is_explained():
    assert Storage(url="s3://my_bucket/run").url == "s3://my_bucket/run"
    for use in (open_store, Dataset):
        with pytest.raises(ConfigError, match=r"write s3://.*storage\.googleapis\.com"):
            use("gs://my_bucket/run")
