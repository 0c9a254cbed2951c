"""The grey settings. Nothing here needs PyTorch."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.training import read_submission, write_sysu
from PIL import Image

import casebench
from casebench.core.files import compute_checksum
from casebench.datasets.images import read_image

GREY_DIRECTORIES = {
    "query": {"query"},
    "gallery": {"bounding_box_test"},
    "both": {"query", "bounding_box_test"},
}
LUMA_WEIGHTS = [0.299, 0.587, 0.114]


@pytest.fixture
def source_directory(dataset_directory, tmp_path):
    return shutil.copytree(dataset_directory, tmp_path / "source")


@pytest.mark.parametrize("setting", GREY_DIRECTORIES)
def test_embed_converts_only_selected_splits_to_grey(dataset_directory, tmp_path, setting):
    colour = read_submission(casebench.embed("histogram", dataset_directory, tmp_path / "a.npz"))
    grey = read_submission(casebench.embed("histogram", dataset_directory, tmp_path / "b.npz", grey=setting))
    assert set(colour) == set(grey)
    for name in colour:
        assert (colour[name] != grey[name]).any() == (name.split("/")[0] in GREY_DIRECTORIES[setting])
    assert casebench.evaluate(tmp_path / "b.npz", dataset_directory)[0].method.startswith(
        "colour histogram, grey"
    )


@pytest.mark.parametrize("is_generated", [True, False])
def test_make_grey_writes_three_copies_with_source_labels(run_cli, source_directory, is_generated):
    if not is_generated:
        for name in ("dataset.json", "manifest.csv"):
            (source_directory / name).unlink()
        junk_path = source_directory / "bounding_box_test/-1_c1s1_000001_00.jpg.jpg"
        shutil.copy(min(source_directory.glob("query/*")), junk_path)
    assert run_cli("make-grey", "--dataset", source_directory).exit_code == 0
    source = casebench.load_dataset(source_directory)
    columns = ["path", "split", *source.labels]
    for setting, directories in GREY_DIRECTORIES.items():
        copy = casebench.load_dataset(f"data/grey/{setting}")
        assert copy.fingerprint != source.fingerprint
        assert f"grey {setting.replace('both', 'query and')}" in copy.edition
        assert (copy.grey, copy.changes_clothes) == (setting, source.changes_clothes)
        assert copy.images.select(columns).equals(source.images.select(columns))
        for path, source_checksum in copy.images.select("path", "source_checksum").rows():
            assert source_checksum == f"sha256:{compute_checksum(source.root / path):016x}"
            expected = read_image(source.root / path)
            actual = read_image(copy.root / path)
            if path.split("/")[0] in directories:
                assert np.abs(actual - (expected @ LUMA_WEIGHTS)[..., None]).max() < 2
            else:
                assert (actual == expected).all()
    assert casebench.make_grey(source_directory, "data/grey/query", "query").new_images == 0


@pytest.mark.parametrize("out", [".", "query/new", ".."])
def test_make_grey_rejects_output_that_overlaps_source(source_directory, out):
    with pytest.raises(casebench.CasebenchError, match="overlaps the input"):
        casebench.make_grey(source_directory, source_directory / out, "query", force=True)


def test_make_grey_detects_swapped_source_images(source_directory, tmp_path):
    casebench.make_grey(source_directory, tmp_path / "grey", "query")
    first, second = sorted(source_directory.glob("bounding_box_test/*"))[:2]
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)
    with pytest.raises(casebench.CasebenchError, match="--force"):
        casebench.make_grey(source_directory, tmp_path / "grey", "query")
    casebench.make_grey(source_directory, tmp_path / "grey", "query", force=True)
    assert (tmp_path / "grey/bounding_box_test" / second.name).read_bytes() == content


def test_make_grey_detects_edited_training_labels(source_directory, tmp_path):
    casebench.make_grey(source_directory, tmp_path / "grey", "query")
    manifest = pl.read_csv(source_directory / "manifest.csv")
    identity = pl.col("identity") + 100 * (pl.col("split") == "train")
    manifest.with_columns(identity).write_csv(source_directory / "manifest.csv")
    with pytest.raises(casebench.CasebenchError, match="--force"):
        casebench.make_grey(source_directory, tmp_path / "grey", "query")
    casebench.make_grey(source_directory, tmp_path / "grey", "query", force=True)
    assert casebench.load_dataset(tmp_path / "grey").images.filter(split="train")["identity"].min() > 100


@pytest.mark.parametrize(
    ("suffix", "mode"), [("png", "RGBA"), ("tiff", "RGBA"), ("webp", "RGBA"), ("bmp", "RGB")]
)
def test_make_grey_keeps_format_alpha_and_declaration(tmp_path, suffix, mode):
    pixels = np.array([[[255, 0, 0, 255], [0, 255, 0, 0]]], np.uint8)[..., : len(mode)]
    for directory in ("query", "bounding_box_test", "bounding_box_train"):
        (tmp_path / "source" / directory).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / "source" / directory / f"1_c1.{suffix}", lossless=True)
    (tmp_path / "source/casebench.toml").write_text("restarts_identities = true")
    casebench.make_grey(tmp_path / "source", tmp_path / "grey", "query")
    assert casebench.load_dataset(tmp_path / "grey").restarts_identities
    with Image.open(tmp_path / f"grey/query/1_c1.{suffix}") as image:
        assert (image.format, image.mode) == (suffix.upper(), mode)
        assert image.getpixel((0, 0))[:3] == (76, 76, 76)
        assert image.getpixel((1, 0)) == ((0, 0, 0, 0) if mode == "RGBA" else (150, 150, 150))


def test_make_grey_rejects_layout_without_market_directories(run_cli):
    result = run_cli("make-grey", "--dataset", write_sysu(Path("sysu")))
    assert result.exit_code == 1
    assert "embed --grey" in result.stderr


def test_embed_histogram_does_not_import_torch(dataset_directory, tmp_path):
    code = (
        "import sys, casebench; casebench.embed('histogram', *sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, dataset_directory, tmp_path / "s.csv"]).returncode == 0


def test_grey_copy_of_video_dataset_ranks_tracklets(source_directory, tmp_path):
    manifest_path = source_directory / "manifest.csv"
    tracklet = pl.struct("split", "identity", "camera").rank("dense")
    manifest = pl.read_csv(manifest_path).with_columns(tracklet=tracklet)
    manifest.with_columns(frame=pl.int_range(pl.len()).over("tracklet")).write_csv(manifest_path)
    source = casebench.load_dataset(source_directory)
    casebench.make_grey(source, tmp_path / "grey", "both")
    copy = casebench.load_dataset(tmp_path / "grey")
    assert copy.ranks_tracklets
    assert copy.images["tracklet"].equals(source.images["tracklet"])
