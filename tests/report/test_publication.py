"""`make_table`: one table of several datasets, settings and seeds."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers.report import LATEX_INJECTION, compile_latex, make_scorecard

from casebench import CasebenchError, Reranking
from casebench.cli.commands.table import table as table_command
from casebench.core.table_writer import write_table
from casebench.report.boards import Board, Standing
from casebench.report.publication.api import make_table
from casebench.report.publication.text import build_text_rows
from casebench.report.tables import write_tables
from casebench.scoring.exports import build_results_document
from casebench.studies.benchmark.leaderboards import TaskRow, build_results_frame

BASE_SCORECARD = make_scorecard(np.ones(8))
BASE_DOCUMENT = build_results_document([BASE_SCORECARD.result])


def make_result(method, mean_ap, dataset="PRCC", protocol="clothes-changing", **fields):
    """Return a result as `evaluate --json` prints it. Its rank-1 is 1 - `mean_ap`."""
    test = {"dataset": dataset, "fingerprint": dataset.lower() * 2, "protocol": protocol}
    return (
        BASE_DOCUMENT["results"][0] | test | {"method": method, "mAP": mean_ap, "rank1": 1 - mean_ap} | fields
    )


def write_results(results, name="results.json"):
    Path(name).write_text(json.dumps(BASE_DOCUMENT | {"results": results}))
    return name


def get_body(table):
    return build_text_rows(table)[0][3:]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def results_path():
    results = [make_result(f"ours-{seed}", mean_ap) for seed, mean_ap in enumerate([0.5, 0.6, 0.7])]
    results += [
        make_result("base", 0.4),
        make_result("base", 0.3, "LTCC", "general"),
        make_result("base", 0.9, protocol="same-clothes"),
        make_result("ours-ltcc", 0.3004, "LTCC", "general"),
    ]
    return write_results(results)


def test_table_groups_settings_by_dataset_and_averages_seeds(results_path):
    table = make_table(results_path, rows={"Base": "base", "Ours": "ours-*"}, scores="mAP")
    assert build_text_rows(table)[0] == [
        ["", "PRCC", "PRCC", "LTCC"],
        ["", "CC", "SC", "General"],
        ["Method", "mAP", "mAP", "mAP"],
        ["Base", "40.0", "90.0", "30.0"],
        ["Ours", "60.0 ± 10.0", "-", "30.0"],
    ]
    assert [[cell.is_best for cell in row.cells] for row in table.rows] == [
        [False, False, True],
        [True, False, True],
    ]
    assert table.describe_merged_rows() == ["Ours: ours-0, ours-1, ours-2, ours-ltcc"]


@pytest.mark.parametrize("seed", range(5))
def test_cells_equal_numpy_statistics_in_any_order(seed):
    rng = np.random.default_rng(seed)
    values = rng.random((3, 2, rng.integers(2, 6)))
    results = [
        make_result(f"m{row}", value, f"D{column}") for (row, column, _), value in np.ndenumerate(values)
    ]
    path = write_results([results[index] for index in rng.permutation(len(results))])
    rows = {name: name for name in ("m0", "m1", "m2")}
    table = make_table(path, rows=rows, columns=["d0", "d1"], scores="mAP", decimals=3)
    cells = np.array(
        [[(float(cell.mean), float(cell.std), cell.is_best) for cell in row.cells] for row in table.rows]
    )
    assert cells[..., 0] == pytest.approx(100 * values.mean(axis=2), abs=1e-3)
    assert cells[..., 1] == pytest.approx(100 * values.std(axis=2, ddof=1), abs=1e-3)
    assert cells[..., 2].argmax(axis=0).tolist() == values.mean(axis=2).argmax(axis=0).tolist()


def test_columns_follow_requested_order_and_headings(results_path):
    table = make_table(results_path, columns=["ltcc", "PRCC:same-clothes"], headings={"sc": "Same"})
    assert [(dataset.value, setting.value) for dataset, setting in table.groups] == [
        ("LTCC", "General"),
        ("PRCC", "Same"),
    ]
    assert get_body(table) == [
        ["base", "70.0", "30.0", "10.0", "90.0"],
        ["ours-ltcc", "70.0", "30.0", "-", "-"],
    ]


@pytest.mark.parametrize(
    "fields",
    [{"fingerprint": "other"}, {"ap": "trapezoid"}, {"unmatched": 2}, {"method": "a, grey query"}],
    ids=str,
)
def test_incomparable_results_get_separate_columns(fields):
    table = make_table(write_results([make_result("a", 0.2), make_result("a", 0.4) | fields]), scores="mAP")
    assert get_body(table) == [["a", "20.0", "40.0"]]
    assert len(set(table.groups)) == 2


@pytest.mark.parametrize(
    "fields", [{"distance": "cosine"}, {"reranking": vars(Reranking())}, {"camera_centred": True}], ids=str
)
def test_results_with_other_distances_are_not_seeds(fields):
    path = write_results([make_result("a", 0.2), make_result("a", 0.4, **fields)])
    assert [row[1] for row in get_body(make_table(path, scores="mAP"))] == ["20.0", "40.0"]
    with pytest.raises(CasebenchError, match="they differ in"):
        make_table(path, rows={"A": "a*"})


def test_partial_ranking_is_marked_as_lower_bound():
    path = write_results([make_result("a", 0.2, mINP=None, rank20=None)])
    assert get_body(make_table(path, scores=["rank20", "mAP"])) == [["a", "-", "≥20.0"]]


def test_benchmark_results_share_column_with_evaluation():
    task = type("Task", (), {"title": "Mine"})
    cards = [make_scorecard(np.full(8, ap)) for ap in (0.2, 0.4)]
    standing = Standing("=BoT", cards, {"backbone": "resnet18"})
    for name in ("a.csv", "copy.csv"):
        write_table(Path(name), build_results_frame([TaskRow(task, standing, [0, 1])]))
    path = write_results(BASE_DOCUMENT["results"])
    table = make_table(["a.csv", "copy.csv", path, path], scores="mAP")
    assert get_body(table) == [["=BoT", "30.0 ± 14.1"], ["distances", "100.0"]]
    write_table(Path("b.csv"), build_results_frame([TaskRow(task, standing, [1, 0])]))
    with pytest.raises(CasebenchError, match="other scores"):
        make_table(["a.csv", "b.csv"])


def test_table_accepts_results_and_boards():
    board = Board("a", None, [Standing("b", [make_scorecard(np.full(8, ap)) for ap in (0.2, 0.4)])])
    table = make_table([BASE_SCORECARD.result, board], scores="mAP")
    assert get_body(table) == [["distances", "100.0"], ["b", "30.0 ± 14.1"]]


def test_command_prints_table_and_merged_rows(results_path):
    args = [results_path, "--row", "A", "ours-0", "--row", "A", "ours-1", "--score", "map", "--out", "a.md"]
    result = CliRunner().invoke(table_command, args, catch_exceptions=False)
    assert result.stdout.splitlines()[4].split() == ["A", "55.0", "±", "7.1"]
    assert "Row A: ours-0, ours-1" in result.stderr
    assert "| A | 55.0 ± 7.1 |" in Path("a.md").read_text(encoding="utf-8")


def test_cited_scores_precede_and_compete_with_measured_rows(results_path):
    Path("cited.csv").write_text("Method;Dataset;Setting;R-1;mAP (%)\nX;prcc;cc;-;75,5\nX;LTCC;;1;2\n")
    table = make_table(results_path, rows={"base": "base"}, columns="prcc:cc", cited="cited.csv")
    assert get_body(table) == [["X†", "-", "75.5"], ["base", "60.0", "40.0"]]
    assert table.rows[0].cells[1].is_best


@pytest.mark.parametrize(
    ("lines", "expected_message"),
    [
        ("X,LTCC,0.55", "in percent"),
        ("X,LTCC,155", "line 2"),
        ("X,PRCC,55", "several columns"),
        ("X,LaST,55", "matches no column"),
        ("X,LTCC,55\nX,ltcc,56", "two rows"),
    ],
)
def test_invalid_cited_scores_are_rejected(results_path, lines, expected_message):
    Path("cited.csv").write_text(f"method,dataset,mAP\n{lines}\n")
    with pytest.raises(CasebenchError, match=expected_message):
        make_table(results_path, cited="cited.csv")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"rows": {"A": "typo"}}, "matches no method. Choose from: 'ours-0'"),
        ({"rows": {"A": "ours-*", "B": "ours-1"}}, "matches both"),
        ({"columns": "PRCC:general"}, "Choose from: 'PRCC:CC'"),
        ({"headings": {"typo": "a"}}, "no heading"),
        ({"scores": "rank2"}, "not a known score"),
        ({"label": "a}b"}, "label"),
        ({"out": "a.csv"}, "ends in"),
        ({"out": "input.md", "cited": "input.md", "force": True}, "overwritten"),
        ({"out": "input.md"}, "exists"),
    ],
)
def test_invalid_options_are_rejected(results_path, options, expected_message):
    Path("input.md").touch()
    with pytest.raises(CasebenchError, match=expected_message):
        make_table(results_path, **options)


@pytest.mark.parametrize("results", [[], 5, [{}], [None], [make_result("a", 55)], [make_result("a", np.nan)]])
def test_damaged_results_are_rejected(results):
    with pytest.raises(CasebenchError, match=r"damaged|no score"):
        make_table(write_results(results))


def test_latex_compiles_with_names_as_text_by_default(results_path, tmp_path):
    rows = {LATEX_INJECTION: "base", "[1] Ours": "ours-*"}
    make_table(results_path, "main_results.tex", rows=rows, caption="50% & more")
    fragment = Path("main_results.tex").read_text()
    assert r"\label{tab:main-results}" in fragment
    assert r"\textbf{60.0}{\scriptsize$\pm$10.0}" in fragment
    text = compile_latex(fragment, tmp_path)
    assert r"\input{/x} $\frac{ 100% & #1" in text
    assert "50% & more" in text


def test_latex_names_are_typeset_on_request(results_path, tmp_path):
    rows = {r"[\textit{Ours}]": "ours-*"}
    make_table(results_path, "a.tex", rows=rows, columns="prcc:cc", latex_names=True, label="tab:x")
    fragment = Path("a.tex").read_text()
    assert r"\begin{table}" in fragment
    assert "[Ours]" in compile_latex(fragment, tmp_path)


def test_write_tables_never_averages_separate_boards_or_standings():
    standings = [Standing("a", [make_scorecard(np.full(8, ap))]) for ap in (0.2, 0.4)]
    board = Board("Test", None, standings)
    write_tables("a.tex", [board, replace(board, title="Test, grey query"), replace(board, title="Again")])
    fragment = Path("a.tex").read_text()
    assert fragment.count(r"\begin{tabular}") == 1
    assert fragment.count("20.0") == 3
    assert fragment.count(r"\textbf{40.0}") == 3
    assert "{grey query}" in fragment
