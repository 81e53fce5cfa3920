"""One pass over tar shards and over small objects: Piton, s3torchconnector and webdataset.

Every pass runs in a fresh fork, as a loader's worker does, from making the dataset to its last
sample. Imports are outside the timing, since all three pay for PyTorch. For a quick look:

    python bench/datasets.py --repeats 1 --links tls
"""

import argparse
import gc
import io
import json
import os
import random
import resource
import sys
import tarfile
import tempfile
import time
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# This file's folder leaves the path: its name would shadow the `datasets` package.
sys.path[:1] = [str(ROOT), str(ROOT / ".work/bench-datasets")]

import minio  # noqa: E402
import webdataset  # noqa: E402
from s3torchconnector import S3ClientConfig, S3IterableDataset  # noqa: E402
from webdataset.tariterators import group_by_keys, tar_file_expander  # noqa: E402

from bench._chart import middle, spread  # noqa: E402
from bench._link import LINKS, Link  # noqa: E402
from piton.data import Dataset  # noqa: E402
from tests.support.servers import Minio  # noqa: E402

KIB, MIB = 1 << 10, 1 << 20
CUT_OFF_SECONDS = 1
"""After this long a slow reader of small objects is stopped, and its figures are extrapolated."""


@dataclass
class Work:
    name: str
    url: str
    links: list
    """Presigned, since webdataset reaches S3 only through curl."""
    samples: int
    size: int
    archives: bool


def piton(work):
    field = "bin" if work.archives else "data"
    return (sample[field] for sample in Dataset(work.url))


def objects(work):
    return S3IterableDataset.from_prefix(
        work.url,
        region=os.environ["AWS_REGION"],
        endpoint=os.environ["AWS_ENDPOINT_URL"],
        s3client_config=S3ClientConfig(force_path_style=True),
    )


def members(files):
    for file in files:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                data = archive.extractfile(member).read()
                if member.name.endswith(".bin"):
                    yield data


def connector(work):
    return members(objects(work)) if work.archives else (each.read() for each in objects(work))


def tuned_connector(work):
    """It has no option to read ahead across objects, but a careful user can add threads."""
    if work.archives:
        return members(ahead(lambda each: each.prefetch() or each, objects(work), 2))
    return ahead(lambda each: each.read(), objects(work), 32)


def curl(link):
    with webdataset.gopen(link) as stream:
        return stream.read()


def tuned_web(work):
    """It does not read ahead either. So each thread has a curl that fetches a whole object."""
    if work.archives:
        shards = ({"url": "", "stream": io.BytesIO(data)} for data in ahead(curl, work.links, 4))
        return (sample["bin"] for sample in group_by_keys(tar_file_expander(shards)))
    return ahead(curl, work.links, 8)


def ahead(function, items, threads):
    """Like a pool's `map`, but with a bound on what it holds."""
    pool, queue = ThreadPoolExecutor(threads), deque()
    try:
        for item in items:
            queue.append(pool.submit(function, item))
            if len(queue) > 4 * threads:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


READERS = {
    "piton": piton,
    "s3torchconnector": connector,
    "s3torchconnector tuned": tuned_connector,
    "webdataset tuned": tuned_web,
}


def shard(number, samples, size):
    generator, buffer = random.Random(number), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for sample in range(samples):
            for field, data in (("cls", b"7"), ("bin", generator.randbytes(size))):
                info = tarfile.TarInfo(f"{number}-{sample}.{field}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def make_works(server, endpoint, options):
    bucket = server.make_bucket()
    store = server.store(f"s3://{bucket}")
    signer = minio.Minio(
        endpoint.partition("://")[2],
        access_key=server.access_key,
        secret_key=server.secret_key,
        region=server.region,
        secure=endpoint.startswith("https"),
    )

    def upload(name, keys, make, samples, size):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: store.put(keys[n], make(n)), range(len(keys))))
        links = [signer.presigned_get_object(bucket, key) for key in keys]
        url = f"s3://{bucket}/{keys[0].partition('/')[0]}/"
        return Work(name, url, links, samples, size, keys[0].endswith(".tar"))

    for kib in options.sample_kib:
        each = options.shard_mib * MIB // (kib * KIB)
        yield upload(
            f"{options.shards} tars of {each:,} \N{MULTIPLICATION SIGN} {kib} KiB",
            [f"tar-{kib}/{n:04}.tar" for n in range(options.shards)],
            lambda n, each=each, kib=kib: shard(n, each, kib * KIB),
            each * options.shards,
            kib * KIB,
        )
    if options.objects:
        yield upload(
            f"{options.objects:,} objects of {options.object_kib} KiB",
            [f"small/{n:07}.bin" for n in range(options.objects)],
            lambda n: random.Random(n).randbytes(options.object_kib * KIB),
            options.objects,
            options.object_kib * KIB,
        )


def one_pass(reader, work):
    stoppable = not work.archives and reader not in (piton, tuned_connector)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start, first, count = clocks(), None, 0
    samples = reader(work)
    for data in samples:
        if len(data) != work.size:
            raise RuntimeError(f"a sample has {len(data)} of {work.size} bytes")
        first, count = first or clocks(), count + 1
        if stoppable and count > 1 and time.perf_counter() - first[0] > CUT_OFF_SECONDS:
            break
    else:
        if count != work.samples:
            raise RuntimeError(f"read {count} of {work.samples} samples")
    scale = (work.samples - 1) / (count - 1)  # Not for the start, which is paid once.
    wall, cpu = (b - a + (c - b) * scale for a, b, c in zip(start, first, clocks(), strict=True))
    memory = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / KIB
    samples.close()  # So that no curl runs on into the next pass.
    return {"wall": wall, "cpu": cpu, "memory": memory, "extrapolated": count < work.samples}


def clocks():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime


def measure(reader, work):
    receive, send = os.pipe()
    gc.freeze()  # A collection in the child would copy all of PyTorch's pages.
    if (pid := os.fork()) == 0:
        try:
            os.write(send, json.dumps(one_pass(reader, work)).encode())
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(send)
    with open(receive) as pipe:
        result = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(result) if result else sys.exit(f"{work.name}: a pass failed")


def compare(work, repeats):
    """Each round has every reader once, in an order that rotates."""
    names, results = deque(READERS), {name: [] for name in READERS}
    measure(piton, work)  # Warms the server.
    for _ in range(repeats):
        for name in names:
            results[name].append(measure(READERS[name], work))
        names.rotate()
    return results


def show(row, results):
    def cell(name):
        passes = results[name]
        return spread([each["wall"] for each in passes]) + " †" * passes[0]["extrapolated"]

    def pair(figure, digits):
        return ", ".join(f"{middle(results[name], figure):.{digits}f}" for name in ("piton", best))

    best = min(READERS.keys() - {"piton"}, key=lambda name: middle(results[name], "wall"))
    speed = middle(results[best], "wall") / middle(results["piton"], "wall")
    cells = (row, *map(cell, READERS), f"{speed:.2f}", pair("cpu", 2), pair("memory", 0))
    print(f"| {' | '.join(cells)} |", flush=True)


def on_link(name, options):
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(dir=options.directory))
        server = stack.enter_context(Minio(directory, tls=name != "plain"))
        endpoint = (stack.enter_context(Link(server)) if name == "slow" else server).endpoint
        for variable in list(os.environ):
            if variable.upper().startswith(("AWS_", "WORLD_SIZE")) or "proxy" in variable.lower():
                del os.environ[variable]
        os.environ.update(server.env, AWS_ENDPOINT_URL=endpoint)
        if server.ca_bundle:
            os.environ.update(SSL_CERT_FILE=server.ca_bundle, CURL_CA_BUNDLE=server.ca_bundle)
        for work in make_works(server, endpoint, options):
            yield f"{work.name}, {LINKS[name]}", compare(work, options.repeats)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=["tls", "slow"])
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--shard-mib", type=int, default=32)
    parser.add_argument("--sample-kib", type=int, nargs="*", default=[128])
    parser.add_argument("--objects", type=int, default=1000)
    parser.add_argument("--object-kib", type=int, default=16)
    parser.add_argument("--directory", default="/dev/shm", help="for the server's data")
    parser.add_argument("--output", type=Path, default=ROOT / ".work/bench")
    options = parser.parse_args()

    print(
        "| Work | Piton, s | s3torchconnector, s | s3torchconnector with threads, s "
        "| webdataset with threads, s | Piton's speed "
        "| CPU, s: Piton, peer | Added MiB: Piton, peer |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    everything = {}
    for link in options.links:
        for row, results in on_link(link, options):
            everything[row] = results
            show(row, results)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "datasets.json").write_text(json.dumps(everything))


if __name__ == "__main__":
    main()
