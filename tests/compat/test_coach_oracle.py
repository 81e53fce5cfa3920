"""The released rl-coach 1.0.0 store, with minio 6.0.2, on the other side of the bucket."""

import os
import subprocess

import pytest

from piton.coach_protocol.publisher import Publisher
from tests.compat.helpers import checkpoint, commit, data_store, oracle, tree, write
from tests.support.servers import Minio

RELEASED = """
import sys
from rl_coach.data_stores.data_store import DataStoreParameters
from rl_coach.data_stores.s3_data_store import S3DataStore, S3DataStoreParameters
method, end_point, bucket, directory = sys.argv[1:]
base = DataStoreParameters("s3", "", "")
getattr(S3DataStore(S3DataStoreParameters(base, None, end_point, bucket, directory)), method)()
"""
MARKERS = {".ready": b"", ".finished": b""}


@pytest.fixture(scope="module")
def server():
    oracle("coach")
    with Minio(tls=True) as running:
        yield running


@pytest.fixture
def place(server, monkeypatch):
    """An end point with no scheme, which means HTTPS, and a bucket."""
    monkeypatch.setenv("ACCESS_KEY_ID", server.access_key)
    monkeypatch.setenv("SECRET_ACCESS_KEY", server.secret_key)
    monkeypatch.setenv("AWS_CA_BUNDLE", server.ca_bundle)
    return f"127.0.0.1:{server.port}", server.make_bucket()


@pytest.fixture
def released(server, place):
    def call(method, directory):
        directory.mkdir(exist_ok=True)
        command = [oracle("coach"), "-c", RELEASED, method, *place, directory]
        env = os.environ | {"SSL_CERT_FILE": server.ca_bundle}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stdout) == (0, ""), done.stderr  # It prints its errors.
        return tree(directory)

    return call


def test_coach_loads_what_we_save(released, place, tmp_path):
    with data_store(*place, write(tmp_path / "trainer", checkpoint(1))) as trainer:
        trainer.signal_ready()
        write(tmp_path / "trainer", checkpoint(2))
    assert released("load_from_store", tmp_path / "worker") == checkpoint(2) | MARKERS


def test_coach_loads_what_we_publish(released, server, place, tmp_path):
    root = f"s3://{place[1]}"
    run = server.store(f"{root}/run")
    publisher = Publisher(run, server.store(root))
    large = checkpoint(2) | {"2_Step-200.ckpt.data-0": os.urandom(17 << 20)}
    for name, files in {"a": checkpoint(1), "b": large}.items():
        publisher.publish(commit(run, tmp_path, name, files))
    publisher.finish()
    assert released("load_from_store", tmp_path / "worker") == large | MARKERS


def test_we_load_what_coach_saves(released, place, tmp_path):
    large = checkpoint(2) | {"2_Step-200.ckpt.data-0": os.urandom(6 << 20)}
    released("save_to_store", write(tmp_path / "trainer", checkpoint(1) | large | MARKERS))
    data_store(*place, tmp_path / "worker").load_from_store()
    assert tree(tmp_path / "worker") == large | MARKERS
