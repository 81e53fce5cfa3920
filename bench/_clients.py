"""The command lines that bench/transfer.py compares, and how one is measured."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from tests.support import tool

PITON, LIMIT = "piton", "no work"
PROGRAM = Path(sys.executable).with_name("piton")
FAST = (PITON, "s5cmd", "s5cmd tuned", "mc", "mc tuned", "rclone tuned", LIMIT)
ALL = (*FAST[:-1], "rclone", "aws", "aws tuned", LIMIT)

_PEERS = {
    # name: the command up, the command down, tuning for large files, tuning for small ones
    "s5cmd": (
        "{flags} {local}/ s3://{remote}/",
        "{flags} s3://{remote}/* {local}/",
        "cp --concurrency 16 --part-size 32",
        "--numworkers 128 cp",
    ),
    "mc": (
        "--quiet mirror {flags} {local} bench/{remote}",
        "--quiet mirror {flags} bench/{remote} {local}",
        "",
        "--max-workers 64",
    ),
    "rclone": (
        "copy {flags} {local} bench:{remote}",
        "copy {flags} bench:{remote} {local}",
        "--s3-upload-concurrency 8 --s3-chunk-size 32M --multi-thread-streams 8 "
        "--multi-thread-cutoff 32M --multi-thread-chunk-size 32M --s3-disable-checksum {lean}",
        "--transfers 64 --checkers 64 --s3-no-head-object {lean}",
    ),
    "aws": (
        "s3 sync --quiet {local} s3://{remote}",
        "s3 sync --quiet s3://{remote} {local}",
        "",
        "",
    ),
}
_LEAN = "--ignore-checksum --no-check-dest --s3-no-head --s3-no-check-bucket --use-server-modtime"
_AWS_TUNED = """[default]
s3 =
  max_concurrent_requests = 32
  multipart_chunksize = 32MB
  payload_signing_enabled = false
"""

# A child's peak memory starts at its parent's, so the parent is as small as Python gets.
_MEASURE = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start = time.perf_counter()
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, use = os.wait4(child, 0)
print([time.perf_counter() - start, use.ru_utime + use.ru_stime, use.ru_maxrss / 1024])
sys.exit(bool(status))
"""


def command(client, way, local, remote, *, large):
    """For the limit, `local` is the source in both directions."""
    name, url = client.removesuffix(" tuned"), f"s3://{remote}"
    if name == LIMIT:
        return [sys.executable, "-P", Path(__file__).with_name("_no_work.py"), way, local, url]
    if name == PITON:
        words = ["push", local, url, "--marker", "DONE"] if way == "up" else ["restore", url, local]
        return [PROGRAM, *words]
    up, down, for_large, for_small = _PEERS[name]
    flags = (for_large if large else for_small) if client != name else "cp" * (name == "s5cmd")
    if (client, way, large) == ("mc tuned", "up", True):
        flags = "--checksum CRC32C"  # In place of SHA-256, which is most of its work.
    line = (up if way == "up" else down).format(
        flags=flags.format(lean=_LEAN), local=shlex.quote(str(local)), remote=remote
    )
    return [tool(name), *shlex.split(line)]


def environment(client, aws, home):
    """All that a client sees, so that none reads the user's own settings."""
    url = urlsplit(aws["AWS_ENDPOINT_URL"])
    login = f"{aws['AWS_ACCESS_KEY_ID']}:{aws['AWS_SECRET_ACCESS_KEY']}"
    env = aws | {
        "HOME": str(home),
        "S3_ENDPOINT_URL": url.geturl(),
        "MC_HOST_bench": f"{url.scheme}://{login}@{url.netloc}",
        "RCLONE_CONFIG_BENCH_TYPE": "s3",
        "RCLONE_CONFIG_BENCH_PROVIDER": "Minio",
        "RCLONE_CONFIG_BENCH_ENV_AUTH": "true",
        "RCLONE_CONFIG_BENCH_ENDPOINT": url.geturl(),
    }
    if "AWS_CA_BUNDLE" in env:
        env["SSL_CERT_FILE"] = env["AWS_CA_BUNDLE"]
        if client.startswith("rclone"):
            del env["AWS_CA_BUNDLE"]  # rclone refuses to start with it.
    if client == "mc tuned":
        env |= {"MC_UPLOAD_MULTIPART_THREADS": "8", "MC_UPLOAD_MULTIPART_SIZE": "32MiB"}
    if client == "aws tuned":
        (home / "tuned").write_text(_AWS_TUNED)
        env["AWS_CONFIG_FILE"] = str(home / "tuned")
    return env


def measure(words, env):
    """Wall and CPU seconds, and peak MiB, process start included."""
    launcher = [sys.executable, "-SIc", _MEASURE, *map(str, words)]
    result = subprocess.run(launcher, env=env, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{shlex.join(map(str, words))} failed:\n{result.stderr[-2000:]}")
    return dict(zip(("wall", "cpu", "memory"), json.loads(result.stdout), strict=True))
