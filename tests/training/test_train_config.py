"""Resolving a training config, repeating a run from it, and validating during training."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from helpers.training import TINY_MODEL_ARGS, TINY_MODEL_OPTIONS
from PIL import Image

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

import torch
from safetensors.torch import load_file

import casebench
from casebench import CasebenchError
from casebench.methods.nn.encoder import load_backbone
from casebench.training import run_recorder
from casebench.training.config_resolution import resolve_train_config
from casebench.training.schedules import compute_lr_factor

VIT_OPTIONS = {"backbone": "test_vit", "weights": "random", "size": (32, 64), "identities_per_batch": 3}


def read_weights(directory):
    return Path(directory, "weights.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, {"optimizer": "adamw", "pooling": "token", "size": (70, 140), "lora_rank": 16, "lr": 1e-3}),
        ({"lora_rank": 0}, {"lr": 1e-4, "layer_decay": 0.85}),
        ({"backbone": "vit_base_patch16_224"}, {"lr": 1e-4, "pooling": "token", "size": (64, 128)}),
        ({"backbone": "convnext_tiny"}, {"lr": 1e-4, "optimizer": "adamw", "pooling": "average"}),
        ({"backbone": "resnet50.tv_in1k"}, {"lr": 3.5e-4, "optimizer": "adam"}),
        ({"backbone": "resnet18"}, {"lr": 4e-3, "steps": 600, "identities_per_batch": 8, "size": (64, 128)}),
        ({"backbone": "resnet18", "weights": "torchvision.pth"}, {"lr": 3.5e-4}),
    ],
)
def test_defaults_follow_backbone(values, expected):
    settings = resolve_train_config("bot", "quick", values)
    assert {key: getattr(settings, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("preset", "expected"), [("quick", "resnet18.a1_in1k"), ("paper", "resnet50.tv_in1k")]
)
def test_method_backbone_replaces_only_default_backbone(preset, expected):
    assert resolve_train_config("two-stream", preset).backbone == expected


@pytest.mark.parametrize("method", ["bot", "two-stream"])
def test_backbone_defaults_to_that_of_initial_run(run_directory, method):
    assert resolve_train_config(method, "quick", weights=run_directory).backbone == "test_resnet"


@pytest.mark.parametrize(("image_height", "has_close_up"), [(128, False), (256, True)])
def test_casenet_plus_has_close_up_only_for_large_images(image_height, has_close_up):
    settings = resolve_train_config("casenet-plus", "quick", image_height=image_height)
    assert (settings.hyperparameters["close_up_weight"] > 0) == has_close_up
    assert settings.size == ((112, 224) if has_close_up else (70, 140))


def test_flags_override_config_file_which_overrides_preset(run_cli, dataset_directory):
    Path("config.toml").write_text('preset = "quick"\nepochs = 5\nlr = 0.5\ntemperature = 0.2\nmargin = 3\n')
    args = ["--config", "config.toml", "--steps", 1, "--set", "margin=4", *TINY_MODEL_ARGS]
    assert run_cli("train", "casenet-plus", "--dataset", dataset_directory, *args).exit_code == 0
    stored = json.loads(Path("runs/casenet-plus/run.json").read_text())["settings"]
    assert (stored["preset"], stored["steps"], stored["epochs"], stored["rate"]) == ("quick", 1, None, 0.5)
    assert stored["hyperparameters"]["temperature"] == 0.2
    assert stored["hyperparameters"]["margin"] == 4


def test_run_json_as_config_repeats_run(run_cli, dataset_directory):
    shutil.copytree(dataset_directory, "dataset")
    overrides = {
        "view_size": "32x48",
        "close_up_weight": 1.5,
        "lora_rank": 2,
        "camera_jitter": 1,
        "zoom": 0.1,
    }
    options = VIT_OPTIONS | {
        "identities_per_batch": 6,
        "overrides": overrides | {"instances_per_identity": 6},
    }
    casebench.train("casenet-plus", "dataset", "first", epochs=1, seed=3, **options)
    assert run_cli("train", "--config", "first/run.json", "--out", "repeat").exit_code == 0
    assert read_weights("repeat") == read_weights("first")
    assert "already finished" in run_cli("train", "--config", "first/run.json", "--out", "first").stderr
    Image.new("RGB", (48, 96)).save(next(Path("dataset/bounding_box_train").iterdir()))
    assert "have changed since" in run_cli("train", "--config", "first/run.json", "--out", "third").stderr


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["--set", "wieght_decay=0"], "Did you mean 'weight_decay'"),
        (["--set", "temperature=warm"], "temperature is 'warm'"),
        (["--set", "temperature=0"], "temperature must be"),
        (["--set", "optimizer=lion"], "Choose from: adam, adamw, sgd"),
        (["--set", "flip_probability=50"], "from 0 to 1"),
        (["--set", "instances_per_identity=3"], "even number"),
        (["--set", "lora_rank=4"], "no linear layer"),
        (["--set", "pooling=token"], "no class token"),
        (["--set", "frozen_blocks=1"], "Freeze fewer"),
        (["--set", "lr"], "not KEY=VALUE"),
        (["--set", "lr=1", "--lr", 2], "set twice"),
        (["--steps", 1, "--epochs", 1], "exactly one of"),
        (["--eval-every", 1], "needs a val_dataset"),
        (["--config", "newer.json"], "Upgrade casebench"),
        (["--config", "absent.toml"], "Cannot read the config"),
    ],
)
def test_train_rejects_invalid_config(run_cli, dataset_directory, args, expected_message):
    Path("newer.json").write_text('{"format_version": 99}')
    result = run_cli("train", "casenet-plus", "--dataset", dataset_directory, *TINY_MODEL_ARGS, *args)
    assert result.exit_code == 1
    assert expected_message in result.stderr
    assert not Path("runs/casenet-plus/run.json").exists()


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ("cosine", [0.5, 1, 0.5]),
        ("linear", [0.5, 1, 0.5]),
        ("step", [0.5, 1, 0.1]),
        ("constant", [0.5, 1, 1]),
    ],
)
def test_lr_factor_follows_scheduler_after_warmup(scheduler, expected):
    assert [compute_lr_factor(step, 100, scheduler) for step in (4, 10, 55)] == pytest.approx(expected)


@pytest.mark.parametrize(
    "overrides", [{"lora_rank": 2, "frozen_blocks": 1}, {"optimizer": "sgd", "preload": True}]
)
def test_validated_run_resumes_exactly_and_matches_evaluate(
    dataset_directory, tmp_path, monkeypatch, overrides
):
    def interrupt_at_step_3(description, completed, total):
        if completed == 3:
            raise KeyboardInterrupt

    options = VIT_OPTIONS | {
        "steps": 3,
        "hold_out": 2,
        "lr": 0.05,
        "overrides": overrides,
        "precision": "fp32",
    }
    casebench.train("bot", dataset_directory, tmp_path / "plain", **options)
    val_dataset = tmp_path / "plain/held-out.csv"
    options |= {"val_dataset": val_dataset, "eval_every": 2}
    monkeypatch.setattr(run_recorder, "CHECKPOINT_INTERVAL", 0)
    with pytest.raises(KeyboardInterrupt):
        casebench.train(
            "bot", dataset_directory, tmp_path / "resumed", progress=interrupt_at_step_3, **options
        )
    casebench.train("bot", dataset_directory, tmp_path / "resumed", **options)
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "plain")
    assert not any("lora" in key for key in load_file(tmp_path / "resumed/weights.safetensors"))
    assert list((tmp_path / "resumed").glob("events.out.tfevents.*"))
    scores = pl.read_csv(tmp_path / "resumed/validation.csv")
    assert scores["step"].to_list() == [2, 3]
    casebench.embed(tmp_path / "resumed", val_dataset, tmp_path / "scores.npz", precision="fp32")
    (expected,) = casebench.evaluate(tmp_path / "scores.npz", val_dataset, protocol="clothes-changing")
    assert scores["mAP"][-1] == pytest.approx(expected.mAP)


def test_train_rejects_validation_set_that_it_trains_on(dataset_directory, tmp_path):
    casebench.train("bot", dataset_directory, tmp_path / "first", steps=1, hold_out=2, **TINY_MODEL_OPTIONS)
    with pytest.raises(CasebenchError, match="identit"):
        casebench.train(
            "bot",
            dataset_directory,
            tmp_path / "run",
            val_dataset=tmp_path / "first/held-out.csv",
            **TINY_MODEL_OPTIONS,
        )
    assert not (tmp_path / "run").exists()


def test_vit_run_initializes_another_input_size(dataset_directory, tmp_path):
    casebench.train("bot", dataset_directory, tmp_path / "first", steps=1, **VIT_OPTIONS)
    casebench.train(
        "bot",
        dataset_directory,
        tmp_path / "second",
        weights=tmp_path / "first",
        size=(48, 96),
        steps=1,
        lr=1e-9,
    )
    first, second = (load_file(tmp_path / name / "weights.safetensors") for name in ("first", "second"))
    prefix = "weights/matcher.encoder.backbone."
    assert second[f"{prefix}pos_embed"].shape[1] == 1 + 3 * 6
    torch.testing.assert_close(
        second[f"{prefix}blocks.0.mlp.fc1.weight"], first[f"{prefix}blocks.0.mlp.fc1.weight"]
    )


def test_run_with_view_size_loads_as_initial_weights(dataset_directory, tmp_path):
    options = VIT_OPTIONS | {"size": (48, 96), "overrides": {"view_size": (32, 64)}}
    casebench.train("casenet-plus", dataset_directory, tmp_path, steps=1, **options)
    expected = load_file(tmp_path / "weights.safetensors")["weights/matcher.encoder.backbone.pos_embed"]
    assert load_backbone("test_vit", str(tmp_path), (32, 64)).pos_embed.equal(expected)
