"""Finding and reading body models, and agreement with smplx."""

import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from helpers.fake_smpl import build_model_arrays, dump_python2_pickle, write_model
from helpers.rendering import build_table_scenes
from scipy.spatial.transform import Rotation

import casebench
from casebench import CasebenchError
from casebench.core.process_pool import ProcessPool
from casebench.geometry.mesh import Part
from casebench.people.limb_labels import LIMB_NAMES
from casebench.people.skeleton import JOINT_COUNT, PELVIS, to_world
from casebench.people.skinning import bind_vertices
from casebench.people.smpl.body_source import SmplBodySource
from casebench.people.smpl.discovery import find_models
from casebench.people.smpl.model import read_model
from casebench.people.smpl.safe_unpickler import read_pickled_arrays
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.sources import AssetPaths, open_sources

parametrize_family = pytest.mark.parametrize(
    ("family", "gender", "subdirectory"),
    [("smpl", "male", "SMPL_python_v.1.1.0"), ("smplh", "female", "smplh"), ("smplx", "neutral", "models")],
)


def run_smplx(family, gender, betas, global_orient, body_pose, transl=(0, 0, 0)):
    """Return the vertices and body joints from smplx. It is given no pickle, which it would load unsafely."""
    smplx = pytest.importorskip("smplx")
    torch = pytest.importorskip("torch")
    arrays = dict(build_model_arrays(family, gender))
    if family == "smplh":  # smplx truncates a model with fewer than 300 betas to 10
        arrays["shapedirs"] = np.pad(arrays["shapedirs"], ((0, 0), (0, 0), (0, 284)))
    for side in "lr":
        arrays[f"hands_mean{side}"] = np.zeros(45)
        arrays[f"hands_components{side}"] = np.zeros((45, 45))
    arrays |= {"lmk_faces_idx": np.zeros(51, int), "lmk_bary_coords": np.ones((51, 3)) / 3}
    if family == "smplx":  # this class accepts only a path
        path = Path("SMPLX.npz")
        np.savez(path, **arrays)
        model = smplx.SMPLX(str(path), ext="npz", num_betas=len(betas), flat_hand_mean=True)
    else:
        cls = smplx.SMPL if family == "smpl" else smplx.SMPLH
        model = cls("", data_struct=smplx.utils.Struct(**arrays), num_betas=len(betas), flat_hand_mean=True)
    if family == "smpl":  # it has two hand joints after the body joints
        body_pose = np.pad(body_pose, (0, 6))
    inputs = {"betas": betas, "global_orient": global_orient, "body_pose": body_pose, "transl": transl}
    with torch.no_grad():
        output = model(**{name: torch.tensor(np.float32([value])) for name, value in inputs.items()})
    return output.vertices[0].numpy(), output.joints[0, :JOINT_COUNT].numpy()


def add_files_and_find_models(directory, *names, preferred_family=None):
    """Create the empty files `names`, and return the models found, as paths relative to `directory`."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    paths = find_models(directory, preferred_family)
    return {gender: path.relative_to(directory).as_posix() for gender, path in paths.items()}


@parametrize_family
def test_posed_vertices_match_smplx(asset_directory, run_cli, family, gender, subdirectory):
    model = read_model(find_models(asset_directory / "bodies" / subdirectory)[gender])
    body_source = SmplBodySource({gender: model}, None)
    body = body_source.build_body({"sex": gender, "shape_seed": 5})
    betas = body.parameters["betas"]
    assert len(betas) == (16 if family == "smplh" else 300)
    axis_angles = np.random.default_rng(0).normal(0, 0.4, (JOINT_COUNT, 3))
    (pose,) = body.compute_poses(to_world(Rotation.from_rotvec(axis_angles).as_matrix())[None])
    assert np.abs(pose.pose_offsets).max() > 1e-3
    binding = bind_vertices(body.vertices + pose.pose_offsets, body.weights, max_influences=JOINT_COUNT)
    actual = binding.apply_skinning(pose.matrices) - body.joints[PELVIS] + body.origin
    expected, _ = run_smplx(family, gender, betas, axis_angles[0], axis_angles[1:].ravel())
    assert np.abs(actual - expected[body_source.vertex_indices]).max() < 1e-5


@parametrize_family
def test_parameters_label_reproduces_body_in_smplx(asset_directory, run_cli, family, gender, subdirectory):
    model_path = find_models(asset_directory / "bodies" / subdirectory)[gender]
    casebench.render_smpl("dataset", identities=2, views=2, poses=3, smpl=model_path, labels="keypoints")
    images = casebench.load_dataset("dataset").images
    row = images.row(1, named=True)
    parameters = json.loads(Path("dataset", row["parameters_path"]).read_text())
    keypoints = json.loads(Path("dataset", row["keypoints_path"]).read_text())
    assert parameters.pop("model").lower().replace("-", "") == family
    assert parameters.pop("gender") == gender
    vertices, joints = run_smplx(family, gender, **parameters)
    assert np.abs(joints - keypoints["joints_3d"]).max() < 2e-5

    # The skin of the avatar's head coincides with smplx's mesh.
    config = SmplReidConfig(train_identities=1, test_identities=1, views=2, poses=3)
    sources, _ = open_sources(config, AssetPaths(model_path), ProcessPool(1, ""))
    (scene,) = build_table_scenes(images[1], config, sources)
    mesh = scene.posed_avatar.posed_mesh.mesh
    is_head_skin = (mesh.parts == Part.SKIN) & (
        scene.posed_avatar.avatar.limb_labels == LIMB_NAMES.index("head")
    )
    head_vertices = mesh.vertices[mesh.faces[is_head_skin, 0]]
    assert np.median(np.linalg.norm(head_vertices[::9, None] - vertices, axis=2).min(1)) < 1e-4


@pytest.mark.parametrize("protocol", ["python 2", 2, 4, 5])
@pytest.mark.parametrize(
    "sparse_class", [scipy.sparse.csc_matrix, scipy.sparse.csr_array, scipy.sparse.coo_matrix]
)
def test_read_pickled_arrays_supports_every_protocol(tmp_path, protocol, sparse_class):
    rng = np.random.default_rng(1)
    arrays = {
        "shapedirs": rng.normal(size=(5, 3, 2)),
        "weights": np.asfortranarray(rng.random((5, 4)).astype(">f4")),
        "J_regressor": rng.random((4, 5)).round(),
        "f": np.asfortranarray(rng.integers(0, 5, (7, 3), np.uint32)),
    }
    content = arrays | {"J_regressor": sparse_class(arrays["J_regressor"]), "name": "smpl"}
    path = tmp_path / "model.pkl"
    path.write_bytes(
        dump_python2_pickle(arrays) if protocol == "python 2" else pickle.dumps(content, protocol)
    )
    for key, array in read_pickled_arrays(path, arrays, hint="").items():
        assert np.array_equal(array, arrays[key])


def test_read_pickled_arrays_raises_only_casebench_error_on_corrupt_file(tmp_path):
    arrays = {"shapedirs": np.ones((2, 3, 2)), "weights": np.ones((2, 2)), "J_regressor": np.eye(2)}
    valid_data = dump_python2_pickle(arrays)
    rng = random.Random(0)
    path = tmp_path / "model.pkl"
    error_count = 0
    for _ in range(300):
        data = bytearray(valid_data)
        data[rng.randrange(len(data))] = rng.choice(b"()0KNRbeqtu}\x00\x01\x81\x85")
        path.write_bytes(data)
        try:
            read_pickled_arrays(path, arrays, hint="")
        except CasebenchError:
            error_count += 1
    assert error_count > 100


def test_render_smpl_does_not_execute_pickled_callable(run_cli):
    Path("SMPL_MALE.pkl").write_bytes(b"cos\nmkdir\n(S'executed'\ntR.")
    result = run_cli("render-smpl", "--smpl", "SMPL_MALE.pkl")
    assert result.exit_code == 1
    assert "references os.mkdir" in result.stderr
    assert [path.name for path in Path().iterdir()] == ["SMPL_MALE.pkl"]


@pytest.mark.parametrize("name", ["SMPLH_MALE.pkl", "SMPLH_MALE.npz"])
def test_render_smpl_rejects_truncated_model(run_cli, name):
    path = write_model(Path("models", name), "smplh", "male")
    path.write_bytes(path.read_bytes()[:2_000_000])
    result = run_cli("render-smpl", "--smpl", "models")
    assert result.exit_code == 1
    assert name in result.stderr
    assert "Download it again" in result.stderr


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (
            {"kintree_table": np.zeros((2, 16), int), "v_template": np.zeros((778, 3))},
            "16 joints, 778 vertices",
        ),
        ({"posedirs": np.zeros((6890, 3, 93))}, "STAR are not supported"),
        ({"weights": np.zeros((6890, 52))}, "do not sum to one"),
        ({"shapedirs": np.full((6890, 3, 2), np.nan)}, "NaN"),
        ({"f": np.full((9, 3), 7000)}, "vertex indices out of range"),
        ({"f": np.zeros((9, 3), int)}, "do not enclose a body"),
        ({"J_regressor": np.zeros((52, 6890))}, "not a human skeleton in a T pose"),
        ({"weights": np.full((6890, 52), 1 / 52)}, "do not match the joint positions"),
        ({"shapedirs": np.full((6890, 3, 2), 7.0)}, "shape directions are too large"),
    ],
)
def test_render_smpl_rejects_unsupported_or_invalid_model(run_cli, overrides, expected_message):
    result = run_cli("render-smpl", "--smpl", write_model(Path("model.npz"), "smplh", "male", **overrides))
    assert result.exit_code == 1
    assert expected_message in result.stderr


def test_find_models_rejects_directory_without_models(tmp_path):
    with pytest.raises(CasebenchError, match="contains no body model"):
        find_models(tmp_path)


def test_find_models_recognizes_download_file_names(tmp_path):
    old_name = "a/basicModel_f_lbs_10_207_0_v1.0.0.pkl"
    ignored_names = "dmpls/male/model.npz", "MANO_LEFT.pkl", "._SMPL_MALE.pkl"
    assert add_files_and_find_models(tmp_path, old_name, *ignored_names) == {"female": old_name}
    for expected in (
        {"female": "b/basicmodel_f_lbs_10_207_0_v1.1.0.pkl", "neutral": "smpl/SMPL_NEUTRAL.pkl"},
        {"male": "smplh/male/model.npz", "female": "SMPLH_female.pkl"},
    ):
        assert add_files_and_find_models(tmp_path, *expected.values()) == expected
    actual = add_files_and_find_models(
        tmp_path, "SMPLX_MALE.pkl", "SMPLX_MALE.npz", preferred_family="SMPL-X"
    )
    assert actual == {"male": "SMPLX_MALE.npz"}


@pytest.mark.parametrize(
    ("family_name", "expected"),
    [("SMPL-H", "smplh/male/model.npz"), ("SMPL-X", "models_lockedhead/smplx/SMPLX_MALE.npz")],
)
def test_find_models_prefers_model_that_amass_was_fitted_with(tmp_path, family_name, expected):
    other_names = "smpl/SMPL_MALE.pkl", "smpl/SMPL_FEMALE.pkl", "v1_1/smplx/SMPLX_MALE.npz"
    actual = add_files_and_find_models(tmp_path, expected, *other_names, preferred_family=family_name)
    assert actual == {"male": expected}
