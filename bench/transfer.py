"""`piton push` and `piton restore` beside s5cmd, mc, rclone and the AWS CLI, on one MinIO.

Rows: `large` is 2 x 1 GiB and `small` is 3,000 x 16 KiB, each way. On the slow link, which counts
bytes, `frozen` pushes a checkpoint of which 90% is unchanged, and `present` restores onto a volume
that still has it. Clients take turns, and every result is checked. For a quick look:

    python bench/transfer.py --scale 0.1 --repeats 1 --links loopback --clients piton s5cmd
"""

import argparse
import filecmp
import json
import os
import random
import secrets
import shutil
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench import _chart, _clients
from bench._clients import LIMIT, PITON
from bench._link import Link
from piton.store import Body
from piton.store.s3.client import Request
from tests.support import ROOT, tool
from tests.support.servers import Minio

ROWS = ("large", "small", "frozen", "present")
LINKS = ("loopback", "tls", "slow")


class Checkpoint:
    def __init__(self, root, count, size):
        self.root, self.size, self.total = root, size, count * size
        self.folder = root / "checkpoint-1"
        self.label = f"{count:,} x " + (
            f"{size >> 20:,} MiB" if size >> 20 else f"{size >> 10} KiB"
        )
        self.folder.mkdir(parents=True)
        for number in range(count):
            with (self.folder / f"shard-{number}.dat").open("wb") as file:
                _fill(file, size)
        (self.folder / "DONE").write_text("done")

    def train(self):
        """Become the next checkpoint, in which the last tenth of each file is new."""
        step = int(self.folder.name.rpartition("-")[2]) + 1
        self.folder = self.folder.rename(self.root / f"checkpoint-{step}")
        for path in self.folder.glob("*.dat"):
            with path.open("r+b") as file:
                file.seek(self.size - self.size // 10)
                _fill(file, self.size // 10)
        (self.folder / "DONE").write_text("done")

    def check(self, copy):
        names = os.listdir(self.folder)
        filecmp.clear_cache()
        same, _, _ = filecmp.cmpfiles(self.folder, copy / self.folder.name, names, shallow=False)
        if len(same) != len(names):
            raise SystemExit(f"{len(names) - len(same)} files in {copy} are missing or wrong")


def _fill(file, size):
    for start in range(0, size, 2**20):
        file.write(random.randbytes(min(2**20, size - start)))


class Site:
    """A server, and the way to it."""

    def __init__(self, server, link, work):
        self._server, self._link, self._work = server, link, work
        self._aws = server.env | ({"AWS_ENDPOINT_URL": link.endpoint} if link else {})
        self.target = work / "restored"

    @contextmanager
    def remote(self, client):
        bucket = self._server.make_bucket(f"bench-{secrets.token_hex(4)}")
        store = self._server.store(f"s3://{bucket}")
        if client == LIMIT:
            rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:PutObject"]}
            rule["Resource"] = f"arn:aws:s3:::{bucket}/*"
            policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]}).encode()
            store.client.call(Request("open", "PUT", query={"policy": ""}, body=Body.of(policy)))
        yield f"{bucket}/run"
        store.client.call(Request("delete", "DELETE", headers={"x-minio-force-delete": "true"}))
        # MinIO would empty its trash later, during another client's turn.
        for trash in (self._server.directory / "data/.minio.sys/tmp/.trash").iterdir():
            shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(self.target, ignore_errors=True)

    def run(self, client, way, checkpoint, remote):
        written = way == "down" and client != LIMIT
        local = self.target if written else checkpoint.root
        words = _clients.command(client, way, local, remote, large=checkpoint.size > 2**20)
        env = {"PATH": os.environ["PATH"]} | _clients.environment(client, self._aws, self._work)
        before = self._link and self._link.bytes[way]
        sample = _clients.measure(words, env)
        if self._link:
            sample["share"] = (self._link.bytes[way] - before) / checkpoint.total
        if written:
            checkpoint.check(self.target)
        return sample


def turn(site, client, row, checkpoint, rows):
    """One client's go at one checkpoint: pairs of a name and a sample."""
    with site.remote(client) as remote:
        up = site.run(client, "up", checkpoint, remote)
        down = site.run(client, "down", checkpoint, remote)
        if row in rows:
            yield f"{checkpoint.label} up", up
            yield f"{checkpoint.label} down", down
        if client != PITON or row != "large" or "share" not in up:
            return
        if "present" in rows:
            yield "restore of what is present", site.run(client, "down", checkpoint, remote)
        if "frozen" in rows:
            checkpoint.train()
            yield "push, 90% frozen", site.run(client, "up", checkpoint, remote)
            shutil.rmtree(site.target)
            site.run(client, "down", checkpoint, remote)


def on_link(name, options, clients, checkpoints, work):
    with ExitStack() as stack:
        server = stack.enter_context(Minio(work / f"minio-{name}", tls=name == "tls"))
        link = stack.enter_context(Link(server.port)) if name == "slow" else None
        site = Site(server, link, work)
        for row, checkpoint in checkpoints.items():
            extras = link and row == "large" and PITON in clients
            players = clients if row in options.rows else [PITON] * bool(extras)
            for repeat in range(options.repeats):
                for client in random.Random(repeat).sample(players, len(players)):
                    for label, sample in turn(site, client, row, checkpoint, options.rows):
                        print(f"{name}: {label}: {client} {sample['wall']:.2f} s", file=sys.stderr)
                        yield f"{label}, {name}", client, sample


def installed(name):
    try:
        return name in (PITON, LIMIT) or tool(name)
    except FileNotFoundError:
        print(f"{name} is not installed, and is left out", file=sys.stderr)
        return False


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--scale", type=float, default=1, help="of large sizes and small counts")
    parser.add_argument("--repeats", type=int, default=5)
    for flag, choices in (("--rows", ROWS), ("--links", LINKS), ("--clients", _clients.NAMES)):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    parser.add_argument("--directory", default="/dev/shm", help="with 8 GiB free at full scale")
    parser.add_argument("--output", type=Path, default=ROOT / ".work/bench")
    return parser.parse_args()


def main():
    options = arguments()
    clients = [
        each for name in filter(installed, options.clients) for each in _clients.variants(name)
    ]
    shapes = {}
    if set(options.rows) - {"small"}:
        shapes["large"] = (2, max(2, round(1024 * options.scale)) << 20)
    if "small" in options.rows:
        shapes["small"] = (max(1, round(3000 * options.scale)), 16 << 10)
    results = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory(prefix="piton-bench-", dir=options.directory) as work:
        checkpoints = {row: Checkpoint(Path(work, row), *shape) for row, shape in shapes.items()}
        for link in options.links:
            for row, client, sample in on_link(link, options, clients, checkpoints, Path(work)):
                results[row][client].append(sample)
    if not results:
        raise SystemExit("nothing was run: frozen and present need piton and the slow link")
    results = {row: {c: by[c] for c in clients if c in by} for row, by in results.items()}
    text = f"{_chart.table(results)}\n\n{_chart.summary(results)}\n"
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "transfer.md").write_text(text)
    (options.output / "transfer.svg").write_text(_chart.chart(results))
    (options.output / "transfer.json").write_text(json.dumps(results))
    print(f"{text}\nThe table, the chart and the samples are in {options.output}")


if __name__ == "__main__":
    main()
