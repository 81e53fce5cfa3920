"""Turns a recorded trace into operations on the virtual disk, with made-up contents."""

import json
import re

from piton_sidecar.layouts import names
from piton_sidecar.trace import VERSION
from tests.layouts import files
from tests.trainers.script import SQLITE, Script

_MAX_SIZE = 1 << 16


def read(path):
    """The lines of each recording in the file."""
    recordings = []
    for line in map(json.loads, path.read_text().splitlines()):
        if isinstance(line, dict):
            assert line == {"pitonTrace": VERSION}, f"{path} is of another version"
            recordings.append([])
        else:
            recordings[-1].append((*line, {})[:4])
    return recordings


def script_of(lines, *, start=0.0, paths=(), salt=0):
    """`salt` makes the contents differ from those of another recording."""
    script, unfinished, opened = Script(start, paths), {}, set()
    for index, (time, operation, path, details) in enumerate(lines):
        script.now = max(script.now, start + time)
        number = salt + index + 1
        if operation == "write":
            ending = _ending(lines, index)
            if ending.get("database") or names.is_database(path):
                script.do("overwrite", path, SQLITE + files.opaque(number), seconds=0)
            elif _grows(path) or not (ending or _is_renamed(lines, index)):
                script.do("append", path, b"%d\n" % number, seconds=0)
            elif path not in opened:
                data = _content(path, ending, number)
                half = len(data) // 2 if len(data) > names.SMALL or ending.get("weights") else 0
                script.do("open", path, seconds=0)
                script.do("append", path, data[:half], seconds=0) if half else None
                unfinished[path] = data[half:]
            opened.add(path)
        elif operation == "close":
            if rest := unfinished.pop(path, None):
                script.do("append", path, rest, seconds=0)
            opened.discard(path)
            script.do("close", path, seconds=0)
        elif operation in ("rename", "link", "symlink"):
            script.do(operation, path, details["to"], seconds=0)
            if operation == "rename" and path in opened:
                opened.add(details["to"])
                unfinished[details["to"]] = unfinished.pop(path, None)
                opened.remove(path)
        else:
            script.do(operation, path, seconds=0)
            opened.discard(path)
    return script


def _grows(path):
    return names.is_appended(path) or names.lies_in(path, (*names.LOGS, "metrics"))


def _ending(lines, index):
    """What was recorded of the file once it was written. It may have had a new name by then."""
    path = lines[index][2]
    for _, operation, other, details in lines[index + 1 :]:
        if other == path and operation in ("close", "rename") and "size" in details:
            return details
        if other == path and operation == "remove":
            break
    # It was gone before it could be looked at, or the trainer was killed while writing it.
    return {"size": 6000, "checked": True} if re.search(r"\.(pth?|ckpt|tar)$", path) else {}


def _is_renamed(lines, index):
    return any(line[1:3] == ("rename", lines[index][2]) for line in lines[index:])


def _content(path, details, number):
    size, mentioned = min(details.get("size", 1), _MAX_SIZE), details.get("names", [])
    if not size:
        return b""
    if path.endswith("trainer_state.json"):
        step = int(re.findall(r"\d+", path)[-1])
        best = [name for name in mentioned if name.startswith("checkpoint-")]
        return files.as_json(global_step=step, best_model_checkpoint=best[0] if best else None)
    if path.endswith(".json"):
        return files.as_json(version=number, names=mentioned)
    if details.get("checked"):
        values = dict.fromkeys([*mentioned, *["layer.weight"] * details.get("weights", 0)], "")
        members = {"archive/data.pkl": files.pickled(None, **values)}
        return files.zipped(members | {"archive/data/0": files.opaque(number, size)})
    if mentioned:
        return "\n".join(mentioned).encode()
    return (b"%d " % number * size)[:size]
