"""Convert and validate users' arrays and tensors."""

from typing import Any

import numpy as np

from casebench.core.errors import CasebenchError

Array = Any


def split_into_slices(count: int, max_length: int) -> list[slice]:
    """Split `range(count)` into the fewest slices of near-equal length, at most `max(max_length, 1)`."""
    slice_count = -(-count // max(max_length, 1))
    return [
        slice(count * index // slice_count, count * (index + 1) // slice_count)
        for index in range(slice_count)
    ]


def validate_embeddings(array: Array, description: str, image_count: int) -> np.ndarray:
    """Return `array` as (image_count, feature_dim) real numbers. `description` names it in errors."""
    values = _to_real_array(array, description)
    if values.ndim < 2 or len(values) != image_count or not 0 < values.size == image_count * values.shape[1]:
        raise CasebenchError(
            f"{description} have shape {values.shape}. For {image_count:,} images, expected "
            f"({image_count}, feature_dim)."
        )
    return values.reshape(image_count, -1)  # pooled feature maps are (image_count, feature_dim, 1, 1)


def validate_matrix(array: Array, description: str, query_count: int, gallery_count: int) -> np.ndarray:
    """Return `array` as (query_count, gallery_count) real numbers. `description` names it in errors."""
    values = _to_real_array(array, description)
    if values.shape != (query_count, gallery_count):
        is_transposed = values.shape == (gallery_count, query_count)
        hint = "Transpose it" if is_transposed else "Expected one row for each query"
        raise CasebenchError(
            f"{description} has shape {values.shape}, for {query_count:,} queries and {gallery_count:,} "
            f"gallery images. {hint}."
        )
    return values


def to_numpy(array: Array, description: str) -> np.ndarray:
    if hasattr(array, "detach"):  # a PyTorch tensor, detected without importing PyTorch
        array = array.detach().cpu()
        array = (array.float() if "bfloat16" in str(array.dtype) else array).numpy()
    try:
        return np.asarray(array)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CasebenchError(
            f"{description}: not one array ({error}). Concatenate the batches first."
        ) from error


def _to_real_array(array: Array, description: str) -> np.ndarray:
    values = to_numpy(array, description)
    if values.dtype.kind not in "fiub" or values.dtype.itemsize > 8:
        raise CasebenchError(
            f"{description}: the dtype is {values.dtype}. Expected real numbers, such as float32."
        )
    return values
