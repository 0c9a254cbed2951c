import errno
import shutil
import struct

import numpy as np
import polars as pl
import pytest

pytest.importorskip("timm", reason='requires pip install ".[torch]"')

import torch

import casebench
from casebench import CasebenchError, load_dataset
from casebench.acceleration.device import choose_runtime
from casebench.core.files import compute_checksum
from casebench.datasets import provenance
from casebench.datasets.images import read_model_input
from casebench.synthesis.validation_set import make_validation
from casebench.training import validation
from casebench.training.event_log import list_event_files, open_event_log
from casebench.training.split import build_training_split
from casebench.training.validation import Validator

SIZE = (16, 32)
TINY_DATASET_OPTIONS = {"train_identities": 2, "test_identities": 2, "views": 2, "poses": 2, "size": (32, 64)}


@pytest.fixture(scope="module")
def dataset(dataset_directory):
    return load_dataset(dataset_directory)


@pytest.fixture(scope="module")
def other_seed_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("seed-1")
    casebench.render_smpl(directory, seed=1, **TINY_DATASET_OPTIONS)
    return load_dataset(directory)


@pytest.fixture
def held_out_csv(dataset, tmp_path):
    build_training_split(dataset, 3).held_out.write_csv(tmp_path / "held-out.csv")
    return tmp_path / "held-out.csv"


def build_validator(val_dataset, train_dataset, hold_out=0, **options):
    return Validator(
        val_dataset, train_dataset, build_training_split(train_dataset, hold_out), SIZE, **options
    )


def build_matcher():
    return torch.nn.Sequential(
        torch.nn.BatchNorm2d(3), torch.nn.AdaptiveAvgPool2d((4, 1)), torch.nn.Flatten()
    )


def write_csv(rows, root, path):
    rows.select("split", "identity", "camera", path=f"{root}/" + pl.col("path")).write_csv(path)
    return path


def copy_test_images(dataset, directory):
    """Return a CSV of renamed copies of the test images, outside any dataset directory."""
    directory.mkdir()
    rows = pl.concat([dataset.queries, dataset.gallery])
    names = [f"{index}.jpg" for index in range(len(rows))]
    for path, name in zip(rows["path"], names, strict=True):
        shutil.copy(dataset.root / path, directory / name)
    return write_csv(rows.with_columns(path=pl.Series(names)), directory, directory / "images.csv")


@pytest.mark.parametrize("max_memory_bytes", [10**9, 1000])
def test_evaluate_matches_scorer_under_clothes_changing_protocol(
    dataset, held_out_csv, monkeypatch, max_memory_bytes
):
    monkeypatch.setattr(validation, "MAX_MEMORY_BYTES", max_memory_bytes)
    monkeypatch.setattr(validation, "BATCH_SIZE", 5)
    validator = build_validator(held_out_csv, dataset, 3)
    monkeypatch.setattr(validation, "read_model_input", None)
    matcher = build_matcher().eval()
    splits = (validator.dataset.queries, validator.dataset.gallery)
    pixels = [np.stack([read_model_input(path, SIZE) for path in rows["path"]]) for rows in splits]
    expected = casebench.score_embeddings(
        *(matcher(torch.from_numpy(images).permute(0, 3, 1, 2).float()) for images in pixels),
        *(rows[label].to_numpy() for label in ("identity", "camera") for rows in splits),
        query_outfits=splits[0]["outfit"].to_numpy(),
        gallery_outfits=splits[1]["outfit"].to_numpy(),
        protocol="clothes-changing",
        metric="cosine",
    )
    for _ in range(2):
        assert validator.evaluate(matcher, choose_runtime("cpu", "fp32"), "cosine") == pytest.approx(
            expected.scores
        )


def test_evaluate_preserves_modes_statistics_and_rng(dataset, other_seed_dataset):
    matcher = build_matcher()
    matcher[1].eval()
    matcher.register_forward_hook(lambda module, args, output: output + torch.rand(1))
    rng_state = torch.get_rng_state()
    build_validator(other_seed_dataset, dataset).evaluate(matcher, choose_runtime("cpu"), "euclidean")
    assert [module.training for module in matcher.modules()] == [True, True, False, True]
    assert matcher[0].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_evaluate_raises_on_non_finite_embeddings(dataset, other_seed_dataset):
    matcher = build_matcher()
    matcher[0].running_var.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        build_validator(other_seed_dataset, dataset).evaluate(matcher, choose_runtime("cpu"), "cosine")


def test_digest_depends_on_content_but_not_directory(dataset, other_seed_dataset, tmp_path):
    copy = shutil.copytree(other_seed_dataset.root, tmp_path / "copy")
    expected = build_validator(other_seed_dataset, dataset).digest
    assert build_validator(copy, dataset).digest == expected
    shutil.copy(*sorted((copy / "query").iterdir())[:2])
    assert build_validator(copy, dataset).digest != expected


def test_validator_rejects_trained_identities(dataset, held_out_csv):
    with pytest.raises(CasebenchError, match=r"overlaps the training split.* affects 2 of its identities"):
        build_validator(held_out_csv, dataset, 1)


def test_validator_rejects_other_images_of_trained_identities(dataset, tmp_path):
    rows = dataset.images.filter(split="train")
    training_csv = write_csv(rows.filter(camera=1), dataset.root, tmp_path / "train.csv")
    split = pl.when(camera=2).then(pl.lit("query")).otherwise(pl.lit("gallery"))
    val_csv = write_csv(rows.remove(camera=1).with_columns(split=split), dataset.root, tmp_path / "val.csv")
    with pytest.raises(CasebenchError, match="overlaps the training split"):
        build_validator(val_csv, load_dataset(training_csv))


def test_validator_rejects_identities_of_initial_weights(dataset, held_out_csv, run_directory):
    with pytest.raises(CasebenchError, match="overlaps the training data of the initial weights"):
        build_validator(held_out_csv, dataset, 3, weights=run_directory)


@pytest.mark.parametrize("derivation", ["itself", "renamed copies", "grey copy", "another size"])
def test_validator_rejects_own_test_split(other_seed_dataset, tmp_path, derivation):
    path = tmp_path / "derived"
    if derivation == "itself":
        path = other_seed_dataset.root
    elif derivation == "renamed copies":
        path = copy_test_images(other_seed_dataset, path)
    elif derivation == "grey copy":
        casebench.make_grey(other_seed_dataset, path, "both")
    else:
        casebench.render_smpl(path, seed=1, **TINY_DATASET_OPTIONS | {"size": (24, 48)})
    with pytest.raises(CasebenchError, match="overlaps the test split of the training dataset"):
        build_validator(path, other_seed_dataset)


def test_validator_rejects_csv_of_standard_seed(dataset, other_seed_dataset, tmp_path):
    path = write_csv(dataset.images.filter(identity=1), dataset.root, tmp_path / "subset.csv")
    with pytest.raises(CasebenchError, match=r"overlaps the test split of SMPL-reID \(seed 0"):
        build_validator(path, other_seed_dataset)


def test_validator_rejects_images_with_shipped_checksums(dataset, other_seed_dataset, tmp_path, monkeypatch):
    path = copy_test_images(other_seed_dataset, tmp_path / "copies")
    build_validator(path, dataset)
    checksums = np.array([compute_checksum(tmp_path / "copies/0.jpg")], np.uint64).view(np.int64)
    np.savez(tmp_path / provenance.CHECKSUMS_ASSET, **{"Market-1501": checksums})
    monkeypatch.setattr(provenance, "files", lambda package: tmp_path)
    with pytest.raises(CasebenchError, match="overlaps the test split of Market-1501"):
        build_validator(path, dataset)


def test_validator_rejects_published_test_split_and_its_grey_copy(dataset, other_seed_dataset, tmp_path):
    for row in other_seed_dataset.images.remove(split="train").with_row_index().iter_rows(named=True):
        name = f"{row['identity']:04}_c{row['camera']}_f{row['index']:07}.jpg"
        path = (tmp_path / "duke" / row["path"]).with_name(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(other_seed_dataset.root / row["path"], path)
    casebench.make_grey(tmp_path / "duke", tmp_path / "grey", "both")
    for name in ("duke", "grey"):
        with pytest.raises(CasebenchError, match="overlaps the test split of DukeMTMC-reID"):
            build_validator(tmp_path / name, dataset)


def test_validator_rejects_dataset_without_matches(dataset, other_seed_dataset, tmp_path):
    path = write_csv(other_seed_dataset.images.filter(camera=1), other_seed_dataset.root, tmp_path / "a.csv")
    with pytest.raises(CasebenchError, match=r"is unusable\. No query"):
        build_validator(path, dataset)


def test_validator_accepts_made_dataset_only_with_its_hold_out(dataset, tmp_path):
    make_validation(dataset, tmp_path / "validation", hold_out=3)
    assert build_validator(tmp_path / "validation", dataset, 3).protocol.name == "clothes-changing"
    with pytest.raises(CasebenchError, match="overlaps the training split"):
        build_validator(tmp_path / "validation", dataset, 2)


def read_events(path):
    """Parse TFRecord framing: the length and its CRC, then the event and its CRC."""
    from tensorboardX.proto.event_pb2 import Event

    with path.open("rb") as file:
        while header := file.read(12):
            yield Event.FromString(file.read(struct.unpack("<QI", header)[0] + 4)[:-4])


def test_resumed_event_log_supersedes_steps_after_checkpoint(tmp_path):
    (tmp_path / "events.out.tfevents.1700000000.another-program").touch()
    for completed_step_count in (0, 2):
        with open_event_log(tmp_path, completed_step_count, pytest.fail) as event_log:
            for step in range(completed_step_count + 1, 5):
                event_log.write_scalars(step, {"loss/total": step / 2})
    _, resumed_file = list_event_files(tmp_path)
    version, start, *events = read_events(resumed_file)
    assert version.file_version == "brain.Event:2"
    assert (start.step, start.session_log.status) == (3, start.session_log.START)
    assert [(event.step, event.summary.value[0].simple_value) for event in events] == [(3, 1.5), (4, 2)]


def test_event_log_warns_once_and_continues_when_disk_is_full(tmp_path, monkeypatch):
    def raise_disk_full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    warnings = []
    with open_event_log(tmp_path, 0, warnings.append) as event_log:
        monkeypatch.setattr("tensorboardX.RecordWriter.write", raise_disk_full)
        for step in range(1, 30):
            event_log.write_scalars(step, {"loss/total": 1})
        event_log.flush()
    assert len(warnings) == 1
    assert "No space left on device" in warnings[0]
