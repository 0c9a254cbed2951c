"""Load a user's SMPL models and AMASS clips, and match them by model family and gender."""

from collections import Counter
from pathlib import Path

from casebench.core.errors import CasebenchError
from casebench.core.process_pool import Pool
from casebench.core.progress import Progress
from casebench.people.amass.babel import filter_by_babel
from casebench.people.amass.index import WalkIndex, index_walks
from casebench.people.amass.motion_source import AmassMotionSource
from casebench.people.amass.subjects import SubjectSplit
from casebench.people.smpl.body_source import SmplBodySource
from casebench.people.smpl.discovery import find_models, is_locked_head_path
from casebench.people.smpl.model import SmplModel, read_model
from casebench.synthesis.smpl_reid.config import SmplReidConfig

# Both are keyed by model family.
RELEASE_NAMES = {"SMPL": "SMPL", "SMPL-H": "SMPL+H", "SMPL-X": "SMPL-X"}
REQUIRED_MODELS = {
    "SMPL": "the SMPL model",
    "SMPL-H": "the extended SMPL+H model (smplh.tar.xz)",
    "SMPL-X": "the locked-head SMPL-X model (smplx_lockedhead_20230207.zip)",
}


def load_licensed_sources(
    config: SmplReidConfig,
    smpl: Path | None,
    amass: Path | None,
    babel: Path | None,
    pool: Pool,
    progress: Progress,
) -> tuple[SmplBodySource | None, AmassMotionSource | None, list[str]]:
    """Return the body source from `smpl`, the motion source from `amass`, and notes on dropped clips."""
    use_subject_shapes = config.shapes == "subjects"
    models = None
    if smpl and use_subject_shapes:
        find_models(smpl)  # report an invalid path before the slow indexing
    elif smpl:
        models = _load_models_for_sampling(smpl)
    if not amass:
        return SmplBodySource(models, None) if models else None, None, []

    index, notes = _load_walk_index(amass, babel, pool, progress)
    if smpl and use_subject_shapes:
        models, index, model_notes = _load_models_for_subjects(smpl, index)
        notes += model_notes
    subject_split = SubjectSplit(index)
    if use_subject_shapes:
        _check_subject_counts(subject_split, config, notes)
    body_source = SmplBodySource(models, subject_split if use_subject_shapes else None) if models else None
    match_subjects = use_subject_shapes and config.change != "all"
    return body_source, AmassMotionSource(index, subject_split, match_subjects=match_subjects), notes


def _load_walk_index(
    amass: Path, babel: Path | None, pool: Pool, progress: Progress
) -> tuple[WalkIndex, list[str]]:
    """Return the walks in `amass`, filtered by `babel`, and notes that count the dropped files."""
    index = index_walks(amass, pool, progress)
    notes = []
    if index.errors:
        notes.append(f"{len(index.errors):,} of {index.file_count:,} AMASS files could not be read:")
        notes += [f"  {message}" for message in index.errors]
    if skipped_count := index.file_count - len(index.errors) - len(index.clips):
        notes.append(
            f"{skipped_count:,} of {index.file_count:,} AMASS files contain no plain forward walking."
        )
    if babel:
        clip_count = len(index.clips)
        index = filter_by_babel(index, babel)
        if dropped_count := clip_count - len(index.clips):
            notes.append(f"{dropped_count:,} of {clip_count:,} walking clips have no BABEL walk label.")
    if not index.clips:
        condition = " with a BABEL walk label" if babel else ""
        message = (
            f"None of the {index.file_count:,} files in {amass} contains a stride of plain forward "
            f"walking{condition}. Add an AMASS subset with walks, such as CMU, KIT or BMLrub, or omit "
            "amass (--amass) to use the built-in walk."
        )
        raise CasebenchError("\n".join([message, *notes]))
    return index, notes


def _load_models_for_sampling(smpl: Path) -> dict[str, SmplModel]:
    """Return the male and female models if `smpl` has both, and otherwise all of its models."""
    paths = find_models(smpl)
    if "male" in paths and "female" in paths:
        paths.pop("neutral", None)
    return _read_models(paths)


def _load_models_for_subjects(
    smpl: Path, index: WalkIndex
) -> tuple[dict[str, SmplModel], WalkIndex, list[str]]:
    """Return the models, the clips of `index` that match one in family and gender, and notes on the rest."""
    [(preferred_family, _)] = Counter(clip.family_name for clip in index.clips.values()).most_common(1)
    paths = find_models(smpl, preferred_family)
    genders = {clip.gender for clip in index.clips.values()}
    models = _read_models({gender: path for gender, path in paths.items() if gender in genders} or paths)
    family_name = next(iter(models.values())).family.name
    matching_clips = {
        name: clip
        for name, clip in index.clips.items()
        if clip.family_name == family_name and clip.gender in models
    }
    dropped_counts = Counter(
        (clip.family_name, clip.gender) for name, clip in index.clips.items() if name not in matching_clips
    )
    notes = [
        f"Dropped {count:,} {gender} walking clips of AMASS's {RELEASE_NAMES[clip_family]} release: their "
        f"betas require {REQUIRED_MODELS[clip_family]} of that gender, and {smpl} has {family_name} "
        f"({', '.join(sorted(paths))})."
        for (clip_family, gender), count in sorted(dropped_counts.items())
    ]
    if matching_clips and family_name == "SMPL-X" and not all(map(is_locked_head_path, paths.values())):
        notes.append(f"AMASS's SMPL-X betas require {REQUIRED_MODELS['SMPL-X']}. Check that {smpl} has it.")
    return models, index._replace(clips=matching_clips), notes


def _check_subject_counts(subject_split: SubjectSplit, config: SmplReidConfig, notes: list[str]) -> None:
    """Raise, with `notes` appended, if a partition has fewer subjects than `config` has identities."""
    train_count = len(subject_split.partitions["train"])
    test_count = len(subject_split.partitions["test"])
    if train_count >= config.train_identities and test_count >= config.test_identities:
        return
    subject_count = train_count + test_count
    identities_hint = (
        f"set identities={subject_count} (--identities {subject_count}), " if train_count else ""
    )
    message = (
        f"AMASS has {subject_count} walking subjects that match the models: {train_count} for training and "
        f"{test_count} for testing. Each identity needs its own subject, and the dataset requires "
        f"{config.train_identities} and {config.test_identities}. Download more of AMASS or the matching "
        f"models, {identities_hint}or set shapes='sampled' (--shapes sampled) to use only AMASS's motion."
    )
    raise CasebenchError("\n".join([message, *notes]))


def _read_models(paths: dict[str, Path]) -> dict[str, SmplModel]:
    """Return the models at `paths` by gender. They must belong to one family."""
    models = {gender: read_model(path) for gender, path in sorted(paths.items())}
    if len({model.family for model in models.values()}) > 1:
        families = "; ".join(f"{paths[gender]} is {model.family.name}" for gender, model in models.items())
        raise CasebenchError(
            f"The models are of different families: {families}. Set smpl (--smpl) to one family's directory."
        )
    return models
