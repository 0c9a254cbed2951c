"""A small sample of a method's embeddings, and its t-SNE."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from threadpoolctl import threadpool_limits

from casebench.core.sampling import KeyedRng
from casebench.report.scorecards.diagnostics import get_garment_colours
from casebench.scoring.evaluation import EvaluationJob
from casebench.scoring.retrieval.embedding_distances import EmbeddingDistances
from casebench.scoring.retrieval.ranking import RetrievalTask

MAX_IDENTITIES = 30  # as in the paper's figure
MAX_IMAGES_PER_IDENTITY = 12
MAX_COMPONENTS = 48
MIN_POINTS = 5
PERPLEXITY = 20
ITERATION_COUNT = 400


@dataclass(frozen=True, eq=False)
class Sample:
    points: np.ndarray  # (images, at most MAX_COMPONENTS): principal components, in float16
    people: np.ndarray  # identity labels, contiguous from 0
    outfits: np.ndarray  # outfit labels, contiguous from 0; empty if the dataset has none
    colours: np.ndarray | None = None  # (outfits, 2): of the upper and lower garments, where known


@lru_cache(maxsize=64)  # the page and the PDF plot the same samples
def compute_tsne(sample: Sample) -> np.ndarray:
    """Return (images, 2) t-SNE coordinates of `sample`, initialized with two principal components."""
    from sklearn.manifold import TSNE

    points = np.pad(sample.points.astype(np.float32), ((0, 0), (0, 1)))
    std = points[:, 0].std()
    if not std:
        return np.zeros((len(points), 2))
    perplexity = min(PERPLEXITY, (len(points) - 1) / 3)
    initial_positions = points[:, :2] * (1e-4 / std)
    tsne = TSNE(perplexity=perplexity, max_iter=ITERATION_COUNT, init=initial_positions, angle=0.8)
    # There are too few points to use several threads, so callers parallelize over samples instead.
    with threadpool_limits(1, "openmp"):
        return tsne.fit_transform(points)


def sample_embeddings(tasks: Sequence[RetrievalTask], job: EvaluationJob, metric: str) -> Sample | None:
    """Return a sample of the images of `tasks`, or None if there are too few.

    The selection depends only on the labels, so it is the same for every method.
    """
    ground_truth = job.ground_truth
    submission = job.submission
    embeddings = submission.distances
    assert isinstance(embeddings, EmbeddingDistances)
    used_query_rows = np.hstack([task.queries.rows for task in tasks])
    used_gallery_rows = np.hstack([task.gallery.rows for task in tasks])
    queries = ground_truth.queries[np.isin(submission.query_rows[ground_truth.queries.rows], used_query_rows)]
    gallery = ground_truth.gallery[
        np.isin(submission.gallery_rows[ground_truth.gallery.rows], used_gallery_rows)
    ]
    identities = np.r_[queries.identity, gallery.identity]
    outfits = np.r_[queries.outfit, gallery.outfit]

    indices = _select_images(identities, outfits, np.intersect1d(queries.identity, gallery.identity))
    if len(indices) < MIN_POINTS:
        return None
    query_rows = queries.rows[indices[indices < len(queries)]]
    gallery_rows = gallery.rows[indices[indices >= len(queries)] - len(queries)]
    points = np.concatenate(
        [
            embeddings.queries.values[submission.query_rows[query_rows]],
            embeddings.gallery.values[submission.gallery_rows[gallery_rows]],
        ]
    )

    dataset = job.dataset
    has_outfits = "outfit" in ground_truth.label_names
    outfit_keys = outfits if dataset and dataset.shares_outfits else np.c_[identities, outfits]
    _, first_indices, outfit_labels = np.unique(
        outfit_keys[indices], axis=0, return_index=True, return_inverse=True
    )
    colours = []
    if dataset and has_outfits:
        rows = [*dataset.query_items[query_rows].to_dicts(), *dataset.gallery_items[gallery_rows].to_dicts()]
        colours = [get_garment_colours(rows[index]) for index in first_indices]
    return Sample(
        points=_compute_principal_components(points, normalize=metric == "cosine"),
        people=np.unique_inverse(identities[indices])[1].astype(np.int16),
        outfits=(outfit_labels if has_outfits else outfit_labels[:0]).ravel().astype(np.int16),
        colours=np.array(colours) if colours and all(colours) else None,
    )


def _select_images(identities: np.ndarray, outfits: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the sorted indices of a deterministic sample of images of the identities `candidates`."""
    identity_order = KeyedRng("t-SNE", np.arange(len(candidates))).uniform("person").argsort()
    image_order = KeyedRng("t-SNE", np.arange(len(identities))).uniform("image").argsort()
    selections = [
        _select_across_outfits(image_order[identities[image_order] == identity], outfits)
        for identity in candidates[identity_order[:MAX_IDENTITIES]]
    ]
    return np.sort(np.concatenate(selections))


def _select_across_outfits(indices: np.ndarray, outfits: np.ndarray) -> np.ndarray:
    """Select from `indices`, one identity's shuffled images, round-robin over its outfits.

    Outfits are visited in label order, so identities that share many outfits contribute the same few.
    """
    indices = indices[outfits[indices].argsort(kind="stable")]
    rank_in_outfit = np.arange(len(indices)) - outfits[indices].searchsorted(outfits[indices])
    return indices[rank_in_outfit.argsort(kind="stable")[:MAX_IMAGES_PER_IDENTITY]]


def _compute_principal_components(points: np.ndarray, normalize: bool) -> np.ndarray:
    points = points.astype(float)
    points /= np.abs(points).max() or 1
    if normalize:
        norms = np.linalg.norm(points, axis=1, keepdims=True)
        points /= np.where(norms > 0, norms, 1)
    points -= points.mean(axis=0)
    # With fewer points than feature dimensions, the Gram matrix is smaller than the covariance matrix.
    eigenvalues, eigenvectors = np.linalg.eigh(points @ points.T)
    component_count = min(MAX_COMPONENTS, points.shape[1])
    components = (eigenvectors * np.sqrt(eigenvalues.clip(0)))[:, ::-1][:, :component_count]
    return (components / (np.abs(components).max() or 1)).astype(np.float16)
