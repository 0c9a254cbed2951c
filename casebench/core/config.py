"""Config files and `--set KEY=VALUE` overrides, shared by every configurable command."""

import json
import re
import tomllib
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_origin

from casebench.core.errors import CasebenchError

MAX_CONFIG_BYTES = 1_000_000


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the top-level table of the TOML or JSON file `path`."""
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".json"):
        raise CasebenchError(f"{path} is not a config file. Pass a .toml or .json file as config (--config).")
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {MAX_CONFIG_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text) if suffix == ".toml" else json.loads(text, object_pairs_hook=_build_table)
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CasebenchError(f"Cannot read the config file {path}: {reason}.") from error
    if not isinstance(table, dict):
        raise CasebenchError(f"The config file {path} must be an object of keys and values.")
    return table


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Return the values of KEY=VALUE strings by key. Hyphens in a key are read as underscores."""
    values = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator or not key.strip():
            raise CasebenchError(f"{assignment!r} is not KEY=VALUE.")
        values[key.strip().lower().replace("-", "_")] = value.strip()
    return values


def check_known_keys(keys: Iterable[str], known_keys: Collection[str], description: str) -> None:
    """Raise if one of `keys` is not in `known_keys`. `description` completes "KEY is not ..."."""
    for key in keys:
        if key not in known_keys:
            nearest_key = get_close_matches(str(key), known_keys, n=1, cutoff=0)[0]
            raise CasebenchError(
                f"{key!r} is not {description}. Did you mean {nearest_key!r}? The keys are: "
                f"{', '.join(sorted(known_keys))}."
            )


def convert_value(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` as an instance of `annotation`. A string is parsed, as in "1e-4", "none" or "64x128"."""
    # Imported here, because --help does not need it.
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    adapter = TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))
    candidates = [value]
    if isinstance(value, str) and value.lower() in ("none", "null"):
        candidates.append(None)
    elif isinstance(value, str) and {tuple, list} & {*map(get_origin, (annotation, *get_args(annotation)))}:
        candidates = [re.split(r"\s*,\s*|(?<=\d)\s*[xX]\s*(?=\d)", value) if value else []]
    reasons = []
    for candidate in candidates:
        try:
            # Lax validation would accept True as the number 1.
            return adapter.validate_python(candidate, strict=isinstance(candidate, bool))
        except ValidationError as error:
            reasons.append(error.errors()[0]["msg"])
    raise CasebenchError(f"{key} is {value!r}, which is invalid: {reasons[0]}.")


def _build_table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict. Unlike `json`'s default, a repeated key is an error."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} occurs twice")
        table[key] = value
    return table
