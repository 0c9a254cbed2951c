"""Where the scripts write their outputs."""

from pathlib import Path

ASSET_DIRECTORY = Path(__file__).parents[1] / "assets"
