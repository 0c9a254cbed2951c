"""Tests of `embed` that need no PyTorch."""

import shutil

import numpy as np
import polars as pl
import pytest

import casebench


@pytest.mark.parametrize(
    "args",
    [
        ("--size", "64x128"),
        ("--range", "0-1"),
        ("--resize", "bicubic"),
        ("--device", "cuda"),
        ("--precision", "bf16"),
        ("--batch-size", 4),
    ],
)
def test_embed_rejects_options_that_descriptor_ignores(run_cli, dataset_directory, args):
    result = run_cli("embed", "hog", "--dataset", dataset_directory, *args)
    assert result.exit_code == 1
    assert f"hog would ignore {args[0][2:].replace('-', '_')} ({args[0]})" in result.stderr


@pytest.mark.parametrize("name", ["mine", "mine, grey query"])
def test_embed_keeps_grey_label_with_custom_name(dataset_directory, tmp_path, name):
    path = casebench.embed("histogram", dataset_directory, tmp_path / "out.npz", grey="query", name=name)
    assert np.load(path)["method"] == "mine, grey query"


@pytest.mark.parametrize("name", ["out.npy", "out.mat", "out.json"])
def test_embed_rejects_suffix_of_another_format(dataset_directory, tmp_path, name):
    with pytest.raises(casebench.CasebenchError, match=r"\.npz"):
        casebench.embed("histogram", dataset_directory, tmp_path / name)
    assert not (tmp_path / name).exists()


def test_embed_never_overwrites_dataset_files(dataset_directory, tmp_path):
    copy_directory = shutil.copytree(dataset_directory, tmp_path / "dataset")
    image_name = casebench.load_dataset(copy_directory).queries["path"][0]
    for name in ("manifest.csv", "dataset.json", image_name):
        with pytest.raises(casebench.CasebenchError):
            casebench.embed("histogram", copy_directory, copy_directory / name)
        assert (copy_directory / name).read_bytes() == (dataset_directory / name).read_bytes()


def test_embed_does_not_require_camera_column(dataset_directory, tmp_path):
    images = casebench.load_dataset(dataset_directory).images
    images.select(
        "split", "identity", path=f"{dataset_directory}/" + pl.col("path"), note=pl.lit("x")
    ).write_csv(tmp_path / "images.csv")
    assert casebench.embed("histogram", tmp_path / "images.csv", tmp_path / "out.npz").is_file()


def test_embed_does_not_suggest_evaluating_blind_test(run_cli, dataset_directory):
    casebench.export_blind(dataset_directory, "blind", "key.json")
    result = run_cli("embed", "histogram", "--dataset", "blind")
    assert "Send it to the organiser" in result.stdout
    assert "casebench evaluate" not in result.stdout
