"""Verification and open-set identification: scores that apply one distance threshold to every query."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from casebench.core.arrays import split_into_slices
from casebench.core.errors import CasebenchError
from casebench.scoring.retrieval.distances import CHUNK_ELEMENT_COUNT
from casebench.scoring.retrieval.labels import GalleryIndex, OutfitRule
from casebench.scoring.retrieval.ranking import RetrievalTask
from casebench.scoring.retrieval.roc import OperatingPoint, PairChunk, RocCurve, choose_thresholds

SAMPLED_QUERY_COUNT = 256  # for the grid of thresholds
TASK_LABELS = {
    "verification": "TAR at FAR",
    "open-set": "DIR at FPIR",
    "open-set-unknown": "DIR at FPIR of unknown queries",
}


@dataclass(frozen=True, eq=False)
class Verification:
    genuine_pairs: int
    impostor_pairs: int
    unknown_queries: int  # whose identity is not in their gallery, summed over trials
    points: list[OperatingPoint]  # `task` is a key of TASK_LABELS
    roc: np.ndarray  # rows of threshold, FAR and TAR, where distances up to the threshold are accepted

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable fields, which exclude the curve."""
        return {name: value for name, value in asdict(self).items() if name != "roc"}


def compute_verification(
    tasks: Sequence[RetrievalTask], outfit_rule: OutfitRule, rates: Sequence[float], seed: int
) -> Verification:
    """Return the scores at the false accept `rates`, over the pairs of all `tasks`, except junk."""
    tasks = [task for task in tasks if len(task.queries) and len(task.gallery)]
    identities = np.unique(np.concatenate([task.queries.identity for task in tasks]))
    iter_chunks = partial(_iter_pair_chunks, tasks, outfit_rule, identities)
    stride = math.ceil(sum(len(task.queries) for task in tasks) / SAMPLED_QUERY_COUNT)
    sampled_tasks = [replace(task, queries=task.queries[::stride]) for task in tasks]
    thresholds = choose_thresholds(_iter_pair_chunks(sampled_tasks, outfit_rule, identities))

    nearest_by_chunk = {}

    def iter_recorded_chunks() -> Iterator[PairChunk]:
        for index, chunk in enumerate(iter_chunks()):
            if index not in nearest_by_chunk:
                nearest = [np.fmin.reduce(values, axis=1) for values in (chunk.genuine, chunk.impostor)]
                nearest_by_chunk[index] = (chunk.identities, *nearest)
            yield chunk

    curve = RocCurve(iter_recorded_chunks, thresholds, len(identities))
    if not curve.impostor_counts[-1]:
        raise CasebenchError("--verification (verification=) needs two identities or more, and there is one.")
    points = curve.compute_operating_points("verification", rates, seed)

    # Each query is searched twice: in its gallery, and in that gallery without its identity.
    codes, nearest_match, nearest_impostor = map(np.concatenate, zip(*nearest_by_chunk.values(), strict=True))
    is_unknown = np.concatenate([~np.isin(task.queries.identity, task.gallery.identity) for task in tasks])
    identified = np.where(nearest_match >= nearest_impostor, np.inf, nearest_match)
    for task_name, non_mated in (
        ("open-set", nearest_impostor),
        ("open-set-unknown", np.where(is_unknown, nearest_impostor, np.nan)),
    ):
        searches = [PairChunk(codes, identified[:, None], non_mated[:, None])]
        search_curve = RocCurve(searches.copy, choose_thresholds(searches), len(identities))
        points += search_curve.compute_operating_points(task_name, rates, seed)

    convert_units = tasks[0].distances.convert_to_metric_units
    counts = np.column_stack([curve.impostor_counts, curve.genuine_counts])
    return Verification(
        genuine_pairs=int(curve.genuine_counts[-1]),
        impostor_pairs=int(curve.impostor_counts[-1]),
        unknown_queries=int(is_unknown.sum()),
        points=[
            replace(point, threshold=float(convert_units(np.array(point.threshold)))) for point in points
        ],
        roc=np.column_stack([convert_units(thresholds[1:]), counts[1:] / counts[-1]]),
    )


def _iter_pair_chunks(
    tasks: Sequence[RetrievalTask], outfit_rule: OutfitRule, identities: np.ndarray
) -> Iterator[PairChunk]:
    """Yield the distances of the queries of `tasks`, in order. `identities` is sorted."""
    for task in tasks:
        gallery = GalleryIndex(task.gallery[task.distances.argsort_gallery(task.gallery.rows)], outfit_rule)
        start = 0
        for block in task.distances.iter_blocks(task.queries.rows, gallery.labels.rows):
            block_queries = task.queries[start : start + block.query_count]
            start += block.query_count
            for rows in split_into_slices(block.query_count, CHUNK_ELEMENT_COUNT // len(task.gallery)):
                values = block.read_rows(rows)
                if block.offsets is not None:
                    values += block.offsets[rows, None].astype(values.dtype)
                elif values.max() == np.inf:
                    raise CasebenchError(
                        "--verification (verification=) needs the distance of every query-gallery pair, and "
                        "the submission lists only some. Submit all pairs, a matrix or embeddings."
                    )
                queries = block_queries[rows]
                columns, is_same_identity, is_match = gallery.find_same_identity_images(queries)
                genuine = np.where(is_match, np.take_along_axis(values, columns, axis=1), np.nan)
                values[is_same_identity.nonzero()[0], columns[is_same_identity]] = np.nan
                yield PairChunk(identities.searchsorted(queries.identity), genuine, values)
