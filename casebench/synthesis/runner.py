"""Execution of a plan: from a table of images to a finished dataset."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Protocol

import numpy as np
import polars as pl

from casebench.core.errors import CasebenchError
from casebench.core.process_pool import Pool
from casebench.core.progress import Progress, ignore_progress
from casebench.core.sampling import KeyedRng, Row
from casebench.datasets.checksum_file import compute_sha256
from casebench.datasets.constants import MANIFEST_FILE, SPLIT_DIRECTORIES
from casebench.datasets.contact_sheet import build_contact_sheet, build_placeholder_sheet
from casebench.datasets.images import encode_jpeg
from casebench.datasets.metadata import DatasetMetadata
from casebench.datasets.writer import (
    ANIMATION_FILE,
    DATA_CARD_FILE,
    PREVIEW_FILE,
    DatasetWriter,
    open_dataset_writer,
    select_path_columns,
)
from casebench.synthesis.summary import GenerationSummary

MAX_ROWS_PER_TASK = 128

_FRAME_NUMBER_COUNT = 10**6
_FRAME_NUMBER_STEP = 618_033  # coprime to _FRAME_NUMBER_COUNT, so distinct indices never collide

type FileGenerator = Callable[[list[Row]], dict[str, bytes]]


class Plan(Protocol):
    """The specification of every image in a dataset. An image depends only on its manifest row."""

    metadata: DatasetMetadata
    image_count: int

    def iter_manifest_chunks(self) -> Iterator[pl.DataFrame]:
        """Yield the manifest in chunks, so that it need not fit in memory."""

    @property
    def generate_files(self) -> FileGenerator:
        """A picklable function from the rows of one identity to their file contents by relative path."""

    def list_preview_paths(self) -> list[list[str]]:
        """Return the image paths of the contact sheet, row by row, or none if they may not be shown."""

    def format_data_card(self) -> str:
        """Return the data card, in Markdown."""


def run_plan(
    plan: Plan,
    output_directory: Path,
    pool: Pool,
    force: bool = False,
    progress: Progress = ignore_progress,
    encode_animation: Callable[[Path], bytes] | None = None,
) -> GenerationSummary:
    """Generate the files of `plan` that `output_directory` lacks.

    `force` permits replacing another dataset, and moving modified files to a backup directory.
    `encode_animation` returns an animated preview, given the directory with the finished images.
    """
    generate_files = pool.wrap_function(plan.generate_files)
    # Workers only compute. This process holds the directory's lock, so it writes every file.
    with open_dataset_writer(output_directory, plan.metadata, force) as writer:
        if writer.is_resuming:
            conflicting_names = [
                *_verify_manifest(plan, writer),
                *_verify_images(plan, writer, generate_files, pool, progress),
            ]
            if conflicting_names and not force:
                raise CasebenchError(_describe_modified_files(output_directory, conflicting_names))
        elif force:
            conflicting_names = list(filter(writer.is_unverified, _list_planned_paths(plan)))
        else:
            conflicting_names = []
        writer.begin_dataset(conflicting_names)

        if not writer.has_file(MANIFEST_FILE) or writer.read_digest(MANIFEST_FILE) != compute_sha256(
            _encode_manifest(plan)
        ):
            writer.write_file(MANIFEST_FILE, _encode_manifest(plan))
        write_task = partial(_write_missing_files, writer, generate_files)
        new_image_count = sum(_map_tasks(write_task, plan, pool, progress, "Making images"))
        _update_preview(writer, PREVIEW_FILE, partial(_encode_contact_sheet, plan))
        if encode_animation:
            _update_preview(writer, ANIMATION_FILE, encode_animation)
        _update_data_card(writer, plan.format_data_card().encode())
        writer.finish_dataset()

    notes = []
    if writer.backup_directory:
        notes.append(f"Moved files that had no matching checksum to {writer.backup_directory}.")
    return GenerationSummary(
        folder=output_directory,
        edition=plan.metadata.edition,
        fingerprint=plan.metadata.fingerprint,
        images=plan.image_count,
        new_images=new_image_count,
        notes=tuple(notes),
    )


def _write_missing_files(writer: DatasetWriter, generate_files: FileGenerator, task: pl.DataFrame) -> int:
    """Write the files of `task` that do not exist, and return the number of rows that had any."""
    missing_names = {name for name in _list_paths(task) if not writer.has_file(name)}
    rows = _select_rows(task, missing_names)
    if rows:
        for name, content in generate_files(rows).items():
            if name in missing_names:
                writer.write_file(name, [content])
    return len(rows)


def _verify_images(
    plan: Plan, writer: DatasetWriter, generate_files: FileGenerator, pool: Pool, progress: Progress
) -> list[str]:
    """Return the existing image and label files that differ from the plan's.

    A file without a matching checksum is generated again in memory, and gets its checksum if it is equal.
    """

    def verify_task(task: pl.DataFrame) -> list[str]:
        names = list(filter(writer.is_unverified, _list_paths(task)))
        expected_files = generate_files(_select_rows(task, set(names))) if names else {}
        return [name for name in names if not writer.verify_file(name, [expected_files[name]])]

    return list(chain.from_iterable(_map_tasks(verify_task, plan, pool, progress, "Verifying images")))


def _verify_manifest(plan: Plan, writer: DatasetWriter) -> list[str]:
    """Return [MANIFEST] if the stored manifest differs from the plan's by more than new label columns."""
    if not writer.is_unverified(MANIFEST_FILE):
        return []
    with (writer.directory / MANIFEST_FILE).open(encoding="utf-8", errors="replace") as file:
        stored_columns = file.readline().rstrip("\n").split(",")
    label_columns = select_path_columns(next(plan.iter_manifest_chunks()).columns)[1:]
    new_columns = [column for column in label_columns if column not in stored_columns]
    return [] if writer.verify_file(MANIFEST_FILE, _encode_manifest(plan, new_columns)) else [MANIFEST_FILE]


def _describe_modified_files(directory: Path, names: list[str]) -> str:
    others = f" and {len(names) - 1:,} more files" if len(names) > 1 else ""
    return (
        f"{directory} has been modified: the contents of {names[0]}{others} are not what this config "
        "generates here. Edits never affect generation. Set --out to another directory, or add --force "
        "(force=True) to move the modified files to a backup directory and generate them again."
    )


def _encode_contact_sheet(plan: Plan, directory: Path) -> bytes:
    paths = [[directory / name for name in row] for row in plan.list_preview_paths()]
    return encode_jpeg(build_contact_sheet(paths) if paths else build_placeholder_sheet())


def _update_preview(writer: DatasetWriter, name: str, encode_preview: Callable[[Path], bytes]) -> None:
    """Write the preview file `name` if it is missing, or verify one that has no checksum."""
    exists = writer.has_file(name)
    if exists and name in writer.checksums.digests:
        return
    blocks = [encode_preview(writer.directory)]
    if exists:
        writer.verify_file(name, blocks)
    else:
        writer.write_file(name, blocks)


def _update_data_card(writer: DatasetWriter, data_card: bytes) -> None:
    """Write `data_card`, which may describe new labels, unless the user has added lines to the stored one."""
    if writer.is_unverified(DATA_CARD_FILE):
        stored_lines = (writer.directory / DATA_CARD_FILE).read_bytes().splitlines()
        if not set(stored_lines) <= set(data_card.splitlines()):
            return
    writer.write_file(DATA_CARD_FILE, [data_card])


def _encode_manifest(plan: Plan, excluded_columns: Iterable[str] = ()) -> Iterator[bytes]:
    for index, table in enumerate(plan.iter_manifest_chunks()):
        yield table.drop(excluded_columns).write_csv(include_header=index == 0).encode()


def _map_tasks[Result](
    function: Callable[[pl.DataFrame], Result], plan: Plan, pool: Pool, progress: Progress, description: str
) -> list[Result]:
    """Return `function(task)` for every task of `plan`, and report the number of rows completed."""
    results = []
    completed_count = 0
    progress(description, completed_count, plan.image_count)
    with closing(pool.map(lambda task: (len(task), function(task)), _split_into_tasks(plan))) as outputs:
        for row_count, result in outputs:
            completed_count += row_count
            progress(description, completed_count, plan.image_count)
            results.append(result)
    return results


def _split_into_tasks(plan: Plan) -> Iterator[pl.DataFrame]:
    """Yield slices of the manifest, each with the rows of one identity."""
    for table in plan.iter_manifest_chunks():
        start = 0
        for length in table["identity"].rle().struct.field("len"):
            yield from table.slice(start, length).iter_slices(MAX_ROWS_PER_TASK)
            start += length


def _list_planned_paths(plan: Plan) -> Iterator[str]:
    return chain.from_iterable(map(_list_paths, plan.iter_manifest_chunks()))


def _list_paths(table: pl.DataFrame) -> list[str]:
    return [name for column in select_path_columns(table.columns) for name in table[column].to_list()]


def _select_rows(table: pl.DataFrame, names: set[str]) -> list[Row]:
    """Return the rows of `table` that list any file in `names`."""
    columns = select_path_columns(table.columns)
    return (
        [row for row in table.to_dicts() if any(row[column] in names for column in columns)] if names else []
    )


def build_market_stem(table: pl.DataFrame, image_indices: np.ndarray, fingerprint: str) -> pl.Expr:
    """Return the relative paths, without a suffix, of the rows of one partition.

    `image_indices` distinguishes the images of one identity and camera. The frame numbers of test images
    depend on `fingerprint`, so a submission for another dataset is detected.
    """
    frame_numbers = image_indices
    if table["split"][0] != "train":
        rng = KeyedRng(int(fingerprint[:15], 16), table["identity"].to_numpy(), table["camera"].to_numpy())
        offsets = rng.integer("name", _FRAME_NUMBER_COUNT)
        frame_numbers = (offsets + _FRAME_NUMBER_STEP * image_indices) % _FRAME_NUMBER_COUNT
    return pl.format(
        "{}/{}_c{}s1_{}_00",
        pl.col("split").replace_strict(SPLIT_DIRECTORIES),
        pl.col("identity").cast(str).str.zfill(4),
        pl.col("camera"),
        pl.Series(frame_numbers).cast(str).str.zfill(6),
    )
