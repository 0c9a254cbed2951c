"""`list_models`: the named models and their cards. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from casebench.inference.calibration import Calibration, read_calibration
from casebench.methods.named_models import list_model_directories

CARD_FILE = "card.md"


@dataclass(frozen=True)
class NamedModel:
    directory: Path
    card: str  # Markdown
    calibration: Calibration | None


def list_models() -> dict[str, NamedModel]:
    """Return the models that ship in the package, by name."""
    return {
        name: NamedModel(
            directory, (directory / CARD_FILE).read_text(encoding="utf-8"), read_calibration(directory)
        )
        for name, directory in list_model_directories().items()
    }
