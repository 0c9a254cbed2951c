"""The plan's invariants, on random tables of source images and on the real Market-1501."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.paths import PROJECT_DIRECTORY

from casebench import CasebenchError
from casebench.core.files import combine_checksums, compute_checksum
from casebench.core.process_pool import ProcessPool
from casebench.core.progress import ignore_progress
from casebench.recolour.parser import WEIGHTS_FILENAME
from casebench.synthesis.div_market.assignment import plan_test_images
from casebench.synthesis.div_market.config import DivMarketConfig
from casebench.synthesis.div_market.plan import DivMarketPlan
from casebench.synthesis.div_market.quality_filter import (
    FORMAT_VERSION,
    QualityFilterCache,
    run_quality_filter,
)
from casebench.synthesis.div_market.source import FRAME_PATTERN, list_source_images, open_source


def sample_source_table(seed, identity_count=30):
    rng = np.random.default_rng(seed)
    row_count = 25 * identity_count
    camera = rng.integers(1, rng.integers(3, 16), row_count)
    return pl.DataFrame(
        {
            "split": rng.choice(["query", "gallery"], row_count, p=[0.2, 0.8]),
            "identity": rng.integers(identity_count, size=row_count),
            "camera": camera,
            "source": [f"{index}.jpg" for index in range(row_count)],
            "frame": [
                f"c{camera_id}s1_{frame}"
                for camera_id, frame in zip(camera, rng.integers(300, size=row_count), strict=True)
            ],
            "checksum": rng.integers(5 * row_count, size=row_count).astype(np.uint64),
        }
    )


def assert_plan_invariants(table, config):
    queries = table.filter(split="query")
    gallery = table.filter(split="gallery")
    image_counts = table["identity"].value_counts()["count"]
    assert (len(table), len(image_counts)) == (config.images, config.identities)
    assert image_counts.max() - image_counts.min() <= 1
    assert table.group_by("identity", "outfit").agg(pl.col("camera").n_unique())["camera"].max() == 1
    assert not table.select("checksum", "outfit").is_duplicated().any()
    assert not any(set(queries[key]) & set(gallery[key]) for key in ("frame", "checksum"))
    gallery_cameras = {identity: set(rows["camera"]) for (identity,), rows in gallery.group_by("identity")}
    assert all(
        gallery_cameras[identity] - {camera}
        for identity, camera in queries.select("identity", "camera").rows()
    )
    assert set(queries["identity"]) == set(gallery_cameras)


@pytest.mark.parametrize("seed", range(25))
def test_plan_satisfies_invariants_in_any_source_order(seed):
    rng = np.random.default_rng(seed)
    identities = int(rng.integers(2, 15))
    config = DivMarketConfig(identities, int(identities * rng.choice([2, 3, 9.5, 40.3, 123.7])), seed)
    table = plan_test_images(sample_source_table(seed), config)
    assert_plan_invariants(table, config)
    assert table.equals(plan_test_images(sample_source_table(seed).reverse(), config))


def test_plan_prefers_identities_with_most_frames():
    sources = sample_source_table(0).with_columns(
        frame="source", checksum=pl.int_range(pl.len(), dtype=pl.UInt64)
    )
    sources = sources.filter((pl.col("identity") < 10) | (pl.int_range(pl.len()).over("identity") < 12))
    assert plan_test_images(sources, DivMarketConfig(5, 200))["identity"].max() < 10


def test_plan_error_suggests_feasible_totals():
    with pytest.raises(CasebenchError, match=r"Only \d+ identities") as error_info:
        plan_test_images(sample_source_table(0), DivMarketConfig())
    config = DivMarketConfig(
        *map(int, re.search(r"--identities (\d+) --images (\d+)", str(error_info.value)).groups())
    )
    assert_plan_invariants(plan_test_images(sample_source_table(0), config), config)


@pytest.mark.parametrize(
    ("name", "frame"),
    [
        ("query/1488_c1s6_023021_00.jpg.jpg", "c1s6_023021"),
        ("query/0005_c2_f0046985.jpg", "c2_f0046985"),
        ("test/001_1_c14_015855.png", "c14_015855"),
        ("a_c1_2_b/0001.jpg", None),
    ],
)
def test_frame_pattern_extracts_camera_and_frame(name, frame):
    assert pl.Series([name]).str.extract(FRAME_PATTERN).item() == frame


def test_filter_cache_unpacks_in_any_order():
    checksums = pl.Series(np.random.default_rng(0).integers(60, size=100))
    filter_cache = QualityFilterCache.load()._replace(
        sure=QualityFilterCache.pack(checksums, (checksums % 3 == 0).to_numpy())
    )
    assert filter_cache.unpack(checksums.reverse()).tolist() == (checksums.reverse() % 3 == 0).to_list()


def test_filter_cache_matches_shipped_weights():
    filter_cache = QualityFilterCache.load()
    weights_path = PROJECT_DIRECTORY / "assets" / WEIGHTS_FILENAME
    assert (filter_cache.format_version, filter_cache.parser) == (
        FORMAT_VERSION,
        combine_checksums([compute_checksum(weights_path)]),
    )


@pytest.fixture(scope="module")
def real_market():
    if not (path := os.environ.get("CASEBENCH_MARKET")):
        pytest.skip("needs the real Market-1501: set CASEBENCH_MARKET to its directory")
    return open_source(Path(path))


def test_plan_of_real_market_is_default_edition(real_market):
    plan = DivMarketPlan(DivMarketConfig(), real_market, None, ProcessPool(1, ""), ignore_progress)
    assert (plan.metadata.edition, plan.metadata.fingerprint) == ("div-market-v2", "9141f73302ccaf35")
    table = pl.concat(plan.iter_manifest_chunks()).join(
        list_source_images(real_market).select("source", "frame", "checksum"), "source"
    )
    assert dict(table["split"].value_counts().rows()) == {"train": 12_936, "query": 2400, "gallery": 22_332}
    test_rows = table.remove(split="train")
    assert_plan_invariants(test_rows, DivMarketConfig())
    assert test_rows["source"].n_unique() >= 4000
    assert test_rows.group_by("outfit").agg(pl.col("identity").n_unique())["identity"].min() > 10


def test_filter_cache_matches_live_filter(real_market):
    test_rows = list_source_images(real_market).remove(split="train")
    cached = QualityFilterCache.load().unpack(test_rows["checksum"])[::40]
    live = run_quality_filter(
        real_market.root, test_rows["source"][::40].to_list(), None, ProcessPool(1, ""), ignore_progress
    )
    assert (cached != live).sum() <= 1


def test_plan_of_relabelled_market_is_custom_edition(real_market):
    relabelled = replace(real_market, images=real_market.images.with_columns(pl.col("camera") + 1))
    plan = DivMarketPlan(DivMarketConfig(), relabelled, None, ProcessPool(1, ""), ignore_progress)
    assert plan.metadata.edition == "div-market-v2-custom"
