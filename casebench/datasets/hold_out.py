"""The training rows of a dataset, and the identities that are held out of them."""

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.sampling import KeyedRng
from casebench.datasets.dataset import Dataset, is_junk


def select_training_rows(dataset: Dataset) -> pl.DataFrame:
    """Return the labelled rows of the training splits, sorted by path."""
    return dataset.images.filter(pl.col("split").is_in(dataset.training_splits), ~is_junk()).sort("path")


def select_held_out(dataset: Dataset, hold_out: int) -> pl.Expr:
    """Return an expression that selects the rows of `hold_out` training identities.

    They depend on no seed, and include those of any smaller `hold_out`.
    """
    identities = select_training_rows(dataset)["identity"].unique().sort()
    if len(identities) < 2:
        raise CasebenchError(
            f"{dataset.root} has {len(identities)} training identities, and training needs at least two. "
            "Use a dataset with a training split."
        )
    if len(identities) - hold_out < 2:
        raise CasebenchError(
            f"`hold_out` (--hold-out) is {hold_out:,}, but {dataset.root} has {len(identities):,} training "
            "identities and training needs at least two. Hold fewer out."
        )
    order = KeyedRng("hold out", range(len(identities))).uniform("turn").argsort()
    return pl.col("identity").is_in(identities[order[:hold_out]].implode())
