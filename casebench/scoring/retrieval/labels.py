"""Identity, camera and outfit labels, and the rule that makes a query-gallery pair a match or junk."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

OutfitRule = Literal["any", "same", "other"]
"""Which outfits of the query's identity count as matches, relative to the query's. The others are junk."""


@dataclass(frozen=True)
class Labels:
    """Integer labels, coded alike for queries and gallery. `rows` holds the indices for `Distances`."""

    rows: np.ndarray
    identity: np.ndarray
    camera: np.ndarray
    outfit: np.ndarray
    group: np.ndarray | None = None  # replaces the camera in the junk rule, as DeepChange's tracklet does
    subset: np.ndarray | None = None  # a query searches only the gallery images of its own subset

    @property
    def junk_key(self) -> np.ndarray:
        return self.camera if self.group is None else self.group

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: np.ndarray | slice | tuple[slice, None]) -> Labels:
        group, subset = (None if column is None else column[index] for column in (self.group, self.subset))
        return Labels(
            self.rows[index], self.identity[index], self.camera[index], self.outfit[index], group, subset
        )


def compute_junk_mask(queries: Labels, gallery: Labels, outfits: OutfitRule) -> np.ndarray:
    """Return True for each pair that scoring excludes. `queries` and `gallery` broadcast elementwise.

    A pair is junk if it has one identity, and either one `junk_key` or outfits that `outfits` does not allow.
    """
    is_excluded = queries.junk_key == gallery.junk_key
    if outfits == "same":
        is_excluded |= queries.outfit != gallery.outfit
    elif outfits == "other":
        is_excluded |= queries.outfit == gallery.outfit
    return is_excluded & (queries.identity == gallery.identity)


class GalleryIndex:
    """A gallery indexed by identity, to find the images of a query's identity by binary search."""

    def __init__(self, labels: Labels, outfits: OutfitRule):
        self.labels = labels
        self.outfits = outfits
        self._identity_order = np.argsort(labels.identity)
        self._sorted_identities = labels.identity[self._identity_order]

    def find_same_identity_images(self, queries: Labels) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `(columns, is_same_identity, is_match)`, each shaped (query_count, max_image_count).

        `columns` holds the gallery indices of each query's identity. `is_same_identity` is False at padding.
        """
        starts = self._sorted_identities.searchsorted(queries.identity, "left")[:, None]
        image_counts = self._sorted_identities.searchsorted(queries.identity, "right")[:, None] - starts
        offsets = np.arange(max(int(image_counts.max()), 1))
        columns = self._identity_order.take(starts + offsets, mode="clip")
        is_same_identity = offsets < image_counts
        is_junk = compute_junk_mask(queries[:, None], self.labels[columns], self.outfits)
        return columns, is_same_identity, is_same_identity & ~is_junk
