"""The trainers whose runs the first release has stored, and that go on under today's code."""

import hashlib
import shutil

from tests.layouts.orders import ORDERS, Do, Extra
from tests.support.runs import archive, contents, trainer_files, write

SIDE_FILES = {"run_id.txt": b"a1b2c3\n", "notes/config.yaml": b"rate: 0.1\n"}
NODES = {"two_nodes": 2}
_ORDERS = {order.__name__: order for order in ORDERS}
NAMES = [*_ORDERS, "best_and_draft", "incomplete", *NODES]


def save(name, step, directories):
    """Steps go in hundreds. Gives the files that a resume from this save needs."""
    if name in _ORDERS:
        return _perform(_ORDERS[name](step, step - 100)[1], directories[0])
    files = trainer_save(step, best="checkpoint-100" if name == "best_and_draft" else None)
    if name in NODES:
        del files[f"checkpoint-{step}/rng_state.pth"]
        shares = [{f"checkpoint-{step}/rng_state_{r}.pth": archive(step + r, 32)} for r in (0, 1)]
        write(directories[1], shares[1])
        write(directories[0], shares[0] | files)
        return files | shares[0] | shares[1]
    write(directories[0], files)
    return files


def trainer_save(step, best=None):
    files = trainer_files(step, size=64, loss=step, best=best)
    return {f"checkpoint-{step}/{name}": data for name, data in files.items()}


def _perform(actions, root):
    needed = {}
    for action in actions:
        if not isinstance(action, Do):
            write(root, {action.via or action.path: action.content})
            (root / (action.via or action.path)).rename(root / action.path)
            needed |= {} if isinstance(action, Extra) else {action.path: action.content}
            continue
        path, *other = action.arguments
        if action.method == "link":
            (root / path).symlink_to(*other)
        elif action.method == "rename":
            (root / path).rename(root / other[0])
            needed = {name.replace(path, other[0]): data for name, data in needed.items()}
        elif (root / path).is_dir() and not (root / path).is_symlink():
            shutil.rmtree(root / path)
        else:
            (root / path).unlink(missing_ok=True)
    return needed


def digests(root):
    """Of each file. A link gives its target."""
    return {
        path: data if isinstance(data, str) else hashlib.sha256(data).hexdigest()[:16]
        for path, data in contents(root).items()
    }


def start_nodes(launch, name, url, directories, attempt, *flags):
    """`launch` starts one `piton run`."""
    runs = []
    for rank, directory in enumerate(directories):
        place = ["--nodes", NODES.get(name), "--node-rank", rank, "--attempt", attempt]
        runs.append(launch(url, directory, *(place if name in NODES else ()), *flags))
    return [run.started() for run in runs]


def node_directories(name, parent):
    return [parent / f"node-{rank}" / "out" for rank in range(NODES.get(name, 1))]
