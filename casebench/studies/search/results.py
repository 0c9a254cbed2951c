"""What `search` returns."""

from dataclasses import asdict, dataclass
from typing import Any

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Match:
    path: str
    distance: float
    is_match: bool | None  # None without a threshold


@dataclass(frozen=True)
class QueryResult:
    query: str
    matches: list[Match]  # nearest first


@dataclass(frozen=True)
class SkippedFile:
    path: str
    reason: str


@dataclass(frozen=True)
class Search:
    model: str
    metric: str
    threshold: float | None  # a distance strictly below it is a match
    false_accept_rate: float | None  # on validation data; None unless `threshold` is calibrated
    gallery_count: int
    embedded_count: int  # the distinct images that were not in the index
    skipped: list[SkippedFile]
    results: list[QueryResult]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable values that `search --json` prints."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def describe_threshold(self) -> str:
        if self.threshold is None:
            return "No threshold is calibrated for this model and its options, so no match is marked."
        text = f"A match has a distance below {self.threshold:.4g}"
        if self.false_accept_rate is None:
            return f"{text}."
        return f"{text} (a false accept rate of {100 * self.false_accept_rate:g}% on validation data)."
