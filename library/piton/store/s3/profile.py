"""The AWS environment variables, and the profile in AWS's two files."""

import configparser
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
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def profile_name() -> str:
    return variable("AWS_PROFILE") or "default"


def read_profile() -> dict[str, str]:
    """The profile's settings. Those in the credentials file win."""
    name = profile_name()
    config = _sections("AWS_CONFIG_FILE", "~/.aws/config")
    keys = _sections("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    sections = [config.get(name), config.get(f"profile {name}")]
    sections.append(keys.get(name) or keys.get(f"profile {name}"))
    return {key: unquoted(value) for each in sections for key, value in (each or {}).items()}


def _sections(name: str, default: str) -> dict[str, dict[str, str]]:
    path = Path(os.path.expanduser(variable(name) or default))
    if not variable(name) and not os.path.exists(path):
        return {}  # Also under a UID that may not enter the image's home directory.
    parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(read_text(path))
    except configparser.Error:
        # The parser's own message quotes the line, which may hold a secret.
        raise ConfigError(f"{path} must hold '[profile]' lines and 'name = value' lines") from None
    return {" ".join(map(unquoted, each.split())): dict(parser[each]) for each in parser.sections()}
