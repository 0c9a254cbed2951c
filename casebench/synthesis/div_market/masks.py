"""A user's own parsing: one PNG label map for each source image."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from casebench.core.errors import CasebenchError
from casebench.datasets.images import read_labels
from casebench.recolour.regions import LABEL_SCHEMES


class UserMasks:
    """The mask of `query/a.jpg` is `query/a.png`, `query/a.jpg.png` or `a.png` under `directory`."""

    def __init__(self, directory: Path, scheme: str) -> None:
        if scheme not in LABEL_SCHEMES:
            raise CasebenchError(
                f"mask_labels (--mask-labels) is {scheme!r}. Choose from {', '.join(LABEL_SCHEMES)}."
            )
        if not directory.is_dir():
            raise CasebenchError(
                f"{directory} is not a directory. Set masks (--masks) to a directory of PNG label maps."
            )
        self.directory = directory
        self.scheme = scheme

    def find_mask(self, image_path: str) -> Path:
        """Return the mask of `image_path`, which is a path as in the dataset's table."""
        path = PurePosixPath(image_path)
        stems = (path.stem, path.name, path.name.partition(".")[0])  # some of Market's names end in .jpg.jpg
        parents = path.parent.parts[1:] if path.is_absolute() else path.parent.parts
        subdirectories = ["/".join(parents[start:]) for start in range(len(parents) + 1)]
        candidates = [self.directory / name / f"{stem}.png" for name in subdirectories for stem in stems]
        if mask_path := next(filter(os.path.isfile, candidates), None):
            return mask_path
        raise CasebenchError(
            f"{candidates[0]} is missing. masks (--masks) needs a mask for each query and gallery image; a "
            "mask of zeros excludes its image."
        )

    def find_masks(self, image_paths: Iterable[str]) -> list[Path]:
        """Return the masks of `image_paths`, and raise if two images resolve to one mask."""
        image_by_mask: dict[Path, str] = {}
        for image_path in image_paths:
            mask_path = self.find_mask(image_path)
            first_image_path = image_by_mask.setdefault(mask_path, image_path)
            if first_image_path != image_path:
                raise CasebenchError(
                    f"{mask_path} would be the mask of both {first_image_path} and {image_path}. Put the "
                    "masks in subdirectories that mirror those of the images."
                )
        return list(image_by_mask)

    def read_regions(self, image_path: str, shape: tuple[int, ...]) -> np.ndarray:
        """Return a `Region` for each pixel, resized to `shape` (rows, columns)."""
        mask_path = self.find_mask(image_path)
        labels = read_labels(mask_path)
        region_by_label = np.array(LABEL_SCHEMES[self.scheme], np.uint8)
        if labels.max() >= len(region_by_label):
            raise CasebenchError(
                f"{mask_path} holds the label {labels.max()}, but {self.scheme} labels end at "
                f"{len(region_by_label) - 1}. Set mask_labels (--mask-labels) to one of "
                f"{', '.join(LABEL_SCHEMES)}."
            )
        return cv2.resize(region_by_label[labels], shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
