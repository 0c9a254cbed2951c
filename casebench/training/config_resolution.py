"""Resolve a training config: defaults, then the preset, then a config file, then flags and overrides."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from os import PathLike, fspath
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from casebench.core.config import check_known_keys, convert_value
from casebench.core.errors import CasebenchError
from casebench.core.validation import check_choice
from casebench.methods.config import PRESETS, TrainConfig
from casebench.methods.registry import find_method
from casebench.training.backbone_defaults import adapt_preset, choose_backbone
from casebench.training.config_files import INPUT_KEYS

CONFIG_TYPES = {key: hint for key, hint in get_type_hints(TrainConfig).items() if key != "hyperparameters"}


def resolve_train_config(
    method: str, preset: str, *layers: Mapping[str, Any], image_height: int = 0, **values: Any
) -> TrainConfig:
    """Return the config of `method`. Each of `layers` overrides those before it, and `values` override all.

    `image_height` is the typical height of the training images, on which a method's defaults may depend.
    """
    check_choice("preset", preset, PRESETS)
    spec = find_method(method)
    method_class = spec.load()
    hyperparameter_class = method_class.Hyperparameters
    hyperparameter_types = _get_hyperparameter_types(method, hyperparameter_class)
    key_types = CONFIG_TYPES | hyperparameter_types
    user_values = _merge_layers(method, key_types, [*layers, values])
    user_values["backbone"] = choose_backbone(PRESETS[preset], method_class.defaults, user_values)
    defaults = adapt_preset(PRESETS[preset], method_class.defaults | user_values)
    method_defaults = method_class.choose_defaults(defaults, user_values, image_height)
    resolved_values = _merge_layers(
        method, key_types, [{"metric": spec.metric}, defaults, method_defaults, user_values]
    )
    resolved_values |= {"method": method, "preset": preset}
    arguments = {key: resolved_values.pop(key) for key in hyperparameter_types if key in resolved_values}
    try:
        hyperparameters = hyperparameter_class(**arguments)
    except ValueError as error:  # from its __post_init__
        raise CasebenchError(f"A hyperparameter of {method} is invalid: {error}") from error
    hyperparameter_values = {
        key: convert_value(key, getattr(hyperparameters, key), hint)
        for key, hint in hyperparameter_types.items()
    }
    return TrainConfig(**resolved_values, hyperparameters=hyperparameter_values)


def list_config_keys(method: str) -> list[str]:
    """Return the keys that `method` accepts: the shared ones, then its own hyperparameters."""
    return [*CONFIG_TYPES, *_get_hyperparameter_types(method, find_method(method).load().Hyperparameters)]


def _get_hyperparameter_types(method: str, hyperparameter_class: type) -> dict[str, Any]:
    # A subclass without its own decorator is a dataclass too, but its annotations are not fields.
    if not is_dataclass(hyperparameter_class) or "__dataclass_fields__" not in vars(hyperparameter_class):
        raise CasebenchError(f"The Hyperparameters class of {method} needs the @dataclass decorator.")
    hints = get_type_hints(hyperparameter_class)
    for field in fields(hyperparameter_class):
        if field.name in (*CONFIG_TYPES, *INPUT_KEYS, "hyperparameters"):
            raise CasebenchError(
                f"{method} declares the hyperparameter {field.name!r}, which is a shared config key. Rename "
                "it, or change that key's default in the method's `defaults`."
            )
        if not _is_storable(hints[field.name]):
            raise CasebenchError(
                f"The hyperparameter {field.name!r} of {method} has a type that run.json cannot store. Use "
                "bool, int, float, str or None, or a Literal, union, tuple or list of them."
            )
        if field.default is MISSING and field.default_factory is MISSING:
            raise CasebenchError(f"The hyperparameter {field.name!r} of {method} needs a default value.")
    return {field.name: hints[field.name] for field in fields(hyperparameter_class)}


def _is_storable(hint: Any) -> bool:
    if get_origin(hint) in (Union, tuple, list):
        return all(map(_is_storable, get_args(hint)))
    return get_origin(hint) is Literal or hint in (bool, int, float, str, NoneType, ...)


def _merge_layers(method: str, key_types: dict[str, Any], layers: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the last value of each key in `layers`, converted to its type."""
    merged_values: dict[str, Any] = {}
    for layer in layers:
        check_known_keys(layer, key_types, f"a config key of {method}")
        values = {
            key: convert_value(key, fspath(value) if isinstance(value, PathLike) else value, key_types[key])
            for key, value in layer.items()
        }
        if values.keys() & {"steps", "epochs"}:
            if (values.get("steps") is None) == (values.get("epochs") is None):
                raise CasebenchError("Set exactly one of steps (--steps) and epochs (--epochs).")
            merged_values |= {"steps": None, "epochs": None}
        merged_values |= values
    return merged_values
