"""HTTP proxies. The host store.test exists only behind the tests' own proxy."""

import base64

import pytest

from piton.errors import StoreError, UnavailableError
from piton.store.http.session import _proxy_for
from tests.store.files import PART, upload, write
from tests.support.proxy import Proxy
from tests.support.servers import free_port


@pytest.fixture(autouse=True)
def _no_proxy_of_the_developers(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.parametrize("name", ["HTTPS_PROXY", "https_proxy"])
def test_tls_goes_through_a_tunnel_and_is_still_verified(secure_minio, monkeypatch, tmp_path, name):
    url, path = f"s3://{secure_minio.make_bucket()}", write(tmp_path / "f", PART + 1)
    with Proxy(secure_minio) as proxy:
        monkeypatch.setenv(name, proxy.endpoint.replace("http://", "me:p%40ss@") + "\n")
        store = secure_minio.store(url, endpoint="https://store.test")
        upload(store, "k", path)
        assert store.get("k") == path.read_bytes()
        with pytest.raises(StoreError, match="cannot trust"):
            secure_minio.store(url, endpoint="https://other.test").get("k")
    assert {request.method for request in proxy.requests} == {"CONNECT"}
    login = proxy.requests[0].headers["proxy-authorization"]
    assert login == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


@pytest.mark.parametrize("start", ["http://me:hush", "http://me:hush/ x", "odd://me:hush"])
def test_a_proxy_that_fails_is_named_without_its_password(minio, s3_url, monkeypatch, start):
    monkeypatch.setenv("HTTP_PROXY", f"{start}@127.0.0.1:{free_port()}")
    with pytest.raises(UnavailableError, match="proxy") as caught:
        minio.store(s3_url, endpoint="http://store.test").get("k")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("entry", ["store.test", ".test", "a.test, store.test:9000", "*"])
def test_no_proxy_names_hosts(monkeypatch, entry):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.test")
    assert _proxy_for("http://store.test:9000") == "http://proxy.test"
    monkeypatch.setenv("NO_PROXY", entry)
    assert _proxy_for("http://store.test:9000") == ""


def test_loopback_and_ranges_in_no_proxy_are_reached_directly(minio, s3_url, proxy, monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, proxy.endpoint)
    minio.store(s3_url).put("k", b"x")
    this_host = (
        f"http://0.0.0.0:{minio.port}"  # The same server, by an address that is no loopback.
    )
    assert (minio.store(s3_url, endpoint=this_host).get("k"), len(proxy.requests)) == (b"x", 1)
    monkeypatch.setenv("NO_PROXY", "0.0.0.0/8")
    assert (minio.store(s3_url, endpoint=this_host).get("k"), len(proxy.requests)) == (b"x", 1)
