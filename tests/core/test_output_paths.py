from pathlib import Path

import pytest

from casebench import CasebenchError
from casebench.core.output_paths import check_output_paths


@pytest.fixture(autouse=True)
def input_tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run/nested").mkdir(parents=True)
    for name in ("model.py", "result.csv", "run/nested/weights.bin"):
        Path(name).write_text(name)
    Path("model-link.py").symlink_to("model.py")
    Path("model-hardlink.py").hardlink_to("model.py")
    Path("weights-link.bin").symlink_to("run/nested/weights.bin")
    Path("run-link").symlink_to("run")


@pytest.mark.parametrize(
    ("output", "input_path"),
    [
        ("model.py", "model.py"),
        ("run/../model.py", "model.py"),
        ("model-link.py", "model.py"),
        ("model.py", "model-link.py"),
        ("model-hardlink.py", "model.py"),
        ("run/nested/weights.bin", "run"),
        ("run-link/nested/weights.bin", "run"),
        ("weights-link.bin", "run-link"),
    ],
)
@pytest.mark.parametrize("force", [False, True])
def test_output_file_that_is_an_input_is_rejected(output, input_path, force):
    with pytest.raises(CasebenchError, match="overlaps the input"):
        check_output_paths(files=[output], inputs=[input_path], force=force)


@pytest.mark.parametrize(
    ("output", "input_path"),
    [
        ("run", "run"),
        ("run-link", "run"),
        ("run", "run/nested/weights.bin"),
        ("run", "weights-link.bin"),
        ("run/new/deeper", "run-link"),
        (".", "model.py"),
    ],
)
def test_output_directory_that_overlaps_an_input_is_rejected(output, input_path):
    with pytest.raises(CasebenchError, match="overlaps the input"):
        check_output_paths(directories=[output], inputs=[input_path], force=True)


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        (["result.csv"], "exists.*--force"),
        (["new.csv", "run/../NEW.csv"], "given twice"),
        (["missing/new.csv"], "does not exist"),
        (["run"], "is a directory"),
    ],
)
def test_invalid_output_files_are_rejected(files, expected_message):
    with pytest.raises(CasebenchError, match=expected_message):
        check_output_paths(files=files)


def test_outputs_that_affect_no_input_are_accepted():
    inputs = [None, "pretrained", "model.py", "run"]
    check_output_paths(files=[None, "run/new.csv", "result.csv"], inputs=inputs, force=True)
    check_output_paths(directories=["run-2", "run/new"], inputs=["model.py", "run/nested/weights.bin"])
