"""Read a blind test: a public directory of images under random names, and its answer key."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.serialization import open_versioned_json
from casebench.datasets.blind.constants import TRAINING_FILE
from casebench.datasets.dataset import FRAME_COLUMN, TRACKLET_COLUMN, Dataset, compute_labels_digest
from casebench.datasets.traits import decode_traits

FORMAT_VERSION = 1
BLIND_METADATA_FILE = "blind.json"
LISTING_FILE = "images.csv"
SOURCE_PATH_COLUMN = "source_path"  # the key's column of original image paths


@dataclass(frozen=True, eq=False)
class BlindDirectory(Dataset):
    """The public directory. Its images can be embedded, and any access to its labels raises."""

    def _raise_unlabelled(self) -> NoReturn:
        training_path = self.root / TRAINING_FILE
        raise CasebenchError(
            f"{self.root} is a blind test: it has no labels to score or train with. Run `casebench embed` on "
            "it and send the submission to its organiser, who passes the answer key as --dataset."
            + (f" To train, pass {training_path}." if training_path.is_file() else "")
        )

    labels = property(_raise_unlabelled)
    count_splits = _raise_unlabelled


@dataclass(frozen=True, eq=False)
class BlindKey(Dataset):
    """The source's test splits, in its order and with its fingerprint, under the public directory's names."""

    source_root: Path = Path()
    private_identities: tuple[int | str, ...] = ()  # their queries are the private part


def read_blind_directory(directory: Path) -> BlindDirectory:
    metadata_path = directory / BLIND_METADATA_FILE
    with open_versioned_json(metadata_path, FORMAT_VERSION, "ask the organiser for it") as stored:
        if not stored["finished"]:
            raise CasebenchError(f"{directory} is an unfinished blind test. Run the same export-blind again.")
        images = _build_frame(stored["images"], ["path", "split", *stored["images"]])
    return BlindDirectory(
        name="blind test",
        root=directory,
        images=images.with_columns(identity=pl.lit(None, pl.Int64)),
        layout="blind",
        metadata_paths=(metadata_path, directory / LISTING_FILE),
        ranks_tracklets={TRACKLET_COLUMN, FRAME_COLUMN} <= set(images.columns),
    )


def read_blind_key(path: Path) -> BlindKey:
    with open_versioned_json(path, FORMAT_VERSION, "pass a dataset's directory or CSV") as stored:
        images = _build_frame(
            stored["images"], ["path", "split", "identity", SOURCE_PATH_COLUMN, *stored["images"]]
        )
        ranks_tracklets = stored.get("ranks_tracklets") is True
        if compute_answers_digest(images, ranks_tracklets) != stored["answers"]:
            raise ValueError("its labels have been changed")
        private_identities = tuple(stored.get("private_identities", ()))
        if not set(private_identities) <= set(images["identity"]):
            raise ValueError("its private part has unknown identities")
        key = BlindKey(
            name=str(stored["name"]),
            root=path.parent / stored["folder"],
            images=images,
            layout=str(stored["layout"]),
            protocols=tuple(map(str, stored["protocols"])),
            edition=str(stored["edition"]),
            recorded_fingerprint=str(stored["fingerprint"]),
            source_root=Path(stored["source"]),
            private_identities=private_identities,
            metadata_paths=(path,),
        )
    return replace(decode_traits(key), ranks_tracklets=ranks_tracklets)


def compute_answers_digest(images: pl.DataFrame, ranks_tracklets: bool) -> str:
    """Return the digest that detects an edit of a key's `images`."""
    return compute_labels_digest(images.lazy(), [TRACKLET_COLUMN] if ranks_tracklets else [])


def _build_frame(columns: dict[str, list[Any]], names: list[str]) -> pl.DataFrame:
    try:
        return pl.DataFrame({name: columns[name] for name in names})
    except pl.exceptions.PolarsError as error:
        raise ValueError("its columns have inconsistent lengths or types") from error
