"""`--set`, `--config` and `casebench factors`."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from helpers.rendering import build_plan_table, read_directory_contents

import casebench
from casebench.cli.commands.factors import factors
from casebench.synthesis.smpl_reid.factor_table import FACTORS
from casebench.synthesis.smpl_reid.in_memory import render_rows, sample_rows
from casebench.synthesis.smpl_reid.manifest_rows import read_manifest_rows

SMALL_CONFIG = {"identities": 4, "views": 3, "poses": 2, "size": "32x64"}
RENDER_ARGS = ("render-smpl", "--identities", 2, "--views", 2, "--poses", 2, "--size", "32x64")
UNIFORM = {
    "top": "tee",
    "bottom": "trousers",
    "top_colour": "#1f2a44",
    "bottom_colour": "#202020",
    "top_pattern": "plain",
    "bottom_pattern": "plain",
}
ALL_EFFECTS = {"realism": ("all",), "variation": ("all",)}


def get_extreme_values(factor):
    values_by_type = {"choice": factor.choices, "bool": (False, True), "colour": ("#000000", "#ffffff")}
    return [value for value in values_by_type.get(factor.value_type, factor.limits) if value != "neutral"]


def test_factor_table_accepts_every_sampled_value():
    table = build_plan_table(train_identities=0, test_identities=150, poses=2, frames=2, **ALL_EFFECTS)
    assert read_manifest_rows(table).table.equals(table.drop("path"))


def test_factors_command_lists_units_and_ranges():
    lines = {line.split()[0]: line for line in CliRunner().invoke(factors).stdout.splitlines()}
    assert set(FACTORS) <= set(lines)
    assert "degrees" in lines["pitch"]
    assert "0 to 80" in lines["pitch"]


def test_setting_any_factor_moves_no_other():
    config = {"train_identities": 0, "test_identities": 2, "poses": 2, **ALL_EFFECTS}
    expected = build_plan_table(**config)
    for name in set(expected.columns) & set(FACTORS):
        value = get_extreme_values(FACTORS[name])[-1]
        actual = build_plan_table(**config, factors={name: value})
        assert set(actual[name]) == {value}
        assert actual.drop("path", name).equals(expected.drop("path", name)), name


def test_range_and_list_are_sampled_at_the_factors_own_level():
    overrides = {
        "identities": 40,
        "pitch": "0:60",
        "stature": "1.5:1.6",
        "top": "tee,coat",
        "face_seed": "3:4",
    }
    table = sample_rows(overrides).filter(split="gallery")
    assert 0 <= table["pitch"].min() < 2
    assert 58 < table["pitch"].max() <= 60
    assert table["stature"].is_between(1.5, 1.6).all()
    assert set(table["top"]) == {"tee", "coat"}
    assert set(table["face_seed"]) == {3, 4}
    assert table.select("identity", "stature", "face_seed").n_unique() == 20
    assert table.select("identity", "outfit", "top").n_unique() == 20 * 6


def test_setting_optional_factor_enables_only_that_effect():
    table = sample_rows(SMALL_CONFIG | {"noise": 5, "defocus": 0.01})
    assert set(table["jpeg_quality"]) == {0}
    assert set(table["motion_blur"]) == {0}
    assert "bag" not in table.columns


def test_every_extreme_value_changes_the_image():
    row = sample_rows(SMALL_CONFIG | ALL_EFFECTS).row(1, named=True)
    row |= {"box_zoom": 0.9, "box_stretch": 1, "box_x": 0, "box_y": 0, "azimuth": 0, "frame_height": 0}
    row |= {"bottom": "skirt", "top_pattern": "plaid", "bottom_pattern": "dots", "pitch": 15}
    row |= {"bag": "shoulder bag", "bag_angle": 42, "hat": "cap", "occluder": "bicycle", "wall_distance": 1}
    row |= {"defocus": 0, "motion_blur": 0, "resolution": 1, "jpeg_quality": 0, "phase": 0.2}
    periodic_names = {"phase", "azimuth", "sun_azimuth", "ground_angle"}
    names = [name for name in FACTORS if name in row and name not in periodic_names]
    rows = [
        row | {"top": "tee" if name == "tucked" else "jacket", name: get_extreme_values(FACTORS[name])[index]}
        for name in names
        for index in (0, -1)
    ]
    images = render_rows(rows, (48, 96))
    is_unchanged = (images[::2] == images[1::2]).all((1, 2, 3))
    assert np.array(names)[is_unchanged].tolist() == []


def test_conflicting_garment_factors_render_as_the_garment():
    row = sample_rows(SMALL_CONFIG).row(0, named=True) | {"top": "dress"}
    conflicts = {"bottom": "trousers", "tucked": True, "leg": 1, "bottom_colour": "#00ff00"}
    actual, expected = render_rows([row | conflicts, row | {"bottom": "skirt", "leg": 0.8}], (32, 64))
    np.testing.assert_array_equal(actual, expected)


def test_dusk_and_night_are_progressively_darker():
    row = sample_rows(SMALL_CONFIG).row(0, named=True)
    rows = [row, *(row | {"time_of_day": name} for name in ("day", "dusk", "night"))]
    default, day, dusk, night = render_rows(rows, (32, 64))
    np.testing.assert_array_equal(default, day)
    assert 15 < night.mean() < 0.7 * dusk.mean() < 0.55 * day.mean()


@pytest.mark.parametrize(
    ("overrides", "is_control", "changes_clothes"),
    [(UNIFORM, True, False), (UNIFORM | {"top": "tee,coat"}, False, False), ({"top": "tee"}, False, True)],
)
def test_traits_follow_the_rendered_clothes(tmp_path, overrides, is_control, changes_clothes):
    casebench.render_smpl(tmp_path, overrides=SMALL_CONFIG | overrides)
    dataset = casebench.load_dataset(tmp_path)
    assert (dataset.is_control, dataset.changes_clothes) == (is_control, changes_clothes)
    assert dataset.edition == "smpl-reid-v1-custom"


def test_stored_config_reproduces_and_resumes_dataset(run_cli):
    set_args = ("--set", "pitch=0:60", "--set", "bag=backpack,none", "--set", "tucked=true")
    assert run_cli(*RENDER_ARGS, *set_args, "--labels", "parts", "--out", "first").exit_code == 0
    assert run_cli("render-smpl", "--config", "first/dataset.json", "--out", "second").exit_code == 0
    assert read_directory_contents(Path("first")) == read_directory_contents(Path("second"))
    result = run_cli("render-smpl", "--config", "first/dataset.json", "--out", "first")
    assert "8 were there already" in result.stdout
    assert "another dataset" in run_cli(*RENDER_ARGS, "--set", "pitch=5", "--out", "first").stderr
    assert run_cli("export-mesh", next(Path("first/query").iterdir())).exit_code == 0


def test_flags_and_set_override_config_file(run_cli):
    Path("config.toml").write_text(
        'identities = 10\nseed = 3\nviews = 4\nchange = "none"\nlean = 1\n'
        '[factors]\npitch = 10\ntop = ["tee", "coat"]'
    )
    result = run_cli(
        *RENDER_ARGS, "--config", "config.toml", "--seed", 0, "--set", "pitch=45", "--out", "out"
    )
    assert result.exit_code == 0
    recipe = json.loads(Path("out/dataset.json").read_text())["recipe"]
    assert [recipe[key] for key in ("test_identities", "seed", "views", "change")] == [1, 0, 2, "none"]
    assert recipe["factors"] == {"lean": 1, "pitch": 45, "top": ["tee", "coat"]}


def test_dataset_without_test_identities_has_own_fingerprint(tmp_path):
    options = {
        "train_identities": 1,
        "test_identities": 0,
        "overrides": {"views": 2, "poses": 2, "size": "16x32"},
    }
    first, second = (casebench.render_smpl(tmp_path / str(seed), seed=seed, **options) for seed in (0, 1))
    assert first.fingerprint != second.fingerprint
    dataset = casebench.load_dataset(tmp_path / "0")
    assert dataset.images.equals(dataset.images.filter(pl.col("split") == "train"))
    assert not dataset.changes_clothes


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ("--set pich=3", "Did you mean 'pitch'?"),
        ("--set pitch=91", "a number from 0 to 80 (degrees)"),
        ("--set pitch=nan", "a number from 0 to 80"),
        ("--set pitch=", "a number from 0 to 80"),
        ("--set pitch=60:0", "LOW:HIGH"),
        ("--set pitch=0:10:20", "'10:20' is not"),
        ("--set top=cape", "one of: tee"),
        ("--set top_colour=red", "a colour such as"),
        ("--set cut_seed=1.5", "an integer"),
        ("--set sex=neutral", "built-in bodies"),
        ("--set backdrop_x=0", "not a manifest column"),
        ("--set top_texture=a", "--textures"),
        ("--set bag_size=1", "no effect alone"),
        ("--set top=tee --set sleeve=1", "from 0.2 to 0.42"),
        ("--set views=many", "views is 'many'"),
        ("--set factors=3", "must be a table"),
        ("--config missing.toml", "Cannot read"),
        ("--train-identities 0 --test-identities 0", "both 0"),
    ],
)
def test_invalid_override_is_reported_and_writes_nothing(run_cli, args, expected_message):
    result = run_cli("render-smpl", *args.split())
    assert result.exit_code == 1
    assert expected_message in result.stderr
    assert not list(Path().iterdir())
