"""Select Div-Market's source images and assign their outfits. No image is opened here."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.sampling import KeyedRng
from casebench.synthesis.div_market.config import OUTFIT_COUNT, DivMarketConfig

IMAGES_PER_QUERY = 10  # one test image in this many is a query
MAX_OUTFITS_PER_SOURCE = 20


class OutfitAssignment(NamedTuple):
    row_index: int  # in the table of source images
    outfit: int  # from 1


@dataclass(frozen=True)
class IdentitySources:
    """One identity's source images, as cameras by row index, in order of preference."""

    identity: int
    queries: dict[int, int] = field(default_factory=dict)
    gallery: dict[int, int] = field(default_factory=dict)

    def exclude_shared_frames(
        self, frames: list[str | None], split_by_frame: dict[str | None, str]
    ) -> IdentitySources:
        """Return the sources without those that would put one video frame in both splits.

        `frames` is each row's frame, if known. `split_by_frame` holds the frames that other identities use.
        """
        queries = {
            row: camera
            for row, camera in self.queries.items()
            if split_by_frame.get(frames[row]) != "gallery"
        }
        query_frames = {frames[row] for row in queries} - {None}
        gallery = {
            row: camera
            for row, camera in self.gallery.items()
            if frames[row] not in query_frames and split_by_frame.get(frames[row]) != "query"
        }
        return IdentitySources(self.identity, queries, gallery)

    def assign_outfits(self, image_count: int, outfits: list[int]) -> list[OutfitAssignment] | None:
        """Return `image_count` assignments with no outfit in two cameras, or None if that is impossible."""
        query_count = max(image_count // IMAGES_PER_QUERY, 1)
        gallery_uses = _distribute_images(self.gallery, image_count - query_count)
        gallery_cameras = {self.gallery[row] for row in gallery_uses}
        matched_queries = {row: camera for row, camera in self.queries.items() if gallery_cameras - {camera}}
        use_counts = _distribute_images(matched_queries, query_count) | gallery_uses
        if sum(use_counts.values()) < image_count or max(use_counts.values()) > MAX_OUTFITS_PER_SOURCE:
            return None
        camera_by_row = self.queries | self.gallery
        assignments = []
        unused_outfits = outfits
        for camera in sorted({camera_by_row[row] for row in use_counts}):
            camera_rows = [row for row in use_counts if camera_by_row[row] == camera]
            outfit_count = max(use_counts[row] for row in camera_rows)
            if outfit_count > len(unused_outfits):
                return None
            camera_outfits = unused_outfits[:outfit_count]
            unused_outfits = unused_outfits[outfit_count:]
            repeated_rows = [row for row in camera_rows for _ in range(use_counts[row])]
            assignments += [
                OutfitAssignment(row, camera_outfits[index % outfit_count])
                for index, row in enumerate(repeated_rows)
            ]
        return assignments


def plan_test_images(sources: pl.DataFrame, config: DivMarketConfig) -> pl.DataFrame:
    """Return a row for each test image: the columns of its source image, and an outfit.

    `sources` holds the usable images, with the columns source, split, identity, camera, frame and checksum.
    """
    # Of identical files, a query is preferred.
    sources = sources.sort(pl.col("split") != "query", "source").unique(
        "checksum", keep="first", maintain_order=True
    )
    sources = sources[
        np.argsort(KeyedRng("photo", config.seed, sources["checksum"].to_numpy()).uniform("turn"))
    ]
    frames, splits = sources["frame"].to_list(), sources["split"].to_list()
    split_by_frame: dict[str | None, str] = {}
    images_per_identity, remainder = divmod(config.images, config.identities)
    assignments: list[OutfitAssignment] = []
    identity_count = 0
    for identity_sources in _rank_identities(sources, images_per_identity, config.seed):
        rng = KeyedRng("outfits", config.seed, identity_sources.identity, np.arange(OUTFIT_COUNT))
        shuffled_outfits = (rng.uniform("turn").argsort() + 1).tolist()
        image_count = images_per_identity + (identity_count < remainder)
        disjoint_sources = identity_sources.exclude_shared_frames(frames, split_by_frame)
        if identity_assignments := disjoint_sources.assign_outfits(image_count, shuffled_outfits):
            assignments += identity_assignments
            split_by_frame |= {frames[row]: splits[row] for row, _ in identity_assignments if frames[row]}
            identity_count += 1
            if identity_count == config.identities:
                row_indices, outfits = zip(*assignments, strict=True)
                return sources[list(row_indices)].with_columns(outfit=pl.Series(outfits))
    hint = "Request"
    if identity_count > 1:
        hint = (
            f"Set --identities {identity_count} --images {identity_count * images_per_identity}, or request"
        )
    raise CasebenchError(
        f"Only {identity_count} identities can supply {images_per_identity} images each, but identities is "
        f"{config.identities}. An identity needs a query and gallery images from another camera, all parsed "
        f"with confidence, and a source image yields at most {MAX_OUTFITS_PER_SOURCE} images. {hint} fewer "
        "--images for each identity."
    )


def _rank_identities(sources: pl.DataFrame, max_frame_count: int, seed: int) -> list[IdentitySources]:
    """Return each identity's sources, those with the most frames first. Ties are shuffled by `seed`.

    More frames than `max_frame_count` are no advantage.
    """
    groups: dict[int, IdentitySources] = {}
    for row, (split, identity, camera) in enumerate(
        sources.select("split", "identity", "camera").iter_rows()
    ):
        group = groups.setdefault(identity, IdentitySources(identity))
        camera_by_row = group.queries if split == "query" else group.gallery
        camera_by_row[row] = camera
    sort_keys = KeyedRng("person", seed, np.array(list(groups), np.int64)).uniform("turn")
    key_by_identity = dict(zip(groups, sort_keys, strict=True))
    frame_count = pl.coalesce("frame", "source").n_unique().clip(upper_bound=max_frame_count)
    frame_counts = dict(sources.group_by("identity").agg(frame_count).iter_rows())
    return sorted(
        groups.values(), key=lambda group: (-frame_counts[group.identity], key_by_identity[group.identity])
    )


def _distribute_images(camera_by_row: dict[int, int], image_count: int) -> dict[int, int]:
    """Return even use counts by row that sum to `image_count`, taking rows from the cameras round-robin."""
    camera_counts: Counter[int] = Counter()
    rank_in_camera = {}
    for row, camera in camera_by_row.items():
        rank_in_camera[row] = camera_counts[camera]
        camera_counts[camera] += 1
    rows = sorted(camera_by_row, key=rank_in_camera.__getitem__)[:image_count]
    return {
        row: image_count // len(rows) + (index < image_count % len(rows)) for index, row in enumerate(rows)
    }
