import pytest
from click.testing import CliRunner
from helpers.fake_smpl import write_amass, write_model
from helpers.training import TINY_MODEL_OPTIONS

import casebench
from casebench.cli.main import main

MODEL_FILES = {
    "SMPL_python_v.1.1.0/smpl/models/basicmodel_m_lbs_10_207_0_v1.1.0.pkl": ("smpl", "male"),
    "smplh/male/model.npz": ("smplh", "male"),
    "smplh/female/model.npz": ("smplh", "female"),
    "models/smplx/SMPLX_NEUTRAL.npz": ("smplx", "neutral"),
}


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """Run the command in an empty directory. Any exception but a clean exit fails the test."""
    monkeypatch.chdir(tmp_path)
    return lambda *args: CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory):
    """The directory of a small rendered dataset, with keypoints and without a change of clothes."""
    directory = tmp_path_factory.mktemp("walkers")
    casebench.render_smpl(
        directory,
        train_identities=6,
        test_identities=4,
        views=3,
        poses=4,
        size=(48, 96),
        train_outfits=2,
        change="none",
        labels="keypoints",
    )
    return directory


@pytest.fixture(scope="session")
def run_directory(dataset_directory, tmp_path_factory):
    """The directory of a finished 12-step run of `bot`."""
    pytest.importorskip("timm", reason='needs pip install ".[torch]"')
    return casebench.train(
        "bot", dataset_directory, tmp_path_factory.mktemp("runs") / "mine", steps=12, **TINY_MODEL_OPTIONS
    ).folder


@pytest.fixture(scope="session")
def asset_directory(tmp_path_factory):
    """Fake downloads: models in `bodies`, and AMASS's two releases in `amass` and `amass-x`."""
    directory = tmp_path_factory.mktemp("assets")
    for name, (family, gender) in MODEL_FILES.items():
        write_model(directory / "bodies" / name, family, gender)
    write_amass(directory / "amass", 8)
    write_amass(directory / "amass-x", 4, "stageii", ["neutral"])
    return directory
