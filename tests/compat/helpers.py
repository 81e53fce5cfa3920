import subprocess
import sys
from types import SimpleNamespace

from piton.compat.coach import DataStoreParameters, S3DataStore, S3DataStoreParameters
from piton.run import FileRecord
from piton.transfer import Transfer, Upload
from tests.support import ROOT


def keys(store):
    """All keys but the ledger and the heartbeat."""
    return [i.key for i in store.list() if i.key not in (".piton-ledger", ".piton-heartbeat")]


def write(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


def tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def checkpoint(number, *, pointer=True):
    name = f"{number}_Step-{number * 100}.ckpt"
    files = {f"{name}.{end}": f"{end} of {number}".encode() for end in ("data-0", "index", "meta")}
    return files | ({".coach_checkpoint": name.encode()} if pointer else {})


def commit(run, scratch, name, files, pointers=()):
    """Store files as a run's checkpoint, and return their records."""
    directory = write(scratch / name, files)
    uploads = [Upload(f"checkpoints/{name}/{path}", directory / path) for path in files]
    return [
        FileRecord(path, "file", 0o644, 0, upload.key, content, pointer=path in pointers)
        for path, upload, content in zip(files, uploads, Transfer(run).upload(uploads), strict=True)
    ]


def data_store(endpoint, bucket, directory, *, timeout=60, lease=30, **options):
    base = DataStoreParameters("s3", "", "")
    params = S3DataStoreParameters(base, None, endpoint, bucket, str(directory), **options)
    return S3DataStore(params, timeout=timeout, lease=lease)


def graph_manager(**methods):
    return SimpleNamespace(task_parameters=SimpleNamespace(), **methods)


def start(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, **options)


def oracle(name):
    """The Python of an environment that holds another project's released code."""
    import pytest  # Not at the top, where every child process would pay for it.

    python = ROOT / ".work" / name / "bin/python"
    if not python.exists():
        pytest.skip(f".work/{name} is absent; `make setup` builds it")
    return python
