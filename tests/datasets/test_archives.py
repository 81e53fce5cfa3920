import gzip
import io
import random
import subprocess
import tarfile
import zipfile

import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from piton.compat.s3dataset import tardata, zipdata
from piton.data import Dataset
from piton.errors import DamagedError
from tests.datasets.builders import number, pairs, put, tar_of, write, zip_of
from tests.support import public_data

ODD_MEMBERS = [
    ("__meta__/a.txt", b"metadata"),
    ("d", None),
    ("d/1.seg.PNG", b"mask"),
    ("d/1.cls", b""),
    ("README", b"no field"),
    ("d/1.txt", b"still the same sample"),
    ("v1.0/" + "long" * 40 + "é.jpg", b"x" * 513),
    ("./2.jpg", b"y" * 512),
    ("d/1.cls", b"a new sample"),
]


def by_webdataset(path):
    samples = webdataset.WebDataset([str(path)], shardshuffle=False)
    return [{k: v for k, v in sample.items() if k != "__local_path__"} for sample in samples]


@pytest.mark.parametrize(
    ("name", "members", "first"),
    [
        ("sample.tgz", 180, ["10.cls", "10.png", "11.cls"]),
        ("mpdata.tar", 100, ["000000.mp"]),
        ("compressed.tar", 3, ["compressed/0001.txt.gz"]),
    ],
)
def test_public_archives(name, members, first, s3_url):
    path = public_data(f"webdataset/{name}")
    names = [sample["__key__"] for sample in Dataset(path, unit="member")]
    assert (len(names), names[: len(first)]) == (members, first)
    assert [name for name, _ in tardata(path.read_bytes())] == names
    expected = by_webdataset(path)
    assert list(Dataset(path)) == expected
    url = put(s3_url, {name: path.read_bytes()}) + "/" + name
    assert list(Dataset(url)) == [sample | {"__url__": url} for sample in expected]


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_odd_members_group_as_in_webdataset(tmp_path, compression, format):
    path = write(tmp_path, {"a.tar": tar_of(ODD_MEMBERS, compression, format)}) / "a.tar"
    ours = list(Dataset(path))
    assert ours == by_webdataset(path)
    assert [*ours[0]] == ["__key__", "__url__", "seg.png", "cls", "txt"]
    assert len(ours) == Dataset(path).count() == 4


def test_shards_that_webdataset_wrote(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for n in range(5):
            writer.write({"__key__": f"k{n}", "cls": n, "json": {"n": n}})
    assert list(Dataset(tmp_path)) == by_webdataset(tmp_path / "a.tar")


@pytest.mark.parametrize("format", ["v7", "ustar", "gnu", "posix"])
def test_archives_that_gnu_tar_wrote(tmp_path, format):
    folder = "d" if format == "v7" else "d" * 99
    source = write(tmp_path / folder, {"a.txt": b"one", "c.txt": b"two"})
    (source / "b.txt").symlink_to("a.txt" if format in ("v7", "ustar") else "t" * 200)
    command = ["tar", "-c", f"--format={format}", "--sort=name", folder]
    data = subprocess.check_output(command, cwd=tmp_path)
    assert list(tardata(data)) == [(f"{folder}/a.txt", b"one"), (f"{folder}/c.txt", b"two")]


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_sparse_member_is_refused_not_garbled(tmp_path, format):
    with (tmp_path / "holes.bin").open("wb") as file:
        file.seek(1 << 20)
        file.write(b"end")
    data = subprocess.check_output(["tar", "-cS", f"--format={format}", "holes.bin"], cwd=tmp_path)
    with pytest.raises(DamagedError, match="sparse"):
        list(tardata(data))


NAME_PARTS = st.sampled_from(["BZh", "é", " ", ".", "=", "\n", "/", "x" * 49])
NAMES = st.lists(NAME_PARTS).map(lambda parts: "".join(parts) + "z")


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    members=st.lists(
        st.tuples(NAMES, st.binary()),
        max_size=4,
    ),
    format=st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_any_tar_reads_back(members, format):
    assert list(tardata(tar_of(members, format=format))) == members


def test_samples_never_span_archives_and_hidden_members_are_dropped(tmp_path):
    members = [("d/._1.jpg", b"resource fork"), ("__MACOSX__/1.jpg", b""), ("d/1.jpg", b"x")]
    write(tmp_path, {"a.TAR": tar_of(members), "b.zip": zip_of([("d/", b""), *members])})
    assert [(sample["__key__"], sample["jpg"]) for sample in Dataset(tmp_path)] == [
        ("d/1", b"x")
    ] * 2


def test_units(tmp_path):
    data = tar_of(pairs([7]))
    write(tmp_path, {"a.tar": data})
    assert [sample["data"] for sample in Dataset(tmp_path, unit="object")] == [data]
    assert [s["__key__"] for s in Dataset(tmp_path, unit="member")] == ["0007.cls", "0007.img"]


def test_a_repeated_field_is_an_error(tmp_path):
    write(tmp_path, {"a.tar": tar_of([("1.jpg", b"a"), ("1.JPG", b"b"), ("2.jpg", b"c")])})
    with pytest.raises(DamagedError, match=r"a\.tar: member '1\.JPG' repeats"):
        list(Dataset(tmp_path))
    assert [sample["jpg"] for sample in Dataset(tmp_path, on_error="skip")] == [b"c"]


@pytest.mark.parametrize("kind", ["tar", "tgz", "zip"])
def test_an_archive_cut_anywhere_is_named_and_gives_only_whole_samples(tmp_path, kind):
    members = list(pairs(range(3), size=600))
    data = zip_of(members) if kind == "zip" else tar_of(members, "gz" * (kind == "tgz"))
    end = 3 * 2560 + 512 if kind == "tar" else len(data)
    for cut in [*range(0, end, 256 if kind == "tar" else end // 20), end - 1]:
        seen = []
        with pytest.raises(DamagedError, match=rf"a\.{kind} is damaged"):
            seen.extend(Dataset(write(tmp_path, {f"a.{kind}": data[:cut]})))
        assert [(s["cls"], s["img"]) for s in seen] == [
            (members[2 * n][1], members[2 * n + 1][1]) for n in range(len(seen))
        ]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:2050] + b"!" + data[2051:], "no tar header at byte 2048"),
        (lambda data: data[:2048] + bytes(512) + data[2560:], "follows its end marker"),
        (lambda data: data + data, "follows its end marker"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "CRC"),
        (lambda data: b"<html>not found</html>" * 40, "no tar header at byte 0"),
    ],
)
def test_damage_that_tarfile_takes_for_the_end(tmp_path, spoil, cause):
    write(tmp_path, {"a.tar": spoil(tar_of(pairs(range(3))))})
    with pytest.raises(DamagedError, match=rf"a\.tar is damaged: .*{cause}"):
        list(Dataset(tmp_path))


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_an_absurd_size_is_refused_before_memory_is_taken(kind):
    info = tarfile.TarInfo("a.bin")
    info.size, info.type = 1 << 40, kind
    with pytest.raises(DamagedError, match="over the limit"):
        list(tardata(gzip.compress(info.tobuf(tarfile.GNU_FORMAT))))


@pytest.mark.filterwarnings("ignore:Overlapped entries")
def test_flipped_bytes_raise_nothing_but_damaged_error():
    members, generator, failures = list(pairs(range(3))), random.Random(0), 0
    archives = [(zipdata, zip_of(members, method)) for method in (0, 8, 12, 14)]
    archives += [(tardata, tar_of(members, method)) for method in ("gz", "bz2", "xz")]
    for read, data in archives * 150:
        spoiled = bytearray(data)
        spoiled[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        try:
            contents = [content for _, content in read(bytes(spoiled))]
        except DamagedError:
            failures += 1
        else:
            assert contents == [content for _, content in members]
    assert failures > 500


def test_a_zip_whose_directory_is_not_in_file_order(tmp_path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in pairs(range(5), size=2 << 20):
            archive.writestr(name, data)
        archive.filelist.reverse()
    dataset = Dataset(write(tmp_path, {"a.zip": buffer.getvalue()}), transform=number, read_ahead=1)
    assert list(dataset) == [4, 3, 2, 1, 0]
