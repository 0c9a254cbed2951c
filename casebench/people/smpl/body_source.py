"""A body source for SMPL models, with AMASS subjects' betas or sampled betas."""

from dataclasses import replace

import numpy as np

from casebench.core.cache import read_cache, write_cache
from casebench.core.sampling import Columns, KeyedRng, Row
from casebench.people.amass.subjects import SubjectSplit
from casebench.people.body import LANDMARK_COUNT, Body, IdentityBatch
from casebench.people.smpl.decimation import decimate_mesh
from casebench.people.smpl.model import SmplModel

EYE_SURFACE_OFFSET = np.array([0, 0, 0.011], np.float32)  # from the eyeball's centre to its front
BETA_STD = 0.9  # of sampled betas; the model's training scans have a standard deviation of 1
CACHE_NAME = "thinned-1"


class SmplBodySource:
    def __init__(self, models: dict[str, SmplModel], subject_split: SubjectSplit | None) -> None:
        """`models` maps genders to models of one family. Without `subject_split`, betas are sampled."""
        first_model = next(iter(models.values()))
        self._subject_split = subject_split
        self.vertex_indices, self._faces = _decimate_model(first_model)
        point_indices = np.r_[self.vertex_indices, -LANDMARK_COUNT:0]
        self._models = {
            gender: replace(
                model,
                weights=model.weights[self.vertex_indices],
                template=model.template[point_indices],
                shape_directions=model.shape_directions.take(point_indices, 1),
                pose_correctives=model.pose_correctives.take(self.vertex_indices, 1),
            )
            for gender, model in models.items()
        }
        checksums = ", ".join(f"{gender} {model.checksum}" for gender, model in sorted(models.items()))
        shape_source = "the shapes of AMASS's walking subjects" if subject_split else "sampled shapes"
        self.source = f"the user's {first_model.family.name} ({checksums}), with {shape_source}"

    def sample_parameters(self, rng: KeyedRng, identities: IdentityBatch) -> Columns:
        if self._subject_split:
            subjects = self._subject_split.select_subjects(identities)
            return {
                "sex": np.array([subject.gender for subject in subjects]),
                "subject": np.array([subject.name for subject in subjects]),
            }
        return {
            "sex": rng.choice("sex", dict.fromkeys(sorted(self._models), 1)),
            "shape_seed": rng.integer("shape"),
        }

    def check_row(self, row: Row) -> None:
        if row["sex"] not in self._models:
            raise ValueError(f"sex is {row['sex']!r}, but --smpl has only: {', '.join(self._models)}")
        if self._subject_split:
            subject = self._subject_split.subjects_by_name.get(row["subject"])
            if subject is None or subject.gender != row["sex"]:
                raise ValueError(
                    f"subject is {row['subject']!r}, but --amass has no such {row['sex']} subject"
                )

    def build_body(self, row: Row) -> Body:
        model = self._models[row["sex"]]
        beta_count = len(model.shape_directions)
        if self._subject_split:
            subject = self._subject_split.subjects_by_name[row["subject"]]
            betas = np.array(subject.betas[:beta_count], np.float32)
        else:
            rng = KeyedRng(row["shape_seed"], np.arange(beta_count))
            betas = rng.normal("betas", 0, BETA_STD).astype(np.float32)
        points = model.template + np.tensordot(betas, model.shape_directions[: len(betas)], 1)
        pelvis = points[-LANDMARK_COUNT].copy()
        points -= [pelvis[0], points[:-LANDMARK_COUNT, 1].min(), 0]
        return Body(
            vertices=points[:-LANDMARK_COUNT],
            faces=self._faces,
            weights=model.weights,
            joints=points[-LANDMARK_COUNT:-1],
            left_eye=points[-1] - EYE_SURFACE_OFFSET,
            parameters={"model": model.family.name, "gender": row["sex"], "betas": betas.tolist()},
            origin=pelvis,
            is_t_pose=True,
            pose_correctives=model.pose_correctives,
        )


def _decimate_model(model: SmplModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the kept vertex indices and the faces, without the sub-pixel edges of the face and fingers."""
    cache_key = model.faces.tobytes() + model.checksum.encode()
    if not (faces := read_cache(CACHE_NAME, cache_key)):
        vertices = model.template[:-LANDMARK_COUNT].astype(float)
        faces = decimate_mesh(vertices, model.faces.astype(int), model.weights).tolist()
        write_cache(CACHE_NAME, cache_key, faces)
    vertex_indices, reindexed_faces = np.unique(faces, return_inverse=True)
    return vertex_indices, reindexed_faces.reshape(-1, 3).astype(np.uint32)
