"""Outfit parameters and their sampling. Bags and hats do not depend on the body, so leak no identity."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from casebench.core.colours import from_hex, from_hsv, to_hex
from casebench.core.sampling import Columns, KeyedRng

# Tan, brown and peach are excluded for every identity. They would look like bare skin, and a rule that
# depended on the wearer's skin tone would leak identity into the clothes.
NEUTRAL_COLOUR_WEIGHTS = {
    **{(30, 30, 34): 5, (70, 73, 80): 3, (136, 139, 144): 3, (224, 226, 228): 3},
    **{(36, 46, 78): 3, (148, 164, 150): 1, (72, 88, 62): 2},
}
SHOE_COLOUR_WEIGHTS = {
    (28, 27, 29): 5,
    (226, 226, 224): 4,
    (120, 122, 128): 2,
    (40, 48, 76): 2,
    (54, 34, 26): 2,
}
DENIM_COLOUR = np.array([0.2, 0.29, 0.43])
# Quantile to hue, as a fraction of the colour wheel: red, yellow, green, teal, blue, purple, pink.
HUE_QUANTILES = {
    **{0: -0.03, 0.09: 0.02, 0.18: 0.15, 0.2: 0.22, 0.32: 0.44},
    **{0.44: 0.55, 0.76: 0.66, 0.86: 0.88, 1: 0.935},
}
MAX_SKIN_HUE = 0.15  # below this hue, only saturated colours are sampled

TOP_WEIGHTS = {"tee": 6, "long sleeve": 4, "jacket": 3, "coat": 2}
BOTTOM_WEIGHTS = {"trousers": 3, "shorts": 1}
PATTERN_WEIGHTS = {"plain": 6, "stripes": 2, "plaid": 2, "pinstripes": 1, "dots": 2}
MOTIF_WEIGHTS = {"yoke": 1, "sleeves": 1, "print": 2}
LEG_LENGTH_RANGES = {"trousers": (0.95, 1.0), "shorts": (0.36, 0.54), "skirt": (0.42, 0.74)}
# The lengths that each garment can have. They include every sampled length.
LEG_LIMITS = {"trousers": (0.9, 1.0), "shorts": (0.3, 0.54), "skirt": (0.36, 0.8)}
SLEEVE_LIMITS = {
    "tee": (0.2, 0.42),
    "long sleeve": (0.72, 1.0),
    "jacket": (0.92, 1.0),
    "coat": (0.92, 1.0),
    "dress": (0.2, 1.0),
}
OUTERWEAR_TOPS = ("jacket", "coat")

BAG_WEIGHTS = {"none": 9, "backpack": 5, "shoulder bag": 4, "handbag": 2}
HAT_WEIGHTS = {"none": 16, "cap": 2, "beanie": 1, "sun hat": 1}


class Wardrobe(NamedTuple):
    """The distribution of a population's clothes."""

    top_weights: dict[str, int] = TOP_WEIGHTS
    bottom_weights: dict[str, int] = BOTTOM_WEIGHTS
    pattern_weights: dict[str, int] = PATTERN_WEIGHTS
    motif_weights: dict[str, int] = MOTIF_WEIGHTS  # of tees and long sleeves
    top_neutral_weights: dict[tuple[int, int, int], int] = NEUTRAL_COLOUR_WEIGHTS
    bottom_neutral_weights: dict[tuple[int, int, int], int] = NEUTRAL_COLOUR_WEIGHTS
    hat_weights: dict[str, int] = HAT_WEIGHTS
    top_neutral_probability: float = 0.35  # other than outerwear
    short_bottom_neutral_probability: float = 0.5  # shorts and skirts
    value_range: tuple[float, float] = (0.33, 0.76)  # HSV value of the other colours


VARIED_WARDROBE = Wardrobe()
# Mostly plain white, black or grey tees over dark legwear, so that many people differ only in details.
COMMON_WARDROBE = Wardrobe(
    top_weights={"tee": 30, "long sleeve": 5, "jacket": 4, "coat": 1},
    bottom_weights={"trousers": 1, "shorts": 1},
    pattern_weights={"plain": 22, "stripes": 3, "plaid": 2, "pinstripes": 1, "dots": 1},
    motif_weights={"yoke": 1, "sleeves": 1, "print": 9},
    top_neutral_weights={
        **{(232, 232, 234): 10, (30, 30, 34): 7, (70, 73, 80): 2, (136, 139, 144): 2},
        **{(185, 188, 194): 2, (36, 46, 78): 2, (186, 204, 228): 1},
    },
    bottom_neutral_weights={
        **{(28, 28, 32): 10, (62, 64, 70): 3, (128, 130, 132): 3, (36, 44, 70): 3},
        **{(222, 222, 222): 2, (132, 130, 108): 2, (78, 82, 62): 1},
    },
    hat_weights=HAT_WEIGHTS | {"none": 96},
    top_neutral_probability=0.65,
    short_bottom_neutral_probability=0.88,
    value_range=(0.35, 0.92),
)


class Fabric(NamedTuple):
    colour: np.ndarray
    accent: np.ndarray
    pattern: str
    period: float  # of the pattern, in metres
    image: np.ndarray | None = None  # uint8 RGB; replaces the colours and the pattern


@dataclass(frozen=True)
class Outfit:
    """The field names are manifest columns."""

    top: str  # tee, long sleeve, jacket, coat or dress
    bottom: str  # trousers, shorts or skirt; a dress has a skirt
    neck: str  # crew, scoop, collar or hood
    tucked: bool
    sleeve: float  # fraction of the arm length
    leg: float  # fraction of the leg length
    fit: float  # from 0 (tight) to 1 (loose)
    flare: float  # increase in a skirt's or coat's radius per unit of length
    cut_seed: int  # seeds the folds and a coat's length
    top_colour: str
    top_accent: str
    top_pattern: str
    bottom_colour: str
    bottom_accent: str
    bottom_pattern: str
    pattern_size: float
    shirt_colour: str  # under a jacket or coat
    shoe_colour: str
    sole_colour: str

    @property
    def is_outerwear(self) -> bool:
        return self.top in OUTERWEAR_TOPS

    def resolve_conflicts(self) -> Outfit:
        """Return the outfit to render: each garment limits its other fields. A sampled one is unchanged."""
        bottom = "skirt" if self.top == "dress" else self.bottom
        return replace(
            self,
            bottom=bottom,
            tucked=self.tucked and self.top != "dress" and not self.is_outerwear,
            sleeve=float(np.clip(self.sleeve, *SLEEVE_LIMITS[self.top])),
            leg=float(np.clip(self.leg, *LEG_LIMITS[bottom])),
        )

    @property
    def top_fabric(self) -> Fabric:
        return Fabric(
            colour=from_hex(self.top_colour),
            accent=from_hex(self.top_accent),
            pattern=self.top_pattern,
            period=self.pattern_size,
        )

    @property
    def bottom_fabric(self) -> Fabric:
        if self.top == "dress":
            return self.top_fabric
        return Fabric(
            colour=from_hex(self.bottom_colour),
            accent=from_hex(self.bottom_accent),
            pattern=self.bottom_pattern,
            period=self.pattern_size,
        )


@dataclass(frozen=True, eq=False)
class TexturedOutfit(Outfit):
    """An outfit whose garments show images, where these are not None."""

    top_image: np.ndarray | None
    bottom_image: np.ndarray | None

    @property
    def top_fabric(self) -> Fabric:
        return _apply_image(super().top_fabric, self.top_image)

    @property
    def bottom_fabric(self) -> Fabric:
        if self.top == "dress":
            return self.top_fabric
        return _apply_image(super().bottom_fabric, self.bottom_image)


def _apply_image(fabric: Fabric, image: np.ndarray | None) -> Fabric:
    if image is None:
        return fabric
    colour = image.mean((0, 1), dtype=np.float32) / 255
    return fabric._replace(colour=colour, accent=colour / 2, pattern="plain", image=image)


def sample_outfits(
    garment_rng: KeyedRng, colour_rng: KeyedRng, sex: np.ndarray, wardrobe: Wardrobe = VARIED_WARDROBE
) -> Columns:
    """Return the columns of `Outfit`. `colour_rng` can change without changing the garments."""
    garments = _sample_garments(garment_rng, sex == "female", wardrobe)
    return garments | _sample_fabrics(colour_rng, garments["top"], garments["bottom"], wardrobe)


def _sample_garments(rng: KeyedRng, is_female: np.ndarray, wardrobe: Wardrobe) -> Columns:
    top = np.where(is_female & rng.bernoulli("dress", 0.2), "dress", rng.choice("top", wardrobe.top_weights))
    is_dress = top == "dress"
    is_outerwear = np.isin(top, OUTERWEAR_TOPS)
    has_skirt = is_dress | (is_female & rng.bernoulli("skirt", 0.33))
    bottom = np.select(
        [top == "coat", has_skirt], ["trousers", "skirt"], rng.choice("bottom", wardrobe.bottom_weights)
    )
    neck = np.select(
        [is_dress, is_outerwear, top == "tee"],
        [
            rng.choice("neck", {"crew": 1, "scoop": 2}),
            rng.choice("neck", {"collar": 3, "hood": 1}),
            rng.choice("neck", {"crew": 4, "scoop": 1, "collar": 2}),
        ],
        rng.choice("neck", {"crew": 3, "scoop": 1, "collar": 3, "hood": 2}),
    )
    has_short_sleeves = (top == "tee") | (is_dress & rng.bernoulli("short sleeve", 0.7))
    long_sleeve_length = np.where(~is_outerwear & rng.bernoulli("rolled", 0.2), 0.72, 0.98)
    leg_lengths = [rng.uniform("leg", *length_range) for length_range in LEG_LENGTH_RANGES.values()]
    return {
        "top": top,
        "bottom": bottom,
        "neck": neck,
        "tucked": ~is_dress & ~is_outerwear & (neck != "hood") & rng.bernoulli("tucked", 0.25),
        "sleeve": np.where(has_short_sleeves, rng.uniform("sleeve", 0.26, 0.42), long_sleeve_length),
        "leg": np.select([bottom == name for name in LEG_LENGTH_RANGES], leg_lengths),
        "fit": rng.uniform("fit", 0.15, 1),
        "flare": rng.uniform("flare", 0.01, 0.13),
        "cut_seed": rng.integer("cut"),
    }


def _sample_fabrics(rng: KeyedRng, top: np.ndarray, bottom: np.ndarray, wardrobe: Wardrobe) -> Columns:
    is_outerwear = np.isin(top, OUTERWEAR_TOPS)
    is_dress = top == "dress"
    top_pattern = np.select(
        [is_outerwear, is_dress],
        [rng.choice("top", {"plain": 6, "plaid": 1, "yoke": 1}), rng.choice("top", wardrobe.pattern_weights)],
        rng.choice("top", wardrobe.pattern_weights | wardrobe.motif_weights),
    )
    bottom_pattern = np.where(
        bottom != "skirt",
        rng.choice("bottom", {"plain": 7, "denim": 5, "plaid": 1}),
        rng.choice("bottom", wardrobe.pattern_weights),
    )
    top_colour = sample_cloth_colours(
        rng.fold_in("top"),
        np.where(is_outerwear, 0.55, wardrobe.top_neutral_probability),
        wardrobe.top_neutral_weights,
        wardrobe.value_range,
    )
    bottom_colour = np.where(
        (bottom_pattern == "denim")[:, None],
        DENIM_COLOUR * rng.uniform("wash", 0.6, 1.6)[:, None],
        sample_cloth_colours(
            rng.fold_in("bottom"),
            np.where(bottom == "trousers", 0.88, wardrobe.short_bottom_neutral_probability),
            wardrobe.bottom_neutral_weights,
            wardrobe.value_range,
        ),
    )
    top_accent = _sample_contrasting_colours(rng.fold_in("top"), top_colour)
    bottom_accent = _sample_contrasting_colours(rng.fold_in("bottom"), bottom_colour)
    shoe_colour = np.where(
        rng.bernoulli("bright shoe", 0.08)[:, None],
        sample_cloth_colours(rng.fold_in("shoe"), 0),
        rng.choice("shoe", SHOE_COLOUR_WEIGHTS) / 255,
    )
    return {
        "top_colour": to_hex(top_colour),
        "top_accent": to_hex(top_accent),
        "top_pattern": top_pattern,
        "bottom_colour": to_hex(np.where(is_dress[:, None], top_colour, bottom_colour)),
        "bottom_accent": to_hex(np.where(is_dress[:, None], top_accent, bottom_accent)),
        "bottom_pattern": np.where(is_dress, top_pattern, bottom_pattern),
        "pattern_size": rng.uniform("pattern_size", 0.045, 0.095),
        "shirt_colour": to_hex(_sample_contrasting_colours(rng.fold_in("shirt"), top_colour)),
        "shoe_colour": to_hex(shoe_colour),
        "sole_colour": rng.choice("sole", {"#dcdcd8": 1, "#201f1f": 1}),
    }


def sample_cloth_colours(
    rng: KeyedRng,
    neutral_probability: np.ndarray | float,
    neutral_weights: dict[tuple[int, int, int], int] = NEUTRAL_COLOUR_WEIGHTS,
    value_range: tuple[float, float] = VARIED_WARDROBE.value_range,
) -> np.ndarray:
    """Return (N, 3) sRGB colours, each from `neutral_weights` with `neutral_probability`."""
    hue = np.interp(rng.uniform("hue"), list(HUE_QUANTILES), list(HUE_QUANTILES.values()))
    is_skin_hue = hue < MAX_SKIN_HUE
    saturation = np.where(
        is_skin_hue, rng.uniform("saturation", 0.85, 0.95), rng.uniform("saturation", 0.28, 0.68)
    )
    value = np.where(is_skin_hue, rng.uniform("value", 0.72, 0.82), rng.uniform("value", *value_range))
    neutral = rng.choice("neutral", neutral_weights) / 255 * rng.uniform("shade", 0.92, 1.08)[:, None]
    is_neutral = rng.bernoulli("is neutral", neutral_probability)
    return np.where(is_neutral[:, None], neutral, from_hsv(hue, saturation, value))


def _sample_contrasting_colours(rng: KeyedRng, colours: np.ndarray) -> np.ndarray:
    """Return (N, 3) colours that are clearly lighter or darker than `colours`."""
    candidates = sample_cloth_colours(rng.fold_in("contrast"), 0.6)
    brightness = colours.sum(1, keepdims=True) / 3
    contrast = np.abs(candidates.sum(1, keepdims=True) / 3 - brightness)
    fallback = np.where(brightness < 0.5, [0.84, 0.85, 0.87], [0.13, 0.15, 0.22])
    return np.where(contrast > 0.22, candidates, fallback)


@dataclass(frozen=True)
class Bag:
    """The field names are manifest columns."""

    bag: str = "none"
    bag_size: float = 1.0  # scale factor on the default size of the bag type
    bag_angle: float = 0.0  # position of a shoulder bag, in degrees from the front towards the left
    bag_colour: str = "#000000"
    bag_accent: str = "#000000"


@dataclass(frozen=True)
class Hat:
    """The field names are manifest columns."""

    hat: str = "none"
    hat_colour: str = "#000000"


def sample_bags(garment_rng: KeyedRng, colour_rng: KeyedRng) -> Columns:
    """Return the columns of `Bag`: the geometry from `garment_rng` and the colours from `colour_rng`."""
    garment_rng = garment_rng.fold_in("bag")
    colour_rng = colour_rng.fold_in("bag")
    # Both positions are clear of the arm.
    angle = garment_rng.choice("place", {42: 1, 138: 1}) + garment_rng.uniform("angle", -8, 8)
    black = np.array([0.11, 0.11, 0.13]) * colour_rng.uniform("shade", 0.8, 1.4)[:, None]
    is_black = colour_rng.bernoulli("black", 0.4)
    colour = np.where(is_black[:, None], black, sample_cloth_colours(colour_rng, 0.4))
    is_two_tone = colour_rng.bernoulli("two-tone", 0.4)
    accent = np.where(is_two_tone[:, None], sample_cloth_colours(colour_rng.fold_in("accent"), 0.5), colour)
    return {
        "bag": garment_rng.choice("kind", BAG_WEIGHTS),
        "bag_size": garment_rng.uniform("size", 0.8, 1.2),
        "bag_angle": garment_rng.choice("side", {1: 1, -1: 1}) * angle,
        "bag_colour": to_hex(colour),
        "bag_accent": to_hex(accent),
    }


def sample_hats(garment_rng: KeyedRng, colour_rng: KeyedRng, wardrobe: Wardrobe = VARIED_WARDROBE) -> Columns:
    """Return the columns of `Hat`: the type from `garment_rng` and the colour from `colour_rng`."""
    return {
        "hat": garment_rng.fold_in("hat").choice("kind", wardrobe.hat_weights),
        "hat_colour": to_hex(sample_cloth_colours(colour_rng.fold_in("hat"), 0.6)),
    }
