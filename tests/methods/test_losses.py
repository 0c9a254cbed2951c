"""Each loss equals its formula, and updates exactly the networks that it should."""

import math
from itertools import product

import numpy as np
import pytest
from helpers.training import TINY_MODEL_OPTIONS

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

import torch
from torch.nn import functional

from casebench import load_dataset
from casebench.acceleration.device import choose_runtime
from casebench.methods.base import load_method_class
from casebench.methods.label_info import LabelInfo
from casebench.methods.learned.casenet import CaseNet
from casebench.methods.nn.generators import Generator
from casebench.methods.nn.losses import batch_all_triplet_loss, batch_hard_triplet_loss
from casebench.methods.nn.transforms import grey
from casebench.methods.registry import METHODS
from casebench.training.batch_loader import BatchLoader
from casebench.training.config_resolution import resolve_train_config
from casebench.training.distributed import DistributedContext
from casebench.training.schedules import compute_lr_factor
from casebench.training.split import build_training_split
from casebench.training.trainer import Trainer

CPU = choose_runtime("cpu", "fp32")
CASENET_LOSSES = METHODS["casenet"].components


@pytest.fixture(scope="module")
def batch(dataset_directory):
    settings = resolve_train_config("casenet", "quick", **TINY_MODEL_OPTIONS)
    loader = BatchLoader(build_training_split(load_dataset(dataset_directory)), settings, CaseNet.needs)
    return loader.sample_batch(0).to(CPU.device)


def build_method(name="casenet", **overrides):
    torch.manual_seed(0)
    settings = resolve_train_config(name, "quick", **TINY_MODEL_OPTIONS | overrides)
    method = load_method_class(settings)(settings, LabelInfo(identity_count=6))
    torch.nn.init.normal_(method.classifier.weight)  # every identity loss would otherwise be log 6
    if hasattr(method, "generator"):
        torch.nn.init.normal_(method.generator.tint.weight, std=0.01)
    return method


def list_triplet_losses(features, identities, margin):
    """Return a list of triplet losses for each anchor, computed one triplet at a time."""
    rows = features.detach().numpy().astype(float)
    indices = range(len(identities))
    return [
        [
            max(0, margin + math.dist(rows[anchor], rows[positive]) - math.dist(rows[anchor], rows[negative]))
            for positive, negative in product(indices, indices)
            if positive != anchor and identities[positive] == identities[anchor] != identities[negative]
        ]
        for anchor in indices
    ]


def reference_bce_loss(logits, target):
    return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target))


@pytest.mark.parametrize("seed", range(6))
def test_triplet_losses_equal_their_formulas(seed):
    rng = np.random.default_rng(seed)
    identities = torch.tensor(rng.permutation(np.repeat(np.arange(3), rng.integers(2, 5, 3))))
    features = torch.tensor(rng.normal(100 * (seed % 2), 1, (len(identities), 5)), dtype=torch.float32)
    features[1] = features[0]  # an image may be sampled twice
    anchor_losses = list_triplet_losses(features.requires_grad_(), identities, 2.0)
    batch_all = batch_all_triplet_loss(features, identities, 2.0)
    batch_hard = batch_hard_triplet_loss(features, identities, 2.0)
    assert batch_all.item() == pytest.approx(np.concatenate(anchor_losses).mean(), abs=1e-5)
    assert batch_hard.item() == pytest.approx(np.mean(list(map(max, anchor_losses))), abs=1e-5)
    assert torch.autograd.grad(batch_all + batch_hard, features)[0].isfinite().all()


@pytest.mark.parametrize("generator_input", ["vector", "map"])
def test_casenet_losses_equal_their_formulas(batch, generator_input):
    method = build_method(generator_input=generator_input).eval()
    images = batch.images
    grey_images = (0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]).repeat(1, 3, 1, 1)
    encoder = method.matcher.encoder
    features = [encoder(images), encoder(grey_images)]
    targets = images / 127.5 - 1
    generated = method.generator(
        encoder.forward_features(grey_images), method.colour_encoder(images[batch.positive_indices])
    )
    colour_logits, grey_logits = map(method.feature_judge, features)
    real_logits = method.image_judge(targets)
    fake_logits = method.image_judge(generated)
    expected_tensors = {
        "identity": sum(functional.cross_entropy(method.logits(rows), batch.identities) for rows in features),
        "triplet": sum(
            torch.tensor(list_triplet_losses(rows, batch.identities, 2.0)).mean() for rows in features
        ),
        "reconstruction": (generated - targets).abs().mean(),
        "feature adversary": reference_bce_loss(colour_logits, 0) + reference_bce_loss(grey_logits, 1),
        "image adversary": reference_bce_loss(fake_logits, 1),
        "feature discriminator": reference_bce_loss(colour_logits, 1) + reference_bce_loss(grey_logits, 0),
        "image discriminator": reference_bce_loss(real_logits, 1) + reference_bce_loss(fake_logits, 0),
    }
    expected = {name: tensor.item() for name, tensor in expected_tensors.items()}
    losses, metrics = method(batch)
    assert {name: metric.item() for name, metric in metrics.items()} == pytest.approx(expected, rel=1e-4)
    for optimizer_name, weights in {
        "model": [1, 1, 1, 1, 0.1, 0, 0],
        "judges": [0, 0, 0, 0, 0, 1, 1],
    }.items():
        assert losses[optimizer_name].item() == pytest.approx(
            np.dot(list(expected.values()), weights), rel=1e-4
        )
    assert torch.allclose(grey(images), grey_images, atol=1e-3)


def test_bot_losses_equal_their_formulas(batch):
    method = build_method("bot").eval()
    features = method.matcher.encoder(batch.images)
    log_probabilities = method.logits(features).log_softmax(1)
    target_log_probabilities = log_probabilities[range(len(features)), batch.identities]
    identity_loss = -(0.9 * target_log_probabilities + 0.1 * log_probabilities.mean(1)).mean().item()
    triplet_loss = np.mean(list(map(max, list_triplet_losses(features, batch.identities, 0.3))))
    assert method(batch).losses["model"].item() == pytest.approx(identity_loss + triplet_loss, rel=1e-4)
    assert method.matcher.encoder.forward_features(batch.images).shape[2:] == (4, 2)  # the last stride is 1


@pytest.mark.parametrize(
    ("loss_name", "expected_networks"),
    [
        ("identity", {"matcher", "classifier"}),
        ("triplet", {"matcher"}),
        ("reconstruction", {"matcher", "colour_encoder", "generator"}),
        ("feature-adversary", {"matcher", "feature_judge"}),
        ("image-adversary", {"matcher", "colour_encoder", "generator", "image_judge"}),
    ],
)
def test_casenet_loss_updates_exactly_its_networks(batch, loss_name, expected_networks):
    method = build_method(without=tuple(name for name in CASENET_LOSSES if name != loss_name))
    initial_values = {name: parameter.detach().clone() for name, parameter in method.named_parameters()}
    Trainer(method, CPU, DistributedContext()).step(batch, 1.0)
    updated_names = [
        name for name, value in method.named_parameters() if not value.equal(initial_values[name])
    ]
    assert {name.split(".")[0] for name in updated_names} == expected_networks


def test_trainer_gives_each_optimizer_only_its_own_gradients(batch):
    method = build_method().eval()
    trainer = Trainer(method, CPU, DistributedContext())
    losses = method(batch).losses
    expected = {}
    actual = {}
    for name, optimizer in trainer.optimizers.items():
        expected[name] = list(
            torch.autograd.grad(losses[name], trainer.get_parameters(name), retain_graph=True)
        )

        def record_gradients(*_, name=name):
            actual[name] = [parameter.grad for parameter in trainer.get_parameters(name)]

        optimizer.register_step_pre_hook(record_gradients)
    trainer.step(batch, 1.0)
    torch.testing.assert_close(actual, expected)
    assert sum(map(len, actual.values())) == sum(parameter.requires_grad for parameter in method.parameters())


def test_discriminator_step_reduces_discriminator_losses(batch):
    method = build_method()
    trainer = Trainer(method, CPU, DistributedContext())
    trainer.optimizers["model"].step = lambda: None
    before = method(batch).metrics
    trainer.step(batch, 0.1)
    after = method(batch).metrics
    assert after["reconstruction"] == before["reconstruction"]
    assert after["feature discriminator"] < before["feature discriminator"]
    assert after["image discriminator"] < before["image discriminator"]


def test_casenet_clips_adversarial_gradient_to_fraction_of_reconstruction_gradient(batch):
    method = build_method()
    method.image_judge.fc.weight.data *= 100
    outputs = []
    method.generator.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    metrics = method(batch).metrics
    adversarial_norm, reconstruction_norm = (
        torch.autograd.grad(metrics[name], outputs, retain_graph=True)[0].norm()
        for name in ("image adversary", "reconstruction")
    )
    assert 0 < adversarial_norm <= 0.1001 * reconstruction_norm


def test_generator_overfits_one_batch(batch):
    trainer = Trainer(build_method(without=("image-adversary",)), CPU, DistributedContext())
    for _ in range(25):
        trainer.step(batch, 1.0)
    targets = batch.images / 127.5 - 1
    assert trainer.history["reconstruction"][-1] < 0.9 * (targets - targets.mean(0)).abs().mean()


@pytest.mark.parametrize("from_map", [False, True])
def test_generator_of_paper_preset_outputs_128x256(from_map):
    generator = Generator(shape_dim=16, colour_dim=16, base_channels=32, height=256, from_map=from_map)
    generated = generator(torch.rand(2, 16, 8, 4), torch.rand(2, 16))
    assert generated.shape == (2, 3, 256, 128)
    assert generated.abs().max() <= 1


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "test_efficientnet", "test_mambaout"])
def test_casenet_trains_with_other_backbone_family(batch, backbone):
    method = build_method(backbone=backbone)
    Trainer(method, CPU, DistributedContext()).step(batch, 1.0)
    assert method.matcher(batch.images).shape == (12, method.matcher.encoder.feature_dim)


def test_lr_factor_warms_up_linearly_then_decays():
    factors = np.array([compute_lr_factor(step, 100) for step in range(100)])
    assert factors[:10] == pytest.approx(np.arange(1, 11) / 10)
    assert (np.diff(factors[10:]) < 0).all()
    assert factors[55] == pytest.approx(0.5)
    assert 0 < factors[-1] < 1e-3
    assert compute_lr_factor(0, 1) == 1
