"""Label-preserving edits of a person's appearance. Each targets one kind of parser error."""

import string
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from casebench.recolour.filters import apply_gaussian_blur, dilate_mask
from casebench.recolour.regions import Region
from scripts.parser.data import LabelledImage

MIN_REGION_FRACTION = 0.01  # of the image area; a smaller garment gets no print
LIGHT_SKIN_COLOUR = np.array([205, 165, 145])
DARK_SKIN_COLOUR = np.array([70, 48, 40])


def randomize_appearance(sample: LabelledImage, rng: np.random.Generator) -> np.ndarray:
    """Return the image of `sample` with a random subset of this module's edits."""
    edits = (
        (recolour_region, Region.UPPER, 0.25),
        (recolour_region, Region.LOWER, 0.25),
        (recolour_region, Region.BAG, 0.25),
        (darken_skin, Region.SKIN, 0.3),
        (paste_print, Region.UPPER, 0.25),
        (paste_print, Region.LOWER, 0.04),
    )
    image = sample.image
    for edit, region, probability in edits:
        if rng.random() < probability:
            image = edit(image, (sample.regions == region).view(np.uint8), rng)
    return image


def recolour_region(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give `mask` a random mean colour, so that the parser does not memorize outfits."""
    colour_matrix = np.eye(3)[rng.permutation(3)] * rng.uniform(0.4, 1.1)
    colour_offset = _sample_colour(rng) - colour_matrix @ cv2.mean(image, mask)[:3]
    return _blend_images(image, cv2.transform(image, np.column_stack([colour_matrix, colour_offset])), mask)


def darken_skin(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Scale the colours in `mask` towards a dark tone. Most people in CCP and Market-1501 have light skin."""
    gains = (DARK_SKIN_COLOUR / LIGHT_SKIN_COLOUR) ** rng.uniform(0.35, 1.05) * rng.normal(1, 0.025, 3)
    # Skin that is already dark would become black, which teaches that black trousers are legs.
    gains = np.maximum(gains, 0.8 * DARK_SKIN_COLOUR / np.maximum(cv2.mean(image, mask)[:3], 1))
    # Boundary pixels are partly skin, and would otherwise remain as a light outline.
    grown_mask = np.minimum(2 * apply_gaussian_blur(mask.astype(np.float32), len(image) / 200), 1)
    return _blend_images(image, cv2.transform(image, np.diag(gains.clip(max=1))), grown_mask)


def paste_print(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw slightly blurred text, a logo or a picture inside the garment `mask`."""
    interior = dilate_mask(mask, -len(image) / 64)
    if interior.mean() < MIN_REGION_FRACTION:
        return image
    printed = _draw_print(image, interior, (_draw_text, _draw_logo, _draw_picture), rng)
    printed = apply_gaussian_blur(printed, len(image) / 200)
    return _blend_images(image, printed, interior * np.float32(rng.uniform(0.7, 1)))


def paste_sharp_print(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw an opaque print with no blur inside the garment `mask`. Half of them are two-colour mosaics."""
    interior = dilate_mask(mask, -len(image) / 128)
    if interior.mean() < MIN_REGION_FRACTION:
        return image
    drawers = (_draw_text, _draw_logo, _draw_picture, *[_draw_mosaic] * 3)
    return np.where(interior[..., None], _draw_print(image, interior, drawers, rng), image)


def _draw_print(
    image: np.ndarray, mask: np.ndarray, drawers: Sequence[Callable[..., None]], rng: np.random.Generator
) -> np.ndarray:
    """Return a copy of `image` on which one of `drawers` has drawn near the centre of `mask`."""
    left, top, width, height = cv2.boundingRect(mask)
    centre = np.array([left, top]) + np.array([width, height]) * rng.uniform([0.35, 0.25], [0.65, 0.6])
    radii = width * rng.uniform(0.1, 0.36, 2)
    printed = image.copy()
    drawers[int(rng.integers(len(drawers)))](printed, centre, radii, rng)
    return printed


def _draw_text(image: np.ndarray, centre: np.ndarray, radii: np.ndarray, rng: np.random.Generator) -> None:
    font = cv2.FONT_HERSHEY_SIMPLEX
    colour = _sample_colour(rng).tolist()
    baseline = centre[1] - radii[1] / 2
    for _ in range(rng.integers(1, 4)):
        text = "".join(rng.choice(list(string.ascii_uppercase + string.digits), rng.integers(2, 7)))
        (width, height), _ = cv2.getTextSize(text, font, 1, 2)
        scale = 2.5 * radii[0] / width
        baseline += 1.2 * scale * height
        cv2.putText(image, text, (int(centre[0] - scale * width / 2), int(baseline)), font, scale, colour, 2)


def _draw_logo(image: np.ndarray, centre: np.ndarray, radii: np.ndarray, rng: np.random.Generator) -> None:
    for scale in (1, 0.7, 0.4)[: rng.integers(1, 4)]:
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(4, 16)))
        vertices = centre + scale * radii * np.column_stack([np.cos(angles), np.sin(angles)])
        cv2.fillPoly(image, [vertices.astype(np.int32)], _sample_colour(rng).tolist(), cv2.LINE_AA)


def _draw_picture(image: np.ndarray, centre: np.ndarray, radii: np.ndarray, rng: np.random.Generator) -> None:
    """Fill a rectangle with smooth noise, or with another part of `image`, such as the face."""
    if rng.random() < 0.5:
        source = _sample_colour(rng) + rng.normal(0, 60, (5, 5, 1)) + rng.normal(0, 25, (5, 5, 3))
    else:
        size = min(image.shape[:2]) // 2
        top, left = rng.integers(np.subtract(image.shape[:2], size))
        source = image[top : top + size, left : left + size]
    target = _get_rectangle(image, centre, radii)
    target[:] = cv2.resize(source, target.shape[1::-1]).clip(0, 255)


def _draw_mosaic(image: np.ndarray, centre: np.ndarray, radii: np.ndarray, rng: np.random.Generator) -> None:
    colours = np.array([[0] * 3, [255] * 3]) + rng.normal(0, rng.choice([5, 80]), (2, 3))
    source = rng.choice(colours.clip(0, 255), rng.integers(2, 8, 2))
    target = _get_rectangle(image, centre, radii)
    target[:] = cv2.resize(source, target.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def _get_rectangle(image: np.ndarray, centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the view of `image` within `radii` of `centre`."""
    left, top = np.maximum(centre - radii, 0).astype(int)
    right, bottom = (centre + radii + 1).astype(int)
    return image[top:bottom, left:right]


def _sample_colour(rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(20, 230) + rng.normal(0, rng.choice([4, 40]), 3)


def _blend_images(image: np.ndarray, edited: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Blend `edited` into `image`. `mask` is blurred, because a sharp seam would reveal the label."""
    alpha = apply_gaussian_blur(mask.astype(np.float32), len(image) / 200)
    return cv2.blendLinear(edited, image, alpha, 1 - alpha)
