"""Linear blend skinning."""

from typing import NamedTuple

import numpy as np

from casebench.geometry.jit import jit_kernel
from casebench.geometry.simd import (
    LANE_COUNT,
    broadcast_scalar,
    enumerate_lanes,
    gather_vectors,
    load_vector,
    multiply_add,
    select_lanes,
    store_vector,
)
from casebench.people.skeleton import JOINT_COUNT


class SkinBinding(NamedTuple):
    """Rest vertices and their bone influences, in descending order of weight."""

    rest_vertices: np.ndarray  # (V, 3) float32
    bone_indices: np.ndarray  # (V, max_influences) uint8
    bone_weights: np.ndarray  # (V, max_influences) float32

    def apply_skinning(self, matrices: np.ndarray) -> np.ndarray:
        """Return the vertices transformed by (22, 3, 4) skinning `matrices`."""
        return _skin_vertices(self.rest_vertices, self.bone_indices, self.bone_weights, matrices)


def bind_vertices(vertices: np.ndarray, weights: np.ndarray, max_influences: int = 4) -> SkinBinding:
    """Return a binding of `vertices` that keeps the `max_influences` largest `weights`, renormalized."""
    return SkinBinding(
        vertices, *_select_top_influences(np.ascontiguousarray(weights, np.float32), max_influences)
    )


@jit_kernel
def _select_top_influences(weights: np.ndarray, max_influences: int) -> tuple[np.ndarray, np.ndarray]:
    top_bones = np.empty((len(weights), max_influences), np.uint8)
    top_weights = np.empty((len(weights), max_influences), np.float32)
    # A selection sort, with one vertex per lane.
    remaining_weights = np.empty((JOINT_COUNT, LANE_COUNT), np.float32)
    selected_bones = np.empty(LANE_COUNT, np.int32)
    for start in range(0, len(weights), LANE_COUNT):
        vertices = min(enumerate_lanes() + start, len(weights) - 1)
        for bone, bone_weights in enumerate(gather_vectors(weights, JOINT_COUNT * vertices, JOINT_COUNT)):
            store_vector(remaining_weights, bone * LANE_COUNT, bone_weights)
        for rank in range(max_influences):
            max_weights, max_bones = broadcast_scalar(np.float32(0)), broadcast_scalar(np.int32(0))
            for bone in range(JOINT_COUNT):
                bone_weights = load_vector(remaining_weights, bone * LANE_COUNT)
                max_bones = select_lanes(bone_weights > max_weights, bone, max_bones)
                max_weights = max(bone_weights, max_weights)
            store_vector(selected_bones, 0, max_bones)
            for lane in range(min(len(weights) - start, LANE_COUNT)):
                row, top_bone = np.uint64(start + lane), np.uint32(selected_bones[lane])
                top_bones[row, rank] = top_bone
                top_weights[row, rank] = max(remaining_weights[top_bone, lane], np.float32(0))
                remaining_weights[top_bone, lane] = 0
    for vertex in range(len(weights)):
        weight_sum = np.float32(0)
        for rank in range(max_influences):
            weight_sum += top_weights[vertex, rank]
        for rank in range(max_influences):
            top_weights[vertex, rank] /= weight_sum
    return top_bones, top_weights


@jit_kernel
def _skin_vertices(
    rest_vertices: np.ndarray, bone_indices: np.ndarray, bone_weights: np.ndarray, matrices: np.ndarray
) -> np.ndarray:
    # A vector holds a column of a matrix, or a point, in its first three lanes.
    columns = np.zeros((len(matrices), 4, LANE_COUNT), np.float32)
    for bone, row, column in np.ndindex(matrices.shape):
        columns[bone, column, row] = matrices[bone, row, column]
    vertices = np.empty((len(rest_vertices) + 2, 3), np.float32)  # the last store overruns its row
    for vertex in range(len(rest_vertices)):
        posed = broadcast_scalar(np.float32(0))
        for rank in range(bone_indices.shape[1]):
            start = bone_indices[vertex, rank] * 4 * LANE_COUNT
            point = load_vector(columns, start + 3 * LANE_COUNT)
            for axis in range(3):
                point = multiply_add(
                    load_vector(columns, start + axis * LANE_COUNT), rest_vertices[vertex, axis], point
                )
            posed = multiply_add(point, bone_weights[vertex, rank], posed)
        store_vector(vertices, 3 * vertex, posed)
    return vertices[: len(rest_vertices)]
