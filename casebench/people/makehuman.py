"""The built-in bodies: MakeHuman's morph targets, blended to a sampled stature and body mass index."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import product
from typing import NamedTuple

import numpy as np

from casebench.core.sampling import Columns, KeyedRng, Row, from_row
from casebench.geometry.jit import jit_strict_kernel
from casebench.people.body import LANDMARK_COUNT, Body, IdentityBatch, compute_volume

# Coefficient of each local target per unit of fat. MakeHuman's own weight slider stops near a BMI of 23.
FAT_COEFFICIENTS = {
    **{"waist": 1.0, "hips": 0.45, "chest": 0.35, "belly": 0.2, "torso_depth": 0.4, "torso_width": 0.25},
    **{"upper_arm_fat": 0.8, "upper_arm_girth": 0.5, "forearm_fat": 0.8, "thigh_fat": 0.7},
    **{"thigh_girth": 0.45, "calf_fat": 0.7, "neck_girth": 0.6, "face_fat": 0.8},
}
PROPORTION_TARGETS = (
    *("shoulders", "hips", "seat", "v_shape", "torso_length", "neck_length"),
    *("upper_arm_length", "forearm_length", "thigh_length", "calf_length"),
)
WEIGHT_LEVELS = ((-1.0, -0.25), (0.0, 0.05), (1.0, 0.55), (1.0, 1.9))  # (weight slider, fat), ascending
BMI_QUANTILES = {0: 18.0, 0.1: 20.0, 0.25: 22.0, 0.5: 24.7, 0.75: 28.0, 0.9: 31.0, 1: 35.0}


@dataclass(frozen=True)
class BodyShape:
    """The field names are manifest columns and keys of the `parameters` label."""

    sex: str
    age: float  # years
    stature: float  # metres
    bmi: float
    muscle: float  # -1 to 1
    shape_seed: int  # seeds the proportions and the blend of MakeHuman's three base shapes


class _Model(NamedTuple):
    template: np.ndarray  # (point_count, 3): the vertices, then the landmarks
    faces: np.ndarray
    weights: np.ndarray
    targets: dict[str, np.ndarray]  # flattened offsets from `template`


@cache
def _load_model() -> _Model:
    with (files("casebench_assets") / "body.npz").open("rb") as file, np.load(file) as arrays:
        weights = arrays["weights"].astype(np.float32)
        targets = arrays["targets"].transpose(0, 2, 1).astype(np.float32, order="C")
        targets *= np.float32(arrays["step"])
        return _Model(
            template=np.ascontiguousarray(arrays["template"]),
            faces=arrays["faces"].astype(np.uint32),
            weights=weights / weights.sum(1, keepdims=True),
            targets=dict(zip(arrays["names"].tolist(), targets.reshape(len(targets), -1), strict=True)),
        )


class MakeHumanBodySource:
    source = "built in: MakeHuman's CC0 base mesh and shape targets, not SMPL"

    def sample_parameters(self, rng: KeyedRng, identities: IdentityBatch) -> Columns:
        is_male = rng.bernoulli("male", 0.5)
        return {
            "sex": np.where(is_male, "male", "female"),
            "age": 25 + 45 * rng.uniform("age") ** 2,
            "stature": rng.normal("stature", 1.63 + 0.13 * is_male, 0.065),
            "bmi": np.interp(rng.uniform("bmi"), list(BMI_QUANTILES), list(BMI_QUANTILES.values())),
            "muscle": rng.uniform("muscle", -0.7, 0.8),
            "shape_seed": rng.integer("shape"),
        }

    def check_row(self, row: Row) -> None:
        if row["sex"] == "neutral":
            raise ValueError("sex is 'neutral', but the built-in bodies are female or male")

    def build_body(self, row: Row) -> Body:
        model = _load_model()
        shape = from_row(BodyShape, row)
        rng = KeyedRng(shape.shape_seed, np.arange(len(PROPORTION_TARGETS)))
        sex_blend, proportion_blend, *base_blends = rng.uniform("macro")[:5].tolist()
        male_fraction = abs((shape.sex == "male") - 0.12 * sex_blend)
        sex_fractions = {"female": 1 - male_fraction, "male": male_fraction}
        old_fraction = (shape.age - 25) / 55
        age_fractions = {"young": 1 - old_fraction, "old": old_fraction}
        group_fractions = {
            f"{sex}-{age}": sex_fractions[sex] * age_fractions[age]
            for sex, age in product(sex_fractions, age_fractions)
        }

        coefficients = dict(zip(PROPORTION_TARGETS, rng.normal("personal", 0, 0.22).tolist(), strict=True))
        height_slider = (shape.stature - 1.60 - 0.14 * male_fraction) * 0.7
        proportion_slider = 1.3 * proportion_blend - 0.5
        height_target = "maxheight" if height_slider > 0 else "minheight"
        proportion_target = "idealproportions" if proportion_slider > 0 else "uncommonproportions"
        for sex, fraction in sex_fractions.items():
            coefficients[f"{sex}-{height_target}"] = fraction * abs(height_slider)
            coefficients[f"{sex}-{proportion_target}"] = fraction * abs(proportion_slider)
        squared_norm = sum(blend**2 for blend in base_blends)
        for group, (index, blend) in product(group_fractions, enumerate(base_blends)):
            coefficients[f"{group}-base{index}"] = group_fractions[group] * blend**2 / squared_norm
        base_points = model.template + _blend_targets(coefficients)

        points = self._fit_bmi(base_points, group_fractions, shape)
        joints = points[-LANDMARK_COUNT:-1]
        return Body(
            vertices=points[:-LANDMARK_COUNT],
            faces=model.faces,
            weights=model.weights,
            joints=joints,
            left_eye=points[-1],
            parameters={"model": "MakeHuman", **vars(shape)},
            origin=joints[0],
        )

    def _fit_bmi(
        self, base_points: np.ndarray, group_fractions: dict[str, float], shape: BodyShape
    ) -> np.ndarray:
        """Return `base_points` with the BMI and stature of `shape`, interpolated between WEIGHT_LEVELS."""
        fat_offsets = _blend_targets(FAT_COEFFICIENTS)
        level_points = []
        for weight, fat in WEIGHT_LEVELS:
            macro_offsets = _blend_targets(_compute_macro_coefficients(group_fractions, shape.muscle, weight))
            points = base_points + fat * fat_offsets + macro_offsets
            level_points.append(_scale_to_stature(points, shape.stature))
        # The square root of the volume is nearly linear between two levels.
        root_volumes = [compute_volume(points, _load_model().faces) ** 0.5 for points in level_points]
        target_root_volume = (shape.bmi / 1000) ** 0.5 * shape.stature
        weight_level = float(np.interp(target_root_volume, root_volumes, range(len(WEIGHT_LEVELS))))
        index = min(int(weight_level), len(WEIGHT_LEVELS) - 2)
        return level_points[index] + (weight_level - index) * (level_points[index + 1] - level_points[index])


def _blend_targets(coefficients: dict[str, float]) -> np.ndarray:
    """Return the sum of the named morph targets, weighted by `coefficients`."""
    model = _load_model()
    offsets = np.zeros_like(model.template)
    for name, coefficient in coefficients.items():
        if coefficient:
            _add_scaled(offsets.ravel(), model.targets[name], coefficient)
    return offsets


@jit_strict_kernel
def _add_scaled(total: np.ndarray, values: np.ndarray, scale: float) -> None:
    for index in range(len(total)):
        total[index] += np.float32(scale) * values[index]


def _compute_macro_coefficients(
    group_fractions: dict[str, float], muscle: float, weight: float
) -> dict[str, float]:
    """Return the coefficients of MakeHuman's macro targets for the `muscle` and `weight` sliders."""
    muscle_fractions = _split_slider(muscle)
    weight_fractions = _split_slider(weight)
    return {
        f"{group}-{muscle_level}muscle-{weight_level}weight": (
            group_fractions[group] * muscle_fractions[muscle_level] * weight_fractions[weight_level]
        )
        for group, muscle_level, weight_level in product(group_fractions, muscle_fractions, weight_fractions)
        if (muscle_level, weight_level) != ("average", "average")
    }


def _split_slider(value: float) -> dict[str, float]:
    """Return the interpolation weights of a slider's three targets, for a `value` from -1 to 1."""
    return {"min": max(-value, 0), "average": 1 - abs(value), "max": max(value, 0)}


def _scale_to_stature(points: np.ndarray, stature: float) -> np.ndarray:
    """Translate `points` in place so that the soles are at y = 0, and return them scaled to `stature`."""
    points[:, 1] -= points[:-LANDMARK_COUNT, 1].min()
    return points * (stature / points[:, 1].max())
