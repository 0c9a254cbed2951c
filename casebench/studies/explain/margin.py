"""The score that is explained: how much nearer an image is to its match than to other identities."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.spatial.distance import cdist

from casebench.core.errors import CasebenchError
from casebench.core.progress import Progress, ignore_progress
from casebench.datasets.images import encode_lossless
from casebench.inference.loading import Embedder
from casebench.studies.explain.pairs import PairSample

FILL_LEVEL = 128  # of a hidden pixel in every channel; it has no hue, so that grey images stay grey


class MarginScorer:
    """The margin is the mean squared distance to the negatives, minus the squared distance to the match.

    Its unit is the mean squared distance from the queries to their negatives. It is linear in the embedding,
    and what makes an image resemble every identity alike cancels out.
    """

    def __init__(
        self, embedder: Embedder, root: Path, sample: PairSample, grey: bool, progress: Progress
    ) -> None:
        self._embedder = embedder
        self._grey = grey
        self._query_paths = [root / path for path in sample.queries["path"]]
        other_paths = [root / path for path in (*sample.match_paths, *sample.negatives["path"])]
        pair_count = len(sample.queries)
        self._queries, self._matches, self._negatives = np.split(
            self._embed_files(self._query_paths + other_paths, progress), [pair_count, 2 * pair_count]
        )
        self._is_negative = (
            sample.queries["identity"].to_numpy()[:, None] != sample.negatives["identity"].to_numpy()
        )
        self._unit = cdist(self._queries, self._negatives, "sqeuclidean")[self._is_negative].mean()
        if self._unit == 0:
            raise CasebenchError(
                f"{embedder.name} returns the same embedding for every identity, so there is nothing to "
                "explain. Check its weights and its input."
            )

    def score_queries(self) -> np.ndarray:
        """Return the margin of each pair, with nothing hidden."""
        return np.concatenate(
            [self._compute_margins(index, query[None]) for index, query in enumerate(self._queries)]
        )

    def score_masks(self, pair_index: int, image: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Return the margin of `image`, a pair's query, with only the pixels of each of `masks` visible."""
        # Files are the one input that every backend accepts, and they get the preprocessing of `embed`.
        with TemporaryDirectory() as directory:
            paths = [Path(directory, f"masked-{index}.bmp") for index in range(len(masks))]
            for path, mask in zip(paths, masks, strict=True):
                path.write_bytes(encode_lossless(np.where(mask[..., None], image, FILL_LEVEL), path.suffix))
            try:
                embeddings = self._embed_files(paths, ignore_progress)
            except CasebenchError as error:
                raise CasebenchError(
                    f"Cannot embed {self._query_paths[pair_index]} with some or all of its pixels set to "
                    f"grey level {FILL_LEVEL}: {error}"
                ) from error
        return self._compute_margins(pair_index, embeddings)

    def _embed_files(self, paths: list[Path], progress: Progress) -> np.ndarray:
        embeddings = self._embedder.embed(paths, progress, self._grey).astype(np.float64)
        if self._embedder.metric == "cosine":
            norms = np.linalg.norm(embeddings, axis=1, keepdims=True)
            np.divide(embeddings, norms, out=embeddings, where=norms > 0)
        return embeddings

    def _compute_margins(self, pair_index: int, embeddings: np.ndarray) -> np.ndarray:
        references = np.vstack([self._matches[pair_index], self._negatives[self._is_negative[pair_index]]])
        distances = cdist(embeddings, references, "sqeuclidean")
        return (distances[:, 1:].mean(1) - distances[:, 0]) / self._unit
