"""Choose the "same identity" threshold of a search."""

import math
from numbers import Real

from casebench.core.errors import CasebenchError
from casebench.inference.base import InferenceConfig
from casebench.inference.calibration import Threshold, read_calibration
from casebench.inference.loading import ModelSource, classify_source
from casebench.methods.named_models import resolve_model_path
from casebench.methods.run import read_finished_run
from casebench.studies.search.constants import DEFAULT_FALSE_ACCEPT_RATE


def choose_threshold(
    model: ModelSource,
    options: InferenceConfig,
    metric: str | None,
    threshold: float | None,
    false_accept_rate: float | None,
) -> tuple[float | None, float | None]:
    """Return the distance threshold and its calibrated false accept rate. Each is None if it is unknown."""
    if threshold is not None:
        if false_accept_rate is not None:
            raise CasebenchError("Set threshold (--threshold) or false_accept_rate (--far), but not both.")
        if not (isinstance(threshold, Real) and 0 < threshold < math.inf):
            raise CasebenchError(f"threshold (--threshold) is {threshold!r}, but must be a positive number.")
        return float(threshold), None
    by_rate = {point.false_accept_rate: point for point in _read_thresholds(model, options, metric)}
    if point := by_rate.get(DEFAULT_FALSE_ACCEPT_RATE if false_accept_rate is None else false_accept_rate):
        return point.distance, point.false_accept_rate
    if false_accept_rate is None:
        return None, None
    reason = (
        f"the model is calibrated only at {', '.join(map(str, by_rate))}. Choose one of those, or set"
        if by_rate
        else "no threshold is calibrated for this model and its options. Set"
    )
    raise CasebenchError(
        f"false_accept_rate (--far) is {false_accept_rate!r}, but {reason} threshold (--threshold)."
    )


def _read_thresholds(model: ModelSource, options: InferenceConfig, metric: str | None) -> list[Threshold]:
    """Return the calibrated thresholds of `model`, unless `options` or `metric` change its distances."""
    if callable(model) or classify_source(model) != "run":
        return []
    run = read_finished_run(resolve_model_path(model))
    if options.flip or options.resize != InferenceConfig.resize or metric not in (None, run.settings.metric):
        return []
    calibration = read_calibration(run.folder)
    return calibration.thresholds if calibration else []
