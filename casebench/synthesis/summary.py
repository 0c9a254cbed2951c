"""The result of generating a dataset."""

from pathlib import Path
from typing import NamedTuple


class GenerationSummary(NamedTuple):
    folder: Path  # the output directory
    edition: str
    fingerprint: str
    images: int
    new_images: int  # how many of `images` had a file written by this run
    notes: tuple[str, ...] = ()  # messages about skipped inputs and moved files
