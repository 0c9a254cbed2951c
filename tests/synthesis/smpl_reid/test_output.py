"""Output is safe, resumable and independent of the worker count."""

import errno
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import pytest
from filelock import FileLock
from helpers.rendering import read_directory_contents
from PIL import Image

import casebench
from casebench.datasets.checksum_file import CHECKSUM_FILE

RENDER_ARGS = ("render-smpl", "--out", "dataset", "--identities", 2, "--poses", 2, "--size", "32x64")
DATASET = Path("dataset")
MANIFEST_PATH = DATASET / "manifest.csv"
TRAIN_IMAGE = "bounding_box_train/0002_c1s1_000000_00.jpg"


@pytest.fixture(params=["with checksums", "without checksums"])
def original_files(request, run_cli):
    """Render DATASET as this release does, or as those before the checksum file did."""
    assert run_cli(*RENDER_ARGS).exit_code == 0
    files = read_directory_contents(DATASET)
    if request.param == "without checksums":
        (DATASET / CHECKSUM_FILE).unlink()
    return files


def retouch_image():
    with Image.open(DATASET / TRAIN_IMAGE) as image:
        flipped_image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    flipped_image.save(DATASET / TRAIN_IMAGE)
    return TRAIN_IMAGE


def edit_manifest():
    pl.read_csv(MANIFEST_PATH).with_columns(pitch=45.0, bmi=30.0).write_csv(MANIFEST_PATH)
    return "manifest.csv"


def add_user_image(name):
    Image.new("RGB", (32, 64), "red").save(DATASET / name)
    table = pl.read_csv(MANIFEST_PATH)
    table.vstack(table.tail(1).with_columns(path=pl.lit(name))).write_csv(MANIFEST_PATH)
    return (DATASET / name).read_bytes()


def test_output_is_independent_of_worker_count(run_cli):
    for workers in (1, 3):
        result = run_cli(*RENDER_ARGS, "--out", workers, "--workers", workers, "--labels", "depth")
        assert result.exit_code == 0
    assert read_directory_contents(Path("1")) == read_directory_contents(Path("3"))
    assert {"README.md", "preview.jpg", "manifest.csv", "dataset.json"} < set(
        read_directory_contents(Path("1"))
    )
    for expected_text in ("MakeHuman", "Winter", "not comparable"):
        assert expected_text in Path("1/README.md").read_text()


def test_killed_run_resumes_to_identical_files(run_cli):
    args = ["render-smpl", "--identities", "12", "--change", "all", "--labels", "parts", "--workers", "2"]
    assert run_cli(*args, "--out", "expected").exit_code == 0
    with subprocess.Popen([sys.executable, "-m", "casebench", *args, "--out", DATASET]) as process:
        while process.poll() is None and not any(DATASET.glob("query/*.jpg")):
            time.sleep(0.002)
        process.kill()
    assert not json.loads((DATASET / "dataset.json").read_text())["finished"]
    with pytest.raises(casebench.CasebenchError, match="finished"):
        casebench.load_dataset(DATASET)
    assert run_cli(*args, "--out", DATASET).exit_code == 0
    assert read_directory_contents(DATASET) == read_directory_contents(Path("expected"))


def test_rerun_restores_deleted_and_empty_files(run_cli):
    args = (*RENDER_ARGS, "--labels", "keypoints", "--change", "all")
    run_cli(*args)
    expected_files = read_directory_contents(DATASET)
    names = sorted(name for name in expected_files if "/" in name)
    for name in names[::10]:
        (DATASET / name).unlink()
    for name in names[5::10]:
        (DATASET / name).write_bytes(b"")
    assert "were there already" in run_cli(*args).stdout
    assert read_directory_contents(DATASET) == expected_files


def test_full_disk_reports_error_and_run_resumes(run_cli, monkeypatch):
    run_cli(*RENDER_ARGS, "--out", "expected")
    original_replace = Path.replace
    remaining_writes = iter(range(15))

    def replace_until_full(source_directory, destination):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_replace(source_directory, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_full)
        result = run_cli(*RENDER_ARGS)
    assert result.exit_code == 1
    assert "No space left" in result.stderr
    assert "again" in result.stderr
    assert not any(DATASET.rglob(".draft*"))
    run_cli(*RENDER_ARGS)
    assert read_directory_contents(DATASET) == read_directory_contents(Path("expected"))


def test_different_config_requires_force_which_preserves_user_files(run_cli):
    run_cli(*RENDER_ARGS, "--labels", "parts")
    user_files = dict.fromkeys(["notes.txt", "query/user.jpg", "labels/parts/query/user.png"], b"user data")
    for name, content in user_files.items():
        (DATASET / name).write_bytes(content)
    files_before = read_directory_contents(DATASET)
    result = run_cli(*RENDER_ARGS, "--seed", 1)
    assert result.exit_code == 1
    assert "seed is 0, not 1" in result.stderr
    assert "--force" in result.stderr
    assert read_directory_contents(DATASET) == files_before

    assert run_cli(*RENDER_ARGS, "--seed", 1, "--force").exit_code == 0
    run_cli(*RENDER_ARGS, "--seed", 1, "--out", "expected")
    assert read_directory_contents(DATASET) == read_directory_contents(Path("expected")) | user_files


def test_rerun_accepts_unmodified_dataset(run_cli, original_files):
    assert "(24 were there already)" in run_cli(*RENDER_ARGS).stdout
    assert read_directory_contents(DATASET) == original_files


@pytest.mark.parametrize("modify_dataset", [retouch_image, edit_manifest])
def test_rerun_rejects_modified_dataset_and_changes_nothing(run_cli, original_files, modify_dataset):
    modified_name = modify_dataset()
    files_before = read_directory_contents(DATASET)
    for args in (RENDER_ARGS, (*RENDER_ARGS, "--labels", "parts")):
        result = run_cli(*args)
        assert result.exit_code == 1
        assert f"modified: the contents of {modified_name}" in result.stderr
        assert read_directory_contents(DATASET) == files_before


@pytest.mark.parametrize("modify_dataset", [retouch_image, edit_manifest])
def test_force_backs_up_and_regenerates_modified_file(run_cli, original_files, modify_dataset):
    modified_name = modify_dataset()
    modified_content = (DATASET / modified_name).read_bytes()
    assert "backup-1" in run_cli(*RENDER_ARGS, "--force").stderr
    assert read_directory_contents(DATASET) == original_files | {
        f"backup-1/{modified_name}": modified_content
    }


def test_force_with_different_config_loses_no_user_data(run_cli, original_files):
    user_image = add_user_image("bounding_box_train/user.jpg")
    retouch_image()
    (DATASET / "README.md").write_text("user notes")
    files_before = read_directory_contents(DATASET)
    assert run_cli(*RENDER_ARGS, "--seed", 1, "--force").exit_code == 0
    for name in (TRAIN_IMAGE, "README.md", "manifest.csv"):
        assert (DATASET / "backup-1" / name).read_bytes() == files_before[name]
    shutil.rmtree(DATASET / "backup-1")
    run_cli(*RENDER_ARGS, "--seed", 1, "--out", "expected")
    assert read_directory_contents(DATASET) == read_directory_contents(Path("expected")) | {
        "bounding_box_train/user.jpg": user_image
    }


def test_force_leaves_user_image_with_market_style_name_in_place(run_cli):
    run_cli(*RENDER_ARGS)
    name = "bounding_box_train/0002_c1s1_000099_00.jpg"
    user_image = add_user_image(name)
    assert run_cli(*RENDER_ARGS, "--seed", 1, "--force").exit_code == 0
    assert (DATASET / name).read_bytes() == user_image


def test_force_backs_up_user_file_whose_name_the_new_dataset_needs(run_cli):
    run_cli(*RENDER_ARGS)
    name = "bounding_box_train/0002_c1s1_000002_00.jpg"
    (DATASET / name).write_bytes(b"user data")
    assert run_cli(*RENDER_ARGS, "--poses", 3, "--force").exit_code == 0
    run_cli(*RENDER_ARGS, "--poses", 3, "--out", "expected")
    assert read_directory_contents(DATASET) == read_directory_contents(Path("expected")) | {
        f"backup-1/{name}": b"user data"
    }


def test_force_replaces_image_that_manifest_no_longer_lists(run_cli, original_files):
    MANIFEST_PATH.write_text("".join(MANIFEST_PATH.read_text().splitlines(keepends=True)[:-1]))
    assert run_cli(*RENDER_ARGS, "--seed", 1, "--force").exit_code == 0
    shutil.rmtree(DATASET / "backup-1")
    run_cli(*RENDER_ARGS, "--seed", 1, "--out", "expected")
    assert read_directory_contents(DATASET) == read_directory_contents(Path("expected"))


def test_force_touches_nothing_outside_dataset(run_cli, original_files):
    user_file = Path("user.jpg")
    user_file.write_text("user data")
    with MANIFEST_PATH.open("a") as manifest:
        manifest.write(f"../user.jpg\nquery/../../user.jpg\n{user_file.resolve()}\n")
    assert run_cli(*RENDER_ARGS, "--seed", 1, "--force").exit_code == 0
    assert user_file.read_text() == "user data"


def test_labels_are_added_in_place_and_kept(run_cli, original_files):
    image_inode = (DATASET / TRAIN_IMAGE).stat().st_ino
    for args in (["--labels", "keypoints"], ["--labels", "depth"], []):
        assert run_cli(*RENDER_ARGS, *args).exit_code == 0
    run_cli(*RENDER_ARGS, "--labels", "keypoints,depth", "--out", "expected")
    assert read_directory_contents(DATASET) == read_directory_contents(Path("expected"))
    assert (DATASET / TRAIN_IMAGE).stat().st_ino == image_inode


def test_adding_labels_preserves_edited_data_card(run_cli, original_files):
    (DATASET / "README.md").write_text("user notes")
    assert run_cli(*RENDER_ARGS, "--labels", "keypoints").exit_code == 0
    assert (DATASET / "README.md").read_text() == "user notes"


@pytest.mark.parametrize("backgrounds", ["dataset/query", "links"])
def test_force_rejects_backgrounds_inside_output_directory(run_cli, backgrounds):
    run_cli(*RENDER_ARGS)
    Path("links").mkdir()
    Path("links/background.jpg").symlink_to((DATASET / TRAIN_IMAGE).resolve())
    files_before = read_directory_contents(DATASET)
    result = run_cli(*RENDER_ARGS, "--backgrounds", backgrounds, "--force")
    assert "overlaps the input" in result.stderr
    assert read_directory_contents(DATASET) == files_before


def test_longer_side_of_size_is_height(run_cli):
    run_cli(*RENDER_ARGS, "--size", "64x32")
    casebench.render_smpl("from-python", identities=2, poses=2, size=(64, 32))
    assert read_directory_contents(DATASET) == read_directory_contents(Path("from-python"))
    with Image.open(DATASET / TRAIN_IMAGE) as image:
        assert image.size == (32, 64)


@pytest.mark.parametrize("size", [128, "64x128", (64,), (64, None), (64.5, 128)])
def test_render_smpl_rejects_malformed_size(tmp_path, size):
    with pytest.raises(casebench.CasebenchError, match="size must be a width and a height"):
        casebench.render_smpl(tmp_path, size=size)


@pytest.mark.parametrize(
    ("out", "expected_message"),
    [(MANIFEST_PATH, "overlaps the input"), (DATASET / TRAIN_IMAGE, "overlaps the input"), ("a.obj", "GLB")],
)
def test_export_mesh_rejects_invalid_output_despite_force(run_cli, out, expected_message):
    run_cli(*RENDER_ARGS)
    files_before = read_directory_contents(Path())
    assert expected_message in run_cli("export-mesh", DATASET / TRAIN_IMAGE, "--out", out, "--force").stderr
    assert read_directory_contents(Path()) == files_before


def test_export_mesh_rejects_edited_manifest_row(run_cli):
    run_cli(*RENDER_ARGS)
    edit_manifest()
    with pytest.raises(casebench.CasebenchError, match=r"has been edited.*bmi is 30"):
        casebench.export_mesh(DATASET / TRAIN_IMAGE)


@pytest.mark.parametrize("name", ["README.md", "dataset.json", "query/0001_c1s1_000001_00.jpg"])
def test_force_rejects_directory_not_created_by_casebench(run_cli, name):
    (DATASET / name).parent.mkdir(parents=True)
    (DATASET / name).write_text("{}")
    result = run_cli(*RENDER_ARGS, "--force")
    assert result.exit_code == 1
    assert "casebench did not" in result.stderr
    assert read_directory_contents(DATASET) == {name: b"{}"}


def test_locked_output_directory_is_rejected(run_cli):
    DATASET.mkdir()
    with FileLock(DATASET / ".casebench.lock"):
        result = run_cli(*RENDER_ARGS)
    assert result.exit_code == 1
    assert "Another run" in result.stderr


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ("--identities 1", "--identities is 1"),
        ("--identities 10 --train-identities 10", "does not split"),
        ("--identities 99999 --poses 200", "the limits are"),
        ("--views 1", "from 2 to 72"),
        ("--poses 1", "--poses is 1"),
        ("--seed -1", "--seed is -1"),
        ("--size 128", "WIDTHxHEIGHT"),
        ("--size 9000x256", "height in --size"),
        ("--change hats", "hats"),
        ("--labels parts,masks", "'masks'"),
        ("--train-outfits 61", "from 1 to 60"),
        ("--workers 0", "--workers is 0"),
        ("--backgrounds missing", "not a directory"),
    ],
)
def test_invalid_option_is_reported_and_writes_nothing(run_cli, args, expected_message):
    result = run_cli("render-smpl", *args.split())
    assert result.exit_code != 0
    assert expected_message in result.stderr
    assert not any(Path().iterdir())
