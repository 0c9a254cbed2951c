"""SMPL-reID's plan: its manifest rows, file names and fingerprint."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import polars as pl

from casebench.datasets.metadata import DatasetMetadata
from casebench.synthesis.runner import build_market_stem
from casebench.synthesis.smpl_reid.config import DATASET_NAME, SmplReidConfig
from casebench.synthesis.smpl_reid.data_card import format_data_card
from casebench.synthesis.smpl_reid.factor_table import DECIMALS
from casebench.synthesis.smpl_reid.factors import sample_factors
from casebench.synthesis.smpl_reid.outputs import add_path_columns, render_files
from casebench.synthesis.smpl_reid.sources import SOURCE_FACTORS, Sources

EDITION = "smpl-reid-v1"  # any visible change to the default dataset's images requires a new edition
CUSTOM_EDITION = f"{EDITION}-custom"
ROWS_PER_CHUNK = 3000
PREVIEW_IDENTITY_COUNT = 4
PREVIEW_VIEW_COUNT = 6


class SmplPlan:
    def __init__(self, config: SmplReidConfig, sources: Sources) -> None:
        self.config = config
        self.sources = sources
        self.image_count = config.image_count
        self.generate_files = partial(render_files, config, sources)
        self._get_factor_table = lru_cache(2)(self._sample_factor_table)
        source_names = sources.describe_sources()
        is_default = sources.is_built_in and replace(config, labels=()) == SmplReidConfig()
        self.metadata = DatasetMetadata(
            name=DATASET_NAME,
            edition=EDITION if is_default else CUSTOM_EDITION,
            fingerprint=self._compute_fingerprint(source_names),
            seed=config.seed,
            recipe=config.to_dict(),
            sources=source_names,
            protocols=["market"],
        )
        if config.factors.keys() & SOURCE_FACTORS:  # sampling checks them, so do it before any write
            for identity_indices in self._split_into_chunks("train"):
                self._get_factor_table("train", identity_indices)

    def iter_manifest_chunks(self) -> Iterator[pl.DataFrame]:
        for partition in ("test", "train"):
            for identity_indices in self._split_into_chunks(partition):
                yield self._build_manifest_chunk(partition, identity_indices)

    def list_preview_paths(self) -> list[list[str]]:
        """Return rows that show a test identity and then a training identity, each across its views."""
        config = self.config
        rows: dict[int, list[str]] = defaultdict(list)
        views = np.unique(np.arange(PREVIEW_VIEW_COUNT) * config.views // PREVIEW_VIEW_COUNT)
        for partition in ("test", "train"):
            chunks = self._split_into_chunks(partition)
            if not chunks:
                continue
            paths = self._build_manifest_chunk(partition, chunks[0])["path"].to_numpy()
            paths_by_identity = paths[:: config.frames].reshape(-1, config.views, config.poses)
            for row_index, identity_paths in enumerate(paths_by_identity[:PREVIEW_IDENTITY_COUNT]):
                rows[row_index] += identity_paths[views, (3 * views + row_index) % config.poses].tolist()
        return list(rows.values())

    def format_data_card(self) -> str:
        return format_data_card(self.config, self.metadata)

    def _sample_factor_table(self, partition: str, identity_indices: range) -> pl.DataFrame:
        columns = sample_factors(self.config, self.sources, partition, identity_indices)
        return pl.DataFrame(
            {
                name: values.tolist() if values.dtype.kind == "U" else values
                for name, values in columns.items()
            }
        )

    def _split_into_chunks(self, partition: str) -> list[range]:
        """Return the identity indices of `partition`, in ranges of about ROWS_PER_CHUNK images."""
        identity_count = self.config.get_identity_count(partition)
        step = max(ROWS_PER_CHUNK // self.config.images_per_identity, PREVIEW_IDENTITY_COUNT)
        return [range(start, min(start + step, identity_count)) for start in range(0, identity_count, step)]

    def _compute_fingerprint(self, source_names: dict[str, str]) -> str:
        """Hash everything that determines the test images, independently of any library's formatting.

        A dataset without test identities is identified by its training images.
        """
        partition = "test" if self.config.test_identities else "train"
        column_hashers: dict[str, hashlib._Hash] = defaultdict(hashlib.sha256)
        for identity_indices in self._split_into_chunks(partition):
            for column in self._get_factor_table(partition, identity_indices):
                if column.dtype == pl.String:
                    content = (column.str.join("\n").item() + "\n").encode()
                else:
                    content = np.rint(column.to_numpy() * 10**DECIMALS).astype("<i8").tobytes()
                column_hashers[column.name].update(content)
        lines = [
            EDITION,
            f"{self.config.width}x{self.config.height}",
            self.config.renderer,
            *source_names.values(),
            *(f"{name} {hasher.hexdigest()}" for name, hasher in sorted(column_hashers.items())),
        ]
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]

    def _build_manifest_chunk(self, partition: str, identity_indices: range) -> pl.DataFrame:
        table = self._get_factor_table(partition, identity_indices)
        image_indices = table["pose"] * self.config.frames + table.get_column("frame", default=0)
        stem = build_market_stem(table, image_indices.to_numpy(), self.metadata.fingerprint)
        return add_path_columns(table, stem, self.config.labels)
