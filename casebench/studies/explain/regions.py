"""The region of each pixel of a rendered image, from stored labels or from its manifest row."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from casebench.core.errors import CasebenchError
from casebench.datasets.dataset import Dataset
from casebench.datasets.images import read_image, read_labels
from casebench.synthesis.probe.config import is_probe_dataset

REGIONS = ("face", "hair", "skin", "clothes", "background")
LABEL_COLUMNS = ("parts_path", "limbs_path")
# A new rendering matches the stored image if few pixels differ by more than JPEG coding explains.
MAX_LEVEL_DIFFERENCE = 32
MAX_DIFFERING_FRACTION = 0.002


def has_region_maps(dataset: Dataset) -> bool:
    """Return whether `dataset` stores part maps, or has the factors from which its images were rendered."""
    return dataset.is_generated and (_has_stored_labels(dataset) or "azimuth" in dataset.images.columns)


def load_region_map(dataset: Dataset, row: pl.DataFrame, image: np.ndarray) -> np.ndarray:
    """Return the index into REGIONS of each pixel of `image`, which is that of the one-row table `row`."""
    if _has_stored_labels(dataset):
        return _read_region_map(dataset.root, row, image)
    if not dataset.is_rendered:
        raise _make_missing_labels_error(dataset, "it was rendered from files that it does not contain")
    with TemporaryDirectory() as name:
        directory = Path(name)
        rendered_row = _render_labelled_image(dataset, row, image.shape[1::-1], directory)
        differences = np.abs(read_image(directory / rendered_row["path"].item()).astype(int) - image).max(2)
        if np.mean(differences > MAX_LEVEL_DIFFERENCE) > MAX_DIFFERING_FRACTION:
            raise _make_missing_labels_error(dataset, f"its manifest does not reproduce {row['path'].item()}")
        return _read_region_map(directory, rendered_row, image)


def _has_stored_labels(dataset: Dataset) -> bool:
    return all(column in dataset.images.columns for column in LABEL_COLUMNS)


def _make_missing_labels_error(dataset: Dataset, reason: str) -> CasebenchError:
    return CasebenchError(
        f"{dataset.root} stores no part maps, and {reason}. Run the command that rendered it again, with "
        "--labels parts."
    )


def _read_region_map(root: Path, row: pl.DataFrame, image: np.ndarray) -> np.ndarray:
    from casebench.geometry.mesh import Part  # imports numba
    from casebench.people.limb_labels import LIMB_NAMES

    paths = row.select(LABEL_COLUMNS).row(0)
    label_maps = [read_labels(root / path) for path in paths if path]
    if [labels.shape for labels in label_maps] != [image.shape[:2]] * len(paths):
        raise CasebenchError(
            f"{root}: {row['path'].item()} needs label maps of its size in {' and '.join(LABEL_COLUMNS)}, "
            f"which are {paths}. Render the dataset again, with --labels parts."
        )
    parts, limbs = label_maps
    masks = {
        "face": (parts == Part.SKIN) & (limbs == LIMB_NAMES.index("head")),
        "hair": parts == Part.HAIR,
        "skin": parts == Part.SKIN,
        "clothes": parts != Part.BACKGROUND,
        "background": parts == Part.BACKGROUND,
    }
    return np.argmax([masks[region] for region in REGIONS], axis=0).astype(np.uint8)  # the first that applies


def _render_labelled_image(
    dataset: Dataset, row: pl.DataFrame, size: tuple[int, ...], directory: Path
) -> pl.DataFrame:
    """Write the image of `row` and its labels under `directory`, and return a row with their paths."""
    from casebench.synthesis.probe.outputs import render_probe_files
    from casebench.synthesis.smpl_reid.config import SmplReidConfig
    from casebench.synthesis.smpl_reid.manifest_rows import read_manifest_rows
    from casebench.synthesis.smpl_reid.outputs import add_path_columns, render_files
    from casebench.synthesis.smpl_reid.sources import AssetPaths, open_local_sources

    try:
        config = SmplReidConfig(width=size[0], height=size[1], labels=("parts",))
        sources = open_local_sources(config, AssetPaths())
        factors = read_manifest_rows(row.drop("factor", strict=False))
        factors.check_sources(sources)
    except CasebenchError as error:
        reason = f"the manifest row of {row['path'].item()} cannot be rendered ({str(error).rstrip('.')})"
        raise _make_missing_labels_error(dataset, reason) from error
    rendered_row = add_path_columns(factors.table, pl.lit("image"), config.labels)
    render = render_files
    if is_probe_dataset(dataset):
        rendered_row = rendered_row.with_columns(row["factor"])
        render = render_probe_files
    with threadpool_limits(1):  # the same summation order as in `render_smpl`
        files = render(config, sources, list(rendered_row.iter_rows(named=True)))
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return rendered_row
