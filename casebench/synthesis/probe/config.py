"""The probe dataset's name, edition and size."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from casebench.datasets.dataset import Dataset


DATASET_NAME = "probe"
EDITION = "probe-v1"  # any visible change to the default dataset's images needs a new edition
DEFAULT_IDENTITY_COUNT = 200
MAX_IDENTITY_COUNT = 5000


def is_probe_dataset(dataset: Dataset) -> bool:
    """Return whether `dataset` is an unedited output of `make_probe`."""
    has_factors = "factor" in dataset.images.columns
    return dataset.name == DATASET_NAME and bool(dataset.recorded_fingerprint) and has_factors
