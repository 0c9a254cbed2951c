import pickle
import re
from collections import Counter
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import polars as pl
import pytest

pytest.importorskip("timm", reason='requires pip install ".[torch]"')

import torch
from torch.utils.data import DataLoader
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

import casebench
from casebench import CasebenchError
from casebench.recolour.regions import GARMENTS
from casebench.training.pk_sampler import PKSampler
from casebench.training.recolour_transform import RecolourGarments
from casebench.training.reid_dataset import ReidDataset
from casebench.training.split import build_training_split

LEFT_KNEE, RIGHT_KNEE = 4, 5
LEFT_THIGH, RIGHT_THIGH = 9, 10


@pytest.fixture(scope="module")
def labelled_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labelled")
    options = {"views": 2, "poses": 2, "size": (64, 128), "labels": ("parts", "depth", "keypoints")}
    casebench.render_smpl(directory, train_identities=2, test_identities=1, **options)
    return directory


def test_training_ids_are_contiguous_and_match_trainer(dataset_directory):
    dataset = ReidDataset(dataset_directory, "train", hold_out=2)
    split = build_training_split(casebench.load_dataset(dataset_directory), 2)
    items = list(dataset)
    assert [(item["path"], item["identity"]) for item in items] == split.images["path", "identity"].rows()
    assert [item["clothes_id"] for item in items] == split.outfit_ids.to_list()
    assert (dataset.identity_count, dataset.clothes_count) == (4, 8)
    assert (items[0]["image"].shape, items[0]["image"].dtype) == ((3, 96, 48), torch.uint8)


def test_query_and_gallery_share_ids_without_junk(tmp_path):
    rows = [("query", "zoe"), ("gallery", "amy"), ("gallery", "zoe"), ("gallery", "-1")]
    table = pl.DataFrame(rows, ["split", "identity"], orient="row").with_row_index("path")
    table.write_csv(tmp_path / "images.csv")
    query, gallery = (ReidDataset(tmp_path / "images.csv", split) for split in ("query", "gallery"))
    assert (query.identities.tolist(), gallery.identities.tolist()) == ([0], [1, 0])
    assert (query.cameras.tolist(), gallery.cameras.tolist()) == ([0], [1, 1])


def test_flip_after_resize_and_crop_swaps_left_and_right(labelled_directory):
    geometry = v2.Compose([v2.Resize((256, 128)), v2.Pad(4), v2.CenterCrop((250, 120))])
    item = pickle.loads(pickle.dumps(ReidDataset(labelled_directory, "train", geometry)[0]))
    item["keypoints"] = item["keypoints"].clone()
    item["keypoints_visible"][[LEFT_KNEE, RIGHT_KNEE]] = torch.tensor([True, False])
    flipped = v2.RandomHorizontalFlip(1)(item)
    assert isinstance(flipped["keypoints"], tv_tensors.KeyPoints)
    x, y = item["keypoints"][LEFT_KNEE].tolist()
    assert flipped["keypoints"][RIGHT_KNEE].tolist() == pytest.approx([119 - x, y])
    assert flipped["keypoints_visible"][[LEFT_KNEE, RIGHT_KNEE]].tolist() == [False, True]
    assert torch.equal(flipped["limbs"] == RIGHT_THIGH, (item["limbs"] == LEFT_THIGH).flip(-1))
    assert torch.equal(flipped["parts"], item["parts"].flip(-1))
    assert item["parts"][round(y), round(x)] > 0
    assert 1 < item["depth"][round(y), round(x)] < 30
    rotated = v2.RandomVerticalFlip(1)(flipped)
    assert rotated["keypoints"][LEFT_KNEE].tolist() == pytest.approx([119 - x, 249 - y])


@pytest.mark.parametrize("labels", [["parts"], []])
def test_recolouring_changes_garments_by_mask_or_parser(labelled_directory, labels):
    parts = ReidDataset(labelled_directory, "train")[0]["parts"]
    item = ReidDataset(labelled_directory, "train", labels=labels)[0]
    torch.manual_seed(0)
    is_changed = (RecolourGarments()(item)["image"] != item["image"]).any(0)
    assert is_changed[torch.isin(parts, torch.tensor(GARMENTS))].float().mean() > (0.99 if labels else 0.8)
    assert is_changed[parts == 0].float().mean() < 0.15
    assert RecolourGarments(p=0)(item)["image"] is item["image"]


def test_recolouring_agrees_between_image_types(labelled_directory):
    image = ReidDataset(labelled_directory, "train")[0]["image"].as_subclass(torch.Tensor)
    outputs = []
    for value in (image, image[None] / 255, v2.functional.to_pil_image(image)):
        torch.manual_seed(0)
        outputs.append(RecolourGarments()(value))
    assert torch.allclose(outputs[1][0] * 255, outputs[0].float(), atol=0.51)
    assert torch.equal(v2.functional.pil_to_tensor(outputs[2]), outputs[0])
    with pytest.raises(CasebenchError, match="before Normalize"):
        RecolourGarments()(image / 64 - 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_worker_collates_labels_and_runs_parser(labelled_directory, request):
    if "fork" not in torch.multiprocessing.get_all_start_methods():
        pytest.skip("requires fork")
    transform = v2.Compose([RecolourGarments(), v2.RandomHorizontalFlip()])
    dataset = ReidDataset(labelled_directory, "train", transform, labels=["limbs", "keypoints"])
    dataset = pickle.loads(pickle.dumps(dataset))
    request.addfinalizer(partial(cv2.setNumThreads, cv2.getNumThreads()))
    cv2.setNumThreads(2)
    dataset[0]  # starts OpenCV's threads before the fork
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    batch, _ = DataLoader(dataset, batch_sampler=PKSampler(dataset, 2, 2), **options)
    assert batch["image"].shape == (4, 3, 128, 64)
    assert batch["keypoints"].shape == (4, 22, 2)


def test_sampler_covers_dataset_in_pk_batches(dataset_directory):
    dataset = ReidDataset(dataset_directory, "train")
    sampler = PKSampler(dataset, 3, 4)
    batches = list(sampler)
    assert len(batches) == len(sampler)
    assert sorted(np.concatenate(batches)) == list(range(len(dataset)))
    for batch in batches:
        assert list(Counter(dataset.identities[batch]).values()) == [4, 4, 4]
    assert list(sampler) != batches
    sampler.set_epoch(0)
    assert list(sampler) == batches


@pytest.mark.parametrize(("identities_per_batch", "expected_identity_count"), [(2, 4), (5, 6)])
def test_sampler_shards_by_torchrun_rank(
    dataset_directory, monkeypatch, identities_per_batch, expected_identity_count
):
    dataset = ReidDataset(dataset_directory, "train")
    monkeypatch.setenv("WORLD_SIZE", "2")
    batches_by_rank = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        batches_by_rank.append(list(PKSampler(dataset, identities_per_batch, 2)))
    for first, second in zip(*batches_by_rank, strict=True):
        assert len(set(dataset.identities[first + second])) == expected_identity_count
        assert len(set(dataset.identities[second])) == identities_per_batch


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda path: ReidDataset(path, "test"), "not a known split"),
        (lambda path: ReidDataset(path, "val"), "has only"),
        (lambda path: ReidDataset(path, "query", hold_out=2), "applies only to 'train'"),
        (lambda path: ReidDataset(path, "train", labels="depth"), "stores keypoints"),
        (lambda path: ReidDataset(path, "train", transforms.ToTensor()), "transforms.v2"),
        (lambda path: PKSampler(ReidDataset(path, "train"), 7, 2), "only 6 identities"),
        (lambda path: PKSampler(ReidDataset(path, "train"), 2, 0), "instances_per_identity"),
        (lambda path: RecolourGarments(p=2), "probability"),
    ],
)
def test_invalid_arguments_are_rejected(dataset_directory, call, expected_message):
    with pytest.raises(CasebenchError, match=expected_message):
        call(dataset_directory)


def test_documented_loop_trains_and_validates(dataset_directory, run_cli, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/own-training.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    assert len(code.splitlines()) <= 30
    result = run_cli("make-validation", dataset_directory, "--hold-out", 2, "--out", "data/validation")
    assert result.exit_code == 0
    for documented, reduced in {
        '"path/to/Market-1501"': repr(str(dataset_directory)),
        "hold_out=100": "hold_out=2",
        "identities_per_batch=16": "identities_per_batch=4",
        '"resnet18", pretrained=True': '"test_resnet"',
        "range(10)": "range(2)",
    }.items():
        assert documented in code
        code = code.replace(documented, reduced)
    exec(code, {})
    assert re.fullmatch(r"(epoch \d: rank-1 [\d.]+%, mAP [\d.]+%\n){2}", capsys.readouterr().out)
