"""Div-Market's config and its limits."""

from dataclasses import dataclass

from casebench.core.validation import check_int_range
from casebench.synthesis.smpl_reid.config import LIMITS, MAX_IDENTITIES

EDITION = "div-market-v2"  # any visible change to the default dataset's images makes a new edition
RETIRED_EDITIONS = ("div-market-v1",)  # these load and score, but have no generator
OUTFIT_COUNT = 120  # shared by all identities
MAX_IMAGES = 1_000_000  # file names have a six-digit serial number


@dataclass(frozen=True)
class DivMarketConfig:
    """The defaults are the paper's totals. The field names are keys of `dataset.json`."""

    identities: int = 200
    images: int = 24_732
    seed: int = 0
    control: bool = False

    def __post_init__(self) -> None:
        identities = check_int_range("identities", self.identities, 2, MAX_IDENTITIES)
        object.__setattr__(self, "identities", identities)
        object.__setattr__(self, "images", check_int_range("images", self.images, 2 * identities, MAX_IMAGES))
        object.__setattr__(self, "seed", check_int_range("seed", self.seed, *LIMITS["seed"]))
        object.__setattr__(self, "control", bool(self.control))

    @classmethod
    def from_options(cls, identities: int, images: int | None, seed: int, control: bool) -> DivMarketConfig:
        """Without `images`, each identity gets as many as in the paper."""
        if images is None:
            images = (
                check_int_range("identities", identities, 2, MAX_IDENTITIES) * cls.images // cls.identities
            )
        return cls(identities, images, seed, control)
