"""Every public name resolves, and every script outside the package imports."""

import os
import sys
from importlib import import_module
from unittest import mock

import pytest
from helpers.paths import PROJECT_DIRECTORY

import casebench

SCRIPTS = [
    path.relative_to(PROJECT_DIRECTORY).as_posix()
    for directory in ("benchmarks", "experiments", "scripts")
    for path in sorted((PROJECT_DIRECTORY / directory).rglob("*.py"))
]
# Any other missing module is a stale import.
OPTIONAL_MODULES = {"onnx", "onnxruntime", "psutil", "safetensors", "timm", "torch", "torchvision"}


@pytest.mark.parametrize("name", casebench.__all__)
def test_public_name_resolves(name):
    try:
        value = getattr(casebench, name)
    except ModuleNotFoundError, casebench.CasebenchError:
        pytest.importorskip("timm", reason='requires pip install ".[torch]"')
        raise
    assert value.__name__ == name


def test_kit_names_resolve():
    pytest.importorskip("timm", reason='requires pip install ".[torch]"')
    kit = import_module("casebench.methods.kit")
    assert kit.__all__
    assert [name for name in kit.__all__ if not hasattr(kit, name)] == []


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks require Linux")
@pytest.mark.parametrize("script", SCRIPTS)
def test_script_imports(script, monkeypatch):
    if script.startswith("benchmarks/"):  # these run as files, and the others with `python -m`
        monkeypatch.syspath_prepend(PROJECT_DIRECTORY / "benchmarks")
    try:
        with mock.patch.dict(os.environ):
            module = import_module(script.removesuffix(".py").replace("/", "."))
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_MODULES:
            raise
        pytest.skip(f'requires {error.name}: pip install ".[dev]"')
    assert module.__doc__
