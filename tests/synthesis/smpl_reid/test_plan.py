"""The design of the dataset, and the independence of its factors."""

import numpy as np
import polars as pl
import pytest
from helpers.rendering import build_plan_table, get_built_in_sources

from casebench.synthesis.smpl_reid.config import SmplReidConfig, split_identities
from casebench.synthesis.smpl_reid.plan import SmplPlan

BODY_COLUMNS = ["sex", "stature", "bmi", "shape_seed"]
APPEARANCE_COLUMNS = ["skin_colour", "hair_colour", "hair_style", "face_seed", "stride"]
GARMENT_COLUMNS = ["top", "bottom", "neck", "leg", "fit"]
COLOUR_COLUMNS = ["top_colour", "bottom_colour", "top_pattern", "pattern_size"]


def build_test_table(**config_fields):
    return build_plan_table(**config_fields).filter(pl.col("split") != "train")


def count_unique_per_identity(table, columns):
    return set(table.group_by("identity").agg(count=pl.struct(columns).n_unique())["count"])


def test_default_plan_matches_paper_design():
    table = build_plan_table()
    assert dict(table["split"].value_counts().rows()) == {"train": 3000, "query": 600, "gallery": 2400}
    assert set(table.filter(split="query")["pose"]) == {0, 5}
    assert count_unique_per_identity(table.filter(split="train"), GARMENT_COLUMNS + COLOUR_COLUMNS) == {1}
    assert set(table.filter(split="train")["identity"]) == set(range(51, 101))
    name_fields = table["path"].str.extract_groups(r"^\w+/(?<identity>\d{4})_c(?<camera>\d)s1_\d{6}_00\.jpg$")
    assert name_fields.struct.unnest().cast(int).equals(table.select("identity", "camera"))


@pytest.mark.parametrize(
    ("change", "expected_counts"),
    [("none", (1, 1, 1, 1)), ("colour", (1, 1, 1, 6)), ("clothes", (1, 1, 6, 6)), ("all", (1, 6, 6, 6))],
)
def test_change_level_varies_only_its_factors(change, expected_counts):
    table = build_test_table(change=change)
    column_groups = (BODY_COLUMNS, APPEARANCE_COLUMNS, GARMENT_COLUMNS, COLOUR_COLUMNS)
    for columns, expected_count in zip(column_groups, expected_counts, strict=True):
        assert count_unique_per_identity(table, columns) == {expected_count}
    camera_counts = table.group_by("identity", "outfit").agg(pl.col("camera").n_unique())["camera"]
    assert set(camera_counts) == {6 if change == "none" else 1}


@pytest.mark.parametrize(
    "overrides", [{"train_outfits": 4}, {"train_identities": 7}, {"train_identities": 0}]
)
def test_training_options_do_not_affect_test_rows(overrides):
    assert build_test_table(**overrides).equals(build_test_table())


@pytest.mark.parametrize("outfit_count", [2, 6, 25])
def test_train_outfits_sets_outfit_count(outfit_count):
    train_table = build_plan_table(train_outfits=outfit_count).filter(split="train")
    assert count_unique_per_identity(train_table, COLOUR_COLUMNS) == {outfit_count}


def test_bodies_are_unique_across_partitions_and_seeds():
    tables = [build_plan_table(seed=seed, poses=2, views=2) for seed in range(12)]
    assert pl.concat(tables).select(BODY_COLUMNS).n_unique() == 1200


@pytest.mark.parametrize(
    "overrides", [{"seed": 1}, {"change": "all"}, {"width": 64}, {"backdrop_per_identity": True}]
)
def test_different_test_images_change_fingerprint_and_names(overrides):
    default_metadata = SmplPlan(SmplReidConfig(), get_built_in_sources()).metadata
    custom_metadata = SmplPlan(SmplReidConfig(**overrides), get_built_in_sources()).metadata
    assert default_metadata.edition == "smpl-reid-v1"
    assert custom_metadata.edition == "smpl-reid-v1-custom"
    assert default_metadata.fingerprint != custom_metadata.fingerprint
    assert len(set(build_test_table()["path"]) & set(build_test_table(**overrides)["path"])) < 30


def test_file_names_are_unique():
    table = build_plan_table(train_identities=3, test_identities=30, views=12, poses=200)
    assert table["path"].str.split("/").list.last().is_unique().all()


@pytest.mark.parametrize(
    "column", ["wall_angle", "backdrop_shift", "sunshine", "exposure", "pitch", "margin"]
)
def test_background_light_and_framing_are_independent_of_identity(column):
    values = build_plan_table()[column].to_numpy().reshape(100, 60)
    f_ratio = 60 * np.var(values.mean(1)) / np.var(values)
    assert 0.6 < f_ratio < 1.5  # its expected value under independence is 1


def test_backdrop_per_identity_gives_one_background_per_identity():
    table = build_plan_table(backdrop_per_identity=True)
    assert count_unique_per_identity(table, ["wall", "ground", "backdrop_shift"]) == {1}


@pytest.mark.parametrize(
    ("arguments", "expected_counts"),
    [
        ((None, None, None), (50, 50)),
        ((9, None, None), (4, 5)),
        ((30, 10, None), (10, 20)),
        ((30, None, 10), (20, 10)),
        ((None, 0, None), (0, 50)),
    ],
)
def test_split_identities_derives_missing_counts(arguments, expected_counts):
    assert split_identities(*arguments) == expected_counts
