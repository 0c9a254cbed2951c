"""Fault injection for the commands that write results."""

import random
import shutil
import time
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest
from helpers.subprocesses import (
    KILL_COUNT,
    UNPRIVILEGED_PREFIX,
    kill_and_check_stderr,
    requires_linux,
    run_twice_concurrently,
    start_cli,
    wait_for_error,
)
from helpers.training import TINY_MODEL_ARGS, TINY_MODEL_OPTIONS

import casebench

pytestmark = requires_linux


def score_blind_test(directory):
    casebench.load_dataset(directory)
    Path("blind.npz").unlink(missing_ok=True)
    return casebench.evaluate(casebench.embed("hog", directory, "blind.npz"), f"{directory}-key.json")[
        0
    ].scores


def embed_sample_image(model_path):
    return casebench.embed_images(model_path, ["image.jpg"]).tolist()


# For each command, its output name and a function that reads the output or raises if it is unfinished.
OUTPUTS = {
    "embed": ("hog.csv", Path.read_bytes),
    "evaluate": ("page.html", lambda path: path.read_text().count("</")),
    "export-blind": ("blind", score_blind_test),
    "benchmark": (
        "results",
        lambda directory: [path.name for path in sorted(directory.glob("cells/*/*.npz"))],
    ),
    "train": ("run", embed_sample_image),
    "export-onnx": ("encoder.onnx", embed_sample_image),
}
parametrize_commands = pytest.mark.parametrize("command", OUTPUTS)


@pytest.fixture
def args(command, source_directory, run_cli):
    """The command line without its last argument, the output path."""
    shutil.copy(min(source_directory.glob("query/*")), "image.jpg")
    if command in ("train", "export-onnx"):
        pytest.importorskip("onnxscript", reason='requires pip install ".[torch,onnx]"')
    if command == "export-onnx":
        casebench.train("bot", source_directory, "trained", steps=1, **TINY_MODEL_OPTIONS)
    if command == "evaluate":
        casebench.embed("histogram", source_directory, "submission.npz")
    options = {
        "embed": ["hog", "--dataset", source_directory, "--out"],
        "evaluate": ["submission.npz", "--dataset", source_directory, "--report"],
        "export-blind": ["--dataset", source_directory, "--out"],
        "benchmark": ["--dataset", source_directory, "--method", "hog", "--method", "histogram", "--out"],
        "train": ["bot", "--dataset", source_directory, "--steps", 8, *TINY_MODEL_ARGS, "--out"],
        "export-onnx": ["trained", "--out"],
    }
    return [command, *map(str, options[command])]


@pytest.fixture
def output_path(command, run_cli):
    Path("actual").mkdir()
    return Path("actual", OUTPUTS[command][0])


@pytest.fixture
def expected_output(command, args, run_cli):
    """The output of an uninterrupted run, which is written under expected/."""
    name, read_output = OUTPUTS[command]
    Path("expected").mkdir()
    assert run_cli(*args, Path("expected", name)).exit_code == 0
    return read_output(Path("expected", name))


def read_or_resume_output(command, args, output_path, run_cli):
    """Return the output at `output_path`, first running the command again if the output is unfinished."""
    read_output = OUTPUTS[command][1]
    if command != "benchmark":  # whose partial output is readable
        with suppress(casebench.CasebenchError, FileNotFoundError):
            return read_output(output_path)
    assert run_cli(*args, output_path).exit_code == 0
    return read_output(output_path)


def count_entries(directory):
    return len(list(directory.rglob("*")))


@parametrize_commands
def test_killed_command_leaves_complete_or_resumable_output(
    command, args, output_path, expected_output, run_cli
):
    rng = random.Random(command)
    for attempt in range(KILL_COUNT):
        kill_threshold = rng.randint(1, count_entries(Path("expected")))
        with start_cli(*args, output_path) as process:
            while process.poll() is None and count_entries(output_path.parent) < kill_threshold:
                time.sleep(0.0005)
            kill_and_check_stderr(process, attempt)
        assert read_or_resume_output(command, args, output_path, run_cli) == expected_output
        shutil.rmtree(output_path.parent)
        output_path.parent.mkdir()


@parametrize_commands
def test_full_disk_and_read_only_directory_are_reported(command, args, output_path, expected_output, run_cli):
    size_limit = max(path.stat().st_size for path in Path("expected").rglob("*") if path.is_file()) // 2
    process = start_cli(*args, output_path, prefix=["prlimit", f"--fsize={size_limit}"])
    assert "free space" in wait_for_error(process)
    assert read_or_resume_output(command, args, output_path, run_cli) == expected_output
    Path("read-only").mkdir(0o555)
    process = start_cli(*args, Path("read-only", output_path.name), prefix=UNPRIVILEGED_PREFIX)
    assert "Permission denied" in wait_for_error(process)


@parametrize_commands
def test_concurrent_runs_write_one_complete_output(command, args, output_path, expected_output):
    (first_status, _), (second_status, second_stderr) = run_twice_concurrently(*args, output_path)
    assert first_status == 0
    assert OUTPUTS[command][1](output_path) == expected_output
    assert second_status == 0 or any(text in second_stderr for text in ("Another run", "exists", "already"))


def test_training_pipeline_accepts_special_characters_in_paths(source_directory, run_cli):
    pytest.importorskip("onnxscript", reason='requires pip install ".[torch,onnx]"')
    name = "é 数据 [a]*#%41"
    dataset_path = shutil.copytree(source_directory, f"{name} dataset")
    for args in (
        ("train", "bot", "--dataset", dataset_path, "--steps", 1, *TINY_MODEL_ARGS, "--out", name),
        ("export-onnx", name, "--out", f"{name}.onnx"),
        ("embed", f"{name}.onnx", "--dataset", dataset_path, "--out", f"{name}.csv"),
        ("evaluate", f"{name}.csv", "--dataset", dataset_path, "--table", f"{name}.md"),
    ):
        result = run_cli(*args)
        assert result.exit_code == 0, result.stderr
    assert name in result.stdout


def test_export_blind_resumes_after_kill_that_follows_key_write(source_directory, run_cli):
    casebench.export_blind(source_directory, "blind")
    image_count = len(pl.read_csv("blind/images.csv"))
    Path("blind/blind.json").write_text('{"format_version": 1, "finished": false}')
    casebench.export_blind(source_directory, "other")
    result = run_cli(
        "export-blind", "--dataset", source_directory, "--out", "blind", "--key", "other-key.json"
    )
    assert "never replaced" in result.output
    casebench.export_blind(source_directory, "blind")
    assert score_blind_test("blind") == score_blind_test("other")
    assert len(list(Path("blind").glob("*/*.jpg"))) == image_count
