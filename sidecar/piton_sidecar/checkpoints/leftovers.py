"""What a trainer that exited 0 left behind, and no rule calls complete."""

from piton.errors import DiskError
from piton.run.names import key_for
from piton.transfer import Upload
from piton_sidecar.checkpoints.loose import unstored
from piton_sidecar.checkpoints.station import Station
from piton_sidecar.formats.checks import is_unreadable


def store_leftovers(station: Station, origin: str) -> None:
    """No restore reads them, but a wrong layout must not cost a finished job its result."""
    observer, transfer = station.observer, station.transfer
    view = observer.look(fresh=True)
    saves = [save for save in view.saves if not save.older]
    entries = unstored(observer, view)
    for save in saves:
        entries |= save.entries
    paths = sorted(path for path, entry in entries.items() if entry.kind == "file")
    for path in paths:
        if is_unreadable(flaw := observer.evidence.flaw(path)):
            raise DiskError(f"{observer.root / path} is not stored: {flaw}")
    if paths:
        folder = f"incomplete/{origin}"
        transfer.upload([Upload(f"{folder}/{key_for(p)}", observer.root / p) for p in paths])
        why = next(
            (f"{save.name}: {problem}" for save in saves for problem in save.unit.problems),
            paths[0],
        )
        station.status.warn(
            "IncompleteAtExit",
            f"the trainer left files that are no complete checkpoint ({why}); "
            f"they are in {transfer.store.url}/{folder}, and no restore reads them",
        )
