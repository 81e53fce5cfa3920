import threading

import pytest

from piton.coach_protocol import writer
from tests.compat.helpers import data_store


@pytest.fixture(autouse=True)
def heartbeats(monkeypatch):
    """Stops those of writers left open, which would go on to log errors in later tests."""
    started, keep_beating = {}, writer._send_heartbeats

    def noted(ref, stopped, interval):
        started[threading.current_thread()] = stopped
        keep_beating(ref, stopped, interval)

    monkeypatch.setattr(writer, "_send_heartbeats", noted)
    yield started
    for stopped in started.values():
        stopped.set()
    for thread in started:
        thread.join()


@pytest.fixture
def bucket_name(s3_url):
    return s3_url.split("/")[2]


@pytest.fixture
def bucket(minio, bucket_name):
    """The root of the test's bucket, not through the proxy."""
    return minio.store(f"s3://{bucket_name}")


@pytest.fixture
def coach(minio, proxy, bucket_name, tmp_path, monkeypatch):
    """Makes a data store, through the proxy, for a directory below tmp_path."""
    monkeypatch.setenv("ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("SECRET_ACCESS_KEY", minio.secret_key)
    return lambda name, **options: data_store(
        proxy.endpoint, bucket_name, tmp_path / name, **options
    )
