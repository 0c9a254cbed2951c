"""Run the blocks of timm's vision transformers with int8 matrix products, through onnxruntime.

Weights are quantized per output channel, and activations per batch. A few of DINOv2's activation channels are
20 times larger than the rest, and would leave those few quantization levels. So each channel is centred and
scaled first, and the next weights undo that (SmoothQuant, Xiao et al., ICML 2023). Both steps are folded into
the preceding layer, and cost nothing at run time.
"""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import reduce
from typing import Any, NamedTuple

import onnx
import torch
from timm.layers import Attention, LayerNorm, LayerScale, Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from casebench.acceleration.onnx_session import open_session

INPUT_NAME = "tokens"
MAX_WEIGHT_LEVEL = 127
CONTRIB_DOMAIN = "com.microsoft"  # onnxruntime's own operators
OPSET_VERSIONS = {"": 20, CONTRIB_DOMAIN: 1}


class ChannelStatistics(NamedTuple):
    """Of a linear layer's input, on the calibration images."""

    minimum: Tensor
    maximum: Tensor
    mean: Tensor


class Smoothing(NamedTuple):
    """A linear layer receives `(input - centre) / scale` in place of its input."""

    centre: Tensor
    scale: Tensor


_NO_SMOOTHING = Smoothing(torch.tensor(0.0), torch.tensor(1.0))


def find_quantizable_transformers(network: nn.Module) -> list[Any]:
    """Return the vision transformers in `network` that have two blocks or more, all of the standard kind."""
    return [
        module
        for module in network.modules()
        if type(module) is VisionTransformer
        and len(module.blocks) > 1
        and all(map(_is_standard_block, module.blocks))
    ]


@torch.no_grad()
def quantize_transformers(network: nn.Module, run_calibration: Callable[[nn.Module], object]) -> nn.Module:
    """Return a copy of `network` with int8 blocks. `run_calibration` runs its argument on a few images.

    Each last block keeps its structure and its fp32 MLP, which class-token pooling applies to one token.
    """
    network = deepcopy(network, {id(parameter): parameter for parameter in network.parameters()})
    transformers = find_quantizable_transformers(network)
    statistics: dict[nn.Module, ChannelStatistics] = {}

    def record_input(linear: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        rows = arguments[0].flatten(0, -2)
        statistics[linear] = ChannelStatistics(*rows.aminmax(dim=0), rows.mean(0))

    with ExitStack() as stack:
        for transformer in transformers:
            for layer in transformer.blocks.modules():
                if isinstance(layer, nn.Linear):
                    stack.enter_context(layer.register_forward_pre_hook(record_input))
        run_calibration(network)
    for transformer in transformers:
        *blocks, last_block = transformer.blocks
        if last_block.attn.qkv not in statistics:  # inference does not use this transformer
            continue
        builder = _GraphBuilder(statistics)
        leading_blocks = builder.build_module(reduce(builder.add_block, blocks, INPUT_NAME))
        builder = _GraphBuilder(statistics)
        last_block.attn = builder.build_module(builder.add_attention(INPUT_NAME, last_block))
        last_block.norm1 = last_block.ls1 = nn.Identity()  # both are part of that graph
        transformer.blocks = nn.Sequential(leading_blocks, last_block)
    return network


class _OnnxModule(nn.Module):
    """A serialized ONNX model, from and to tokens shaped (N, token_count, dim)."""

    def __init__(self, model: bytes) -> None:
        super().__init__()
        self._session = open_session(model, torch.get_num_threads())

    def forward(self, tokens: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        if attn_mask is not None or is_causal:
            raise ValueError("int8 attention supports neither attn_mask nor is_causal")
        [output] = self._session.run(None, {INPUT_NAME: tokens.contiguous().numpy()})
        return torch.from_numpy(output)


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `weight`, shaped (out_features, in_features), as int8 levels and one scale for each row.

    Without VNNI, x86 adds the products of two adjacent weights and uint8 activations in a saturating int16.
    Limiting each pair's sum rules that out, and keeps more precision than the usual 7-bit weights.
    """
    pair_sums = nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    limits = torch.maximum(weight.abs().amax(1), pair_sums.abs().amax(1))
    scales = limits.clamp(min=1e-20) / MAX_WEIGHT_LEVEL
    return (weight / scales[:, None]).round().to(torch.int8), scales


class _GraphBuilder:
    """Collects ONNX nodes. Each `add_*` method takes and returns the names of values."""

    def __init__(self, statistics: dict[nn.Module, ChannelStatistics]) -> None:
        self._statistics = statistics
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add_block(self, tokens: str, block: Any) -> str:
        tokens = self._add_node("Add", tokens, self.add_attention(tokens, block))
        hidden = self._add_normalized_linear(tokens, block.norm2, block.mlp.fc1)
        # The approximation is faster, and its error of 0.0005 is far below one quantization step.
        hidden = self._add_node("Gelu", hidden, approximate="tanh")
        update = self._add_linear(hidden, block.mlp.fc2, _NO_SMOOTHING, _to_smoothing(block.ls2))
        return self._add_node("Add", tokens, update)

    def add_attention(self, tokens: str, block: Any) -> str:
        """Add the attention branch of `block`, from its layer norm to its layer scale."""
        attention = block.attn
        # Attention averages the values with weights that sum to 1, so smoothing them smooths its output.
        value_smoothing = self._compute_smoothing(attention.proj)
        query_key_padding = (2 * len(value_smoothing.scale), 0)
        qkv_smoothing = Smoothing(
            nn.functional.pad(value_smoothing.centre, query_key_padding),
            nn.functional.pad(value_smoothing.scale, query_key_padding, value=1),
        )
        qkv = self._add_normalized_linear(tokens, block.norm1, attention.qkv, qkv_smoothing)
        parts = [f"{qkv}.{name}" for name in ("queries", "keys", "values")]
        self._nodes.append(onnx.helper.make_node("Split", [qkv], parts, axis=2, num_outputs=len(parts)))
        attended = self._add_node(
            "MultiHeadAttention", *parts, domain=CONTRIB_DOMAIN, num_heads=attention.num_heads
        )
        return self._add_linear(attended, attention.proj, value_smoothing, _to_smoothing(block.ls1))

    def build_module(self, output_name: str) -> nn.Module:
        input_info, output_info = (
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 3)
            for name in (INPUT_NAME, output_name)
        )
        graph = onnx.helper.make_graph(self._nodes, "blocks", [input_info], [output_info], self._constants)
        opsets = [onnx.helper.make_opsetid(*opset) for opset in OPSET_VERSIONS.items()]
        ir_version = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
        return _OnnxModule(model.SerializeToString())

    def _compute_smoothing(self, linear: nn.Linear) -> Smoothing:
        """Return the smoothing that gives each channel's activations and weights the same magnitude."""
        minimum, maximum, _ = self._statistics[linear]
        radii = (maximum - minimum) / 2
        radii = radii.clamp(min=max(float(radii.median()) / 4, 1e-6))  # other images may vary more
        weight_norms = linear.weight.norm(dim=0).clamp(min=1e-6)
        return Smoothing((minimum + maximum) / 2, (radii / weight_norms).sqrt())

    def _add_normalized_linear(
        self, inputs: str, norm: nn.LayerNorm, linear: nn.Linear, output_smoothing: Smoothing = _NO_SMOOTHING
    ) -> str:
        smoothing = self._compute_smoothing(linear)
        weight = norm.weight / smoothing.scale
        bias = (norm.bias - smoothing.centre) / smoothing.scale
        normalized = self._add_node("LayerNormalization", inputs, weight, bias, epsilon=norm.eps)
        return self._add_linear(normalized, linear, smoothing, output_smoothing)

    def _add_linear(
        self, inputs: str, linear: nn.Linear, input_smoothing: Smoothing, output_smoothing: Smoothing
    ) -> str:
        """Add `linear` for `inputs` that have `input_smoothing`, and apply `output_smoothing` to it."""
        levels, scales = quantize_weight(linear.weight * input_smoothing.scale)
        # The bias makes the output exact for the mean input, which cancels the weights' mean rounding error.
        mean_input = self._statistics[linear].mean
        smoothed_mean = (mean_input - input_smoothing.centre) / input_smoothing.scale
        bias = linear(mean_input) - scales * (levels.float() @ smoothed_mean)
        return self._add_node(
            "DynamicQuantizeMatMul",
            inputs,
            levels.T,
            scales / output_smoothing.scale,
            "",  # no zero point
            (bias - output_smoothing.centre) / output_smoothing.scale,
            domain=CONTRIB_DOMAIN,
        )

    def _add_node(self, operator: str, *inputs: str | Tensor, **attributes: Any) -> str:
        output = f"{operator}{len(self._nodes)}"
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self._nodes.append(onnx.helper.make_node(operator, input_names, [output], **attributes))
        return output

    def _add_constant(self, value: Tensor) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(onnx.numpy_helper.from_array(value.contiguous().numpy(), name))
        return name


def _to_smoothing(layer_scale: nn.Module) -> Smoothing:
    """Return the smoothing that multiplies as `layer_scale` does."""
    if isinstance(layer_scale, LayerScale):
        return _NO_SMOOTHING._replace(scale=layer_scale.gamma.reciprocal())
    return _NO_SMOOTHING


def _is_standard_block(block: Any) -> bool:
    if type(block) is not Block or type(block.attn) is not Attention or type(block.mlp) is not Mlp:
        return False
    attention: Any = block.attn
    mlp: Any = block.mlp
    layers_by_types: dict[tuple[type, ...], tuple[Any, ...]] = {
        (nn.Linear,): (attention.qkv, attention.proj, mlp.fc1, mlp.fc2),
        (nn.LayerNorm, LayerNorm): (block.norm1, block.norm2),
        (nn.Identity,): (attention.q_norm, attention.k_norm, attention.norm, mlp.norm),
        (nn.Identity, LayerScale): (block.ls1, block.ls2),
        (nn.GELU,): (mlp.act,),
    }
    return (
        all(type(layer) in types for types, layers in layers_by_types.items() for layer in layers)
        and attention.gate is None
        and mlp.act.approximate == "none"
        and block.norm1.bias is not None
    )
