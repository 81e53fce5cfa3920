"""Reading settings from variables and small files, as people really write them."""

import os
from pathlib import Path

from piton.errors import ConfigError


def variable(*names: str) -> str | None:
    """The first that is set. A Secret made with `echo` ends in a newline, which is dropped."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def unquoted(value: str) -> str:
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1] if quoted else value


def read_text(path: Path) -> str:
    """Empty if the file is absent."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise ConfigError(
            f"cannot read {path}: {error.strerror}; make it a file that this user can read"
        ) from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
