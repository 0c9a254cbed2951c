"""From "A Discriminatively Learned CNN Embedding for Person Re-identification" (Zheng et al.)."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import cross_entropy

from casebench.methods.base import Matcher, Method, StepOutput, sum_weighted_losses
from casebench.methods.batch import Batch, BatchSpec
from casebench.methods.config import TrainConfig
from casebench.methods.hyperparameters import IdentityHyperparameters
from casebench.methods.label_info import LabelInfo
from casebench.methods.nn.heads import VerificationHead


@dataclass
class VerifIdentifHyperparameters(IdentityHyperparameters):
    verification_weight: float = 1.0
    dropout_rate: float = 0.9  # of the squared difference


class PooledMatcher(Matcher):
    """The embedding is the pooled feature, which the verification head trains, whatever the metric."""

    def forward(self, images: Tensor) -> Tensor:
        return self.features(images)


class VerifIdentif(Method):
    Hyperparameters = VerifIdentifHyperparameters  # type: ignore[assignment]
    needs = BatchSpec(two_per_identity=True)
    matcher_class = PooledMatcher

    def __init__(self, settings: TrainConfig, label_info: LabelInfo) -> None:
        super().__init__(settings, label_info)
        self.verifier = VerificationHead(self.matcher.width, self.hparams.dropout_rate)

    def forward(self, batch: Batch) -> StepOutput:
        features = self.matcher.features(batch.images)
        losses = {
            "identity": cross_entropy(
                self.logits(features), batch.identities, label_smoothing=self.hparams.label_smoothing
            ),
            "verification": self.verifier.all_pairs_loss(features, batch.identities),
        }
        return StepOutput({"model": sum_weighted_losses(losses, self.hparams.get_loss_weights())}, losses)
