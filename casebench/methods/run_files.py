"""Read a run's tensor files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from casebench.core.errors import CasebenchError, summarize_exception


@contextmanager
def open_tensors(path: Path) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors in `path`. A failure to load them, also within the block, raises CasebenchError."""
    try:
        yield load_file(path)
    except (SafetensorError, RuntimeError, LookupError, ValueError, OSError) as error:
        raise CasebenchError(
            f"{path} is missing, damaged or from another run ({summarize_exception(error)}). Restore it, or "
            "train again into an empty directory."
        ) from error


def strip_key_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the `tensors` whose keys start with `prefix`, with `prefix` removed."""
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
