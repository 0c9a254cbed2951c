"""Skin, hair and face parameters."""

from dataclasses import dataclass

import numpy as np

from casebench.core.colours import to_hex
from casebench.core.sampling import Columns, KeyedRng

SKIN_TONES = np.array([[226, 184, 160], [206, 160, 128], [178, 128, 94], [132, 90, 64], [92, 62, 48]]) / 255
HAIR_COLOUR_WEIGHTS = {
    (30, 26, 26): 7,
    (54, 38, 30): 6,
    (92, 62, 40): 4,
    (176, 142, 92): 2,
    (112, 62, 40): 1,
    (150, 148, 146): 2,
}
COMMON_HAIR_COLOUR = (34, 29, 28)
MALE_STYLE_WEIGHTS = {"short": 5, "parted": 3, "buzz": 3, "curly": 2, "receding": 2}
FEMALE_STYLE_WEIGHTS = {"long": 5, "bob": 3, "ponytail": 3, "bun": 2, "curly": 1, "parted": 1}


@dataclass(frozen=True)
class Appearance:
    """The field names are manifest columns."""

    skin_colour: str
    hair_colour: str
    hair_style: str
    beard: float  # density, from 0 (shaven) to 1
    face_seed: int  # seeds the eyebrows, lips and hair geometry


def sample_appearances(rng: KeyedRng, sex: np.ndarray, look_alike: bool = False) -> Columns:
    """Return the columns of `Appearance`. A neutral `sex` may have any hair style, but no beard.

    With `look_alike`, nine in ten have similar skin and dark hair, so that neither identifies them.
    """
    is_common = rng.bernoulli("common", 0.9 * look_alike)
    is_male = sex == "male"
    has_male_style = is_male | ((sex == "neutral") & rng.bernoulli("mens style", 0.5))
    tone = np.where(is_common, rng.uniform("skin", 0.5, 1.6), rng.uniform("skin", 0, len(SKIN_TONES) - 1))
    skin_colour = np.stack([np.interp(tone, range(len(SKIN_TONES)), channel) for channel in SKIN_TONES.T], 1)
    hair_brightness = rng.uniform("hair shade", 0.85, 1.15)
    hair_colour = np.where(is_common[:, None], COMMON_HAIR_COLOUR, rng.choice("hair", HAIR_COLOUR_WEIGHTS))
    hair_colour = hair_colour / 255 * hair_brightness[:, None]
    return {
        "skin_colour": to_hex(skin_colour),
        "hair_colour": to_hex(hair_colour),
        "hair_style": np.where(
            has_male_style, rng.choice("style", MALE_STYLE_WEIGHTS), rng.choice("style", FEMALE_STYLE_WEIGHTS)
        ),
        "beard": (is_male & ~is_common) * rng.choice("beard", {0.0: 5, 0.3: 2, 0.6: 1, 0.9: 1}),
        "face_seed": rng.integer("face"),
    }
