"""AMASS stride detection, indexing, BABEL filtering and subject assignment."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.cmu import CMU_FRAME_RATE, read_cmu_clip
from helpers.fake_smpl import STRIDE_SECONDS, generate_walk, write_amass, write_clip
from helpers.rendering import (
    build_plan_table,
    build_table_scenes,
    get_built_in_sources,
    read_directory_contents,
)
from numpy.lib.npyio import NpzFile

import casebench
from casebench.core.process_pool import ProcessPool
from casebench.people.amass import index as index_module
from casebench.people.amass.babel import filter_by_babel
from casebench.people.amass.clips import scan_clip
from casebench.people.amass.index import index_walks
from casebench.people.amass.subjects import SubjectSplit
from casebench.people.skeleton import ELBOW, SHOULDER, WRIST, compute_posed_joints, make_rotation
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.plan import SmplPlan
from casebench.synthesis.smpl_reid.sources import AssetPaths, open_sources

SERIAL_POOL = ProcessPool(1, "")
RENDER_ARGS = ("render-smpl", "--out", "dataset", "--views", 2, "--poses", 2)


def build_plan(asset_paths, **options):
    config = SmplReidConfig(**options)
    sources, _ = open_sources(config, asset_paths, SERIAL_POOL)
    return pl.concat(SmplPlan(config, sources).iter_manifest_chunks()), config, sources


def write_stationary_clip(path):
    rotations, pelvis = generate_walk()
    return write_clip(path, rotations, np.zeros_like(pelvis))


def compute_stride_durations(clip, frame_rate):
    return [(stride.end - stride.start) / frame_rate for stride in clip.strides]


@pytest.mark.parametrize("frame_rate", [25.0, 59.94, 120.00004578, 250.0])
@pytest.mark.parametrize(("name", "family_name"), [("a_poses.npz", "SMPL-H"), ("a_stageii.npz", "SMPL-X")])
def test_scan_clip_finds_walk_at_any_frame_rate_and_heading(tmp_path, frame_rate, name, family_name):
    path = write_clip(
        tmp_path / name, *generate_walk(frame_rate), frame_rate, gender="female", heading=frame_rate
    )
    clip = scan_clip(path)
    assert clip.gender == "female"
    assert clip.family_name == family_name
    assert compute_stride_durations(clip, frame_rate) == pytest.approx([STRIDE_SECONDS] * 3, abs=0.05)


@pytest.mark.parametrize("capture_rate", [60.0, 100.0, 120.0, 150.0])
def test_scan_clip_finds_walk_when_smplx_release_stores_placeholder_rate(tmp_path, capture_rate):
    clip = scan_clip(write_clip(tmp_path / "a_stageii.npz", *generate_walk(capture_rate), 120.0))
    assert compute_stride_durations(clip, capture_rate) == pytest.approx([STRIDE_SECONDS] * 3, abs=0.05)


@pytest.mark.parametrize("frame_rate", [120.0, 130.0])
def test_scan_clip_rejects_fast_strides_when_frame_rate_is_reliable(tmp_path, frame_rate):
    assert scan_clip(write_clip(tmp_path / "a_poses.npz", *generate_walk(60.0), frame_rate)) is None


@pytest.mark.parametrize(("name", "frame_rate"), [("a_poses.npz", 60.0), ("a_stageii.npz", 120.0)])
def test_scan_clip_rejects_motion_other_than_forward_walking(tmp_path, name, frame_rate):
    rotations, pelvis = generate_walk()
    raised_arm_rotations = rotations.copy()
    raised_arm_rotations[:, [SHOULDER[0], ELBOW[0], WRIST[0]]] = make_rotation("z", 40)
    motions = {
        "backwards": (rotations[::-1], pelvis[::-1]),
        "treadmill": (rotations, pelvis * [1, 1, 0]),
        "sideways": (rotations, pelvis[:, ::-1]),
        "upstairs": (rotations, pelvis + 0.3 * pelvis[:, [0, 2, 0]]),
        "running pelvis phase": (rotations, pelvis * [1, -1, 1]),
        "constant pose": (rotations[[0] * len(rotations)], pelvis),
        "raised arm": (raised_arm_rotations, pelvis),
        "leaning forward": (make_rotation("x", 30) @ rotations, pelvis),
    }
    for description, motion in motions.items():
        assert scan_clip(write_clip(tmp_path / name, *motion, frame_rate)) is None, description


@pytest.mark.skipif("CASEBENCH_CMU" not in os.environ, reason="set CASEBENCH_CMU to CMU's ASF and AMC files")
def test_scan_clip_keeps_only_forward_walks_of_cmu_database(tmp_path):
    def count_detected(clip_names, frame_step=1):
        detected_count = 0
        for name in clip_names:
            directory = Path(os.environ["CASEBENCH_CMU"], name[:2])
            rotations, pelvis = read_cmu_clip(directory / f"{name[:2]}.asf", directory / f"{name}.amc")
            path = write_clip(
                tmp_path / "a.npz", rotations[::frame_step], pelvis[::frame_step], CMU_FRAME_RATE
            )
            detected_count += scan_clip(path) is not None
        return detected_count

    def list_clips(subject, first, last):
        return [f"{subject}_{number:02}" for number in range(first, last + 1)]

    walks = [*list_clips("02", 1, 2), "05_01", *list_clips("16", 11, 34), "16_47", "16_58"]
    runs = ["02_03", *list_clips("09", 1, 11), *list_clips("16", 35, 46)]
    assert count_detected(walks) >= 0.9 * len(walks)
    assert count_detected([*runs, *list_clips("16", 1, 7), *list_clips("05", 2, 20)]) == 0
    assert count_detected(walks, frame_step=-1) == 0


@pytest.mark.skipif(
    "CASEBENCH_AMASS_SAMPLES" not in os.environ, reason="set CASEBENCH_AMASS_SAMPLES to its github_data"
)
def test_index_walks_reads_public_samples_and_finds_no_walk():
    index = index_walks(Path(os.environ["CASEBENCH_AMASS_SAMPLES"]), SERIAL_POOL)
    assert (index.file_count, index.clips, index.errors) == (2, {}, [])


def test_scan_clip_does_not_read_poses_of_stationary_clip(tmp_path, monkeypatch):
    read_keys = []
    get_array = NpzFile.__getitem__
    monkeypatch.setattr(
        NpzFile, "__getitem__", lambda self, key: read_keys.append(key) or get_array(self, key)
    )
    scan_clip(write_stationary_clip(tmp_path / "a_poses.npz"))
    assert read_keys == ["mocap_framerate", "trans"]


def test_index_walks_scans_only_modified_files(tmp_path, monkeypatch):
    first_index = index_walks(write_amass(tmp_path, 3), SERIAL_POOL)
    scanned_paths = []
    monkeypatch.setattr(index_module, "scan_clip", lambda path: scanned_paths.append(path) or scan_clip(path))
    assert index_walks(tmp_path, SERIAL_POOL) == first_index
    assert scanned_paths == []

    modified_path = write_stationary_clip(tmp_path / "Lab/subject 1/walk 1_poses.npz")
    shutil.rmtree(tmp_path / "Lab/subject 2")
    assert list(index_walks(tmp_path, SERIAL_POOL).clips) == ["Lab/subject 0/walk 1_poses.npz"]
    assert scanned_paths == [modified_path]


def test_render_smpl_counts_and_names_unreadable_files(run_cli):
    directory = write_amass(Path("amass"), 2) / "Lab/subject 0"
    for ignored_name in ("shape.npz", "male_stagei.npz", "._walk 1_poses.npz", "LICENSE.txt"):
        (directory / ignored_name).write_text("not motion")
    (directory / "truncated_poses.npz").write_bytes((directory / "walk 1_poses.npz").read_bytes()[:5000])
    rotations, pelvis = generate_walk()
    write_clip(directory / "nan_poses.npz", rotations, pelvis * np.nan)
    np.savez(directory / "other.npz", x=1)
    for _ in range(2):  # the second run uses the cached index
        result = run_cli(*RENDER_ARGS, "--amass", "amass", "--identities", 4)
        assert result.exit_code == 0
        assert "3 of 5 AMASS files" in result.stderr
        for name in ("truncated_poses.npz", "nan_poses.npz", "other.npz"):
            assert name in result.stderr


def test_open_sources_counts_every_dropped_clip(tmp_path):
    write_amass(tmp_path, 3)
    write_stationary_clip(tmp_path / "Lab/subject 0/treadmill_poses.npz")
    entry = {"feat_p": "Lab/subject_0/walk_1_poses.npz", "seq_ann": {"labels": [{"act_cat": ["walk"]}]}}
    (tmp_path / "train.json").write_text(json.dumps({"1": entry}))
    _, notes = open_sources(SmplReidConfig(), AssetPaths(amass=tmp_path, babel=tmp_path), SERIAL_POOL)
    assert notes == [
        "1 of 4 AMASS files contain no plain forward walking.",
        "2 of 3 walking clips have no BABEL walk label.",
    ]


def test_render_smpl_rejects_amass_directory_without_walks(run_cli):
    Path("amass").mkdir()
    assert "contains no AMASS motion files" in run_cli(*RENDER_ARGS, "--amass", "amass").stderr
    write_stationary_clip(Path("amass/a_poses.npz"))
    result = run_cli(*RENDER_ARGS, "--amass", "amass")
    assert result.exit_code == 1
    assert "None of the 1 files" in result.stderr
    assert not Path("dataset").exists()


def test_amass_motion_source_reproduces_recorded_stride(tmp_path):
    """The round trip covers z-up axes, a heading, SMPL's rest pose, a low frame rate and both feet."""
    write_clip(tmp_path / "a_poses.npz", *generate_walk(30.0), 30.0, heading=200)
    manifest, config, sources = build_plan(AssetPaths(amass=tmp_path), train_identities=0, test_identities=8)
    assert set(manifest["walk_side"]) == {0, 1}
    source_row = build_plan_table().row(0, named=True)
    body = get_built_in_sources().bodies.build_body(source_row)
    phases = np.arange(10) / 10
    # Heel strike is detected to within about a frame, so several phase offsets are compared.
    offsets = np.arange(-0.05, 0.05, 0.005)
    rotations = [
        get_built_in_sources().motion.compute_rotations(source_row, body, (phases + offset) % 1)
        for offset in offsets
    ]
    expected_joints = compute_posed_joints(body.joints, np.array(rotations))
    for row in manifest.unique("walk_start").to_dicts():
        actual_joints = compute_posed_joints(body.joints, sources.motion.compute_rotations(row, body, phases))
        assert np.abs(actual_joints - expected_joints).max((1, 2, 3)).min() < 0.04
    assert len(list(build_table_scenes(manifest[:10], config, sources))) == 10


def test_plan_assigns_each_subject_to_one_identity_and_partition(asset_directory):
    asset_paths = AssetPaths(asset_directory / "bodies", asset_directory / "amass")
    subjects = {"train": set(), "test": set()}
    for seed in range(3):
        manifest, *_ = build_plan(
            asset_paths, train_identities=3, test_identities=2, shapes="subjects", seed=seed
        )
        identity_rows = manifest.unique("identity")
        assert identity_rows["subject"].is_unique().all()
        for subject, walk_file in identity_rows["subject", "walk_file"].rows():
            assert subject.endswith(walk_file.split("/")[-2])
        if seed == 1:  # a validation dataset has none of seed 0's test subjects
            assert subjects["test"].isdisjoint(identity_rows["subject"])
        for split, subject in identity_rows["split", "subject"].rows():
            subjects["train" if split == "train" else "test"].add(subject)
    assert len(subjects["train"]) == 4
    assert len(subjects["test"]) == 4
    assert subjects["train"].isdisjoint(subjects["test"])


def test_subject_split_merges_directories_of_one_subject(tmp_path):
    beta_by_directory = {
        "ACCAD/Male2Walking_c3d": 0,
        "ACCAD/Male2General_c3d": 1,
        "ACCAD/Male1Walking_c3d": 2,
        "KIT/3": 3,
        "MPI_mosh/50002": 4,
        "DFaust_67/50002": 5,
        "CMU/3": 6,
        "CMU/143": 6.01,
    }
    for directory, beta in beta_by_directory.items():
        write_clip(tmp_path / directory / "a_poses.npz", *generate_walk(), betas=np.full(16, beta / 3))
    subjects = SubjectSplit(index_walks(tmp_path, SERIAL_POOL)).subjects_by_name.values()
    assert sorted(len({name for name, _ in subject.strides}) for subject in subjects) == [1, 1, 2, 2, 2]


def test_render_smpl_rejects_more_identities_than_subjects(asset_directory, run_cli):
    asset_args = ("--smpl", asset_directory / "bodies", "--amass", asset_directory / "amass")
    result = run_cli(*RENDER_ARGS, *asset_args, "--identities", 10)
    assert result.exit_code == 1
    assert "8 walking subjects" in result.stderr
    assert "--shapes sampled" in result.stderr
    assert run_cli(*RENDER_ARGS, *asset_args, "--identities", 10, "--shapes", "sampled").exit_code == 0


@pytest.mark.parametrize(
    ("smpl", "amass", "subject_count", "expected_message"),
    [
        ("smplh", "amass-x", 0, "locked-head SMPL-X model"),
        ("models", "amass", 0, "SMPL+H release"),
        ("SMPL_python_v.1.1.0", "amass", 0, "extended SMPL+H model"),
        ("smplh/male", "amass", 4, "Dropped 4 female"),
    ],
)
def test_render_smpl_drops_betas_of_other_family_or_gender(
    asset_directory, run_cli, smpl, amass, subject_count, expected_message
):
    asset_args = ("--smpl", asset_directory / "bodies" / smpl, "--amass", asset_directory / amass)
    result = run_cli(*RENDER_ARGS, *asset_args, "--identities", 6)
    assert result.exit_code == 1
    assert f"has {subject_count} walking subjects" in result.stderr
    assert expected_message in result.stderr


@pytest.mark.parametrize(("amass", "family_name"), [("amass", "SMPL-H"), ("amass-x", "SMPL-X")])
def test_render_smpl_uses_subject_betas_reproducibly(asset_directory, run_cli, amass, family_name):
    for worker_count in (1, 2):
        casebench.render_smpl(
            f"dataset{worker_count}",
            smpl=asset_directory / "bodies",
            amass=asset_directory / amass,
            identities=4,
            poses=2,
            labels="parts",
            workers=worker_count,
        )
    file_contents = read_directory_contents(Path("dataset1"))
    assert file_contents == read_directory_contents(Path("dataset2"))
    assert not any(str(asset_directory).encode() in content for content in file_contents.values())
    row = casebench.load_dataset("dataset1").images.row(0, named=True)
    parameters = json.loads(Path("dataset1", row["parameters_path"]).read_text())
    assert parameters["model"] == family_name
    with np.load(asset_directory / amass / row["walk_file"]) as clip:
        assert parameters["betas"] == pytest.approx(clip["betas"])
    assert family_name in Path("dataset1/README.md").read_text()


def test_filter_by_babel_keeps_only_strides_labelled_walk(tmp_path):
    def make_entry(subject_index, **annotations):
        feature_path = f"Labs/Lab_old/subject_{subject_index}/walk_1_poses.npz"
        return {"feat_p": feature_path, "seq_ann": None, "frame_ann": None} | annotations

    def make_annotation(*labels):
        return {
            "labels": [dict(zip(("act_cat", "start_t", "end_t"), label, strict=False)) for label in labels]
        }

    frame_annotation = make_annotation([["walk"], 0, 1], [["dance"], 1, 3], [None, 0, 3])
    entries = [
        make_entry(0, seq_ann=make_annotation([["walk"]])),
        make_entry(1, seq_ann=make_annotation([["walk"]]), frame_ann=frame_annotation),
        make_entry(2, seq_ann=make_annotation([None])),
        make_entry(3, seq_anns=[make_annotation([["turn", "Walk "]])]),
    ]
    (tmp_path / "train.json").write_text(json.dumps(dict(enumerate(entries))), encoding="utf-8-sig")
    index = index_walks(write_amass(tmp_path, 5, "stageii"), SERIAL_POOL)
    clips = filter_by_babel(index, tmp_path).clips
    stride_counts = {name.split("/")[1]: len(clip.strides) for name, clip in clips.items()}
    assert stride_counts == {"subject 0": 3, "subject 1": 1, "subject 3": 3}

    (tmp_path / "train.json").write_text("[1]")
    with pytest.raises(casebench.CasebenchError, match=r"train\.json: cannot read it as BABEL"):
        filter_by_babel(index, tmp_path)


def test_filter_by_babel_uses_duration_when_stored_rate_is_placeholder(tmp_path):
    write_clip(tmp_path / "Lab/s1/a_stageii.npz", *generate_walk(60.0), 120.0)
    index = index_walks(tmp_path, SERIAL_POOL)
    label = {"act_cat": ["walk"], "start_t": 1.7, "end_t": 3.0}
    entry = {"feat_p": "Lab/Lab/s1/a_poses.npz", "frame_ann": {"labels": [label]}}
    babel_path = tmp_path / "train.json"
    babel_path.write_text(json.dumps({"1": entry | {"dur": 3.0}}))
    (clip,) = filter_by_babel(index, babel_path).clips.values()
    assert clip.strides == index.clips["Lab/s1/a_stageii.npz"].strides[2:]

    babel_path.write_text(json.dumps({"1": entry}))
    with pytest.raises(casebench.CasebenchError, match="no positive 'dur'"):
        filter_by_babel(index, babel_path)
