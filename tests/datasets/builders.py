"""Archives made by the standard library, and ways to look at a dataset's output."""

import io
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

from piton.store import open_store


def tar_of(members, compression="", format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if data is None:
                info.type = tarfile.DIRTYPE
            else:
                info.size = len(data)
            archive.addfile(info, io.BytesIO(data or b""))
    return buffer.getvalue()


def zip_of(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return buffer.getvalue()


def pairs(numbers, size=20):
    """Two members for each number: a label, and then an image that follows from it."""
    for number in numbers:
        yield f"{number:04}.cls", b"%d" % number
        yield f"{number:04}.img", image(number, size)


def image(number, size=20):
    return (b"<%d>" % number * size)[:size]


def shards(counts, kinds=("tar",), size=20):
    """{name: bytes} of archives with these many samples, numbered through from 0."""
    made, start = {}, 0
    for shard, count in enumerate(counts):
        kind, members = kinds[shard % len(kinds)], pairs(range(start, start + count), size)
        data = zip_of(members) if kind == "zip" else tar_of(members, "gz" * (kind == "tgz"))
        made[f"shard-{shard:02}.{kind}"] = data
        start += count
    return made


def put(url, objects):
    store = open_store(str(url))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(store.put, objects, objects.values()))
    return str(url)


def write(directory, objects):
    directory.mkdir(exist_ok=True)
    for name, data in objects.items():
        (directory / name).write_bytes(data)
    return directory


def number(sample):
    """A transform that also checks that the sample is whole."""
    value = int(sample["cls"])
    assert sample["img"] == image(value, len(sample["img"]))
    return value


def same(item):
    """A collate function that converts nothing."""
    return item


def reads(proxy):
    """The requests for content, as opposed to listings."""
    return proxy.seen(method=("GET", "HEAD"), key=".")
