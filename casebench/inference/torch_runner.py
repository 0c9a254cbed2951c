"""Run a PyTorch model with every optimization that preserves its embeddings."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from casebench.acceleration.device import Runtime
from casebench.acceleration.fusion import fuse_for_inference
from casebench.core.arrays import validate_embeddings
from casebench.core.errors import CasebenchError
from casebench.core.validation import require_extras
from casebench.inference.base import (
    MAX_RELATIVE_ERROR,
    NO_NORMALIZATION,
    Normalization,
    check_batch_independence,
    compute_max_error,
    compute_median_distance,
    make_forward_error,
)

Network = Callable[[Tensor], Tensor]
MAX_RELATIVE_ERROR_FOR_EXPLICIT_PRECISION = 0.25


class TorchRunner:
    """Embeds uint8 RGB images shaped (N, height, width, 3). `calibrate` enables the optimizations."""

    def __init__(
        self, name: str, network: Network, normalization: Normalization, runtime: Runtime, precision: str
    ) -> None:
        self._name = name
        self._runtime = runtime
        self._precision = precision
        if precision == "int8":
            _check_supports_int8(name, network)
        self._network = network.to(runtime.device).eval() if isinstance(network, nn.Module) else network
        self._normalization = None
        if normalization != NO_NORMALIZATION:
            self._normalization = torch.tensor(normalization, device=runtime.device)
        self._memory_format = torch.contiguous_format
        self._is_calibrated = False

    def embed_batch(self, images: np.ndarray) -> np.ndarray:
        return self._forward(self._network, self._runtime, self._memory_format, images)

    @torch.no_grad()
    def calibrate(self, images: np.ndarray) -> None:
        """Enable fusion, channels-last and bf16 only if they reproduce the fp32 embeddings of `images`."""
        if self._is_calibrated:
            return
        fp32_runtime = replace(self._runtime, bf16=False)
        embed_in_fp32 = partial(self._forward, self._network, fp32_runtime, torch.contiguous_format)
        expected = check_batch_independence(self._name, embed_in_fp32, images)
        candidate_runtimes = dict.fromkeys([self._runtime, fp32_runtime])
        self._runtime = fp32_runtime
        self._is_calibrated = True
        if not np.isfinite(expected).all():
            return
        if self._precision == "int8":
            self._enable_int8(images, expected)
            return
        is_explicit = self._precision == "bf16"
        max_relative_error = MAX_RELATIVE_ERROR_FOR_EXPLICIT_PRECISION if is_explicit else MAX_RELATIVE_ERROR
        tolerance = max_relative_error * compute_median_distance(expected)
        if tolerance == 0:  # as for a single image: no optimization could pass the check
            return
        for runtime in candidate_runtimes:
            network = self._network
            if isinstance(network, nn.Module):
                network = fuse_for_inference(network, runtime)
            with suppress(CasebenchError):  # the model does not support these optimizations
                actual = self._forward(network, runtime, torch.channels_last, images)
                if compute_max_error(actual, expected) < tolerance:
                    self._network = network
                    self._runtime = runtime
                    self._memory_format = torch.channels_last
                    return

    def _enable_int8(self, images: np.ndarray, expected: np.ndarray) -> None:
        """Quantize the network. Raise unless it then approximates `expected`, the embeddings of `images`."""
        from casebench.acceleration.int8 import quantize_transformers

        def embed_images(network: Network) -> np.ndarray:
            return self._forward(network, self._runtime, self._memory_format, images)

        assert isinstance(self._network, nn.Module)
        self._network = quantize_transformers(self._network, embed_images)
        # The distance between the images is no scale if they are nearly alike.
        scale = max(compute_median_distance(expected), np.linalg.norm(expected, axis=1).mean() / 2)
        error = compute_max_error(embed_images(self._network), expected)
        if not error <= MAX_RELATIVE_ERROR_FOR_EXPLICIT_PRECISION * scale:
            raise CasebenchError(
                f"In int8, an embedding of {self._name} moves by {error / scale:.0%} of the distance between "
                "images, so its scores would be wrong. Omit precision (--precision)."
            )

    @torch.no_grad()
    def _forward(
        self, network: Network, runtime: Runtime, memory_format: torch.memory_format, images: np.ndarray
    ) -> np.ndarray:
        pixels = torch.from_numpy(images).to(runtime.device).float()
        if self._normalization is not None:
            mean, std = self._normalization
            pixels.sub_(mean).div_(std)
        pixels = pixels.permute(0, 3, 1, 2)
        try:
            with runtime.activate(), runtime.autocast():
                output = network(pixels.contiguous(memory_format=memory_format))
        except Exception as error:  # a user's model may raise anything
            raise make_forward_error(self._name, tuple(pixels.shape), error) from error
        if not isinstance(output, Tensor | np.ndarray):
            raise CasebenchError(
                f"{self._name} returns a {type(output).__name__}. It must be in eval mode and return one "
                "tensor of shape (batch_size, feature_dim)."
            )
        embeddings = validate_embeddings(output, f"The embeddings of {self._name}", len(images))
        return embeddings.astype(np.float32)  # a copy, because the model may reuse its output buffer


def _check_supports_int8(name: str, network: Network) -> None:
    require_extras("torch", "onnx")
    from casebench.acceleration.int8 import find_quantizable_transformers

    if not (isinstance(network, nn.Module) and find_quantizable_transformers(network)):
        raise CasebenchError(
            f"precision int8 is for timm's standard vision transformers, such as DINOv2, and {name} contains "
            "none. Omit precision (--precision)."
        )
