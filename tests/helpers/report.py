"""Factories of small datasets, submissions and scorecards for the report tests."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from PIL import Image

import casebench
from casebench.datasets.dataset import compute_labels_digest
from casebench.datasets.metadata import DatasetMetadata
from casebench.report.scorecards import Scorecard

OUTFIT_COLOURS = ["#c03030", "#30a040", "#3050c0", "#e0d040"]
HTML_INJECTION = "<script>document.title='run'</script><img src=x onerror=alert(1)>"
LATEX_INJECTION = r"\input{/x} $\frac{ 100% & #1 _a_ ^ ~"
FORMULA_INJECTION = "=HYPERLINK(1) | **b** [x](y) `c`"
UNSAFE_NAMES = [HTML_INJECTION, LATEX_INJECTION, FORMULA_INJECTION, "[1em] (a) \n second \x1b line 方法"]


def require_program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def extract_pdf_text(path):
    return subprocess.check_output([require_program("pdftotext"), "-raw", path, "-"], text=True)


def compile_latex(fragment, directory):
    """Return the text of a two-column document that contains `fragment`."""
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}Text"
    (directory / "main.tex").write_text(f"{preamble}\n{fragment}\\end{{document}}", encoding="utf-8")
    command = [require_program("pdflatex"), "-halt-on-error", "main.tex"]
    assert "Overfull" not in subprocess.check_output(command, cwd=directory, text=True)
    return extract_pdf_text(directory / "main.pdf")


def write_dataset(directory, name="div-market", source="checksum 0", edition="v1"):
    """Write and load a generated dataset, with one query and two gallery images per identity and camera."""
    rng = np.random.default_rng(0)
    rows = []
    for identity in range(1, 7):
        for camera in (1, 2, 3):
            for frame, split in enumerate(("query", "gallery", "gallery")):
                path = f"{split}/{identity:04}_c{camera}s1_{frame:06}_00.jpg"
                outfit = (identity + camera) % 4
                (directory / split).mkdir(parents=True, exist_ok=True)
                pixels = rng.integers(256, size=(4, 2, 3), dtype=np.uint8)
                Image.fromarray(pixels).resize((16, 32)).save(directory / path)
                row = {
                    "path": path,
                    "split": split,
                    "identity": identity,
                    "camera": camera,
                    "outfit": outfit,
                    "upper_colour": OUTFIT_COLOURS[outfit],
                    "lower_colour": "#202020",
                    "<b>light</b>": rng.random(),
                }
                rows.append(row)
    images = pl.DataFrame(rows)
    images.write_csv(directory / "manifest.csv")
    metadata = DatasetMetadata(
        name=name,
        edition=edition,
        fingerprint="0123abcd",
        seed=0,
        recipe={},
        sources={"all": source},
        protocols=["market"],
        finished=True,
        answers=compute_labels_digest(images.lazy()),
    )
    (directory / "dataset.json").write_bytes(metadata.to_json())
    return casebench.load_dataset(directory)


def make_features(dataset, identity_weight=1.0, outfit_weight=1.0, seed=0):
    """Return noise plus weighted identity and outfit signals, one row for each image of `dataset`."""
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((len(dataset.images), 8))
    for label, weight in (("identity", identity_weight), ("outfit", outfit_weight)):
        features += weight * rng.standard_normal((50, 8))[dataset.images[label].to_numpy()]
    return features


def write_random_submission(path, dataset, **feature_options):
    features = make_features(dataset, **feature_options)
    casebench.write_embeddings(path, dataset.images["path"], features, "euclidean")
    return path


def make_scorecard(query_aps):
    """Return a scorecard with the APs `query_aps`, at two queries per identity."""
    query_identities = np.arange(len(query_aps)) // 2
    gallery_identities = np.unique(query_identities)
    distances = (query_identities[:, None] != gallery_identities).astype(float)
    result = casebench.score_distances(distances, query_identities, gallery_identities)
    outcomes = replace(result.outcomes, ap=np.array([query_aps], float))
    result = replace(result, outcomes=outcomes, **outcomes.compute_scores())
    return Scorecard(result, cameras=None, galleries=[], sample=None, left_out={})
