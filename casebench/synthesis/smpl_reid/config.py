"""SMPL-reID's config and its limits."""

from dataclasses import asdict, dataclass, field
from typing import Any

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.validation import MAX_SEED, check_choice, check_int_range

DATASET_NAME = "smpl-reid"
CHANGES = ("none", "colour", "clothes", "all")
LABELS = ("parts", "depth", "keypoints", "silhouettes", "parameters")
REALISM = ("blur", "noise", "low-resolution", "occluders", "bags", "hats")
VARIATIONS = ("cameras", "boxes", "look-alikes")
SHAPES = ("subjects", "sampled")
RENDERERS = ("cpu", "pyrender")
MAX_IDENTITIES = 99_999
MAX_IMAGES = 20_000_000
# The keys that apply to a dataset that is rendered from a user's rows.
MANIFEST_KEYS = ("width", "height", "labels", "shapes", "renderer", "manifest_digest")
NAME_LIST_KEYS = ("labels", "realism", "variation")
# Older datasets lack these keys, so they are stored only if they differ from these values.
_OMITTED_VALUES = {"frames": 1, "realism": [], "variation": [], "factors": {}, "manifest_digest": ""}
LIMITS = {
    "train_identities": (0, MAX_IDENTITIES),
    "test_identities": (0, MAX_IDENTITIES),
    "views": (2, 72),  # a match needs a second camera
    "poses": (2, 200),  # a view needs a query and a gallery image
    "frames": (1, 48),
    "width": (16, 1024),
    "height": (32, 2048),
    "seed": (0, MAX_SEED),
}
# The config keys that each preset sets. A config file and flags override them.
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "pretrain": {
        "train_identities": 1500,
        "test_identities": 0,
        "poses": 2,
        "width": 64,
        "height": 128,
        "realism": REALISM,
        "variation": VARIATIONS,
    },
    "video": {"views": 4, "poses": 2, "frames": 16, "train_outfits": 4, "labels": ("silhouettes",)},
}


@dataclass(frozen=True)
class SmplReidConfig:
    """The defaults are the paper's design."""

    train_identities: int = 50
    test_identities: int = 50
    views: int = 6
    poses: int = 10
    frames: int = 1  # per view and pose; more than one make a tracklet
    width: int = 128
    height: int = 256
    seed: int = 0
    change: str = "clothes"
    train_outfits: int = 1
    backdrop_per_identity: bool = False
    labels: tuple[str, ...] = ()
    shapes: str = "sampled"
    renderer: str = "cpu"
    realism: tuple[str, ...] = ()
    variation: tuple[str, ...] = ()
    factors: dict[str, Any] = field(default_factory=dict)  # a result of `normalize_overrides`
    manifest_digest: str = ""  # of the user's rows, which replace the sampled identities

    def __post_init__(self) -> None:
        if self.manifest_digest:
            object.__setattr__(self, "train_identities", 0)
            object.__setattr__(self, "test_identities", 0)
        for name, bounds in LIMITS.items():
            object.__setattr__(self, name, check_int_range(name, getattr(self, name), *bounds))
        outfit_count = check_int_range("train_outfits", self.train_outfits, 1, self.views * self.poses)
        object.__setattr__(self, "train_outfits", outfit_count)
        if "cadence" in self.factors and self.frames == 1:
            raise CasebenchError("The factor cadence has no effect on single frames. Set --frames too.")
        identity_count = self.train_identities + self.test_identities
        if not identity_count and not self.manifest_digest:
            raise CasebenchError("--train-identities and --test-identities are both 0. Increase one of them.")
        if identity_count > MAX_IDENTITIES or self.image_count > MAX_IMAGES:
            raise CasebenchError(
                f"The config has {identity_count:,} identities and {self.image_count:,} images; the limits "
                f"are {MAX_IDENTITIES:,} and {MAX_IMAGES:,}. Render several datasets with different seeds."
            )
        for name, values, choices in (
            ("change", [self.change], CHANGES),
            ("labels", self.labels, LABELS),
            ("realism", self.realism, (*REALISM, "all")),
            ("variation", self.variation, (*VARIATIONS, "all")),
            ("shapes", [self.shapes], SHAPES),
            ("renderer", [self.renderer], RENDERERS),
        ):
            for value in values:
                check_choice(f"value of {name} (--{name})", value, choices)
        labels = {*self.labels, "parameters"} if self.labels else ()  # written with any other label
        object.__setattr__(self, "labels", tuple(label for label in LABELS if label in labels))
        for name, all_effects in (("realism", REALISM), ("variation", VARIATIONS)):
            effects = all_effects if "all" in getattr(self, name) else getattr(self, name)
            object.__setattr__(self, name, tuple(effect for effect in all_effects if effect in effects))

    def to_dict(self) -> dict[str, Any]:
        """Return the config as dataset.json stores it."""
        fields = asdict(self) | {name: list(getattr(self, name)) for name in NAME_LIST_KEYS}
        if self.manifest_digest:
            return {name: fields[name] for name in MANIFEST_KEYS}
        return {name: value for name, value in fields.items() if value != _OMITTED_VALUES.get(name)}

    def get_identity_count(self, partition: str) -> int:
        return self.test_identities if partition == "test" else self.train_identities

    @property
    def images_per_identity(self) -> int:
        return self.views * self.poses * self.frames

    @property
    def image_count(self) -> int:
        return (self.train_identities + self.test_identities) * self.images_per_identity


def choose_default_shapes(smpl: StrPath | None, amass: StrPath | None) -> str:
    return "sampled" if smpl is None or amass is None else "subjects"


def split_identities(total: int | None, train: int | None, test: int | None) -> tuple[int, int]:
    """Return the training and test identity counts, deriving those that are None."""
    if total is None:
        return (
            SmplReidConfig.train_identities if train is None else train,
            SmplReidConfig.test_identities if test is None else test,
        )
    total = check_int_range("identities", total, 2, MAX_IDENTITIES)
    min_test = 1 if test is None else 0  # only an explicit count can empty the test splits
    if train is None:
        train = total // 2 if test is None else total - test
    test = total - train if test is None else test
    if train + test != total or train < 0 or test < min_test:
        raise CasebenchError(
            f"--identities {total} does not split into {train} for training and {test} for testing. "
            "Set --identities alone, or --train-identities and --test-identities."
        )
    return train, test
