"""SVDNet, from "SVDNet for Pedestrian Retrieval" (Sun et al., 2017)."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from casebench.methods.base import Matcher, Method, StepOutput
from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.config import TrainConfig
from casebench.methods.hyperparameters import IdentityHyperparameters

STAGE_COUNT = 14  # after stage 0: seven iterations of restraint and relaxation
FIRST_ITERATION_START = 0.3  # as a fraction of the run


class EigenMatcher(Matcher):
    def __init__(self, settings: TrainConfig) -> None:
        super().__init__(settings)
        self.eigenlayer = nn.Linear(self.encoder.feature_dim, self.width, bias=False)

    @property
    def width(self) -> int:
        return self.encoder.feature_dim // 2

    def features(self, images: Tensor, freeze_eigenlayer: bool = False) -> Tensor:
        weight = self.eigenlayer.weight
        return linear(self.encoder(images), weight.detach() if freeze_eigenlayer else weight).float()


class SvdNet(Method):
    """In odd stages the eigenlayer is orthogonal and frozen. In even stages it is trained."""

    Hyperparameters = IdentityHyperparameters  # type: ignore[assignment]
    needs = BatchSpec(two_per_identity=True)
    matcher_class = EigenMatcher
    stages = tuple(
        FIRST_ITERATION_START + (1 - FIRST_ITERATION_START) * index / STAGE_COUNT
        for index in range(STAGE_COUNT)
    )

    def begin_stage(self, before: int) -> None:
        if self.stage % 2:
            weight = self.matcher.eigenlayer.weight
            weight.copy_(orthogonalize_weight(weight.cpu()))

    def forward(self, batch: Batch) -> StepOutput:
        features = self.matcher.features(batch.images, freeze_eigenlayer=bool(self.stage % 2))
        loss = cross_entropy(
            self.logits(features), batch.identities, label_smoothing=self.hparams.label_smoothing
        )
        return StepOutput({"model": loss}, {"identity": loss})


def orthogonalize_weight(weight: Tensor) -> Tensor:
    """Return U S for W = U S Vt, which preserves distances. `weight` is (out, in), the transpose of W."""
    rotation, singular_values, basis = torch.linalg.svd(weight, full_matrices=False)
    # Each new row takes the index and sign of the most similar old row, so that the classifier stays valid.
    old_indices, new_indices = linear_sum_assignment(rotation.abs(), maximize=True)
    scales = rotation[old_indices, new_indices].sign() * singular_values[new_indices]
    rows: Tensor = scales[:, None] * basis[new_indices]
    return rows
