"""A model-independent body: the interface that garments and motion sources use."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from casebench.core.sampling import Columns, KeyedRng, Row
from casebench.geometry.jit import jit_strict_kernel
from casebench.people.skeleton import JOINT_COUNT, ONE_HOT_WEIGHTS, compute_skinning_matrices, to_local

# A model's point array holds its vertices, followed by these landmarks: the joints, then the left eye.
LANDMARK_COUNT = JOINT_COUNT + 1


class Pose(NamedTuple):
    matrices: np.ndarray  # (22, 3, 4) skinning matrices
    pose_offsets: np.ndarray | None  # (V, 3) pose blend shape offsets, added to the vertices before skinning


@dataclass(frozen=True)
class Body:
    """A closed mesh rigged to SMPL's 22 joints, in an A or T rest pose, with its soles at y = 0."""

    vertices: np.ndarray  # (V, 3) float32
    faces: np.ndarray  # (F, 3) uint32
    weights: np.ndarray  # (V, 22) float32 skin weights
    joints: np.ndarray  # (22, 3) float32
    left_eye: np.ndarray  # centre of the eyeball
    parameters: dict[str, Any]  # model name and shape, written to the `parameters` label
    origin: np.ndarray  # pelvis position in the source model's coordinate frame
    is_t_pose: bool = False
    pose_correctives: np.ndarray | None = None  # (189, V, 3) SMPL pose blend shapes

    def sum_weights(self, *joints: int) -> np.ndarray:
        """Return each vertex's total skin weight over `joints`."""
        return sum_joint_weights(self.weights, *joints)

    def compute_poses(self, rotations: np.ndarray) -> list[Pose]:
        """Return one `Pose` for each of the (N, 22, 3, 3) world `rotations`."""
        matrices = compute_skinning_matrices(self.joints, rotations)
        if self.pose_correctives is None:
            return [Pose(pose_matrices, None) for pose_matrices in matrices]
        features = (to_local(rotations)[:, 1:] - np.eye(3)).reshape(len(rotations), -1).astype(np.float32)
        return list(map(Pose, matrices, np.tensordot(features, self.pose_correctives, 1), strict=True))


class IdentityBatch(NamedTuple):
    """The identities whose factors are being sampled."""

    seed: int
    partition: str  # "train" or "test"
    partition_size: int  # number of identities in the whole partition
    indices: np.ndarray  # index of each identity within the partition


class BodySource(Protocol):
    """Samples body shapes and builds their meshes."""

    source: str  # description for the data card; part of the fingerprint

    def sample_parameters(self, rng: KeyedRng, identities: IdentityBatch) -> Columns:
        """Return the body shape columns for `identities`. They include `sex`: male, female or neutral."""

    def check_row(self, row: Row) -> None:
        """Raise ValueError if `row` names a model or subject that this source lacks."""

    def build_body(self, row: Row) -> Body:
        """Return the body that `row` describes."""


def sum_joint_weights(weights: np.ndarray, *joints: int) -> np.ndarray:
    """Return the sum of the (V, 22) skin `weights` over `joints`, shaped (V,)."""
    return weights @ ONE_HOT_WEIGHTS[list(joints)].sum(0)


def compute_volume(vertices: np.ndarray, faces: np.ndarray) -> float:
    """Return a closed mesh's volume in cubic metres, which approximates a body's mass in tonnes."""
    return float(_compute_triple_products(vertices, faces).sum()) / 6


@jit_strict_kernel
def _compute_triple_products(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    products = np.empty(len(faces), vertices.dtype)
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        ax, ay, az = vertices[a, 0], vertices[a, 1], vertices[a, 2]
        bx, by, bz = vertices[b, 0], vertices[b, 1], vertices[b, 2]
        cx, cy, cz = vertices[c, 0], vertices[c, 1], vertices[c, 2]
        products[face] = ax * (by * cz - bz * cy) + ay * (bz * cx - bx * cz) + az * (bx * cy - by * cx)
    return products
