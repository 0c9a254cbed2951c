"""Learning rate schedules."""

import math
from bisect import bisect

# The bag-of-tricks recipe divides the learning rate by ten after 40 and 70 of its 120 epochs.
STEP_MILESTONES = (40 / 120, 70 / 120)


def compute_lr_factor(step: int, step_count: int, scheduler: str = "cosine", warmup: float = 0.1) -> float:
    """Return the learning rate multiplier of the zero-based `step`. The `warmup` fraction rises linearly."""
    warmup_step_count = math.ceil(warmup * step_count)
    if step < warmup_step_count:
        return (step + 1) / warmup_step_count
    decay_fraction = (step - warmup_step_count) / (step_count - warmup_step_count)
    match scheduler:
        case "cosine":
            return (1 + math.cos(math.pi * decay_fraction)) / 2
        case "linear":
            return 1 - decay_fraction
        case "step":
            return 0.1 ** bisect(STEP_MILESTONES, step / step_count)
    return 1.0
