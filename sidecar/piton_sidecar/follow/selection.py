"""Which of a checkpoint's files a follower receives. No I/O."""

import posixpath
from collections.abc import Sequence
from fnmatch import fnmatchcase

from piton.run import FileRecord
from piton.run.names import parents


def folder_of(name: str, files: Sequence[FileRecord]) -> str:
    """The checkpoint's own folder. Empty where its files lie in the trainer's directory itself."""
    return name if any(file.path.startswith(f"{name}/") for file in files) else ""


def select(files: Sequence[FileRecord], include: Sequence[str]) -> list[FileRecord]:
    """The files that match, and whatever their links lead to."""
    if not include:
        return list(files)
    globs = [each for glob in include for each in _spellings(posixpath.normpath(glob).strip("/"))]
    chosen = {file.path for file in files if file.kind != "dir" and _matches(file.path, globs)}
    links = [file for file in files if file.target and file.path in chosen]
    while links:
        link = links.pop()
        target = posixpath.normpath(posixpath.join(posixpath.dirname(link.path), link.target or ""))
        reached = [
            f for f in files if f.path not in chosen and target in (f.path, *parents(f.path))
        ]
        chosen.update(file.path for file in reached)
        links += (file for file in reached if file.target)
    chosen.update(parent for path in list(chosen) for parent in parents(path))
    return [file for file in files if file.path in chosen]


def _spellings(glob: str) -> list[str]:
    """`**/` stands for no folder, or for any number of whole ones."""
    before, found, after = glob.partition("**/")
    rests = _spellings(after) if found and after.count("**/") < 8 else [after]
    return [before + gap + rest for rest in rests for gap in ("", "*/")] if found else [glob]


def _matches(path: str, globs: Sequence[str]) -> bool:
    """A glob may begin at any level, and one that names a folder selects all that is in it."""
    return any(fnmatchcase(f"/{path}/", f"*/{glob}/*") for glob in globs)
