"""`calibration.json`: a model's "same identity" thresholds, measured on validation data."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from casebench.core.errors import CasebenchError
from casebench.core.serialization import open_versioned_json
from casebench.methods.lineage import compute_weights_digest

FORMAT_VERSION = 1
CALIBRATION_FILE = "calibration.json"
_HINT = "pack the run again"


@dataclass(frozen=True)
class Threshold:
    distance: float  # pairs strictly below it are accepted
    false_accept_rate: float
    true_accept_rate: float


@dataclass(frozen=True)
class Calibration:
    weights_digest: str
    data: str  # a description of the validation data
    genuine_pair_count: int
    impostor_pair_count: int
    thresholds: list[Threshold]

    def to_json(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2).encode() + b"\n"


def read_calibration(run_directory: Path) -> Calibration | None:
    """Return the calibration in `run_directory`, or None if it has none. Raise if it is of other weights."""
    path = run_directory / CALIBRATION_FILE
    if not path.is_file():
        return None
    with open_versioned_json(path, FORMAT_VERSION, _HINT) as fields:
        if fields["weights_digest"] != compute_weights_digest(run_directory):
            raise CasebenchError(f"{path} was measured with other weights. Delete it, or {_HINT}.")
        return Calibration(
            weights_digest=fields["weights_digest"],
            data=str(fields["data"]),
            genuine_pair_count=int(fields["genuine_pair_count"]),
            impostor_pair_count=int(fields["impostor_pair_count"]),
            thresholds=[
                Threshold(**{key: float(value) for key, value in dict(threshold).items()})
                for threshold in fields["thresholds"]
            ],
        )
