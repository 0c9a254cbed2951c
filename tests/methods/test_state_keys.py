"""The names and order of each method's tensors and optimizers, on which stored runs depend."""

import json
import re

import pytest
from helpers.paths import FIXTURE_DIRECTORY
from helpers.training import TINY_MODEL_OPTIONS

pytest.importorskip("timm", reason='needs pip install ".[torch]"')

from casebench.methods.base import load_method_class
from casebench.methods.label_info import LabelInfo
from casebench.methods.registry import METHODS
from casebench.methods.run import FORMAT_2_HYPERPARAMETERS
from casebench.training.config_resolution import resolve_train_config

EXPECTED_KEYS = json.loads((FIXTURE_DIRECTORY / "state_keys.json").read_text())
TIMM_MODULE_PATTERN = r"(backbone|image_judge|infrared_stream\.\d)\..*"


def join_keys(keys):
    """Return `keys` as one string, without the names that timm or a batch norm decides."""
    keys = (re.sub(TIMM_MODULE_PATTERN, r"\1.*", key) for key in keys)
    return " ".join(
        dict.fromkeys(key for key in keys if not key.endswith(("running_var", "batches_tracked")))
    )


def describe_state(method_name):
    hyperparameters = FORMAT_2_HYPERPARAMETERS.get(method_name, {})
    settings = resolve_train_config(method_name, "quick", hyperparameters, **TINY_MODEL_OPTIONS)
    method = load_method_class(settings)(
        settings, LabelInfo(identity_count=2, clothes_to_identity=(0, 1), joint_count=2)
    )
    parameter_names = {parameter: name for name, parameter in method.named_parameters()}
    optimizers = {
        name: join_keys(
            parameter_names[parameter] for group in optimizer.param_groups for parameter in group["params"]
        )
        for name, optimizer in method.configure_optimizers().items()
    }
    return {"state_dict": join_keys(method.state_dict()), "optimizers": optimizers}


def test_stored_keys_cover_every_built_in_method():
    assert list(EXPECTED_KEYS) == [name for name, spec in METHODS.items() if spec.origin != "yours"]


@pytest.mark.parametrize("method_name", EXPECTED_KEYS)
def test_method_keeps_stored_tensor_and_optimizer_names(method_name):
    assert describe_state(method_name) == EXPECTED_KEYS[method_name]
