import numpy as np
import pytest

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

import timm
import torch
from safetensors.torch import save_file

from casebench import CasebenchError
from casebench.methods.nn.encoder import Encoder, load_backbone

SIZE = (32, 64)


def build_state_dict(name="test_resnet", **options):
    model = timm.create_model(name, **options)
    return {
        key: torch.randn_like(tensor.float()).to(tensor.dtype) for key, tensor in model.state_dict().items()
    }


def add_prefix(prefix, state_dict):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


@pytest.fixture
def load_checkpoint(tmp_path):
    def load(checkpoint, name="test_resnet"):
        torch.save(checkpoint, tmp_path / "weights.pth")
        return load_backbone(name, str(tmp_path / "weights.pth"), SIZE)

    return load


CHECKPOINT_FORMATS = {
    "timm": lambda tensors: tensors,
    "torchvision without batch counts": lambda tensors: {
        key: tensor for key, tensor in tensors.items() if "num_batches" not in key
    },
    "torchreid": lambda tensors: {
        "state_dict": add_prefix("module.", tensors | {"classifier.weight": torch.ones(2)}),
        "rank1": np.float32(0.9),
    },
    "FastReID": lambda tensors: {"model": add_prefix("backbone.", tensors) | {"heads.weight": torch.ones(2)}},
    "BoT": lambda tensors: add_prefix("base.", tensors) | {"bottleneck.weight": torch.ones(2)},
    "MoCo": lambda tensors: {
        "state_dict": add_prefix("module.encoder_k.", build_state_dict())
        | add_prefix("module.encoder_q.", tensors)
    },
}


@pytest.mark.parametrize("checkpoint_format", CHECKPOINT_FORMATS)
def test_load_backbone_loads_every_tensor_of_known_formats(load_checkpoint, checkpoint_format):
    expected = build_state_dict()
    backbone = load_checkpoint(CHECKPOINT_FORMATS[checkpoint_format](expected))
    for key, actual in backbone.state_dict().items():
        if "num_batches" not in key:
            assert torch.equal(actual, expected[key]), key
    assert "state_dict" not in backbone.pretrained_cfg
    assert not any(module._load_state_dict_pre_hooks for module in backbone.modules())


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda tensors: {"other.weight": torch.ones(1)}, r"0 of the model's \d+ tensors match"),
        (lambda tensors: add_prefix("trunk.", tensors), r"unexpected \(such as 'trunk.conv1"),
        (
            lambda tensors: {k: v for k, v in tensors.items() if "layer4" not in k},
            r"missing \(such as 'layer4",
        ),
        (lambda tensors: tensors | {"layer1.1.conv1.weight": torch.ones(1)}, r"; 1 unexpected"),
        (lambda tensors: add_prefix("backbone.", tensors | {"NL_2.0.g.weight": torch.ones(1)}), "'NL_2"),
        (lambda tensors: tensors | {"bn1.weight": torch.ones(1)}, r"1 with another shape .*\(1,\) in the"),
        (lambda tensors: add_prefix("base.", tensors) | add_prefix("encoder.", tensors), "2 backbones"),
        (lambda tensors: {"teacher": tensors, "student": tensors}, r"keys are \['teacher', 'student'\]"),
        (lambda tensors: {}, "no tensors"),
        (lambda tensors: list(tensors.values()), "Cannot load"),
    ],
)
def test_load_backbone_rejects_mismatched_checkpoint(load_checkpoint, edit, expected_message):
    with pytest.raises(CasebenchError, match=expected_message):
        load_checkpoint(edit(build_state_dict()))


def test_load_backbone_resamples_position_embedding(tmp_path):
    expected = build_state_dict("test_vit")
    save_file(expected, tmp_path / "weights.safetensors")
    backbone = load_backbone("test_vit", str(tmp_path / "weights.safetensors"), SIZE)
    assert backbone.pos_embed.shape[1] == 1 + 2 * 4
    assert torch.equal(backbone.patch_embed.proj.weight, expected["patch_embed.proj.weight"])


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet18d", "resnest14d", "resnetblur18", "resnetaa34d", "res2net50_14w_8s"]
)
def test_last_stride_one_doubles_feature_map_size(name):
    with torch.device("meta"):
        encoder = Encoder(name, "random", (64, 128))
        encoder.set_last_stride_to_one()
        assert encoder.forward_features(torch.zeros(2, 3, 128, 64)).shape[2:] == (8, 4)


@pytest.mark.parametrize(
    ("name", "size"), [("eva02_tiny_patch14_224", SIZE), ("test_vit", (40, 72)), ("test_convnext", (34, 66))]
)
def test_encoder_uses_every_pixel_when_size_is_not_multiple_of_patch_size(name, size):
    images = torch.rand(1, 3, *size[::-1], requires_grad=True)
    Encoder(name, "random", size).eval()(255 * images).square().sum().backward()
    assert images.grad.abs().sum(1).all()


def test_encoder_does_not_resize_for_weights_stored_without_resizing():
    encoder = Encoder("vit_tiny_patch16_224", "random", (40, 72)).eval()
    images = 255 * torch.rand(1, 3, 72, 40)
    resized_embedding = encoder(images)
    encoder.load_state_dict(encoder.state_dict())
    assert torch.equal(encoder(images), resized_embedding)
    encoder.load_state_dict(
        {key: value for key, value in encoder.state_dict().items() if key != "resizes_input"}
    )
    expected = encoder.backbone.forward_features(encoder.normalize_images(images))[:, 1:].mean(1)
    torch.testing.assert_close(encoder(images), expected)


@pytest.mark.parametrize(
    ("name", "size", "is_size_error"),
    [("maxvit_pico_rw_256", (40, 72), True), ("levit_128s", (64, 128), False)],
)
def test_encoder_error_names_size_only_if_size_is_the_cause(name, size, is_size_error):
    with pytest.raises(CasebenchError) as raised:
        Encoder(name, "random", size)
    assert ("--size" in str(raised.value)) == is_size_error
