"""The optimization step of a method, and the state that a checkpoint stores."""

import math
from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from casebench.acceleration.cpu_convolutions import patch_cpu_convolutions
from casebench.acceleration.device import Runtime
from casebench.core.errors import CasebenchError
from casebench.methods.base import Method
from casebench.methods.batch import Batch
from casebench.methods.optimizers import get_trainable_parameters
from casebench.methods.run_files import strip_key_prefix
from casebench.training.distributed import DistributedContext

SCALAR_SUFFIX = ".scalar"  # of a checkpoint key whose optimizer state is a Python number


class Trainer:
    """A method, its optimizers and its metric history."""

    def __init__(self, method: Method, runtime: Runtime, context: DistributedContext) -> None:
        self.method = method.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.runtime = runtime
        self._context = context
        if runtime.device.type == "cpu":
            patch_cpu_convolutions(method, runtime.bf16)
        self.optimizers = method.configure_optimizers()
        if not isinstance(self.optimizers, dict) or not all(
            isinstance(optimizer, Optimizer) for optimizer in self.optimizers.values()
        ):
            raise CasebenchError(
                f"configure_optimizers() of {method.settings.method} must return a dict of optimizers by "
                "name."
            )
        self._base_lrs = {
            name: [group["lr"] for group in optimizer.param_groups]
            for name, optimizer in self.optimizers.items()
        }
        self._trainable_parameters = set(get_trainable_parameters(method))
        self._optimized_parameters = {p for name in self.optimizers for p in self.get_parameters(name)}
        self.history: dict[str, list[float]] = {}  # each metric's value at each step
        self._pending_metrics: list[tuple[list[str], Tensor]] = []  # of steps that are not in `history` yet

    @property
    def completed_step_count(self) -> int:
        return max(map(len, self.history.values()), default=0)

    def get_parameters(self, optimizer_name: str) -> list[Tensor]:
        groups = self.optimizers[optimizer_name].param_groups
        return [parameter for group in groups for parameter in group["params"]]

    def step(self, batch: Batch, lr_factor: float) -> None:
        """Step every optimizer from one forward pass, at `lr_factor` times its learning rates.

        A non-finite metric raises FloatingPointError before any parameter is updated. With `preload`, the
        step does not wait for the device, and `flush_metrics` raises it later.
        """
        settings = self.method.settings
        self.method.update_stage(self.completed_step_count + len(self._pending_metrics))
        with self.runtime.autocast():
            losses, metrics = self.method(batch)
        self._check_parameters()
        self._restore_memory_format()
        metric_values = torch.stack(list(metrics.values())).detach()
        gradients = self._compute_gradients(losses)
        self._context.all_reduce_mean(
            [metric_values, *chain.from_iterable(map(dict.values, gradients.values()))]
        )
        self._pending_metrics.append((list(metrics), metric_values))
        if not settings.preload:
            self.flush_metrics()
        for name, optimizer in self.optimizers.items():
            for group, base_lr in zip(optimizer.param_groups, self._base_lrs[name], strict=True):
                group["lr"] = lr_factor * base_lr
            for parameter, gradient in gradients.get(name, {}).items():
                parameter.grad = gradient
            if settings.max_grad_norm and gradients.get(name):
                clip_grad_norm_(list(gradients[name]), settings.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()

    def flush_metrics(self) -> None:
        """Wait for the device, and append the pending steps to `history`. Raise at a non-finite metric."""
        for names, metric_values in self._pending_metrics:
            value_by_metric = dict(zip(names, metric_values.tolist(), strict=True))
            for name, value in value_by_metric.items():
                if not math.isfinite(value):
                    raise FloatingPointError(f"the {name} loss is {value}")
            step = self.completed_step_count
            for name in names:  # a metric is NaN in the stages that do not compute it
                if name not in self.history:
                    self.history[name] = [math.nan] * step
            for name, values in self.history.items():
                values.append(value_by_metric.get(name, math.nan))
        self._pending_metrics.clear()

    def state_dict(self, include_optimizers: bool = True) -> dict[str, Tensor]:
        """Return the weights, the metric history and optionally the optimizer states, by checkpoint key."""
        self.flush_metrics()
        tensors = {f"weights/{key}": tensor for key, tensor in self.method.state_dict().items()}
        if include_optimizers:
            for name, optimizer in self.optimizers.items():
                for index, state in optimizer.state_dict()["state"].items():
                    for key, value in state.items():
                        if isinstance(value, Tensor):
                            tensors[f"adam/{name}/{index}/{key}"] = value
                        elif value is not None:
                            tensors[f"adam/{name}/{index}/{key}{SCALAR_SUFFIX}"] = torch.as_tensor(
                                np.asarray(value)
                            )
        if not all(tensor.sum().isfinite() for tensor in tensors.values()):
            raise FloatingPointError("a weight is no longer finite")
        for index, (name, values) in enumerate(self.history.items()):
            tensors[f"log/{index:02}/{name}"] = torch.tensor(values)
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Load the output of `state_dict`, from a run of any format."""
        self.method.load_state_dict(strip_key_prefix(tensors, "weights/"))
        for key, values in sorted(strip_key_prefix(tensors, "log/").items()):
            self.history[key.partition("/")[2]] = values.tolist()
        matcher = self.method.matcher
        has_unused_neck = "weights/matcher.neck.weight" in tensors and not hasattr(matcher, "neck")
        for name, optimizer in self.optimizers.items():
            parameters = self.get_parameters(name)
            if has_unused_neck and name == "model":  # formats 1 and 2 gave its weight an index, but no state
                parameters.insert(len(get_trainable_parameters(matcher.encoder)), torch.empty(0))
            state_by_parameter: dict[Tensor, dict[str, Any]] = defaultdict(dict)
            for key, tensor in strip_key_prefix(tensors, f"adam/{name}/").items():
                index, state_key = key.split("/")
                parameter = parameters[int(index)]
                value = (
                    tensor.item()
                    if key.endswith(SCALAR_SUFFIX)
                    else _load_state_tensor(state_key, tensor, parameter)
                )
                state_by_parameter[parameter][state_key.removesuffix(SCALAR_SUFFIX)] = value
            state = {
                index: state_by_parameter[parameter]
                for index, parameter in enumerate(self.get_parameters(name))
                if parameter in state_by_parameter
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _check_parameters(self) -> None:
        """Raise if the method has added, replaced, frozen or unfrozen a parameter since it was built."""
        parameters = set(get_trainable_parameters(self.method))
        added_parameters = parameters - self._trainable_parameters
        removed_parameters = self._trainable_parameters - parameters
        if added_parameters or removed_parameters & self._optimized_parameters:
            names = [name for name, p in self.method.named_parameters() if p in added_parameters]
            change = f"the new trainable parameter {names[0]}" if names else "a frozen or deleted parameter"
            raise CasebenchError(
                f"{self.method.settings.method} has {change} at step {self.completed_step_count + 1:,}, but "
                "its optimizers are built before step 1. Create every trainable parameter in __init__, "
                "overwrite one with `copy_` or `.data`, and freeze one with `detach`."
            )

    def _restore_memory_format(self) -> None:
        """Fused Adam needs a parameter and its moments in one layout, and assigning `.data` may change it."""
        for parameter in self._optimized_parameters:
            if parameter.dim() == 4 and not parameter.is_contiguous(memory_format=torch.channels_last):
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

    def _compute_gradients(self, losses: dict[str, Tensor]) -> dict[str, dict[Tensor, Tensor]]:
        """Return each loss's gradients for the parameters of its own optimizer, by optimizer name."""
        gradients: dict[str, dict[Tensor, Tensor]] = {}
        if unknown_names := sorted(losses.keys() - self.optimizers.keys()):
            raise CasebenchError(
                f"{self.method.settings.method} returns a loss for {unknown_names[0]!r}, but its optimizers "
                f"are {', '.join(self.optimizers)}. Add one of that name in configure_optimizers()."
            )
        # "model" comes last, because its backward pass frees most of the graph.
        for name in sorted(losses, key=lambda name: name == "model"):
            parameters = self.get_parameters(name)
            losses[name].backward(inputs=parameters, retain_graph=name != "model")
            gradients[name] = {p: p.grad for p in parameters if p.grad is not None}
            self.optimizers[name].zero_grad()  # a parameter may belong to two optimizers
        return gradients


def _load_state_tensor(key: str, tensor: Tensor, parameter: Tensor) -> Tensor:
    """Return a copy of the optimizer state `tensor`. A moment gets the shape and layout of `parameter`."""
    if key == "step" or tensor.numel() != parameter.numel():
        return tensor.clone()
    if parameter.dim() == 4 and tensor.dim() == 1:  # formats 1 and 2 store it flat, channels last
        tensor = tensor.view(parameter.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
    return torch.empty_like(parameter).copy_(tensor.view(parameter.shape))
