"""Leaderboard statistics and significance groups."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.report import make_scorecard
from scipy import stats

import casebench
from casebench.cli.tables import format_leaderboard
from casebench.report.boards import Board, Standing, leaderboard
from casebench.report.significance import assign_group_letters

BASE_APS = np.random.default_rng(0).uniform(0.2, 0.6, 60)


def make_board(**seed_aps_by_label):
    standings = [
        Standing(label, list(map(make_scorecard, seed_aps))) for label, seed_aps in seed_aps_by_label.items()
    ]
    return Board("test", None, standings)


def test_leaderboard_reports_mean_std_and_interval_over_seeds():
    low = Standing("low", [make_scorecard(BASE_APS)])
    high_scorecards = [make_scorecard(BASE_APS + 0.1), make_scorecard(BASE_APS[::-1] + 0.2)]
    board = Board("test", None, [low, Standing("high", high_scorecards, {"backbone": "resnet18"})])
    first, second = leaderboard(board).to_dicts()
    assert (first["method"], first["seeds"], first["backbone"]) == ("high", 2, "resnet18")
    assert (first["mAP"], first["mAP_sd"]) == pytest.approx((BASE_APS.mean() + 0.15, 0.1 / 2**0.5))
    mean_result = make_scorecard((BASE_APS + BASE_APS[::-1] + 0.3) / 2).result
    assert (first["mAP_low"], first["mAP_high"]) == pytest.approx(mean_result.intervals["mAP"])
    assert first["p_leader"] is None
    assert (second["backbone"], second["mAP_sd"], second["p_next"]) == (None, None, None)
    assert f"{100 * first['mAP']:.1f} ± 7.1" in format_leaderboard(board)


def test_gain_on_every_seed_and_identity_is_significant():
    board = make_board(
        a=[BASE_APS + 0.05, BASE_APS + 0.051, BASE_APS + 0.052], b=[BASE_APS, BASE_APS + 0.001]
    )
    assert leaderboard(board)["group"].to_list() == ["a", "b"]


def test_gain_within_seed_variance_is_not_significant():
    a_offsets = [0.0, 0.05, 0.2]
    b_offsets = [-0.1, 0.0, 0.1]
    board = make_board(a=np.add.outer(a_offsets, BASE_APS), b=np.add.outer(b_offsets, BASE_APS))
    frame = leaderboard(board)
    assert frame["p_next"][0] == pytest.approx(stats.ttest_ind(a_offsets, b_offsets, equal_var=False).pvalue)
    assert frame["group"].to_list() == ["a", "a"]


def test_gain_on_one_identity_is_not_significant():
    improved_aps = BASE_APS + 0.3 * (np.arange(60) < 2)
    board = make_board(a=[improved_aps, improved_aps + 1e-9], b=[BASE_APS, BASE_APS + 1e-9])
    assert leaderboard(board)["group"].to_list() == ["a", "a"]


def test_p_values_are_corrected_for_pair_count():
    rng = np.random.default_rng(1)
    board = make_board(**{f"m{index}": [BASE_APS + rng.normal(0, 0.05, 60)] for index in range(14)})
    best, *_, worst = board.ranked_standings
    uncorrected_p_value = casebench.compare(best.cards[0].result, worst.cards[0].result)[1].p_value
    assert uncorrected_p_value < 0.05 < leaderboard(board)["p_leader"].min()
    assert set(leaderboard(board)["group"]) == {"a"}
    assert leaderboard(Board("pair", None, [best, worst]))["p_next"][0] == uncorrected_p_value


@pytest.mark.parametrize("seed", range(20))
def test_rows_share_group_letter_only_if_not_different(seed):
    rng = np.random.default_rng(seed)
    upper_triangle = np.triu(rng.random((8, 8)) < rng.random(), 1)
    is_different = upper_triangle | upper_triangle.T
    letters = assign_group_letters(is_different)
    shares_letter = np.array([[bool(set(left) & set(right)) for right in letters] for left in letters])
    assert np.array_equal(shares_letter, ~is_different)
    assert letters[0].startswith("a")


def test_empty_board_has_all_columns():
    board = Board("empty", None, [])
    assert leaderboard(board).columns == leaderboard(make_board(a=[BASE_APS])).columns
    assert "No method" in format_leaderboard(board)


def test_board_rejects_results_of_different_tests():
    with pytest.raises(casebench.CasebenchError, match="mixes tests"):
        make_board(a=[BASE_APS], b=[BASE_APS[:30]])


def test_leaderboard_interval_uses_query_weights():
    scorecard = make_scorecard(np.linspace(0, 1, 16))
    outcomes = replace(scorecard.result.outcomes, weights=np.repeat([1.75, 0.25], 8))
    result = replace(scorecard.result, outcomes=outcomes, **outcomes.compute_scores())
    row = leaderboard(Board("a", None, [Standing("a", [replace(scorecard, result=result)])])).row(
        0, named=True
    )
    assert (row["mAP_low"], row["mAP_high"]) == pytest.approx(result.intervals["mAP"])


def test_large_leaderboard_has_p_values_but_no_group_letters(monkeypatch):
    for module_name in ("boards", "text_table"):
        monkeypatch.setattr(f"casebench.report.{module_name}.MAX_GROUPED_STANDINGS", 2)
    board = Board("a", None, [Standing(str(ap), [make_scorecard(np.full(8, ap))]) for ap in (0.1, 0.2, 0.3)])
    assert leaderboard(board)["group"].is_null().all()
    assert "p vs leader" in format_leaderboard(board)
    assert "group" not in format_leaderboard(board)
