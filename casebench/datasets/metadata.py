"""`dataset.json`: the metadata of a generated dataset."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_origin

from casebench.core.serialization import open_versioned_json
from casebench.datasets.constants import METADATA_FILE

FORMAT_VERSION = 1


@dataclass(frozen=True)
class DatasetMetadata:
    """The field names are the keys of `dataset.json`."""

    name: str
    edition: str
    fingerprint: str  # of the test splits
    seed: int
    recipe: dict[str, Any]  # the config
    sources: dict[str, str]
    protocols: list[str]  # those that `evaluate` uses by default
    finished: bool = False
    answers: str = ""  # `compute_labels_digest` of the finished manifest, to detect later edits

    def to_json(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2).encode() + b"\n"


def read_metadata(directory: Path) -> DatasetMetadata:
    """Return the metadata of the generated dataset in `directory`, finished or not."""
    hint = "generate the dataset again in an empty directory"
    with open_versioned_json(directory / METADATA_FILE, FORMAT_VERSION, hint) as stored:
        for field in fields(DatasetMetadata):
            if not isinstance(stored[field.name], get_origin(field.type) or field.type):  # type: ignore[arg-type]
                raise TypeError(f"{field.name!r} has the wrong type")
    return DatasetMetadata(**{field.name: stored[field.name] for field in fields(DatasetMetadata)})
