from dataclasses import replace

import polars as pl
import pytest
from click.testing import CliRunner

from casebench import CasebenchError, load_dataset
from casebench.cli.commands.make_validation import make_validation as make_validation_command
from casebench.datasets.contact_sheet import build_placeholder_sheet
from casebench.datasets.hold_out import select_held_out, select_training_rows
from casebench.datasets.images import encode_jpeg
from casebench.synthesis.validation_set import IMAGES_PER_IDENTITY, make_validation


@pytest.fixture(scope="module")
def dataset(dataset_directory):
    return load_dataset(dataset_directory)


def write_training_csv(dataset, path, **columns):
    """Write the training rows with string identities, and with only the other labels in `columns`."""
    select_training_rows(dataset).select(
        "split",
        path=f"{dataset.root}/" + pl.col("path"),
        identity=pl.format("person {}", "identity"),
        **columns,
    ).write_csv(path)
    return load_dataset(path)


def list_held_out_paths(dataset, hold_out):
    return set(select_training_rows(dataset).filter(select_held_out(dataset, hold_out))["path"])


def test_command_copies_real_outfits_and_prints_train_command(dataset, tmp_path):
    out = tmp_path / "my validation"
    args = [str(dataset.root), "--hold-out", "3", "--out", str(out)]
    result = CliRunner().invoke(make_validation_command, args, catch_exceptions=False)
    assert f"--dataset {dataset.root} --hold-out 3 --val-dataset '{out}'" in result.stdout
    images = load_dataset(out).images
    assert set(images["split"]) == {"query", "gallery"}
    assert set(images["source"]) == list_held_out_paths(dataset, 3)
    outfit_by_path = dict(dataset.images.select("path", "outfit").iter_rows())
    for path, source, outfit in images.select("path", "source", "outfit").iter_rows():
        assert (out / path).read_bytes() == (dataset.root / source).read_bytes()
        assert outfit == outfit_by_path[source]
    assert make_validation(dataset, out, hold_out=3).new_images == 0


@pytest.mark.parametrize("columns", [{"camera": "camera"}, {}])
def test_single_outfits_are_recoloured_differently_in_each_camera(dataset, tmp_path, columns):
    source = write_training_csv(dataset, tmp_path / "train.csv", **columns)
    summary = make_validation(source, tmp_path / "out", hold_out=2)
    images = load_dataset(tmp_path / "out").images
    assert summary.images == 2 * IMAGES_PER_IDENTITY
    assert set(images["source"]) <= list_held_out_paths(source, 2)
    assert set(images.filter(split="query")["source"]).isdisjoint(images.filter(split="gallery")["source"])
    assert images.group_by("identity", "outfit").agg(pl.col("camera").n_unique())["camera"].max() == 1
    assert "with recoloured garments" in summary.notes[-1]


@pytest.mark.parametrize(
    ("hold_out", "expected_message"),
    [(1, "--hold-out is 1"), (5, "Hold fewer out"), (2, "0 of these identities")],
)
def test_make_validation_rejects_unusable_hold_out(dataset, tmp_path, hold_out, expected_message):
    source = write_training_csv(dataset, tmp_path / "train.csv", camera=1)
    with pytest.raises(CasebenchError, match=expected_message):
        make_validation(source, tmp_path / "out", hold_out=hold_out)
    assert not (tmp_path / "out").exists()


def test_make_validation_rejects_output_inside_source(dataset):
    with pytest.raises(CasebenchError):
        make_validation(dataset, dataset.root / "validation", hold_out=2)
    assert not (dataset.root / "validation").exists()


@pytest.mark.parametrize("forbids_display", [False, True])
def test_preview_is_placeholder_if_terms_forbid_display(dataset, tmp_path, forbids_display):
    make_validation(replace(dataset, forbids_display=forbids_display), tmp_path / "out", hold_out=3)
    is_placeholder = (tmp_path / "out/preview.jpg").read_bytes() == encode_jpeg(build_placeholder_sheet())
    assert is_placeholder == forbids_display
