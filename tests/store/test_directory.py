import errno
import os

import pytest

from piton.errors import ConfigError, ForbiddenError, StoreError, UnfencedStoreError
from piton.store import DirectoryStore, check_put_if_absent, open_store


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_opening_and_reading_create_nothing(tmp_path):
    store = open_store(f" {tmp_path}/run/\n")
    assert store.url == str(tmp_path / "run")
    assert list(store.list()) == []
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "url", ["", "https://host/x", "s3:/bucket", "s3://Bucket", "s3://abc/../x"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(ConfigError, match="URL"):
        open_store(url)


def test_a_file_in_place_of_the_directory_is_no_empty_store(tmp_path):
    (tmp_path / "file").touch()
    store = DirectoryStore(tmp_path / "file")
    for call in (lambda: list(store.list("journal/")), lambda: store.get("k")):
        with pytest.raises(StoreError, match="directory") as caught:
            call()
        assert caught.type is StoreError


def test_nothing_is_changed_through_a_link_that_leads_out(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_text("theirs")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/link").symlink_to("../outside")
    store = DirectoryStore(tmp_path / "run")
    assert list(store.list()) == []
    with pytest.raises(ForbiddenError):
        store.put("link/file", b"ours")
    with pytest.raises(ForbiddenError):
        store.delete(["link/file"])
    assert (tmp_path / "outside/file").read_text() == "theirs"


def test_a_full_disk_leaves_the_old_object_and_nothing_else(tmp_path, monkeypatch):
    store = DirectoryStore(tmp_path)
    store.put("k", b"old")
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(StoreError, match="No space left"):
        store.put("k", b"new")
    assert store.get("k") == b"old"
    assert os.listdir(tmp_path) == ["k"]


def test_the_bytes_are_on_disk_before_the_name_and_the_name_before_the_return(
    tmp_path, monkeypatch
):
    synced = []

    def record(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "a/k").exists()))

    monkeypatch.setattr(os, "fsync", record)
    DirectoryStore(tmp_path).put("a/k", b"x", if_absent=True)
    root, folder, file = ((tmp_path / name).stat().st_ino for name in ("", "a", "a/k"))
    assert synced == [(root, False), (file, False), (folder, True)]


def test_a_file_system_without_hard_links_is_unfenced(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EOPNOTSUPP))
    with pytest.raises(UnfencedStoreError, match="hard links"):
        check_put_if_absent(DirectoryStore(tmp_path), ".probe")
