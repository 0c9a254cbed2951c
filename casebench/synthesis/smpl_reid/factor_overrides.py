"""The value of `--set FACTOR=VALUE`: a constant, a range or a list."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from casebench.core.colours import from_hex, to_hex
from casebench.core.errors import CasebenchError
from casebench.core.sampling import KeyedRng
from casebench.people.outfit import LEG_LIMITS, SLEEVE_LIMITS
from casebench.synthesis.smpl_reid.factor_table import EFFECT_FACTORS, FACTORS, Value


class FactorOverride(NamedTuple):
    name: str
    values: tuple[Value, ...]  # equally likely values, or the bounds of a range
    is_range: bool = False

    def to_json(self) -> Value | list[Value]:
        """Return the form that dataset.json stores, which `parse_override` accepts."""
        if self.is_range:
            return "{}:{}".format(*self.values)
        return self.values[0] if len(self.values) == 1 else list(self.values)

    def sample_values(self, rng: KeyedRng) -> np.ndarray:
        """Sample from a stream of this factor's own, so that no other factor changes."""
        rng = rng.fold_in("override")
        if not self.is_range:
            return np.array(self.values)[rng.integer(self.name, len(self.values))]
        low, high = self.values
        if isinstance(low, str) or isinstance(high, str):
            start, end = from_hex(str(low)), from_hex(str(high))
            return to_hex(start + (end - start) * rng.uniform(self.name)[:, None])
        if isinstance(low, int):
            return low + rng.integer(self.name, int(high) - low + 1)
        return rng.uniform(self.name, low, high)


def parse_override(name: str, value: Any) -> FactorOverride:
    """Parse a scalar, a list, or text such as "45", "0:60" and "tee,coat" for the factor `name`."""
    factor = FACTORS[name]
    is_range = isinstance(value, str) and ":" in value and factor.value_type in ("float", "int", "colour")
    if isinstance(value, str):
        items = value.split(":", 1) if is_range else value.split(",")
    else:
        items = list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]
    if not items:
        raise CasebenchError(f"The factor {name} is an empty list. Set at least one value.")
    values: list[Any] = []
    for item in items:
        try:
            values.append(factor.parse_value(item))
        except ValueError as error:
            raise CasebenchError(
                f"The factor {name} is {str(value)[:100]!r}, but {str(item)[:40]!r} is not {error}. Set a "
                "constant, a list A,B or, for numbers and colours, a range LOW:HIGH."
            ) from None
    if is_range and factor.value_type != "colour" and values[0] > values[1]:
        raise CasebenchError(f"The factor {name} is {value!r}, but a range is LOW:HIGH. Swap the bounds.")
    return FactorOverride(name, tuple(values), is_range)


def normalize_overrides(factors: Mapping[str, Any], realism: Collection[str]) -> dict[str, Any]:
    """Return `factors` sorted and in stored form. Raise if one is invalid or could have no effect."""
    overrides = {name: parse_override(name, factors[name]) for name in sorted(factors)}
    for effect, (switches, modifiers) in EFFECT_FACTORS.items():
        unused_names = overrides.keys() & modifiers
        if unused_names and effect not in realism and not overrides.keys() & switches:
            raise CasebenchError(
                f"The factor {min(unused_names)} has no effect alone. Set {switches[0]} too, or add "
                f"--realism {effect}."
            )
    for garment_name, length_name, limits in (
        ("top", "sleeve", SLEEVE_LIMITS),
        ("bottom", "leg", LEG_LIMITS),
    ):
        if garment_name in overrides and length_name in overrides:
            _check_lengths(overrides[garment_name], overrides[length_name], limits)
    return {name: override.to_json() for name, override in overrides.items()}


def _check_lengths(
    garments: FactorOverride, lengths: FactorOverride, limits: Mapping[str, tuple[float, float]]
) -> None:
    """Raise if one of `lengths` is outside the `limits` of all `garments`, so would never be rendered."""
    lows, highs = zip(*(limits[str(garment)] for garment in garments.values), strict=True)
    if not all(min(lows) <= float(length) <= max(highs) for length in lengths.values):
        raise CasebenchError(
            f"The factor {lengths.name} is {lengths.to_json()!r}, but with {garments.name} "
            f"{garments.to_json()!r} it must be from {min(lows)} to {max(highs)}."
        )
