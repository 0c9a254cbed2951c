"""`--from-manifest` and `render_rows`."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.rendering import read_directory_contents

import casebench
from casebench.datasets.images import encode_jpeg
from casebench.synthesis.smpl_reid.in_memory import render_rows, sample_rows

CONFIG = {"identities": 2, "views": 2, "poses": 3, "size": "32x64", "realism": "bags,noise"}
RENDER_ARGS = ("render-smpl", "--from-manifest", "rows.csv", "--size", "32x64", "--out", "out")


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    return casebench.render_smpl(tmp_path_factory.mktemp("source"), overrides=CONFIG).folder


@pytest.fixture
def table(source_directory):
    return pl.read_csv(source_directory / "manifest.csv")


def read_image_files(directory):
    return [(directory / path).read_bytes() for path in pl.read_csv(directory / "manifest.csv")["path"]]


def set_cell(table, row_index, column, value):
    rows = table.cast(pl.String).to_dicts()
    rows[row_index][column] = value
    return pl.DataFrame(rows)


def test_render_rows_matches_stored_images_in_any_order(source_directory, table):
    assert sample_rows(CONFIG).equals(table)
    order = np.random.default_rng(0).permutation(len(table))
    expected = read_image_files(source_directory)
    images = render_rows(table[order], (64, 32))
    assert list(map(encode_jpeg, images)) == [expected[index] for index in order]


@pytest.mark.parametrize(
    ("column", "value"), [("top_colour", "#FF0000"), ("bmi", "34"), ("stride", "0.6"), ("phase", "0.15")]
)
def test_editing_one_cell_changes_only_its_image(run_cli, source_directory, table, column, value):
    set_cell(table, 1, column, value).write_csv("rows.csv")
    assert run_cli(*RENDER_ARGS).exit_code == 0
    pairs = zip(read_image_files(Path("out")), read_image_files(source_directory), strict=True)
    assert [index for index, (actual, expected) in enumerate(pairs) if actual != expected] == [1]
    dataset = casebench.load_dataset("out")
    assert dataset.fingerprint != casebench.load_dataset(source_directory).fingerprint
    assert dataset.images["outfit"][:3].to_list() == ([0, 2, 0] if column == "top_colour" else [0, 0, 0])


def test_manifest_dataset_supports_labels_config_and_mesh_export(run_cli, table):
    pl.concat([table.head(2), table.tail(1), table.head(1)]).with_columns(hat=pl.lit("cap")).write_csv(
        "rows.csv"
    )
    assert run_cli(*RENDER_ARGS).exit_code == 0
    assert run_cli(*RENDER_ARGS, "--labels", "parts", "--workers", 2).exit_code == 0
    assert len(list(Path("out/labels/parts").rglob("*.png"))) == 4
    assert run_cli("render-smpl", "--config", "out/dataset.json", "--out", "copy").exit_code == 0
    assert read_directory_contents(Path("out")) == read_directory_contents(Path("copy"))
    image_path = next(Path("out/query").iterdir())
    assert run_cli("export-mesh", image_path).exit_code == 0
    pl.read_csv("out/manifest.csv").with_columns(bmi=20).write_csv("out/manifest.csv")
    assert "has been edited" in run_cli("export-mesh", image_path, "--force").stderr


def test_spreadsheet_formatting_keeps_the_digest(run_cli, table):
    table.write_csv("rows.csv")
    assert run_cli(*RENDER_ARGS).exit_code == 0
    reformatted = table.select(table.columns[::-1]).with_columns(
        pl.col("tucked").cast(str).str.to_uppercase()
    )
    reformatted.write_csv("rows.csv", separator=";", decimal_comma=True, include_bom=True)
    assert "12 were there already" in run_cli(*RENDER_ARGS).stdout


@pytest.mark.parametrize(
    ("edit_table", "args", "expected_message"),
    [
        (lambda table: set_cell(table, 3, "top", "cape"), (), "line 5: top is 'cape'"),
        (lambda table: set_cell(table, 0, "stature", "175"), (), "from 1.3 to 2.1 (metres)"),
        (lambda table: set_cell(table, 11, "pitch", None), (), "line 13: pitch is empty"),
        (lambda table: set_cell(table, 2, "sex", "neutral"), (), "line 4: sex is 'neutral'"),
        (lambda table: set_cell(table, 2, "split", "train"), (), "both the training and the test"),
        (lambda table: table.drop("wall"), (), "lacks the columns 'wall'"),
        (lambda table: table.drop("camera"), (), "lacks the columns 'camera'"),
        (lambda table: table.with_columns(timeofday=1), (), "Did you mean 'time_of_day'?"),
        (lambda table: table.with_columns(backdrop_x=1), (), "no source uses"),
        (lambda table: table.clear(), (), "no rows"),
        (lambda table: table, ("--seed", 1), "--seed"),
        (lambda table: table, ("--set", "pitch=1"), "edit the rows"),
        (lambda table: table, ("--out", "."), "overlaps the input"),
    ],
)
def test_invalid_rows_are_reported_and_write_nothing(run_cli, table, edit_table, args, expected_message):
    edit_table(table).write_csv("rows.csv")
    result = run_cli(*RENDER_ARGS, *args)
    assert result.exit_code == 1
    assert expected_message in result.stderr
    assert list(Path().iterdir()) == [Path("rows.csv")]


def test_licensed_rows_are_checked_against_the_sources(asset_directory):
    assets = {"smpl": asset_directory / "bodies" / "smplh", "amass": asset_directory / "amass"}
    row = sample_rows(CONFIG, **assets).row(0, named=True)
    assert render_rows([row], (16, 32), **assets).shape == (1, 32, 16, 3)
    with pytest.raises(casebench.CasebenchError, match="no such stride"):
        render_rows([row | {"walk_end": 10**6}], **assets)
    with pytest.raises(casebench.CasebenchError, match="subject is 'unknown'"):
        render_rows([row | {"subject": "unknown"}], **assets)
