"""The device that networks run on, and their precision."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from casebench.core.errors import CasebenchError
from casebench.core.validation import check_choice
from casebench.methods.config import PRECISIONS


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    bf16: bool
    allow_tf32: bool = True  # True keeps the process's own TF32 settings

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current CUDA device and apply `allow_tf32`. Both are restored on exit."""
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                if not self.allow_tf32:
                    stack.enter_context(_disable_tf32())
            yield

    def __str__(self) -> str:
        return f"{self.device} in {'bf16' if self.bf16 else 'fp32'}"


def choose_runtime(name: str = "auto", precision: str = "auto") -> Runtime:
    """Return the runtime for the device `name`. "auto" prefers a GPU, and bf16 if the hardware has it."""
    check_choice("precision", precision, PRECISIONS)
    available_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        available_names.append("mps")
    available_names.append("cpu")
    if name == "auto":
        name = available_names[0].partition(":")[0]
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # torchrun sets it for each process
    if name not in available_names:
        raise CasebenchError(
            f"PyTorch finds no device {name!r}. Set device (--device) to {' or '.join(available_names)}."
        )
    device = torch.device(name)
    if precision == "fp32":
        return Runtime(device, bf16=False, allow_tf32=False)
    supports_bf16 = _supports_bf16(device)
    if precision == "bf16" and not supports_bf16:
        raise CasebenchError(
            f"This {device.type} device has no bf16 arithmetic. Set precision (--precision) to auto or fp32."
        )
    return Runtime(device, bf16=supports_bf16)


def _supports_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 arithmetic. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Use IEEE fp32 within the block. By default, cuDNN rounds fp32 inputs to TF32's 10-bit mantissa."""
    cudnn: Any = torch.backends.cudnn
    operators = (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    with ExitStack() as stack:
        for operator in operators:
            stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
            operator.fp32_precision = "ieee"
        yield
