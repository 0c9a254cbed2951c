"""Fault injection for the commands that generate datasets: kills, full disks, permissions and concurrency."""

import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers.rendering import read_directory_contents
from helpers.subprocesses import (
    KILL_COUNT,
    UNPRIVILEGED_PREFIX,
    kill_and_check_stderr,
    requires_linux,
    run_twice_concurrently,
    start_cli,
    wait_for_error,
)

import casebench
from casebench.core.process_pool import Pool, open_pool
from casebench.datasets.checksum_file import CHECKSUM_FILE
from casebench.geometry.jit import jit_kernel

pytestmark = requires_linux
# Where each command writes its dataset, relative to --out.
DATASET_SUBDIRECTORIES = {
    "render-smpl": "",
    "make-divmarket": "",
    "make-grey": "both",
    "probe": "",
    "export-dataset": "",
}
OUTPUT_PATH = Path("out")
parametrize_commands = pytest.mark.parametrize("command", [*DATASET_SUBDIRECTORIES, "export-mesh"])


@pytest.fixture
def args(command, source_directory):
    """The command line without its last argument, the value of --out."""
    options = {
        "render-smpl": ["--identities", 4, "--poses", 2, "--size", "32x64", "--labels", "depth"],
        "make-divmarket": ["--market", source_directory, "--identities", 3, "--images", 30],
        "make-grey": ["--dataset", source_directory, "--grey", "both"],
        "probe": ["--identities", 2],
        "export-dataset": [source_directory],
        "export-mesh": [min(source_directory.glob("query/*"))],
    }
    return [command, *map(str, options[command]), "--out"]


@pytest.fixture
def expected_files(args, run_cli):
    assert run_cli(*args, "expected").exit_code == 0
    return read_output(Path("expected"))


def read_output(path):
    return {"": path.read_bytes()} if path.is_file() else read_directory_contents(path)


def assert_complete_or_unloadable(directory, *complete_datasets):
    try:
        casebench.load_dataset(directory)
    except casebench.CasebenchError:
        return
    files = {
        name: content for name, content in read_directory_contents(directory).items() if ".draft" not in name
    }
    assert files in complete_datasets


def has_written_files(min_file_count):
    if any(Path().glob(".draft-*")):
        return True
    return OUTPUT_PATH.exists() and sum(len(names) for _, _, names in os.walk(OUTPUT_PATH)) >= min_file_count


@parametrize_commands
def test_killed_command_resumes_to_identical_files(command, args, expected_files, run_cli):
    rng = random.Random(command)
    for attempt in range(KILL_COUNT):
        kill_threshold = rng.randrange(len(expected_files))
        use_workers = attempt % 2 == 1 and command in ("render-smpl", "make-divmarket")
        with start_cli(*args, OUTPUT_PATH, *(["--workers", "2"] if use_workers else [])) as process:
            while process.poll() is None and not has_written_files(kill_threshold):
                time.sleep(0.0005)
            kill_and_check_stderr(process, attempt)
        for name, content in read_output(OUTPUT_PATH).items():
            if name in expected_files and not name.endswith(
                ("dataset.json", "casebench-export.json", CHECKSUM_FILE)
            ):
                assert content == expected_files[name]
        if command in DATASET_SUBDIRECTORIES:
            subdirectory = DATASET_SUBDIRECTORIES[command]
            assert_complete_or_unloadable(
                OUTPUT_PATH / subdirectory, read_directory_contents(Path("expected", subdirectory))
            )
        if not OUTPUT_PATH.is_file():
            assert run_cli(*args, OUTPUT_PATH).exit_code == 0
        assert read_output(OUTPUT_PATH) == expected_files
        if OUTPUT_PATH.is_file():
            OUTPUT_PATH.unlink()
        else:
            shutil.rmtree(OUTPUT_PATH)
        for temporary_path in Path().glob(".draft-*"):
            temporary_path.unlink()


@pytest.mark.parametrize("options", [{"seed": 1, "force": True}, {"labels": "parameters"}], ids=str)
def test_updating_dataset_resumes_from_every_intermediate_state(tmp_path, monkeypatch, options):
    directory = tmp_path / "dataset"
    snapshots = []

    def render_dataset(path, **options):
        casebench.render_smpl(path, identities=2, views=2, poses=2, size=(16, 32), workers=1, **options)
        return read_directory_contents(path)

    def wrap_with_snapshot(method):
        def snapshot_and_call(*args, **kwargs):
            snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
            return method(*args, **kwargs)

        return snapshot_and_call

    old_files = render_dataset(directory)
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(Path, name, wrap_with_snapshot(getattr(Path, name)))
        new_files = render_dataset(directory, **options)
    assert len(snapshots) > len(old_files)
    for snapshot in snapshots:
        assert_complete_or_unloadable(snapshot, old_files, new_files)
        assert render_dataset(snapshot, **options) == new_files


@parametrize_commands
def test_full_disk_is_reported_and_command_resumes(command, args, expected_files, run_cli):
    size_limit = max(map(len, expected_files.values())) - 1
    process = start_cli(*args, OUTPUT_PATH, prefix=["prlimit", f"--fsize={size_limit}"])
    assert "has free space" in wait_for_error(process)
    assert not any(Path().rglob(".draft*"))
    with pytest.raises(casebench.CasebenchError):
        casebench.load_dataset(OUTPUT_PATH / DATASET_SUBDIRECTORIES.get(command, ""))
    assert run_cli(*args, OUTPUT_PATH).exit_code == 0
    assert read_output(OUTPUT_PATH) == expected_files


@parametrize_commands
def test_read_only_directory_is_reported(command, args, run_cli):
    Path("read-only").mkdir(0o555)
    stderr = wait_for_error(start_cli(*args, "read-only/out", prefix=UNPRIVILEGED_PREFIX))
    assert "read-only" in stderr
    assert "Permission denied" in stderr
    assert not any(Path("read-only").iterdir())


@parametrize_commands
def test_concurrent_runs_write_one_complete_output(command, args, expected_files):
    (first_status, _), (second_status, second_stderr) = run_twice_concurrently(*args, OUTPUT_PATH)
    assert first_status == 0
    assert read_output(OUTPUT_PATH) == expected_files
    expected_message = "Another run" if command in DATASET_SUBDIRECTORIES else "exists"
    assert second_status == 0 or expected_message in second_stderr


@pytest.mark.parametrize(
    "name", ["a b/é 数据 بيانات", "~", "[a]*?{b}/%41#'\"", "s3:/x\\y", os.fsdecode(b"caf\xe9")]
)
def test_commands_accept_special_characters_in_paths(name, run_cli):
    render_args = ("render-smpl", "--identities", 4, "--views", 2, "--poses", 2, "--size", "64x128")
    dataset_path = f"{name}/dataset"
    for seed in (1, 0):
        assert run_cli(*render_args, "--seed", seed, "--force", "--out", dataset_path).exit_code == 0
    image_path = min(Path(dataset_path, "query").iterdir())
    for args in (
        (
            "make-divmarket",
            "--market",
            dataset_path,
            "--identities",
            2,
            "--images",
            4,
            "--out",
            f"{name}/div",
        ),
        ("make-grey", "--dataset", dataset_path, "--grey", "query", "--out", f"{name}/grey"),
        ("embed", "hog", "--dataset", dataset_path, "--out", f"{name}/hog.csv"),
        ("evaluate", f"{name}/hog.csv", "--dataset", dataset_path, "--report", f"{name}/page.html"),
        ("benchmark", "--dataset", dataset_path, "--method", "hog", "--out", f"{name}/results"),
        ("export-blind", "--dataset", dataset_path, "--out", f"{name}/blind"),
        ("show", f"{name}/blind-key.json"),
        ("export-mesh", image_path, "--out", f"{name}/mesh.glb"),
        (*render_args, "--backgrounds", f"{name}/div/query", "--out", f"{name}/with-backgrounds"),
    ):
        result = run_cli(*args)
        assert result.exit_code == 0, result.stderr


def test_jit_and_pool_work_in_read_only_install_without_home_or_fork(tmp_path):
    """A small kernel substitutes for the renderer's, which are slow to compile."""
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    (site_directory / "sitecustomize.py").write_text("import os\ndel os.fork\n")
    (site_directory / "kernels.py").write_text(
        f"from {jit_kernel.__module__} import {jit_kernel.__name__} as jit\n@jit\ndef double(x): return 2 * "
        "x\n"
    )
    site_directory.chmod(0o555)
    code = (
        f"import kernels; from {open_pool.__module__} import open_pool\n"
        "with open_pool('kernels', 4, 1, workers=2) as pool:\n"
        f"    print(*pool.{Pool.map.__name__}(pool.{Pool.wrap_function.__name__}(kernels.double), range(4)))"
    )
    python_path = os.pathsep.join([str(site_directory), *sys.path])
    environment = os.environ | {"PYTHONPATH": python_path, "NUMBA_CACHE_DIR": ""}
    for home in (site_directory, tmp_path / "home"):
        environment |= {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
        output = subprocess.check_output(
            [*UNPRIVILEGED_PREFIX, sys.executable, "-c", code], env=environment, text=True
        )
        assert output.split() == ["0", "2", "4", "6"]
        assert any(home.rglob("*.nbi")) == (home != site_directory)
