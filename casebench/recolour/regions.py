"""The parser's classes and input size, and label mappings from other parsing datasets."""

from enum import IntEnum

WIDTH = 64
HEIGHT = 128


class Region(IntEnum):
    """The values equal those of the part labels that `render-smpl` writes."""

    BACKGROUND = 0
    SKIN = 1
    HAIR = 2
    UPPER = 3
    LOWER = 4
    SHOES = 5
    BAG = 6


GARMENTS = (Region.UPPER, Region.LOWER)

# For each scheme, the region of each label value.
LABEL_SCHEMES = {
    "casebench": tuple(Region),
    "lip": (
        Region.BACKGROUND,
        Region.HAIR,  # hat
        Region.HAIR,
        Region.SKIN,  # glove
        Region.SKIN,  # sunglasses
        Region.UPPER,  # upper clothes
        Region.UPPER,  # dress
        Region.UPPER,  # coat
        Region.SHOES,  # socks
        Region.LOWER,  # pants
        Region.UPPER,  # jumpsuit
        Region.UPPER,  # scarf
        Region.LOWER,  # skirt
        *[Region.SKIN] * 5,  # face, arms and legs
        *[Region.SHOES] * 2,
    ),
    "atr": (
        Region.BACKGROUND,
        Region.HAIR,  # hat
        Region.HAIR,
        Region.SKIN,  # sunglasses
        Region.UPPER,  # upper clothes
        Region.LOWER,  # skirt
        Region.LOWER,  # pants
        Region.UPPER,  # dress
        Region.LOWER,  # belt
        *[Region.SHOES] * 2,
        *[Region.SKIN] * 5,  # face, legs and arms
        Region.BAG,
        Region.UPPER,  # scarf
    ),
}
