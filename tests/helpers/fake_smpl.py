"""Fake SMPL and AMASS files: the built-in body and walk, written in the licensed downloads' formats."""

import io
import pickle
import struct
import sys
import types
from functools import cache
from typing import ClassVar, NamedTuple
from unittest import mock

import numpy as np
import scipy.sparse
from helpers.rendering import build_plan_table, get_built_in_sources
from scipy.spatial.transform import Rotation

from casebench.people.cloth.smoothing import LaplacianSmoother
from casebench.people.limb_labels import BONE_TO_LIMB
from casebench.people.rest_poses import compute_t_pose_rotations
from casebench.people.skeleton import (
    HEAD,
    HIP,
    JOINT_COUNT,
    PARENTS,
    PELVIS,
    WRIST,
    compute_posed_joints,
    compute_skinning_matrices,
    make_rotation,
    to_local,
)
from casebench.people.skinning import bind_vertices


class FamilySpec(NamedTuple):
    vertex_count: int
    eye_index: int
    extra_parents: list[int]  # of the joints after the 22 body joints
    direction_count: int  # of `shapedirs`


def _list_finger_parents(first_joint):
    """Return the parents of 30 finger joints, three per finger, numbered from `first_joint`."""
    parents = []
    for wrist in WRIST:
        for _ in range(5):
            joint = first_joint + len(parents)
            parents += [wrist, joint, joint + 1]
    return parents


FAMILY_SPECS = {
    "smpl": FamilySpec(6890, eye_index=2800, extra_parents=list(WRIST), direction_count=300),
    "smplh": FamilySpec(6890, eye_index=2800, extra_parents=_list_finger_parents(22), direction_count=16),
    "smplx": FamilySpec(
        10475, eye_index=9448, extra_parents=[HEAD] * 3 + _list_finger_parents(25), direction_count=400
    ),
}
BASE_SHAPE = {"age": 35, "bmi": 25, "muscle": 0, "shape_seed": 3}
# The first shape directions are the effects of these increments.
SHAPE_INCREMENTS = [
    {"stature": 0.07},
    {"bmi": 3.5},
    {"muscle": 0.4},
    {"age": 12},
    *({"shape_seed": increment} for increment in range(1, 7)),
]
STRIDE_SECONDS = 1.14


def _build_t_posed_body(shape):
    """Return the built-in body for `shape`, and its vertices and joints in SMPL's rest pose."""
    body = get_built_in_sources().bodies.build_body(shape)
    rotations = compute_t_pose_rotations(body)
    matrices = compute_skinning_matrices(body.joints, rotations)
    vertices = bind_vertices(body.vertices, body.weights).apply_skinning(matrices)
    return body, vertices, compute_posed_joints(body.joints, rotations)


def _subdivide_mesh(vertices, faces, weights, vertex_count):
    """Split edges until there are `vertex_count` vertices, densest in the head and hands as in SMPL.

    Return the faces, and the sparse matrix that interpolates per-vertex values onto the new vertices.
    """
    head_density = 1.9 if vertex_count < 7000 else 4
    limb_density = np.array(
        [0, head_density, 1.15, 1.1, 1.1, 1.3, 1.3, 3.6, 3.6, 0.8, 0.8, 0.8, 0.8, 1.7, 1.7]
    )
    interpolation = scipy.sparse.eye_array(len(vertices), format="csr")
    faces = faces.astype(int)
    while (current_count := interpolation.shape[0]) < vertex_count:
        points = interpolation @ vertices
        density = interpolation @ weights @ limb_density[BONE_TO_LIMB]
        edges = np.sort(np.stack([faces, np.roll(faces, -1, 1)], 2), 2).reshape(-1, 2)
        edges, face_edges = np.unique(edges, axis=0, return_inverse=True)
        face_edges = face_edges.reshape(-1, 3)
        lengths = np.linalg.norm(points[edges[:, 0]] - points[edges[:, 1]], axis=1) * density[edges[:, 0]]
        longest_edges = face_edges[np.arange(len(faces)), lengths[face_edges].argmax(1)]
        candidates = np.flatnonzero(np.bincount(longest_edges, minlength=len(edges)) == 2)
        split_count = min(vertex_count - current_count, 250)
        split_edges = candidates[np.argsort(-lengths[candidates], kind="stable")][:split_count]
        midpoint_indices = np.full(len(edges), -1)
        midpoint_indices[split_edges] = current_count + np.arange(len(split_edges))
        midpoint_rows = (interpolation[edges[split_edges, 0]] + interpolation[edges[split_edges, 1]]) / 2
        interpolation = scipy.sparse.vstack([interpolation, midpoint_rows], "csr")
        face_indices, corners = np.nonzero(midpoint_indices[face_edges] >= 0)
        midpoints = midpoint_indices[face_edges[face_indices, corners]]
        new_faces = faces[face_indices]
        new_faces[np.arange(len(face_indices)), corners] = midpoints
        faces[face_indices, (corners + 1) % 3] = midpoints
        faces = np.vstack([faces, new_faces])
    return faces, interpolation


def _fit_joint_regressor(template, joints, parents):
    """Return a regressor from `template` to `joints`. Each extra joint coincides with its body ancestor."""
    regressor = np.zeros((len(parents), len(template)))
    for joint in range(len(parents)):
        ancestor = joint
        while ancestor >= JOINT_COUNT:
            ancestor = parents[ancestor]
        neighbours = np.linalg.norm(template - joints[ancestor], axis=1).argsort()[:500:8]
        homogeneous = np.c_[template[neighbours], np.ones(len(neighbours))]
        regressor[joint, neighbours] = np.linalg.lstsq(homogeneous.T, [*joints[ancestor], 1])[0]
    return regressor


@cache
def build_model_arrays(family, gender):
    """Return the arrays of a fake model file. `family` is a key of FAMILY_SPECS."""
    vertex_count, eye_index, extra_parents, direction_count = FAMILY_SPECS[family]
    parents = [*PARENTS, *extra_parents]
    rng = np.random.default_rng(0)
    shape = BASE_SHAPE | {
        "sex": "male" if gender == "male" else "female",
        "stature": {"male": 1.78, "female": 1.65}.get(gender, 1.71),
    }
    body, coarse_vertices, joints = _build_t_posed_body(shape)
    _, reference_vertices, _ = _build_t_posed_body(BASE_SHAPE | {"sex": "male", "stature": 1.78})
    faces, interpolation = _subdivide_mesh(reference_vertices, body.faces, body.weights, vertex_count)
    eye_offsets = interpolation @ coarse_vertices - body.left_eye - np.float32([0, 0, 0.011])
    nearest_index = np.linalg.norm(eye_offsets, axis=1).argmin()
    permutation = np.arange(vertex_count)
    permutation[[nearest_index, eye_index]] = eye_index, nearest_index
    faces = permutation[faces]
    interpolation = interpolation[permutation]
    template = interpolation @ coarse_vertices

    # As in SMPL, the hips are closer together and lower than MakeHuman's.
    joints[list(HIP)] = joints[list(HIP)] * [0.62, 1, 1] - [0, 0.025, 0]
    joints[PELVIS, 1] += 0.035

    weights = np.zeros((vertex_count, len(parents)))
    weights[:, :JOINT_COUNT] = interpolation @ body.weights
    if family != "smplx":
        weights[weights < np.sort(weights, 1)[:, [-4]]] = 0
    weights /= weights.sum(1, keepdims=True)
    is_left_finger = template[:, 0] > joints[WRIST[0], 0] + 0.09
    finger_joint = -2 if family == "smpl" else -28
    weights[is_left_finger, finger_joint] = weights[is_left_finger, WRIST[0]]
    weights[is_left_finger, WRIST[0]] = 0

    smoother = LaplacianSmoother(template.astype(np.float32), faces.astype(np.uint32))
    white_noise = rng.normal(size=(vertex_count, 24)).astype(np.float32)
    noise_basis = smoother.smooth_values(white_noise, sigma=0.05).reshape(vertex_count, 3, 8)
    noise_basis /= noise_basis.std()
    shape_directions = 2e-5 * noise_basis @ rng.normal(size=(8, direction_count))
    for index, increments in enumerate(SHAPE_INCREMENTS):
        _, vertices, _ = _build_t_posed_body(
            shape | {key: shape[key] + step for key, step in increments.items()}
        )
        scale = 0.35 if "shape_seed" in increments else 1
        shape_directions[..., index] = interpolation @ (vertices - coarse_vertices) * scale
    return {
        "v_template": template - [0, 1.2, 0],  # SMPL's origin is in the chest
        "f": faces.astype(np.uint32),
        "shapedirs": shape_directions,
        "posedirs": 1.5e-4 * noise_basis @ rng.normal(size=(8, 9 * len(parents) - 9)),
        "J_regressor": _fit_joint_regressor(template, joints, parents),
        "weights": weights,
        "kintree_table": np.array([[2**32 - 1, *parents[1:]], range(len(parents))], np.uint32),
    }


class Python2Pickler(pickle._Pickler):
    """Writes bytes as Python 2's str, as in the real files."""

    dispatch: ClassVar = pickle._Pickler.dispatch | {
        bytes: lambda self, data: self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)
    }


def dump_python2_pickle(arrays):
    """Return `arrays` pickled with chumpy's classes and a sparse regressor, under 2015's module names."""
    modules = {name: types.ModuleType(name) for name in ("chumpy", "chumpy.ch", "chumpy.reordering")}

    def make_chumpy_object(module, name, **state):
        cls = vars(modules[module]).setdefault(name, type(name, (), {"__module__": module}))
        instance = cls()
        vars(instance).update(state, _dirty_vars={"x"}, _itr=None)
        return instance

    shape_directions = arrays["shapedirs"]
    content = arrays | {
        "bs_style": b"lbs",
        "J_regressor": scipy.sparse.csc_matrix(arrays["J_regressor"]),
        "weights": make_chumpy_object("chumpy.ch", "Ch", x=np.asfortranarray(arrays["weights"])),
        "shapedirs": make_chumpy_object(
            "chumpy.reordering",
            "Select",
            a=make_chumpy_object("chumpy.ch", "Ch", x=shape_directions.ravel()[::-1].copy()),
            idxs=np.arange(shape_directions.size, dtype=np.int32)[::-1].copy(),
            preferred_shape=shape_directions.shape,
        ),
    }
    with mock.patch.dict(sys.modules, modules), io.BytesIO() as file:
        Python2Pickler(file, 2).dump(content)
        data = file.getvalue()
    data = data.replace(b"cnumpy._core.", b"cnumpy.core.")
    return data.replace(b"cscipy.sparse._csc\n", b"cscipy.sparse.csc\n")


def write_model(path, family, gender, **overrides):
    """Write a fake model, with `overrides` replacing its arrays, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = build_model_arrays(family, gender) | overrides
    if path.suffix == ".npz":
        np.savez(path, **arrays, part2num=np.array({"Global": 0}))  # SMPL-X's file has object arrays too
    else:
        path.write_bytes(dump_python2_pickle(arrays))
    return path


@cache
def generate_walk(frame_rate=60.0, duration=3.0, identity_index=0):
    """Return the built-in walk along +z: world rotations from SMPL's rest pose, and the pelvis trajectory."""
    row = build_plan_table(poses=2, views=2).row(4 * identity_index, named=True)
    body = get_built_in_sources().bodies.build_body(row)
    times = np.arange(round(duration * frame_rate)) / frame_rate
    phases = times / STRIDE_SECONDS + 0.8
    rotations = get_built_in_sources().motion.compute_rotations(row, body, phases % 1)
    pelvis = np.c_[np.zeros_like(times), 0.92 + 0.017 * np.cos(4 * np.pi * (phases - 0.28)), 1.3 * times]
    return rotations @ compute_t_pose_rotations(body).swapaxes(1, 2), pelvis


def write_clip(path, rotations, pelvis, frame_rate=60.0, *, gender="male", betas=(0.0,) * 16, heading=40):
    """Write y-up motion as a z-up AMASS file, of the release that the suffix of `path` implies."""
    to_amass_frame = make_rotation("x", 90) @ make_rotation("y", heading)
    local_rotations = Rotation.from_matrix(to_local(to_amass_frame @ rotations).reshape(-1, 3, 3))
    body_poses = local_rotations.as_rotvec().reshape(len(rotations), 3 * JOINT_COUNT)
    is_smplx_release = path.name.endswith("_stageii.npz")
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        path,
        poses=np.pad(body_poses, ((0, 0), (0, 99 if is_smplx_release else 90))),
        trans=pelvis @ to_amass_frame.T,
        betas=np.array(betas),
        gender=gender if is_smplx_release else gender.encode(),
        markers_latent=np.array([{}] * 3),  # an object array, which must never be loaded
        **{"mocap_frame_rate" if is_smplx_release else "mocap_framerate": frame_rate},
    )
    return path


def write_amass(directory, subject_count, suffix="poses", genders=("male", "female")):
    """Write one walking clip for each of `subject_count` subjects, and return `directory`."""
    for index in range(subject_count):
        frame_rate = (60.0, 120.00004578, 100.0)[index % 3]
        write_clip(
            directory / "Lab" / f"subject {index}" / f"walk 1_{suffix}.npz",
            *generate_walk(frame_rate, identity_index=index % 20),
            frame_rate,
            gender=genders[index % len(genders)],
            betas=np.random.default_rng(index).normal(0, 0.8, 16).clip(-2, 2),
            heading=50 * index,
        )
    return directory
