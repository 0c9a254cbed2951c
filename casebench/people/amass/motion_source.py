"""A motion source that retargets AMASS strides to any body."""

import hashlib

import numpy as np

from casebench.core.sampling import Columns, KeyedRng, Row
from casebench.people.amass.clips import read_rotations
from casebench.people.amass.index import WalkIndex, to_manifest_path
from casebench.people.amass.subjects import SubjectSplit
from casebench.people.body import Body, IdentityBatch
from casebench.people.rest_poses import compute_arm_slope, compute_t_pose_rotations
from casebench.people.skeleton import (
    CHEST,
    ELBOW,
    PELVIS,
    SHOULDER,
    SIDES,
    WRIST,
    compute_posed_joints,
    make_rotation,
)


class AmassMotionSource:
    def __init__(self, index: WalkIndex, subject_split: SubjectSplit, *, match_subjects: bool) -> None:
        """With `match_subjects`, each identity takes a stride of the subject whose body shape it has."""
        self._root = index.root.resolve()
        self._subject_split = subject_split
        self._match_subjects = match_subjects
        self._clip_names = {to_manifest_path(name): name for name in index.clips}
        self._strides = {to_manifest_path(name): clip.strides for name, clip in index.clips.items()}
        contents = [
            (clip.gender, clip.betas, clip.checksum, list(map(tuple, clip.strides)))
            for clip in index.clips.values()
        ]
        checksum = hashlib.sha256(repr(contents).encode()).hexdigest()[:12]
        self.source = (
            f"the user's AMASS: {len(index.clips):,} clips of {len(subject_split.subjects_by_name):,} "
            f"walking subjects, checksum {checksum}"
        )

    def sample_parameters(self, rng: KeyedRng, identities: IdentityBatch) -> Columns:
        if self._match_subjects:
            subjects = self._subject_split.select_subjects(identities)
        else:
            # With a single subject, the training partition is empty.
            partitions = self._subject_split.partitions
            candidates = partitions[identities.partition] or partitions["test"]
            subjects = [candidates[index] for index in rng.integer("walker", len(candidates))]
        selected_strides = [
            subject.strides[index % len(subject.strides)]
            for subject, index in zip(subjects, rng.integer("stride"), strict=True)
        ]
        start, end, side = np.array([stride for _, stride in selected_strides]).T
        paths = np.array([to_manifest_path(name) for name, _ in selected_strides])
        return {"walk_file": paths, "walk_start": start, "walk_end": end, "walk_side": side}

    def check_row(self, row: Row) -> None:
        stride = row["walk_start"], row["walk_end"], row["walk_side"]
        if stride not in self._strides.get(row["walk_file"], ()):
            raise ValueError(
                f"walk_file is {row['walk_file']!r} and (walk_start, walk_end, walk_side) is {stride}, but "
                "--amass has no such stride. Copy all four from one manifest row"
            )

    def compute_rotations(self, row: Row, body: Body, phases: np.ndarray) -> np.ndarray:
        # Phase 0 is the left heel strike, whichever foot the recorded stride starts with.
        stride_phases = (phases + row["walk_side"] / 2) % 1
        frames = row["walk_start"] + stride_phases * (row["walk_end"] - row["walk_start"])
        rotations = read_rotations(self._root / self._clip_names[row["walk_file"]], frames)
        left_x, _, left_z = rotations[:, PELVIS, :, 0].mean(0)
        rotations = make_rotation("y", np.degrees(np.arctan2(left_z, left_x))) @ rotations  # face +z
        if not body.is_t_pose:
            rotations = rotations @ compute_t_pose_rotations(body)
        if not self._match_subjects:
            _abduct_arms(rotations, body)
        return rotations


def _abduct_arms(rotations: np.ndarray, body: Body) -> None:
    """Rotate the arms outwards, in place, until they clear the hips of a `body` wider than the subject's."""
    joints = compute_posed_joints(body.joints, rotations)
    chest = rotations[:, CHEST]
    min_angle = np.arctan(compute_arm_slope(body))
    for side, sign in SIDES:
        x, y, _ = (joints[:, WRIST[side]] - joints[:, SHOULDER[side]]).mean(0)
        abduction = make_rotation("z", sign * np.degrees(max(min_angle - np.arctan2(sign * x, -y), 0)))
        arm_joints = [SHOULDER[side], ELBOW[side], WRIST[side]]
        rotations[:, arm_joints] = (chest @ abduction @ chest.swapaxes(1, 2))[:, None] @ rotations[
            :, arm_joints
        ]
