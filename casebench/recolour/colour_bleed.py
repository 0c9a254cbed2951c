"""Remove the original garments from an image, with their colour bleed into the surrounding pixels.

Video codecs store chroma at a much lower resolution than luma. In Market-1501, a fifth of an upper garment's
chroma remains three pixels outside it, from which a probe can recover the original colour. Subtracting an
estimate leaves a residual that still tells the colour, so the chroma near a garment is replaced.

Distances are in pixels at an image height of 128.
"""

import cv2
import numpy as np

from casebench.recolour.filters import apply_gaussian_blur, compute_masked_mean
from casebench.recolour.regions import GARMENTS, HEIGHT, WIDTH, Region

CHROMA_SIZE = (WIDTH // 2, HEIGHT // 2)  # chroma is smooth, so half resolution suffices
CHROMA_RAMP = (4.0, 8.0)  # chroma is replaced up to the first distance, and kept from the second
LUMA_MARGIN = 2.5  # pixels this near to a garment are mixed with it, or carry the camera's sharpening halo
SKIN_LUMA_MARGIN = 1.5  # narrower, to keep the detail of arms and faces
MAX_JITTER = np.array([10.0, 5.0, 5.0])  # of Y, Cr and Cb at the garment boundary, in 8-bit levels
DISTANCE_EXPONENT = 6  # of a pixel's weight in the replacement chroma
LUMA_OFFSET = 16.0  # keeps the ratio of chroma to luma finite on black
_USES_LOCAL_MEAN = np.isin(np.arange(len(Region)), (Region.BACKGROUND, *GARMENTS))


def remove_garments(
    ycrcb: np.ndarray, regions: np.ndarray, distance: np.ndarray, jitter: np.ndarray
) -> np.ndarray:
    """Return `ycrcb` with the garments' boundary inpainted and their bleed replaced.

    `distance` is each pixel's distance from the garments. `jitter` is random in [-1, 1] for each channel, and
    scales a faint tint around the garments that obscures what remains of the bleed.
    """
    luma, *chroma_channels = cv2.split(ycrcb)
    is_skin = regions == Region.SKIN.value
    is_mixed = (distance <= SKIN_LUMA_MARGIN) | ((distance <= LUMA_MARGIN) & ~is_skin)
    inpainted_luma = compute_masked_mean(luma, (~is_mixed).astype(np.float32), len(luma) / HEIGHT)
    cv2.copyTo(inpainted_luma, is_mixed.view(np.uint8), luma)

    start, stop = CHROMA_RAMP
    kept_fraction = ((distance - start) / (stop - start)).clip(0, 1)
    replacement_weight = (1 - kept_fraction) * (luma + LUMA_OFFSET)
    ratios = _estimate_chroma_ratios(ycrcb, regions, distance)
    channels = [luma] + [
        chroma * kept_fraction + cv2.resize(ratio, luma.shape[::-1]) * replacement_weight
        for chroma, ratio in zip(chroma_channels, ratios, strict=True)
    ]
    falloff = np.square(np.maximum(1 - distance / stop, 0))
    for channel, amplitude in zip(channels, (MAX_JITTER * jitter).tolist(), strict=True):
        channel += amplitude * falloff
    return cv2.merge(channels)


def _estimate_chroma_ratios(ycrcb: np.ndarray, regions: np.ndarray, distance: np.ndarray) -> list[np.ndarray]:
    """Return Cr and Cb relative to luma at CHROMA_SIZE, extrapolated from pixels far from the garments.

    The background takes a local mean, and each other region its own global mean.
    """
    labels = cv2.resize(regions, CHROMA_SIZE, interpolation=cv2.INTER_NEAREST_EXACT).astype(np.intp)
    weights = cv2.pow(np.minimum(cv2.resize(distance, CHROMA_SIZE) / CHROMA_RAMP[1], 1), DISTANCE_EXPONENT)
    is_local = _USES_LOCAL_MEAN.take(labels)

    def sum_channel(channel: np.ndarray) -> np.ndarray:
        weighted = channel * weights
        region_sums = np.bincount(labels.ravel(), weighted.ravel()).astype(np.float32)
        return np.where(is_local, apply_gaussian_blur(weighted * is_local, 2), region_sums.take(labels))

    luma, *chroma_channels = cv2.split(cv2.resize(ycrcb, CHROMA_SIZE))
    luma_sums = sum_channel(luma + LUMA_OFFSET) + 1  # with no distant pixel, the result tends to grey
    return [sum_channel(chroma) / luma_sums for chroma in chroma_channels]
