"""Read and validate one model file, and reduce it to the 22 body joints."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.core.serialization import open_npz
from casebench.people.body import LANDMARK_COUNT, compute_volume
from casebench.people.skeleton import AVERAGE_SKELETON, JOINT_COUNT, ONE_HOT_WEIGHTS, PARENTS
from casebench.people.smpl.safe_unpickler import read_pickled_arrays

ARRAY_KEYS = ("v_template", "f", "shapedirs", "posedirs", "J_regressor", "weights", "kintree_table")
MAX_FILE_BYTES = 2_000_000_000
ERROR_HINT = "Download it again; docs/smpl-amass.md lists the supported files."


class ModelFamily(NamedTuple):
    """Each family and gender has its own shape space, so betas do not transfer between them."""

    name: str
    vertex_count: int
    left_eye_index: int  # a vertex on the front of the eye, as numbered by smplx


FAMILY_BY_JOINT_COUNT = {
    24: ModelFamily("SMPL", vertex_count=6890, left_eye_index=2800),
    52: ModelFamily("SMPL-H", vertex_count=6890, left_eye_index=2800),
    55: ModelFamily("SMPL-X", vertex_count=10475, left_eye_index=9448),
}


@dataclass(frozen=True)
class SmplModel:
    family: ModelFamily
    faces: np.ndarray
    weights: np.ndarray  # (V, 22): finger joints are merged into the wrists, and face joints into the head
    template: np.ndarray  # (V + 23, 3): the vertices, the 22 joints and the left eye
    shape_directions: np.ndarray  # (beta_count, V + 23, 3)
    pose_correctives: np.ndarray  # (189, V, 3), for the 21 joints other than the pelvis
    checksum: str


def read_model(path: Path) -> SmplModel:
    """Return the SMPL, SMPL-H or SMPL-X model in the npz or pickle file at `path`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise CasebenchError(f"{path} exceeds the limit of {MAX_FILE_BYTES / 1e9:.0f} GB. {ERROR_HINT}")
    if path.suffix.lower() == ".npz":
        with open_npz(path, ERROR_HINT, MAX_FILE_BYTES) as archive:
            arrays = {key: archive[key] for key in ARRAY_KEYS}
    else:
        arrays = read_pickled_arrays(path, ARRAY_KEYS, ERROR_HINT)
    family = _detect_family(arrays, path)
    _check_arrays(arrays, path)

    body_joint_indices = list(range(JOINT_COUNT))  # for each joint, its nearest body joint ancestor
    for parent in arrays["kintree_table"][0, JOINT_COUNT:]:
        body_joint_indices.append(body_joint_indices[int(parent)])
    weights = arrays["weights"].astype(np.float32) @ ONE_HOT_WEIGHTS[body_joint_indices]
    shape_directions = arrays["shapedirs"]
    if family.name == "SMPL-X":  # drop the expression directions, which follow the shape directions
        shape_directions = shape_directions[..., : 300 if shape_directions.shape[2] > 300 else 10]
    # Row 0 is the template, and the other rows are the shape directions.
    vertex_basis = np.concatenate(
        [arrays["v_template"][None], shape_directions.transpose(2, 0, 1)], dtype=np.float32
    )
    joint_basis = arrays["J_regressor"][:JOINT_COUNT].astype(np.float32) @ vertex_basis
    point_basis = np.concatenate([vertex_basis, joint_basis, vertex_basis[:, [family.left_eye_index]]], 1)
    pose_correctives = arrays["posedirs"][..., : 9 * (JOINT_COUNT - 1)]
    pose_correctives = pose_correctives.transpose(2, 0, 1).astype(np.float32, order="C")
    if not all(np.isfinite(array).all() for array in (weights, point_basis, pose_correctives)):
        raise CasebenchError(f"{path} contains NaN or infinity. {ERROR_HINT}")
    model = SmplModel(
        family=family,
        faces=arrays["f"].astype(np.uint32),
        weights=weights,
        template=point_basis[0],
        shape_directions=point_basis[1:],
        pose_correctives=pose_correctives,
        checksum=hashlib.sha256(vertex_basis[:11].tobytes() + b"%d" % len(vertex_basis)).hexdigest()[:12],
    )
    _check_geometry(model, path)
    return model


def _get_counts(arrays: dict[str, np.ndarray]) -> tuple[int, int]:
    """Return the joint count and the vertex count."""
    return arrays["kintree_table"].size // 2, arrays["v_template"].size // 3


def _detect_family(arrays: dict[str, np.ndarray], path: Path) -> ModelFamily:
    """Return the family that the shapes of `arrays` imply. `path` is used only in the error message."""
    joint_count, vertex_count = _get_counts(arrays)
    corrective_shape = arrays["posedirs"].shape
    family = FAMILY_BY_JOINT_COUNT.get(joint_count)
    if not family or family.vertex_count != vertex_count or corrective_shape[2:] != (9 * (joint_count - 1),):
        raise CasebenchError(
            f"{path} is not SMPL, SMPL-H or SMPL-X: it has {joint_count} joints, {vertex_count:,} vertices "
            f"and 'posedirs' of shape {corrective_shape}. MANO, FLAME, SMAL and STAR are not supported. "
            "Set smpl (--smpl) to a model of a supported family."
        )
    return family


def _check_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    """Raise if the shapes, dtypes or value ranges of `arrays` are inconsistent."""
    joint_count, vertex_count = _get_counts(arrays)
    expected_shapes = {
        "v_template": (vertex_count, 3),
        "f": (max(arrays["f"].size // 3, 1), 3),
        "shapedirs": (vertex_count, 3, max(arrays["shapedirs"].size // (3 * vertex_count), 1)),
        "posedirs": (vertex_count, 3, 9 * (joint_count - 1)),
        "J_regressor": (joint_count, vertex_count),
        "weights": (vertex_count, joint_count),
        "kintree_table": (2, joint_count),
    }
    for key, shape in expected_shapes.items():
        array = arrays[key]
        if array.shape != shape or array.dtype.kind not in "fiu":
            raise CasebenchError(
                f"{path}: {key!r} must be numeric with shape {shape}, but is {array.dtype} with shape "
                f"{array.shape}. {ERROR_HINT}"
            )
    parents = arrays["kintree_table"][0, 1:]
    has_body_joint_order = tuple(parents[: JOINT_COUNT - 1]) == PARENTS[1:]
    has_parents_first = ((parents >= 0) & (parents <= np.arange(joint_count - 1))).all()
    faces = arrays["f"]
    height = np.ptp(arrays["v_template"][:, 1])
    checks = {
        "'kintree_table' is not in SMPL's joint order": has_body_joint_order and has_parents_first,
        "'f' has vertex indices out of range": faces.min() >= 0 and faces.max() < vertex_count,
        "the rows of 'weights' do not sum to one": np.allclose(arrays["weights"].sum(1), 1, atol=0.01),
        "'v_template' is not 1.3 to 2.2 metres tall along y": 1.3 < height < 2.2,
    }
    _raise_first_failure(checks, path)


@np.errstate(all="ignore")
def _check_geometry(model: SmplModel, path: Path) -> None:
    """Raise if garments cannot be fitted to `model`. The limits, in metres, are far outside human range."""
    vertices = model.template[:-LANDMARK_COUNT]
    joints = model.template[-LANDMARK_COUNT:-1]
    edges = vertices[model.faces] - vertices[np.roll(model.faces, 1, 1)]
    is_closed_body = (
        np.abs(edges).max() < 0.4
        and len(model.faces) < 3 * len(vertices)
        and len(np.unique(model.faces)) > 0.99 * len(vertices)
        and 0.02 < compute_volume(vertices, model.faces) < 0.3
    )
    max_joint_error = np.abs(joints - joints[0] - AVERAGE_SKELETON).max()
    weighted_centroids = model.weights.T @ vertices / model.weights.sum(0)[:, None]
    max_corrective = max(model.pose_correctives.max(), -model.pose_correctives.min())
    checks = {
        "the joints are not a human skeleton in a T pose": max_joint_error < 0.35,
        "the skin weights do not match the joint positions": np.abs(weighted_centroids - joints).max() < 0.4,
        "the faces do not enclose a body": is_closed_body,
        "the shape directions are too large": np.linalg.norm(model.shape_directions, axis=0).max() < 0.5,
        "the pose correctives are too large": max_corrective < 0.5,
    }
    _raise_first_failure(checks, path)


def _raise_first_failure(checks: dict[str, Any], path: Path) -> None:
    """Raise for the first false value in `checks`, whose keys are the error messages."""
    for message, has_passed in checks.items():
        if not has_passed:
            raise CasebenchError(f"{path}: {message}. {ERROR_HINT}")
