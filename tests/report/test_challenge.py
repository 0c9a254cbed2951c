"""A challenge: a blind test with parts and a training split, and the leaderboard of its participants."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from helpers.report import make_features, write_random_submission

import casebench
from casebench import CasebenchError
from casebench.cli.commands.leaderboard import leaderboard
from casebench.datasets.images import read_image
from casebench.report.challenge import score_challenge
from casebench.report.significance import compute_pairwise_p_values
from casebench.training.split import build_training_split


@pytest.fixture
def key(dataset, tmp_path, monkeypatch):
    """The key of a blind test with a private part, beside the submissions of ann and bob in entries/."""
    monkeypatch.chdir(tmp_path)
    key = casebench.load_dataset(casebench.export_blind(dataset, private=0.34).key)
    Path("entries").mkdir()
    write_random_submission(Path("entries/ann.npz"), key)
    casebench.write_embeddings(
        "entries/bob.csv", key.images["path"], make_features(key, 0), "euclidean", "ann"
    )
    return key


def get_results(summary):
    return {standing.label: standing.cards[0].result for standing in summary.boards[0].standings}


def test_invalid_files_fail_only_their_own_rows(key):
    expected = casebench.evaluate("entries/ann.npz", key)[0]
    Path("entries/truncated.npz").write_bytes(Path("entries/ann.npz").read_bytes()[:200])
    Path("entries/empty.csv").touch()
    Path("entries/.DS_Store").touch()
    Path("entries/link.npz").symlink_to("ann.npz")
    rows = pl.read_csv("entries/bob.csv")
    rows.head(-1).write_csv("entries/incomplete.csv")
    pl.concat([rows, rows.with_columns(method=pl.lit("second"))]).write_csv("entries/several.csv")
    summary = score_challenge("entries", key, part="all")
    assert list(get_results(summary)) == ["ann", "bob"]
    assert get_results(summary)["ann"].scores == expected.scores
    assert list(summary.failures) == ["empty", "incomplete", "link", "several", "truncated"]
    assert "several methods" in summary.failures["several"]
    assert summary.boards[0].notes[0].startswith("Not scored: empty. empty.csv is empty")


def test_submission_with_own_labels_is_not_ranked(key):
    arrays = {}
    for split, images in (("query", key.queries), ("gallery", key.gallery)):
        labels = images["identity"].to_numpy()
        arrays |= {
            f"{split}_f": np.eye(8)[labels],
            f"{split}_label": labels,
            f"{split}_cam": images["camera"],
        }
    np.savez("entries/labelled.npz", **arrays)
    assert "own labels" in score_challenge("entries", key).failures["labelled"]


def test_files_with_one_stem_keep_their_whole_names(key):
    shutil.copy("entries/bob.csv", "entries/ann.csv")
    shutil.copy("entries/bob.csv", "entries/ann.npz.csv")
    assert list(get_results(score_challenge("entries", key))) == ["ann.csv", "ann.npz", "ann.npz.csv", "bob"]


@pytest.mark.parametrize(("part", "identity_count"), [(None, 4), ("public", 4), ("private", 2)])
def test_part_equals_evaluation_of_its_queries(key, part, identity_count):
    is_in_part = pl.col("identity").is_in(key.private_identities) == (part == "private")
    part_key = replace(key, images=key.images.filter(is_in_part | (pl.col("split") == "gallery")))
    features = make_features(key)[key.images["path"].is_in(part_key.images["path"].implode())]
    casebench.write_embeddings("part.npz", part_key.images["path"], features, "euclidean")
    [expected] = casebench.evaluate("part.npz", part_key)
    actual = get_results(score_challenge("entries", key, part=part))["ann"]
    assert (actual.queries, actual.skipped) == (3 * identity_count, 0)
    assert actual.scores == expected.scores
    assert actual.intervals == expected.intervals
    assert actual.fingerprint != key.fingerprint


def test_public_directory_does_not_reveal_parts(key):
    assert json.loads(Path("blind-test/blind.json").read_text())["images"].keys() == {"path", "split"}
    assert len(key.private_identities) == 2


def test_organizer_errors_are_raised(key, dataset):
    with pytest.raises(CasebenchError, match="has no protocol"):
        score_challenge("entries", key, protocol="typo")
    with pytest.raises(CasebenchError, match="--private"):
        score_challenge("entries", dataset, part="private")
    with pytest.raises(CasebenchError, match="blind test: it has no labels"):
        score_challenge("entries", "blind-test")


def test_command_writes_public_leaderboard_without_labels(key):
    Path("entries/<b>.csv").touch()
    args = ["entries", "--dataset", "blind-test-key.json", "--report", "a.html", "--table", "a.csv"]
    result = CliRunner().invoke(leaderboard, args, catch_exceptions=False)
    assert "public part" in result.stdout
    assert "Not scored: <b>." in result.stdout
    assert set(pl.read_csv("a.csv")["method"]) == {"ann", "bob"}
    assert "Not scored: &lt;b&gt;." in Path("a.html").read_text()
    assert ".jpg" not in Path("a.html").read_text()
    assert (
        "Write it elsewhere"
        in CliRunner().invoke(leaderboard, [*args[:3], "--table", "entries/a.csv"]).stderr
    )


@pytest.mark.parametrize("fraction", [0, 0.01, 0.99, 30, float("nan")])
def test_fraction_that_leaves_part_empty_is_rejected(dataset, tmp_path, fraction):
    with pytest.raises(CasebenchError, match="fraction between 0 and 1"):
        casebench.export_blind(dataset, tmp_path / "out", private=fraction)
    assert not list(tmp_path.iterdir())


def test_training_split_has_images_and_labels_but_no_factors(dataset, tmp_path):
    with pytest.raises(CasebenchError, match="no training images"):
        casebench.export_blind(dataset, tmp_path / "out", with_training=True)
    split = pl.when(pl.col("identity") <= 2).then(pl.lit("train")).otherwise("split")
    source = replace(dataset, images=dataset.images.with_columns(split=split))
    casebench.export_blind(source, tmp_path / "out", with_training=True)
    training_dataset = casebench.load_dataset(tmp_path / "out/train.csv")
    expected = source.images.filter(split="train")
    assert training_dataset.images.drop("path").equals(
        expected.select("split", "identity", "camera", "outfit")
    )
    for path, source_path in zip(training_dataset.images["path"], expected["path"], strict=True):
        assert np.array_equal(read_image(tmp_path / "out" / path), read_image(source.root / source_path))
    assert len(casebench.load_dataset(tmp_path / "out").images) == 36
    with pytest.raises(CasebenchError, match=r"To train, pass .*train\.csv"):
        build_training_split(casebench.load_dataset(tmp_path / "out"))


def test_p_values_do_not_depend_on_chunk_size(monkeypatch):
    arguments = np.random.default_rng(0).random((20, 5)), np.arange(20) // 2, [[0.5]] * 5, 0
    expected = compute_pairwise_p_values(*arguments)
    monkeypatch.setattr("casebench.report.significance.PAIR_CHUNK_SIZE", 3)
    assert np.array_equal(compute_pairwise_p_values(*arguments), expected)
