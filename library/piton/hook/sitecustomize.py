"""Python imports this at its start when the hook's folder is on PYTHONPATH.

Every interpreter in the image does, so it keeps to what the oldest of them can parse.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load_hook():  # type: () -> None
    # Last, so that an installed Piton wins.
    sys.path.append(os.path.join(_HERE, "fallback"))
    __import__("piton_hook.imports", fromlist=["install"]).install()


def _load_the_images_own():  # type: () -> None
    path, own = sys.path[:], sys.modules.pop("sitecustomize")
    ours = [each for each in path if os.path.abspath(each) == _HERE]
    sys.path[:] = [each for each in path if each not in ours]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.path[:0] = ours
        sys.modules.setdefault("sitecustomize", own)


try:
    if sys.version_info >= (3, 9):  # noqa: UP036
        _load_hook()
except Exception as _error:
    sys.stderr.write("piton: warning: the hook did not load: " + repr(_error) + "\n")
_load_the_images_own()
