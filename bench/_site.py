"""The checkpoints that bench/transfer.py moves, and the server that takes them."""

import filecmp
import json
import os
import random
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from bench import _clients
from bench._clients import LIMIT
from bench._link import BYTES_PER_SECOND
from piton.store import Body
from piton.store.s3.client import Request

filecmp.BUFSIZE = 2**20


class Checkpoint:
    def __init__(self, root, count, size):
        self.root, self.size, self.total = root, size, count * size
        self.folder = root / "checkpoint-1"
        self.label = f"{count:,} \N{MULTIPLICATION SIGN} " + (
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

    def save_at_the_links_pace(self, root):
        """Write a copy as a trainer would: shard after shard, and then the marker."""
        (root / self.folder.name).mkdir()
        due = time.monotonic()
        for path in [*self.folder.glob("*.dat"), self.folder / "DONE"]:
            with path.open("rb") as old, (root / self.folder.name / path.name).open("wb") as new:
                while block := old.read(2**20):
                    due += len(block) / BYTES_PER_SECOND
                    time.sleep(max(0, due - time.monotonic()))
                    new.write(block)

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

    def environment(self, client):
        return {"PATH": os.environ["PATH"]} | _clients.environment(client, self._aws, self._work)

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
        before = self._link and self._link.bytes[way]
        server_cpu = usage(self._server.process.pid)["cpu"]
        sample = _clients.measure(words, self.environment(client))
        sample["server"] = usage(self._server.process.pid)["cpu"] - server_cpu
        if self._link:
            sample["share"] = (self._link.bytes[way] - before) / checkpoint.total
        if written:
            checkpoint.check(self.target)
        return sample

    @contextmanager
    def beside_piton(self, remote, *flags):
        """A `piton run` that is ready, with a command that waits for its input to end."""
        words = [_clients.PROGRAM, "run", "--store", f"s3://{remote}", "--marker", "DONE"]
        words += ["--checkpoints", self.target, *flags, "--", "sh", "-c", "echo; cat"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(words, env=self.environment("piton"), text=True, **pipes) as piton:
            piton.stdout.readline()
            yield piton
            _, log = piton.communicate()
        if piton.returncode:
            sys.exit(f"piton run failed:\n{log}")

    def last_byte_to_commit(self, checkpoint, remote):
        with self.beside_piton(remote) as piton:
            checkpoint.save_at_the_links_pace(self.target)
            written = time.monotonic()
            await_commit(piton)
            sample = {"wall": time.monotonic() - written, **usage(piton.pid)}
        shutil.rmtree(self.target)
        self.run("piton", "down", checkpoint, remote)
        return sample


def await_commit(piton):
    if not any("piton: stored checkpoint" in line for line in piton.stderr):
        sys.exit("piton run ended without a commit")


def usage(pid):
    """CPU seconds and peak MiB of a running process."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return {"cpu": sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), "memory": int(peak) / 1024}
