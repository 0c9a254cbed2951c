"""Build optimizers from a training config."""

import math
from collections import defaultdict

import torch
from timm.optim import param_groups_layer_decay
from torch import nn
from torch.optim import Optimizer

from casebench.methods.config import TrainConfig
from casebench.methods.nn.encoder import Encoder

DISCRIMINATOR_LR = 2e-4
GAN_BETAS = (0.5, 0.999)


def build_optimizer(settings: TrainConfig, *networks: nn.Module) -> Optimizer:
    """Return the optimizer that `settings` describes, over the trainable parameters of `networks`.

    Backbones get `lr`, scaled by `layer_decay` once for each later layer. The rest gets `head_lr`.
    """
    lr_scales = _compute_backbone_lr_scales(nn.ModuleList(networks), settings.layer_decay)
    parameters_by_options = defaultdict(list)
    for parameter in get_trainable_parameters(*networks):
        lr = settings.lr * lr_scales[parameter] if parameter in lr_scales else settings.head_lr or settings.lr
        # As is usual with AdamW, biases and normalization scales do not decay.
        is_exempt = settings.optimizer == "adamw" and parameter.dim() <= 1
        parameters_by_options[lr, 0.0 if is_exempt else settings.weight_decay].append(parameter)
    groups = [
        {"params": parameters, "lr": lr, "weight_decay": weight_decay}
        for (lr, weight_decay), parameters in parameters_by_options.items()
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum)
    optimizer_class = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return optimizer_class(groups, betas=(settings.momentum, 0.999), fused=True)


def add_generator_groups(optimizer: Optimizer, settings: TrainConfig, *networks: nn.Module) -> None:
    """Add the parameters of a generator's `networks` to `optimizer`, at `generator_lr`.

    A backbone among them gets no more than its rate in `build_optimizer`, which preserves its weights.
    """
    lr_scales = _compute_backbone_lr_scales(nn.ModuleList(networks), settings.layer_decay)
    parameters_by_lr = defaultdict(list)
    for parameter in get_trainable_parameters(*networks):
        max_lr = settings.lr * lr_scales[parameter] if parameter in lr_scales else math.inf
        parameters_by_lr[min(settings.generator_lr, max_lr)].append(parameter)
    for lr, parameters in parameters_by_lr.items():
        optimizer.add_param_group({"params": parameters, "lr": lr, "betas": GAN_BETAS, "weight_decay": 0.0})


def build_gan_optimizer(lr: float, *networks: nn.Module | None) -> Optimizer:
    """Return Adam with its usual options for generators and discriminators."""
    return torch.optim.Adam(get_trainable_parameters(*networks), lr, GAN_BETAS, fused=True)


def get_trainable_parameters(*networks: nn.Module | None) -> list[nn.Parameter]:
    """Return the parameters of `networks` that require gradients, each once."""
    return [parameter for parameter in nn.ModuleList(networks).parameters() if parameter.requires_grad]  # type: ignore[arg-type]


def _compute_backbone_lr_scales(network: nn.Module, layer_decay: float) -> dict[nn.Parameter, float]:
    """Return the learning rate multiplier of each parameter of a backbone in `network`."""
    backbones = [module.backbone for module in network.modules() if isinstance(module, Encoder)]
    if layer_decay == 1:
        return dict.fromkeys(get_trainable_parameters(*backbones), 1.0)
    return {
        parameter: group["lr_scale"]
        for backbone in backbones
        for group in param_groups_layer_decay(backbone, layer_decay=layer_decay)
        for parameter in group["params"]
    }
