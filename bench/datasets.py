"""One pass over tar shards and over small objects: Piton, s3torchconnector and webdataset.

Every pass runs in a fresh fork, from making the dataset to its last sample, and must return each
sample's bytes. Imports are outside the timing, since all three pay for PyTorch.
"""

import argparse
import io
import json
import os
import random
import resource
import statistics
import sys
import tarfile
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
from rich.console import Console  # noqa: E402
from rich.table import Table  # noqa: E402
from s3torchconnector import S3ClientConfig, S3IterableDataset  # noqa: E402
from webdataset.tariterators import url_opener  # noqa: E402

from piton.data import Dataset  # noqa: E402
from tests.support.proxy import Proxy  # noqa: E402
from tests.support.servers import Minio  # noqa: E402

KIB, MIB = 1 << 10, 1 << 20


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


def connector(work, ahead=0):
    readers = S3IterableDataset.from_prefix(
        work.url,
        region=os.environ["AWS_REGION"],
        endpoint=os.environ["AWS_ENDPOINT_URL"],
        s3client_config=S3ClientConfig(force_path_style=True),
    )
    for reader in prefetched(readers, ahead):
        if not work.archives:
            yield reader.read()
            continue
        with tarfile.open(fileobj=reader, mode="r:") as archive:
            for member in archive:
                data = archive.extractfile(member).read()
                if member.name.endswith(".bin"):
                    yield data


def tuned_connector(work):
    """It has no option to read ahead across objects, but a careful user can add that."""
    return connector(work, ahead=1 if work.archives else 32)


def prefetched(readers, ahead):
    queue = deque()
    for reader in readers:
        reader.prefetch()
        queue.append(reader)
        if len(queue) > ahead:
            yield queue.popleft()
    yield from queue


def web(work):
    if work.archives:
        return (sample["bin"] for sample in webdataset.WebDataset(work.links, shardshuffle=False))
    return (opened["stream"].read() for opened in url_opener({"url": url} for url in work.links))


READERS = {
    "piton": piton,
    "s3torchconnector": connector,
    "s3torchconnector, prefetching": tuned_connector,
    "webdataset": web,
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
        endpoint.removeprefix("http://"),
        access_key=server.access_key,
        secret_key=server.secret_key,
        region=server.region,
        secure=False,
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
            f"{options.shards} shards of {each:,} x {kib} KiB",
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
    if reader is web and not work.archives:
        # It starts a process for each object, so a tenth of them shows its rate.
        work.links = work.links[: max(1, work.samples // 10)]
        work.samples = len(work.links)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    sizes = [len(data) for data in reader(work)]
    seconds = time.perf_counter() - start
    if sizes != [work.size] * work.samples:
        raise RuntimeError(f"read {len(sizes)} of {work.samples} samples, {sum(sizes)} bytes")
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    cpu = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
    return {
        "samples_per_second": work.samples / seconds,
        "cpu_us_per_sample": cpu / work.samples * 1e6,
        "memory_mib": (own.ru_maxrss - memory) / KIB,
    }


def measure(reader, work):
    receive, send = os.pipe()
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


def compare(work, runs):
    """Each round has every reader once, in an order that rotates."""
    names, results = deque(READERS), {name: [] for name in READERS}
    measure(piton, work)  # Warms the server.
    for _ in range(runs):
        for name in names:
            results[name].append(measure(READERS[name], work))
        names.rotate()
    return results


def show(work, results):
    def median(name, figure):
        return statistics.median(result[figure] for result in results[name])

    columns = ["reader", "samples/s", "least to most", "MiB/s", "CPU µs/sample", "added MiB"]
    table = Table(*columns, "Piton's speed-up", title=work.name)
    for name, passes in results.items():
        rates = [result["samples_per_second"] for result in passes]
        rate = statistics.median(rates)
        table.add_row(
            name,
            f"{rate:,.0f}",
            f"{min(rates):,.0f} to {max(rates):,.0f}",
            f"{rate * work.size / MIB:,.0f}",
            f"{median(name, 'cpu_us_per_sample'):,.0f}",
            f"{median(name, 'memory_mib'):,.0f}",
            f"{median('piton', 'samples_per_second') / rate:.2f}",
        )
    Console(width=120).print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--shard-mib", type=int, default=48)
    parser.add_argument("--sample-kib", type=int, nargs="*", default=[128, 16])
    parser.add_argument("--objects", type=int, default=1000)
    parser.add_argument("--object-kib", type=int, default=16)
    parser.add_argument("--slow", action="store_true", help="add 20 ms, at 80 MB/s a connection")
    parser.add_argument("--json", type=Path, help="also write every pass to this file")
    options = parser.parse_args()

    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy") or name == "WORLD_SIZE":
            del os.environ[name]
    everything = {}
    with ExitStack() as stack:
        link = server = stack.enter_context(Minio())
        if options.slow:
            link = stack.enter_context(Proxy(server))
            link.delay(0.02)
            link.throttle(80e6)
        os.environ.update(link.env)
        for work in make_works(server, link.endpoint, options):
            everything[work.name] = compare(work, options.runs)
            show(work, everything[work.name])
    if options.json:
        options.json.write_text(json.dumps(everything, indent=1))


if __name__ == "__main__":
    main()
