"""What the check for NaN costs: `piton push` of 2 x 1 GiB over TLS, with and without it.

The files hold finite random weights. For the run without the check, one byte of each header is
changed, so that the same bytes are in a format that Piton does not examine. Runs take turns.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from bench._clients import PITON
from bench._site import Checkpoint, Site
from piton.run import Journal
from tests.support.servers import Minio

TENSOR_BYTES = 8 << 20


def fill(checkpoint, dtype):
    values = np.random.default_rng(0).normal(0, 0.02, TENSOR_BYTES // 2).astype("f4")
    block = (values.view("u2")[1::2] if dtype == "BF16" else values).tobytes()[:TENSOR_BYTES]
    starts = range(0, checkpoint.size, TENSOR_BYTES)
    shape = [TENSOR_BYTES // (2 if dtype == "BF16" else 4)]
    tensors = {
        f"{at}.weight": {"dtype": dtype, "shape": shape, "data_offsets": [at, at + TENSOR_BYTES]}
        for at in starts
    }
    header = json.dumps(tensors).encode().ljust(1 << 15)
    for path in checkpoint.folder.glob("*.dat"):
        with path.open("wb") as file:
            file.writelines([len(header).to_bytes(8, "little"), header, *[block] * len(starts)])


def set_examined(checkpoint, examined):
    for path in checkpoint.folder.glob("*.dat"):
        with path.open("r+b") as file:
            file.seek(8)
            file.write(b"{" if examined else b"?")
    (checkpoint.folder / "DONE").write_text("done")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", choices=["BF16", "F32"], default="BF16")
    options = parser.parse_args()
    samples = defaultdict(list)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as home,
        Minio(Path(home, "minio"), tls=True) as server,
    ):
        site, checkpoint = Site(server, None, Path(home)), Checkpoint(Path(home, "out"), 2, 1 << 30)
        fill(checkpoint, options.dtype)
        for examined in [False, True] * options.rounds:
            set_examined(checkpoint, examined)
            with site.remote(PITON) as remote:
                samples[examined].append(site.run(PITON, "up", checkpoint, remote))
                healthy = Journal(server.store(f"s3://{remote}")).newest().newest.healthy
                if healthy != (examined or None):
                    sys.exit(f"the checkpoint's health is {healthy}")
    for examined, found in samples.items():
        cpu = sorted(each["cpu"] for each in found)
        print(
            f"{'with' if examined else 'without'} the check: {statistics.median(cpu):.2f} CPU "
            f"seconds ({cpu[0]:.2f}-{cpu[-1]:.2f}), {max(each['memory'] for each in found):.0f} MiB"
        )


if __name__ == "__main__":
    main()
