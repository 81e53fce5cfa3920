"""RLlib's packed columns: base64 of an LZ4 frame of a pickle."""

import base64
import io
import pickle
from typing import Any

import numpy as np

from piton.errors import ConfigError, DamagedError

try:
    import lz4.frame

    AVAILABLE = True
except ImportError:
    AVAILABLE = False

MARK = "BCJNG"
"""The frame's magic number, in base64."""
MAX_COLUMN_BYTES = 2 << 30
PROTOCOL = 4
"""NumPy 1 cannot load what NumPy 2 pickles at protocol 5."""

_PLAIN = {
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    *(
        (module, name)
        for module in ("builtins", "__builtin__")
        for name in ("bytearray", "bytes", "complex", "frozenset", "set")
    ),
}


def _empty_array(*_: object) -> Any:
    return np.empty(0)


# Taken from NumPy's own pickles, since these functions moved between its versions.
_FROM_BUFFER = np.empty(1).__reduce_ex__(5)[0]
_SCALAR = np.float32(0).__reduce__()[0]
_NUMPY = {
    # The class itself is withheld: calling it could lay object pointers over any bytes.
    ("numpy", "ndarray"): None,
    **{
        (f"numpy.{core}.{module}", name): function
        for core in ("core", "_core")
        for module, name, function in (
            ("multiarray", "_reconstruct", _empty_array),
            ("multiarray", "scalar", _SCALAR),
            ("numeric", "_frombuffer", _FROM_BUFFER),
        )
    },
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _NUMPY:
            return _NUMPY[module, name]
        if (module, name) in _PLAIN:
            return super().find_class(module, name)
        raise ConfigError(
            f"a packed column needs {f'{module}.{name}'[:200]!r}, which could run any code; "
            "pass allow_pickle=True if you trust the file"
        )


def pack(value: Any) -> bytes:
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, PROTOCOL)))


def unpack(text: str, *, allow_pickle: bool) -> Any:
    data = _decompress(text)
    if data.startswith(b"\0"):
        raise ConfigError(
            "a column is packed with pyarrow.serialize, as Ray did until February 2020; "
            "no current library reads that, so convert the file with the Ray that wrote it"
        )
    try:
        return (pickle.Unpickler if allow_pickle else _DataUnpickler)(io.BytesIO(data)).load()
    except ConfigError:
        raise
    except ImportError as error:
        raise ConfigError(
            f"a packed column needs a module that is missing: {error}; install it"
        ) from error
    except Exception as error:  # A broken pickle can raise anything.
        raise DamagedError(f"a packed column is no whole pickle ({error!r})") from error


def _decompress(text: str) -> bytes:
    if not AVAILABLE:
        raise ConfigError("a column is packed with LZ4; install the package lz4 to read it")
    try:
        with lz4.frame.open(io.BytesIO(base64.b64decode(text, validate=True))) as frame:
            data = bytearray()
            while (chunk := frame.read(1 << 18)) and len(data) <= MAX_COLUMN_BYTES:
                data += chunk
    except (ValueError, RuntimeError, EOFError) as error:
        raise DamagedError(f"a packed column is no whole LZ4 frame ({error})") from None
    if len(data) > MAX_COLUMN_BYTES:
        raise DamagedError(f"a packed column unpacks to more than {MAX_COLUMN_BYTES:,} bytes")
    return bytes(data)
