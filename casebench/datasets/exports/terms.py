"""Decide whether a dataset may be exported, and under which licence."""

import re
from importlib.resources import files
from typing import NoReturn

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.datasets.blind.reader import BlindDirectory, BlindKey
from casebench.datasets.dataset import SOURCE_CHECKSUM_COLUMN, Dataset
from casebench.datasets.provenance import CHECKSUMS_ASSET, find_forbidden_origin

MARKET_NAME = "Market-1501"
TRAINING_CHECKSUMS_ASSET = "market_training_checksums.npz"  # in the layout of CHECKSUMS_ASSET


def check_redistribution(dataset: Dataset) -> None:
    """Raise if `dataset` is a blind test, or if its terms or those of its origin forbid redistribution."""
    if isinstance(dataset, BlindDirectory | BlindKey):
        raise CasebenchError(
            f"{dataset.root} is a blind test, whose labels are secret. Distribute its public directory as it "
            "is, or export its source dataset."
        )
    if dataset.redistribution == "forbidden":
        _raise_forbidden(dataset, dataset.name)
    if origin_name := find_forbidden_origin(dataset):
        _raise_forbidden(dataset, origin_name)


def check_image_contents(dataset: Dataset, image_checksums: np.ndarray) -> None:
    """Raise if an image is a copy of one of Market-1501, or was derived from one, under any name."""
    checksums = [image_checksums]
    if SOURCE_CHECKSUM_COLUMN in dataset.images.columns:
        digits = dataset.images[SOURCE_CHECKSUM_COLUMN].cast(pl.String).str.extract("^sha256:([0-9a-f]{16})$")
        checksums.append(digits.drop_nulls().str.to_integer(base=16, dtype=pl.UInt64).to_numpy())
    for asset_name in (CHECKSUMS_ASSET, TRAINING_CHECKSUMS_ASSET):
        with files("casebench_assets").joinpath(asset_name).open("rb") as file, np.load(file) as stored:
            if np.isin(np.concatenate(checksums).view(np.int64), stored[MARKET_NAME]).any():
                _raise_forbidden(dataset, MARKET_NAME)


def resolve_licence(dataset: Dataset, licence: str | None) -> str | None:
    """Return the Hub's identifier of the export's licence. Only a fully rendered dataset may have none."""
    inherited = dataset.licence and _to_identifier(dataset.licence)
    if licence is None:
        if dataset.redistribution != "allowed":
            raise CasebenchError(
                f"casebench does not know the terms of {dataset.location}: it has your own images, or was "
                "made with third-party assets. If you may publish it, set licence (--licence) to its "
                "identifier, such as cc-by-nc-4.0 or other."
            )
        return inherited
    identifier = _to_identifier(licence)
    if not re.fullmatch(r"[a-z0-9][a-z0-9.+_-]{0,63}", identifier):
        raise CasebenchError(f"licence (--licence) is {licence!r}, not an identifier such as cc-by-4.0.")
    if inherited and identifier != inherited:
        raise CasebenchError(
            f"licence (--licence) is {licence!r}, but {dataset.name} is licensed under {inherited}. Omit it."
        )
    return identifier


def _to_identifier(licence: str) -> str:
    return "-".join(licence.lower().split())


def _raise_forbidden(dataset: Dataset, origin_name: str) -> NoReturn:
    raise CasebenchError(
        f"{dataset.location} cannot be exported: its names or contents are those of {origin_name}, whose "
        "terms forbid redistribution, also of derived images. Publish the command that builds it from a "
        f"user's own copy, and its fingerprint, {dataset.fingerprint}."
    )
