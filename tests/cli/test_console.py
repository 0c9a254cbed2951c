"""Terminal output: --help, and the escaping of user text."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import casebench
from casebench.cli.main import main

CONTROL_TEXT = "a\x1b[31m\x1b[2J\x1b]0;title\x07\r\x9bb"
ESCAPED_TEXT = r"a\x1b[31m\x1b[2J\x1b]0;title\x07\r\x9bb"
RENDER_ARGS = ["render-smpl", "--identities", "2", "--views", "2", "--poses", "2", "--size", "16x32"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids control characters in file names")
@pytest.mark.parametrize(
    "args",
    [
        pytest.param(["show", CONTROL_TEXT], id="CasebenchError"),
        pytest.param([*RENDER_ARGS, "--out", f"file/{CONTROL_TEXT}"], id="OSError"),
        pytest.param(["demo", CONTROL_TEXT], id="usage error"),
        pytest.param([*RENDER_ARGS, "--out", CONTROL_TEXT], id="success"),
    ],
)
def test_cli_escapes_control_characters(tmp_path, monkeypatch, args):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    output = CliRunner().invoke(main, args, color=True, catch_exceptions=False).output
    assert ESCAPED_TEXT in output
    assert not set(output) & set("\x1b\x07\r\x9b")


def test_exception_message_escapes_control_characters():
    assert str(casebench.CasebenchError(f"{CONTROL_TEXT}\n数据")) == f"{ESCAPED_TEXT}\n数据"


def test_commands_print_only_through_console_echo():
    source_paths = Path(casebench.__file__).parent.rglob("*.py")
    pattern = re.compile(r"click\.s?echo")
    callers = [path.name for path in source_paths if pattern.search(path.read_text(encoding="utf-8"))]
    assert callers == ["console.py"]


def test_help_names_paper_and_shows_complete_summaries(run_cli):
    help_text = " ".join(run_cli("--help").stdout.split())
    assert "Learning Shape Representations for Clothing Variations in Person Re-Identification" in help_text
    for command in main.commands.values():
        first_sentence = " ".join(command.help.split()).partition(". ")[0]
        assert first_sentence in help_text


def test_help_imports_no_heavy_library():
    code = "import sys, casebench.cli.main; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "click" in modules
    assert not modules & {"numpy", "polars", "rich", "jinja2", "PIL", "numba", "torch", "cv2"}
