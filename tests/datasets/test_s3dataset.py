"""The contract of the S3 plugin for PyTorch, without its defects."""

import os
import pickle
import random
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
import torch.utils.data
from torch.utils.data import DataLoader

from piton.compat.s3dataset import (
    S3BaseClass,
    S3Dataset,
    S3IterableDataset,
    ShuffleDataset,
    file_exists,
    get_file_size,
    list_files,
    reraise_exception,
    tardata,
    zipdata,
)
from piton.data import write_index
from piton.errors import ChangedError, ConfigError, DamagedError, ForbiddenError, UnavailableError
from piton.store import open_store
from piton.store.s3.client import Request
from tests.datasets.builders import pairs, put, reads, same, shards, tar_of, zip_of
from tests.support.servers import Minio
from tests.support.wait import until

MEMBERS = [("a.cls", b"1"), ("a.jpg", b"image"), ("b.cls", b"2")]
FORK = {"batch_size": None, "collate_fn": same, "multiprocessing_context": "fork"}


@pytest.fixture
def ten(s3_url):
    put(s3_url, {str(n): b"%d" % n for n in range(10)})
    return s3_url


def numbers(dataset):
    return [int(data) for _, data in dataset]


def test_urls_are_literal_and_prefixes_raw(s3_url):
    keys = ["a%20{1,2}*", "train.tar", "train/empty", "train/é", "train2/x"]
    put(s3_url, {key: b"" if "empty" in key else b"abc" for key in keys})
    open_store(s3_url).client.call(Request("write", "PUT", "run/train/marker/"))
    urls, bucket = [f"{s3_url}/{key}" for key in keys], s3_url.removesuffix("/run")
    assert list_files(f"{s3_url}/train") == urls[1:]
    assert list_files(bucket) == list_files(bucket + "/") == urls
    assert list_files(f"{s3_url}/none") == []
    assert [get_file_size(url) for url in urls] == [3, 3, 0, 3, 3]
    assert all(map(file_exists, urls))
    assert not any(map(file_exists, [f"{s3_url}/train", f"{s3_url}/train/", bucket]))
    assert S3Dataset(urls[0])[0] == (urls[0], b"abc")
    with pytest.raises(ValueError, match="does not exist"):
        get_file_size(f"{s3_url}/train")
    with pytest.raises(ValueError, match="no-such-bucket"):
        list_files("s3://no-such-bucket/a")


def test_a_listing_goes_past_its_first_page(ten, proxy):
    def shorten(request):
        request.target = request.target.replace("max-keys=1000", "max-keys=3")
        if "max-keys" not in request.query:
            request.target += "&max-keys=3"
        request.headers["x-shortened"] = "yes"

    proxy.call(shorten)
    proxy.strip("x-shortened", "authorization")
    proxy.requests.clear()
    assert len(list_files(ten)) == 10
    assert len(proxy.requests) == 4


@pytest.mark.parametrize("url", ["", "gs://bucket/key", "s3://", "s3:///key", "/tmp/file"])
@pytest.mark.parametrize("call", [file_exists, get_file_size, list_files, S3Dataset])
def test_bad_urls(call, url):
    with pytest.raises(ValueError, match="s3://bucket/key"):
        call(url)


@pytest.mark.parametrize("call", [file_exists, get_file_size, list_files, S3IterableDataset])
def test_denied_and_unreachable_are_not_absent(s3_url, proxy, monkeypatch, call):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    for fault, error in [
        (lambda: proxy.answer(403), ForbiddenError),
        (proxy.reset, UnavailableError),
    ]:
        proxy.clear()
        fault()
        with pytest.raises(error, match=f"{s3_url}/key") as raised:
            call(f"{s3_url}/key")
        assert isinstance(raised.value, ValueError)


def test_urls_resolve_in_order_and_an_object_stands_for_itself(s3_url):
    put(s3_url, {"a": b"", "ab": b"", "d/1": b"", "d/2": b""})
    base = S3BaseClass(f"{s3_url}/{key}" for key in ["d", "a", "a"])
    assert base.urls_list == [f"{s3_url}/{key}" for key in ["d/1", "d/2", "a", "a"]]
    assert base.create_urls_list([f"{s3_url}/a"]) == [f"{s3_url}/a"]
    assert len(S3Dataset([])) == len(list(S3IterableDataset([]))) == 0
    with pytest.raises(AttributeError):
        base.urls_list = []


def test_an_empty_prefix_raises_even_under_optimisation(s3_url):
    script = """
import sys
sys.modules["torch"] = None
from piton.compat.s3dataset import S3Dataset
try:
    S3Dataset(sys.argv[1])
except AssertionError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-O", "-c", script, s3_url], text=True)
    assert output == f"The directory {s3_url} does not contain any objects.\n"


def test_the_map_dataset_indexes_like_a_list_and_writes_no_file(s3_url, tmp_path, monkeypatch):
    put(s3_url, {"a.tar": tar_of(MEMBERS), "b": b"two"})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/b").write_text("mine")
    dataset = S3Dataset(s3_url)
    assert isinstance(dataset, torch.utils.data.Dataset)
    assert dataset[0] == (f"{s3_url}/a.tar", tar_of(MEMBERS))
    assert dataset[-1] == (f"{s3_url}/b", b"two") == pickle.loads(pickle.dumps(dataset))[1]
    assert dataset.handler.s3_read(f"{s3_url}/b") == b"two"
    with pytest.raises(IndexError):
        dataset[2]
    assert (os.listdir("run"), (tmp_path / "run/b").read_text()) == (["b"], "mine")


def test_a_batch_costs_one_overlapped_request_for_each_object(ten, proxy):
    class Doubled(S3Dataset):
        def __getitem__(self, index):
            return 2 * int(super().__getitem__(index)[1])

    loader, batches = DataLoader(Doubled(ten), batch_size=5, collate_fn=same), []
    proxy.requests.clear()
    held = proxy.hold(key="/5$")
    reader = threading.Thread(target=lambda: batches.extend(loader))
    reader.start()
    until(lambda: len(proxy.requests) == 10)
    held.remove()
    reader.join()
    assert (batches, len(proxy.requests)) == ([[0, 2, 4, 6, 8], [10, 12, 14, 16, 18]], 10)


def test_a_subclass_that_maps_indices_elsewhere_gets_its_own_objects(ten, proxy):
    class Reversed(S3Dataset):
        def __getitem__(self, index):
            return int(super().__getitem__(9 - index)[1])

    loader = DataLoader(Reversed(ten), batch_size=2, collate_fn=same)
    proxy.requests.clear()
    assert list(loader) == [[9, 8], [7, 6], [5, 4], [3, 2], [1, 0]]
    assert len(proxy.requests) <= 12


def test_a_short_read_is_never_padded(s3_url, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    url = put(s3_url, {"a.tar": tar_of(MEMBERS)}) + "/a.tar"
    whole, members = S3Dataset(url), S3IterableDataset(url)
    proxy.cut(1024, times=1)
    assert whole[0][1] == tar_of(MEMBERS)
    for read in (lambda: whole[0], lambda: list(members)):
        proxy.clear()
        proxy.cut(1024, times=1)  # At a member's boundary.
        proxy.cut(0, skip=1)
        with pytest.raises(UnavailableError, match=url):
            read()


def test_a_replaced_object_is_read_anew_but_versions_never_mix(s3_url, proxy, minio, monkeypatch):
    monkeypatch.setenv("S3_BUFFER_SIZE", "4")
    monkeypatch.setenv("S3_DISABLE_MULTI_PART_DOWNLOAD", "ON")
    dataset = S3Dataset(put(s3_url, {"a": b"old", "b": b""}))
    put(s3_url, {"a": b"12345678", "b": b"new"})
    assert (dataset[0][1], dataset[1][1]) == (b"12345678", b"new")
    proxy.call(lambda _: minio.store(s3_url).put("a", b"abcdefgh"), skip=1, times=1)
    with pytest.raises(ChangedError, match=f"{s3_url}/a"):
        dataset[0]


def test_the_permutations_are_the_plugins_from_a_private_generator(ten):
    dataset, before = S3IterableDataset(ten, shuffle_urls=True), random.getstate()
    assert isinstance(dataset, torch.utils.data.IterableDataset)
    assert (dataset.epoch, dataset.dist, hasattr(dataset, "rank")) == (0, False, False)
    assert numbers(dataset) == numbers(dataset) == [6, 9, 0, 2, 4, 3, 5, 1, 8, 7]
    dataset.set_epoch(1)
    assert numbers(pickle.loads(pickle.dumps(dataset))) == [2, 1, 4, 0, 3, 5, 7, 9, 8, 6]
    assert random.getstate() == before
    seeded = numbers(S3IterableDataset(ten, True, seed=1))
    assert sorted(seeded) == list(range(10))
    assert seeded not in ([6, 9, 0, 2, 4, 3, 5, 1, 8, 7], numbers(dataset))


def test_urls_go_to_ranks_and_then_to_workers(ten):
    dataset = S3IterableDataset(ten, rank=1, world_size=2)
    assert (dataset.dist, dataset.rank, dataset.world_size, len(dataset)) == (True, 1, 2, 10)

    def tag(item):
        return torch.utils.data.get_worker_info().id, int(item[1])

    loader = DataLoader(dataset, num_workers=2, **FORK | {"collate_fn": tag})
    assert sorted(loader) == [(0, 1), (0, 5), (0, 9), (1, 3), (1, 7)]
    dataset.dist = False
    assert numbers(dataset) == list(range(10))


def test_the_epoch_reaches_persistent_workers_through_a_shuffle(ten):
    dataset = ShuffleDataset(S3IterableDataset(ten, shuffle_urls=True), 1)
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True, **FORK)
    assert numbers(loader) == [6, 9, 0, 2, 4, 3, 5, 1, 8, 7]
    dataset.set_epoch(1)
    assert numbers(loader) == [2, 1, 4, 0, 3, 5, 7, 9, 8, 6]


def test_overridden_steps_are_called(ten):
    class Custom(S3IterableDataset):
        def worker_dist(self, urls):
            return urls[:3]

        def download_data(self, filename):
            for _, data in super().download_data(filename):
                yield int(data) + int(self.handler.s3_read(f"{ten}/9"))

    assert list(zip(dataset := Custom(ten), dataset, strict=True)) == [(9, 9), (10, 10), (11, 11)]


def test_archives_are_known_by_real_suffixes_in_any_case(s3_url):
    archives = {"a.TAR": tar_of(MEMBERS), "b.tar.gz": tar_of(MEMBERS, "gz")}
    archives |= {"c.tgz": tar_of(MEMBERS, "gz"), "d.Zip": zip_of(MEMBERS)}
    others = {"guitar": b"strings", "x.gzip": b"text"}
    dataset = S3IterableDataset(put(s3_url, archives | others))
    whole = [(f"{s3_url}/{key}", data) for key, data in (archives | others).items()]
    assert list(dataset) == MEMBERS * 4 + whole[4:]
    assert (len(dataset), dataset.count()) == (6, 14)
    assert list(S3IterableDataset(s3_url, expand=False)) == whole


def test_the_first_member_comes_before_the_archive_has_arrived(s3_url, proxy, monkeypatch):
    monkeypatch.setenv("S3_BUFFER_SIZE", "4096")
    members = iter(S3IterableDataset(put(s3_url, shards([4])) + "/"))
    held = proxy.hold(when=lambda request: request.headers["range"].startswith("bytes=4096-"))
    assert next(members) == ("0000.cls", b"0")
    until(lambda: len(reads(proxy)) == 3)
    held.remove()
    assert len(list(members)) == 7


def test_equal_ranks_keep_pairs_together(s3_url):
    write_index(put(s3_url, shards([5, 5, 1])), index := f"{s3_url}/index.json")
    for rank, expected in enumerate([range(5), range(5, 10)]):
        dataset = S3IterableDataset(s3_url, equal=True, index=index, rank=rank, world_size=2)
        assert list(dataset) == list(pairs(expected))


def test_an_empty_rank_is_reported(s3_url, caplog):
    put(s3_url, shards([5]))
    assert list(S3IterableDataset(s3_url, rank=1, world_size=2)) == []
    assert "leave a rank with nothing" in caplog.text
    with pytest.raises(ConfigError, match="1 objects for 2 ranks"):
        iter(S3IterableDataset(s3_url, equal=True, rank=0, world_size=2))


def test_a_damaged_archive_is_named(s3_url):
    put(s3_url, {"a.tar": tar_of(MEMBERS)[:2048], "b.zip": zip_of(MEMBERS)[:-9]})
    for url in list_files(s3_url):
        with pytest.raises(DamagedError, match=url):
            list(S3IterableDataset(url))


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_tardata_skips_metadata(compression):
    names = ["__top__", "__meta__/a", "a/__meta__", "__init__.py"]
    data = tar_of([("folder", None)] + [(name, b"x") for name in names], compression)
    assert list(tardata(data)) == [(name, b"x") for name in names[2:]]
    assert [name for name, _ in tardata(data, skip_meta=None)] == names[1:]
    assert [name for name, _ in tardata(data, skip_meta="a/")] == names[1::2]


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_zipdata_yields_each_files_own_content():
    files = [("__meta__/a", b"kept"), ("twin", b"first"), ("twin", b"second")]
    assert list(zipdata(zip_of([("folder/", b""), *files]))) == files


@pytest.mark.parametrize("go_on", [True, False])
def test_the_handler_decides_after_a_members_error_and_hears_of_the_archives(go_on, capsys):
    errors = []

    def handler(error):
        errors.append(error)
        return go_on

    spoiled = zip_of(MEMBERS).replace(b"image", b"imagf")
    assert list(zipdata(spoiled, handler)) == (MEMBERS[::2] if go_on else MEMBERS[:1])
    assert list(zipdata(b"no zip", handler)) == []
    assert list(tardata(tar_of(MEMBERS)[:1538], handler=handler)) == MEMBERS[:1]
    assert list(tardata(tar_of(MEMBERS)[:2048], handler=handler)) == MEMBERS[:2]
    assert [type(error) for error in errors] == [DamagedError] * 4
    assert capsys.readouterr().out == ""
    with pytest.raises(DamagedError, match=r"a\.jpg"):
        list(zipdata(spoiled))
    with pytest.raises(KeyError):
        reraise_exception(KeyError())


def test_shuffle_dataset():
    items = list(range(50))
    assert list(ShuffleDataset(items, 0)) == list(ShuffleDataset(items, 1)) == items
    dataset = ShuffleDataset(source := [], 10)
    assert (list(dataset), dataset.buffer_size, hasattr(dataset, "__len__")) == ([], 10, False)
    source += items
    random.seed(1)
    first = list(dataset)
    random.seed(1)
    assert first == list(dataset) != list(dataset)
    assert sorted(first) == items != first
    assert all(item < place + 10 for place, item in enumerate(first))


def test_the_plugins_variables(ten, proxy, minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    monkeypatch.delenv("AWS_REGION")
    monkeypatch.setenv("S3_USE_HTTPS", "0")
    for endpoint in (proxy.endpoint, proxy.endpoint.removeprefix("http://")):
        monkeypatch.setenv("S3_ENDPOINT_URL", endpoint)
        proxy.requests.clear()
        assert file_exists(f"{ten}/1")
        assert "/us-west-2/" in proxy.requests[0].headers["authorization"]
        assert proxy.requests[0].target == ten.removeprefix("s3:/") + "/1"
    monkeypatch.setenv("S3_ENDPOINT_URL", minio.endpoint)
    monkeypatch.setenv("S3_PROXY_HOST", "127.0.0.1")
    monkeypatch.setenv("S3_PROXY_PORT", str(urlsplit(proxy.endpoint).port))
    proxy.requests.clear()
    assert file_exists(f"{ten}/1")
    assert proxy.requests[0].headers["host"] == urlsplit(minio.endpoint).netloc
    monkeypatch.setenv("S3_BUFFER_SIZE", "8M")
    with pytest.raises(ValueError, match="S3_BUFFER_SIZE"):
        S3Dataset(ten)


def test_https_is_the_default_and_verified_unless_switched_off(s3_url, monkeypatch):
    with Minio(tls=True) as server:
        monkeypatch.setenv("S3_ENDPOINT_URL", server.endpoint.removeprefix("https://"))
        with pytest.raises(ValueError, match="cannot trust"):
            file_exists("s3://ready/ready")
        monkeypatch.setenv("S3_VERIFY_SSL", "0")
        assert file_exists("s3://ready/ready")
