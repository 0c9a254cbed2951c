"""Convert the CMU motion capture database's ASF and AMC files to SMPL joint rotations."""

import re

import numpy as np
from scipy.spatial.transform import Rotation

from casebench.people.skeleton import COLLAR, align_vectors, make_rotation

CMU_FRAME_RATE = 120.0
METRES_PER_UNIT = 0.0254 / 0.45
# In SMPL's joint order.
BONE_NAMES = (
    *("root", "lfemur", "rfemur", "lowerback", "ltibia", "rtibia", "upperback", "lfoot", "rfoot", "thorax"),
    *("ltoes", "rtoes", "upperneck", "lclavicle", "rclavicle", "head", "lhumerus", "rhumerus"),
    *("lradius", "rradius", "lwrist", "rwrist"),
)


def read_cmu_clip(asf_path, amc_path):
    """Return y-up world rotations relative to SMPL's rest pose, and the pelvis trajectory."""
    channels = {}
    for name, *values in (line.split() for line in amc_path.read_text().splitlines() if line[:1].isalpha()):
        channels.setdefault(name, []).append(list(map(float, values)))
    bone_section, hierarchy_section = asf_path.read_text().split(":bonedata")[1].split(":hierarchy")
    bones = {}
    for block in bone_section.split("begin")[1:]:
        bone = {key: value.split() for key, value in re.findall(r"(name|direction|axis|dof) (.*)", block)}
        bones[bone["name"][0]] = bone

    root = np.array(channels["root"])
    world_rotations = {"root": Rotation.from_euler("xyz", root[:, 3:], degrees=True)}
    for parent, *children in (line.split() for line in hierarchy_section.splitlines() if line.strip()):
        for name in children:
            bone = bones[name]
            angles = np.zeros((len(root), 3))
            if "dof" in bone:
                angles[:, ["xyz".index(dof[1]) for dof in bone["dof"]]] = channels[name]
            axis = Rotation.from_euler("xyz", np.array(bone["axis"][:3], float), degrees=True)
            local_rotation = Rotation.from_euler("xyz", angles, degrees=True)
            world_rotations[name] = world_rotations[parent] * axis * local_rotation * axis.inv()
    rotations = np.stack([world_rotations[name].as_matrix() for name in BONE_NAMES], 1)
    for joint, name in enumerate(BONE_NAMES):  # CMU's rest pose abducts the legs and feet by 20 degrees
        if name[1:] in ("femur", "tibia", "foot", "toes"):
            femur_direction = np.array(bones[name[0] + "femur"]["direction"], float)
            rotations[:, joint] = rotations[:, joint] @ align_vectors([0, -1, 0], femur_direction)
    # CMU does not record the collar bones, which are lower when the arms hang.
    rotations[:, COLLAR] = rotations[:, COLLAR] @ make_rotation("z", [-15, 15])
    return rotations, root[:, :3] * METRES_PER_UNIT
