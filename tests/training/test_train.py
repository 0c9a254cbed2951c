"""The `train` command: its run directory, resumption, reuse and errors."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from helpers.paths import FIXTURE_DIRECTORY
from helpers.stand_in_datasets import write_deepchange
from helpers.training import TINY_MODEL_ARGS, TINY_MODEL_OPTIONS, write_sysu
from PIL import Image

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

import timm
import torch
from safetensors.torch import load_file, save_file

import casebench
from casebench import CasebenchError
from casebench.methods.run import FORMAT_2_HYPERPARAMETERS
from casebench.training import run_recorder
from casebench.training.trainer import Trainer

# Writes a checkpoint after every step, and exits without cleanup after step number EXIT_AFTER_STEP.
CRASHING_SCRIPT = """
import os, sys
from casebench.cli.main import main
from casebench.training import run_recorder
from casebench.training.trainer import Trainer
run_recorder.CHECKPOINT_INTERVAL = 0
original_step = Trainer.step
def step_and_exit(self, *args):
    original_step(self, *args)
    if self.completed_step_count == int(os.environ["EXIT_AFTER_STEP"]):
        os._exit(9)
    if self.completed_step_count == 4:
        with open(f"sum-{os.environ.get('RANK')}", "w") as file:  # two processes' output can interleave
            print(sum(p.double().sum().item() for p in self.method.parameters()), file=file)
Trainer.step = step_and_exit
main(sys.argv[1:])
"""


class Interrupt(Exception):
    pass


def read_files(directory):
    """Return the contents of the files in `directory` by name, except hidden and event files."""
    paths = Path(directory).iterdir()
    return {path.name: path.read_bytes() for path in paths if not path.name.startswith((".", "events."))}


@pytest.fixture
def train_until_checkpoint(monkeypatch):
    """A function like `train`, which is interrupted once it has a checkpoint of step 1."""

    def interrupt_at_step_2(description, completed, total):
        if completed == 2:
            raise Interrupt

    def train(*args, **options):
        with monkeypatch.context() as patch, pytest.raises(Interrupt):
            patch.setattr(run_recorder, "CHECKPOINT_INTERVAL", 0)
            casebench.train(*args, progress=interrupt_at_step_2, **options)

    return train


def train_and_list_steps(*args, **options):
    """Train, and return the numbers of the steps that were run."""
    steps = []
    casebench.train(*args, progress=lambda description, completed, total: steps.append(completed), **options)
    return steps


def save_random_backbone(path):
    state_dict = timm.create_model("test_resnet").state_dict()
    save_file(state_dict, path)
    return state_dict


def test_train_casenet_writes_run_that_embeds_held_out_identities(run_cli, dataset_directory):
    result = run_cli(
        "train", "casenet", "--dataset", dataset_directory, "--steps", 9, "--hold-out", 2, *TINY_MODEL_ARGS
    )
    assert result.exit_code == 0
    assert "It needs about 0:00:0" in result.stderr
    files = read_files("runs/casenet")
    assert set(files) == {
        "run.json",
        "weights.safetensors",
        "losses.csv",
        "curves.png",
        "generator.png",
        "held-out.csv",
    }
    metadata = json.loads(files["run.json"])
    assert metadata["finished"]
    assert metadata["settings"]["steps"] == 9
    assert metadata["dataset"]["identities"] == 4
    assert metadata["dataset"]["fingerprint"] == casebench.load_dataset(dataset_directory).fingerprint
    assert pl.read_csv(files["losses.csv"]).shape == (9, 8)
    assert run_cli("embed", "runs/casenet", "--dataset", "runs/casenet/held-out.csv").exit_code == 0
    scores = casebench.evaluate("submissions.csv", "runs/casenet/held-out.csv")[0]
    assert scores.method == "casenet"
    assert scores.queries == 6


def test_train_reduces_identity_loss(dataset_directory, tmp_path):
    casebench.train("bot", dataset_directory, tmp_path, steps=80, **TINY_MODEL_OPTIONS)
    losses = pl.read_csv(tmp_path / "losses.csv")["identity"]
    assert losses.tail(10).mean() < 0.75 * losses.head(10).mean()


def test_train_resumed_after_crash_equals_uninterrupted_run(run_cli, dataset_directory):
    args = ["train", "casenet", "--dataset", dataset_directory, "--steps", 5, *TINY_MODEL_ARGS]
    process = subprocess.run(
        [sys.executable, "-c", CRASHING_SCRIPT, *map(str, args)], env=os.environ | {"EXIT_AFTER_STEP": "3"}
    )
    assert process.returncode == 9
    assert len(pl.read_csv("runs/casenet/losses.csv")) == 2
    assert "is unfinished" in run_cli("embed", "runs/casenet", "--dataset", dataset_directory).stderr
    assert run_cli(*args).exit_code == 0
    assert run_cli(*args, "--out", "uninterrupted").exit_code == 0
    assert read_files("runs/casenet") == read_files("uninterrupted")


def test_train_with_two_processes_stays_synchronized_and_resumes(run_cli, dataset_directory):
    Path("crashing.py").write_text(CRASHING_SCRIPT)
    args = ["train", "bot", "--dataset", dataset_directory, "--steps", 4, *TINY_MODEL_ARGS]

    def run_torchrun(output_directory, exit_after_step=0):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
        command = [*launcher, "--master-port", port, "crashing.py", *args, "--out", output_directory]
        variables = {"EXIT_AFTER_STEP": str(exit_after_step), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        return subprocess.run(
            [sys.executable, *map(str, command)], env=os.environ | variables, capture_output=True, text=True
        )

    process = run_torchrun("uninterrupted")
    assert process.returncode == 0, process.stderr
    assert float(Path("sum-0").read_text()) == float(Path("sum-1").read_text())
    assert process.stdout.count("Next:") == 1
    assert run_torchrun("resumed", exit_after_step=3).returncode != 0
    assert Path("resumed/checkpoint.safetensors").exists()
    assert run_torchrun("resumed").returncode == 0
    assert read_files("resumed") == read_files("uninterrupted")
    assert "processes is 2, not 1" in run_cli(*args, "--out", "resumed").stderr


@pytest.mark.parametrize("nan_source", ["loss", "weight"])
def test_train_stops_at_nan_and_keeps_last_finite_checkpoint(
    run_cli, dataset_directory, monkeypatch, nan_source
):
    original_step = Trainer.step

    def step_with_nan(self, batch, lr_factor):
        is_third_step = self.completed_step_count == 2
        if is_third_step and nan_source == "loss":
            batch = batch._replace(images=batch.images * torch.nan)
        original_step(self, batch, lr_factor)
        if is_third_step:
            self.method.classifier.weight.data[0, 0] = torch.nan

    monkeypatch.setattr(run_recorder, "CHECKPOINT_INTERVAL", 0)
    monkeypatch.setattr(Trainer, "step", step_with_nan)
    result = run_cli("train", "bot", "--dataset", dataset_directory, "--steps", 6, *TINY_MODEL_ARGS)
    assert result.exit_code == 1
    assert nan_source in result.stderr
    assert "last good checkpoint" in result.stderr
    checkpoint = load_file("runs/bot/checkpoint.safetensors")
    assert len(checkpoint["log/00/identity"]) == 2
    assert all(tensor.isfinite().all() for tensor in checkpoint.values())


def test_train_into_existing_run_replaces_only_its_own_files(run_cli, dataset_directory, run_directory):
    shutil.copytree(run_directory, "old")
    Path("old/notes.txt").write_text("user data")
    original_files = read_files("old")
    args = ["train", "bot", "--dataset", dataset_directory, "--out", "old", *TINY_MODEL_ARGS]
    result = run_cli(*args, "--steps", 12)
    assert result.exit_code == 0
    assert "already finished" in result.stderr
    assert "steps is 12, not 2" in run_cli(*args, "--steps", 2).stderr
    assert "timm has no model" in run_cli(*args, "--force", "--backbone", "typo").stderr
    assert read_files("old") == original_files
    assert run_cli(*args, "--steps", 2, "--force").exit_code == 0
    assert len(pl.read_csv("old/losses.csv")) == 2
    assert Path("old/notes.txt").read_text() == "user data"
    assert run_cli(*args, "--out", ".", "--force").exit_code == 1
    assert not Path("run.json").exists()


def test_train_with_force_restarts_identical_run(dataset_directory, tmp_path, train_until_checkpoint):
    train_until_checkpoint("bot", dataset_directory, tmp_path, steps=2, **TINY_MODEL_OPTIONS)
    assert train_and_list_steps(
        "bot", dataset_directory, tmp_path, steps=2, force=True, **TINY_MODEL_OPTIONS
    ) == [1, 2]
    assert train_and_list_steps("bot", dataset_directory, tmp_path, steps=2, **TINY_MODEL_OPTIONS) == []
    assert train_and_list_steps(
        "bot", dataset_directory, tmp_path, steps=2, force=True, **TINY_MODEL_OPTIONS
    ) == [1, 2]


def test_train_rejects_finished_run_without_weights(dataset_directory, run_directory, tmp_path):
    shutil.copy(run_directory / "run.json", tmp_path)
    with pytest.raises(CasebenchError, match=r"weights\.safetensors is missing"):
        casebench.train("bot", dataset_directory, tmp_path, steps=12, **TINY_MODEL_OPTIONS)


def test_train_rejects_stored_run_after_image_is_edited(dataset_directory, run_directory, tmp_path):
    dataset_copy = shutil.copytree(dataset_directory, tmp_path / "dataset")
    run_copy = shutil.copytree(run_directory, tmp_path / "run")
    assert train_and_list_steps("bot", dataset_copy, run_copy, steps=12, **TINY_MODEL_OPTIONS) == []
    Image.new("RGB", (48, 96)).save(next((dataset_copy / "bounding_box_train").iterdir()))
    with pytest.raises(CasebenchError, match="digest of the images"):
        casebench.train("bot", dataset_copy, run_copy, steps=12, **TINY_MODEL_OPTIONS)


def test_train_rejects_stored_run_after_weights_file_is_replaced(dataset_directory, tmp_path):
    options = TINY_MODEL_OPTIONS | {"weights": tmp_path / "backbone.safetensors", "steps": 1}
    save_random_backbone(options["weights"])
    casebench.train("bot", dataset_directory, tmp_path / "run", **options)
    save_random_backbone(options["weights"])
    with pytest.raises(CasebenchError, match="digest of the weights"):
        casebench.train("bot", dataset_directory, tmp_path / "run", **options)


def test_train_resumes_after_initial_weights_are_deleted(
    dataset_directory, run_directory, tmp_path, train_until_checkpoint
):
    parent_run = shutil.copytree(run_directory, tmp_path / "parent")
    options = TINY_MODEL_OPTIONS | {"weights": parent_run, "steps": 2, "hold_out": 2}
    casebench.train("bot", dataset_directory, tmp_path / "uninterrupted", **options)
    train_until_checkpoint("bot", dataset_directory, tmp_path / "resumed", **options)
    shutil.rmtree(parent_run)
    assert train_and_list_steps("bot", dataset_directory, tmp_path / "resumed", **options) == [2]
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "uninterrupted")


@pytest.mark.parametrize("method", ["bot", "pcb", "part-aligned", "dg-net", "fd-gan"])
def test_train_resumes_checkpoint_of_format_2(dataset_directory, tmp_path, train_until_checkpoint, method):
    options = TINY_MODEL_OPTIONS | {"steps": 2, "precision": "fp32"}
    options["overrides"] = FORMAT_2_HYPERPARAMETERS.get(method)
    casebench.train(method, dataset_directory, tmp_path / "uninterrupted", **options)
    train_until_checkpoint(method, dataset_directory, tmp_path / "resumed", **options)
    convert_to_format_2(tmp_path / "resumed")
    assert train_and_list_steps(method, dataset_directory, tmp_path / "resumed", **options) == [2]
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "uninterrupted")


def convert_to_format_2(directory):
    """Rewrite an unfinished run as format 2 stored it: flat moments, and always a neck and a classifier."""
    metadata = json.loads((directory / "run.json").read_text())
    del metadata["digests"], metadata["lineage"], metadata["inputs"]
    format_2_keys = json.loads((FIXTURE_DIRECTORY / "runs/format-1/run.json").read_text())["settings"]
    metadata["settings"] = {key: metadata["settings"][key] for key in format_2_keys}
    (directory / "run.json").write_text(json.dumps(metadata | {"format_version": 2}))
    checkpoint = load_file(directory / "checkpoint.safetensors")
    del checkpoint["lineage/image_checksums"]
    lacks_neck = "weights/matcher.neck.weight" not in checkpoint
    neck_index = len(list(timm.create_model("test_resnet", num_classes=0).parameters()))
    tensors = {
        f"weights/matcher.neck.{key}": value for key, value in torch.nn.BatchNorm1d(8).state_dict().items()
    }
    if metadata["settings"]["method"] != "pcb":
        tensors["weights/classifier.weight"] = torch.zeros(6, 8)
    for key, tensor in checkpoint.items():
        if key.startswith("adam/"):
            _, optimizer_name, index, state_key = key.split("/")
            if lacks_neck and optimizer_name == "model" and int(index) >= neck_index:
                key = f"adam/model/{int(index) + 1}/{state_key}"
            if state_key != "step":
                tensor = (tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor).flatten()
        tensors[key] = tensor.clone()
    save_file(tensors, directory / "checkpoint.safetensors")


@pytest.mark.parametrize("weights", ["old", "old/weights.safetensors", "old/../old"])
def test_train_with_force_rejects_overwriting_its_initial_weights(
    run_cli, dataset_directory, run_directory, weights
):
    shutil.copytree(run_directory, "old")
    result = run_cli(
        "train",
        "bot",
        "--dataset",
        dataset_directory,
        *TINY_MODEL_ARGS,
        "--steps",
        1,
        "--weights",
        weights,
        "--out",
        "old",
        "--force",
    )
    assert result.exit_code == 1
    assert "overlaps the input" in result.stderr
    assert read_files("old") == read_files(run_directory)


def test_train_with_force_rejects_overwriting_its_dataset_csv(dataset_directory, run_directory, tmp_path):
    run_copy = shutil.copytree(run_directory, tmp_path / "run")
    images = casebench.load_dataset(dataset_directory).images
    images = images.select("split", "identity", "camera", path=f"{dataset_directory}/" + pl.col("path"))
    images.write_csv(run_copy / "held-out.csv")
    with pytest.raises(CasebenchError, match="overlaps the input"):
        casebench.train("bot", run_copy / "held-out.csv", run_copy, steps=1, force=True, **TINY_MODEL_OPTIONS)
    assert (run_copy / "held-out.csv").exists()


def test_train_finishes_when_log_files_cannot_be_replaced(
    dataset_directory, run_directory, tmp_path, monkeypatch
):
    def deny_log_files(operation):
        """Fail as Windows does for a file that another program has open."""

        def call(*paths, **options):
            if Path(paths[-1]).name in ("losses.csv", "curves.png"):
                raise PermissionError(13, "Access is denied")
            return operation(*paths, **options)

        return call

    run_copy = shutil.copytree(run_directory, tmp_path / "run")
    monkeypatch.setattr(Path, "replace", deny_log_files(Path.replace))
    monkeypatch.setattr(Path, "unlink", deny_log_files(Path.unlink))
    monkeypatch.setattr(run_recorder, "CHECKPOINT_INTERVAL", 0)
    messages = []
    assert casebench.train(
        "bot", dataset_directory, run_copy, steps=2, force=True, log=messages.append, **TINY_MODEL_OPTIONS
    ).finished
    assert len(pl.read_csv(run_copy / "losses.final.csv")) == 2
    assert (run_copy / "curves.final.png").exists()
    assert "losses.final.csv" in messages[0]


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["--steps", 0], "steps is 0"),
        (["--lr", "nan"], "lr is nan"),
        (["--size", "4x8"], "width in --size"),
        (["--identities-per-batch", 1], "identities_per_batch is 1"),
        (["--without", "reconstruction"], "not a known part of bot"),
        (["--without", "identity", "--without", "triplet"], "every loss"),
        (["--device", "cuda:99"], "no device"),
        (["--weights", "absent.pth"], "no such file"),
        (["--backbone", "hf-hub:someone/model"], "timm has no model"),
    ],
)
def test_train_rejects_invalid_options(run_cli, dataset_directory, args, expected_message):
    result = run_cli("train", "bot", "--dataset", dataset_directory, *TINY_MODEL_ARGS, *args)
    assert result.exit_code == 1
    assert expected_message in result.stderr
    assert not Path("runs/bot/run.json").exists()


def test_train_loads_backbone_from_weights_file(dataset_directory, tmp_path):
    state_dict = save_random_backbone(tmp_path / "backbone.safetensors")
    options = TINY_MODEL_OPTIONS | {"weights": tmp_path / "backbone.safetensors", "lr": 1e-9, "steps": 1}
    casebench.train("bot", dataset_directory, tmp_path / "run", **options)
    tensors = load_file(tmp_path / "run/weights.safetensors")
    key = "layer1.0.conv1.weight"
    torch.testing.assert_close(tensors[f"weights/matcher.encoder.backbone.{key}"], state_dict[key])


def test_train_rejects_weights_file_that_contains_code(dataset_directory, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    (tmp_path / "code.pth").write_bytes(pickle.dumps(FileCreator(), protocol=2))
    with pytest.raises(CasebenchError, match=r"code\.pth"):
        casebench.train(
            "bot",
            dataset_directory,
            tmp_path / "run",
            **TINY_MODEL_OPTIONS | {"weights": tmp_path / "code.pth"},
        )
    assert not (tmp_path / "executed").exists()


def test_train_with_paper_preset_converts_epochs_to_steps(dataset_directory, tmp_path):
    def raise_step_count(description, completed, total):
        raise Interrupt(total)

    with pytest.raises(Interrupt, match=r"^720$"):  # 120 epochs of 72 images, in batches of 12
        casebench.train(
            "casenet",
            dataset_directory,
            tmp_path,
            preset="paper",
            progress=raise_step_count,
            **TINY_MODEL_OPTIONS,
        )


def test_train_on_sysu_gives_run_that_scores(run_cli, tmp_path):
    sysu = write_sysu(tmp_path / "sysu")
    assert run_cli("train", "casenet", "--dataset", sysu, "--steps", 2, *TINY_MODEL_ARGS).exit_code == 0
    assert run_cli("embed", "runs/casenet", "--dataset", sysu).exit_code == 0
    assert casebench.evaluate("submissions.csv", sysu)[0].protocol == "all-single-shot-seeded"


@pytest.mark.parametrize("name", ["run.json", "weights.safetensors"])
def test_embed_rejects_run_with_truncated_file(run_cli, dataset_directory, run_directory, name):
    shutil.copytree(run_directory, "run")
    Path("run", name).write_bytes((run_directory / name).read_bytes()[:200])
    result = run_cli("embed", "run", "--dataset", dataset_directory)
    assert result.exit_code == 1
    assert name in result.stderr
    assert "damaged" in result.stderr


@pytest.mark.parametrize("name", ["format-1", "format-1-plus"])
def test_embed_images_reproduces_embeddings_of_format_1_run(name):
    stored_run = FIXTURE_DIRECTORY / "runs" / name
    image_paths = sorted((FIXTURE_DIRECTORY / "smpl-reid/format-1/query").iterdir())
    actual = casebench.embed_images(stored_run, image_paths, precision="fp32")
    expected = pl.read_csv(stored_run / "expected.csv").to_numpy()
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_dtype=False)


def test_generator_samples_are_omitted_if_terms_forbid_display(dataset_directory, tmp_path):
    for path in write_deepchange(tmp_path / "deepchange"):
        Image.new("RGB", (8, 16)).save(tmp_path / "deepchange" / path)
    for dataset, has_samples in ((dataset_directory, True), (tmp_path / "deepchange", False)):
        run = casebench.train(
            "casenet", dataset, tmp_path / f"run-{has_samples}", steps=1, **TINY_MODEL_OPTIONS
        )
        assert (run.folder / "generator.png").exists() == has_samples
