"""The numeric parts of fine-tuning: pooling, LoRA, parameter groups, the loss and on-device steps."""

from dataclasses import replace

import pytest

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

import torch
from torch.nn.functional import cosine_similarity
from torch.utils._python_dispatch import TorchDispatchMode

from casebench import load_dataset
from casebench.acceleration.device import Runtime
from casebench.methods.base import load_method_class
from casebench.methods.batch import BatchSpec
from casebench.methods.config import TrainConfig
from casebench.methods.nn.encoder import Encoder
from casebench.methods.nn.lora import merge_lora
from casebench.methods.nn.losses import supervised_contrastive_loss
from casebench.methods.optimizers import build_optimizer
from casebench.training import sampler
from casebench.training.augmentation import BatchAugmenter
from casebench.training.batch_loader import CPU, BatchLoader
from casebench.training.config_resolution import resolve_train_config
from casebench.training.distributed import DistributedContext
from casebench.training.split import build_training_split
from casebench.training.trainer import Trainer

VIT_SETTINGS = resolve_train_config(
    "casenet-plus", "quick", backbone="test_vit", weights="random", size=(32, 64)
)


@pytest.fixture
def images():
    torch.manual_seed(0)
    return 255 * torch.rand(4, 3, 64, 32)


@pytest.fixture(scope="module")
def split(dataset_directory):
    return build_training_split(load_dataset(dataset_directory))


def test_token_pooling_equals_timm_class_token(images):
    encoder = Encoder.from_config(VIT_SETTINGS).eval()
    for parameter in encoder.parameters():  # timm's initial layer scales would hide the last block
        parameter.data.normal_(std=0.2)
    expected = encoder.backbone.forward_features(encoder.normalize_images(images))[:, 0]
    torch.testing.assert_close(encoder(images), expected)
    torch.testing.assert_close(encoder.compute_map_and_features(images)[1], expected)


def test_merged_lora_weights_give_same_features(images):
    encoder = Encoder.from_config(replace(VIT_SETTINGS, lora_rank=2, frozen_blocks=2)).eval()
    trainable_names = [name for name, parameter in encoder.named_parameters() if parameter.requires_grad]
    assert all("lora" in name for name in trainable_names)
    assert {int(name.split(".")[2]) for name in trainable_names} == {2, 3, 4, 5}
    for parameter in encoder.parameters():
        parameter.data.normal_(std=0.2)
    plain_encoder = Encoder.from_config(VIT_SETTINGS).eval()
    plain_encoder.load_state_dict(merge_lora(encoder.state_dict()))
    torch.testing.assert_close(plain_encoder(images), encoder(images), atol=1e-4, rtol=1e-4)


def test_optimizer_decays_lr_by_layer_and_exempts_biases():
    encoder = Encoder.from_config(VIT_SETTINGS)
    head = torch.nn.Linear(2, 2)
    optimizer = build_optimizer(replace(VIT_SETTINGS, lr=1.0, layer_decay=0.5, head_lr=3.0), encoder, head)
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    block_lrs = [groups[block.mlp.fc1.weight]["lr"] for block in encoder.backbone.blocks]
    assert block_lrs == [block_lrs[-1] * 0.5**depth for depth in range(5, -1, -1)]
    assert groups[encoder.backbone.patch_embed.proj.weight]["lr"] == block_lrs[0] / 2
    assert groups[encoder.backbone.norm.weight]["lr"] == 1
    assert (groups[head.weight]["lr"], groups[head.weight]["weight_decay"]) == (3, 0.05)
    assert groups[head.bias]["weight_decay"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_contrastive_loss_equals_its_definition(seed):
    torch.manual_seed(seed)
    features = torch.randn(9, 5)
    identities = torch.arange(3).repeat(3)
    odds = (cosine_similarity(features[:, None], features, dim=2) / 0.2).exp().fill_diagonal_(0)
    pair_losses = [
        -(odds[anchor, positive] / odds[anchor].sum()).log()
        for anchor in range(9)
        for positive in range(9)
        if positive != anchor and identities[positive] == identities[anchor]
    ]
    torch.testing.assert_close(
        supervised_contrastive_loss(features, identities, 0.2), torch.stack(pair_losses).mean()
    )


def test_sampler_reaches_every_image_of_subsampled_identities(split, monkeypatch):
    monkeypatch.setattr(sampler, "MAX_CANDIDATES", 5)
    pair_sampler = sampler.PairSampler(split, TrainConfig(), BatchSpec(), CPU)
    generator = torch.Generator().manual_seed(0)
    rows = torch.stack([pair_sampler.sample_rows(generator).rows for _ in range(60)])
    identities = split.images["identity"].to_torch()[rows].view(-1, 4)
    assert (identities == identities[:, :1]).all()
    assert len(rows.unique()) == len(split.images)


def test_augmenter_moves_masks_with_images_and_erases_both(split):
    settings = TrainConfig(size=(32, 64), shift=0.2, erasing_probability=1.0)
    batch = BatchLoader(split, settings, BatchSpec()).sample_batch(0).to(CPU)
    batch = batch._replace(regions=batch.images[:, :1] + 1)
    torch.manual_seed(0)
    augmented = BatchAugmenter(settings, BatchSpec(), [], CPU)(batch)
    is_erased = augmented.regions == 0
    assert augmented.regions[~is_erased].equal(augmented.images[:, :1][~is_erased] + 1)
    assert not augmented.regions[~is_erased].equal(batch.regions[~is_erased])
    assert (augmented.images[:, :1][is_erased] == 124).all()
    assert ((is_erased.float().mean((1, 2, 3)) - 0.21).abs() < 0.21).all()


def test_augmenter_with_everything_disabled_keeps_images(split):
    settings = TrainConfig(size=(32, 64), shift=0, flip_probability=0, erasing_probability=0)
    batch = BatchLoader(split, settings, BatchSpec()).sample_batch(0).to(CPU)
    assert BatchAugmenter(settings, BatchSpec(random_erasing=True), [], CPU)(batch).images.equal(batch.images)


@pytest.mark.parametrize("preload", [False, True])
def test_step_reads_no_tensor_value_with_preload(split, monkeypatch, preload):
    """On a GPU, each of these calls would make the host wait for the device."""
    host_reads = []

    class HostReadRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            is_indexing = str(operator).startswith(("aten.index.", "aten.index_put"))
            has_mask_index = is_indexing and any(
                getattr(index, "dtype", None) == torch.bool for index in args[1]
            )
            if has_mask_index or any(name in str(operator) for name in ("scalar_dense", "nonzero", "unique")):
                host_reads.append(operator)
            return operator(*args, **kwargs or {})

    settings = replace(VIT_SETTINGS, preload=preload, lora_rank=2, camera_jitter=1.0, erasing_probability=0.5)
    method = load_method_class(settings)(settings, split.label_info)
    trainer = Trainer(method, Runtime(CPU, bf16=False), DistributedContext())
    loader = BatchLoader(split, settings, method.needs)
    augmenter = BatchAugmenter(settings, method.needs, [], CPU)
    original_tolist = torch.Tensor.tolist
    monkeypatch.setattr(
        torch.Tensor, "tolist", lambda tensor: host_reads.append("tolist") or original_tolist(tensor)
    )
    with HostReadRecorder():
        trainer.step(augmenter(loader.sample_batch(0).to(CPU)), 1.0)
    assert host_reads == ([] if preload else ["tolist", "tolist"])
    trainer.flush_metrics()
    assert trainer.completed_step_count == 1
