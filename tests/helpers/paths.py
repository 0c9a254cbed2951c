"""Directories that tests read."""

from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[2]
FIXTURE_DIRECTORY = PROJECT_DIRECTORY / "tests/fixtures"
