"""Hugging Face models. Each is tiny, has random weights, and is read from a directory."""

import json
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("timm", reason='needs pip install ".[torch]"')
pytest.importorskip("transformers", reason='needs pip install ".[transformers]"')

import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import casebench
from casebench import CasebenchError
from casebench.inference.hub_ids import find_hub_source

MEAN = [0.2, 0.4, 0.6]
STD = [0.3, 0.2, 0.1]
TINY_TRANSFORMER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
TINY_VIT = TINY_TRANSFORMER | {"patch_size": 14, "image_size": 28}


@pytest.fixture(scope="module")
def image_paths(dataset_directory):
    return sorted((dataset_directory / "query").iterdir())[:4]


def read_pixels(paths, size, mean=MEAN, std=STD):
    pixels = np.stack([Image.open(path).resize(size, Image.Resampling.BILINEAR) for path in paths])
    return torch.tensor((pixels / 255 - mean) / std).float().permute(0, 3, 1, 2)


def save_model(model, directory):
    model.save_pretrained(directory)
    transformers.ViTImageProcessor(image_mean=MEAN, image_std=STD).save_pretrained(directory)
    return model.eval().requires_grad_(False)


def assert_embeds_as(expected, directory, paths, **options):
    actual = casebench.embed_images(directory, paths, size=(32, 64), precision="fp32", **options)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.fixture
def vit(tmp_path):
    return save_model(transformers.ViTForImageClassification(transformers.ViTConfig(**TINY_VIT)), tmp_path)


def embed_class_token(vit, pixels):
    return vit.vit(pixels, interpolate_pos_encoding=True).last_hidden_state[:, 0]


def test_vit_classifier_uses_class_token_own_normalization_and_whole_patches(
    vit, tmp_path, image_paths, capfd
):
    capfd.readouterr()
    verbosity = transformers.logging.get_verbosity()
    assert_embeds_as(embed_class_token(vit, read_pixels(image_paths, (28, 56))), tmp_path, image_paths)
    assert capfd.readouterr() == ("", "")
    assert transformers.logging.get_verbosity() == verbosity


def test_resnet_uses_pooled_output_and_channel_order_of_processor(tmp_path, image_paths):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    model = save_model(transformers.ResNetModel(config), tmp_path)
    transformers.MobileViTImageProcessor().save_pretrained(tmp_path)  # BGR, from 0 to 1
    expected = model(read_pixels(image_paths, (32, 64), 0, 1).flip(1)).pooler_output.flatten(1)
    assert_embeds_as(expected, tmp_path, image_paths)


def test_clip_uses_projected_image_embedding(tmp_path, image_paths):
    config = transformers.CLIPConfig(text_config=TINY_TRANSFORMER, vision_config=TINY_VIT, projection_dim=6)
    model = save_model(transformers.CLIPModel(config), tmp_path)
    pooled = model.vision_model(
        read_pixels(image_paths, (28, 56)), interpolate_pos_encoding=True
    ).pooler_output
    assert_embeds_as(model.visual_projection(pooled), tmp_path, image_paths)


def test_timm_directory_uses_own_pooling_and_normalization(tmp_path, image_paths):
    overlay = {"mean": MEAN, "std": STD}
    model = timm.create_model("test_vit", pretrained_cfg_overlay=overlay).eval().requires_grad_(False)
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    model.set_input_size((64, 32))
    model.reset_classifier(0)
    assert_embeds_as(model(read_pixels(image_paths, (32, 64))), tmp_path, image_paths)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        {key: value.clone() for key, value in tensors.items() if key != "norm.bias"},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(CasebenchError, match="1 missing"):
        casebench.embed_images(tmp_path, image_paths)


def test_model_id_downloads_only_configs_and_safetensors(vit, tmp_path, image_paths, monkeypatch):
    requests = []

    def record_download(model_id, allow_patterns):
        requests.append((model_id, {Path(pattern).suffix for pattern in allow_patterns}))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", record_download)
    assert_embeds_as(embed_class_token(vit, read_pixels(image_paths, (28, 56))), "owner/vit", image_paths)
    assert requests == [("owner/vit", {".json", ".safetensors"})]


def test_find_hub_source_never_takes_local_path_for_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("local").mkdir()
    for source in ("runs/typo", "local/typo", "./owner/name", "a/b/c", Path("owner/name"), "resnet18"):
        assert find_hub_source(source) is None
    assert find_hub_source("timm/resnet18.a1_in1k") == "timm/resnet18.a1_in1k"
    assert find_hub_source("hf-hub:local/name") == "local/name"


def test_mean_and_std_are_accepted_only_without_processor(vit, tmp_path, image_paths):
    with pytest.raises(CasebenchError, match="has its own normalization"):
        casebench.embed_images(tmp_path, image_paths, mean=0.5, std=0.5)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(CasebenchError, match="--mean and --std"):
        casebench.embed_images(tmp_path, image_paths)
    expected = embed_class_token(vit, read_pixels(image_paths, (28, 56), 0.5, 0.5))
    assert_embeds_as(expected, tmp_path, image_paths, mean=0.5, std=0.5)


@pytest.mark.parametrize(
    ("config_changes", "expected_message"),
    [
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "runs no code"),
        ({"quantization_config": {}}, "sets quantization_config"),
        ({"num_hidden_layers": 2}, r"lacks \d+ tensors"),
        ({"hidden_size": 32}, "failed to load"),
    ],
)
def test_embed_rejects_unsupported_config(vit, tmp_path, image_paths, config_changes, expected_message):
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_changes))
    with pytest.raises(CasebenchError, match=expected_message):
        casebench.embed_images(tmp_path, image_paths)


def test_embed_rejects_pickled_weights(vit, tmp_path, image_paths):
    (tmp_path / "model.safetensors").unlink()
    torch.save(vit.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(CasebenchError, match=r"has no model\.safetensors"):
        casebench.embed_images(tmp_path, image_paths)


def test_embed_rejects_text_model(tmp_path, image_paths):
    transformers.BertModel(transformers.BertConfig(**TINY_TRANSFORMER, vocab_size=8)).save_pretrained(
        tmp_path
    )
    with pytest.raises(CasebenchError, match="does not embed images"):
        casebench.embed_images(tmp_path, image_paths)
