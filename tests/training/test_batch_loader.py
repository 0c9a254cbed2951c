"""The training split and the batch sampler."""

import numpy as np
import polars as pl
import pytest
from helpers.training import TINY_MODEL_OPTIONS, write_sysu

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

from PIL import Image

from casebench import CasebenchError, load_dataset
from casebench.methods.batch import BatchSpec
from casebench.training.batch_loader import BatchLoader
from casebench.training.config_resolution import resolve_train_config
from casebench.training.split import build_training_split

SETTINGS = resolve_train_config("casenet", "quick", **TINY_MODEL_OPTIONS)


@pytest.mark.parametrize("seed", range(5))
def test_loader_pairs_distinct_images_of_one_outfit_across_cameras(tmp_path, seed):
    rng = np.random.default_rng(seed)
    identities, cameras, outfits = rng.integers([4, 3, 3], size=(30, 3)).T
    lines = ["path,split,identity,camera,outfit"]
    for row in range(30):
        Image.new("RGB", (8, 16), (row, 0, 0)).save(tmp_path / f"{row}.png")  # the red level is the row
        lines.append(f"{row}.png,train,p{identities[row]},{cameras[row]},{outfits[row]}")
    (tmp_path / "dataset.csv").write_text("\n".join(lines))
    split = build_training_split(load_dataset(tmp_path / "dataset.csv"))
    loader = BatchLoader(split, SETTINGS, BatchSpec(same_outfit_pairs=True))
    for batch_seed in range(20):
        batch = loader.sample_batch(batch_seed)
        rows = batch.images[:, 0, 0, 0].numpy()
        assert np.unique(batch.identities, return_counts=True)[1].tolist() == [4, 4, 4]
        assert (cameras[rows] == batch.cameras.numpy()).all()
        assert (identities[rows] == batch.identities.numpy()).all()
        assert (identities[rows] == identities[rows[batch.positive_indices]]).all()
        assert (outfits[rows] == outfits[rows[batch.positive_indices]]).all()
        for anchor, positive in rows.reshape(-1, 4)[:, :2]:
            is_candidate = (identities == identities[anchor]) & (outfits == outfits[anchor])
            assert (positive != anchor) == (is_candidate.sum() > 1)
            assert (cameras[positive] != cameras[anchor]) == (len(set(cameras[is_candidate])) > 1)


@pytest.fixture
def sample_sysu_batch(tmp_path):
    split = build_training_split(load_dataset(write_sysu(tmp_path)))
    assert split.identity_count == 4  # the train and val splits
    settings = resolve_train_config("casenet", "quick", **TINY_MODEL_OPTIONS | {"identities_per_batch": 4})
    return lambda needs: BatchLoader(split, settings, needs).sample_batch(0)


def test_loader_with_infrared_branch_separates_infrared_images(sample_sysu_batch):
    batch = sample_sysu_batch(BatchSpec(infrared_branch=True))
    infrared_pixels = batch.infrared[:, :, 9, 9].numpy()
    assert (batch.images[:, 2, 9, 9] > 250).all()
    assert np.ptp(infrared_pixels, axis=1).max() == 0
    assert infrared_pixels[:, 0] == pytest.approx(
        30 * (batch.identities[batch.infrared_rows].numpy() + 1), abs=1
    )
    assert len(infrared_pixels) == 6  # half of each identity's rows; one identity has no infrared images
    assert sorted([*batch.infrared_rows.tolist(), *batch.colour_rows.tolist()]) == list(range(16))


def test_loader_without_infrared_branch_mixes_infrared_and_colour_images(sample_sysu_batch):
    batch = sample_sysu_batch(BatchSpec())
    assert len(batch.infrared) == 0
    assert (batch.images[:, 2, 9, 9] < 250).any()


def test_loader_with_two_instances_per_identity_keeps_batch_size(dataset_directory):
    loader = BatchLoader(
        build_training_split(load_dataset(dataset_directory)), SETTINGS, BatchSpec(two_per_identity=True)
    )
    batch = loader.sample_batch(0)
    assert batch.identities.bincount().tolist() == [2] * 6
    assert batch.identities.equal(batch.identities[batch.positive_indices])


def test_training_split_excludes_held_out_identities(dataset_directory):
    dataset = load_dataset(dataset_directory)
    split = build_training_split(dataset, hold_out=2)
    training_rows = dataset.images.filter(pl.col("path").is_in(split.images["path"].implode()))
    assert set(training_rows["split"]) == {"train"}
    assert training_rows["identity"].n_unique() == split.identity_count == 4
    assert split.held_out["identity"].n_unique() == 2
    assert not set(split.held_out["identity"]) & {*training_rows["identity"], *dataset.queries["identity"]}


def test_training_split_rejects_holding_out_all_but_one_identity(dataset_directory):
    with pytest.raises(CasebenchError, match="Hold fewer out"):
        build_training_split(load_dataset(dataset_directory), hold_out=5)


def test_training_split_rejects_image_in_training_and_test_splits(tmp_path):
    csv_path = tmp_path / "dataset.csv"
    csv_path.write_text("path,split,identity\na.jpg,train,1\nb.jpg,train,2\nb.jpg,gallery,2\n")
    with pytest.raises(CasebenchError, match=r"b\.jpg' is both a training and a test image"):
        build_training_split(load_dataset(csv_path))
