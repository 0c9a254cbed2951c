"""Mesh decimation by half-edge collapse. No vertex moves, so blend shapes and skin weights stay valid."""

import heapq
from collections import defaultdict

import numpy as np

from casebench.people.skeleton import ANKLE, HEAD, JOINT_COUNT, TOE

# Metres, per bone. A pixel of a 128x256 image is about 7.5 mm, and the feet are always covered by shoes.
MIN_EDGE_LENGTHS = np.full(JOINT_COUNT, 0.012)
MIN_EDGE_LENGTHS[HEAD] = 0.009
MIN_EDGE_LENGTHS[[*ANKLE, *TOE]] = 0.022


def _compute_face_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    a, b, c = vertices[faces].transpose(1, 0, 2)
    normals = np.cross(b - a, c - a)
    return normals / np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-15)


def decimate_mesh(vertices: np.ndarray, faces: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `faces` with the edges shorter than MIN_EDGE_LENGTHS collapsed, lowest quadric error first."""
    faces = faces.copy()
    is_face_kept = np.ones(len(faces), bool)
    min_lengths = weights @ MIN_EDGE_LENGTHS
    normals = _compute_face_normals(vertices, faces)
    planes = np.c_[normals, -(normals * vertices[faces[:, 0]]).sum(1)]
    quadrics = np.zeros((len(vertices), 4, 4))
    vertex_faces: dict[int, set[int]] = defaultdict(set)
    for face_index, (face, plane) in enumerate(zip(faces, planes, strict=True)):
        quadrics[face] += np.outer(plane, plane)
        for vertex in face:
            vertex_faces[vertex].add(face_index)

    def get_neighbours(vertex: int) -> set[int]:
        return set(faces[list(vertex_faces[vertex])].ravel()) - {vertex}

    def compute_cost(source: int, target: int) -> float:
        """Return the cost of collapsing the vertex `source` into `target`."""
        point = np.append(vertices[target], 1)
        return point @ quadrics[source] @ point + np.sum((vertices[source] - vertices[target]) ** 2)

    heap: list[tuple[float, int, int]] = []

    def push_short_edges(vertex: int) -> None:
        for neighbour in get_neighbours(vertex):
            length = np.linalg.norm(vertices[vertex] - vertices[neighbour])
            if length < min(min_lengths[vertex], min_lengths[neighbour]):
                heapq.heappush(heap, (compute_cost(vertex, neighbour), vertex, neighbour))
                heapq.heappush(heap, (compute_cost(neighbour, vertex), neighbour, vertex))

    for vertex in list(vertex_faces):
        push_short_edges(vertex)
    while heap:
        queued_cost, source, target = heapq.heappop(heap)
        edge_faces = vertex_faces[source] & vertex_faces[target]
        if len(edge_faces) != 2 or queued_cost != compute_cost(source, target):
            continue  # the heap entry is stale
        common_neighbours = get_neighbours(source) & get_neighbours(target)
        if len(common_neighbours) != 2 or len(vertex_faces[source] | vertex_faces[target]) < 6:
            continue  # the mesh would become non-manifold
        changed_indices = sorted(vertex_faces[source] - edge_faces)
        old_faces = faces[changed_indices]
        new_faces = np.where(old_faces == source, target, old_faces)
        cosines = (
            _compute_face_normals(vertices, new_faces) * _compute_face_normals(vertices, old_faces)
        ).sum(1)
        if cosines.min() < 0.4:
            continue  # a face would flip
        for face_index in edge_faces:
            is_face_kept[face_index] = False
            for vertex in faces[face_index]:
                vertex_faces[vertex].remove(face_index)
        faces[changed_indices] = new_faces
        vertex_faces[target] |= vertex_faces.pop(source)
        quadrics[target] += quadrics[source]
        push_short_edges(target)
    return faces[is_face_kept]
