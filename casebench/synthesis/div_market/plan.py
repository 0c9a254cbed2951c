"""Div-Market's plan: its rows, their file names and the dataset's fingerprint."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

import numpy as np
import polars as pl

from casebench.core.files import compute_checksum
from casebench.core.process_pool import Pool
from casebench.core.progress import Progress
from casebench.datasets.constants import SPLIT_DIRECTORIES
from casebench.datasets.dataset import SOURCE_CHECKSUM_COLUMN, Dataset
from casebench.datasets.leakage import get_inherited_config
from casebench.datasets.metadata import DatasetMetadata
from casebench.recolour.palette import Outfit, sample_outfits
from casebench.synthesis.derived import compute_rows_digest
from casebench.synthesis.div_market.assignment import plan_test_images
from casebench.synthesis.div_market.config import EDITION, OUTFIT_COUNT, DivMarketConfig
from casebench.synthesis.div_market.data_card import format_data_card
from casebench.synthesis.div_market.masks import UserMasks
from casebench.synthesis.div_market.outputs import make_files
from casebench.synthesis.div_market.quality_filter import (
    QualityFilterCache,
    check_training_images,
    find_usable_images,
)
from casebench.synthesis.div_market.source import list_source_images
from casebench.synthesis.runner import build_market_stem

DEFAULT_FINGERPRINTS = ("9141f73302ccaf35", "579c426c563e8058")  # of the edition and of its control
COLUMNS = ("path", "split", "identity", "camera", "outfit", "source", SOURCE_CHECKSUM_COLUMN)
PREVIEW_IDENTITY_COUNT = 4
PREVIEW_IMAGES_PER_IDENTITY = 12


class DivMarketPlan:
    def __init__(
        self,
        config: DivMarketConfig,
        source: Dataset,
        masks: UserMasks | None,
        pool: Pool,
        progress: Progress,
    ) -> None:
        source_images = list_source_images(source)
        training_rows = source_images.filter(split="train")
        candidates = source_images.remove(split="train")
        is_usable = find_usable_images(source.root, candidates, masks, pool, progress)
        test_rows = plan_test_images(candidates.filter(is_usable), config)
        check_training_images(source.root, training_rows, pool, progress)

        outfit_palette = None if config.control else sample_outfits(OUTFIT_COUNT, config.seed)
        filter_cache = QualityFilterCache.load()
        parsing = f"casebench's parser, checksum {filter_cache.parser}"
        if masks:
            masks_digest = _compute_masks_digest(masks, test_rows["source"])
            parsing = f"the user's masks with {masks.scheme} labels, checksum {masks_digest}"
        fingerprint = _compute_fingerprint(test_rows, outfit_palette, parsing)
        self.metadata = DatasetMetadata(
            name="div-market",
            edition=_get_edition(config, fingerprint),
            fingerprint=fingerprint,
            seed=config.seed,
            recipe=asdict(config) | get_inherited_config(source),
            sources={
                "test photos": f"checksum {compute_rows_digest(candidates)}",
                "training photos": f"checksum {compute_rows_digest(training_rows)}",
                "clothes found by": parsing,
            },
            protocols=["market"],
        )
        self.generate_files = partial(make_files, source.root, masks, outfit_palette)
        self._source = source
        self._test_rows = _assign_paths(test_rows, fingerprint)
        self._manifest = pl.concat([self._test_rows, _assign_training_paths(training_rows, source)])
        if outfit_palette:
            self._manifest = _add_garment_columns(self._manifest, outfit_palette)
        self.image_count = len(self._manifest)

    def iter_manifest_chunks(self) -> Iterator[pl.DataFrame]:
        # "./" keeps a spreadsheet from running a name such as =1+1.jpg as a formula.
        yield self._manifest.with_columns(pl.col("source").str.replace(r"^([^\w./])", "./$1"))

    def list_preview_paths(self) -> list[list[str]]:
        """Return a row of paths for each of a few identities, across its cameras and outfits."""
        if self._source.forbids_display:
            return []
        rows = []
        for identity in self._test_rows["identity"].unique(maintain_order=True)[:PREVIEW_IDENTITY_COUNT]:
            paths = self._test_rows.filter(identity=identity).sort("camera", "outfit", "source")["path"]
            indices = np.arange(PREVIEW_IMAGES_PER_IDENTITY) * len(paths) // PREVIEW_IMAGES_PER_IDENTITY
            rows.append(paths[np.unique(indices)].to_list())
        return rows

    def format_data_card(self) -> str:
        return format_data_card(self._manifest, self.metadata, self._source)


def _get_edition(config: DivMarketConfig, fingerprint: str) -> str:
    edition = f"{EDITION}-control" if config.control else EDITION
    return edition if fingerprint in DEFAULT_FINGERPRINTS else f"{edition}-custom"


def _compute_masks_digest(masks: UserMasks, image_paths: pl.Series) -> str:
    checksums = [compute_checksum(path) for path in masks.find_masks(image_paths.unique(maintain_order=True))]
    return hashlib.sha256(str(checksums).encode()).hexdigest()[:16]


def _compute_fingerprint(test_rows: pl.DataFrame, outfit_palette: list[Outfit] | None, parsing: str) -> str:
    """Return a digest of everything that determines the test images."""
    rows = test_rows.select("split", "identity", "camera", "outfit", "checksum").rows()
    garments = [tuple(garment) for outfit in outfit_palette or () for garment in outfit]
    return hashlib.sha256(str((EDITION, parsing, garments, rows)).encode()).hexdigest()[:16]


def _assign_paths(rows: pl.DataFrame, fingerprint: str, suffix: str | pl.Expr = ".jpg") -> pl.DataFrame:
    serial_numbers = rows.select(pl.int_range(pl.len()).over("identity", "camera")).to_series().to_numpy()
    return rows.with_columns(path=build_market_stem(rows, serial_numbers, fingerprint) + suffix).select(
        COLUMNS
    )


def _assign_training_paths(rows: pl.DataFrame, source: Dataset) -> pl.DataFrame:
    """Keep Market-1501's paths. Assign other images Market-style names with their original suffix."""
    is_in_place = rows["source"].str.contains(f"^{SPLIT_DIRECTORIES['train']}/[^/]+$").all()
    if rows.is_empty() or (source.layout == "market" and is_in_place):
        return rows.with_columns(path="source").select(COLUMNS)
    suffix = pl.col("source").str.extract(r"(\.[A-Za-z0-9]{1,5})$").str.to_lowercase()
    return _assign_paths(
        rows.sort("identity", "source"), "", suffix.replace(".jpeg", ".jpg").fill_null(".jpg")
    )


def _add_garment_columns(manifest: pl.DataFrame, outfit_palette: list[Outfit]) -> pl.DataFrame:
    garments = pl.DataFrame(
        {
            f"{part}_{key}": value
            for part, garment in outfit._asdict().items()
            for key, value in garment._asdict().items()
        }
        for outfit in outfit_palette
    )
    outfit_indices = manifest.select(
        pl.when(pl.col("split") != "train").then(pl.col("outfit") - 1)
    ).to_series()
    return manifest.hstack(garments.select(pl.all().gather(outfit_indices)))
