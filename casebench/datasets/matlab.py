"""Read MATLAB files."""

from pathlib import Path

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.process_pool import run_in_subprocess


def read_mat(path: Path) -> dict[str, np.ndarray]:
    """Return the variables in `path` by name."""
    path.open("rb").close()  # a missing file is not reported as a corrupt one
    try:
        return run_in_subprocess(_load_variables, path)
    except Exception as error:  # SciPy's parser raises many exception types, and some corrupt files crash it
        reason = "the reader crashed" if isinstance(error, CasebenchError) else error
        raise CasebenchError(
            f"{path}: cannot read it as a MATLAB file ({reason}). Write it with scipy.io.savemat, or with "
            "MATLAB's save -v7."
        ) from error


def _load_variables(path: Path) -> dict[str, np.ndarray]:
    from scipy.io import loadmat  # slow to import, and rarely needed

    with path.open("rb") as file:
        return {name: np.asarray(value) for name, value in loadmat(file).items() if not name.startswith("__")}


def get_integer_table(
    path: Path, variables: dict[str, np.ndarray], name: str, column_count: int
) -> np.ndarray:
    """Return `variables[name]` of the file `path` as int64 rows. A single column may be stored as a row."""
    values = variables.get(name, np.empty(0))
    if column_count == 1 and values.size == max(values.shape, default=1):
        values = values.reshape(-1, 1)
    is_table = values.size and values.shape[1:] == (column_count,) and values.dtype.kind in "iuf"
    if not is_table or not (np.abs(values) < 2**31).all() or (values % 1).any():
        raise CasebenchError(
            f"{path} lacks the variable {name!r} with {column_count} column(s) of integers. Use the file as "
            "published."
        )
    return values.astype(np.int64)
