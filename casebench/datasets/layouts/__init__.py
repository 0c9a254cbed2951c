"""Dataset layouts, recognized by their directory and file names. No image is opened."""

from pathlib import Path

from casebench.datasets.dataset import Dataset
from casebench.datasets.layouts import image_datasets, infrared_datasets, video_datasets
from casebench.datasets.layouts.directories import (
    MARKET_LAYOUT,
    PUBLISHED_FILENAME_LAYOUTS,
    SHORT_NAME_LAYOUT,
    SplitDirectories,
)
from casebench.datasets.layouts.listing import IGNORED_PREFIXES, IMAGE_SUFFIXES

__all__ = [
    "IGNORED_PREFIXES",
    "IMAGE_SUFFIXES",
    "MARKET_LAYOUT",
    "PUBLISHED_FILENAME_LAYOUTS",
    "SplitDirectories",
    "read_layout",
    "read_layout_list",
]

_READERS = (
    image_datasets.read_msmt17,
    infrared_datasets.read_sysu,
    image_datasets.read_prcc,
    image_datasets.read_celeb_reid,
    image_datasets.read_last,
    image_datasets.read_deepchange,
    image_datasets.read_chirla,
    image_datasets.read_cuhk03,
    infrared_datasets.read_regdb,
    infrared_datasets.read_llcm,
    video_datasets.read_ccvid,
    video_datasets.read_mevid,
    video_datasets.read_mars,
)


def read_layout(root: Path, require_cameras: bool = True) -> Dataset | None:
    """Return `root` as the first layout that its names fit, with published layouts before generic ones."""
    directories = SplitDirectories(root)
    for layout in PUBLISHED_FILENAME_LAYOUTS:
        if dataset := directories.read_by_filename(layout):
            return dataset
    for read_published in _READERS:
        if dataset := read_published(root):
            return dataset
    return directories.read_by_filename(SHORT_NAME_LAYOUT) or directories.read_by_subdirectory(
        require_cameras
    )


def read_layout_list(path: Path) -> Dataset | None:
    """Return the trial or partition of a published dataset that the list file `path` selects, if any."""
    return infrared_datasets.read_regdb_list(path) or image_datasets.read_deepchange_list(path)
