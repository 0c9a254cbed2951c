"""The range checks and loss weights that the built-in methods' hyperparameters share."""

from dataclasses import asdict, dataclass

FRACTION_NAMES = ("label_smoothing", "dropout_rate", "epsilon")
WEIGHT_SUFFIX = "_weight"


@dataclass
class LossHyperparameters:
    """No number may be negative. The field `same_pose_weight` is the weight of the loss "same pose"."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name in FRACTION_NAMES and not 0 <= value < 1:
                raise ValueError(f"{name} is {value}, but must be at least 0 and below 1")
            if isinstance(value, float | int) and value < 0:
                raise ValueError(f"{name} is {value}, but must not be negative")

    def get_loss_weights(self) -> dict[str, float]:
        """Return the weights by loss name, for `sum_weighted_losses`."""
        return {
            name.removesuffix(WEIGHT_SUFFIX).replace("_", " "): value
            for name, value in vars(self).items()
            if name.endswith(WEIGHT_SUFFIX)
        }


@dataclass
class IdentityHyperparameters(LossHyperparameters):
    label_smoothing: float = 0.0  # of the identity loss
