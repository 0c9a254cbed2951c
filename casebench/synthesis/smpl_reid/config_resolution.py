"""Merge the defaults, a preset, a config file, flags and `--set` overrides into an `SmplReidConfig`."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from casebench.core.config import check_known_keys, convert_value, read_config_file
from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.serialization import open_versioned_json
from casebench.core.validation import check_choice, to_portrait_size
from casebench.datasets.metadata import FORMAT_VERSION
from casebench.synthesis.smpl_reid.config import (
    DATASET_NAME,
    NAME_LIST_KEYS,
    PRESETS,
    SmplReidConfig,
    split_identities,
)

_TYPE_BY_KEY = {field.name: field.type for field in fields(SmplReidConfig)} | {
    "preset": str,
    "identities": int,
    "size": tuple[int, int],
}
del _TYPE_BY_KEY["manifest_digest"]  # computed from the rows


class ResolvedConfig(NamedTuple):
    config: SmplReidConfig
    explicit_keys: set[str]  # those that the user set, other than through a dataset.json
    stored_sources: dict[str, str]  # of the dataset.json that was the config file, if one was

    def require_sampled_config(self) -> SmplReidConfig:
        """Return `config`. Raise if it is that of a dataset that was rendered from a user's rows."""
        if self.config.manifest_digest:
            raise CasebenchError(
                "config is the dataset.json of a dataset that was rendered from a manifest, so it has no "
                "factors to sample. Pass that dataset's manifest.csv to render_rows."
            )
        return self.config


def resolve_config(
    config_path: StrPath | None,
    flags: Mapping[str, Any],
    overrides: Mapping[str, Any] | None,
    default_shapes: str = "sampled",
) -> ResolvedConfig:
    """Return the config. Later arguments take precedence, and a value of None in `flags` is unset."""
    file_table = {} if config_path is None else read_config_file(Path(config_path))
    is_stored = "recipe" in file_table
    values: dict[str, Any] = {"shapes": default_shapes}
    stored_sources: dict[str, str] = {}
    if config_path is not None and is_stored:
        file_table, stored_sources = _read_stored_config(Path(config_path))
        values["manifest_digest"] = str(file_table.pop("manifest_digest", ""))
    file_layer = _convert_layer(file_table)
    flag_layer = {key: value for key, value in flags.items() if value is not None}
    flag_layer |= _convert_layer(overrides or {})
    explicit_keys = {*flag_layer, *(() if is_stored else file_layer)}
    if is_stored and "preset" in flag_layer:
        raise CasebenchError(f"{config_path} sets every key, so preset has no effect. Remove --preset.")
    preset = flag_layer.pop("preset", file_layer.pop("preset", "paper"))
    check_choice("preset (--preset)", preset, PRESETS)
    factors: dict[str, Any] = {}
    for layer in (PRESETS[preset], file_layer, flag_layer):
        factors |= layer.get("factors", {})
        values |= _expand_shorthands(layer)
    values["factors"] = factors
    if factors:
        from casebench.synthesis.smpl_reid.factor_overrides import normalize_overrides  # imports numba

        values["factors"] = normalize_overrides(factors, SmplReidConfig(**values).realism)
    return ResolvedConfig(SmplReidConfig(**values), explicit_keys, stored_sources)


def _read_stored_config(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the config and the source descriptions in the dataset.json at `path`."""
    with open_versioned_json(path, FORMAT_VERSION, "pass another file as --config") as stored:
        if stored["name"] != DATASET_NAME:
            raise CasebenchError(f"{path} describes {stored['name']!r}, not a dataset from render-smpl.")
        return dict(stored["recipe"]), {name: str(text) for name, text in dict(stored["sources"]).items()}


def _convert_layer(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return `table` with typed values, and with every factor under the key "factors"."""
    nested_factors = table.get("factors", {})
    if not isinstance(nested_factors, Mapping):
        raise CasebenchError(f"factors is {nested_factors!r}, but must be a table of factors and values.")
    flat_factors = {key: value for key, value in table.items() if key not in _TYPE_BY_KEY}
    layer = {
        key: convert_value(key, value, _TYPE_BY_KEY[key])
        for key, value in table.items()
        if key in _TYPE_BY_KEY and key != "factors"
    }
    if nested_factors or flat_factors:
        from casebench.synthesis.smpl_reid.factor_table import FACTORS  # imports numba

        check_known_keys(nested_factors, FACTORS, "a factor")
        check_known_keys(flat_factors, [*FACTORS, *_TYPE_BY_KEY], "a factor or a config key")
        if repeated_names := flat_factors.keys() & nested_factors.keys():
            raise CasebenchError(f"The factor {min(repeated_names)} is set twice. Remove one of its values.")
        layer["factors"] = {**nested_factors, **flat_factors}
    return layer


def _expand_shorthands(layer: dict[str, Any]) -> dict[str, Any]:
    """Return `layer` with only fields of `SmplReidConfig` as keys."""
    values = dict(layer)
    if "identities" in values:
        values["train_identities"], values["test_identities"] = split_identities(
            values.pop("identities"), values.get("train_identities"), values.get("test_identities")
        )
    if "size" in values:
        if "width" in values or "height" in values:
            raise CasebenchError("size is set together with width or height. Set size alone.")
        values["width"], values["height"] = to_portrait_size(values.pop("size"))
    return values | {key: _parse_name_list(values[key]) for key in NAME_LIST_KEYS if key in values}


def _parse_name_list(names: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(names.lower().replace(",", " ").split() if isinstance(names, str) else names)
