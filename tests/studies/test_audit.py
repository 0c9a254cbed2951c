import json
import shutil
from dataclasses import replace
from itertools import permutations

import numpy as np
import polars as pl
import pytest
from PIL import Image

from casebench import CasebenchError, load_dataset, render_smpl
from casebench.geometry.mesh import Part
from casebench.recolour.regions import Region
from casebench.scoring.ground_truth import build_ground_truth_from_arrays
from casebench.scoring.protocols import find_protocol
from casebench.studies.audit.api import (
    GALLERY_DUPLICATES,
    JUNK_DUPLICATES,
    KEPT_OUTFITS,
    MAX_FRAMES_PER_TRACKLET,
    SHARED_IDENTITIES,
    TRAINING_DUPLICATES,
    audit,
)
from casebench.studies.audit.features import REGION_BY_PART, standardize_per_camera
from casebench.studies.audit.leakage import compute_thumbnail_distance, find_duplicates
from casebench.studies.audit.probe_features import BORDER, FAR_BACKGROUND, INTERIOR
from casebench.studies.audit.shortcuts import compute_chance_level

RENDER_OPTIONS = {
    "test_identities": 12,
    "views": 3,
    "poses": 2,
    "size": (64, 128),
    "labels": "parts",
    "workers": 1,
}


def render_dataset(factory, **options):
    return load_dataset(render_smpl(factory.mktemp("set"), **RENDER_OPTIONS, **options).folder)


@pytest.fixture(scope="module")
def clean_dataset(tmp_path_factory):
    return render_dataset(tmp_path_factory, train_identities=2)


@pytest.fixture(scope="module")
def control_dataset(tmp_path_factory):
    return render_dataset(tmp_path_factory, train_identities=0, change="none")


@pytest.fixture
def mutable_dataset(clean_dataset, tmp_path):
    """A copy of the clean dataset, to inject faults into."""
    return load_dataset(shutil.copytree(clean_dataset.root, tmp_path / "own"))


def get_failed_names(result):
    return {name for name, outcome in (result.cues | result.checks).items() if outcome.verdict == "fault"}


def find_image_path(dataset, **labels):
    return dataset.images.filter(**labels)["path"][0]


@pytest.mark.parametrize("parser", [False, True])
def test_audit_passes_clean_dataset(clean_dataset, parser):
    result = audit(clean_dataset, parser=parser)
    assert result.regions == ("parser" if parser else "labels")
    assert not result.faults
    assert {check.verdict for check in result.checks.values()} == {"passes"}
    skin = result.cues["skin and hair"]
    assert skin.verdict == "fair cue"
    assert skin.rank1 > result.limits["rank1"]


def test_audit_flags_one_background_per_identity(tmp_path_factory):
    dataset = render_dataset(tmp_path_factory, train_identities=0, backdrop_per_identity=True)
    assert get_failed_names(audit(dataset)) == get_failed_names(audit(dataset, parser=True)) == {"backdrop"}


def test_audit_flags_unchanged_clothes(control_dataset):
    result = audit(control_dataset)
    assert get_failed_names(result) == {"clothes colour", KEPT_OUTFITS}
    assert result.checks[KEPT_OUTFITS].count == len(control_dataset.queries)
    unlabelled = audit(replace(control_dataset, images=control_dataset.images.drop("outfit", "parts_path")))
    assert get_failed_names(unlabelled) == {"clothes colour"}
    assert "no test of a change of clothes" in unlabelled.faults[0]
    assert not audit(control_dataset, protocol="same-clothes").faults


def test_audit_prefers_clothes_changing_protocol_if_it_has_matches(clean_dataset, control_dataset):
    assert audit(replace(clean_dataset, protocols=())).protocol == "clothes-changing"
    assert audit(replace(control_dataset, protocols=())).protocol == "general"


def test_audit_flags_identity_in_training_and_test(mutable_dataset):
    mutable_dataset.images.with_columns(pl.col("identity").replace({13: 5})).write_csv(
        mutable_dataset.root / "manifest.csv"
    )
    result = audit(mutable_dataset.root)
    assert get_failed_names(result) == {SHARED_IDENTITIES}
    assert result.checks[SHARED_IDENTITIES].found == [["5"]]
    (mutable_dataset.root / "casebench.toml").write_text("restarts_identities = true")
    assert audit(mutable_dataset.root).checks[SHARED_IDENTITIES].verdict == "not checked"


@pytest.mark.parametrize(
    ("target", "check", "status"),
    [
        ({"split": "gallery", "identity": 1, "camera": 2}, GALLERY_DUPLICATES, "fault"),
        ({"split": "gallery", "identity": 2, "camera": 1}, GALLERY_DUPLICATES, "fault"),
        ({"split": "gallery", "identity": 1, "camera": 1}, JUNK_DUPLICATES, "harmless"),
        ({"split": "train"}, TRAINING_DUPLICATES, "fault"),
    ],
)
def test_audit_finds_reencoded_duplicate(mutable_dataset, target, check, status):
    pair = [
        find_image_path(mutable_dataset, split="query", identity=1, camera=1),
        find_image_path(mutable_dataset, **target),
    ]
    Image.open(mutable_dataset.root / pair[0]).resize((90, 180)).save(
        mutable_dataset.root / pair[1], quality=50
    )
    result = audit(mutable_dataset)
    assert {
        name: (actual.verdict, actual.found) for name, actual in result.checks.items() if actual.count
    } == {check: (status, [pair])}
    assert bool(result.faults) == (status == "fault")


def test_audit_does_not_flag_dark_images_as_duplicates(mutable_dataset):
    for path in mutable_dataset.images["path"]:
        Image.open(mutable_dataset.root / path).point(lambda level: level // 12).save(
            mutable_dataset.root / path, quality=95
        )
    assert not any(check.count for check in audit(mutable_dataset).checks.values())


def test_find_duplicates_matches_exhaustive_search():
    rng = np.random.default_rng(0)
    anchors = rng.integers(20, 236, (60, 16, 8, 3)).astype(np.uint8)
    noise = rng.integers(-3, 4, anchors.shape) + rng.integers(-7, 8, (60, 1, 1, 1))
    candidates = (anchors + noise).astype(np.uint8)[rng.integers(60, size=90)]
    pairs = np.indices((60, 90)).reshape(2, -1).T
    expected = pairs[compute_thumbnail_distance(anchors[pairs[:, 0]], candidates[pairs[:, 1]]) <= 1]
    assert 20 < len(expected) < 80
    assert sorted(find_duplicates(anchors, candidates).tolist()) == expected.tolist()


@pytest.mark.parametrize("protocol", ["market", "clothes-changing"])
@pytest.mark.parametrize("seed", range(4))
def test_chance_level_equals_mean_over_all_rankings(protocol, seed):
    rng = np.random.default_rng(seed)
    queries = rng.integers(2, size=(3, 5))
    gallery = rng.integers(2, size=(3, 6))
    gallery[:, 0] = queries[0, 0], 2, 2  # at least one match
    scores = []
    for identity, camera, outfit in queries.T:
        is_match = gallery[0] == identity
        is_ignored = is_match & ((gallery[1] == camera) | ((gallery[2] == outfit) & (protocol != "market")))
        if is_match[~is_ignored].any():
            hits = np.array(list(permutations(is_match[~is_ignored])))
            precision = hits.cumsum(1) / np.arange(1, hits.shape[1] + 1)
            scores.append([hits[:, 0].mean(), np.mean((precision * hits).sum(1) / hits.sum(1))])
    ground_truth = build_ground_truth_from_arrays("labels", *zip(queries, gallery, strict=True))
    chance_level = compute_chance_level(ground_truth, find_protocol(protocol, ground_truth))
    assert chance_level.query_count == len(scores)
    assert list(chance_level.scores.values()) == pytest.approx(np.mean(scores, axis=0))


def test_standardize_per_camera_removes_camera_scale_and_offset():
    widths = np.random.default_rng(0).uniform(size=(10, 4))
    standardized = standardize_per_camera(
        np.stack([widths, 2 * widths + 1], 1).reshape(20, 4), np.arange(20) % 2
    )
    assert standardized[::2] == pytest.approx(standardized[1::2], abs=0.01)


def test_audit_is_unsure_with_few_identities(control_dataset):
    for identity_count in (1, 9):
        result = audit(
            replace(
                control_dataset,
                images=control_dataset.images.filter(pl.col("identity") <= identity_count).drop("outfit"),
            )
        )
        assert result.cues["clothes colour"].verdict == "unsure"


def test_audit_samples_whole_identities_and_checks_all_duplicates(clean_dataset):
    relabelled_images = clean_dataset.images.with_columns(pl.col("identity") + 100)
    result = audit(
        replace(clean_dataset, images=pl.concat([clean_dataset.images, relabelled_images])), sample=120
    )
    assert (result.test_images, result.scored_images) == (144, 120)
    assert result.chance["rank1"] == pytest.approx(2 / (20 * 3 - 1))
    assert result.checks[GALLERY_DUPLICATES].count == 0
    duplicates = clean_dataset.queries.with_columns(split=pl.lit("gallery"), camera=pl.lit(9, pl.Int64))
    result = audit(replace(clean_dataset, images=pl.concat([clean_dataset.images, duplicates])), sample=100)
    assert result.checks[GALLERY_DUPLICATES].count == len(duplicates)


def test_audit_command_sets_exit_code_and_prints_json(
    run_cli, clean_dataset, control_dataset, mutable_dataset
):
    passed = run_cli("audit", clean_dataset.root)
    assert passed.exit_code == 0
    assert "No fault found" in passed.stdout
    failed = run_cli("audit", control_dataset.root)
    assert failed.exit_code == 3
    assert "Fault: The colour of the clothes" in failed.stdout

    csv_path = mutable_dataset.root / "labels.csv"
    names = pl.when(pl.col("identity") == 12).then(pl.lit("-1")).otherwise("p" + pl.col("identity").cast(str))
    mutable_dataset.images.select("path", "split", identity=names).write_csv(csv_path)
    printed = json.loads(run_cli("audit", csv_path, "--json", "--workers", 2).stdout)
    assert (printed["format_version"], printed["regions"], printed["test_images"]) == (1, "parser", 66)
    assert printed["cues"]["clothes colour"]["verdict"] == "fault"  # with no cameras, a view's outfit matches


def test_every_rendered_part_has_region():
    assert [Region(number).name for number in REGION_BY_PART[1:]] == [
        part.name.replace("HAT", "UPPER") for part in Part
    ][1:]


def test_audit_reads_blind_test_through_key(run_cli, control_dataset):
    run_cli("export-blind", "--dataset", control_dataset.root, "--out", "blind", "--key", "key.json")
    assert "clothes colour" in get_failed_names(audit("key.json"))


def test_audit_rejects_invalid_files(mutable_dataset):
    Image.new("L", (4, 8), 17).save(mutable_dataset.root / mutable_dataset.queries["parts_path"][0])
    with pytest.raises(CasebenchError, match="holds the label 17"):
        audit(mutable_dataset)
    (mutable_dataset.root / mutable_dataset.queries["path"][0]).write_text("not an image")
    with pytest.raises(CasebenchError, match="cannot read the image"):
        audit(mutable_dataset)


def test_learned_audit_finds_no_fault_in_clean_dataset(run_cli, clean_dataset):
    result = run_cli("audit", clean_dataset.root, "--learned")
    assert result.exit_code == 0
    assert "72 images of 12 identities, held out by camera and outfit" in result.stdout
    assert "blanked control" in result.stdout


def test_learned_audit_flags_planted_print_that_histograms_miss(run_cli, mutable_dataset):
    y, x = np.indices((128, 64))
    for path, parts_path, identity in mutable_dataset.images.select("path", "parts_path", "identity").rows():
        labels = np.asarray(Image.open(mutable_dataset.root / parts_path))
        pixels = np.array(Image.open(mutable_dataset.root / path), float)
        for garment, digit in zip((Region.UPPER, Region.LOWER), divmod(identity - 1, 4), strict=True):
            stripes = 25 * (-1) ** ((x, y)[digit % 2] // (1, 5)[digit // 2])
            pixels[labels == garment] += stripes[labels == garment, None]
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(mutable_dataset.root / path, quality=95)
    result = run_cli("audit", mutable_dataset.root, "--learned", "--json")
    printed = json.loads(result.stdout)
    assert result.exit_code == 3
    assert printed["cues"]["clothes colour"]["verdict"] != "fault"
    assert printed["learned"]["probes"][INTERIOR]["verdict"] == "fault"
    assert printed["learned"]["probes"][FAR_BACKGROUND]["verdict"] != "fault"
    assert "interior of their garments" in printed["faults"][0]


@pytest.mark.parametrize("dropped_columns", [(), ("outfit",)])
def test_learned_audit_does_not_report_unchanged_clothes_as_leak(control_dataset, dropped_columns):
    dataset = replace(control_dataset, images=control_dataset.images.drop(dropped_columns), is_control=False)
    learned = audit(dataset, learned=True).learned
    assert learned.held_out_by == ["camera"]
    assert learned.probes[INTERIOR].rank1 > 5 * learned.chance
    assert learned.probes[INTERIOR].verdict == learned.probes[BORDER].verdict == "fair cue"
    assert learned.probes[FAR_BACKGROUND].limit is not None


def test_audit_subsamples_frames_and_counts_duplicate_tracklet_once(clean_dataset):
    queries = clean_dataset.queries.filter(pl.col("identity") <= 2)
    duplicate = queries.head(1).with_columns(split=pl.lit("gallery"), camera=pl.lit(9, pl.Int64))
    tracklets = pl.concat([queries, duplicate]).with_columns(tracklet=pl.int_range(pl.len()))
    images = tracklets.join(pl.DataFrame({"frame": range(100)}), how="cross")
    result = audit(replace(clean_dataset, images=images, ranks_tracklets=True))
    assert result.test_images == 100 * len(tracklets)
    assert result.scored_images == MAX_FRAMES_PER_TRACKLET * len(tracklets)
    assert result.checks[GALLERY_DUPLICATES].count == 1


def test_audit_accepts_overlap_that_is_by_design(clean_dataset):
    images = clean_dataset.images.filter((pl.col("identity") <= 2) | (pl.col("split") == "train"))
    queries_in_gallery = images.filter(split="query").with_columns(split=pl.lit("gallery"))
    images = pl.concat([images, queries_in_gallery]).with_columns(pl.col("identity").replace({13: 1}))
    result = audit(replace(clean_dataset, images=images, shares_identities=True))
    assert result.checks[JUNK_DUPLICATES].count == 0
    assert result.checks[SHARED_IDENTITIES].verdict == "not checked"
