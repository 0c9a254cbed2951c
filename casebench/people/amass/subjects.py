"""Group AMASS clips by subject, and split the subjects into training and test partitions."""

import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from casebench.people.amass.index import WalkIndex, to_manifest_path
from casebench.people.amass.stride_detection import Stride
from casebench.people.body import IdentityBatch

MAX_SAME_SUBJECT_DISTANCE = 0.5  # between the first ten betas; two random samples are about 4.4 apart


class Subject(NamedTuple):
    name: str
    gender: str
    betas: list[float]
    strides: list[tuple[str, Stride]]  # (clip name, stride)


class _ShapeFit(NamedTuple):
    """One fitted body shape, which several clips may share."""

    subject_name: str
    family_name: str
    gender: str
    betas: tuple[float, ...]


class SubjectSplit:
    """An even split of the subjects, which depends on neither the seed nor the identity counts."""

    def __init__(self, index: WalkIndex) -> None:
        subjects = sorted(
            _group_by_subject(index), key=lambda subject: (zlib.crc32(subject.name.encode()), subject.name)
        )
        self.subjects_by_name = {subject.name: subject for subject in subjects}
        self.partitions = {"test": subjects[::2], "train": subjects[1::2]}

    def select_subjects(self, identities: IdentityBatch) -> list[Subject]:
        """Return one subject per identity. Consecutive seeds take consecutive ranges, which wrap around."""
        subjects = self.partitions[identities.partition]
        offset = identities.seed * identities.partition_size
        return [subjects[(offset + index) % len(subjects)] for index in identities.indices.tolist()]


def _group_by_subject(index: WalkIndex) -> list[Subject]:
    """Return the subjects of `index`, merging directories that have the same subject name or body shape."""
    root = index.root.resolve()
    fit_by_clip = {
        name: _ShapeFit(
            _parse_subject_name(root / name), clip.family_name, clip.gender, tuple(clip.betas[:10])
        )
        for name, clip in index.clips.items()
    }
    fits = list(dict.fromkeys(fit_by_clip.values()))
    if not fits:
        return []
    names, family_names, genders, betas = zip(*fits, strict=True)
    is_same_model = _compute_equality_matrix(family_names) & _compute_equality_matrix(genders)
    is_same_shape = is_same_model & (cdist(betas, betas) < MAX_SAME_SUBJECT_DISTANCE)
    _, labels = connected_components(_compute_equality_matrix(names) | is_same_shape)
    label_by_fit = dict(zip(fits, labels, strict=True))

    subjects: dict[int, Subject] = {}
    for name, clip in index.clips.items():
        fit = fit_by_clip[name]
        new_subject = Subject(to_manifest_path(fit.subject_name), clip.gender, clip.betas, strides=[])
        subject = subjects.setdefault(label_by_fit[fit], new_subject)
        subject.strides.extend((name, stride) for stride in clip.strides)
    return list(subjects.values())


def _compute_equality_matrix(values: tuple[str, ...]) -> np.ndarray:
    _, codes = np.unique(values, return_inverse=True)
    return codes[:, None] == codes


def _parse_subject_name(clip_path: Path) -> str:
    """Return `dataset/subject` from the last two directory names of `clip_path`."""
    dataset_name, directory_name = ("", "", *clip_path.parts)[-3:-1]
    # MPI's subject numbers are the same in all of its datasets.
    if match := re.search(r"(?<!\d)5\d{4}(?!\d)", directory_name):
        return f"MPI/{match[0]}"
    # ACCAD has several directories per subject: Male2Walking_c3d, Male2General_c3d, ...
    match = re.match(r"(Female|Male)\d+", directory_name)
    return f"{dataset_name}/{match[0] if match else directory_name}"
