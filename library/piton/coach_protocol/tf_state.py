"""TensorFlow's `checkpoint` file: a CheckpointState message in protobuf's text format."""

import codecs
import posixpath
import re
from dataclasses import dataclass

from piton.errors import DamagedError

FILE_NAME = "checkpoint"

_FIELD = re.compile(rb"""(\w+)\s*:\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([-+.\w]+))""")


@dataclass(frozen=True)
class CheckpointState:
    """Paths are prefixes, such as `model.ckpt-100`: absolute, or relative to the file."""

    current: str
    history: tuple[str, ...] = ()
    timestamps: tuple[float, ...] = ()
    """CheckpointManager rotates only what is newer than `last_preserved`."""
    last_preserved: float | None = None

    @property
    def name(self) -> str:
        """The current prefix without its directory, which may be another machine's."""
        return posixpath.basename(self.current)


def parse(content: bytes) -> CheckpointState:
    fields: dict[bytes, list[str]] = {}
    try:
        for line in content.removeprefix(codecs.BOM_UTF8).splitlines():
            if found := _FIELD.match(line.strip()):
                value = found[2] or found[3] or found[4] or b""
                text = value.decode("unicode_escape").encode("latin-1").decode()
                fields.setdefault(found[1], []).append(text)
        preserved = fields.get(b"last_preserved_timestamp")
        state = CheckpointState(
            current=fields.get(b"model_checkpoint_path", [""])[-1],
            history=tuple(fields.get(b"all_model_checkpoint_paths", ())),
            timestamps=tuple(map(float, fields.get(b"all_model_checkpoint_timestamps", ()))),
            last_preserved=float(preserved[-1]) if preserved else None,
        )
    except ValueError as error:
        raise DamagedError(f"TensorFlow's checkpoint file is malformed: {error}") from error
    if not state.current:
        raise DamagedError("TensorFlow's checkpoint file has no model_checkpoint_path")
    return state


def render(state: CheckpointState) -> bytes:
    lines = [f"model_checkpoint_path: {_quote(state.current)}"]
    lines += [f"all_model_checkpoint_paths: {_quote(path)}" for path in state.history]
    lines += [f"all_model_checkpoint_timestamps: {time!r}" for time in state.timestamps]
    if state.last_preserved is not None:
        lines.append(f"last_preserved_timestamp: {state.last_preserved!r}")
    return "".join(f"{line}\n" for line in lines).encode()


def _quote(text: str) -> str:
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}"
        for byte in text.encode(errors="surrogateescape")
    )
    return f'"{"".join(escaped)}"'
