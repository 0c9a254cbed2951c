"""The probe's plan: each identity's original row, and variants of it with one factor resampled."""

import hashlib
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial

import numpy as np
import polars as pl

from casebench.core.sampling import KeyedRng
from casebench.datasets.metadata import DatasetMetadata
from casebench.people.gait import Gait
from casebench.people.outfit import Outfit
from casebench.render.lighting import Light
from casebench.synthesis.probe.config import DATASET_NAME, DEFAULT_IDENTITY_COUNT, EDITION
from casebench.synthesis.probe.outputs import render_probe_files
from casebench.synthesis.runner import build_market_stem
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.factor_table import DECIMALS
from casebench.synthesis.smpl_reid.factors import sample_factors
from casebench.synthesis.smpl_reid.outputs import add_path_columns
from casebench.synthesis.smpl_reid.sources import Sources

# Names of random streams. Those of the other datasets are "train" and "test".
IDENTITY_STREAM = "probe"
DONOR_STREAM = "probe strangers"
ORIGINAL = "original"

_OUTFIT_COLUMNS = tuple(field.name for field in fields(Outfit))
_COLOUR_COLUMNS = _OUTFIT_COLUMNS[_OUTFIT_COLUMNS.index("top_colour") :]
_HAIR_COLUMNS = ("hair_colour", "hair_style", "beard")
# Without sex, on which garments depend, and stature, which a cropped image does not show.
_SHAPE_COLUMNS = ("age", "bmi", "muscle", "shape_seed")

# The manifest columns of each factor. The first two are compound, and `chooses_person` compares them.
FACTORS = {
    "clothes": _OUTFIT_COLUMNS,
    "person": (
        *_SHAPE_COLUMNS,
        *_HAIR_COLUMNS,
        "skin_colour",
        "face_seed",
        *(field.name for field in fields(Gait)),
    ),
    "clothes colour": _COLOUR_COLUMNS,
    "garment": tuple(name for name in _OUTFIT_COLUMNS if name not in _COLOUR_COLUMNS),
    "hair": _HAIR_COLUMNS,
    "skin": ("skin_colour",),
    "body shape": _SHAPE_COLUMNS,
    "backdrop": (
        *("wall", "ground", "wall_distance", "wall_angle"),
        *("ground_angle", "backdrop_shift", "backdrop_tint"),
    ),
    "light": tuple(field.name for field in fields(Light)),
    "view": ("azimuth", "sun_azimuth", "ground_angle"),  # the scene rotates with the camera
    "pose": ("pose", "phase"),
}
OUTFIT_LABELS = {"clothes": 1, "clothes colour": 2, "garment": 3}

PREVIEW_IDENTITY_COUNT = 4
DATA_CARD_TEMPLATE = """# casebench's probe dataset

Edition {metadata.edition}, fingerprint {metadata.fingerprint}: {identity_count:,} rendered identities, \
{image_count:,} images.

`bounding_box_test/` contains each identity's original image. `query/` contains variants with one factor
resampled. In `preview.jpg` they follow the original in this order: {factors}.

Embed every image that `manifest.csv` lists, write a CSV with the columns `image,f0,f1,...`, and run:

    casebench probe embeddings.csv --dataset THIS_DIRECTORY

This is not a benchmark: `casebench evaluate` would mix all the factors. Do not train on it.
"""


def sample_probe_rows(config: SmplReidConfig, sources: Sources) -> pl.DataFrame:
    """Return the rows grouped by identity: the original, then one variant for each of FACTORS in order."""
    identity_count = config.test_identities
    rng = KeyedRng(config.seed, IDENTITY_STREAM, np.arange(identity_count))

    def sample_identities(stream: str, count: int) -> list[pl.DataFrame]:
        """Return two tables of the same `count` identities, in the same garments but different colours."""
        pair_config = replace(config, views=2, poses=2, train_outfits=2, change="colour")
        columns = sample_factors(pair_config, sources, stream, range(count))
        table = pl.DataFrame(
            {
                name: values.tolist() if values.dtype.kind == "U" else values
                for name, values in columns.items()
            }
        )
        return [table.filter(camera=camera, pose=0) for camera in (1, 2)]

    def set_view_and_pose(table: pl.DataFrame, view: np.ndarray, pose: np.ndarray) -> pl.DataFrame:
        rotated = _rotate_view(table, 360 * (view % config.views) / config.views)
        return rotated.with_columns(pose=pose % config.poses, phase=pose % config.poses / config.poses)

    identities, recoloured = sample_identities(IDENTITY_STREAM, identity_count)
    donors = _assign_donors(identities, sample_identities(DONOR_STREAM, 4 * identity_count + 64)[0])
    view = rng.integer("view", config.views)
    pose = rng.integer("pose", config.poses)
    original = set_view_and_pose(identities, view, pose)
    reposed = set_view_and_pose(
        identities,
        view + 1 + rng.integer("other view", config.views - 1),
        pose + 1 + rng.integer("other pose", config.poses - 1),
    )
    replacements = dict.fromkeys(FACTORS, set_view_and_pose(donors, view, pose))
    replacements |= {"clothes colour": recoloured, "view": reposed, "pose": reposed}
    tables = {ORIGINAL: original}
    for factor, columns in FACTORS.items():
        tables[factor] = original.with_columns(replacements[factor].select(columns))
    return pl.concat(
        table.with_columns(
            split=pl.lit("gallery" if factor == ORIGINAL else "query"),
            identity=np.arange(identity_count) + 1,
            camera=camera,
            outfit=OUTFIT_LABELS.get(factor, 0),
        ).insert_column(4, pl.lit(factor).alias("factor"))
        for camera, (factor, table) in enumerate(tables.items(), 1)
    ).sort("identity", "camera")


def _assign_donors(identities: pl.DataFrame, candidates: pl.DataFrame) -> pl.DataFrame:
    """Return a distinct candidate of the same sex for each identity, so that identities stay independent."""
    index_within_sex = pl.int_range(pl.len()).over("sex").alias("index_within_sex")
    return identities.select("sex", index_within_sex).join(
        candidates.with_columns(index_within_sex), ["sex", "index_within_sex"], maintain_order="left"
    )


def _rotate_view(table: pl.DataFrame, degrees: np.ndarray) -> pl.DataFrame:
    """Rotate the camera, sun and ground together, so that only the person rotates in the image."""
    signs = {"azimuth": 1, "sun_azimuth": 1, "ground_angle": -1}
    return table.with_columns(
        **{
            name: ((table[name].to_numpy() + sign * degrees) % 360).round(DECIMALS)
            for name, sign in signs.items()
        }
    )


class ProbePlan:
    def __init__(self, config: SmplReidConfig, sources: Sources) -> None:
        table = sample_probe_rows(config, sources)
        self.image_count = len(table)
        self.generate_files = partial(render_probe_files, config, sources)
        is_default = config.test_identities == DEFAULT_IDENTITY_COUNT and config.seed == 0
        factor_columns = sorted({column for columns in FACTORS.values() for column in columns})
        hashed_rows = table.select("identity", "factor", *factor_columns).rows()
        self.metadata = DatasetMetadata(
            name=DATASET_NAME,
            edition=EDITION if is_default else f"{EDITION}-custom",
            fingerprint=hashlib.sha256(str((EDITION, hashed_rows)).encode()).hexdigest()[:16],
            seed=config.seed,
            recipe={"people": config.test_identities, "seed": config.seed, "labels": list(config.labels)},
            sources=sources.describe_sources(),
            protocols=["market"],
        )
        stem = build_market_stem(table, np.zeros(len(table), int), self.metadata.fingerprint)
        self._table = add_path_columns(table, stem, config.labels)

    def iter_manifest_chunks(self) -> Iterator[pl.DataFrame]:
        yield self._table

    def list_preview_paths(self) -> list[list[str]]:
        return self._table["path"].to_numpy().reshape(-1, 1 + len(FACTORS))[:PREVIEW_IDENTITY_COUNT].tolist()

    def format_data_card(self) -> str:
        return DATA_CARD_TEMPLATE.format(
            metadata=self.metadata,
            identity_count=self.metadata.recipe["people"],
            image_count=self.image_count,
            factors=", ".join(FACTORS),
        )
