"""Skinned submeshes: lofting and clipping."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from casebench.geometry.jit import jit_kernel
from casebench.people.skeleton import JOINT_COUNT

NO_HEM_DISTANCE = 1.0  # the `hem_distance` of a submesh that has no hem


@dataclass(frozen=True)
class Submesh:
    vertices: np.ndarray  # (V, 3) float32
    faces: np.ndarray  # (F, 3) uint32
    weights: np.ndarray  # (V, 22) float32 skin weights
    hem_distance: np.ndarray  # (V,) float32: metres to the nearest hem
    source_indices: np.ndarray  # (V,) index of the body vertex that each vertex derives from, or -1

    def cut_hem(self, signed_distance: np.ndarray) -> Submesh:
        """Return the result of `clip_faces`, with the new boundary recorded in `hem_distance`."""
        signed_distance = signed_distance.astype(np.float32, copy=False)
        submesh = replace(self, hem_distance=np.minimum(self.hem_distance, signed_distance))
        return submesh.clip_faces(signed_distance)

    def clip_faces(self, signed_distance: np.ndarray) -> Submesh:
        """Return the region where the per-vertex `signed_distance` is positive, split exactly at zero."""
        faces, endpoints, fractions = _clip_triangles(
            self.faces, signed_distance.astype(np.float32, copy=False)
        )
        return Submesh(
            vertices=_interpolate_edges(self.vertices, endpoints, fractions),
            faces=faces,
            weights=_interpolate_edges(self.weights, endpoints, fractions),
            hem_distance=_interpolate_edges(self.hem_distance[:, None].copy(), endpoints, fractions)[:, 0],
            source_indices=self.source_indices[np.where(fractions < 0.5, *endpoints.T)],
        )

    def offset_vertices(self, offsets: np.ndarray) -> Submesh:
        """Return a copy with `offsets` added to the vertices."""
        return replace(self, vertices=(self.vertices + offsets).astype(np.float32, copy=False))


def loft_rings(grid: np.ndarray, weights: np.ndarray, hem_distance: float = NO_HEM_DISTANCE) -> Submesh:
    """Return a tube through the (ring, spoke, 3) points of `grid`, whose rings run from top to bottom."""
    vertices = grid.reshape(-1, 3).astype(np.float32)
    vertex_weights = np.empty((len(vertices), JOINT_COUNT), np.float32)
    vertex_weights[:] = weights
    return Submesh(
        vertices=vertices,
        faces=_make_tube_faces(*grid.shape[:2]),
        weights=vertex_weights,
        hem_distance=np.full(len(vertices), hem_distance, np.float32),
        source_indices=np.full(len(vertices), -1),
    )


@cache
def _make_tube_faces(ring_count: int, spoke_count: int) -> np.ndarray:
    indices = np.arange(ring_count * spoke_count, dtype=np.uint32).reshape(ring_count, spoke_count)
    upper = indices[:-1]
    lower = indices[1:]
    next_upper = np.roll(upper, -1, 1)
    next_lower = np.roll(lower, -1, 1)
    return np.stack([upper, lower, next_lower, upper, next_lower, next_upper], -1).reshape(-1, 3)


@jit_kernel
def _clip_triangles(faces: np.ndarray, distance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the clipped faces and, per new vertex, two old vertex indices and a fraction between them."""
    capacity = len(distance) + 2 * len(faces)
    clipped_faces = np.empty((2 * len(faces), 3), np.uint32)
    endpoints = np.empty((capacity, 2), np.uint32)
    fractions = np.empty(capacity, np.float32)
    polygon = np.empty(4, np.uint32)
    # One linked list of new vertices per inside vertex lets adjacent faces share them. Nodes are 1-based.
    list_heads = np.zeros(len(distance), np.uint32)
    next_nodes = np.empty(capacity + 1, np.uint32)
    face_count = vertex_count = 0
    for face in range(len(faces)):
        if max(distance[faces[face, 0]], distance[faces[face, 1]], distance[faces[face, 2]]) <= 0:
            continue
        corner_count = 0
        for step in range(6):  # even steps visit a corner (start == end), and odd steps an edge
            start = faces[face, step // 2]
            end = faces[face, (step + 1) // 2 % 3]
            if distance[start] <= 0:
                start, end = end, start
            if distance[start] <= 0 or (start != end and distance[end] > 0):
                continue
            node = list_heads[start]
            while node and endpoints[node - 1, 1] != end:
                node = next_nodes[node]
            if not node:
                endpoints[vertex_count, 0] = start
                endpoints[vertex_count, 1] = end
                fractions[vertex_count] = (
                    0 if start == end else distance[start] / (distance[start] - distance[end])
                )
                vertex_count += 1
                next_nodes[vertex_count] = list_heads[start]
                list_heads[start] = vertex_count
                node = list_heads[start]
            polygon[corner_count] = node - 1
            corner_count += 1
        for corner in range(2, corner_count):
            clipped_faces[face_count, 0] = polygon[0]
            clipped_faces[face_count, 1] = polygon[corner - 1]
            clipped_faces[face_count, 2] = polygon[corner]
            face_count += 1
    return clipped_faces[:face_count], endpoints[:vertex_count], fractions[:vertex_count]


@jit_kernel
def _interpolate_edges(values: np.ndarray, endpoints: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the (V, K) `values` linearly interpolated at `fractions` between each pair of `endpoints`."""
    result = np.empty((len(endpoints), values.shape[1]), np.float32)
    for vertex in range(len(endpoints)):
        start = endpoints[vertex, 0]
        end = endpoints[vertex, 1]
        fraction = fractions[vertex]
        for column in range(values.shape[1]):
            start_value = values[start, column]
            result[vertex, column] = start_value + fraction * (values[end, column] - start_value)
    return result
