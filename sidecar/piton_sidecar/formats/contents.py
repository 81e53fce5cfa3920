"""What a look inside a file shows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from piton_sidecar.disk.tree import FileStat

T = TypeVar("T")

OPEN = "is open for writing"
CHANGING = "is changing"
EMPTY = "is empty"
UNREADABLE = "cannot be read"


class Contents(NamedTuple):
    flaw: str | None = None
    """Why the file is not whole, as words that follow its name."""
    checked: bool = False
    """Its format is one in which a cut would have shown."""
    facts: Mapping[str, float] = {}
    """Plain numbers that it states about itself, such as `global_step`."""
    mentions: frozenset[str] = frozenset()
    """Names of the shards and checkpoints to which it refers."""
    has_weights: bool = False
    """Its tensors are named as a network's or an optimizer's are."""
    is_database: bool = False

    @property
    def unreadable(self) -> bool:
        """Such a flaw says nothing of the file's bytes, and may pass with no write."""
        return self.flaw is not None and self.flaw.startswith(UNREADABLE)


@dataclass(frozen=True)
class MetricsParser(Generic[T]):
    """A parser whose failure is worth a warning, and costs nothing but the metrics."""

    parse: Callable[[bytes], T]
    tail: int | None = None
    """It needs only so many bytes of the file's end."""

    def __call__(self, content: bytes) -> T:
        return self.parse(content)


class Inspector(Protocol):
    """Looks into one version of a file. If another is on the disk by now, that is a flaw."""

    def contents(self, path: str, stat: FileStat) -> Contents: ...

    def parse(self, path: str, stat: FileStat, parser: Callable[[bytes], T]) -> T | None:
        """None if it is too large or malformed."""

    def forget(self, path: str) -> None: ...
