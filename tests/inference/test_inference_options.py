"""`mean`, `std`, `flip` and int8 precision."""

import numpy as np
import pytest

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

import timm
import torch
from safetensors.torch import save_file

import casebench
from casebench import CasebenchError

SIZE = (32, 64)


@pytest.fixture(scope="module")
def image_paths(dataset_directory):
    return sorted((dataset_directory / "query").iterdir())


@pytest.fixture
def int8():
    pytest.importorskip("onnxruntime", reason='needs pip install ".[onnx]"')
    return pytest.importorskip("casebench.acceleration.int8")


def embed_pixels(paths, **options):
    """Return the model's inputs, shaped (N, 3, height, width)."""
    rows = casebench.embed_images(torch.nn.Flatten(), paths, size=SIZE, precision="fp32", **options)
    return rows.reshape(len(paths), 3, *SIZE[::-1])


@pytest.mark.parametrize(
    "options",
    [
        {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
        {"mean": (123.675, 116.28, 103.53), "std": np.array([58.395, 57.12, 57.375]), "range": "0-255"},
    ],
)
def test_mean_and_std_reproduce_imagenet_range(image_paths, options):
    expected = embed_pixels(image_paths, range="imagenet")
    np.testing.assert_allclose(embed_pixels(image_paths, **options), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"mean": 0.5}, "Set both"),
        ({"mean": (0.5, 0.5), "std": 0.5}, "one finite number, or three"),
        ({"mean": float("nan"), "std": 0.5}, "one finite number, or three"),
        ({"mean": "0.5", "std": 0.5}, "one finite number, or three"),
        ({"mean": 0.5, "std": 0}, "must be positive"),
        ({"mean": 127.5, "std": 127.5}, "to 0-255"),
        ({"mean": 0.5, "std": 0.5, "range": "0-255"}, "Omit range"),
        ({"mean": 0.5, "std": 0.5, "range": "imagenet"}, "already sets mean and std"),
    ],
)
def test_embed_rejects_invalid_mean_and_std(image_paths, options, expected_message):
    with pytest.raises(CasebenchError, match=expected_message):
        embed_pixels(image_paths, **options)


@pytest.mark.parametrize("options", [{"mean": 0.5, "std": 0.5}, {"flip": True}, {"precision": "int8"}])
def test_descriptor_rejects_network_options(image_paths, options):
    with pytest.raises(CasebenchError, match=f"hog would ignore {next(iter(options))}"):
        casebench.embed_images("hog", image_paths, **options)


def test_run_rejects_mean_and_std(run_directory, image_paths):
    with pytest.raises(CasebenchError, match="has its own normalization"):
        casebench.embed_images(run_directory, image_paths, mean=0.5, std=0.5)


def test_mean_and_std_replace_timm_normalization_for_weights_file(image_paths, tmp_path):
    model = timm.create_model("test_resnet", num_classes=0)
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    options = {"size": SIZE, "mean": 0.1, "std": 0.2, "precision": "fp32"}
    actual = casebench.embed_images(
        "test_resnet", image_paths, weights=tmp_path / "weights.safetensors", **options
    )
    np.testing.assert_allclose(actual, casebench.embed_images(model, image_paths, **options), atol=1e-5)


def test_flip_averages_image_and_mirror_image(image_paths):
    pixels = embed_pixels(image_paths, range="0-1")
    actual = embed_pixels(image_paths, range="0-1", flip=True)
    np.testing.assert_allclose(actual, (pixels + pixels[..., ::-1]) / 2, atol=1e-6)


def test_embed_command_parses_mean_and_std_and_labels_flip(run_cli, dataset_directory):
    args = ["embed", "torch.nn:Flatten", "--dataset", dataset_directory, "--size", "32x32", "--out", "a.npz"]
    assert "not a list of numbers" in run_cli(*args, "--mean", "a,b,c").stderr
    assert run_cli(*args, "--mean", "1,1,1", "--std", "0.5", "--flip").exit_code == 0
    assert np.load("a.npz")["embedding"].max() <= 0
    assert casebench.evaluate("a.npz", dataset_directory)[0].method == "torch.nn:Flatten, flip"


@torch.no_grad()
def build_vit_with_outlier_channels():
    torch.manual_seed(0)
    model = timm.create_model("test_vit", num_classes=0, img_size=SIZE[::-1], depth=3, init_values=1)
    for block in model.blocks:
        for layer in block.modules():
            if isinstance(layer, torch.nn.Linear):
                torch.nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
                torch.nn.init.normal_(layer.bias, std=0.3)
        for layer_scale in (block.ls1, block.ls2):
            torch.nn.init.normal_(layer_scale.gamma)
        for norm, linear in ((block.norm1, block.attn.qkv), (block.norm2, block.mlp.fc1)):
            norm.weight[0] *= 100
            linear.weight[:, 0] /= 100
    return model


def test_int8_approximates_fp32_despite_outlier_channels(int8, image_paths):
    model = build_vit_with_outlier_channels()
    options = {"size": SIZE, "range": "imagenet"}
    expected = casebench.embed_images(model, image_paths, precision="fp32", **options)
    actual = casebench.embed_images(model, image_paths, precision="int8", **options)
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert 1e-4 < errors.max() < 0.03
    assert len(model.blocks) == 3
    [single_embedding] = casebench.embed_images(model, image_paths[:1], precision="int8", **options)
    assert np.linalg.norm(single_embedding - expected[0]) < 0.03 * np.linalg.norm(expected[0])


def test_quantize_weight_cannot_saturate_int16(int8):
    weight = torch.randn(50, 33, generator=torch.Generator().manual_seed(0))
    levels, scales = int8.quantize_weight(weight)
    assert 255 * (levels[:, :-1:2].int() + levels[:, 1::2]).abs().max() < 2**15
    assert ((levels * scales[:, None] - weight).abs() <= 0.501 * scales[:, None]).all()


def test_int8_rejects_model_that_it_changes_too_much(int8, image_paths, monkeypatch):
    monkeypatch.setattr(int8, "MAX_WEIGHT_LEVEL", 1)
    with pytest.raises(CasebenchError, match="In int8, an embedding of"):
        casebench.embed_images(
            build_vit_with_outlier_channels(), image_paths, size=SIZE, range="0-1", precision="int8"
        )


def test_int8_rejects_convolutional_network_and_gpu(int8, run_directory, image_paths):
    with pytest.raises(CasebenchError, match="is for timm's standard vision transformers"):
        casebench.embed_images(run_directory, image_paths, precision="int8")
    with pytest.raises(CasebenchError, match="runs on the CPU"):
        casebench.embed_images(run_directory, image_paths, precision="int8", device="cuda")
