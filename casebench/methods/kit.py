"""The public API for plugins. These names are stable across releases."""

from casebench.methods.base import Matcher, Method, StepOutput
from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.nn.losses import (
    batch_all_triplet_loss,
    batch_hard_triplet_loss,
    supervised_contrastive_loss,
)
from casebench.methods.nn.transforms import grey
from casebench.methods.registry import register

__all__ = [
    "Batch",
    "BatchSpec",
    "Matcher",
    "Method",
    "StepOutput",
    "batch_all_triplet_loss",
    "batch_hard_triplet_loss",
    "grey",
    "register",
    "supervised_contrastive_loss",
]
