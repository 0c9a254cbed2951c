"""The learned audit's folds, features and statistics, on synthetic inputs."""

from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from casebench import CasebenchError, Dataset
from casebench.core.progress import ignore_progress
from casebench.recolour.regions import HEIGHT, WIDTH, Region
from casebench.studies.audit import probe_folds
from casebench.studies.audit.probe_features import (
    BORDER,
    FAR_BACKGROUND,
    INTERIOR,
    OUTLINE,
    PROBE_REGIONS,
    build_zone_masks,
    compute_probe_features,
)
from casebench.studies.audit.probe_folds import plan_probes
from casebench.studies.audit.probes import run_probes

FEATURE_DIM = 12


def build_images(identity_count, camera_count, frame_count):
    """Return one tracklet, in its own outfit, for each identity and camera."""
    rows = list(product(range(identity_count), range(camera_count), range(frame_count)))
    return pl.DataFrame(rows, ["identity", "camera", "frame"], orient="row").with_columns(
        path=pl.format("{}_{}_{}.jpg", "identity", "camera", "frame"),
        split=pl.when(camera=0).then(pl.lit("query")).otherwise(pl.lit("gallery")),
        outfit="camera",
        tracklet=pl.col("identity") * camera_count + pl.col("camera"),
    )


def build_plan(images, **traits):
    dataset = Dataset("synthetic", Path(), images, "csv", **traits)
    return plan_probes(dataset, pl.repeat(True, len(images), eager=True), "outfit" in images.columns)


def sample_features(rng, labels, signal_std):
    """Return unit noise plus one random vector for each of `labels`."""
    signal = signal_std * rng.normal(size=(labels.max() + 1, FEATURE_DIM))
    return signal[labels] + rng.normal(size=(len(labels), FEATURE_DIM))


def get_verdicts(result):
    return {name: probe.verdict for name, probe in result.probes.items()}


@pytest.mark.parametrize("dropped_columns", [(), ("camera",), ("outfit",), ("camera", "outfit")])
@pytest.mark.parametrize("seed", range(3))
def test_folds_share_no_camera_outfit_or_source_image(dropped_columns, seed):
    rng = np.random.default_rng(seed)
    images = build_images(8, 3, 8).drop("tracklet")
    images = images.with_columns(
        outfit=rng.integers(4, size=len(images)), source_checksum=rng.integers(30, size=len(images))
    ).drop(dropped_columns)
    plan = build_plan(images)
    assert plan.held_out_by == (
        [name for name in ("camera", "outfit") if name in images.columns] or ["split"]
    )
    assert len(plan.folds) > 1
    for fold in plan.folds:
        training, held_out = (images[plan.rows[indices]] for indices in fold)
        assert set(held_out["identity"]) <= set(training["identity"])
        for column in (*plan.held_out_by, "source_checksum"):
            assert held_out.join(training, ["identity", column]).is_empty()


def test_folds_keep_tracklets_whole_without_cameras():
    images = build_images(4, 3, 4).drop("camera", "outfit")
    images = images.with_columns(
        split=pl.when(tracklet=0, frame=0).then(pl.lit("gallery")).otherwise(pl.col("split"))
    )
    plan = build_plan(images)
    for fold in plan.folds:
        training, held_out = (set(images["tracklet"].gather(plan.rows[indices])) for indices in fold)
        assert training.isdisjoint(held_out)


def test_plan_is_bounded_and_covers_every_tracklet_in_any_row_order(monkeypatch):
    monkeypatch.setattr(probe_folds, "MAX_IDENTITIES", 5)
    images = build_images(9, 4, 30)
    samples = [table[build_plan(table).rows] for table in (images, images.reverse())]
    assert set(samples[0]["path"]) == set(samples[1]["path"])
    frame_counts = samples[0]["tracklet"].value_counts()["count"].to_list()
    assert frame_counts == [probe_folds.MAX_IMAGES_PER_IDENTITY // 4] * 5 * 4


@pytest.mark.parametrize(("identity_count", "camera_count"), [(1, 3), (5, 1)])
def test_plan_rejects_dataset_with_nothing_to_hold_out(identity_count, camera_count):
    with pytest.raises(CasebenchError, match=r"--learned.*needs two identities.*outfit"):
        build_plan(build_images(identity_count, camera_count, 2))


@pytest.mark.parametrize("seed", range(3))
def test_probes_flag_only_information_that_control_lacks(seed):
    rng = np.random.default_rng(seed)
    plan = build_plan(build_images(40, 4, 6))
    outline = sample_features(rng, plan.identities, 0.5)
    features = {
        OUTLINE: outline,
        INTERIOR: sample_features(rng, plan.identities, 0.5),
        BORDER: outline @ rng.normal(size=(FEATURE_DIM, FEATURE_DIM)),
        FAR_BACKGROUND: sample_features(rng, plan.identities, 0),
    }
    result = run_probes(plan, features, False, ignore_progress)
    assert get_verdicts(result) == {INTERIOR: "fault", BORDER: "passes", FAR_BACKGROUND: "passes"}
    assert result.chance == pytest.approx(1 / 40)
    assert result.probes[BORDER].rank1 > 4 * result.chance
    assert result.probes[FAR_BACKGROUND].rank1 == pytest.approx(result.chance, abs=0.02)
    assert result.probes[INTERIOR].combined_rank1 > result.blanked_rank1


@pytest.mark.parametrize("ranks_tracklets", [False, True])
def test_probes_do_not_mistake_similar_frames_for_identity(ranks_tracklets):
    rng = np.random.default_rng(0)
    images = build_images(60, 4, 6)
    plan = build_plan(images, ranks_tracklets=ranks_tracklets)
    tracklets = images["tracklet"].to_numpy()[plan.rows]
    features = {name: sample_features(rng, tracklets, 10) for name in (OUTLINE, *PROBE_REGIONS)}
    assert set(get_verdicts(run_probes(plan, features, False, ignore_progress)).values()) == {"passes"}


@pytest.mark.parametrize(("is_bleed", "expected_verdict"), [(True, "unsure"), (False, "fault")])
def test_probes_do_not_blame_background_for_colour_of_unchanged_clothes(is_bleed, expected_verdict):
    rng = np.random.default_rng(0)
    plan = build_plan(build_images(30, 3, 6))
    features = {name: sample_features(rng, plan.identities, 0.6) for name in (OUTLINE, *PROBE_REGIONS)}
    if is_bleed:
        features[FAR_BACKGROUND] = 0.2 * features[BORDER]
    verdicts = get_verdicts(run_probes(plan, features, True, ignore_progress))
    assert verdicts == {INTERIOR: "fair cue", BORDER: "fair cue", FAR_BACKGROUND: expected_verdict}


def test_probes_are_unsure_if_control_could_mask_leak():
    rng = np.random.default_rng(0)
    plan = build_plan(build_images(12, 3, 4))
    features = {name: sample_features(rng, plan.identities, 10) for name in (OUTLINE, *PROBE_REGIONS)}
    assert set(get_verdicts(run_probes(plan, features, False, ignore_progress)).values()) == {"unsure"}


def test_probes_score_chance_if_no_region_is_found():
    plan = build_plan(build_images(12, 3, 2))
    probabilities = np.zeros((len(Region), HEIGHT, WIDTH), np.float32)
    rows = compute_probe_features(np.zeros((HEIGHT, WIDTH, 3), np.uint8), probabilities)
    features = {name: np.tile(row, (len(plan.rows), 1)) for name, row in rows.items()}
    probe = run_probes(plan, features, False, ignore_progress).probes[INTERIOR]
    assert (probe.rank1, probe.gain) == pytest.approx((1 / 12, 0))
    assert probe.verdict == "unsure"


@pytest.mark.parametrize("region", PROBE_REGIONS)
def test_probe_features_depend_only_on_pixels_of_their_region(region):
    labels = np.zeros((HEIGHT, WIDTH), int)
    labels[20:70, 16:48] = Region.UPPER
    labels[70:115, 20:44] = Region.LOWER
    labels[5:40, 28:36] = Region.SKIN
    probabilities = np.float32([labels == value for value in Region])
    masks = build_zone_masks(probabilities)
    assert sum(mask for zones in masks.values() for mask in zones).max() == 1
    is_inside = sum(masks[region]) > 0
    assert not is_inside[labels == Region.SKIN].any()
    crop, other_crop = np.random.default_rng(0).integers(256, size=(2, HEIGHT, WIDTH, 3), dtype=np.uint8)
    expected = compute_probe_features(crop, probabilities)
    actual = compute_probe_features(np.where(is_inside[..., None], crop, other_crop), probabilities)
    unchanged = {name for name in expected if np.array_equal(actual[name], expected[name], equal_nan=True)}
    assert unchanged == {region, OUTLINE}
