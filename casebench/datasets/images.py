"""Decode, resize and encode images. Arrays are RGB uint8, shaped (height, width, 3), by default."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from casebench.core.errors import CasebenchError

JPEG_QUALITY = 90
MAX_PIXELS = 150_000_000
MIN_16_BIT_PEAK = 2**14  # below this, the samples may as well be 8-, 10-, 12- or 14-bit data
_CONVERSION_HINT = "so its white level is unknown. Convert the images to 8 bits, with one scale for all"


def read_image(path: Path, min_size: tuple[int, int] | None = None) -> np.ndarray:
    """Return an image's pixels, upright and composited over black.

    A JPEG that is far larger than `min_size` (width, height) is decoded at a reduced size.
    """
    pixels = read_image_with_alpha(path, min_size)
    if pixels.shape[2] == 3:
        return pixels
    return ((pixels[..., :3] * pixels[..., 3:].astype(np.uint16) + 127) // 255).astype(np.uint8)


def read_image_with_alpha(path: Path, min_size: tuple[int, int] | None = None) -> np.ndarray:
    """Return upright RGB pixels, or RGBA if the file has transparency. Transparent pixels are all zeros."""
    with _open_image(path) as image:
        if min_size:
            image.draft("RGB", min_size)
        has_wide_samples = _has_wide_samples(image)
        ImageOps.exif_transpose(image, in_place=True)
        pixels = _scale_to_8_bits(image) if has_wide_samples else _convert_to_rgb(image)
    return pixels if pixels.shape[2] == 3 else pixels * (pixels[..., 3:] > 0)


def read_labels(path: Path) -> np.ndarray:
    """Return a (height, width) label map that is stored as grey levels or as palette indices."""
    with _open_image(path) as image:
        if _has_wide_samples(image) and image.mode.startswith("RGB"):  # Pillow keeps only the high byte
            raise ValueError("it has several channels of 16 bits. Save label maps with one channel")
        channel_count = 3 if image.mode.startswith("RGB") else 1
        labels = np.atleast_3d(np.asarray(image))[..., :channel_count]
        if labels.dtype.kind != "u" or (labels != labels[..., :1]).any():
            raise ValueError("it holds no label numbers. Save labels as grey levels or palette indices")
        return labels[..., 0]


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path`, and convert any exception in the block to a CasebenchError that names the file."""
    try:
        with Image.open(path, formats=["JPEG", "PNG", "BMP", "WEBP", "TIFF"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            yield image
    except Exception as error:  # a corrupt header or EXIF block can make Pillow raise anything
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            reason = "it is not a JPEG, PNG, BMP, WebP or TIFF file that Pillow can decode"
        raise CasebenchError(
            f"{path}: cannot read the image: {reason}. Replace or remove the file."
        ) from error


def _has_wide_samples(image: Image.Image) -> bool:
    """Return whether the file has more than 8 bits per sample. Call this before the pixels are loaded."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return bool(np.max(image.tag_v2.get(ExifTags.Base.BitsPerSample, 1)) > 8)
    return image.format == "PNG" and any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))


def _convert_to_rgb(image: Image.Image) -> np.ndarray:
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _scale_to_8_bits(image: Image.Image) -> np.ndarray:
    """Scale floats from [0, 1] and 16-bit samples from their full range. Raise ValueError for any others."""
    if image.mode == "I":
        raise ValueError(f"it has 32-bit or signed samples, {_CONVERSION_HINT}")
    samples = np.asarray(image)
    if image.mode == "F":
        if not 0 <= samples.min() <= samples.max() <= 1:
            value_range = f"{samples.min():g} to {samples.max():g}"
            raise ValueError(f"its float samples span {value_range}, not 0 to 1, {_CONVERSION_HINT}")
        return np.dstack([np.rint(samples * 255).astype(np.uint8)] * 3)
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip these to white
        channels = [(samples >> 8).astype(np.uint8)] * 3
        if image.has_transparency_data:
            channels.append(np.where(samples == image.info["transparency"], 0, 255).astype(np.uint8))
        pixels = np.dstack(channels)
    else:  # of several channels, Pillow keeps the high bytes
        pixels = _convert_to_rgb(image)
    if pixels[..., :3].max() < MIN_16_BIT_PEAK >> 8:
        raise ValueError(f"its 16-bit samples are all below {MIN_16_BIT_PEAK:,}, {_CONVERSION_HINT}")
    return pixels


def to_grey(image: np.ndarray) -> np.ndarray:
    """Return 0.299 R + 0.587 G + 0.114 B in all three channels."""
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def encode_jpeg(image: np.ndarray, quality: int = JPEG_QUALITY) -> bytes:
    """Encode RGB pixels. A fourth channel is ignored."""
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def encode_png(values: np.ndarray) -> bytes:
    """Encode one channel of 8 or 16 bits losslessly."""
    return cv2.imencode(".png", values)[1].tobytes()


def encode_lossless(image: np.ndarray, suffix: str = ".png") -> bytes:
    """Encode RGB or RGBA pixels as PNG, BMP, TIFF or lossless WebP, according to `suffix`."""
    conversion = cv2.COLOR_RGB2BGR if image.shape[2] == 3 else cv2.COLOR_RGBA2BGRA
    return cv2.imencode(suffix, cv2.cvtColor(image, conversion))[1].tobytes()


def read_model_input(
    path: Path, size: tuple[int, int] | None, interpolation: str = "bilinear", grey: bool = False
) -> np.ndarray:
    """Return the image at `path` as uint8 RGB, resized to `size` (width, height) unless that is None."""
    image = to_grey(read_image(path)) if grey else read_image(path)
    return image if size is None else resize_image(image, size, interpolation)


def resize_image(image: np.ndarray, size: tuple[int, int], interpolation: str = "bilinear") -> np.ndarray:
    """Return `image` at `size` (width, height)."""
    if image.shape[1::-1] == size:
        return image
    # torchvision's Resize uses Pillow's filters, so third-party models get the pixels that they trained on.
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling[interpolation.upper()]))


@contextmanager
def limit_opencv_threads() -> Iterator[None]:
    """Limit OpenCV to one thread in the block, since each core already has a worker process."""
    previous_thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(previous_thread_count)
