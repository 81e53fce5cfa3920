"""What a finished save teaches about the saves that will follow it."""

from piton_sidecar.layouts import markers
from piton_sidecar.layouts.history import SavePattern
from piton_sidecar.layouts.judge import Judge
from piton_sidecar.layouts.patterns import pattern_of
from piton_sidecar.layouts.saves import Save


def pattern(save: Save, judge: Judge, pause: float | None = None) -> SavePattern:
    candidate, directory = save.candidate, judge.directory
    if candidate and all(directory.has(*item) for item in candidate.files.items()):
        return pattern_of(save, markers.counted(candidate, directory, judge.labeller.rules), pause)
    return pattern_of(save, (), pause)


def learn(save: Save, successor: Save, judge: Judge, *, watching: bool) -> None:
    """Add a typical save to the history. It is not `watching` if the saves were found at rest."""
    if not _is_typical(save, successor, judge):
        return
    history, pause = judge.history, max(0.0, successor.began - save.ended) or None
    new = pattern(save, judge, pause)._replace(unsure=save.unsure_start)
    only = history.patterns[0] if len(history.patterns) == 1 else None
    # Rotation deletes the oldest save file by file, so it may not show a whole save.
    if only and not watching and only.usage.keys() < new.usage.keys():
        history.replace_only(new)
    else:
        history.add(new)


def _is_typical(save: Save, successor: Save, judge: Judge) -> bool:
    directory = judge.directory
    proofs = [problem for problem in save.proofs or () if not problem.elsewhere]
    on_disk = [path for path, stat in save.state().items() if directory.has(path, stat)]
    if judge.labeller.has_marker or any(directory.contents(path).flaw for path in on_disk):
        return bool(save.complete) or not proofs
    if successor.unsure_start or _was_seen_too_late(save, successor, judge):
        return False
    return bool(save.moved_on or save.complete or not save.known)


def _was_seen_too_late(save: Save, successor: Save, judge: Judge) -> bool:
    """Its optimizer may be gone unseen. Learning from it would confirm later saves too soon."""
    return not save.uploaded and any(
        len(usages) > 1 or path not in successor.parts
        for path, usages in save.usual.items()
        if judge.is_overwritten(path, save)
    )
