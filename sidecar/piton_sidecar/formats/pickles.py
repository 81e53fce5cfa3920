"""Reads a pickle's opcodes without running any of them."""

import pickletools
import struct
from collections import deque
from dataclasses import dataclass, field
from typing import IO, Literal, NamedTuple

from piton_sidecar.formats.contents import Contents

MAX_OPCODES = 2_000_000
_MAX_TEXT = 1024
_MAX_KEPT = 200_000
_MAX_FACTS = 64
_NESTED_FACTS = frozenset({"num_processes"})
_MENTIONED = (".ckpt", ".distcp")
_REBUILD_TENSOR = "torch._utils _rebuild_tensor_v2"
WEIGHT_NAMES = (".weight", ".bias", "state_dict", "param_groups")

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_TEXTS = {"BINUNICODE", "SHORT_BINUNICODE", "SHORT_BINSTRING", "BINSTRING", "GLOBAL"}
_INTEGERS = {"BININT", "BININT1", "BININT2", "LONG1"}
_ENDS_MARK = {op.name for op in pickletools.opcodes if pickletools.markobject in op.stack_before}


class ScalarStorage(NamedTuple):
    kind: str
    elements: int


@dataclass
class Pickle:
    ending: Literal["stop", "cut", "unknown"] = "unknown"
    """`unknown`: it is no plain pickle, or is too long to follow."""
    genuine: bool = False
    """It opens as a pickler's work does. Two bytes of magic are often met in raw numbers."""
    facts: dict[str, float] = field(default_factory=dict)
    mentions: set[str] = field(default_factory=set)
    storages: dict[str, ScalarStorage] = field(default_factory=dict)
    """The tensors' storages to which a torch pickle refers, by key."""
    scalars: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The top-level tensors that hold one number: the storage's key, and the index in it."""
    opcodes: int = 0
    has_weights: bool = False

    def contents(self, flaw: str | None, *, checked: bool) -> Contents:
        return Contents(flaw, checked, self.facts, frozenset(self.mentions), self.has_weights)


def scan(file: IO[bytes], size: int, budget: int = MAX_OPCODES) -> Pickle:
    """Follows one pickle from the file's position, and leaves the position after it."""
    reader = _Reader()
    found = reader.found
    while found.opcodes < budget:
        found.opcodes += 1
        try:
            opcode = _OPCODES.get(_exactly(file, 1))
            if opcode is None:
                break
            argument = _argument(file, size, opcode)
        except EOFError:
            found.ending = "cut"
            break
        if opcode.name == "STOP":
            found.ending = "stop"
            break
        # joblib puts raw arrays between opcodes.
        if b"joblib.numpy_pickle" in argument:
            break
        reader.follow(opcode.name, argument)
    return found


def _exactly(file: IO[bytes], count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise EOFError
    return data


def _argument(file: IO[bytes], size: int, opcode: pickletools.OpcodeInfo) -> bytes:
    if opcode.arg is None:
        return b""
    if opcode.arg.n >= 0:
        return _exactly(file, opcode.arg.n)
    if opcode.arg.n == pickletools.UP_TO_NEWLINE:
        lines = 2 if opcode.name in ("GLOBAL", "INST") else 1
        return b" ".join(file.readline(_MAX_TEXT).strip() for _ in range(lines))
    length = int.from_bytes(_exactly(file, _LENGTH_BYTES[opcode.arg.n]), "little")
    if length <= _MAX_TEXT:
        return _exactly(file, length)
    if file.tell() + length > size:
        raise EOFError
    file.seek(length, 1)
    return b""


def _is_opening(name: str, argument: bytes, position: int) -> bool:
    """A frame of a likely length right after the protocol, or a first value with memo number 0."""
    if position == 2:
        return name == "FRAME" and not any(argument[4:])
    return name == "BINPUT" and argument == b"\0"


class _Reader:
    """Keeps the last few plain values instead of a stack, which is enough to read pairs."""

    def __init__(self) -> None:
        self.found = Pickle()
        self._recent: deque[object] = deque([None] * 8, maxlen=8)
        self._memo: dict[int, str] = {}
        self._memo_size = 0
        self._depth = 0
        self._tensor: list[object] = []
        """What is known of the top-level tensor that is being read: name, storage, offset."""

    def follow(self, name: str, argument: bytes) -> None:
        if self._tensor or name == "MARK":
            self._follow_tensor(name, argument)
        if not self._memo_size:
            self.found.genuine |= _is_opening(name, argument, self.found.opcodes)
        if name in _TEXTS:
            self._text(argument.decode(errors="replace"))
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._remember(int.from_bytes(argument, "little") if argument else self._memo_size)
        elif name in ("BINGET", "LONG_BINGET"):
            self._recent.append(self._memo.get(int.from_bytes(argument, "little")))
        elif name in _INTEGERS and len(argument) <= 8:
            self._number(int.from_bytes(argument, "little", signed=name in ("BININT", "LONG1")))
        elif name == "BINFLOAT":
            self._number(struct.unpack(">d", argument)[0])
        elif name == "STACK_GLOBAL":
            member = self._recent.pop()
            self._recent[-1] = f"{self._recent[-1]} {member}"[-_MAX_TEXT:]
            self._recent.appendleft(None)
        elif name == "BINPERSID":
            self._storage()
        elif name != "FRAME":
            self._depth += (name == "MARK") - (name in _ENDS_MARK)
            self._recent.append(None)

    def _follow_tensor(self, name: str, argument: bytes) -> None:
        """A tensor is a call with its storage, its offset and its shape, which may be empty."""
        match self._tensor:
            case [] if self._depth <= 1 and self._recent[-1] == _REBUILD_TENSOR:
                self._tensor = [self._recent[-2]]
            case [_, str()] if name in _INTEGERS:
                self._tensor.append(int.from_bytes(argument[:8], "little"))
            case [str(key), str(storage), int(offset)] if name == "EMPTY_TUPLE":
                if "." not in key and len(self.found.scalars) < _MAX_FACTS:  # Not a layer's own.
                    self.found.scalars[key] = storage, offset
                self._tensor = []
            case [_, _, *_]:
                self._tensor = []

    def _text(self, text: str) -> None:
        self._recent.append(text)
        if text.endswith(_MENTIONED) and len(self.found.mentions) < _MAX_KEPT:
            self.found.mentions.add(text)
        self.found.has_weights |= text.endswith(WEIGHT_NAMES)

    def _remember(self, index: int) -> None:
        self._memo_size += 1
        value = self._recent[-1]
        if isinstance(value, str) and len(value) <= 64 and len(self._memo) < _MAX_KEPT:
            self._memo[index] = value

    def _number(self, number: float) -> None:
        key, facts = self._recent[-1], self.found.facts
        self._recent.append(number)
        if isinstance(key, str) and (
            key in _NESTED_FACTS or (self._depth <= 1 and len(facts) < _MAX_FACTS)
        ):
            facts.setdefault(key, number)

    def _storage(self) -> None:
        """torch refers to a storage as ("storage", type, key, device, elements)."""
        values = list(self._recent)
        self._recent.extend([None] * 8)
        if "storage" in values[:3] and len(self.found.storages) < _MAX_KEPT:
            _, kind, key, _, elements = values[values.index("storage") :][:5]
            if isinstance(key, str) and len(key) <= 64 and isinstance(elements, int):
                self.found.storages[key] = ScalarStorage(
                    str(kind)[-64:].rpartition(" ")[2], elements
                )
                self._tensor += [key] if self._tensor else []
