"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), with sparse matrices instead of dense all-pairs ones."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import sparse

from casebench.core.arrays import split_into_slices
from casebench.core.thread_pool import parallel_map
from casebench.scoring.config import Reranking
from casebench.scoring.retrieval.distances import CHUNK_ELEMENT_COUNT, DistanceBlock, Distances
from casebench.scoring.retrieval.embedding_distances import FLOAT32, EmbeddingDistances
from casebench.scoring.retrieval.features import Features


class RerankedDistances(Distances):
    """A weighted sum of the Jaccard distance between neighbour sets and the normalized squared distance.

    The neighbour graph has one node for each of `queries` and `gallery`.
    """

    def __init__(
        self, source: EmbeddingDistances, queries: np.ndarray, gallery: np.ndarray, config: Reranking
    ):
        self._blend = config.blend
        # Nodes are sorted by content, so that ties among neighbours do not depend on the input order.
        queries = queries[np.argsort(source.queries.content_ids[queries])]
        gallery = gallery[source.argsort_gallery(gallery)]
        self._query_to_node = np.full(len(source.queries.values), -1)
        self._gallery_to_node = np.full(len(source.gallery.values), -1)
        self._query_to_node[queries] = np.arange(len(queries))
        self._gallery_to_node[gallery] = len(queries) + np.arange(len(gallery))
        node_features = Features(
            np.concatenate([source.queries.values[queries], source.gallery.values[gallery]]), str
        )
        self._node_distances = EmbeddingDistances(node_features, node_features, source.metric)

        neighbours, self._max_squared_distances = _find_nearest_neighbours(
            self._node_distances, max(config.k1 + 1, config.k2)
        )
        encodings = _build_expanded_reciprocal_sets(neighbours, config.k1)
        nodes = np.repeat(np.arange(len(neighbours)), np.diff(encodings.indptr))
        distances = self._node_distances.compute_squared_distances(nodes, encodings.indices, FLOAT32)
        weights = np.exp(-distances / self._max_squared_distances[nodes])
        encodings.data = weights / np.bincount(nodes, weights)[nodes]
        # Local query expansion: average the encodings of each node's k2 nearest neighbours.
        self._encodings = (
            _build_knn_graph(neighbours, config.k2) @ encodings / min(config.k2, len(neighbours))
        )

    def argsort_gallery(self, gallery: np.ndarray) -> np.ndarray:
        return np.argsort(self._gallery_to_node[gallery])

    def iter_blocks(self, queries: np.ndarray, gallery: np.ndarray) -> Iterator[DistanceBlock]:
        query_nodes = self._query_to_node[queries]
        gallery_nodes = self._gallery_to_node[gallery]
        inverted_index = self._encodings[gallery_nodes].T.tocsr()
        duplicates, originals = self._node_distances.gallery.find_duplicates(gallery_nodes)

        def read_rows(block: DistanceBlock, nodes: np.ndarray, rows: slice) -> np.ndarray:
            assert block.offsets is not None
            values = block.read_rows(rows)
            for row, offset, node in zip(values, block.offsets[rows], nodes[rows], strict=True):
                entries = slice(*self._encodings.indptr[node : node + 2])
                postings = inverted_index[self._encodings.indices[entries]]
                query_weights = self._encodings.data[entries].repeat(np.diff(postings.indptr))
                min_weights = np.minimum(postings.data, query_weights)
                intersections = np.bincount(postings.indices, min_weights, len(gallery_nodes))
                jaccard_distances = 1 - intersections / (2 - intersections)
                scale = 2 * self._blend / self._max_squared_distances[node]
                row[:] = (1 - self._blend) * jaccard_distances + (row + offset) * scale
                row[duplicates] = row[originals]
            return values

        start = 0
        for block in self._node_distances.iter_blocks(query_nodes, gallery_nodes):
            yield DistanceBlock(block.query_count, partial(read_rows, block, query_nodes[start:]))
            start += block.query_count


def _find_nearest_neighbours(distances: EmbeddingDistances, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's `k` nearest nodes, starting with itself, and its maximum squared distance."""
    nodes = np.arange(len(distances.gallery.values))
    k = min(k, len(nodes))

    def search_chunk(block: DistanceBlock, start: int, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        assert block.offsets is not None
        values = block.read_rows(rows)
        max_distances = 2 * (values.max(axis=1) + block.offsets[rows])
        values[np.arange(len(values)), nodes[start:][rows]] = -np.inf
        neighbours = np.empty((len(values), k), int)
        for row, row_neighbours in zip(values, neighbours, strict=True):
            candidates = np.flatnonzero(row <= np.partition(row, k - 1)[k - 1])
            row_neighbours[:] = candidates[row[candidates].argsort(kind="stable")[:k]]
        return neighbours, np.where(max_distances > 0, max_distances, 1)

    chunk_results = []
    start = 0
    for block in distances.iter_blocks(nodes, nodes):
        chunks = split_into_slices(block.query_count, CHUNK_ELEMENT_COUNT // len(nodes))
        chunk_results += list(parallel_map(partial(search_chunk, block, start), chunks))
        start += block.query_count
    neighbours, max_distances = zip(*chunk_results, strict=True)
    return np.concatenate(neighbours), np.concatenate(max_distances)


def _build_knn_graph(neighbours: np.ndarray, k: int) -> sparse.csr_array:
    """Return the adjacency matrix that links each node to its first `k` `neighbours`."""
    columns = neighbours[:, :k]
    row_starts = np.arange(len(columns) + 1) * columns.shape[1]
    return sparse.csr_array((np.ones(columns.size), columns.flatten(), row_starts), shape=(len(columns),) * 2)


def _build_reciprocal_sets(neighbours: np.ndarray, k: int) -> sparse.csr_array:
    """Return the adjacency matrix of mutual `k` nearest neighbours, including each node itself."""
    graph = _build_knn_graph(neighbours, k + 1)
    return graph * graph.T


def _build_expanded_reciprocal_sets(neighbours: np.ndarray, k1: int) -> sparse.csr_array:
    """Add to each `k1`-reciprocal set its members' `k1 / 2`-reciprocal sets that lie over 2/3 within it."""
    full_sets = _build_reciprocal_sets(neighbours, k1)
    half_sets = _build_reciprocal_sets(neighbours, round(k1 / 2))
    overlaps = ((full_sets @ half_sets.T) * full_sets).tocsr()
    overlaps.data = (3 * overlaps.data > 2 * half_sets.sum(axis=1)[overlaps.indices]).astype(float)
    expanded_sets = (full_sets + overlaps @ half_sets).tocsr()
    expanded_sets.eliminate_zeros()
    return expanded_sets
