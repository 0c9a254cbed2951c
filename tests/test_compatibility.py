"""Files as earlier releases stored them. Datasets, runs and scorecards also have their own tests."""

import shutil

import numpy as np
import polars as pl
import pytest
from helpers.paths import FIXTURE_DIRECTORY

import casebench

STORED_DIRECTORY = FIXTURE_DIRECTORY / "format-1"
DATASET_DIRECTORY = FIXTURE_DIRECTORY / "smpl-reid/format-1"


@pytest.fixture
def expected_scores(tmp_path):
    return casebench.evaluate(
        casebench.embed("histogram", DATASET_DIRECTORY, tmp_path / "new.npz"), DATASET_DIRECTORY
    )[0].scores


def test_stored_submission_keeps_method_and_scores(expected_scores):
    (result,) = casebench.evaluate(STORED_DIRECTORY / "submission.npz", DATASET_DIRECTORY)
    assert (result.method, result.scores) == ("colour histogram", expected_scores)


def test_evaluate_says_that_clothes_change_in_stored_dataset(run_cli):
    result = run_cli("evaluate", STORED_DIRECTORY / "submission.npz", "--dataset", DATASET_DIRECTORY)
    assert "clothes change, market protocol" in result.stdout


def test_stored_blind_test_scores_through_key(expected_scores, tmp_path):
    submission = casebench.embed("histogram", STORED_DIRECTORY / "blind", tmp_path / "blind.npz")
    assert casebench.evaluate(submission, STORED_DIRECTORY / "blind-key.json")[0].scores == expected_scores


def test_stored_benchmark_reuses_results(expected_scores, tmp_path):
    output_directory = shutil.copytree(
        STORED_DIRECTORY / "benchmark", tmp_path / "benchmark", copy_function=shutil.copy
    )
    log_messages = []
    result = casebench.benchmark(
        (), DATASET_DIRECTORY, output_directory, methods="histogram", log=log_messages.append
    )
    assert not log_messages
    assert result.boards[0].standings[0].cards[0].result.scores == expected_scores


def test_stored_onnx_encoder_gives_expected_embeddings():
    pytest.importorskip("onnxscript", reason='needs pip install ".[onnx]"')
    actual = casebench.embed_images(
        STORED_DIRECTORY / "encoder.onnx", sorted(DATASET_DIRECTORY.glob("query/*"))
    )
    expected = pl.read_csv(FIXTURE_DIRECTORY / "runs/format-1/expected.csv").to_numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=1e-3)
