"""The mesh type that `people` builds and `render` rasterizes. Units are metres, y is up, ground is y = 0."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from casebench.geometry.jit import jit_kernel


class Part(IntEnum):
    BACKGROUND = 0
    SKIN = 1
    HAIR = 2
    UPPER = 3  # includes dresses and coats
    LOWER = 4
    SHOES = 5
    BAG = 6
    HAT = 7


@dataclass(frozen=True)
class Mesh:
    """A triangle mesh. Its sRGB colour is `texture` times `colours`. All arrays are C-contiguous."""

    vertices: np.ndarray  # (V, 3) float32
    colours: np.ndarray  # (V, 3) float32 in [0, 1]
    faces: np.ndarray  # (F, 3) uint32, counter-clockwise from outside
    parts: np.ndarray  # (F,) uint8 `Part` values
    layers: np.ndarray  # (F,) uint8; faces of one layer form one smooth surface, such as a collar
    double_sided: np.ndarray  # (F,) bool; True disables back-face culling, as for a sleeve or a skirt
    uv: np.ndarray  # (F, 3, 2) float32; each corner's (column, row) in `texture`, in texels
    texture: np.ndarray  # (height, width, 4) uint8; the fourth channel is padding


@jit_kernel
def compute_vertex_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return area-weighted unit normals, shaped like `vertices`."""
    normals = np.zeros(vertices.shape, np.float32)
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        x, y, z = vertices[a, 0], vertices[a, 1], vertices[a, 2]
        ux, uy, uz = vertices[b, 0] - x, vertices[b, 1] - y, vertices[b, 2] - z
        vx, vy, vz = vertices[c, 0] - x, vertices[c, 1] - y, vertices[c, 2] - z
        for vertex in (a, b, c):
            normals[vertex, 0] += uy * vz - uz * vy
            normals[vertex, 1] += uz * vx - ux * vz
            normals[vertex, 2] += ux * vy - uy * vx
    for vertex in range(len(normals)):
        x, y, z = normals[vertex, 0], normals[vertex, 1], normals[vertex, 2]
        scale = np.float32(1) / np.sqrt(x * x + y * y + z * z + np.float32(1e-30))
        normals[vertex, 0], normals[vertex, 1], normals[vertex, 2] = x * scale, y * scale, z * scale
    return normals


class UnweldedMesh(NamedTuple):
    vertices: np.ndarray
    normals: np.ndarray
    uv: np.ndarray  # in [0, 1], with the origin at the texture's bottom left
    linear_colours: np.ndarray  # per vertex; both standards specify linear RGB
    faces: np.ndarray


def unweld_mesh(mesh: Mesh) -> UnweldedMesh:
    """Return `mesh` with a separate vertex on each side of every UV seam."""
    corner_vertices = mesh.faces.ravel()
    corner_uv = mesh.uv.reshape(-1, 2)
    corner_keys = corner_vertices.astype(np.int64) << 32 | corner_uv[:, 0].astype(np.int64)
    _, unique_corners, faces = np.unique(corner_keys, return_index=True, return_inverse=True)
    height, width, _ = mesh.texture.shape
    u, v = ((corner_uv[unique_corners] + 0.5) / (width, height)).T
    source_vertices = corner_vertices[unique_corners]
    normals = compute_vertex_normals(mesh.vertices, mesh.faces)
    normals[~normals.any(1), 1] = 1  # glTF requires unit normals, even where all faces are degenerate
    return UnweldedMesh(
        vertices=mesh.vertices[source_vertices],
        normals=normals[source_vertices],
        uv=np.c_[u, 1 - v],
        linear_colours=mesh.colours[source_vertices] ** 2.2,
        faces=faces.reshape(-1, 3),
    )
