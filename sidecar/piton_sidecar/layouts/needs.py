"""The earlier saves that a framework needs beside the one that it resumes from."""

from collections.abc import Iterator, Mapping

from piton.config.layout import Needs
from piton_sidecar.layouts import names, records
from piton_sidecar.layouts.candidates import Candidate, Directory


def needed(
    save: Candidate, directory: Directory, rule: Needs, earlier: Mapping[str, bool]
) -> Iterator[str]:
    """`earlier`: the names of the saves before it, oldest first, and whether each is complete."""
    if rule.named_by and isinstance(path := records.value(save, directory, rule.named_by), str):
        yield names.join(save.beside, names.base(path.rstrip("/")))
    if rule.mentioned:
        mentions = {text for path in save.state for text in directory.contents(path).mentions}
        for name in earlier:
            beside = names.parent(name) == save.beside and names.base(name)
            if any(f"/{text}".endswith((f"/{name}", f"/{beside or name}")) for text in mentions):
                yield name
    if rule.siblings:
        yield from (name for name in earlier if is_sibling(save, name, rule))
    if rule.other_directories:
        newest = {names.parent(name): name for name, complete in earlier.items() if complete}
        yield from (name for folder, name in newest.items() if folder != save.beside)


def is_sibling(save: Candidate, name: str, rule: Needs | None) -> bool:
    if rule is None or rule.siblings is None or name == save.name:
        return False
    return names.parent(name) == save.beside and names.matches(names.base(name), [rule.siblings])
