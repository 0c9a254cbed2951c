"""Tell Hugging Face models from run directories. This module does not import torch."""

import re
from pathlib import Path

from casebench.core.files import StrPath
from casebench.methods.run import RUN_METADATA_FILE

CONFIG_FILE = "config.json"
HUB_PREFIX = "hf-hub:"  # timm's spelling
DEFAULT_RUNS_DIRECTORY = "runs"
_MODEL_ID = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*", re.ASCII)


def find_hub_source(source: StrPath) -> str | Path | None:
    """Return the model id as a string, the directory of a Hugging Face model as a path, or None.

    A mistyped path must not be sent to the hub. So OWNER/NAME is an id only if OWNER is no local directory.
    """
    if isinstance(source, str):
        if source.startswith(HUB_PREFIX):
            return source.removeprefix(HUB_PREFIX)
        match = _MODEL_ID.fullmatch(source)
        if match and match["owner"] != DEFAULT_RUNS_DIRECTORY and not Path(match["owner"]).exists():
            return source
    directory = Path(source)
    if (directory / CONFIG_FILE).is_file() and not (directory / RUN_METADATA_FILE).exists():
        return directory
    return None
