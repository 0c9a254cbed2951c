"""Runs the examples in the docs. Each command gets only extra options that reduce the size of its job."""

import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from helpers.fake_smpl import write_amass, write_model
from helpers.training import TINY_MODEL_ARGS, TINY_MODEL_OPTIONS

import casebench
from casebench.studies.demo import run_demo

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
DATASET_OPTIONS = {"train_identities": 5, "test_identities": 4, "views": 2, "poses": 4}
SIZE_ARGS = {
    "render-smpl": [f"--{name.replace('_', '-')}={value}" for name, value in DATASET_OPTIONS.items()],
    "make-divmarket": ["--identities", 2, "--images", 8],
    "train": ["--steps", 1, *TINY_MODEL_ARGS],
    "benchmark": ["--steps", 1, "--seeds", 1, "--method", "bot", *TINY_MODEL_ARGS],
    "probe": ["--identities", 3],
    "explain": ["--examples", 1, "--samples", 1],
}
PLACEHOLDERS = {
    r"--smpl PATH --amass PATH": "--smpl bodies --amass amass",
    r"path/to/[\w.-]+|\bMARKET\b|\bPATH\b": "data/smpl-reid",
    r"\bMODEL\b": "hog",
    r"\$\(.*\)": "12345678901",
    r"--hold-out 100": "--hold-out 2",
    r"/\d{4}_c1s1_000000_00": "/0005_c1s1_000000_00",
}
# These examples require a cluster, OpenGL, a plugin or another library, and have their own tests.
EXCLUDED_PATTERN = re.compile("--scheduler|pyrender|--plugin|torchreid|fastreid|@register|ReidDataset")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The outputs of the demo and of training, and the input files that the examples name."""
    pytest.importorskip("onnxscript", reason='requires pip install ".[torch,onnx]"')
    directory = tmp_path_factory.mktemp("workspace")
    with chdir(directory):
        casebench.render_smpl("data/smpl-reid", **DATASET_OPTIONS)
        run_demo("data/smpl-reid")
        for method in ("bot", "casenet"):
            casebench.train(method, "data/smpl-reid", f"runs/{method}", steps=1, **TINY_MODEL_OPTIONS)
        casebench.embed("hog", "data/smpl-reid", "a.npz")
        casebench.embed("histogram", "data/smpl-reid", "b.csv")
        casebench.make_probe("probe-set", identities=3)
        casebench.embed("histogram", "probe-set", "embeddings.csv")
        casebench.render_smpl("contest", **DATASET_OPTIONS, seed=12345678901)
    write_model(directory / "bodies/SMPLX_NEUTRAL.npz", "smplx", "neutral")
    write_amass(directory / "amass", 10, "stageii", ["neutral"])
    return directory


def extract_examples(page):
    """Return a (command line, Python code) pair, with one empty element, for each example on `page`."""
    text = PAGES[page].read_text(encoding="utf-8")
    for pattern, value in PLACEHOLDERS.items():
        text = re.sub(pattern, value, text)
    examples = re.findall(r"^    casebench (.*?)$|^```python\n(.*?)^```", text, re.M | re.S)
    return [example for example in examples if not EXCLUDED_PATTERN.search("".join(example))]


def build_example_globals():
    """Return the variables that the Python examples assume."""
    features = np.eye(8)
    variables = {
        "casebench": casebench,
        "paths": sorted(Path("data/smpl-reid/query").iterdir()),
        "names": list("abcdefgh"),
        "embeddings": features,
        "model": lambda images: images.mean((2, 3)),
    }
    for split, camera in (("query", 1), ("gallery", 2)):
        variables |= {
            f"{split}_features": features,
            f"{split}_ids": range(8),
            f"{split}_cameras": [camera] * 8,
        }
    return variables


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)])
def test_examples_run_after_demo(page, workspace, run_cli, tmp_path):
    shutil.copytree(workspace, tmp_path, dirs_exist_ok=True)
    if page == "blind-test":  # which renders this dataset only after its first example
        Path("contest").rename("data/contest")
    for command_line, code in extract_examples(page):
        if code:
            exec(code, build_example_globals())
            continue
        args = shlex.split(command_line, comments=True)
        uses_existing_probe = args[0] == "probe" and "--dataset" in args
        size_args = [] if uses_existing_probe else SIZE_ARGS.get(args[0], [])
        result = run_cli(*args, *size_args)
        assert result.exit_code == 0, f"{command_line}\n{result.output}"


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    text = PAGES[page].read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target_path = PAGES[page].parent / (target or PAGES[page].name)
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(encoding="utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors
