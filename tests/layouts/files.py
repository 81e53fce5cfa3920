"""Small files in the frameworks' formats. Each holds its step, so that saves differ."""

import io
import json
import pickle
import zipfile


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def pickled(step, **values):
    return pickle.dumps({"global_step": step, **values}, protocol=2)


def torch(step, **values):
    return zipped({"archive/data.pkl": pickled(step, **values), "archive/version": "3"})


def safetensors(step):
    header = json.dumps({"w": {"dtype": "U8", "shape": [200], "data_offsets": [0, 200]}}).encode()
    return len(header).to_bytes(8, "little") + header + opaque(step, 200)


def hdf5(step):
    superblock = b"\x89HDF\r\n\x1a\n\x02\x08\x08\x00" + bytes(16) + (256).to_bytes(8, "little")
    return superblock + opaque(step, 256 - len(superblock))


def tf_index(step):
    return opaque(step, 56) + bytes.fromhex("57fb808b247547db")


def opaque(step, size=6000):
    return (b"%08d" % step * size)[:size]


def as_json(**values):
    return json.dumps(values).encode()
