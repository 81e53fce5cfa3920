"""A network and a server that misbehave."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from piton.config import Storage
from piton.errors import (
    AlreadyExistsError,
    ChangedError,
    ForbiddenError,
    NoSuchBucketError,
    StoreError,
    UnavailableError,
    UnfencedStoreError,
)
from piton.store import Scope, check_put_if_absent, open_store
from piton.store.s3 import client
from tests.store.files import PART, is_complete, is_part, transfer, upload, write
from tests.support.servers import free_port

CALLS = {
    "get": lambda store: store.get("k"),
    "stat": lambda store: store.stat("k"),
    "put": lambda store: store.put("k", b"x"),
    "list": lambda store: list(store.list()),
    "children": lambda store: list(store.children()),
    "delete": lambda store: store.delete(["a", "b"]),
    "multipart": lambda store: store.multipart("k", PART),
    "abort": lambda store: store.abort_uploads(["k"]),
}


def assert_every_call_raises(store, error, match):
    for name, call in CALLS.items():
        with pytest.raises(StoreError, match=match) as caught:
            call(store)
        assert caught.type is error, name


def test_a_missing_bucket_never_looks_like_a_missing_key(minio):
    assert_every_call_raises(minio.store("s3://absent/run"), NoSuchBucketError, "create the bucket")


@pytest.mark.parametrize("status", [200, 404])
def test_another_web_server_never_looks_like_an_empty_store(faulty, proxy, status):
    proxy.answer(status, body=b"<!DOCTYPE html><html>Welcome</html>")
    assert_every_call_raises(faulty, StoreError, "the S3 API")


def test_a_silent_server_times_every_call_out(proxy, s3_url):
    proxy.hang()
    store = proxy.store(s3_url, timeout=0.05, attempts=2)
    assert_every_call_raises(store, UnavailableError, "timed out")


def test_a_server_that_is_down_is_named(minio, s3_url):
    endpoint = f"http://127.0.0.1:{free_port()}"
    cause = rf"{endpoint} \(Failed to connect to [^(]*\d: Connection refused\)"
    assert_every_call_raises(minio.store(s3_url, endpoint=endpoint), UnavailableError, cause)


def test_a_hung_request_is_made_again(proxy, s3_url, minio):
    proxy.hang(times=1)
    proxy.store(s3_url, timeout=0.5, attempts=50).put("k", b"x")
    assert minio.store(s3_url).get("k") == b"x"


@pytest.mark.parametrize(
    "answer", [(503, "SlowDown"), (429, "Busy"), (500, None), (400, "RequestTimeout")]
)
def test_throttling_is_waited_out_and_counted(faulty, proxy, answer):
    state = random.getstate()
    proxy.answer(*answer, times=3)
    faulty.put("k", b"x")
    assert (faulty.get("k"), faulty.counters.retries) == (b"x", 3)
    assert random.getstate() == state


def test_retries_end_and_a_refusal_gets_none(proxy, s3_url):
    store = proxy.store(s3_url, attempts=3)
    proxy.answer(503, key="busy", message="line\nbreak")
    proxy.answer(403, key="denied")
    with pytest.raises(UnavailableError, match=r"run/busy: SlowDown \(line break\)"):
        store.get("busy")
    with pytest.raises(ForbiddenError):
        store.get("denied")
    assert (proxy.count(key="busy"), proxy.count(key="denied")) == (3, 1)


def test_a_connection_that_was_closed_while_idle_costs_no_attempt(proxy, s3_url):
    store = proxy.store(s3_url, attempts=1)
    store.put("k", b"x")
    proxy.disconnect()
    assert store.get("k") == b"x"


@pytest.mark.parametrize("data", [b"mine", b""])
@pytest.mark.parametrize("kept_alive", [False, True])
def test_a_create_whose_reply_was_lost_recognises_its_own_object(faulty, proxy, data, kept_alive):
    if kept_alive:  # On such a connection libcurl would send the request again by itself.
        list(faulty.list())
    proxy.drop_reply(method="PUT", times=1)
    faulty.put("k", data, if_absent=True)
    assert [request.status for request in proxy.seen(method="PUT")] == [200, 412]
    with pytest.raises(AlreadyExistsError):
        faulty.put("k", data, if_absent=True)


def test_a_create_whose_reply_was_lost_does_not_claim_a_rivals_object(faulty, proxy):
    faulty.put("k", b"mine, and more")
    proxy.drop_reply(method="PUT", times=1)
    with pytest.raises(AlreadyExistsError):
        faulty.put("k", b"mine", if_absent=True)


def test_a_conflict_between_creates_is_settled_by_trying_again(faulty, proxy):
    faulty.put("taken", b"rival")
    for key in ("free", "taken"):
        proxy.answer(409, "ConditionalRequestConflict", key=key, times=2)
    faulty.put("free", b"mine", if_absent=True)
    with pytest.raises(AlreadyExistsError):
        faulty.put("taken", b"mine", if_absent=True)
    assert (faulty.get("free"), faulty.get("taken")) == (b"mine", b"rival")


@pytest.mark.parametrize("fault", ["ignores", "rejects"])
def test_a_store_without_put_if_absent_is_found_out(faulty, proxy, fault):
    if fault == "ignores":
        proxy.strip("If-None-Match")  # noqa: B005
    else:
        proxy.answer(501, when=lambda request: "if-none-match" in request.headers)
    with pytest.raises(UnfencedStoreError, match=f"{fault[:6]}.*allowUnfenced"):
        check_put_if_absent(faulty, ".probe")


def test_a_body_that_is_cut_again_and_again_is_resumed(faulty, proxy):
    data = random.Random(0).randbytes(20_000)
    faulty.put("k", data)
    proxy.cut(1000)
    assert faulty.get("k") == data
    with faulty.open("k", start=500, length=4321) as stream:
        assert stream.read() == data[500:4821]


def test_a_body_that_never_comes_is_an_error_and_not_an_empty_object(faulty, proxy):
    faulty.put("k", b"data")
    proxy.cut(0)
    for call in (CALLS["get"], CALLS["list"]):
        with pytest.raises(UnavailableError):
            call(faulty)


@pytest.mark.parametrize("honours_if_match", [True, False])
def test_a_cut_body_is_not_resumed_from_a_newer_version(faulty, proxy, honours_if_match):
    faulty.put("k", b"a" * 100)
    proxy.cut(10, method="GET", times=1)
    proxy.call(lambda _: faulty.put("k", b"b" * 100), method="GET", skip=1)
    if not honours_if_match:
        proxy.strip("If-Match")
    with pytest.raises(ChangedError):
        faulty.get("k")


def test_a_store_that_ignores_ranges_gives_no_wrong_bytes(faulty, proxy):
    faulty.put("k", b"0123456789")
    proxy.strip("Range")
    assert faulty.stat("k").size == 10
    with pytest.raises(StoreError, match="ignored the byte range"):
        faulty.open("k", start=5)


@pytest.mark.parametrize("body", [None, b"  \n"], ids=["error", "only keep-alive spaces"])
def test_a_complete_that_answers_200_without_success_is_no_success(faulty, proxy, tmp_path, body):
    path = write(tmp_path / "f", PART + 1)
    proxy.answer(200, "InternalError", body=body, when=is_complete, key="once", times=1)
    proxy.answer(200, "InternalError", body=body, when=is_complete, key="always")
    upload(faulty, "once", path)
    with pytest.raises(UnavailableError):
        upload(faulty, "always", path)
    assert [(info.key, info.size) for info in faulty.list()] == [("once", PART + 1)]
    assert faulty.abort_uploads(["always"]) == 0


def test_a_complete_whose_reply_was_lost_is_settled(faulty, proxy, tmp_path):
    path = write(tmp_path / "f", PART + 1)
    proxy.drop_reply(when=is_complete, times=1)
    upload(faulty, "k", path)
    assert faulty.get("k") == path.read_bytes()

    proxy.reset(when=is_complete, times=1)
    proxy.answer(404, "NoSuchUpload", when=is_complete)
    with pytest.raises(StoreError, match="NoSuchUpload"):
        upload(faulty, "k", write(path, PART + 1, seed=1))


def test_the_store_refuses_bytes_that_were_damaged_on_the_way(faulty, proxy, tmp_path):
    def flip(request):
        request.body = bytes([request.body[0] ^ 1]) + request.body[1:]

    proxy.call(flip, when=is_part, times=1)
    proxy.call(flip, key="small", times=1)
    path = write(tmp_path / "f", PART + 1)
    upload(faulty, "big", path)
    faulty.put("small", b"data")
    assert (faulty.get("big"), faulty.get("small")) == (path.read_bytes(), b"data")
    assert proxy.count(when=lambda request: request.status == 400) == 2


def test_a_store_that_knows_no_new_checksums_works(faulty, proxy, tmp_path):
    def newfangled(request):
        return any("checksum" in n or "aws-chunked" in v for n, v in request.headers.items())

    rejected = proxy.answer(
        400, "InvalidArgument", message="x-amz-checksum-crc32c", when=newfangled
    )
    proxy.answer(400, when=lambda r: "delete" in r.query and "content-md5" not in r.headers)
    faulty.put("small", b"x", if_absent=True)
    path = write(tmp_path / "f", PART + 1)
    upload(faulty, "big", path)
    transfer(faulty).fetch("big", tmp_path / "out")
    faulty.delete(["big", "small"])
    assert (tmp_path / "out").read_bytes() == path.read_bytes()
    assert (list(faulty.list()), rejected.hits, proxy.count(method="DELETE")) == ([], 1, 0)


def test_a_key_that_a_batch_fails_to_delete_is_not_forgotten(faulty, proxy):
    for key in "ab":
        faulty.put(key, b"")
    result = b"<DeleteResult><Error><Key>run/b</Key></Error></DeleteResult>"
    proxy.answer(200, body=result, method="POST")
    proxy.answer(403, method="DELETE", key="/b")
    with pytest.raises(ForbiddenError, match="run/b"):
        faulty.delete("ab")


def test_more_than_a_page_of_keys_is_listed_and_deleted(minio, s3_url):
    store, keys = minio.store(s3_url), [f"{n:04} +" for n in range(1003)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: store.put(key, b""), keys))
    assert [info.key for info in store.list()] == list(store.children()) == keys
    assert [info.key for info in store.list(after=keys[0], limit=1001)] == keys[1:1002]
    store.delete(keys)
    assert list(store.list()) == []


def test_a_run_sees_nothing_of_one_whose_name_starts_alike(minio, s3_url):
    minio.store(s3_url + "2").put("k", b"")
    assert list(minio.store(s3_url).list()) == []


def test_nothing_to_do_makes_no_request(faulty, proxy):
    faulty.delete([])
    assert (faulty.abort_uploads([]), proxy.requests) == (0, [])


def test_a_wrong_clock_is_corrected_from_the_servers(faulty, monkeypatch):
    wrong = SimpleNamespace(time=lambda: time.time() + 3600, monotonic=time.monotonic)
    monkeypatch.setattr(client, "time", wrong)
    faulty.put("k", b"x")
    assert faulty.client.clock_offset == pytest.approx(-3600, abs=300)


def test_the_bandwidth_cap_spaces_out_both_directions(s3_url, monkeypatch):
    pauses = []
    monkeypatch.setattr(Scope, "sleep", lambda _, seconds: pauses.append(seconds))
    store = open_store(Storage(url=s3_url, maxBytesPerSecond=2**16))
    store.put("k", bytes(100 * 2**16))
    assert 50 < pauses[-1] <= 100
    assert len(store.get("k")) == 100 * 2**16
    assert 150 < pauses[-1] <= 200
