"""Find the model files of one SMPL family in an unpacked download."""

import re
from collections import defaultdict
from pathlib import Path

from casebench.core.errors import CasebenchError

GENDER_ALIASES = {"m": "male", "f": "female", "male": "male", "female": "female", "neutral": "neutral"}
FAMILY_BY_SUFFIX = {"": "SMPL", "h": "SMPL-H", "x": "SMPL-X"}
_PATH_PATTERNS = (
    r"/basicmodel_(?P<gender>m|f|neutral)_lbs[^/]*\.(pkl|npz)$",
    r"/smpl_?(?P<suffix>[hx]?)_(?P<gender>male|female|neutral)[^/]*\.(pkl|npz)$",
    r"(?<!dmpls)/(?P<gender>male|female|neutral)/model\.(pkl|npz)$",  # DMPL's download has the same layout
)


def find_models(path: Path, preferred_family: str | None = None) -> dict[str, Path]:
    """Return one family's model files by gender, from the file or directory at `path`.

    `preferred_family` is chosen if present; for SMPL-X, in the locked-head variant that AMASS uses. Otherwise
    the family with the most genders is chosen, and SMPL-X only if there is no other.
    """
    if path.is_file():
        _, gender = _parse_model_path(path)
        return {gender or "neutral": path}
    if not path.is_dir():
        raise CasebenchError(f"{path} does not exist. Set smpl (--smpl) to a model file or its directory.")
    paths_by_family: dict[str, dict[str, Path]] = defaultdict(dict)
    locked_head_paths = {}
    # Among duplicates the last takes precedence: npz over pkl, then the later version.
    for model_path in sorted(
        path.rglob("*"), key=lambda entry: (entry.suffix.lower() == ".npz", entry.name.lower(), entry)
    ):
        family, gender = _parse_model_path(model_path)
        if gender and "__MACOSX" not in model_path.parts:
            paths_by_family[family][gender] = model_path
            if family == "SMPL-X" and is_locked_head_path(model_path):
                locked_head_paths[gender] = model_path
    if not paths_by_family:
        raise CasebenchError(
            f"{path} contains no body model. Unpack the download there and keep its file names, such as "
            "basicmodel_m_lbs_10_207_0_v1.1.0.pkl, SMPL_MALE.pkl, male/model.npz or SMPLX_NEUTRAL.npz."
        )
    if preferred_family == "SMPL-X" and locked_head_paths:
        return locked_head_paths
    family = max(
        paths_by_family,
        key=lambda name: (name == preferred_family, name != "SMPL-X", len(paths_by_family[name]), name),
    )
    return paths_by_family[family]


def is_locked_head_path(path: Path) -> bool:
    """Return True if `path` names SMPL-X's locked-head variant, as the download's directories do."""
    return re.search(r"locked[-_ ]?head", path.absolute().as_posix().lower()) is not None


def _parse_model_path(path: Path) -> tuple[str, str | None]:
    """Return the family name and gender that `path` implies. The gender is None if no pattern matches."""
    path = path.absolute()
    for pattern in _PATH_PATTERNS:
        if match := re.search(pattern, path.as_posix().lower()):
            if path.stem.lower() == "model":
                is_smplx = path.parent.parent.name.lower().startswith(("smplx", "smpl-x", "smpl_x"))
                family = "SMPL-X" if is_smplx else "SMPL-H"
            else:
                family = FAMILY_BY_SUFFIX[match.groupdict().get("suffix", "")]
            return family, GENDER_ALIASES[match["gender"]]
    return "SMPL", None
