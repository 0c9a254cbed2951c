"""The plugin that assigns each test to one of CI's two environments."""

import os
import subprocess
import sys

import pytest
from helpers.paths import PROJECT_DIRECTORY

HEADER = """
import os, pytest
def require_extra():
    if os.environ["ENVIRONMENT"] == "base":
        pytest.skip("requires an extra", allow_module_level=True)
def log_call(name):
    with open("calls", "a") as file:
        print(name, os.environ["ENVIRONMENT"], file=file)
"""
MODULES = {
    "test_module": "require_extra()\ndef test_module(): log_call('module')",
    "test_mixed": """
@pytest.fixture
def extra(): require_extra()
def test_plain(): log_call("plain")
def test_fixture(extra): log_call("fixture")
def test_body(): require_extra(); log_call("body")
def test_dataset(): pytest.skip("set CASEBENCH_MARKET")
""",
}
UNEXECUTED_MODULES = {
    "test_no_function": "def test_function(): pytest.skip('requires a program')",
    "test_no_module": "pytest.importorskip('missing_package')",
}


def start_pytest(directory, environment_name, option):
    command = [sys.executable, "-m", "pytest", "-p", "helpers.ci_environments", f"{option}=outcomes"]
    environment = os.environ | {
        "ENVIRONMENT": environment_name,
        "PYTHONPATH": str(PROJECT_DIRECTORY / "tests"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("unexecuted_modules", [{}, UNEXECUTED_MODULES], ids=["complete", "incomplete"])
def test_each_test_runs_once_or_fails_the_session(tmp_path, unexecuted_modules):
    for name, source in (MODULES | unexecuted_modules).items():
        (tmp_path / f"{name}.py").write_text(HEADER + source)
    full = start_pytest(tmp_path, "full", "--read-outcomes")
    base = start_pytest(tmp_path, "base", "--write-outcomes")
    base.communicate()
    (tmp_path / "outcomes.finished").touch()
    output = full.communicate()[0]

    calls = sorted((tmp_path / "calls").read_text().splitlines())
    assert calls == ["body full", "fixture full", "module full", "plain base"]
    assert base.returncode == 0
    assert full.returncode == (1 if unexecuted_modules else 0), output
    assert output.count("ran in neither environment") == len(unexecuted_modules)
