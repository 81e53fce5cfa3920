"""Text that comes from pods, made safe for a status."""

import re

MAX_TEXT = 1024
MAX_ERROR = 400
EXCEPTION = re.compile(r"\b[\w.]{0,200}(Error|Exception)(:|$)")
FROM_LAUNCHER = re.compile(r"CalledProcessError|ChildFailedError|SignalException")
"""torchrun and accelerate end with one of these, which only says that a worker failed."""
COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
SECRET = re.compile(
    r"(?<=://)[^/\s@]+(?=@)|(?<=Bearer )\S+"
    r"|(?:(?<=key=)|(?<=password=)|(?<=secret=)|(?<=signature=)|(?<=token=))[^\s&]+",
    re.IGNORECASE,
)


def printable(text: str) -> str:
    """Text from a pod must not control a terminal."""
    cleaned = "".join(char if char.isprintable() else " " for char in text[:MAX_TEXT])
    return cleaned if len(text) <= MAX_TEXT else f"{cleaned[:-3]}..."


def last_error(log: str) -> str:
    """The last line that names an exception, or else the last line."""
    lines = [text for line in log.splitlines() if (text := COLOUR.sub("", line[:MAX_TEXT]).strip())]
    errors = [line for line in lines if EXCEPTION.search(line) and not FROM_LAUNCHER.search(line)]
    return printable(SECRET.sub("***", (errors or lines or [""])[-1]))[:MAX_ERROR]
