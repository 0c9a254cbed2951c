"""The queries and galleries of protocols that average over ten trials."""

import random
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from casebench.core.errors import CasebenchError
from casebench.datasets.matlab import read_mat
from casebench.scoring.ground_truth import GroundTruth
from casebench.scoring.protocols import Protocol
from casebench.scoring.retrieval.labels import Labels

TRIAL_COUNT = 10
SPLIT_VARIABLE = "rand_perm_cam"
SPLIT_FILE_NAME = f"{SPLIT_VARIABLE}.mat"


class SplitFile:
    """SYSU-MM01's official trials. The file is read once, and only if a protocol needs it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _cell_array(self) -> np.ndarray:
        variables = read_mat(self._path)
        if SPLIT_VARIABLE not in variables:
            raise CasebenchError(
                f"{self._path} lacks the variable {SPLIT_VARIABLE}. Use the kit's {SPLIT_FILE_NAME}."
            )
        return variables[SPLIT_VARIABLE]

    def get_permutations(self, identity: int, camera: int, image_numbers: set[int]) -> list[list[int]]:
        """Return, for each trial, the order of the image numbers of `identity` in `camera`."""
        cell_array = self._cell_array
        try:
            permutations = cell_array.ravel()[camera - 1].ravel()[identity - 1].tolist()
            if len(permutations) == TRIAL_COUNT and all(image_numbers <= set(row) for row in permutations):
                return permutations
        except IndexError, AttributeError, TypeError:
            pass
        raise CasebenchError(
            f"{self._path} has no trials for the images of identity {identity} in camera {camera}. Use the "
            f"evaluation kit's {SPLIT_FILE_NAME} with the dataset as published."
        )


def sample_trials(
    protocol: Protocol, ground_truth: GroundTruth, split_file: SplitFile | None
) -> list[tuple[Labels, Labels]]:
    """Return each trial's queries and gallery. Query i has the same labels in every trial."""
    queries, gallery = protocol.select_images(ground_truth)
    if protocol.samples_queries:
        samples = _sample_subsets(protocol, queries, ground_truth.published_query_names, split_file)
        return [(sample, gallery) for sample in samples]
    samples = _sample_subsets(protocol, gallery, ground_truth.published_gallery_names, split_file)
    return [(queries, sample) for sample in samples]


def _sample_subsets(
    protocol: Protocol, gallery: Labels, names: Sequence[str] | None, split_file: SplitFile | None
) -> list[Labels]:
    """Return each trial's subset of `gallery`. A protocol without sampling has one trial: all of it."""
    if protocol.trial_sampling is None or not len(gallery):
        return [gallery]
    if names is None:
        raise CasebenchError(
            f"The {protocol.name} protocol samples its galleries by image name, and the submission has no "
            "names. Submit embeddings with names, or set --protocol (protocol=) to one without trials."
        )
    image_names = [names[row] for row in gallery.rows]
    sort_keys = zip(
        gallery.identity.tolist(), gallery.camera.tolist(), image_names, range(len(gallery)), strict=True
    )
    groups = defaultdict(list)
    for identity, camera, _, index in sorted(sort_keys):
        groups[identity, camera].append(index)
    if protocol.trial_sampling == "seeded":
        # Python's generator, called in this order, reproduces the galleries of Ye et al.'s baseline.
        rngs = map(random.Random, range(TRIAL_COUNT))
        return [gallery[np.array([rng.choice(group) for group in groups.values()])] for rng in rngs]
    if split_file is None:
        raise CasebenchError(
            f"The {protocol.name} protocol needs the official trials. Pass {SPLIT_FILE_NAME} from the "
            "SYSU-MM01 evaluation kit as --trials (trials=), or use a protocol whose name ends in -seeded."
        )
    trial_indices: list[list[int]] = [[] for _ in range(TRIAL_COUNT)]
    for (identity, camera), group in groups.items():
        index_by_number = {int(PurePosixPath(image_names[index]).stem): index for index in group}
        permutations = split_file.get_permutations(identity, camera, set(index_by_number))
        for indices, permutation in zip(trial_indices, permutations, strict=True):
            permuted = [index_by_number[number] for number in permutation if number in index_by_number]
            indices += permuted[: protocol.shot_count]
    return [gallery[np.array(indices)] for indices in trial_indices]
