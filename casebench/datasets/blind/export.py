"""`export_blind`: write a test dataset that participants can embed without seeing its labels."""

import json
import os
import secrets
import shutil
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath, atomic_write
from casebench.core.output_directory import TEMPORARY_DIRECTORY, check_output_directory, lock_directory
from casebench.core.output_paths import check_output_paths
from casebench.core.progress import Progress, ignore_progress
from casebench.core.serialization import open_versioned_json
from casebench.core.table_writer import write_table
from casebench.core.thread_pool import parallel_map
from casebench.datasets.blind.constants import TRAINING_DIRECTORY, TRAINING_FILE
from casebench.datasets.blind.reader import (
    BLIND_METADATA_FILE,
    FORMAT_VERSION,
    LISTING_FILE,
    SOURCE_PATH_COLUMN,
    BlindDirectory,
    BlindKey,
    compute_answers_digest,
    read_blind_key,
)
from casebench.datasets.dataset import FRAME_COLUMN, TRACKLET_COLUMN, Dataset, is_junk
from casebench.datasets.loading import load_dataset
from casebench.datasets.tracklets import check_tracklets

README_FILE = "README.md"
IMAGE_DIRECTORIES = ("query", "gallery", "both", TRAINING_DIRECTORY)
README_TEXT = f"""\
# A blind test for person re-identification

Rank the gallery for each query. `{LISTING_FILE}` lists both, and the names are random. Only the organiser has
the answers, so send them your submission. With casebench, either command writes one:

    casebench embed MODEL --dataset THIS_DIRECTORY --out submission.npz
    casebench evaluate --template example.csv --form embeddings --dataset THIS_DIRECTORY

The second holds random values, to show the format. Ask the organiser for the terms of these images.
"""
README_TRAINING_TEXT = f"""
`{TRAINING_FILE}` lists the training images with their labels. To train on them:

    casebench train METHOD --dataset THIS_DIRECTORY/{TRAINING_FILE}
"""

GENERATED_DATASET_NOTE = (
    "Whoever can generate this dataset again can match its images to their labels. For a competition, "
    "render a dataset with a large, secret --seed. A dataset made from photographs keeps their terms."
)
PUBLISHED_DATASET_NOTE = (
    "This dataset is published with its labels, so its images can be looked up. Its terms may also forbid "
    "redistribution."
)


def write_blind_test(
    source: Dataset,
    output_directory: Path,
    key_path: Path,
    private_fraction: float | None,
    include_training: bool,
    progress: Progress,
) -> None:
    """Write the public directory and the key. An unfinished `output_directory` is written again."""
    images = _assign_random_paths(source)
    private_identities = (
        [] if private_fraction is None else _sample_private_identities(source, private_fraction)
    )
    training_images = _list_training_images(source) if include_training else images.clear()
    _check_source_preserved(source, output_directory)
    _check_outputs_unused(output_directory, key_path)
    with lock_directory(output_directory):
        _check_outputs_unused(output_directory, key_path)  # another process may have finished meanwhile
        try:
            _write_metadata(output_directory, finished=False)
            key_path.unlink(missing_ok=True)  # only an orphaned key passes the check
            _remove_images(output_directory)
            (output_directory / TRAINING_FILE).unlink(missing_ok=True)
            copies = pl.concat(
                frame.select("path", SOURCE_PATH_COLUMN) for frame in (images, training_images)
            )
            _write_images(source.root, copies, output_directory, progress)
            tracklet_columns = [TRACKLET_COLUMN, FRAME_COLUMN] if source.ranks_tracklets else []
            listing = images.select("path", "split", *tracklet_columns).sort("split", "path")
            (output_directory / LISTING_FILE).write_bytes(listing.write_csv().encode())
            readme_text = README_TEXT
            if include_training:
                write_table(output_directory / TRAINING_FILE, training_images.drop(SOURCE_PATH_COLUMN))
                readme_text += README_TRAINING_TEXT
            (output_directory / README_FILE).write_bytes(readme_text.encode())
            _write_key(key_path, source, images, private_identities, output_directory)
        except BaseException:
            _remove_images(output_directory)
            for name in (LISTING_FILE, TRAINING_FILE, README_FILE, BLIND_METADATA_FILE):
                (output_directory / name).unlink(missing_ok=True)
            raise
        _write_metadata(output_directory, finished=True, images=listing.to_dict(as_series=False))


def _assign_random_paths(source: Dataset) -> pl.DataFrame:
    """Return the test rows under names from the system's random source, so that there is no seed to guess."""
    if isinstance(source, BlindKey | BlindDirectory):
        raise CasebenchError(f"{source.root} is a blind test already. Export from its source dataset.")
    if source.queries.is_empty() or source.gallery.is_empty():
        raise CasebenchError(f"{source.root} lacks queries or a gallery. Pass a dataset that has both.")
    if source.ranks_tracklets:
        check_tracklets(source)
    # Junk in the gallery affects no score, and would only have to be embedded.
    images = pl.concat([source.queries, source.gallery.remove(is_junk())])
    directory = pl.when(pl.col("path").is_duplicated()).then(pl.lit("both")).otherwise("split")
    images = _rename_images(images, directory)
    return _renumber_tracklets(images) if source.ranks_tracklets else images


def _rename_images(images: pl.DataFrame, directory: pl.Expr) -> pl.DataFrame:
    # All files get one suffix, so that it reveals nothing.
    suffix = ".jpg" if images["path"].str.contains(r"(?i)\.jpe?g$").all() else ".png"
    random_names = {path: secrets.token_hex(10) + suffix for path in images["path"]}
    return images.with_columns(
        pl.col("path").alias(SOURCE_PATH_COLUMN),
        path=directory + "/" + pl.col("path").replace_strict(random_names),
    )


def _list_training_images(source: Dataset) -> pl.DataFrame:
    """Return the training rows with only their labels. Names and factors could reveal a secret seed."""
    rows = source.images.filter(pl.col("split").is_in(source.training_splits)).remove(is_junk())
    if rows.is_empty():
        raise CasebenchError(f"{source.root} has no training images. Omit with_training (--with-training).")
    tracklet_columns = [TRACKLET_COLUMN, FRAME_COLUMN] if source.ranks_tracklets else []
    rows = rows.with_columns(split=pl.lit("train")).select("path", "split", *source.labels, *tracklet_columns)
    return _rename_images(rows, pl.lit(TRAINING_DIRECTORY))


def _sample_private_identities(source: Dataset, fraction: float) -> list[int | str]:
    """Return a secret sample of the queries' identities, so that the two parts share none."""
    identities = source.queries.remove(is_junk())["identity"].unique().to_list()
    private_count = round(fraction * len(identities)) if 0 < fraction < 1 else 0
    if not 0 < private_count < len(identities):
        raise CasebenchError(
            f"private (--private) is {fraction!r}, but must be a fraction between 0 and 1 that leaves each "
            f"part at least one of the {len(identities):,} query identities."
        )
    if source.pairs_subsets:
        raise CasebenchError(
            f"{source.name} is scored by subsets, so it has no parts. Omit private (--private)."
        )
    return sorted(secrets.SystemRandom().sample(identities, private_count))


def _renumber_tracklets(images: pl.DataFrame) -> pl.DataFrame:
    """Return `images` with tracklets in random order and frames from 0, as the source's reveal labels."""
    random_keys = {tracklet: secrets.token_hex(10) for tracklet in images[TRACKLET_COLUMN].unique()}
    return images.with_columns(
        pl.col(TRACKLET_COLUMN).replace_strict(random_keys).rank("dense").cast(pl.Int64),
        pl.col(FRAME_COLUMN).rank("dense").over(TRACKLET_COLUMN).cast(pl.Int64) - 1,
    )


def _check_source_preserved(source: Dataset, output_directory: Path) -> None:
    # A layout is read by listing its split directories, so a new directory inside one would change it.
    split_directories: list[Path] = []
    if source.owns_root:
        names = source.images["path"].str.extract("^([^/]+)/").drop_nulls().unique()
        split_directories = [source.root / name for name in names]
    inputs = chain(source.list_input_files(), map(str, split_directories))
    check_output_paths(directories=[output_directory], inputs=inputs)


def _check_outputs_unused(output_directory: Path, key_path: Path) -> None:
    if key_path.resolve().is_relative_to(output_directory.resolve()):
        raise CasebenchError(
            f"The key {key_path} would be in the public directory. Set key (--key) to a path outside "
            f"{output_directory}."
        )
    if key_path.suffix.lower() != ".json":
        raise CasebenchError(f"{key_path}: a key is JSON. Set key (--key) to a name that ends in .json.")
    if check_output_directory(output_directory, BLIND_METADATA_FILE) and _is_finished(output_directory):
        raise CasebenchError(
            f"{output_directory} already contains a blind test. Set out (--out) to a new directory."
        )
    if os.path.lexists(key_path) and not _is_orphaned_key(key_path, output_directory):
        raise CasebenchError(
            f"{key_path} exists, and a key is never replaced. Set key (--key) to a new path."
        )
    key_directory = key_path.resolve().parent
    if not key_directory.is_dir() and key_directory not in output_directory.resolve().parents:
        raise CasebenchError(f"{key_path}: the parent directory does not exist. Create it first.")


def _is_finished(directory: Path) -> bool:
    with open_versioned_json(
        directory / BLIND_METADATA_FILE, FORMAT_VERSION, "choose a new directory"
    ) as stored:
        return bool(stored["finished"])


def _is_orphaned_key(key_path: Path, unfinished_directory: Path) -> bool:
    """Return whether the key lists files of `unfinished_directory`, as after a kill just before the end."""
    try:
        return (unfinished_directory / read_blind_key(key_path).images["path"][0]).exists()
    except CasebenchError:
        return False


def _remove_images(output_directory: Path) -> None:
    for name in IMAGE_DIRECTORIES:
        shutil.rmtree(output_directory / name, ignore_errors=True)


def _write_metadata(output_directory: Path, **fields: Any) -> None:
    with atomic_write(output_directory / BLIND_METADATA_FILE, output_directory / TEMPORARY_DIRECTORY) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **fields}).encode())


def _write_images(
    source_root: Path, images: pl.DataFrame, output_directory: Path, progress: Progress
) -> None:
    # This module imports OpenCV, which scoring does not need.
    from casebench.datasets.blind.strip_metadata import strip_image_metadata

    # Written in the order of the new names, so that timestamps and inode numbers reveal nothing.
    source_paths = dict(images.select("path", SOURCE_PATH_COLUMN).unique().sort("path").rows())

    def encode_image(path: str) -> bytes:
        return strip_image_metadata(source_root / source_paths[path], keep_jpeg=path.endswith(".jpg"))

    for directory in {path.partition("/")[0] for path in source_paths}:
        (output_directory / directory).mkdir()
    contents = parallel_map(encode_image, source_paths)
    for written_count, (path, content) in enumerate(zip(source_paths, contents, strict=True), 1):
        (output_directory / path).write_bytes(content)
        progress("Copying", written_count, len(source_paths))


def _write_key(
    key_path: Path,
    source: Dataset,
    images: pl.DataFrame,
    private_identities: list[int | str],
    output_directory: Path,
) -> None:
    stored = {
        "format_version": FORMAT_VERSION,
        "name": source.name,
        "edition": ", ".join(filter(None, [source.edition, "blind"])),
        "fingerprint": source.fingerprint,
        "layout": source.layout,
        "protocols": source.protocols,
        "source": str(source.root.resolve()),
        "folder": os.path.relpath(output_directory.resolve(), key_path.resolve().parent),
        "ranks_tracklets": source.ranks_tracklets,
        "private_identities": private_identities,
        "answers": compute_answers_digest(images, source.ranks_tracklets),
        "images": images.to_dict(as_series=False),
    }
    with atomic_write(key_path) as file:
        Path(file.name).chmod(0o600)
        file.write(json.dumps(stored).encode())


@dataclass(frozen=True)
class BlindExport:
    folder: Path  # the public directory
    key: Path
    note: str | None  # what random names cannot protect against


def export_blind(
    dataset: StrPath | Dataset,
    out: StrPath = "blind-test",
    key: StrPath | None = None,
    *,
    private: float | None = None,
    with_training: bool = False,
    progress: Progress = ignore_progress,
) -> BlindExport:
    """Write the public directory `out` and the answer `key`, by default OUT-key.json. Nothing is replaced.

    `private` is the fraction of the query identities that a public leaderboard leaves out. `with_training`
    adds the training split, with its labels.
    """
    source = load_dataset(dataset)
    output_directory = Path(out)
    key_prefix = output_directory.resolve() if output_directory.name in ("", "..") else output_directory
    key_path = Path(key or f"{key_prefix}-key.json")
    write_blind_test(source, output_directory, key_path, private, with_training, progress)
    note = None
    if source.is_generated:
        note = GENERATED_DATASET_NOTE
    elif source.is_published:
        note = PUBLISHED_DATASET_NOTE
    return BlindExport(output_directory, key_path, note)
