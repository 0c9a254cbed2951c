"""The models that ship in the package, by name. Each is a run directory whose weights are an adapter."""

from importlib.resources import files
from os import fspath
from pathlib import Path

from casebench.core.files import StrPath
from casebench.methods.run import RUN_METADATA_FILE

MODELS_DIRECTORY = Path(str(files("casebench_assets"))) / "models"
# The environment variable that names a local file of the pretrained backbone, in place of the hub's.
BACKBONE_FILE_VARIABLE = "CASEBENCH_BACKBONE_FILE"


def list_model_directories() -> dict[str, Path]:
    """Return the directory of each named model, sorted by name."""
    return {path.parent.name: path.parent for path in sorted(MODELS_DIRECTORY.glob(f"*/{RUN_METADATA_FILE}"))}


def resolve_model_path(source: StrPath) -> Path:
    """Return the directory of the model named `source`, or else `source`. A local run takes precedence."""
    path = Path(source)
    if (path / RUN_METADATA_FILE).is_file():
        return path
    return list_model_directories().get(fspath(source), path)
