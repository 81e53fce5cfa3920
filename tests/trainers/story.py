"""A trainer that a test writes out step by step."""

from tests.trainers.rig import Sidecar
from tests.trainers.script import Script, content

MARKER = {"layout": {"rules": {"marker": "DONE"}}}


def files(number, *paths):
    """Whole files, whose bytes tell which save wrote them."""
    return {path: content(path.rpartition(".")[2], number) for path in paths}


class Story(Script):
    def save(self, number, *paths, pause=4):
        self.wait(pause)
        for path, data in files(number, *paths).items():
            self.write(path, data if path.rpartition("/")[2].lower() != "done" else b"")
        return self

    def killed(self, *, after=1.0, bucket=None, **settings):
        """The machine vanishes, `after` seconds after the last operation."""
        return self._start(bucket, settings).run(self._timed(), rest=after)

    def exited(self, how="succeeded", *, bucket=None, **settings):
        return self._start(bucket, settings).run(self._timed(), how)

    def _start(self, bucket, settings):
        self._sidecar = Sidecar(bucket, **settings)
        return self._sidecar

    def _timed(self):
        start = self._sidecar.disk.now
        return [each._replace(time=start + each.time) for each in self.operations]


def listed(sidecar):
    return [(each.name, each.step) for each in sidecar.writer.entry.checkpoints]
