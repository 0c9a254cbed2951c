"""PCB, from "Beyond Part Models: Person Retrieval with Refined Part Pooling" (Sun et al., 2018)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from casebench.methods.base import LastStrideOneMatcher, Method, StepOutput
from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.config import TrainConfig
from casebench.methods.hyperparameters import IdentityHyperparameters
from casebench.methods.label_info import LabelInfo
from casebench.methods.nn.encoder import pool_stripes
from casebench.methods.nn.heads import build_identity_classifier

STRIPE_COUNT = 6
REDUCED_DIM = 256


class StripeMatcher(LastStrideOneMatcher):
    has_neck = False

    def features(self, images: Tensor) -> Tensor:
        return pool_stripes(self.encoder.forward_features(images), STRIPE_COUNT)

    def forward(self, images: Tensor) -> Tensor:
        return normalize(self.features(images), dim=2).flatten(1)


class Pcb(Method):
    Hyperparameters = IdentityHyperparameters  # type: ignore[assignment]
    needs = BatchSpec(two_per_identity=True)
    matcher_class = StripeMatcher

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        super().__init__(settings, label_info)
        self.remove_classifier()
        self.reduce = nn.Sequential(
            nn.Linear(self.matcher.width, REDUCED_DIM, bias=False), nn.BatchNorm1d(REDUCED_DIM), nn.ReLU()
        )
        self.classifiers = nn.ModuleList(
            build_identity_classifier(REDUCED_DIM, label_info.identity_count) for _ in range(STRIPE_COUNT)
        )

    def forward(self, batch: Batch) -> StepOutput:
        features = self.matcher.features(batch.images).flatten(0, 1)
        features = self.reduce(features).view(-1, STRIPE_COUNT, REDUCED_DIM)
        stripe_logits = [classifier(features[:, index]) for index, classifier in enumerate(self.classifiers)]
        logits = torch.stack(stripe_logits, 1).float().flatten(0, 1)
        loss = STRIPE_COUNT * cross_entropy(
            logits,
            batch.identities[:, None].expand(-1, STRIPE_COUNT).flatten(),
            label_smoothing=self.hparams.label_smoothing,
        )
        return StepOutput({"model": loss}, {"identity": loss})
