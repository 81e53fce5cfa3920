"""Two ranks with two workers each, in step through a process group, as a job would run them.

Each rank logs its batches and saves its loader's state after each. With STOP_AT, they wait to be
killed at that step. The dataset is older than the process group.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

from piton.compat.s3dataset import S3IterableDataset
from piton.data import Dataset
from tests.datasets.builders import number, same


def make_dataset(url, **options):
    return Dataset(url, transform=number, shuffle=True, shuffle_buffer=8, seed=5, **options)


def make_loader(dataset):
    return StatefulDataLoader(
        dataset, batch_size=4, num_workers=2, collate_fn=same, multiprocessing_context="fork"
    )


def train(rank, dataset, older, out, attempt):
    dist.init_process_group("gloo", f"file://{out}/group-{attempt}", rank=rank, world_size=2)
    (out / f"older-{rank}").write_text(json.dumps([older.rank, older.worker_dist([0, 1, 2])]))
    loader, saved = make_loader(dataset), out / f"state-{rank}"
    if saved.exists():
        loader.load_state_dict(torch.load(saved, weights_only=True))
    dataset.set_epoch(1)
    for step, batch in enumerate(loader, 1):
        dist.all_reduce(torch.ones(1))  # A rank with fewer batches would break this.
        with (out / f"batches-{rank}").open("a") as log:
            print(json.dumps(batch), file=log)
        torch.save(loader.state_dict(), saved)
        if step == int(os.environ.get("STOP_AT", 0)):
            (out / f"stopped-{rank}").touch()
            signal.pause()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    url, out = sys.argv[1], Path(sys.argv[2])
    shared = (make_dataset(url), S3IterableDataset(url), out, os.getpid())
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=train, args=(rank, *shared)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
