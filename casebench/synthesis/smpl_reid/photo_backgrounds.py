"""User-supplied images as backgrounds."""

import hashlib
from pathlib import Path

import cv2
import numpy as np

from casebench.core.progress import Progress
from casebench.core.sampling import Columns, KeyedRng, Row
from casebench.core.thread_pool import parallel_map
from casebench.datasets.images import encode_jpeg, read_image
from casebench.render.backgrounds.base import Background
from casebench.render.camera import Camera
from casebench.synthesis.smpl_reid.image_directory import find_images

MAX_ZOOM = 1.5
MAX_CROP_FACTOR = 6  # a panorama is centre-cropped to this multiple of the background's width or height


class ImageBackgrounds:
    """Decodes every image first, so an invalid one fails before any write, and caches small copies."""

    def __init__(
        self, directory: Path, size: tuple[int, int], workers: int | None, progress: Progress
    ) -> None:
        paths = find_images(directory, "--backgrounds")
        hasher = hashlib.sha256()
        self._jpeg_by_name: dict[str, bytes] = {}
        results = parallel_map(lambda path: _load_background_image(path, size), paths.values(), workers)
        for name, (jpeg, file_digest) in zip(paths, results, strict=True):
            self._jpeg_by_name[name] = jpeg
            hasher.update(file_digest)
            progress("Reading backgrounds", len(self._jpeg_by_name), len(paths))
        self.source = f"the user's photos: {len(paths)}, checksum {hasher.hexdigest()[:16]}"

    def sample_parameters(self, rng: KeyedRng) -> Columns:
        return {
            "backdrop": np.array(list(self._jpeg_by_name))[rng.integer("photo", len(self._jpeg_by_name))],
            "backdrop_zoom": rng.uniform("zoom", 1, MAX_ZOOM),
            "backdrop_x": rng.uniform("x"),
            "backdrop_y": rng.uniform("y"),
        }

    def check_row(self, row: Row) -> None:
        if row["backdrop"] not in self._jpeg_by_name:
            raise ValueError(
                f"backdrop is {row['backdrop']!r}, but --backgrounds has names such as "
                f"{next(iter(self._jpeg_by_name))!r}"
            )

    def render_background(self, row: Row, camera: Camera) -> Background:
        image = cv2.imdecode(np.frombuffer(self._jpeg_by_name[row["backdrop"]], np.uint8), cv2.IMREAD_COLOR)
        assert image is not None  # encoded by _load_background_image
        image_height, image_width, _ = image.shape
        scale = min(image_width / camera.width, image_height / camera.height) / row["backdrop_zoom"]
        crop_width = round(camera.width * scale)
        crop_height = round(camera.height * scale)
        left = round((image_width - crop_width) * row["backdrop_x"])
        top = round((image_height - crop_height) * row["backdrop_y"])
        crop = image[top : top + crop_height, left : left + crop_width]
        return Background(cv2.cvtColor(cv2.resize(crop, (camera.width, camera.height)), cv2.COLOR_BGR2RGBA))


def _load_background_image(path: Path, size: tuple[int, int]) -> tuple[bytes, bytes]:
    """Return the image as a JPEG that just covers `size` at MAX_ZOOM, and the file's SHA-256 digest."""
    min_width, min_height = (round(length * MAX_ZOOM) for length in size)
    image = read_image(path, (max(min_width, min_height),) * 2)
    height, width, _ = image.shape
    scale = max(min_width / width, min_height / height)
    top = max(int(height - MAX_CROP_FACTOR * min_height / scale) // 2, 0)
    left = max(int(width - MAX_CROP_FACTOR * min_width / scale) // 2, 0)
    crop = image[top : height - top, left : width - left]
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    resized_image = cv2.resize(crop, None, fx=scale, fy=scale, interpolation=interpolation)
    with path.open("rb") as file:
        return encode_jpeg(resized_image, 95), hashlib.file_digest(file, "sha256").digest()
