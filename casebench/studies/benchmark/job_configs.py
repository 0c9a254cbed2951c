"""The training config of each benchmark job, from the options that the user set and a sweep."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from os import PathLike, fspath
from pathlib import Path
from typing import Any, get_type_hints

from casebench.core.config import check_known_keys, convert_value, read_config_file
from casebench.core.errors import CasebenchError
from casebench.core.validation import check_choice
from casebench.methods.config import PRESETS, PRETRAINED, RANDOM, STORED_KEYS, TrainConfig
from casebench.studies.benchmark.tasks import MethodVariant
from casebench.training.api import merge_overrides

DEFAULT_PRESET = "quick"
MAX_SWEEP_COMBINATIONS = 100
BUDGET_KEYS = ("preset", "steps", "backbone", "weights", "size", "identities_per_batch", "lr")
UNTRAINED_KEYS = ("preset", "backbone", "weights", "size", "pooling")
# Keys of `train` that a benchmark does not take from a config, with the reason for each.
RESERVED_KEYS = {
    "format_version": "a run.json describes a single run",
    "method": "use methods (--method)",
    "without": "use a method name such as casenet-without-triplet",
    "seed": "use seeds (--seeds)",
    "dataset": "use datasets (--dataset)",
    "keypoints": "use keypoints (--keypoints)",
    "precision": "use precision (--precision)",
    "val_dataset": "only `train` validates",
    "eval_every": "only `train` validates",
}


@dataclass(frozen=True, eq=False)
class JobConfig:
    """The config of one leaderboard row, which all of its seeds share."""

    settings: TrainConfig
    user_values: dict[str, Any]  # the overrides from which `train` resolves `settings`
    sweep_label: str  # such as "lr=0.001, margin=0.3"; empty if no swept key applies


class ConfigGrid:
    """The config values that the user set. Only `resolve_configs` and `check_keys` need PyTorch."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        config_path: Path | None,
        overrides: Mapping[str, Any],
        sweep: Mapping[str, Iterable[Any]],
    ) -> None:
        self._sweep = _normalize_sweep(sweep)
        self._explicit_keys = [*overrides, *sweep]
        flag_values = merge_overrides(arguments, overrides)
        if repeated_keys := sorted(flag_values.keys() & sweep.keys()):
            raise CasebenchError(
                f"{repeated_keys[0]} is set twice, in sweep (--sweep) and by another option. Keep one."
            )
        file_values = read_config_file(config_path) if config_path else {}
        for key, reason in RESERVED_KEYS.items():
            if key in {*file_values, *flag_values, *sweep}:
                raise CasebenchError(f"{key!r} is not a config key of a benchmark: {reason}.")
        replaced_keys = {*flag_values, *sweep}
        if replaced_keys & {"steps", "epochs"}:
            replaced_keys |= {"steps", "epochs"}
        self._values = {key: value for key, value in file_values.items() if key not in replaced_keys}
        self._values |= {key: _convert_path(value) for key, value in flag_values.items()}
        self.budget = self._compute_budget()

    def check_keys(self, variants: Iterable[MethodVariant]) -> None:
        """Raise if a key applies to none of `variants`. Named options and a file may set any shared key."""
        method_keys = {key for variant in variants for key in _list_keys(variant)}
        if self._explicit_keys and not method_keys:
            raise CasebenchError(
                f"{self._explicit_keys[0]!r} has no effect, because none of the methods has a config. Remove "
                "it from overrides (--set) or sweep (--sweep)."
            )
        description = "a config key of any of these methods"
        check_known_keys(self._explicit_keys, method_keys, description)
        shared_keys = TrainConfig(method="bot").to_flat_dict().keys()
        check_known_keys(self._values, method_keys | shared_keys, description)

    def resolve_configs(self, variant: MethodVariant, image_height: int) -> list[JobConfig]:
        """Return one config for each combination of the swept keys that `variant` has."""
        from casebench.training.config_resolution import resolve_train_config

        keys = _list_keys(variant)
        fixed_values = {key: value for key, value in self._values.items() if key in keys}
        sweep = {key: values for key, values in self._sweep.items() if key in keys}
        configs: list[JobConfig] = []
        for combination in product(*sweep.values()):
            swept_values = dict(zip(sweep, combination, strict=True))
            user_values = {"preset": DEFAULT_PRESET} | fixed_values | swept_values
            settings = resolve_train_config(
                variant.method if variant.is_trained else "bot",  # bot adds no default to the backbone's
                convert_value("preset", user_values["preset"], str),
                user_values,
                image_height=image_height,
                without=variant.without,
            )
            label = ", ".join(f"{key}={_format_value(value)}" for key, value in swept_values.items())
            for config in configs:
                if config.settings == settings:
                    raise CasebenchError(
                        f"sweep (--sweep) repeats a config: {config.sweep_label} and {label}. Keep one."
                    )
            configs.append(JobConfig(settings, user_values, label))
        return configs

    def _compute_budget(self) -> dict[str, Any]:
        """Return the `budget` of benchmark.json. A value is None if it is swept or left to each method."""
        types = get_type_hints(TrainConfig)
        values = {
            key: convert_value(key, self._values[key], types[key])
            for key in (*BUDGET_KEYS, "epochs")
            if key in self._values
        }
        preset = values.get("preset", DEFAULT_PRESET)
        check_choice("preset", preset, PRESETS)
        values = {"preset": preset, "weights": PRETRAINED} | values
        # A run's weights bring their own backbone.
        if values["weights"] in (PRETRAINED, RANDOM) and self._sweep.keys().isdisjoint({"preset", "weights"}):
            values.setdefault("backbone", PRESETS[preset]["backbone"])
        settings = TrainConfig(**values)
        return {
            STORED_KEYS.get(key, key): getattr(settings, key) if key in values.keys() - self._sweep else None
            for key in BUDGET_KEYS
        }


def _list_keys(variant: MethodVariant) -> Sequence[str]:
    if not variant.is_trained:
        return UNTRAINED_KEYS if variant.has_backbone else ()
    from casebench.training.config_resolution import list_config_keys

    return [key for key in list_config_keys(variant.method) if key not in RESERVED_KEYS]


def _normalize_sweep(sweep: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    values_by_key = {}
    for key, values in sweep.items():
        is_collection = isinstance(values, Iterable) and not isinstance(values, str)
        values_by_key[key] = list(map(_convert_path, values)) if is_collection else []
        if not values_by_key[key]:
            raise CasebenchError(f"sweep[{key!r}] is {values!r}. Pass a list of at least one value.")
    combination_count = math.prod(map(len, values_by_key.values()))
    if combination_count > MAX_SWEEP_COMBINATIONS:
        raise CasebenchError(
            f"sweep (--sweep) has {combination_count:,} combinations. Use at most {MAX_SWEEP_COMBINATIONS}."
        )
    return values_by_key


def _convert_path(value: Any) -> Any:
    return fspath(value) if isinstance(value, PathLike) else value


def _format_value(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
