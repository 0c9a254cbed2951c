"""Sampling the matches to explain, and the other identities' images that they are compared with."""

from typing import NamedTuple

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.dataset import Dataset, is_junk

NEGATIVE_COUNT = 64


class PairSample(NamedTuple):
    queries: pl.DataFrame  # rows of the dataset
    match_paths: list[str]  # one for each query
    negatives: pl.DataFrame  # gallery rows of at least two identities
    changed_labels: list[str]  # the columns in which every match differs from its query


def sample_pairs(dataset: Dataset, pair_count: int, rng: np.random.Generator) -> PairSample:
    """Return up to `pair_count` queries, each with a random true match, in another outfit if there are such.

    No identity is repeated before all are used. The first pairs do not depend on `pair_count`.
    """
    queries = _interleave_identities(dataset.query_items.remove(is_junk()), rng)
    gallery = _interleave_identities(dataset.gallery_items.remove(is_junk()), rng)
    scene_labels = [label for label in (dataset.junk_column,) if label in gallery.columns and label != "path"]
    label_choices = (
        [["outfit", *scene_labels], scene_labels] if "outfit" in dataset.labels else [scene_labels]
    )
    gallery_by_identity = gallery.select("identity", "path", *label_choices[0]).partition_by(
        "identity", as_dict=True
    )
    for changed_labels in label_choices:
        query_indices = []
        match_paths = []
        for index, query in enumerate(
            queries.select("identity", "path", *changed_labels).iter_rows(named=True)
        ):
            candidates = gallery_by_identity.get((query.pop("identity"),))
            if candidates is None or None in query.values():
                continue
            matches = candidates.filter(pl.col(name) != value for name, value in query.items())["path"]
            if len(matches):
                query_indices.append(index)
                match_paths.append(matches[int(rng.integers(len(matches)))])
            if len(match_paths) == pair_count:
                break
        if queries["identity"].gather(query_indices).n_unique() > 1:
            return PairSample(
                queries[query_indices], match_paths, gallery.head(NEGATIVE_COUNT), changed_labels
            )
    raise CasebenchError(
        f"{dataset.location} has fewer than two identities with a query and a true match in the gallery. Set "
        "dataset (--dataset) to one that `casebench evaluate` can score."
    )


def _interleave_identities(images: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """Return `images` shuffled, with one image of every identity before the second of any, and so on."""
    shuffled = images.sort("path")[rng.permutation(len(images))]
    return shuffled.sort(pl.int_range(pl.len()).over("identity"), maintain_order=True)
