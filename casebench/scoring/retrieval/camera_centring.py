"""Subtract each camera's mean embedding, which removes what a camera's images share, such as a background."""

from dataclasses import replace

import numpy as np

from casebench.core.arrays import split_into_slices
from casebench.core.errors import CasebenchError
from casebench.scoring.retrieval.distances import CHUNK_ELEMENT_COUNT
from casebench.scoring.retrieval.embedding_distances import EmbeddingDistances
from casebench.scoring.retrieval.features import Features
from casebench.scoring.retrieval.labels import Labels


def subtract_camera_means(source: EmbeddingDistances, queries: Labels, gallery: Labels) -> EmbeddingDistances:
    """Return `source` with each camera's mean over `queries` and `gallery` subtracted from its embeddings.

    Under the cosine metric the embeddings are normalized first, so their norms do not affect the result.
    """
    splits = ((source.queries, queries), (source.gallery, gallery))
    # One copy serves both splits if they share a matrix. Rows in neither split stay unchanged.
    outputs = {
        features: features.values.astype(features.dtype) for features in {source.queries, source.gallery}
    }
    chunk_size = CHUNK_ELEMENT_COUNT // source.gallery.values.shape[1]

    def read_rows(features: Features, rows: np.ndarray) -> np.ndarray:
        vectors = features.values[rows].astype(np.float64)
        if source.metric == "cosine":
            norms = features.norms[rows, None]
            vectors /= np.where(norms > 0, norms, 1)
        return vectors

    for camera in np.union1d(queries.camera, gallery.camera):
        chunks = []
        for features, labels in splits:
            rows = labels.rows[labels.camera == camera]
            if len(rows):
                chunks += [(features, rows[chunk]) for chunk in split_into_slices(len(rows), chunk_size)]
        image_count = sum(len(rows) for _, rows in chunks)
        if image_count == 1:
            features, [row] = chunks[0]
            raise CasebenchError(
                f"{features.format_location(row)} is the only image of its camera, so subtracting the "
                "camera's mean would erase it. Omit --subtract-camera-mean (subtract_camera_mean=)."
            )
        mean = sum(read_rows(*chunk).sum(axis=0) for chunk in chunks) / image_count
        for features, rows in chunks:
            outputs[features][rows] = read_rows(features, rows) - mean

    centred = {features: Features(values, features.format_location) for features, values in outputs.items()}
    return replace(source, queries=centred[source.queries], gallery=centred[source.gallery])
