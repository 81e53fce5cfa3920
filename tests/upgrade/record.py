"""python -m tests.upgrade.record

Has a released Piton store some runs, and packs each with its volume and with what that release
makes of it. A fixture stands for what users have, so add new ones and never replace one.
"""

import itertools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import click

from tests.support.runs import Run, keys, newest_entry, piton, write
from tests.upgrade import trainers

JSON_COMMANDS = (["ls"], ["status"], ["verify"], ["prune", "--dry-run", "--keep-last", "1"])
COPY_CURRENT = ["sh", "-c", 'cp -a "$0/current/" "$1"']


class Recording:
    def __init__(self, name, home):
        self.name, self.home, self.url = name, home, home / "store"
        self.volumes = trainers.node_directories(name, home / "volumes")
        self._numbers, self.runs = itertools.count(), []

    def launch(self, url, directory, *flags):
        home = self.home / f"run-{next(self._numbers)}"
        self.runs.append(Run(home, url, directory, ["--lease", 2, *flags]))
        return self.runs[-1]

    def start(self, directories, attempt):
        return trainers.start_nodes(self.launch, self.name, self.url, directories, attempt)

    def train(self):
        """Two saves are stored. The third is complete on the volume, or is left incomplete."""
        runs, out = self.start(self.volumes, "a"), self.volumes[0]
        write(out, trainers.SIDE_FILES | {"train.log": b"step 1\n"})
        for count, step in enumerate((100, 200), 1):
            trainers.save(self.name, step, self.volumes)
            runs[0].until(lambda count=count: len(newest_entry(self.url).checkpoints) >= count)
            runs[0].settle()
        if self.name == "incomplete":
            write(out, dict([*trainers.trainer_save(300).items()][:2]))
            runs[0].exit().ends()
            return
        if self.name == "best_and_draft":
            write(out, {"checkpoint-300/adapter.bin": bytes(2 << 20)})
            runs[0].until(lambda: any("adapter" in key for key in keys(self.url)))
        self.kill()
        trainers.save(self.name, 300, self.volumes)

    def describe(self):
        """This moves the run on, so the fixture is copied first."""
        found = {"home": str(self.home), "restored": {}}
        for command in JSON_COMMANDS:
            found[command[0]] = json.loads(piton(*command, self.url, "--json").stdout)
        for checkpoint in found["ls"]:
            out = self.home / "restored" / checkpoint["id"]
            done = piton("restore", self.url, out, "--checkpoint", checkpoint["id"], "--json")
            found["restore"] = json.loads(done.stdout)
            found["restored"][checkpoint["id"]] = trainers.digests(out)
        cache, copy = self.home / "follower", self.home / "followed"
        piton("follow", self.url, cache, "--", *COPY_CURRENT, cache, copy)
        found["followed"] = trainers.digests(copy)
        empty = trainers.node_directories(self.name, self.home / "empty")
        for attempt, directories in (("on a new disk", empty), ("on the volume", self.volumes)):
            found[attempt] = self.start(directories, attempt)[0].resume
            self.kill()
        return found

    def kill(self):
        for run in self.runs:
            run.kill()


@click.command()
@click.argument("release", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(trainers.NAMES))
def main(release, folder, names):
    """RELEASE is a checkout of it. With no NAMES, every layout is recorded into FOLDER."""
    os.environ["PYTHONPATH"] = f"{release}/library:{release}/sidecar"
    for name in names or trainers.NAMES:
        with tempfile.TemporaryDirectory(prefix="piton-") as temporary:
            recording, packed = Recording(name, Path(temporary)), Path(temporary, "packed")
            try:
                recording.train()
                for part in ("store", "volumes"):
                    shutil.copytree(recording.home / part, packed / part, symlinks=True)
                (packed / "released.json").write_text(json.dumps(recording.describe(), indent=1))
            finally:
                recording.kill()
            # This format keeps the nanoseconds by which a sidecar recognises its files.
            options = ["--format=posix", "--sort=name", "--owner=0", "--group=0", "-C", packed]
            subprocess.run(["tar", "czf", folder / f"{name}.tar.gz", *options, "."], check=True)


if __name__ == "__main__":
    main()
