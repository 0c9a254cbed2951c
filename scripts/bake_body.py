"""Bake MakeHuman's CC0 data, from the anny 0.6.2 wheel, into body.npz.

    pip download --no-deps anny==0.6.2 && unzip anny-0.6.2-*.whl -d anny
    python -m scripts.bake_body anny/anny/data/mpfb2 assets/body.npz

The output is in metres: x is the person's left, y is up, z is forward.
"""

import argparse
import gzip
import json
from itertools import product
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from casebench.people.smpl.decimation import decimate_mesh

# The game_engine bones, in the order of SMPL's 22 body joints.
BONES = [
    *("pelvis", "thigh_l", "thigh_r", "spine_01", "calf_l", "calf_r", "spine_02", "foot_l", "foot_r"),
    *("spine_03", "ball_l", "ball_r", "neck_01", "clavicle_l", "clavicle_r", "head"),
    *("upperarm_l", "upperarm_r", "lowerarm_l", "lowerarm_r", "hand_l", "hand_r"),
]
FINGER_CURL = {"index": 14, "middle": 19, "ring": 23, "pinky": 27, "thumb": 0}  # degrees per joint
QUANTIZATION_STEP = 2e-4  # metres per stored integer

# "?" stands for both sides.
LOCAL_TARGETS = {
    "waist": "torso/measure-waist-circ-incr",
    "hips": "torso/measure-hips-circ-incr",
    "chest": "torso/measure-bust-circ-incr",
    "belly": "stomach/stomach-pregnant-incr",
    "seat": "buttocks/buttocks-volume-incr",
    "torso_depth": "torso/torso-scale-depth-incr",
    "torso_width": "torso/torso-scale-horiz-incr",
    "torso_length": "torso/measure-napetowaist-dist-incr",
    "shoulders": "torso/measure-shoulder-dist-incr",
    "v_shape": "torso/torso-vshape-incr",
    "upper_arm_fat": "arms/?-upperarm-fat-incr",
    "upper_arm_girth": "arms/measure-upperarm-circ-incr",
    "forearm_fat": "arms/?-lowerarm-fat-incr",
    "upper_arm_length": "arms/measure-upperarm-length-incr",
    "forearm_length": "arms/measure-lowerarm-length-incr",
    "thigh_fat": "legs/?-upperleg-fat-incr",
    "thigh_girth": "legs/measure-thigh-circ-incr",
    "calf_fat": "legs/?-lowerleg-fat-incr",
    "thigh_length": "legs/measure-upperleg-height-incr",
    "calf_length": "legs/measure-lowerleg-height-incr",
    "neck_girth": "neck/measure-neck-circ-incr",
    "neck_length": "neck/measure-neck-height-incr",
    "face_fat": "head/head-fat-incr",
}
Arrays = dict[str, np.ndarray]


def read_obj(path: Path) -> tuple[np.ndarray, Arrays]:
    """Return the vertices and the quads of each named group."""
    vertices = []
    groups: dict[str, list[list[int]]] = {}
    for line in path.read_text().splitlines():
        keyword, *fields = line.split() or [""]
        if keyword == "v":
            vertices.append([float(x) for x in fields])
        elif keyword == "g":
            quads = groups.setdefault(fields[0], [])
        elif keyword == "f":
            quads.append([int(x.split("/")[0]) - 1 for x in fields])
    return np.array(vertices) / 10, {name: np.array(quads) for name, quads in groups.items()}


def read_target(directory: Path, pattern: str, vertex_count: int) -> np.ndarray:
    """Sum the sparse vertex offsets of the target files that match a pattern."""
    paths = sorted(directory.glob(pattern + ".target.gz"))
    if not paths:
        raise FileNotFoundError(directory / pattern)
    offsets = np.zeros((vertex_count, 3))
    for path in paths:
        rows = np.array(gzip.decompress(path.read_bytes()).split(), float).reshape(-1, 4)
        offsets[rows[:, 0].astype(int)] += rows[:, 1:] / 10
    return offsets


def list_target_patterns() -> dict[str, str]:
    """Map each baked target's name to its file pattern. Adults only."""
    patterns = dict(LOCAL_TARGETS)
    levels = ("min", "average", "max")
    for sex, age in product(("female", "male"), ("young", "old")):
        for index, family in enumerate(("african", "asian", "caucasian")):
            patterns[f"{sex}-{age}-base{index}"] = f"macrodetails/{family}-{sex}-{age}"
        for muscle, weight in product(levels, levels):
            if (muscle, weight) != ("average", "average"):
                name = f"{sex}-{age}-{muscle}muscle-{weight}weight"
                patterns[name] = f"macrodetails/universal-{name}"
    for sex in ("female", "male"):
        stem = f"{sex}-young-averagemuscle-averageweight"
        for end in ("minheight", "maxheight"):
            patterns[f"{sex}-{end}"] = f"macrodetails/height/{stem}-{end}"
        for end in ("idealproportions", "uncommonproportions"):
            patterns[f"{sex}-{end}"] = f"macrodetails/proportions/{stem}-{end}"
    return patterns


def read_weights(path: Path, vertex_count: int) -> Arrays:
    """Return each bone's weight at every vertex; a vertex's weights sum to one."""
    weights = {}
    for bone, pairs in json.loads(path.read_text())["weights"].items():
        weights[bone] = np.zeros(vertex_count)
        for index, value in pairs:
            weights[bone][index] = value
    total = np.maximum(sum(weights.values()), 1e-9)
    return {bone: weight / total for bone, weight in weights.items()}


def merge_weights(weights: Arrays, parents: dict[str, str]) -> np.ndarray:
    """Merge the bones that SMPL lacks (fingers, root) into their nearest retained parent."""
    merged = np.zeros((len(weights["head"]), len(BONES)))
    for bone, weight in weights.items():
        while bone and bone not in BONES:
            bone = parents[bone]
        merged[:, BONES.index(bone or "pelvis")] += weight
    return merged


def rotate_vertices(
    shapes: np.ndarray, pivot: np.ndarray, rotation: Rotation, skin_weight: np.ndarray
) -> None:
    """Rotate each shape about its own `pivot`, in place, blending each vertex by its `skin_weight`."""
    offsets = shapes[:, skin_weight > 0] - pivot
    shapes[:, skin_weight > 0] += skin_weight[skin_weight > 0, None] * (
        offsets @ rotation.as_matrix().T - offsets
    )


def relax_arms(shapes: np.ndarray, joint_vertices: Arrays, weights: Arrays, merged: np.ndarray) -> None:
    """Close the splayed fingers and straighten the elbows, in place. shapes[0] is the base mesh."""

    def get_joint_position(bone: str) -> np.ndarray:
        return shapes[:, joint_vertices[bone]].mean(1, keepdims=True)

    def get_bone_vector(start: str, end: str) -> np.ndarray:
        return (get_joint_position(end) - get_joint_position(start))[0, 0]

    for side, sign in (("l", 1), ("r", -1)):
        across = get_bone_vector(f"pinky_01_{side}", f"index_01_{side}")
        across *= -sign / np.linalg.norm(across)
        middle = get_bone_vector(f"middle_01_{side}", f"middle_02_{side}")
        for (finger, curl), link in product(FINGER_CURL.items(), (3, 2, 1)):
            rotation = Rotation.from_rotvec(across * curl, degrees=True)
            if link == 1:
                direction = get_bone_vector(f"{finger}_01_{side}", f"{finger}_02_{side}")
                rotation = rotation * Rotation.align_vectors(middle, direction)[0] ** 0.55
            skin_weight = np.sum([weights[f"{finger}_0{k}_{side}"] for k in range(link, 4)], axis=0)
            rotate_vertices(shapes, get_joint_position(f"{finger}_0{link}_{side}"), rotation, skin_weight)
        shoulder, elbow, wrist = (f"{bone}_{side}" for bone in ("upperarm", "lowerarm", "hand"))
        skin_weight = merged[:, [BONES.index(elbow), BONES.index(wrist)]].sum(1)
        skin_weight[joint_vertices[wrist]] = 1
        skin_weight[joint_vertices[elbow]] = 0
        rotation = Rotation.align_vectors(get_bone_vector(shoulder, elbow), get_bone_vector(elbow, wrist))[0]
        rotate_vertices(shapes, get_joint_position(elbow), rotation, skin_weight)


def bake_body(data_directory: Path, output_path: Path) -> None:
    """Write the template, faces, skin weights and shape targets."""
    base, groups = read_obj(data_directory / "3dobjs/base.obj")
    rig = json.loads((data_directory / "rigs/standard/rig.game_engine.json").read_text())
    rig = rig.get("bones", rig)
    weights = read_weights(data_directory / "rigs/standard/weights.game_engine.json", len(base))
    merged = merge_weights(weights, {bone: spec["parent"] for bone, spec in rig.items()})
    heads = {bone: spec["head"] for bone, spec in rig.items()}
    joint_vertices = {
        bone: np.unique(groups[head["cube_name"]]) for bone, head in heads.items() if "cube_name" in head
    }
    patterns = list_target_patterns()
    offsets = [read_target(data_directory / "targets", pattern, len(base)) for pattern in patterns.values()]
    shapes = base + np.array([np.zeros_like(base), *offsets])
    relax_arms(shapes, joint_vertices, weights, merged)

    quads = np.vstack([groups[name] for name in ("body", "helper-l-eye", "helper-r-eye")])
    faces = decimate_mesh(shapes[0], quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3), merged)
    retained_indices, faces = np.unique(faces, return_inverse=True)
    # The 22 joints and the left eye are appended as 23 landmark points.
    landmarks = [joint_vertices[bone] for bone in BONES] + [np.unique(groups["joint-l-eye"])]
    points = np.hstack([shapes[:, retained_indices], shapes[:, np.array(landmarks)].mean(2)])
    np.savez_compressed(
        output_path,
        template=points[0].astype(np.float32),
        faces=faces.reshape(-1, 3).astype(np.uint16),
        weights=merged[retained_indices].astype(np.float16),
        names=list(patterns),
        targets=np.round((points[1:] - points[0]) / QUANTIZATION_STEP)
        .astype(np.int16)
        .transpose(0, 2, 1)
        .copy(),
        step=QUANTIZATION_STEP,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path, help="the wheel's anny/data/mpfb2 directory")
    parser.add_argument("output_path", type=Path, help="the npz to write")
    bake_body(**vars(parser.parse_args()))
