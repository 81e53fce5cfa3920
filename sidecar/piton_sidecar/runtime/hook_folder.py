"""Puts the hook where a trainer that lacks Piton can import it."""

import shutil
from pathlib import Path

import piton

_LIBRARY = Path(piton.__file__).parent
_FALLBACK = ("__init__.py", "errors.py", "trainer.py")
"""With the hook, all that `import piton` needs."""


def install_hook(folder: Path) -> None:
    """`folder` then goes on PYTHONPATH. It holds no name that could hide a user's module."""
    shutil.rmtree(folder, ignore_errors=True)
    hook = sorted((_LIBRARY / "hook").glob("*.py"))
    copies = {
        folder: [_LIBRARY / "hook" / "sitecustomize.py"],
        folder / "piton_hook": hook,
        folder / "fallback" / "piton": [_LIBRARY / name for name in _FALLBACK],
        folder / "fallback" / "piton" / "hook": hook,
    }
    for target, files in copies.items():
        target.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, target / file.name)
