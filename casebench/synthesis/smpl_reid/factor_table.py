"""Every factor of SMPL-reID's manifest: its type, limits and meaning."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from casebench.people.outfit import BAG_WEIGHTS, HAT_WEIGHTS, LEG_LIMITS, PATTERN_WEIGHTS, SLEEVE_LIMITS
from casebench.people.parts.hair import SCALP_PARAMETERS
from casebench.render.backgrounds.textures import GROUND_TEXTURES, WALL_TEXTURES
from casebench.render.occluders import OCCLUDER_WEIGHTS
from casebench.render.time_of_day import TIMES_OF_DAY
from casebench.synthesis.smpl_reid.tracklets import MEAN_CADENCE

DECIMALS = 4  # of every float factor
NO_TEXTURE = "none"

type Value = bool | int | float | str


class Factor(NamedTuple):
    value_type: str  # float, int, bool, colour, choice, or name: of an item in a user's source
    description: str
    unit: str = ""
    limits: tuple[float, float] = (0, 0)
    choices: tuple[str, ...] = ()
    default: Value | None = None  # of an optional column; None if the column is required

    def format_domain(self) -> str:
        """Return the valid values, as text."""
        if self.value_type in ("float", "int"):
            return "{} to {}".format(*self.limits)
        domains = {"bool": "true, false", "colour": "#rrggbb", "name": "a name from the manifest"}
        return domains.get(self.value_type) or ", ".join(self.choices)

    def parse_value(self, value: Any) -> Value:
        """Return `value`, which may be text, as the manifest stores it. Raise ValueError if it is invalid."""
        text = str(value).strip()
        lower_text = text.lower()
        match self.value_type:
            case "float" | "int":
                with suppress(ValueError):
                    number = float(text)
                    if self.limits[0] <= number <= self.limits[1]:
                        if self.value_type == "float":
                            return float(np.round(number, DECIMALS)) + 0.0
                        if number.is_integer():
                            return int(number)
                number_type = "a number" if self.value_type == "float" else "an integer"
                unit = f" ({self.unit})" if self.unit else ""
                raise ValueError(f"{number_type} from {self.format_domain()}{unit}")
            case "bool" if lower_text in ("true", "false"):
                return lower_text == "true"
            case "colour":
                if not re.fullmatch("#[0-9a-f]{6}", lower_text):
                    raise ValueError("a colour such as #1f2a44")
                return lower_text
            case "choice" if lower_text in self.choices:
                return lower_text
            case "name":
                return text
        raise ValueError(f"one of: {self.format_domain()}")


def _define_float(
    low: float, high: float, unit: str, description: str, default: float | None = None
) -> Factor:
    return Factor("float", description, unit, (low, high), default=default)


def _define_int(high: int, description: str, default: int | None = None) -> Factor:
    return Factor("int", description, limits=(0, high), default=default)


def _define_choice(choices: Any, description: str, default: str | None = None) -> Factor:
    return Factor("choice", description, choices=tuple(choices), default=default)


def _define_colour(description: str, default: str | None = None) -> Factor:
    return Factor("colour", description, default=default)


_MAX_INT = 2**31 - 1

# The factors of a group are sampled together: once per identity, outfit or image.
FACTORS_BY_GROUP = {
    "body": {
        "sex": _define_choice(("female", "male", "neutral"), "neutral requires a neutral SMPL model"),
        "age": _define_float(18, 80, "years", "age of the body shape"),
        "stature": _define_float(1.3, 2.1, "metres", "body height"),
        "bmi": _define_float(18, 35, "kg/m2", "body mass index"),
        "muscle": _define_float(-1, 1, "", "muscularity"),
        "shape_seed": _define_int(_MAX_INT, "seed of the proportions"),
        "subject": Factor("name", "AMASS subject (--shapes subjects)"),
    },
    "appearance": {
        "skin_colour": _define_colour("skin"),
        "hair_colour": _define_colour("hair"),
        "hair_style": _define_choice(SCALP_PARAMETERS, "hair style"),
        "beard": _define_float(0, 1, "", "beard density"),
        "face_seed": _define_int(_MAX_INT, "seed of the face and hair"),
    },
    "gait": {
        "stride": _define_float(0.5, 1.3, "scale", "stride length"),
        "arm_swing": _define_float(0, 2, "scale", "amplitude of the arms"),
        "elbow_bend": _define_float(5, 60, "degrees", "mean elbow flexion"),
        "lean": _define_float(-5, 15, "degrees", "forward lean"),
        "sway": _define_float(0, 2, "scale", "pelvis roll and yaw"),
        "toe_out": _define_float(-5, 25, "degrees", "outward rotation of the feet"),
        "step_width": _define_float(0.25, 1, "hip widths", "distance between the feet"),
        "cadence": _define_float(0.6, 1.2, "strides/s", "stride rate (--frames)", MEAN_CADENCE),
        "walk_file": Factor("name", "AMASS clip (--amass)"),
        "walk_start": _define_int(_MAX_INT, "first frame of the stride (--amass)"),
        "walk_end": _define_int(_MAX_INT, "last frame of the stride (--amass)"),
        "walk_side": _define_int(1, "foot that starts the stride (--amass)"),
    },
    "garments": {
        "top": _define_choice(SLEEVE_LIMITS, "upper garment"),
        "bottom": _define_choice(LEG_LIMITS, "lower garment; a dress replaces it"),
        "neck": _define_choice(("crew", "scoop", "collar", "hood"), "neckline"),
        "tucked": Factor("bool", "whether a tee or long sleeve is tucked in"),
        "sleeve": _define_float(0.2, 1, "arm lengths", "sleeve length, clamped to suit top"),
        "leg": _define_float(0.3, 1, "leg lengths", "hem length, clamped to suit bottom"),
        "fit": _define_float(0, 1, "", "from tight to loose"),
        "flare": _define_float(0, 0.2, "slope", "widening of a skirt or coat"),
        "cut_seed": _define_int(_MAX_INT, "seed of the folds and coat length"),
        "bag": _define_choice(BAG_WEIGHTS, "bag", "none"),
        "bag_size": _define_float(0.6, 1.4, "scale", "bag size", 1.0),
        "bag_angle": _define_float(-150, 150, "degrees", "bag position, leftwards from the front", 42.0),
        "hat": _define_choice(HAT_WEIGHTS, "hat", "none"),
    },
    "colours": {
        "top_colour": _define_colour("upper garment"),
        "top_accent": _define_colour("its pattern and buttons"),
        "top_pattern": _define_choice((*PATTERN_WEIGHTS, "yoke", "sleeves", "print"), "its pattern"),
        "bottom_colour": _define_colour("lower garment"),
        "bottom_accent": _define_colour("its pattern"),
        "bottom_pattern": _define_choice((*PATTERN_WEIGHTS, "denim"), "its pattern"),
        "pattern_size": _define_float(0.03, 0.3, "metres", "period of the patterns"),
        "shirt_colour": _define_colour("shirt under a jacket or coat"),
        "shoe_colour": _define_colour("shoes"),
        "sole_colour": _define_colour("soles"),
        "bag_colour": _define_colour("bag", "#202024"),
        "bag_accent": _define_colour("its pocket, flap or handle", "#202024"),
        "hat_colour": _define_colour("hat", "#202024"),
        "top_texture": Factor("name", "image on the upper garment (--textures)", default=NO_TEXTURE),
        "bottom_texture": Factor("name", "image on the lower garment (--textures)", default=NO_TEXTURE),
    },
    "image": {
        "phase": _define_float(0, 1, "strides", "position in the walk cycle"),
        "azimuth": _define_float(-360, 360, "degrees", "camera direction: 0 front, 90 left side"),
        "pitch": _define_float(0, 80, "degrees", "camera elevation"),
        "distance": _define_float(3, 18, "metres", "camera distance"),
        "margin": _define_float(0, 2, "box sizes", "padding of the bounding box"),
        "shift_x": _define_float(-1, 1, "", "horizontal offset within the padding"),
        "shift_y": _define_float(-1, 1, "", "vertical offset within the padding"),
        "frame_height": _define_float(0, 4, "metres", "stature to frame, at least 1; 0 fits the person", 0.0),
        "box_zoom": _define_float(0.3, 2, "scale", "magnification; over 1 can cut the person", 1.0),
        "box_stretch": _define_float(0.5, 2, "scale", "horizontal magnification of the box", 1.0),
        "box_x": _define_float(-0.5, 0.5, "image widths", "the person's offset to the right", 0.0),
        "box_y": _define_float(-0.5, 0.5, "image heights", "the person's offset downwards", 0.0),
        "sun_azimuth": _define_float(-360, 360, "degrees", "light direction, as azimuth"),
        "sun_elevation": _define_float(5, 90, "degrees", "light elevation"),
        "sunshine": _define_float(0, 1, "", "from overcast to direct light"),
        "exposure": _define_float(0.1, 2, "scale", "light intensity"),
        "time_of_day": _define_choice(TIMES_OF_DAY, "colour and level of the light", "day"),
        "occluder": _define_choice(OCCLUDER_WEIGHTS, "object in front", "none"),
        "occluder_distance": _define_float(0.6, 1.3, "metres", "its distance from the person", 1.0),
        "occluder_shift": _define_float(-1, 1, "metres", "its offset to the right", 0.0),
        "occluder_angle": _define_float(-25, 205, "degrees", "its yaw; 0 faces the camera", 0.0),
        "occluder_size": _define_float(0.5, 1.3, "scale", "its size", 1.0),
        "occluder_colour": _define_colour("its colour", "#606060"),
        "defocus": _define_float(0, 0.03, "image heights", "sigma of the Gaussian blur", 0.0),
        "motion_blur": _define_float(0, 0.05, "image heights", "sigma of the horizontal blur", 0.0),
        "resolution": _define_float(0.02, 1, "scale", "downscaling before upsampling", 1.0),
        "noise": _define_float(0, 50, "8-bit levels", "standard deviation of the noise", 0.0),
        "noise_seed": _define_int(_MAX_INT, "seed of the noise", 0),
        "jpeg_quality": _define_int(100, "in-camera compression; 0 disables it", 0),
        "gain": _define_float(0.2, 3, "scale", "sensor gain of all channels", 1.0),
        "red_gain": _define_float(0.5, 2, "scale", "white balance: red relative to green", 1.0),
        "blue_gain": _define_float(0.5, 2, "scale", "white balance: blue relative to green", 1.0),
        "saturation": _define_float(0, 2, "scale", "colour saturation; 0 is grey", 1.0),
        "black_level": _define_float(-0.3, 0.5, "", "output for black, as a fraction of white", 0.0),
        "sharpening": _define_float(0, 3, "", "amount of the unsharp mask", 0.0),
    },
    "background": {
        "wall": _define_choice(WALL_TEXTURES, "wall texture"),
        "ground": _define_choice(GROUND_TEXTURES, "ground texture"),
        "wall_distance": _define_float(0.8, 20, "metres", "wall's distance behind the person"),
        "wall_angle": _define_float(-60, 60, "degrees", "wall's yaw; 0 faces the camera"),
        "ground_angle": _define_float(-360, 360, "degrees", "rotation of the ground texture"),
        "backdrop_shift": _define_float(0, 1, "texture widths", "offset of both textures"),
        "backdrop_tint": _define_colour("multiplies both textures"),
        "backdrop": Factor("name", "background image (--backgrounds)"),
        "backdrop_zoom": _define_float(1, 4, "scale", "its magnification (--backgrounds)"),
        "backdrop_x": _define_float(0, 1, "", "horizontal crop position (--backgrounds)"),
        "backdrop_y": _define_float(0, 1, "", "vertical crop position (--backgrounds)"),
    },
}
FACTORS = {name: factor for factors in FACTORS_BY_GROUP.values() for name, factor in factors.items()}
GROUP_BY_FACTOR = {name: group for group, factors in FACTORS_BY_GROUP.items() for name in factors}
# For each effect of --realism, the factors that enable it, and those that only modify it.
EFFECT_FACTORS = {
    "bags": (("bag",), ("bag_size", "bag_angle", "bag_colour", "bag_accent")),
    "hats": (("hat",), ("hat_colour",)),
    "occluders": (
        ("occluder",),
        ("occluder_distance", "occluder_shift", "occluder_angle", "occluder_size", "occluder_colour"),
    ),
    "blur": (("defocus", "motion_blur"), ()),
    "low-resolution": (("resolution",), ()),
    "noise": (("noise", "jpeg_quality"), ("noise_seed",)),
}
