"""Read the arrays in a model's pickle without executing any callable that it references.

Every allowed global, including NumPy's, is replaced by a stub that records its arguments and state. Arrays
are then rebuilt from the stubs, so chumpy is not required and a malicious file has nothing to call.
"""

import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from casebench.core.errors import CasebenchError

ALLOWED_GLOBALS = re.compile(
    r"numpy(\._?core\.(multiarray|numeric))?\.(ndarray|dtype|scalar|_reconstruct|_frombuffer)"
    r"|scipy\.sparse(\.\w+)?\.(csc|csr|coo)_(matrix|array)"
    r"|chumpy\.(ch\.Ch|reordering\.Select)"
    r"|copy_?reg\._reconstructor|(__builtin__|builtins)\.(object|set|bytes)|_codecs\.encode"
)
MAX_SPARSE_ELEMENTS = 10_000_000


class _Stub:
    name = ""
    args: tuple = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if not ALLOWED_GLOBALS.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(
                f"it references {module}.{name}, which is not allowed and was not run"
            )
        return type(name, (_Stub,), {"name": name})


def read_pickled_arrays(path: Path, keys: Iterable[str], hint: str) -> dict[str, np.ndarray]:
    """Return the arrays under `keys` in the pickled dict at `path`. `hint` ends any error message."""
    with path.open("rb") as file:
        try:
            content = _StubUnpickler(file, encoding="latin1").load()  # the files were written by Python 2
            return {key: _rebuild_array(content[key]) for key in keys}
        except Exception as error:  # a corrupt pickle can raise any exception type
            reason = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise CasebenchError(f"{path}: cannot read it: {reason}. {hint}") from error


def _rebuild_array(stub: Any) -> np.ndarray:
    if not isinstance(stub, _Stub):
        raise ValueError(f"expected an array, found {type(stub).__name__}")
    name = stub.args[0].name if stub.name == "_reconstructor" else stub.name
    state = stub.state
    match name:
        case "_reconstruct":
            _, shape, dtype, is_fortran, data = state
            return _decode_buffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
        case "_frombuffer":
            data, dtype, shape, order = stub.args
            return _decode_buffer(data, dtype).reshape(shape, order=order)
        case "Ch":
            return _rebuild_array(state["x"])
        case "Select":
            values = _rebuild_array(state["a"]).ravel()[_rebuild_array(state["idxs"])]
            return values.reshape(state.get("preferred_shape", -1))
    return _densify_matrix(name[:3], state)


def _decode_buffer(data: Any, dtype: _Stub) -> np.ndarray:
    type_code = dtype.args[0]
    if not re.fullmatch(r"[fiu][1248]", type_code):
        raise ValueError(f"an array has the non-numeric dtype {type_code!r}")
    if isinstance(data, _Stub):  # Python 3 pickles bytes as a call under protocol 2
        data = data.args[0]
    if isinstance(data, str):
        data = data.encode("latin1")
    byte_order = dtype.state[1]
    return np.frombuffer(data, byte_order + type_code)


def _densify_matrix(sparse_format: str, state: dict[str, Any]) -> np.ndarray:
    """Return a dense array from the pickled `state` of a "csc", "csr" or "coo" matrix."""
    row_count, column_count = map(int, state.get("_shape") or state["shape"])
    if row_count * column_count > MAX_SPARSE_ELEMENTS:
        raise ValueError(f"a sparse matrix of shape ({row_count}, {column_count}) is too large")
    values = _rebuild_array(state["data"])
    if sparse_format == "coo":
        rows, columns = map(_rebuild_array, state.get("coords") or (state["row"], state["col"]))
    else:
        major = np.searchsorted(_rebuild_array(state["indptr"]), np.arange(len(values)), "right") - 1
        minor = _rebuild_array(state["indices"])
        rows, columns = (major, minor) if sparse_format == "csr" else (minor, major)
    dense = np.zeros((row_count, column_count))
    np.add.at(dense, (rows, columns), values)
    return dense
