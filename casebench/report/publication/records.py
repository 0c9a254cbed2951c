"""One method's scores on one test for one seed, from a leaderboard or from a stored result."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from casebench.datasets.constants import GREY_SPLITS, format_grey_label
from casebench.report.boards import Board
from casebench.scoring.results import SCORE_NAMES

SETTING_BY_PROTOCOL = {
    "clothes-changing": "CC",
    "same-clothes": "SC",
    "general": "General",
    "standard": "Standard",
}
_GENERATED_NAMES = {name.lower(): name for name in ("SMPL-reID", "Div-Market")}


@dataclass(frozen=True)
class TestSpec:
    """A dataset under one setting. Scores are comparable if their specs are equal."""

    fingerprint: str
    protocol: str
    variants: tuple[str, ...] = ()  # whatever else changes the scores, such as "grey query"
    dataset: str = field(default="", compare=False)
    edition: str | None = field(default=None, compare=False)
    changes_clothes: bool = field(default=False, compare=False)

    @property
    def dataset_heading(self) -> str:
        """The dataset's name, with its edition unless that is a default one."""
        name = _GENERATED_NAMES.get(self.dataset, self.dataset)
        edition = (self.edition or "").removeprefix(f"{self.dataset}-")
        return name if re.fullmatch(r"(v\d+)?", edition) else f"{name} ({edition})"

    @property
    def setting_heading(self) -> str:
        protocol = "clothes-changing" if self.changes_clothes and self.protocol == "market" else self.protocol
        is_implied = protocol == "market" and self.variants
        return ", ".join(
            [*([] if is_implied else [SETTING_BY_PROTOCOL.get(protocol, protocol)]), *self.variants]
        )


@dataclass(frozen=True, eq=False)
class ScoreRecord:
    method: str
    test: TestSpec
    scores: Mapping[str, float | None]  # fractions, by name
    details: Mapping[str, str | None]  # such as the backbone. Seeds of one method agree on these
    seed: int | None = None  # the training seed, where it is known

    @property
    def is_lower_bound(self) -> bool:
        """Whether some matches were not ranked, so that the true mAP may be higher."""
        return self.scores["mINP"] is None


def split_grey_label(name: str) -> tuple[str, str | None]:
    """Split a name such as "mine, grey query" into "mine" and the grey setting."""
    for grey in GREY_SPLITS:
        if name.endswith(suffix := f", {format_grey_label(grey)}"):
            return name.removesuffix(suffix), grey
    return name, None


def build_record(result: Any, method: str, grey: str | None = None) -> ScoreRecord:
    """Return the record of `result`, which is a `Result` or has its attributes, under the name `method`."""
    method, method_grey = split_grey_label(method)
    grey = grey or method_grey
    variants = [format_grey_label(grey)] if grey else []
    if result.ap != "step":
        variants.append(f"{result.ap} AP")
    if result.unmatched and not result.skipped:
        variants.append("unmatched as zero")
    steps = {" + camera centring": result.camera_centred, " + re-ranking": result.reranking}
    post_processing = "".join(text for text, is_applied in steps.items() if is_applied)
    return ScoreRecord(
        method=method + post_processing,
        test=TestSpec(
            fingerprint=result.fingerprint,
            protocol=result.protocol,
            variants=tuple(variants),
            dataset=result.dataset,
            edition=result.edition,
            changes_clothes=result.changes_clothes,
        ),
        scores={name: getattr(result, name) for name in SCORE_NAMES},
        details={
            "distance": result.distance,
            "post-processing": post_processing.removeprefix(" + ") or "none",
            "re-ranking": result.reranking
            and "k1={k1}, k2={k2}, lambda={blend}".format(**vars(result.reranking)),
        },
    )


def iterate_board_records(boards: Sequence[Board]) -> Iterator[ScoreRecord]:
    """Yield a record for each scorecard of `boards`. Neither two boards nor two standings are merged."""
    board_counts: Counter[TestSpec] = Counter()
    for board in boards:
        if not board.standings:
            continue
        # A benchmark's grey test differs from the colour test only in its title.
        greys = [grey for grey in GREY_SPLITS if f", {format_grey_label(grey)}," in f"{board.title},"]
        test = build_record(board.reference_result, "", next(iter(greys), None)).test
        board_counts[test] += 1
        extra_variants = (board.title,) if board_counts[test] > 1 else ()
        name_counts: Counter[tuple[object, ...]] = Counter()
        for standing in board.standings:
            record = build_record(standing.cards[0].result, standing.label, next(iter(greys), None))
            test = replace(record.test, variants=record.test.variants + extra_variants)
            details = {**record.details, **standing.details}
            name_counts[key := (record.method, test, *details.values())] += 1
            if name_counts[key] > 1:
                details["entry"] = f"entry {name_counts[key]}"
            for scorecard in standing.cards:
                yield ScoreRecord(record.method, test, scorecard.result.scores, details)
