"""The pages, tables and plots that `evaluate` and `report` write."""

import csv
import subprocess
import sys
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.report import (
    FORMULA_INJECTION,
    LATEX_INJECTION,
    UNSAFE_NAMES,
    compile_latex,
    extract_pdf_text,
    make_scorecard,
    write_dataset,
    write_random_submission,
)

import casebench
from casebench import CasebenchError
from casebench.report import report
from casebench.report.boards import Board, Standing
from casebench.report.charts import COLUMN_WIDTH, FIGURE_WIDTH, plot_cmc, plot_intervals, use_plot_style
from casebench.report.page import write_report
from casebench.report.page.breakdowns import break_down_by_factor
from casebench.report.plots import list_plot_paths, write_plots
from casebench.report.probe.chart import write_probe_chart
from casebench.report.scorecards import scorecards, write_scorecards
from casebench.report.tables import write_tables
from casebench.report.thumbnails import ThumbnailBuilder, list_test_images

CLOTHES_CHANGE_LABEL = "clothes change"


@pytest.fixture(scope="module")
def unsafe_boards():
    standings = [
        Standing(name, [make_scorecard(np.full(8, 0.9 - index / 10))], {"=1+1": name})
        for index, name in enumerate(UNSAFE_NAMES)
    ]
    return [
        Board(LATEX_INJECTION, None, standings, (1, "SMPL-reID", "clothes_changing"), UNSAFE_NAMES),
        Board("empty", None, []),
    ]


@pytest.fixture
def submission(dataset, tmp_path):
    return write_random_submission(tmp_path / "a.npz", dataset)


def test_evaluate_writes_page_tables_and_plots(run_cli, dataset, submission):
    args = ["evaluate", submission, "--dataset", dataset.root]
    result = run_cli(*args, "--report", "a.html", "--table", "a.md", "--table", "a.csv", "--plots", "a.pdf")
    assert result.stdout == run_cli(*args).stdout
    assert "--photos adds them" in result.stderr
    [row] = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert float(row["mAP"]) == casebench.evaluate(submission, dataset)[0].mAP
    assert f"| {100 * float(row['mAP']):.1f} |" in Path("a.md").read_text()
    assert Path("a.pdf").read_bytes().startswith(b"%PDF")
    for name in ("a.html", "a.md", "a.csv"):
        assert CLOTHES_CHANGE_LABEL in Path(name).read_text()
    page = Path("a.html").read_text()
    assert "image/jpeg" not in page
    assert "real people" not in page


def test_evaluate_adds_paper_scores_only_on_request(run_cli, dataset, submission):
    names = ("a.html", "a.md", "a.csv", "a.tex")
    args = ["evaluate", submission, "--dataset", dataset.root, "--force", "--report", names[0]]
    args += [f"--table={name}" for name in names[1:]]
    for flags in ([], ["--paper-scores"]):
        assert run_cli(*args, *flags).exit_code == 0
        for name in names:
            assert ("CASE-Net" in Path(name).read_text()) == bool(flags)


@pytest.mark.parametrize(("suffix", "signature"), [("pdf", b"%PDF"), ("svg", b"<?xml"), ("png", b"\x89PNG")])
def test_evaluate_writes_each_plot_to_own_file(run_cli, dataset, submission, suffix, signature):
    args = ["evaluate", submission, "--dataset", dataset.root, "--plots", f"{{name}}.{suffix}"]
    assert run_cli(*args).exit_code == 0
    paths = sorted(Path().glob(f"*.{suffix}"))
    names = [path.stem.removeprefix("div-market-clothes-change-market-") for path in paths]
    assert names == ["cmc", "galleries-a", "map", "tsne-a"]
    assert all(path.read_bytes().startswith(signature) for path in paths)
    paths[0].write_text("edited")
    assert "exists" in run_cli(*args).stderr
    assert paths[0].read_text() == "edited"


def test_plot_paths_differ_for_names_with_equal_slugs(dataset, submission):
    [scorecard] = scorecards(submission, dataset)
    board = Board("a", dataset, [Standing(name, [scorecard]) for name in ("../x", "X", "方法", "模型")])
    paths = list_plot_paths(Path("figures/{name}.png"), [board, board])
    assert len(set(paths)) == 20
    assert {path.parent for path in paths} == {Path("figures")}


def test_cmc_curves_differ_without_colour():
    board = Board("a", None, [Standing(str(index), [make_scorecard(np.ones(8))]) for index in range(20)])
    lines = plot_cmc(board).axes[0].lines
    styles = {(line.get_marker(), line.get_markerfacecolor() == "white") for line in lines}
    assert len(styles) == 20


def test_dataset_that_forbids_display_has_no_image_in_any_output(dataset, submission, tmp_path, monkeypatch):
    read_paths = []
    monkeypatch.setattr("casebench.report.thumbnails.read_image", lambda path, _: read_paths.append(path))
    restricted_dataset = replace(dataset, forbids_display=True)
    report(submission, tmp_path / "a.html", restricted_dataset, plots=tmp_path / "a.pdf", photos=True)
    assert read_paths == []
    assert "forbid showing" in (tmp_path / "a.html").read_text()


def test_report_of_tracklets_names_cameras_and_first_frames(dataset, tmp_path):
    images = dataset.images.with_columns(
        tracklet=pl.struct("split", "identity", "camera").rank("dense").cast(pl.Int64),
        frame=pl.int_range(pl.len()),
    )
    video_dataset = replace(dataset, images=images, ranks_tracklets=True)
    submission = write_random_submission(tmp_path / "a.npz", video_dataset)
    [board] = report(submission, tmp_path / "a.html", video_dataset, photos=True)
    [scorecard] = board.standings[0].cards
    assert scorecard.cameras.gallery_cameras == ["1", "2", "3"]
    assert set(scorecard.galleries[0].images) <= set(video_dataset.gallery_items["path"])
    assert "image/jpeg" in (tmp_path / "a.html").read_text()


def test_evaluate_embeds_photos_with_warning_on_request(run_cli, dataset, submission):
    Path("a.html").touch()
    run_cli("evaluate", submission, "--dataset", dataset.root, "--report", "a.html", "--photos", "--force")
    page = Path("a.html").read_text()
    assert "image/jpeg" in page
    assert "real people" in page


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ("--report a.html", "exists"),
        ("--table b.xlsx", ".md or .csv or .tex"),
        ("--table b.csv --cmc b.csv", "given twice"),
        ("--table DATASET/manifest.csv --force", "overwritten"),
        ("--photos", "requires --report"),
        ("--paper-scores", "requires --report"),
        ("--plots b.svg", "b-{name}.svg"),
    ],
)
def test_evaluate_rejects_invalid_report_outputs(run_cli, dataset, submission, args, expected_message):
    Path("a.html").touch()
    output_args = [arg.replace("DATASET", str(dataset.root)) for arg in args.split()]
    result = run_cli("evaluate", submission, "--dataset", dataset.root, *output_args)
    assert result.exit_code != 0
    assert expected_message in result.stderr
    assert not result.stdout


@pytest.mark.parametrize("input_name", ["mine.csv", "dataset/manifest.csv"])
def test_report_rejects_table_that_is_an_input(tmp_path, input_name):
    dataset = write_dataset(tmp_path / "dataset")
    submission = write_random_submission(tmp_path / "mine.csv", dataset)
    original_content = (tmp_path / input_name).read_bytes()
    with pytest.raises(CasebenchError, match="overwritten"):
        report(
            submission, tmp_path / "a.html", dataset.root, table=[tmp_path / "a.md", tmp_path / input_name]
        )
    assert (tmp_path / input_name).read_bytes() == original_content
    assert not list(tmp_path.glob("a.*"))


@pytest.mark.parametrize(
    ("write", "name"), [(write_tables, "a.csv"), (write_report, "a.html"), (write_plots, "a.pdf")]
)
def test_writer_rejects_hard_link_to_dataset_file(dataset, tmp_path, write, name):
    (tmp_path / name).hardlink_to(dataset.root / "manifest.csv")
    with pytest.raises(CasebenchError, match="overwritten"):
        write(tmp_path / name, [Board("a", dataset, [])])


@pytest.mark.parametrize(
    "write", [write_tables, write_report, write_plots, write_scorecards, write_probe_chart]
)
def test_writer_rejects_suffix_of_another_format(tmp_path, write):
    with pytest.raises(CasebenchError, match="ends in"):
        write(tmp_path / "a.json", [])
    assert not list(tmp_path.iterdir())


def test_plots_name_clothes_change_under_any_title(dataset, submission, tmp_path, monkeypatch):
    titles = []
    monkeypatch.setattr("matplotlib.figure.Figure.suptitle", lambda self, title, **_: titles.append(title))
    [scorecard] = scorecards(submission, dataset)
    write_plots(tmp_path / "a.pdf", [Board("My title", dataset, [Standing("a", [scorecard])])])
    assert [CLOTHES_CHANGE_LABEL in title for title in titles] == [True] * 4


def test_report_of_control_has_no_paper_table(tmp_path):
    control = write_dataset(tmp_path / "control", edition="v1-control")
    [board] = report(write_random_submission(tmp_path / "a.npz", control), tmp_path / "a.html", control)
    assert board.paper is None
    assert CLOTHES_CHANGE_LABEL not in board.title


def test_report_embeds_rendered_images_by_default(tmp_path):
    dataset = write_dataset(tmp_path / "dataset", "smpl-reid", "built in: all")
    submission = write_random_submission(tmp_path / "a.npz", dataset)
    report(submission, tmp_path / "a.html", dataset, table=tmp_path / "a.tex")
    page = (tmp_path / "a.html").read_text()
    assert "image/jpeg" in page
    assert "real people" not in page
    assert 'class="outfit"' not in page
    assert (tmp_path / "a.tex").exists()


def test_default_render_counts_as_rendered(tmp_path):
    casebench.render_smpl(tmp_path, identities=4, views=2, poses=2)
    assert casebench.load_dataset(tmp_path).is_rendered


def test_factor_breakdown_averages_ap_by_level(dataset, submission):
    [scorecard] = scorecards(submission, dataset)
    board = Board("a", dataset, [Standing("a", [scorecard])])
    maps = {table.title: table.mAP for table in break_down_by_factor(board, list_test_images(dataset))}
    assert maps.keys() == {"camera", "outfit", "<b>light</b>"}
    queries = dataset.queries.with_columns(scorecard.result.per_query()["AP"])
    assert maps["camera"][0, 1] == pytest.approx(queries.filter(camera=2)["AP"].mean())
    assert maps["<b>light</b>"][0, 0] == pytest.approx(queries.sort("<b>light</b>")["AP"][:5].mean())


def test_thumbnail_status_follows_identity_and_outfit(dataset, tmp_path):
    submission = write_random_submission(tmp_path / "a.npz", dataset, identity_weight=0, outfit_weight=3)
    [scorecard] = scorecards(submission, dataset)
    rows = {row["path"]: row for row in dataset.images.to_dicts()}
    builder = ThumbnailBuilder(dataset, list_test_images(dataset), include_photos=False)
    query, *thumbnails = builder.build_row(scorecard.galleries[0])
    for thumbnail in thumbnails:
        if rows[thumbnail.name]["identity"] == rows[query.name]["identity"]:
            assert thumbnail.status == "right"
        elif rows[thumbnail.name]["outfit"] == rows[query.name]["outfit"]:
            assert thumbnail.status == "outfit"
        else:
            assert thumbnail.status == "wrong"
    assert thumbnails[0].status == "outfit"


def test_page_with_many_boards_limits_detailed_standings(dataset, submission, tmp_path):
    [scorecard] = scorecards(submission, dataset)
    board = Board("a", dataset, [Standing(f"m{index}", [scorecard]) for index in range(6)])
    write_report(tmp_path / "a.html", [board] + [replace(board, standings=[])] * 7)
    page = (tmp_path / "a.html").read_text()
    assert "the best 2 methods of 6" in page
    assert page.count('alt="t-SNE') == 2


def test_csv_escapes_formulas(unsafe_boards, tmp_path):
    write_tables(tmp_path / "a.csv", unsafe_boards)
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'" + FORMULA_INJECTION in cells
    assert not any(cell.startswith("=") for cell in cells)


def test_markdown_escapes_names(unsafe_boards, tmp_path):
    from markdown_it import MarkdownIt  # a dependency of rich

    write_tables(tmp_path / "a.md", unsafe_boards, paper_scores=True)
    tokens = MarkdownIt().enable("table").parse((tmp_path / "a.md").read_text(encoding="utf-8"))
    inline_tokens = [token for token in tokens if token.type == "inline"]
    assert {child.type for token in inline_tokens for child in token.children} == {"text"}
    texts = ["".join(child.content for child in token.children) for token in inline_tokens]
    assert all(texts.count(name) >= 3 for name in UNSAFE_NAMES[:3])


def test_latex_escapes_names(unsafe_boards, tmp_path):
    write_tables(tmp_path / "a.tex", unsafe_boards, paper_scores=True)
    tables = (tmp_path / "a.tex").read_text(encoding="utf-8")
    assert r"\input" not in tables
    text = compile_latex(tables.replace("方法", ""), tmp_path)
    assert r"\input{/x} $\frac{ 100% & #1" in text
    assert "[1em] (a)" in text
    assert "other images" in text


def test_plots_show_names_literally(unsafe_boards, tmp_path):
    write_plots(tmp_path / "a.pdf", unsafe_boards)
    assert LATEX_INJECTION in extract_pdf_text(tmp_path / "a.pdf")


@pytest.mark.parametrize(
    "label_format", ["PCB {} (reimplemented, 500 steps)", "A long name of a method " * 3 + "{}", "{}"]
)
@pytest.mark.parametrize("width", [FIGURE_WIDTH, COLUMN_WIDTH])
def test_plot_labels_fit_without_overlap(label_format, width):
    standings = [
        Standing(label_format.format(index), [make_scorecard(np.full(8, index / 20))]) for index in range(16)
    ]
    board = Board("a", None, standings)
    with use_plot_style():
        for figure in (plot_cmc(board, width), plot_intervals(board, width)):
            boxes = [artist.get_tightbbox() for artist in (*figure.axes, *figure.legends, *figure.texts)]
            assert all(figure.bbox.padded(1).count_contains(box.corners()) == 4 for box in boxes)
            assert not any(left.overlaps(right) for left, right in combinations(boxes, 2))


def test_evaluate_without_report_imports_no_plotting_library(dataset, submission):
    args = ["evaluate", str(submission), "--dataset", str(dataset.root)]
    script = f"from casebench.cli.main import main; main({args}, standalone_mode=False)"
    script += "; import sys; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "polars" in modules
    assert not {"matplotlib", "sklearn", "jinja2", "cv2", "scipy"} & modules
