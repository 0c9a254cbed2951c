"""User-supplied images as garment textures."""

import hashlib
from pathlib import Path

import cv2
import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.progress import Progress
from casebench.core.sampling import Columns, KeyedRng
from casebench.core.thread_pool import parallel_map
from casebench.datasets.images import encode_jpeg, read_image_with_alpha
from casebench.synthesis.smpl_reid.factor_table import NO_TEXTURE
from casebench.synthesis.smpl_reid.image_directory import find_images

MAX_TEXTURE_SIDE = 256  # pixels
# The images in these subdirectories are used for one garment only.
DIRECTORY_BY_COLUMN = {"top_texture": "tops", "bottom_texture": "bottoms"}


class GarmentTextures:
    """Decodes every image first, and names it by its checksum, so that file names affect nothing."""

    def __init__(self, directory: Path, workers: int | None, progress: Progress) -> None:
        paths = find_images(directory, "--textures")
        self._jpeg_by_key: dict[str, bytes] = {}
        key_sets: dict[str, set[str]] = {column: set() for column in DIRECTORY_BY_COLUMN}
        results = parallel_map(_load_texture, paths.values(), workers)
        for index, (name, (key, jpeg)) in enumerate(zip(paths, results, strict=True), 1):
            self._jpeg_by_key[key] = jpeg
            subdirectory = name.split("/")[1].lower()
            for column, garment_directory in DIRECTORY_BY_COLUMN.items():
                if subdirectory == garment_directory or subdirectory not in DIRECTORY_BY_COLUMN.values():
                    key_sets[column].add(key)
            progress("Reading textures", index, len(paths))
        self._keys_by_column = {column: sorted(keys) or [NO_TEXTURE] for column, keys in key_sets.items()}
        checksum = hashlib.sha256(repr(self._keys_by_column).encode()).hexdigest()[:16]
        self.source = f"the user's garment images: {len(self._jpeg_by_key)}, checksum {checksum}"

    def __contains__(self, key: str) -> bool:
        return key in self._jpeg_by_key

    def sample_parameters(self, rng: KeyedRng) -> Columns:
        return {
            column: np.array([keys[index] for index in rng.integer(column, len(keys))])
            for column, keys in self._keys_by_column.items()
        }

    def decode_texture(self, key: str) -> np.ndarray | None:
        """Return the RGB image of `key`, or None for NO_TEXTURE."""
        if key == NO_TEXTURE:
            return None
        return cv2.imdecode(np.frombuffer(self._jpeg_by_key[key], np.uint8), cv2.IMREAD_COLOR_RGB)


def _load_texture(path: Path) -> tuple[str, bytes]:
    """Return the file's key, and its image as a JPEG with sides of at most MAX_TEXTURE_SIDE."""
    image = read_image_with_alpha(path, (MAX_TEXTURE_SIDE, MAX_TEXTURE_SIDE))
    if image.shape[2] == 4:
        left, top, width, height = cv2.boundingRect(image[..., 3].copy())
        if not width:
            raise CasebenchError(f"{path}: the texture is fully transparent. Replace or remove the file.")
        image = image[top : top + height, left : left + width].copy()
        mask = image[..., 3].copy()
        mean_colour = np.array(cv2.mean(image, mask)[:3]).round().astype(np.uint8)
        image = np.where((mask > 0)[..., None], image[..., :3], mean_colour)
    size = min(image.shape[1], MAX_TEXTURE_SIDE), min(image.shape[0], MAX_TEXTURE_SIDE)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return f"sha256:{digest[:16]}", encode_jpeg(cv2.resize(image, size, interpolation=cv2.INTER_AREA), 95)
