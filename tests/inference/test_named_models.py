"""Named models: packing a run into an adapter, using it by name, and the models that ship."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import casebench
from casebench import CasebenchError
from casebench.methods import named_models
from casebench.methods.run import WEIGHTS_FILE, read_finished_run
from casebench.studies.search.constants import DEFAULT_FALSE_ACCEPT_RATE, DEFAULT_MODEL

BACKBONE = "test_vit"
NAME = "casebench-test"
TRAIN_OPTIONS = {"size": (32, 64), "identities_per_batch": 3, "steps": 2, "device": "cpu"}


@pytest.fixture(scope="module")
def packed_directory(dataset_directory, tmp_path_factory):
    """Holds a random backbone, a LoRA run from it, and `models` with that run's adapter."""
    timm = pytest.importorskip("timm", reason='requires pip install ".[torch]"')
    from safetensors.torch import save_file

    from scripts.pack_model import pack_model

    directory = tmp_path_factory.mktemp("packed")
    for name in ("base", "other"):
        save_file(timm.create_model(BACKBONE).state_dict(), directory / f"{name}.safetensors")
    casebench.train(
        "bot",
        dataset_directory,
        directory / "run",
        backbone=BACKBONE,
        weights=directory / "base.safetensors",
        overrides={"lora_rank": 2, "lr": 0.02},
        **TRAIN_OPTIONS,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(named_models.BACKBONE_FILE_VARIABLE, str(directory / "base.safetensors"))
        pack_model(directory / "run", directory / "models" / NAME, dataset_directory, "rendered identities")
    (directory / "models" / NAME / "card.md").write_text("# A card\n")
    return directory


@pytest.fixture
def model_directory(packed_directory, monkeypatch):
    monkeypatch.setattr(named_models, "MODELS_DIRECTORY", packed_directory / "models")
    monkeypatch.setenv(named_models.BACKBONE_FILE_VARIABLE, str(packed_directory / "base.safetensors"))
    return packed_directory / "models" / NAME


@pytest.fixture
def query_paths(dataset_directory):
    return sorted((dataset_directory / "query").iterdir())[:4]


def test_adapter_reproduces_run(model_directory, packed_directory, query_paths):
    from safetensors.numpy import load_file

    expected = casebench.embed_images(packed_directory / "run", query_paths, precision="fp32")
    actual = casebench.embed_images(NAME, query_paths, precision="fp32")
    np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())
    tensors = load_file(model_directory / WEIGHTS_FILE)
    assert {len(tensor) for key, tensor in tensors.items() if key.endswith("lora_down")} == {2}
    assert not any(key.endswith("qkv.weight") for key in tensors)
    assert str(packed_directory) not in (model_directory / "run.json").read_text()


@pytest.mark.parametrize(("name", "message"), [("other", "has other weights"), ("missing", "not a file")])
def test_wrong_backbone_file_is_rejected(name, message, model_directory, query_paths, monkeypatch):
    path = model_directory.parents[1] / f"{name}.safetensors"
    monkeypatch.setenv(named_models.BACKBONE_FILE_VARIABLE, str(path))
    with pytest.raises(CasebenchError, match=message):
        casebench.embed_images(NAME, query_paths)


def test_training_starts_from_named_model(model_directory, dataset_directory, query_paths, tmp_path):
    run = casebench.train("bot", dataset_directory, tmp_path, weights=NAME, lr=1e-9, **TRAIN_OPTIONS)
    assert run.settings.backbone == BACKBONE
    assert [ancestor["method"] for ancestor in run.lineage] == ["bot"]
    actual, expected = (
        casebench.embed_images(BACKBONE, query_paths, weights=weights, size=(32, 64), precision="fp32")
        for weights in (tmp_path, model_directory.parents[1] / "run")
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())


def test_search_has_calibrated_false_accept_rate(model_directory, dataset_directory):
    directories = (dataset_directory / "query", dataset_directory / "bounding_box_test")
    search = casebench.search(*directories, model=NAME, top_k=1000, false_accept_rate=0.01)
    # The threshold is itself the distance of a rejected pair, which rounding may move to either side.
    is_accepted = [
        match.is_match
        for result in search.results
        for match in result.matches
        if Path(match.path).name[:4] != Path(result.query).name[:4]
    ]
    assert sum(is_accepted) - len(is_accepted) // 100 in (0, 1)
    assert casebench.search(*directories, model=NAME).metric == search.metric == "cosine"
    with pytest.raises(CasebenchError, match=r"calibrated only at 0\.01"):
        casebench.search(*directories, model=NAME, false_accept_rate=0.5)
    with pytest.raises(CasebenchError, match="no threshold is calibrated"):
        casebench.search(*directories, model=NAME, false_accept_rate=0.01, flip=True)


def test_changed_weights_invalidate_index_and_calibration(model_directory, query_paths, tmp_path):
    copy = shutil.copytree(model_directory, tmp_path / "copy")
    arguments = (query_paths[0], query_paths[0].parent)
    casebench.search(*arguments, model=NAME)
    assert casebench.search(*arguments, model=copy).embedded_count == 0
    shutil.copy(model_directory.parents[1] / "run" / WEIGHTS_FILE, copy)
    with pytest.raises(CasebenchError, match="measured with other weights"):
        casebench.search(*arguments, model=copy)
    assert casebench.search(*arguments, model=copy, threshold=0.5).embedded_count > 0


def test_models_command_prints_card_and_thresholds(model_directory, run_cli):
    threshold = json.loads((model_directory / "calibration.json").read_text())["thresholds"][0]
    output = run_cli("models").output
    assert output.startswith("# A card")
    assert f"{threshold['distance']:.4f}" in output
    assert f"Choose from: {NAME}" in run_cli("models", "missing").output


def test_default_model_ships_with_card_and_calibration():
    models = casebench.list_models()
    assert DEFAULT_MODEL in models
    for name, model in models.items():
        assert (model.directory / WEIGHTS_FILE).stat().st_size <= 8_000_000
        assert read_finished_run(model.directory).inputs == {}
        assert model.card.startswith(f"# {name}\n")
        for heading in ("Intended use", "Data", "Terms", "Scores", "Known failures"):
            assert f"\n## {heading}\n" in model.card
        assert DEFAULT_FALSE_ACCEPT_RATE in [
            point.false_accept_rate for point in model.calibration.thresholds
        ]
