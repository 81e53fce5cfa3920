"""`piton push` and `piton restore` beside s5cmd, mc, rclone and the AWS CLI, on one MinIO.

Rows: `large` is 2 x 1 GiB and `small` is 3,000 x 16 KiB, each way. Three more run on the slow link,
which counts bytes. `frozen` pushes a checkpoint of which 90% is unchanged, and `present` restores
onto a volume that still has it. `tail` is the time from a save's last byte to its commit, for 8
shards that are written at the link's pace; the peers copy them afterwards. Clients take turns, and
every result is checked. For a quick look:

    python bench/transfer.py --scale 0.1 --repeats 1 --links loopback --clients piton s5cmd
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench import _chart, _clients
from bench._clients import LIMIT, PITON
from bench._link import Link
from bench._site import Checkpoint, Site
from tests.support import ROOT, tool
from tests.support.servers import Minio

ROWS = ("large", "small", "tail", "frozen", "present")
LINKS = ("loopback", "tls", "slow")


def turn(site, client, row, checkpoint, rows):
    """One client's go at one checkpoint: pairs of a name and a sample."""
    with site.remote(client) as remote:
        if row == "tail":
            yield (
                f"{checkpoint.label} after the last byte",
                (
                    site.last_byte_to_commit(checkpoint, remote)
                    if client == PITON
                    else site.run(client, "up", checkpoint, remote)
                ),
            )
            return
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
            if row == "tail" and not link:
                continue
            extras = link and row == "large" and PITON in clients
            players = clients if row in options.rows else [PITON] * bool(extras)
            first = defaultdict(dict)
            for repeat in range(options.repeats):
                for client in random.Random(repeat).sample(players, len(players)):
                    for label, sample in turn(site, client, row, checkpoint, options.rows):
                        print(f"{name}: {label}: {client} {sample['wall']:.2f} s", file=sys.stderr)
                        first[label].setdefault(client, sample["wall"])
                        yield f"{label}, {name}", client, sample
                if options.finalists:
                    players = finalists(first, players, options.finalists)


def finalists(walls, players, count):
    """Piton, the limit, and the peers that were fastest in some direction."""
    kept = {PITON, LIMIT}
    for by_client in walls.values():
        kept.update(sorted(by_client.keys() - {PITON, LIMIT}, key=by_client.get)[:count])
    return [client for client in players if client in kept]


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
    parser.add_argument(
        "--finalists", type=int, default=1, help="repeat only so many of the fastest peers; 0: all"
    )
    for flag, choices in (("--rows", ROWS), ("--links", LINKS), ("--clients", _clients.NAMES)):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    parser.add_argument("--directory", default="/dev/shm", help="with 10 GiB free at full scale")
    parser.add_argument("--output", type=Path, default=ROOT / ".work/bench")
    return parser.parse_args()


def main():
    options = arguments()
    clients = [
        each for name in filter(installed, options.clients) for each in _clients.variants(name)
    ]
    shapes = {}
    if set(options.rows) - {"small", "tail"}:
        shapes["large"] = (2, max(2, round(1024 * options.scale)) << 20)
    if "small" in options.rows:
        shapes["small"] = (max(1, round(3000 * options.scale)), 16 << 10)
    if "tail" in options.rows and "slow" in options.links:
        shapes["tail"] = (8, max(2, round(128 * options.scale)) << 20)
    results = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory(prefix="piton-bench-", dir=options.directory) as work:
        checkpoints = {row: Checkpoint(Path(work, row), *shape) for row, shape in shapes.items()}
        for link in options.links:
            for row, client, sample in on_link(link, options, clients, checkpoints, Path(work)):
                results[row][client].append(sample)
    if not results:
        raise SystemExit("nothing was run: tail, frozen and present need piton and the slow link")
    results = {row: {c: by[c] for c in clients if c in by} for row, by in results.items()}
    text = f"{_chart.table(results)}\n\n{_chart.summary(results)}\n"
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "transfer.md").write_text(text)
    (options.output / "transfer.svg").write_text(_chart.chart(results))
    (options.output / "transfer.json").write_text(json.dumps(results))
    print(f"{text}\nThe table, the chart and the samples are in {options.output}")


if __name__ == "__main__":
    main()
