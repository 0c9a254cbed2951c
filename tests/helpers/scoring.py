"""Helpers that write golden cases in users' file formats and run `casebench evaluate` on them."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers.paths import FIXTURE_DIRECTORY

from casebench.cli.main import main

GOLDEN_DIRECTORY = FIXTURE_DIRECTORY / "golden"
SHARED_DIRECTORY = Path(__file__).parents[3] / "shared"
EXPECTED_SCORES = json.loads((GOLDEN_DIRECTORY / "expected.json").read_text())


def load_golden_case(case_name):
    return dict(np.load(GOLDEN_DIRECTORY / f"{case_name}.npz"))


def get_shared_path(relative_path):
    """Return the path of a file that is not distributed, or skip the test if it is missing."""
    path = SHARED_DIRECTORY / relative_path
    if not path.exists():
        pytest.skip(f"requires ../shared/{relative_path}, which is derived from a research-only dataset")
    return path


def read_shared_list(name):
    return gzip.decompress(get_shared_path(f"data/lists/{name}.gz").read_bytes())


def create_empty_files(root, names):
    """Create an empty file under `root` for each of `names`. Scoring never opens an image."""
    for directory in {(root / name).parent for name in names}:
        directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        (root / name).touch()
    return root


def get_image_names(case):
    return [*case["q_name"].tolist(), *case["g_name"].tolist()]


def get_features(case):
    return np.concatenate([case["q_feat"], case["g_feat"]])


def write_csv_rows(path, rows, separator=","):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
    return path


def build_label_rows(case):
    """Return the header and rows of a dataset CSV for `case`."""
    rows = [["path", "split", "identity", "camera"]]
    for prefix, split in (("q", "query"), ("g", "gallery")):
        labels = zip(case[f"{prefix}_name"], case[f"{prefix}_id"], case[f"{prefix}_cam"], strict=True)
        rows += [[name, split, identity, camera] for name, identity, camera in labels]
    return rows


def build_submission_rows(case, csv_format):
    """Return the header and rows of a submission CSV for `case`, which has features or distances."""
    queries = case["q_name"]
    gallery = case["g_name"]
    if csv_format == "embeddings":
        features = get_features(case)
        header = ["image", *(f"f{index}" for index in range(features.shape[1]))]
        return [
            header,
            *([name, *row] for name, row in zip(get_image_names(case), features.tolist(), strict=True)),
        ]
    distances = case.get("dist")
    if distances is None:
        distances = np.linalg.norm(case["q_feat"][:, None].astype(float) - case["g_feat"], axis=2)
    if csv_format == "matrix":
        rows = ([query, *row] for query, row in zip(queries, distances.tolist(), strict=True))
        return [["query", *gallery], *rows]
    if csv_format in ("ranking", "columns"):
        return build_ranking_rows(queries, gallery[distances.argsort()], csv_format)
    values = {"distance": distances, "score": 1 - distances, "rank": distances.argsort().argsort() + 1}[
        csv_format
    ]
    pairs = ([queries[row], gallery[column], value] for (row, column), value in np.ndenumerate(values))
    return [["query", "gallery", csv_format], *pairs]


def build_ranking_rows(queries, rankings, csv_format="ranking"):
    """Return the header and rows of a ranked-list CSV, with one column per list or one per rank."""
    ranked_lists = zip(queries, rankings, strict=True)
    if csv_format == "ranking":
        return [["query", "ranking"], *([query, " ".join(names)] for query, names in ranked_lists)]
    header = ["query", *(f"rank{index + 1}" for index in range(len(rankings[0])))]
    return [header, *([query, *names] for query, names in ranked_lists)]


def invoke_cli(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def run_evaluate(*args):
    """Run `evaluate --json` with `args`, assert that it succeeds, and return its results."""
    result = invoke_cli("evaluate", "--json", *args)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["results"]


def run_evaluate_expecting_error(*args):
    """Run `evaluate` with `args`, assert that it fails, and return its error message."""
    result = invoke_cli("evaluate", *args)
    assert result.exit_code == 1, result.output
    assert not result.stdout
    return result.stderr


def assert_scores_close(result, expected, tolerance=1e-6, rank_tolerance=1e-6):
    for name, expected_value in expected.items():
        actual_value = result["queries" if name == "valid_queries" else name]
        max_error = rank_tolerance if name.startswith("rank") else tolerance
        assert actual_value == pytest.approx(expected_value, abs=max_error), name
