"""The other checkpoints that a framework needs beside the one it resumes from."""

from collections.abc import Iterator, Mapping

from piton.config.layout import Needs
from piton_sidecar.layouts import names, records
from piton_sidecar.layouts.model import Evidence, Unit
from piton_sidecar.layouts.saves import Save


def needed(
    save: Save, evidence: Evidence, rule: Needs, earlier: Mapping[str, Unit]
) -> Iterator[str]:
    if rule.named_by and isinstance(path := records.value(save, evidence, rule.named_by), str):
        yield names.join(save.beside, names.base(path.rstrip("/")))
    if rule.mentioned:
        for path in save.state:
            yield from (names.join(save.beside, name) for name in evidence.contents(path).mentions)
    if rule.siblings:
        yield from (name for name in earlier if is_sibling(save, name, rule))
    if rule.other_directories:
        newest = {names.parent(name): name for name, unit in earlier.items() if not unit.problems}
        yield from (name for folder, name in newest.items() if folder != save.beside)


def is_sibling(save: Save, name: str, rule: Needs | None) -> bool:
    if rule is None or rule.siblings is None or name == save.name:
        return False
    return names.parent(name) == save.beside and names.matches(names.base(name), [rule.siblings])
