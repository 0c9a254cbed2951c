"""The options that change a score. The CLI imports this module for --help, so it imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from casebench.core.errors import CasebenchError
from casebench.core.files import StrPath
from casebench.core.validation import check_choice

METRICS = ("euclidean", "cosine")
AP_TYPES = ("step", "trapezoid")
UNMATCHED_POLICIES = ("skip", "zero")
MATRIX_TYPES = ("distance", "similarity")
TEMPLATE_FORMATS = ("ranking", "pairs", "embeddings", "matrix")
MAX_NEIGHBOURS = 200
DEFAULT_FALSE_ACCEPT_RATES = (0.1, 0.01, 0.001, 0.0001)
MAX_FALSE_ACCEPT_RATE_COUNT = 32


@dataclass(frozen=True)
class Reranking:
    """The parameters of k-reciprocal re-ranking. The defaults are those of Zhong et al."""

    k1: int = 20
    k2: int = 6
    blend: float = 0.3  # the paper's lambda: the weight of the original distance

    def __post_init__(self) -> None:
        if not (1 <= self.k1 <= MAX_NEIGHBOURS and 1 <= self.k2 <= MAX_NEIGHBOURS and 0 <= self.blend <= 1):
            raise CasebenchError(
                f"Re-ranking needs k1 and k2 from 1 to {MAX_NEIGHBOURS}, and blend (lambda) from 0 to 1. "
                f"Got k1={self.k1}, k2={self.k2} and blend={self.blend}."
            )


@dataclass(frozen=True)
class ScoringConfig:
    """The parameters of `evaluate` that apply to every submission and protocol."""

    metric: str | None = None
    ap: str = "step"
    unmatched: str = "skip"
    rerank: Reranking | bool = False
    seed: int = 0  # of the bootstrap intervals and the paired test
    _: KW_ONLY
    matrix_type: str | None = None  # for a matrix whose file does not declare it
    ignore_cameras: bool = False
    subtract_camera_mean: bool = False
    names: StrPath | None = None  # a file that lists the images of a .npy submission
    verification: Sequence[float] | bool = False  # the false accept rates, or True for the default ones

    def __post_init__(self) -> None:
        if self.metric is not None:
            check_choice("metric", self.metric, METRICS)
        if self.matrix_type is not None:
            check_choice("matrix_type", self.matrix_type, MATRIX_TYPES)
        check_choice("ap", self.ap, AP_TYPES)
        check_choice("unmatched", self.unmatched, UNMATCHED_POLICIES)
        if not isinstance(self.verification, bool) and not _are_valid_rates(self.verification):
            raise CasebenchError(
                f"verification (--far) must be True, or a list of up to {MAX_FALSE_ACCEPT_RATE_COUNT} false "
                f"accept rates above 0 and at most 0.5. Got {self.verification!r}."
            )
        if self.subtract_camera_mean and self.ignore_cameras:
            raise CasebenchError(
                "--subtract-camera-mean (subtract_camera_mean=) needs the camera labels that --no-cameras "
                "(ignore_cameras=) discards. Omit one of them."
            )

    @property
    def reranking(self) -> Reranking | None:
        return Reranking() if self.rerank is True else self.rerank or None

    @property
    def false_accept_rates(self) -> tuple[float, ...]:
        """The rates of the verification scores, in descending order. Empty if those are not requested."""
        if self.verification is True:
            return DEFAULT_FALSE_ACCEPT_RATES
        return tuple(sorted(set(map(float, self.verification or ())), reverse=True))


def _are_valid_rates(rates: object) -> bool:
    if not isinstance(rates, list | tuple) or len(rates) > MAX_FALSE_ACCEPT_RATE_COUNT:
        return False
    return all(isinstance(rate, float) and 0 < rate <= 0.5 for rate in rates)
