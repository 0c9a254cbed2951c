"""Low-rank adaptation (Hu et al., 2022): frozen linear layers with trainable low-rank updates."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class LoraLinear(nn.Module):
    """The frozen layer `base`, plus `lora_up @ lora_down`, which starts at zero."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight = base.weight
        self.bias = base.bias
        bound = 1 / math.sqrt(base.in_features)
        self.lora_down = nn.Parameter(torch.empty(rank, base.in_features).uniform_(-bound, bound))
        self.lora_up = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        outputs = linear(rows, self.weight, self.bias)
        # In place, to save a pass over the output. Autocast skips in-place operators.
        outputs.addmm_(linear(rows, self.lora_down), self.lora_up.T.to(outputs.dtype))
        return outputs.unflatten(0, inputs.shape[:-1])


def add_lora(network: nn.Module, rank: int) -> int:
    """Freeze `network`, and adapt each linear layer that was trainable. Return the count of those layers."""
    layers = {
        name: layer
        for name, layer in network.named_modules()
        if type(layer) is nn.Linear and layer.weight.requires_grad
    }
    network.requires_grad_(False)
    for name, layer in layers.items():
        network.set_submodule(name, LoraLinear(layer, rank))
    return len(layers)


def merge_lora(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `state_dict` with each low-rank update added to its weight, so that it loads without LoRA."""
    tensors = dict(state_dict)
    for key in state_dict:
        if key.endswith(".lora_up"):
            prefix = key.removesuffix("lora_up")
            update = tensors.pop(key) @ tensors.pop(f"{prefix}lora_down")
            tensors[f"{prefix}weight"] = tensors[f"{prefix}weight"] + update
    return tensors
