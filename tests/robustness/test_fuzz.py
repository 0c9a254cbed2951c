"""A few seconds of fuzzing, in a subprocess that has a memory limit and isolates crashes and hangs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("resource")
TEST_DIRECTORY = Path(__file__).parent
CASE_COUNTS = {"submissions": 100, "manifests": 25, "names": 60, "bodies": 40, "motions": 25, "images": 300}


@pytest.mark.parametrize("target", CASE_COUNTS)
def test_readers_accept_or_cleanly_reject_mutated_files(target):
    command = [sys.executable, TEST_DIRECTORY / "fuzz.py", target, "--cases", str(CASE_COUNTS[target])]
    environment = os.environ | {"PYTHONPATH": str(TEST_DIRECTORY.parent), "POLARS_MAX_THREADS": "2"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "accepted" in result.stdout
    assert "rejected" in result.stdout
