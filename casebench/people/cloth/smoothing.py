"""Laplacian smoothing with a radius in metres, so that the result does not depend on mesh resolution."""

from math import ceil

import numpy as np

from casebench.geometry.jit import jit_kernel
from casebench.geometry.simd import LANE_COUNT, load_vector, multiply_add, store_vector

MIN_EDGE_LENGTH = 0.014  # metres; regions with shorter edges, such as the face, get a smaller sigma


class LaplacianSmoother:
    def __init__(self, vertices: np.ndarray, faces: np.ndarray) -> None:
        self._offsets, self._neighbours, self._mean_squared_lengths = _build_adjacency(vertices, faces)
        # In this order, the length of the loop over a vertex's neighbours is predictable.
        degrees = np.diff(self._offsets).astype(np.uint8)
        self._vertices_by_degree = degrees.argsort(kind="stable").astype(np.uint32)

    def smooth_values(
        self, values: np.ndarray, sigma: float, strength: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (V,) or (V, K) float32 `values` blurred by `sigma` metres, with per-vertex `strength`."""
        iteration_count = ceil(2 * (sigma / MIN_EDGE_LENGTH) ** 2)
        # One iteration adds step_size * mean_squared_length / 2 to the variance in each direction.
        step_sizes = np.minimum(2 * sigma**2 / iteration_count / self._mean_squared_lengths, np.float32(0.85))
        if strength is not None:
            step_sizes = step_sizes * strength
        columns = np.ascontiguousarray(values).reshape(len(values), -1)
        result = _diffuse_values(
            columns, self._offsets, self._neighbours, self._vertices_by_degree, step_sizes, iteration_count
        )
        return result.reshape(values.shape)


@jit_kernel
def _build_adjacency(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the adjacency in CSR form (offsets, neighbours), and each vertex's mean squared edge length."""
    offsets = np.zeros(len(vertices) + 1, np.uint32)
    neighbours = np.empty(faces.size, np.uint32)
    squared_lengths = np.zeros(len(vertices), np.float32)
    for vertex_index in faces.flat:
        offsets[vertex_index] += 1
    for vertex in range(len(vertices)):
        offsets[vertex + 1] += offsets[vertex]
    for face in range(len(faces)):
        for corner in range(3):
            start = faces[face, corner]
            end = faces[face, (corner + 1) % 3]
            offsets[start] -= 1
            neighbours[offsets[start]] = end
            for axis in range(3):
                squared_lengths[start] += (vertices[start, axis] - vertices[end, axis]) ** 2
    for vertex in range(len(vertices)):
        degree = max(offsets[vertex + 1] - offsets[vertex], 1)
        squared_lengths[vertex] = max(squared_lengths[vertex] / degree, 1e-9)
    return offsets, neighbours, squared_lengths


@jit_kernel
def _diffuse_values(
    values: np.ndarray,
    offsets: np.ndarray,
    neighbours: np.ndarray,
    vertex_order: np.ndarray,
    step_sizes: np.ndarray,
    iteration_count: int,
) -> np.ndarray:
    """Return the (V, K) `values` after `iteration_count` steps towards the mean of their neighbours."""
    moving_vertices = np.empty(len(values), np.uint32)
    moving_count = 0
    for vertex in vertex_order:
        moving_vertices[moving_count] = vertex
        moving_count += (step_sizes[vertex] > 0) & (offsets[vertex + 1] > offsets[vertex])

    result = np.empty(values.shape, np.float32)
    source = np.zeros((len(values), LANE_COUNT), np.float32)
    target = np.empty(source.shape, np.float32)
    for first_column in range(0, values.shape[1], LANE_COUNT):
        column_count = min(values.shape[1] - first_column, LANE_COUNT)
        for column in range(column_count):
            for row in range(len(values)):
                source[row, column] = values[row, np.uint64(first_column + column)]
        for row in range(len(values)):
            store_vector(target, row * LANE_COUNT, load_vector(source, row * LANE_COUNT))
        for _ in range(iteration_count):
            for index in range(moving_count):
                vertex = moving_vertices[index]
                edge, end_edge = np.uint64(offsets[vertex]), offsets[vertex + 1]
                step_size = step_sizes[vertex]
                inverse_degree = np.float32(1) / np.float32(np.int32(end_edge - edge))
                total = load_vector(source, vertex * LANE_COUNT) * (np.float32(1) - step_size)
                while edge < end_edge:
                    neighbour_values = load_vector(source, neighbours[edge] * LANE_COUNT)
                    total = multiply_add(step_size * neighbour_values, inverse_degree, total)
                    edge += np.uint64(1)
                store_vector(target, vertex * LANE_COUNT, total)
            source, target = target, source
        for column in range(column_count):
            for row in range(len(values)):
                result[row, np.uint64(first_column + column)] = source[row, column]
    return result
