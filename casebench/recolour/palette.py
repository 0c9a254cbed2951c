"""The outfit palette for recolouring: everyday colours as surveillance cameras record them, and patterns."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from casebench.core.colours import from_hex, to_hex
from casebench.core.sampling import KeyedRng

UPPER_COLOUR_WEIGHTS = {
    "#222226": 3, "#d8d8da": 3, "#98999c": 2, "#58595e": 1, "#2c3658": 2, "#3f68ac": 2, "#93b4d6": 2,
    "#b03238": 2, "#6e2c3a": 1, "#dc9cae": 2, "#d47638": 1, "#d8c458": 2, "#3f8658": 2, "#60663e": 1,
    "#9acdb6": 1, "#2f8890": 1, "#6f4c92": 1, "#b0a0d0": 1,
}  # fmt: skip
LOWER_COLOUR_WEIGHTS = {
    "#202024": 4, "#4c4d52": 2, "#909194": 2, "#d0d0ce": 2, "#28314c": 3, "#45608a": 3, "#86a0be": 2,
    "#aca488": 2, "#5a4636": 1, "#535c3c": 2, "#702f38": 1, "#2c5650": 1, "#a83c40": 1,
}  # fmt: skip
UPPER_PATTERN_WEIGHTS = {"plain": 14, "stripes": 2, "band": 1, "plaid": 2, "dots": 1}
LOWER_PATTERN_WEIGHTS = {"plain": 12, "plaid": 1}
DARK_ACCENT = "#2a2e40"
LIGHT_ACCENT = "#d2d2d0"


class Garment(NamedTuple):
    """One garment's appearance. The field names are part of manifest column names."""

    colour: str  # "#rrggbb"
    pattern: str = "plain"  # or a key of fabric.PATTERNS
    accent: str = LIGHT_ACCENT  # the pattern's colour


class Outfit(NamedTuple):
    upper: Garment
    lower: Garment


def sample_outfits(count: int, seed: int) -> list[Outfit]:
    """Return `count` random outfits. Each depends only on `seed` and its index."""
    rng = KeyedRng("wardrobe", seed, np.arange(count))
    upper_garments = _sample_garments(rng.fold_in("upper"), UPPER_COLOUR_WEIGHTS, UPPER_PATTERN_WEIGHTS)
    lower_garments = _sample_garments(rng.fold_in("lower"), LOWER_COLOUR_WEIGHTS, LOWER_PATTERN_WEIGHTS)
    return list(map(Outfit, upper_garments, lower_garments, strict=True))


def _sample_garments(
    rng: KeyedRng, colour_weights: Mapping[str, int], pattern_weights: Mapping[str, int]
) -> list[Garment]:
    colours = np.array([from_hex(hex_colour) for hex_colour in rng.choice("colour", colour_weights)], float)
    colours *= rng.uniform("tone", 0.9, 1.08)[:, None]
    colours += np.stack([rng.uniform(channel, -0.012, 0.012) for channel in "rgb"], 1)
    patterns = rng.choice("pattern", pattern_weights)
    accents = np.where(colours.sum(1) > 1.5, DARK_ACCENT, LIGHT_ACCENT)
    return list(map(Garment, to_hex(colours).tolist(), patterns.tolist(), accents.tolist(), strict=True))
