"""The one decoder from a dataset's stored name, layout and edition to its typed fields."""

import re
from dataclasses import replace
from typing import Any

import polars as pl

from casebench.datasets.constants import GREY_SPLITS, format_grey_label
from casebench.datasets.dataset import FRAME_COLUMN, TEST_SPLITS, TRACKLET_COLUMN, Dataset
from casebench.datasets.published import PUBLISHED_DATASETS

NOT_PUBLISHED_SIZE = "not the published size"
_TERMS_FIELDS = ("redistribution", "licence", "forbids_display")
_PAPER_NAMES = {"smpl-reid": "SMPL-reID", "div-market": "Div-Market"}


def decode_traits[D: Dataset](dataset: D) -> D:
    """Return `dataset` with the typed fields that follow from its name, layout, edition and labels."""
    edition = dataset.edition or ""
    is_custom = any(marker in edition for marker in ("-custom", "-edited", NOT_PUBLISHED_SIZE))
    dataset = replace(dataset, is_custom=is_custom, grey=_decode_grey_setting(edition))
    if dataset.layout == "generated":
        return _decode_generated_traits(dataset)
    if published := PUBLISHED_DATASETS.get(dataset.layout):
        traits: dict[str, Any] = {"redistribution": "forbidden"} | published.traits
        return replace(dataset, is_published=True, paper_name=dataset.name, **traits)
    return dataset


def _decode_generated_traits[D: Dataset](dataset: D) -> D:
    paper_name = _PAPER_NAMES.get(dataset.name)
    is_control = "-control" in (dataset.edition or "")
    changes_clothes = paper_name is not None and not is_control
    if dataset.name == "smpl-reid" and "outfit" in dataset.images.columns:
        # Read from the labels, because a grey copy and a blind test's key do not store the config.
        test_rows = dataset.images.filter(pl.col("split").is_in(TEST_SPLITS))
        outfit_count = test_rows.select("identity", "outfit").n_unique()
        is_control = 0 < outfit_count == test_rows["identity"].n_unique()
        has_one_camera_per_outfit = 0 < outfit_count == test_rows.select(dataset.labels).n_unique()
        changes_clothes = has_one_camera_per_outfit and not is_control
    return replace(
        dataset,
        paper_name=paper_name,
        ranks_tracklets={TRACKLET_COLUMN, FRAME_COLUMN} <= set(dataset.images.columns),
        is_generated=True,
        is_control=is_control,
        changes_clothes=changes_clothes,
        shares_outfits=dataset.name == "div-market",
        **_decode_generated_terms(dataset),
    )


def _decode_generated_terms(dataset: Dataset) -> dict[str, Any]:
    """Return the fields for the terms of the images. A derived dataset's name begins with its source's."""
    for published in PUBLISHED_DATASETS.values():
        if re.match(f"{re.escape(published.name)}($| |-validation)", dataset.name):
            terms = {name: value for name, value in published.traits.items() if name in _TERMS_FIELDS}
            return {"redistribution": "forbidden"} | terms
    if dataset.name.startswith("div-market"):
        return {"redistribution": "forbidden"}
    return {"redistribution": "allowed"} if dataset.is_rendered else {}


def _decode_grey_setting(edition: str) -> str | None:
    """Return the key of GREY_SPLITS that covers every grey label in `edition`, as in a copy of a copy."""
    labels = edition.replace("-edited", "").split(", ")
    settings = [setting for setting in GREY_SPLITS if format_grey_label(setting) in labels]
    return "both" if len(settings) > 1 else next(iter(settings), None)
