"""`export_dataset`, and reading an export back."""

import json
import shutil
import tarfile
from dataclasses import fields, replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.rendering import read_directory_contents
from helpers.report import write_dataset, write_random_submission
from helpers.subprocesses import requires_linux, start_cli, wait_for_error
from PIL import Image

import casebench
from casebench import CasebenchError
from casebench.datasets.exports import plan
from casebench.datasets.exports.constants import EXPORT_FORMATS, EXPORT_METADATA_FILE
from casebench.datasets.exports.metadata import ShardEntry
from casebench.datasets.exports.terms import MARKET_NAME, TRAINING_CHECKSUMS_ASSET

parametrize_formats = pytest.mark.parametrize("export_format", EXPORT_FORMATS)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A rendered dataset with label files, one of which a row lacks."""
    dataset = write_dataset(tmp_path_factory.mktemp("source"), "smpl-reid", "built in: all")
    stems = [f"labels/{index}" for index in range(len(dataset.images))]
    (dataset.root / "labels").mkdir()
    for index, stem in enumerate(stems):
        Image.fromarray(np.full((4, 2), 1000 + index, np.uint16)).save(dataset.root / f"{stem}.png")
        (dataset.root / f"{stem}.json").write_text(json.dumps({"index": index}))
    dataset.images.with_columns(
        depth_path=pl.Series([None, *(f"{stem}.png" for stem in stems[1:])]),
        keypoints_path=pl.Series([f"{stem}.json" for stem in stems]),
    ).write_csv(dataset.root / "manifest.csv")
    return casebench.load_dataset(dataset.root)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(plan, "ROW_OVERHEAD_BYTES", 10**7)


def write_csv_dataset(source, **columns):
    """Copy the images of `source` out of it, and list them by absolute path."""
    for split in ("query", "gallery"):
        shutil.copytree(source.root / split, Path("private", f"{split}-images"), dirs_exist_ok=True)
    images = source.images.select("path", "split", "identity", "camera")
    images.with_columns(
        path=f"{Path.cwd()}/private/" + pl.col("path").str.replace("/", "-images/"), **columns
    ).write_csv("mine.csv")
    return casebench.load_dataset("mine.csv")


def edit_metadata(**changes):
    path = Path("out", EXPORT_METADATA_FILE)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@parametrize_formats
@pytest.mark.usefixtures("small_shards")
def test_export_reads_back_with_same_rows_files_and_scores(source, export_format, run_cli):
    result = run_cli("export-dataset", source.root, "--format", export_format)
    assert "54 images in 6 shards" in result.stdout
    copy = casebench.load_dataset(f"smpl-reid-{export_format}")
    assert copy.images.equals(source.images)
    for field in fields(source):
        if field.name not in ("root", "images", "metadata_paths"):
            assert getattr(copy, field.name) == getattr(source, field.name)
    for path in source.images.select(pl.col("^.*path$")).unpivot()["value"].drop_nulls():
        assert (copy.root / path).read_bytes() == (source.root / path).read_bytes()
    submission = write_random_submission(Path("a.npz"), source)
    [expected], [actual] = (casebench.evaluate(submission, dataset) for dataset in (source, copy.location))
    assert actual.to_dict() == expected.to_dict()


def test_parquet_has_image_structs_and_card_declares_every_split_and_column(source):
    yaml = pytest.importorskip("yaml")
    casebench.export_dataset(source, "out")
    header = yaml.safe_load(Path("out/README.md").read_text().split("---\n")[1])
    features = {feature["name"]: feature["dtype"] for feature in header["dataset_info"]["features"]}
    assert features["image"] == features["depth"] == "image"
    counts = {split["name"]: split["num_examples"] for split in header["dataset_info"]["splits"]}
    assert counts == {"query": 18, "gallery": 36}
    for entry in header["configs"][0]["data_files"]:
        frame = pl.read_parquet(f"out/{entry['path']}")
        assert frame.columns == list(features)
        assert len(frame) == counts[entry["split"]]
        assert frame["image"][0]["bytes"] == (source.root / frame["path"][0]).read_bytes()
    assert source.fingerprint in Path("out/README.md").read_text()


def test_tar_members_of_one_sample_share_dotless_key(source):
    casebench.export_dataset(source, "out", "webdataset")
    with tarfile.open("out/data/gallery-00000.tar") as archive:
        names = archive.getnames()[:4]
    assert names == [f"000000001.{name}" for name in ("jpg", "depth.png", "keypoints.json", "json")]


@parametrize_formats
def test_own_dataset_needs_licence_and_loses_absolute_paths(source, export_format):
    dataset = write_csv_dataset(source, note=pl.lit('é "x"'))
    with pytest.raises(CasebenchError, match="--licence"):
        casebench.export_dataset(dataset, "out", export_format)
    casebench.export_dataset(dataset, "out", export_format, licence="CC BY 4.0")
    assert 'license: "cc-by-4.0"' in Path("out/README.md").read_text()
    copy = casebench.load_dataset("out")
    assert copy.images.equals(dataset.images.with_columns(source.images["path"].str.replace("/", "-images/")))
    assert not any(b"private" in content for content in read_directory_contents(Path("out")).values())
    submission = write_random_submission(
        Path("a.npz"), replace(dataset, images=dataset.images.with_columns(outfit=0))
    )
    assert (
        casebench.evaluate(submission, "out")[0].to_dict()
        == casebench.evaluate(submission, dataset)[0].to_dict()
    )


@pytest.mark.parametrize("name", ["div-market", "Market-1501", "Market-1501-validation", "PRCC"])
def test_forbidden_dataset_and_csv_of_its_files_are_rejected(name):
    dataset = write_dataset(Path("forbidden"), name)
    dataset.images.with_columns(path="forbidden/" + pl.col("path")).write_csv("mine.csv")
    for path in ("forbidden", "mine.csv"):
        with pytest.raises(CasebenchError, match="forbid redistribution"):
            casebench.export_dataset(path, "out", licence="mit")
    assert not Path("out").exists()


def test_image_derived_from_market_is_rejected_under_any_name(source):
    with files("casebench_assets").joinpath(TRAINING_CHECKSUMS_ASSET).open("rb") as file:
        checksum = np.load(file)[MARKET_NAME].view(np.uint64)[0]
    dataset = write_csv_dataset(source, source_checksum=pl.lit(f"sha256:{checksum:016x}"))
    with pytest.raises(CasebenchError, match="those of Market-1501"):
        casebench.export_dataset(dataset, "out", licence="mit")


def test_public_licence_is_inherited_and_cannot_be_changed(source):
    dataset = replace(source, licence="CC BY 4.0")
    with pytest.raises(CasebenchError, match="licensed under"):
        casebench.export_dataset(dataset, "out", licence="mit")
    casebench.export_dataset(dataset, "out")
    assert 'license: "cc-by-4.0"' in Path("out/README.md").read_text()


def test_blind_test_is_rejected(source):
    blind = casebench.export_blind(source)
    for path in (blind.folder, blind.key):
        with pytest.raises(CasebenchError, match="blind test"):
            casebench.export_dataset(path, "out", licence="mit")


def test_corrupt_image_is_rejected_before_any_write(source):
    dataset = write_csv_dataset(source)
    Path(dataset.images["path"][3]).write_bytes(b"text")
    with pytest.raises(CasebenchError, match="cannot read the image"):
        casebench.export_dataset(dataset, "out", licence="mit")
    assert not Path("out").exists()


def test_export_never_replaces_other_files(source):
    casebench.export_dataset(source, "out")
    Path("out/README.md").write_text("edited")
    expected_files = read_directory_contents(Path("out"))
    casebench.export_dataset(source, "out")
    for arguments, expected_message in (
        (("out", "webdataset"), "never replaced"),
        (("out/data",), "did not make"),
        ((source.root / "export",), "overlaps"),
    ):
        with pytest.raises(CasebenchError, match=expected_message):
            casebench.export_dataset(source, *arguments)
    assert read_directory_contents(Path("out")) == expected_files


@parametrize_formats
def test_interrupted_export_is_unloadable_and_resumes_to_identical_files(source, export_format):
    def interrupt_after_first_shard(task, completed, total):
        if task == "Writing shards":
            raise KeyboardInterrupt

    casebench.export_dataset(source, "expected", export_format)
    with pytest.raises(KeyboardInterrupt):
        casebench.export_dataset(source, "out", export_format, progress=interrupt_after_first_shard)
    with pytest.raises(CasebenchError, match="unfinished"):
        casebench.load_dataset("out")
    [shard_path] = Path("out/data").iterdir()
    inode = shard_path.stat().st_ino
    casebench.export_dataset(source, "out", export_format)
    assert shard_path.stat().st_ino == inode
    assert read_directory_contents(Path("out")) == read_directory_contents(Path("expected"))


@requires_linux
@parametrize_formats
def test_full_disk_is_reported_and_export_resumes(source, export_format):
    casebench.export_dataset(source, "expected", export_format)
    expected_files = read_directory_contents(Path("expected"))
    prefix = ["prlimit", f"--fsize={max(map(len, expected_files.values())) - 1}"]
    process = start_cli(
        "export-dataset", source.root, "--format", export_format, "--out", "out", prefix=prefix
    )
    assert "has free space" in wait_for_error(process)
    casebench.export_dataset(source, "out", export_format)
    assert read_directory_contents(Path("out")) == expected_files


@parametrize_formats
@pytest.mark.parametrize("damage", [lambda content: content[:-1], lambda content: content[::-1]])
def test_damaged_shard_is_rejected_and_repaired(source, export_format, damage):
    casebench.export_dataset(source, "out", export_format)
    path = min(Path("out/data").iterdir())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CasebenchError, match=f"{path.name} is damaged"):
        casebench.load_dataset("out")
    assert not list(Path("cache").rglob("*.jpg"))
    casebench.export_dataset(source, "out", export_format)
    assert casebench.load_dataset("out").images.equals(source.images)


@pytest.mark.parametrize("path", ["../a.jpg", "query/../../a.jpg", "..\\a.jpg"])
def test_row_with_path_outside_dataset_is_rejected(source, path):
    casebench.export_dataset(source, "out")
    shard_path = Path("out/data/query-00000.parquet")
    pl.read_parquet(shard_path).with_columns(path=pl.lit(path)).write_parquet(shard_path)
    edit_metadata(shards={"data/query-00000.parquet": ShardEntry.from_path(shard_path).model_dump()})
    with pytest.raises(CasebenchError, match="outside the dataset"):
        casebench.load_dataset("out")


@pytest.mark.parametrize(
    "changes",
    [
        {"format_version": 2},
        {"format": "webdataset"},
        {"shards": {}},
        {"shards": {"../a": {"size": 0, "sha256": ""}}},
        {"traits": {}},
        {"traits": {"name": 1, "layout": "csv"}},
        {"columns": {}},
        {"file_columns": {"image": "identity"}},
    ],
    ids=str,
)
def test_damaged_metadata_is_rejected(source, changes):
    casebench.export_dataset(source, "out")
    edit_metadata(**changes)
    with pytest.raises(CasebenchError, match=r"damaged|Upgrade"):
        casebench.load_dataset("out")
