"""The mechanism that defines each of the compared methods."""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from helpers.training import TINY_MODEL_OPTIONS

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

import torch
from safetensors.torch import save_file

import casebench
from casebench.acceleration.device import choose_runtime
from casebench.inference.torch_backend import load_matcher
from casebench.methods.base import load_method_class
from casebench.methods.batch import split_modalities
from casebench.methods.learned.cal import clothes_adversarial_loss
from casebench.methods.learned.fd_gan import render_heatmaps
from casebench.methods.learned.part_aligned import CompactBilinearPooling
from casebench.methods.learned.svdnet import orthogonalize_weight
from casebench.methods.nn.encoder import Encoder
from casebench.methods.nn.lora import merge_lora
from casebench.methods.nn.losses import (
    cross_modality_hard_triplet_loss,
    cross_modality_triplet_loss,
    nonzero_triplet_loss,
)
from casebench.methods.nn.recolouring import recolour_garments
from casebench.methods.nn.transforms import grey, is_grey, to_tanh_range
from casebench.methods.optimizers import get_trainable_parameters
from casebench.methods.registry import METHODS
from casebench.methods.run import FORMAT_2_HYPERPARAMETERS, WEIGHTS_FILE, Run
from casebench.training.batch_loader import BatchLoader
from casebench.training.config_resolution import resolve_train_config
from casebench.training.distributed import DistributedContext
from casebench.training.keypoints import read_keypoints
from casebench.training.split import build_training_split
from casebench.training.trainer import Trainer

CPU = choose_runtime("cpu", "fp32")


@pytest.fixture(scope="module")
def build_trainer(dataset_directory):
    """A function that returns a trainer at `step` of 100, its method, and a batch."""
    dataset = casebench.load_dataset(dataset_directory)
    split = build_training_split(dataset)
    split = replace(split, keypoints=read_keypoints(dataset, split.images["path"], None))

    def build(method_name, step=0, **overrides):
        torch.manual_seed(0)
        settings = resolve_train_config(
            method_name, "quick", **TINY_MODEL_OPTIONS | {"steps": 100} | overrides
        )
        trainer = Trainer(load_method_class(settings)(settings, split.label_info), CPU, DistributedContext())
        trainer.history["placeholder"] = [0.0] * step
        batch = BatchLoader(split, settings, trainer.method.needs).sample_batch(0)
        return trainer, trainer.method, batch.to(CPU.device)

    return build


def run_steps(trainer, batch, step_count):
    for _ in range(step_count):
        trainer.step(batch, 1.0)


def detect_updates(trainer, batch, *networks):
    """Run one step, and return for each of `networks` whether its parameters changed."""
    old_networks = deepcopy(networks)
    trainer.step(batch, 1.0)
    return [
        not all(map(torch.equal, old.parameters(), new.parameters(), strict=True))
        for old, new in zip(old_networks, networks, strict=True)
    ]


def has_gradient(loss, network):
    gradients = torch.autograd.grad(
        loss, get_trainable_parameters(network), retain_graph=True, allow_unused=True
    )
    return any(gradient is not None and gradient.abs().sum() > 0 for gradient in gradients)


def record_inputs(*modules):
    """Return a list that receives the positional arguments of every call to `modules`."""
    inputs = []
    for module in modules:
        module.register_forward_pre_hook(lambda _, args: inputs.extend(args))
    return inputs


def test_verif_identif_learns_to_verify_pairs(build_trainer):
    trainer, method, batch = build_trainer("verif-identif")
    assert has_gradient(method(batch).metrics["verification"], method.matcher.encoder)
    run_steps(trainer, batch, 50)
    features = method.eval().matcher(batch.images)
    positive_log_odds = method.verifier(features, features[batch.positive_indices]).diff().mean()
    negative_log_odds = method.verifier(features, features[batch.positive_indices - 2]).diff().mean()
    assert positive_log_odds > negative_log_odds + 0.5


@pytest.mark.parametrize("seed", range(3))
def test_orthogonalize_weight_preserves_distances(seed):
    weight, points = torch.randn(2, 8, 20, generator=torch.Generator().manual_seed(seed)).double()
    new_weight = orthogonalize_weight(weight)
    gram_matrix = new_weight @ new_weight.T
    assert torch.allclose(gram_matrix, gram_matrix.diag().diag(), atol=1e-9)
    assert torch.allclose(torch.pdist(points @ new_weight.T), torch.pdist(points @ weight.T))
    assert torch.allclose(orthogonalize_weight(-new_weight.flip(0)), -new_weight.flip(0))


def test_svdnet_freezes_orthogonal_eigenlayer_then_trains_it(build_trainer):
    trainer, method, batch = build_trainer("svdnet", step=30)
    eigenlayer = method.matcher.eigenlayer
    trainer.step(batch, 1.0)
    gram_matrix = eigenlayer.weight @ eigenlayer.weight.T
    assert (gram_matrix - gram_matrix.diag().diag()).abs().max() < 1e-5
    assert detect_updates(trainer, batch, eigenlayer, method.matcher.encoder) == [False, True]
    run_steps(trainer, batch, 4)
    assert detect_updates(trainer, batch, eigenlayer) == [True]
    assert len(method.stages) == 2 * 7


@pytest.mark.parametrize(
    ("step", "expected"), [(0, [True, False, False]), (50, [False, True, True]), (60, [True, True, True])]
)
def test_fd_gan_updates_networks_of_current_stage(build_trainer, step, expected):
    trainer, method, batch = build_trainer("fd-gan", step)
    assert (
        detect_updates(trainer, batch, method.matcher.encoder, method.generator, method.pose_judge)
        == expected
    )


def test_fd_gan_generator_depends_on_keypoints(build_trainer):
    trainer, method, batch = build_trainer("fd-gan", step=60)
    trainer.step(batch, 1.0)
    assert has_gradient(method(batch).metrics["same pose"], method.matcher.encoder)

    def generate_images(keypoints):
        torch.manual_seed(0)
        return method.reconstruct(batch._replace(keypoints=keypoints))[2]

    generated = generate_images(batch.keypoints)
    assert torch.equal(generated, generate_images(batch.keypoints))
    assert not torch.equal(generated, generate_images(batch.keypoints.flip(0)))


def test_render_heatmaps_peaks_at_joint_and_is_zero_for_nan():
    heatmaps = render_heatmaps(torch.tensor([[[10.5 / 32, 40.5 / 64], [math.nan] * 2]]), (32, 64))[0]
    assert heatmaps[0, 40, 10] == heatmaps[0].max() == 1
    assert not heatmaps[1].any()


def test_compact_bilinear_pooling_preserves_inner_products():
    torch.manual_seed(0)
    appearance_maps = torch.rand(6, 5, 4, 2) - 0.3
    part_maps = torch.rand(6, 3, 4, 2) - 0.3
    exact = torch.einsum("nahw,nphw->nap", appearance_maps, part_maps).flatten(1) / 8
    compact = CompactBilinearPooling(5, 3, 50_000)(appearance_maps, part_maps)
    tolerance = 0.03 * exact.square().sum(1).max()
    assert torch.allclose(compact @ compact.T / 50_000, exact @ exact.T, atol=tolerance)


def test_part_aligned_trains_both_streams_but_not_projection(build_trainer):
    trainer, method, batch = build_trainer("part-aligned")
    matcher = method.matcher
    assert detect_updates(trainer, batch, matcher.encoder, matcher.part_encoder, matcher.sketch) == [
        True,
        True,
        False,
    ]


def test_nonzero_triplet_loss_averages_only_violating_triplets():
    # Only anchor 1, positive 0 and negative 2 violate the margin: 0.2 + 1 - 1.
    points = torch.tensor([[0.0], [1.0], [2.0], [2.5]])
    assert nonzero_triplet_loss(points, torch.tensor([0, 0, 1, 1]), 0.2).item() == pytest.approx(0.2)


def test_pcb_embeds_six_stripes_with_one_classifier_each(build_trainer):
    trainer, method, batch = build_trainer("pcb", size=(32, 384))
    assert detect_updates(trainer, batch, *method.classifiers) == [True] * 6
    edited_images = batch.images.clone()
    edited_images[:, :, -20:] = 255
    before = method.eval().matcher(batch.images).unflatten(1, (6, -1))
    after = method.matcher(edited_images).unflatten(1, (6, -1))
    assert torch.allclose(before.norm(dim=2), torch.ones(12, 6))
    assert torch.equal(before[:, 0], after[:, 0])
    assert not torch.equal(before[:, 5], after[:, 5])


def test_dg_net_trains_on_swapped_images_under_frozen_teacher(build_trainer):
    trainer, method, batch = build_trainer("dg-net", step=28)
    run_steps(trainer, batch, 2)
    assert "teacher" not in trainer.history
    student_weight = method.classifier.weight.clone()
    trainer.step(batch, 1.0)
    assert torch.equal(method.teacher[2].weight, student_weight)
    assert detect_updates(trainer, batch, method.teacher, method.restyler) == [False, True]

    matcher = method.matcher
    tracked_batch_count = matcher.fine[1].num_batches_tracked.item()
    generator_inputs = record_inputs(method.restyler)
    metrics = method(batch).metrics
    structures, _, swapped_structures = generator_inputs[0].chunk(3)
    codes, _, swapped_codes = generator_inputs[1].chunk(3)
    assert torch.equal(swapped_structures, structures)
    assert torch.equal(swapped_codes[2:], codes[:-2])
    assert (batch.identities != batch.identities.roll(2)).all()
    assert has_gradient(metrics["teacher"], matcher.primary)
    assert not has_gradient(metrics["teacher"], matcher.fine)
    assert has_gradient(metrics["donor"], matcher.fine)
    assert not has_gradient(metrics["donor"], matcher.primary)
    assert matcher.fine[1].num_batches_tracked == tracked_batch_count + 1  # real images only


@pytest.mark.parametrize("method_name", [name for name in METHODS if name != "fd-gan"])  # it needs two pairs
def test_method_without_metric_loss_samples_twice_as_many_identities(build_trainer, method_name):
    _, method, batch = build_trainer(method_name)
    has_metric_loss = any(name.endswith(("triplet", "contrastive")) for name in method(batch).metrics)
    assert len(batch.identities.unique()) == (3 if has_metric_loss else 6)


@pytest.mark.parametrize("method_name", METHODS)
def test_method_updates_every_neck_and_classifier_that_it_has(build_trainer, method_name):
    trainer, method, batch = build_trainer(method_name)
    heads = [module for name, module in method.named_modules() if name in ("matcher.neck", "classifier")]
    assert all(detect_updates(trainer, batch, *heads))


def test_cross_modality_triplet_loss_equals_its_formula():
    identities = torch.tensor([0, 0, 1, 1, 2, 2])
    features = np.random.default_rng(0).normal(size=(2, 6, 3))
    losses = [
        max(0, 1.4 + math.dist(left[anchor], right[positive]) - math.dist(left[anchor], right[negative]))
        for left, right in (features, features[::-1])
        for anchor, positive, negative in np.ndindex(6, 6, 6)
        if identities[anchor] == identities[positive] != identities[negative]
    ]
    actual = cross_modality_triplet_loss(*torch.tensor(features), identities, 1.4)
    assert actual.item() == pytest.approx(np.mean(losses))


def test_cmgan_encoder_and_discriminator_have_opposite_targets(build_trainer):
    trainer, method, batch = build_trainer("cmgan")
    metrics = method.eval()(batch).metrics
    features = method.matcher.features(torch.cat(split_modalities(batch)[:2]))
    colour_scores, infrared_scores = method.modality_judge(features).sigmoid().chunk(2)
    discriminator_loss = -(colour_scores * (1 - infrared_scores)).log().mean()
    adversarial_loss = -((1 - colour_scores) * infrared_scores).log().mean()
    assert metrics["modality discriminator"].item() == pytest.approx(discriminator_loss.item())
    assert metrics["modality adversary"].item() == pytest.approx(adversarial_loss.item())
    assert has_gradient(metrics["modality adversary"], method.matcher.encoder)
    assert detect_updates(trainer, batch, method.modality_judge) == [True]


def test_aligngan_in_stage_0_trains_generator_without_identity_loss(build_trainer):
    _, method, batch = build_trainer("aligngan")
    assert not has_gradient(method(batch).metrics["identity"], method.matcher.to_infrared)


def test_aligngan_in_stage_1_translates_only_colour_images(build_trainer):
    trainer, method, batch = build_trainer("aligngan", step=30)
    matcher = method.matcher
    assert all(detect_updates(trainer, batch, matcher.to_infrared, method.to_colour, method.joint_judge))
    metrics = method(batch).metrics
    assert has_gradient(metrics["identity"], matcher.to_infrared)
    assert has_gradient(metrics["cycle"], method.to_colour)
    assert has_gradient(metrics["joint adversary"], matcher.encoder)
    translated = 127.5 * (matcher.eval().to_infrared(to_tanh_range(batch.images)) + 1)
    grey_images = grey(batch.images)
    assert is_grey(translated).all()
    assert not torch.allclose(translated, grey_images, atol=0.5)
    assert torch.allclose(matcher.features(batch.images), matcher.encoder(translated), atol=1e-5)
    assert torch.allclose(matcher.features(grey_images), matcher.encoder(grey_images), atol=1e-5)


def test_one_stream_passes_both_modalities_through_one_encoder(build_trainer):
    _, method, batch = build_trainer("one-stream")
    batch = batch._replace(infrared=torch.full_like(batch.images[:1], 77), infrared_rows=torch.tensor([3]))
    inputs = record_inputs(method.matcher.encoder)
    assert list(method(batch).metrics) == ["identity"]
    assert is_grey(inputs[0]).flatten().tolist() == [False] * 6 + [True] * 6
    assert (inputs[0][6 + 1] == 77).all()  # infrared where the batch has it, and grey elsewhere
    assert torch.equal(inputs[0][6], grey(batch.images)[1])


def test_two_stream_passes_each_modality_through_its_own_stem(build_trainer):
    trainer, method, batch = build_trainer("two-stream")
    colour_stem = method.matcher.encoder.backbone.conv1
    infrared_stem = method.matcher.infrared_stream[0]
    assert detect_updates(trainer, batch, colour_stem, infrared_stem) == [True, True]
    for images, used_stem, unused_stem in (
        (batch.images, colour_stem, infrared_stem),
        (grey(batch.images), infrared_stem, colour_stem),
    ):
        output = method.eval().matcher(images).sum()
        assert has_gradient(output, used_stem)
        assert not has_gradient(output, unused_stem)


def test_zero_padding_gives_each_modality_its_own_channel(build_trainer):
    _, method, batch = build_trainer("zero-padding")
    inputs = record_inputs(method.matcher.encoder.backbone.conv1)
    method(batch)
    assert inputs[0].flatten(2).any(2).tolist() == [[True, False, False]] * 6 + [[False, True, False]] * 6


def test_clothes_adversarial_loss_raises_logits_of_all_positive_outfits():
    logits = torch.randn(1, 5, requires_grad=True)
    is_positive = torch.tensor([[True, True, False, False, False]])
    loss = clothes_adversarial_loss(logits, torch.tensor([0]), is_positive, epsilon=0.1)
    loss.backward()
    odds = logits[0].detach().exp()
    target_loss, other_loss = -(odds[:2] / (odds[:2] + odds[2:].sum())).log()
    assert loss.item() == pytest.approx((0.95 * target_loss + 0.05 * other_loss).item())
    assert (logits.grad < 0).tolist() == is_positive.tolist()  # a plain softmax would lower the second logit


@pytest.mark.parametrize(("step", "is_updated"), [(40, False), (42, True)])
def test_cal_trains_clothes_classifier_from_stage_1(build_trainer, step, is_updated):
    trainer, method, batch = build_trainer("cal", step)
    assert detect_updates(trainer, batch, method.outfit_judge) == [is_updated]
    assert torch.equal(method.outfit_to_identity[batch.clothes_ids], batch.identities)
    assert len(method.outfit_to_identity) == 6 * 2


def test_recolour_garments_ignores_original_colour_and_keeps_background():
    regions = torch.zeros(8, 1, 64, 32)
    regions[:, :, 10:30, 8:24] = 3
    regions[:, :, 30:60, 8:24] = 4
    outputs = []
    for channel, level in ((0, 250), (2, 200)):
        images = torch.full((8, 3, 64, 32), 90.0)
        images[:, channel, 10:60, 8:24] = level
        torch.manual_seed(0)
        outputs.append(recolour_garments(images, regions))
    is_different = (outputs[0] - outputs[1]).abs().amax((0, 1)) > 0.01
    assert is_different.sum() <= 8  # the garments' corners
    assert (outputs[0][:, :, :9] == 90).all()
    assert len(outputs[0][:, :, 20, 16].unique(dim=0)) == 8


@pytest.mark.parametrize(
    ("without", "is_recoloured", "view_count"),
    [((), True, 2), (("repaint",), False, 2), (("close-up",), True, 1)],
)
def test_casenet_plus_encodes_recoloured_views(build_trainer, without, is_recoloured, view_count):
    _, method, batch = build_trainer("casenet-plus", close_up_weight=1, without=without)
    inputs = record_inputs(*filter(None, (method.matcher.encoder, method.matcher.twin)))
    method(batch)
    assert len(inputs) == view_count
    assert inputs[0].equal(batch.images) != is_recoloured


def test_casenet_plus_close_up_depends_only_on_top_quarter(build_trainer):
    _, method, batch = build_trainer("casenet-plus", close_up_weight=1, close_up_height=0.25)
    edited_images = batch.images.clone()
    edited_images[:, :, 16:] = 0
    full_features, close_up_features = method.eval().matcher(batch.images).chunk(2, 1)
    edited_full_features, edited_close_up_features = method.matcher(edited_images).chunk(2, 1)
    assert close_up_features.equal(edited_close_up_features)
    assert not full_features.equal(edited_full_features)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("method_name", [name for name in METHODS if name != "two-stream"])
def test_method_trains_transformer_and_embeds_with_its_weights(
    build_trainer, tmp_path, method_name, lora_rank
):
    trainer, method, batch = build_trainer(method_name, step=90, backbone="test_vit", lora_rank=lora_rank)
    settings = method.settings
    assert settings.pooling == "token"
    assert detect_updates(trainer, batch, method.matcher.encoder) == [True]
    backbone_parameters = {
        parameter
        for module in method.modules()
        if isinstance(module, Encoder)
        for parameter in module.parameters()
    }
    for optimizer in trainer.optimizers.values():
        for group in optimizer.param_groups:
            assert group["lr"] <= settings.lr or backbone_parameters.isdisjoint(group["params"])
    tensors = merge_lora(trainer.state_dict(include_optimizers=False))
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, tmp_path / WEIGHTS_FILE)
    matcher = load_matcher(Run(tmp_path, settings, dataset={}))
    torch.testing.assert_close(
        matcher(batch.images), method.eval().matcher(batch.images), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize(("method_name", "head_name"), [("casenet", "neck"), ("dg-net", "primary")])
def test_method_trains_class_token_that_it_embeds(build_trainer, method_name, head_name):
    _, method, batch = build_trainer(method_name, backbone="test_vit")
    inputs = record_inputs(getattr(method.matcher, head_name))
    method(batch)
    torch.testing.assert_close(inputs[0][: len(batch.images)], method.matcher.features(batch.images))


def test_two_stream_defaults_to_resnet_and_rejects_transformer(build_trainer):
    assert resolve_train_config("two-stream", "quick").backbone == "resnet18.a1_in1k"
    assert resolve_train_config("two-stream", "paper").backbone == "resnet50.tv_in1k"
    with pytest.raises(casebench.CasebenchError, match="needs a ResNet"):
        build_trainer("two-stream", backbone="test_vit")


def test_fd_gan_samples_two_pairs_of_each_identity(build_trainer):
    settings = resolve_train_config("fd-gan", "quick", backbone="test_vit")
    assert (settings.identities_per_batch, settings.instances_per_identity) == (8, 4)
    with pytest.raises(casebench.CasebenchError, match="instances_per_identity is 6"):
        build_trainer("fd-gan", instances_per_identity=6)


@pytest.mark.parametrize("method_name", [name for name in METHODS if name != "casenet-plus"])
def test_each_numeric_hyperparameter_is_checked_and_changes_a_loss(build_trainer, method_name):
    _, method, batch = build_trainer(method_name, step=90)
    method.update_stage(90)
    for module in method.modules():  # initial classifiers and translators give constant outputs
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            module.weight.data += 0.05 * torch.randn_like(module.weight)

    def compute_losses():
        torch.manual_seed(0)
        with torch.no_grad():
            return {name: loss.item() for name, loss in method(batch).losses.items()}

    defaults = method.hparams
    default_losses = compute_losses()
    for name, value in vars(defaults).items():
        if not isinstance(value, float):
            continue
        with pytest.raises(casebench.CasebenchError, match=f"{name} is -1"):
            resolve_train_config(method_name, "quick", **TINY_MODEL_OPTIONS, **{name: -1})
        if name not in ("dropout_rate", "centre_loss_weight"):  # these apply when the method is built
            method.hparams = replace(defaults, **{name: value / 2 + 0.3})
            assert compute_losses() != default_losses, name


def test_bot_centre_loss_moves_centres_of_batch_towards_features(build_trainer):
    trainer, method, batch = build_trainer("bot", centre_loss_weight=5e-4)
    losses, metrics = method(batch)
    features = method.matcher.features(batch.images)
    centres = method.centres.weight.detach().clone()
    distances = (features - centres[batch.identities]).norm(dim=1)
    expected_loss = metrics["identity"] + metrics["triplet"] + 5e-4 * distances.square().mean()
    assert losses["model"].item() == pytest.approx(expected_loss.item())
    trainer.step(batch, 1.0)
    # SGD at 0.5 on the unweighted loss moves a centre by the sum of its offsets over the batch size.
    offsets = (features - centres[batch.identities]) / len(features)
    torch.testing.assert_close(method.centres.weight, centres.index_add(0, batch.identities, offsets))


def test_dg_net_trains_generator_to_keep_identity_and_codes_in_swaps(build_trainer):
    _, method, batch = build_trainer("dg-net")
    assert {"swap identity", "cycle"} & method(batch).metrics.keys() == {"swap identity"}
    method.update_stage(30)
    outputs = []
    method.restyler.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    generator_inputs = record_inputs(method.restyler)
    metrics = method(batch).metrics
    swapped = 127.5 * (outputs[0].chunk(3)[2] + 1)
    feature_maps, features = method.matcher.encoder.compute_map_and_features(swapped)
    logits = method.classifier(method.matcher.primary(features))
    # Swap i + 2 has the appearance of row i.
    expected_loss = torch.nn.functional.cross_entropy(logits.roll(-2, 0), batch.identities)
    torch.testing.assert_close(metrics["swap identity"], expected_loss)
    torch.testing.assert_close(generator_inputs[3][0], feature_maps[2].mean(2).T.flatten())
    torch.testing.assert_close(metrics["cycle"], (outputs[1] - to_tanh_range(batch.images)).abs().mean())
    for name in ("swap identity", "cycle", "code reconstruction"):
        assert has_gradient(metrics[name], method.restyler)


@pytest.mark.parametrize("instance_count", [2, 4])
def test_aligngan_discriminator_gets_real_image_with_feature_of_other_identity(build_trainer, instance_count):
    _, method, batch = build_trainer("aligngan", instances_per_identity=instance_count)
    method.update_stage(30)
    inputs = record_inputs(method.joint_judge)
    method(batch)
    _, real_pairs, wrong_pairs = inputs
    assert torch.equal(wrong_pairs[:, 0], real_pairs[:, 0])
    source_rows = torch.cdist(wrong_pairs[:, 1:, 0, 0], real_pairs[:, 1:, 0, 0]).argmin(1)
    identities = batch.identities[::2]
    assert (identities[source_rows] != identities).all()


def test_cross_modality_hard_triplet_loss_equals_its_formula():
    identities = np.array([0, 0, 1, 1, 2, 2])
    features = np.random.default_rng(0).normal(size=(2, 6, 3))
    left, right = features / np.linalg.norm(features, axis=2, keepdims=True)
    losses = [
        max(0, 0.2 + row[identities != identity].max() - row[identities == identity].min())
        for similarities in (left @ right.T, right @ left.T)
        for row, identity in zip(similarities, identities, strict=True)
    ]
    actual = cross_modality_hard_triplet_loss(*torch.tensor(features), torch.tensor(identities), 0.2)
    assert actual.item() == pytest.approx(np.mean(losses))


def test_dg_net_with_format_2_hyperparameters_has_no_generator_loss_on_swaps(build_trainer):
    trainer, _, batch = build_trainer("dg-net", step=30, **FORMAT_2_HYPERPARAMETERS["dg-net"])
    trainer.step(batch, 1.0)
    assert "donor" in trainer.history
    assert trainer.history.keys().isdisjoint({"swap identity", "cycle", "code reconstruction"})


def test_casenet_plus_views_share_parameters(build_trainer):
    trainer, method, batch = build_trainer("casenet-plus", close_up_weight=1)
    run_steps(trainer, batch, 2)
    torch.testing.assert_close(
        list(method.matcher.encoder.parameters()), list(method.matcher.twin.parameters())
    )


def test_casenet_plus_view_statistics_reduce_train_eval_gap(build_trainer):
    def measure_gap(without):
        _, method, batch = build_trainer("casenet-plus", close_up_weight=1, without=without, size=(64, 128))
        for layer in method.modules():
            layer.momentum = None  # a batch norm then keeps a cumulative average
        with torch.no_grad():
            train_features = method.matcher.features(batch.images)
            eval_features = method.matcher.eval().features(batch.images)
        return (eval_features - train_features).norm() / train_features.norm()

    assert 3 * measure_gap(()) < measure_gap(("view-statistics",))


@pytest.mark.parametrize("method_name", METHODS)
def test_method_resumes_exactly_across_stages(build_trainer, method_name):
    original, _, batch = build_trainer(method_name, steps=3)
    original.step(batch, 1.0)
    resumed = build_trainer(method_name, steps=3)[0]
    resumed.history.clear()
    resumed.load_state_dict(deepcopy(original.state_dict()))
    for trainer in (original, resumed):
        torch.manual_seed(1)
        run_steps(trainer, batch, 2)
    torch.testing.assert_close(resumed.state_dict(), original.state_dict(), rtol=0, atol=0, equal_nan=True)
