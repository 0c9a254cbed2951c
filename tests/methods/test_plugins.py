"""Methods that users register."""

import sys

import numpy as np
import polars as pl
import pytest
from helpers.paths import FIXTURE_DIRECTORY
from helpers.training import TINY_MODEL_ARGS, TINY_MODEL_OPTIONS

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import casebench
from casebench.methods import kit
from casebench.methods.plugin_source import find_source_files
from casebench.methods.registry import METHODS

PLUGIN = """
from torch.nn.functional import cross_entropy
from casebench.methods.kit import Method, StepOutput, register
import plugin_utils

@register("scaled")
class Scaled(Method):
    def forward(self, batch):
        from plugin_constants import SCALE
        loss = SCALE * cross_entropy(self.logits(self.matcher.features(batch.images)), batch.identities)
        return StepOutput({"model": loss}, {"identity": loss})
"""


@pytest.fixture(autouse=True)
def restore_registry():
    specs = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(specs)


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_plugin(directory):
    write_files(directory, {"plugin.py": PLUGIN, "plugin_utils.py": "", "plugin_constants.py": "SCALE = 1"})
    return directory / "plugin.py"


class IdentityMethod(kit.Method):
    stages = (0.3,)

    def forward(self, batch):
        loss = cross_entropy(self.logits(self.matcher.features(batch.images)), batch.identities)
        return kit.StepOutput({"model": loss}, {"identity": loss})


def test_documented_plugin_trains_and_embeds(run_cli, dataset_directory):
    plugin_args = ["--plugin", FIXTURE_DIRECTORY / "documented_plugin.py"]
    result = run_cli(
        *plugin_args, "train", "documented", "--dataset", dataset_directory, "--steps", 3, *TINY_MODEL_ARGS
    )
    assert result.exit_code == 0, result.stderr
    assert pl.read_csv("runs/documented/losses.csv").drop_nulls().shape == (3, 6)
    assert load_file("runs/documented/weights.safetensors")["weights/previous_stage"] == 0
    assert (
        run_cli(
            *plugin_args, "embed", "runs/documented", "--dataset", dataset_directory, "--out", "out.npz"
        ).exit_code
        == 0
    )
    with np.load("out.npz") as submission:
        assert np.linalg.norm(submission["embedding"], axis=1) == pytest.approx(1, abs=0.01)


def test_plugin_imports_siblings_and_run_is_keyed_by_their_source(run_cli, dataset_directory, tmp_path):
    args = [
        "--plugin",
        write_plugin(tmp_path / "code"),
        "train",
        "scaled",
        "--dataset",
        dataset_directory,
        "--steps",
        1,
    ]
    result = run_cli(*args, *TINY_MODEL_ARGS)
    assert result.exit_code == 0, result.stderr
    assert str((tmp_path / "code").resolve()) not in sys.path
    assert "plugin_utils" not in sys.modules
    original_loss = pl.read_csv("runs/scaled/losses.csv")["identity"][0]
    assert "already finished" in run_cli(*args, *TINY_MODEL_ARGS).stderr
    (tmp_path / "code/plugin_constants.py").write_text("SCALE = 10")
    assert "digest of the plugin" in run_cli(*args, *TINY_MODEL_ARGS).stderr
    assert run_cli(*args, *TINY_MODEL_ARGS, "--force").exit_code == 0
    assert pl.read_csv("runs/scaled/losses.csv")["identity"][0] == pytest.approx(10 * original_loss)


def test_two_plugins_with_same_sibling_name_are_rejected(run_cli, tmp_path):
    result = run_cli(
        "--plugin", write_plugin(tmp_path / "a"), "--plugin", write_plugin(tmp_path / "b"), "methods"
    )
    assert result.exit_code == 1
    assert "'plugin_utils' is already loaded" in result.stderr


def test_find_source_files_follows_packages_and_relative_imports(tmp_path):
    imported_files = {
        "plugin.py": "import os, casebench\nfrom nets.heads import Head\nfrom namespace import losses",
        "nets/__init__.py": "",
        "nets/heads.py": "from . import layers\nfrom .norms import Norm",
        "nets/layers.py": "import plugin",
        "nets/norms.py": "not valid Python",
        "namespace/losses.py": "",
    }
    write_files(tmp_path, imported_files | {"unused.py": "", "casebench/__init__.py": ""})
    expected = sorted((tmp_path / name).resolve() for name in imported_files)
    assert list(find_source_files(tmp_path / "plugin.py")) == expected


def test_assigning_parameter_data_trains_as_copying_in_place(dataset_directory, tmp_path):
    @kit.register("assigning")
    class Assigning(IdentityMethod):
        def begin_stage(self, before):
            for parameter in self.parameters():
                parameter.data = (0.5 * parameter.data).contiguous()

    @kit.register("copying")
    class Copying(IdentityMethod):
        def begin_stage(self, before):
            for parameter in self.parameters():
                parameter.mul_(0.5)

    tensors = {}
    for name in ("assigning", "copying"):
        casebench.train(
            name, dataset_directory, tmp_path / name, steps=3, precision="fp32", **TINY_MODEL_OPTIONS
        )
        tensors[name] = load_file(tmp_path / name / "weights.safetensors")
    torch.testing.assert_close(tensors["assigning"], tensors["copying"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("change", ["replace", "unfreeze", "freeze"])
def test_changing_trainable_parameters_during_run_is_rejected(dataset_directory, tmp_path, change):
    @kit.register("changing")
    class Changing(IdentityMethod):
        def begin_stage(self, before):
            if change == "replace":
                self.classifier.weight = torch.nn.Parameter(self.classifier.weight.clone())
            else:
                self.matcher.neck.requires_grad_(change == "unfreeze")

    with pytest.raises(casebench.CasebenchError, match="at step 2, but its optimizers are built before"):
        casebench.train("changing", dataset_directory, tmp_path, steps=3, **TINY_MODEL_OPTIONS)
