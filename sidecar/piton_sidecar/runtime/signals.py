"""Catching signals without undoing `nohup`."""

import signal
from collections.abc import Callable, Iterable
from types import FrameType


def catch(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> None:
    """An ignored SIGHUP stays so. With a handler, a child would not inherit the ignoring."""
    for number in numbers:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)
