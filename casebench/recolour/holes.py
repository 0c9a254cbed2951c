"""Fill the holes in a parsed garment, which are mostly prints that the parser took for skin or a bag."""

import cv2
import numpy as np

from casebench.recolour.regions import GARMENTS, Region


def fill_garment_holes(regions: np.ndarray) -> np.ndarray:
    """Return `regions` with all that one garment encloses labelled as that garment.

    The exception is background within the lower garment, which is the gap between the legs.
    """
    regions = regions.copy()
    for garment in GARMENTS:
        mask = (regions == garment.value).view(np.uint8)
        contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        for index, contour in enumerate(contours):
            if hierarchy[0, index, 3] >= 0:  # only the contour of a hole has a parent
                is_hole = cv2.fillPoly(np.zeros_like(mask), [contour], (1,)) > mask
                if garment == Region.UPPER or np.bincount(regions[is_hole]).argmax() != Region.BACKGROUND:
                    regions[is_hole] = garment
    return regions
