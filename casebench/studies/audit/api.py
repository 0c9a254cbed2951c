"""`audit`: can a benchmark be solved without recognizing anybody?"""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from casebench.core.files import StrPath
from casebench.core.process_pool import open_pool
from casebench.core.progress import Progress, ignore_progress
from casebench.core.sampling import KeyedRng
from casebench.core.validation import check_int_range
from casebench.datasets.blind.reader import BlindKey
from casebench.datasets.dataset import FRAME_COLUMN, TEST_SPLITS, TRACKLET_COLUMN, Dataset, is_junk
from casebench.datasets.loading import read_dataset
from casebench.scoring.ground_truth import GroundTruth, build_ground_truth
from casebench.scoring.protocols import Protocol, find_protocol, get_default_protocols
from casebench.scoring.scorer import NoMatchError
from casebench.studies.audit.features import (
    BACKGROUND,
    CLOTHES,
    CUES,
    SILHOUETTE,
    ImageRecord,
    extract_batch_features,
    standardize_per_camera,
)
from casebench.studies.audit.leakage import (
    NOT_CHECKED,
    Check,
    check_duplicates,
    check_kept_outfits,
    check_shared_identities,
)
from casebench.studies.audit.probe_features import BORDER, FAR_BACKGROUND, INTERIOR
from casebench.studies.audit.probe_folds import plan_probes
from casebench.studies.audit.probes import LearnedAudit, run_probes
from casebench.studies.audit.shortcuts import ChanceLevel, CueScore, compute_chance_level, score_cue

FORMAT_VERSION = 1
DEFAULT_SAMPLE_SIZE = 100_000  # test images that the cues are scored on
MIN_SAMPLE_SIZE = 100
MAX_SAMPLE_SIZE = 1_000_000
MAX_FRAMES_PER_TRACKLET = 16  # consecutive frames are near duplicates
BATCH_SIZE = 100
MIN_IMAGES_PER_WORKER = 400

# The names of the checks, which are keys of `audit --json`.
KEPT_OUTFITS = "queries with a match in the same outfit"
SHARED_IDENTITIES = "identities in both training and test"
GALLERY_DUPLICATES = "copies of queries in the gallery"
JUNK_DUPLICATES = "further copies, which the protocol ignores"
TRAINING_DUPLICATES = "copies of test images in training"
FAILURE_MESSAGES = {
    BACKGROUND: "The background alone retrieves identities. A model can score without looking at anybody.",
    CLOTHES: "The colour of the clothes alone retrieves identities: they keep their clothes from query to "
    "gallery. That is usual for re-identification, but such a dataset is no test of a change of clothes.",
    INTERIOR: "A probe identifies people from the interior of their garments, beyond what outlines tell. "
    "Something in the cloth, such as a print or its folds, stays the same from one outfit to the next.",
    BORDER: "A probe identifies people from the border of their garments, beyond what outlines tell. "
    "Something there, such as a fringe of another colour, stays the same from one outfit to the next.",
    FAR_BACKGROUND: "A probe identifies people from the background, even in a held-out camera.",
    KEPT_OUTFITS: "By the dataset's own labels, {count:,} queries have a match in the same outfit.",
    SHARED_IDENTITIES: "Identity {0} is in both training and test ({count:,} in all). If the test splits "
    "only restart their numbering, declare `restarts_identities` (see docs/datasets.md).",
    GALLERY_DUPLICATES: "{0} has a duplicate in the gallery, {1} ({count:,} in all). It is a trivial match, "
    "or a wrong label.",
    TRAINING_DUPLICATES: "{0} has a duplicate in training, {1} ({count:,} in all).",
}


@dataclass(frozen=True)
class Audit:
    """The field names are keys of `audit --json`."""

    dataset: str
    edition: str | None
    fingerprint: str
    protocol: str
    regions: str  # "labels", "parser", or "labels and parser"
    test_images: int
    scored_images: int  # fewer, if the cues were scored on a sample
    chance: dict[str, float]
    limits: dict[str, float]
    cues: dict[str, CueScore]
    checks: dict[str, Check]
    learned: LearnedAudit | None = None

    @property
    def faults(self) -> list[str]:
        """One message for each failed cue, probe and check."""
        scores = self.cues | (self.learned.probes if self.learned else {})
        messages = [FAILURE_MESSAGES[name] for name, score in scores.items() if score.verdict == "fault"]
        for name, check in self.checks.items():
            if check.verdict == "fault":
                first_example = check.found[0] if check.found else []
                messages.append(FAILURE_MESSAGES[name].format(*first_example, count=check.count))
        return messages

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, as `audit --json` prints them."""
        return {"format_version": FORMAT_VERSION, **asdict(self), "faults": self.faults}


def audit(
    dataset: StrPath | Dataset,
    *,
    protocol: str | None = None,
    learned: bool = False,
    parser: bool = False,
    sample: int = DEFAULT_SAMPLE_SIZE,
    workers: int | None = None,
    progress: Progress = ignore_progress,
) -> Audit:
    """Check `dataset` for shortcuts and leakage. The arguments are the command's options."""
    # Not load_dataset, which rejects the leakage that this reports.
    source = dataset if isinstance(dataset, Dataset) else read_dataset(dataset)
    full_dataset = replace(source, images=source.images.remove(is_junk()))
    full_ground_truth = build_ground_truth(full_dataset)
    test_image_count = len(full_dataset.queries) + len(full_dataset.gallery)
    if source.ranks_tracklets:
        full_dataset = replace(full_dataset, images=_subsample_frames(full_dataset.images))
    sample_size = check_int_range("sample", sample, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE)
    is_scored = _sample_test_images(full_dataset.images, sample_size)
    scored_images = full_dataset.images.filter(is_scored)
    ground_truth = build_ground_truth(replace(full_dataset, images=scored_images))
    selected_protocol, chance_level = _select_protocol(protocol, ground_truth, source.protocols)
    expects_clothes_change = not selected_protocol.name.startswith("same-clothes")
    has_outfits = "outfit" in ground_truth.label_names
    keeps_clothes = (
        not expects_clothes_change or source.is_control or (has_outfits and _has_fixed_outfits(scored_images))
    )
    plan = plan_probes(full_dataset, is_scored, has_outfits and not keeps_clothes) if learned else None
    is_probed = np.isin(np.arange(len(is_scored)), plan.rows if plan else []).tolist()

    label_paths = pl.Series([None] * len(is_scored), dtype=pl.String)
    # A blind test's directory holds no label maps.
    if "parts_path" in source.images.columns and not parser and not isinstance(source, BlindKey):
        label_paths = full_dataset.images["parts_path"].cast(pl.String)
    records = list(
        map(ImageRecord, full_dataset.images["path"], label_paths, is_scored, is_probed, strict=True)
    )
    thumbnails, features_by_name = _extract_features(full_dataset, records, workers, progress)

    cameras = np.zeros(len(scored_images))
    if "camera" in scored_images.columns:
        cameras = scored_images["camera"].rank("dense").to_numpy()
    features_by_name[SILHOUETTE] = standardize_per_camera(features_by_name[SILHOUETTE], cameras)
    is_query = (scored_images["split"] == "query").to_numpy()
    cues = {}
    for cue in CUES:
        features = features_by_name.pop(cue)
        is_shortcut = cue == BACKGROUND or (cue == CLOTHES and expects_clothes_change)
        limits = chance_level.limits if is_shortcut else None
        cues[cue] = score_cue(
            features[is_query], features[~is_query], ground_truth, selected_protocol, limits
        )
        progress("Scoring cues", len(cues), len(CUES))
    if not has_outfits and not source.changes_clothes:  # only the pixels can tell
        keeps_clothes |= cues[CLOTHES].verdict == "fault"

    duplicates = check_duplicates(full_dataset, thumbnails, selected_protocol)
    kept_outfits = NOT_CHECKED
    if expects_clothes_change:
        kept_outfits = check_kept_outfits(full_ground_truth, selected_protocol)
    return Audit(
        dataset=source.name,
        edition=source.edition,
        fingerprint=source.fingerprint,
        protocol=selected_protocol.name,
        regions=_describe_region_source(label_paths.filter(is_scored)),
        test_images=test_image_count,
        scored_images=len(scored_images),
        chance=chance_level.scores,
        limits=chance_level.limits,
        cues=cues,
        checks={
            KEPT_OUTFITS: kept_outfits,
            SHARED_IDENTITIES: check_shared_identities(full_dataset),
            GALLERY_DUPLICATES: duplicates.gallery,
            JUNK_DUPLICATES: duplicates.junk,
            TRAINING_DUPLICATES: duplicates.training,
        },
        learned=run_probes(plan, features_by_name, keeps_clothes, progress) if plan else None,
    )


def _subsample_frames(images: pl.DataFrame) -> pl.DataFrame:
    """Return up to MAX_FRAMES_PER_TRACKLET evenly spaced frames of each tracklet, and all other images."""
    frame_index = pl.col(FRAME_COLUMN).rank("ordinal").cast(pl.Int64) - 1
    is_sampled = frame_index * MAX_FRAMES_PER_TRACKLET % pl.len() < MAX_FRAMES_PER_TRACKLET
    is_single_image = pl.col(TRACKLET_COLUMN).is_null() | pl.col(FRAME_COLUMN).is_null()
    return images.filter(is_sampled.over("split", TRACKLET_COLUMN) | is_single_image)


def _has_fixed_outfits(images: pl.DataFrame) -> bool:
    return images.n_unique(["identity", "outfit"]) == images["identity"].n_unique()


def _sample_test_images(images: pl.DataFrame, max_count: int) -> pl.Series:
    """Return a mask of up to `max_count` test images: whole identities and single distractors, at random."""
    has_query = pl.col("split").eq("query").any().over("identity")
    distractor_id = pl.len() + 1 + pl.int_range(pl.len())
    group_id = pl.when(has_query).then(pl.col("identity").rank("dense")).otherwise(distractor_id)
    group_ids = images.select(group_id.fill_null(0)).to_series().to_numpy()
    sort_keys = pl.Series(KeyedRng("audit", group_ids).uniform("order"))
    rank = pl.when(pl.col("split").is_in(TEST_SPLITS)).then(sort_keys).rank("ordinal")
    return images.select((rank <= max_count).fill_null(False)).to_series()


def _select_protocol(
    name: str | None, ground_truth: GroundTruth, dataset_protocols: tuple[str, ...]
) -> tuple[Protocol, ChanceLevel]:
    """Return the clothes-changing protocol if any query has a match under it, and otherwise the first one."""
    names = [name] if name else dataset_protocols
    requested = [find_protocol(protocol_name, ground_truth) for protocol_name in names]
    protocols = requested or get_default_protocols(ground_truth, has_official_trials=False)
    for protocol in protocols:
        if protocol.name == "clothes-changing":
            with suppress(NoMatchError):
                return protocol, compute_chance_level(ground_truth, protocol)
    return protocols[0], compute_chance_level(ground_truth, protocols[0])


def _describe_region_source(label_paths: pl.Series) -> str:
    if not label_paths.has_nulls():
        return "labels"
    return "labels and parser" if label_paths.count() else "parser"


def _extract_features(
    dataset: Dataset, records: list[ImageRecord], workers: int | None, progress: Progress
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the thumbnails of all `records`, and the cue and probe features of those that need them."""
    extract_batch = partial(extract_batch_features, dataset.root)
    with open_pool(extract_batch_features.__module__, len(records), MIN_IMAGES_PER_WORKER, workers) as pool:
        batches = list(pool.map_batches(extract_batch, records, BATCH_SIZE, progress, "Reading images"))
    thumbnails = np.concatenate([batch_thumbnails for batch_thumbnails, _ in batches])
    blocks_by_name: dict[str, list[np.ndarray]] = {}
    for _, features in batches:
        for name, block in features.items():
            blocks_by_name.setdefault(name, []).append(block)
    return thumbnails, {name: np.concatenate(blocks) for name, blocks in blocks_by_name.items()}
