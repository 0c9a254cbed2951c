"""A run is never scored on an identity that it, or a run that it started from, trained on."""

import json
import shutil
from dataclasses import replace

import polars as pl
import pytest
from helpers.training import TINY_MODEL_OPTIONS

pytest.importorskip("timm", reason='needs pip install ".[torch]"')


import casebench
from casebench import CasebenchError, load_dataset
from casebench.methods.lineage import check_test_identities_unseen

OVERLAP_MESSAGE = r"was trained on \d+ of the test identities"


def write_dataset_csv(path, root, images):
    images.select("split", "identity", "camera", path=f"{root}/" + pl.col("path")).write_csv(path)
    return path


@pytest.fixture(scope="module")
def leaked_run(dataset_directory, tmp_path_factory):
    """A run that trained on the gallery images of the rendered dataset, under other labels."""
    directory = tmp_path_factory.mktemp("leaked")
    images = load_dataset(dataset_directory).gallery.with_columns(
        split=pl.lit("train"), identity=pl.col("identity") + 100
    )
    csv_path = write_dataset_csv(directory / "train.csv", dataset_directory, images)
    return casebench.train("bot", csv_path, directory / "run", steps=1, **TINY_MODEL_OPTIONS).folder


def test_check_accepts_run_on_its_own_test_split(dataset_directory, run_directory):
    check_test_identities_unseen(run_directory, load_dataset(dataset_directory))


def test_embed_rejects_run_trained_on_test_identities(dataset_directory, leaked_run, tmp_path):
    with pytest.raises(CasebenchError, match="was trained on 4 of the test identities"):
        casebench.embed(leaked_run, dataset_directory, tmp_path / "out.npz")
    assert not (tmp_path / "out.npz").exists()


def test_check_rejects_copy_of_trained_images(dataset_directory, leaked_run, tmp_path):
    dataset = load_dataset(shutil.copytree(dataset_directory, tmp_path / "copy"))
    with pytest.raises(CasebenchError, match=OVERLAP_MESSAGE):
        check_test_identities_unseen(leaked_run, dataset)


def test_check_rejects_grey_copy_of_trained_images(dataset_directory, leaked_run, tmp_path):
    casebench.make_grey(dataset_directory, tmp_path / "grey", "both")
    with pytest.raises(CasebenchError, match=OVERLAP_MESSAGE):
        check_test_identities_unseen(leaked_run, load_dataset(tmp_path / "grey"))


def test_check_rejects_div_market_made_from_trained_images(
    dataset_directory, run_directory, leaked_run, tmp_path
):
    casebench.make_divmarket(dataset_directory, tmp_path / "div", identities=2, workers=1)
    dataset = load_dataset(tmp_path / "div")
    check_test_identities_unseen(run_directory, dataset)
    with pytest.raises(CasebenchError, match=OVERLAP_MESSAGE):
        check_test_identities_unseen(leaked_run, dataset)


def test_check_rejects_descendant_and_its_copied_weights_file(dataset_directory, leaked_run, tmp_path):
    child = casebench.train(
        "bot", dataset_directory, tmp_path / "child", steps=1, **TINY_MODEL_OPTIONS | {"weights": leaked_run}
    )
    grandchild = casebench.train(
        "pcb", dataset_directory, tmp_path / "next", steps=1, **TINY_MODEL_OPTIONS | {"weights": child.folder}
    )
    lineage = json.loads((grandchild.folder / "run.json").read_text())["lineage"]
    assert [ancestor["dataset"]["name"] for ancestor in lineage] == ["smpl-reid", "train"]
    weights_copy = shutil.copy(grandchild.folder / "weights.safetensors", tmp_path / "copy.safetensors")
    shutil.rmtree(child.folder)
    for weights in (grandchild.folder, weights_copy):
        with pytest.raises(CasebenchError, match=OVERLAP_MESSAGE):
            check_test_identities_unseen(weights, load_dataset(dataset_directory))


def test_train_rejects_dataset_object_split_by_image(dataset_directory, tmp_path):
    dataset = load_dataset(dataset_directory)
    is_moved = (pl.col("split") == "gallery") & (pl.col("camera") == 1)
    images = dataset.images.with_columns(split=pl.when(is_moved).then(pl.lit("train")).otherwise("split"))
    with pytest.raises(CasebenchError, match="in both the training and the test splits"):
        casebench.train("bot", replace(dataset, images=images), tmp_path, steps=1, **TINY_MODEL_OPTIONS)
