import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import casebench
from casebench import CasebenchError, explain, load_dataset
from casebench.datasets.images import encode_lossless, encode_png, read_image, read_labels
from casebench.geometry.mesh import Part
from casebench.studies.explain.figure import plot_explanation
from casebench.studies.explain.margin import FILL_LEVEL
from casebench.studies.explain.pairs import sample_pairs
from casebench.studies.explain.regions import LABEL_COLUMNS, REGIONS, load_region_map

SIZE = (32, 64)
SMALL_JOB = {"pairs": 4, "examples": 1, "samples": 1}
SMALL_JOB_ARGS = [f"--{name}={value}" for name, value in SMALL_JOB.items()]
NETWORK_OPTIONS = {"size": SIZE, "range": "0-1", "batch_size": 64, "precision": "fp32"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explain")
    options = {"views": 2, "poses": 2, "size": SIZE, "change": "none", "labels": ["parts"], "workers": 1}
    casebench.render_smpl(directory, train_identities=0, test_identities=4, **options)
    return load_dataset(directory)


@pytest.fixture
def dataset_copy(dataset, tmp_path):
    return load_dataset(shutil.copytree(dataset.root, tmp_path / "copy"))


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason='requires pip install ".[torch]"')


def drop_part_maps(dataset):
    return replace(dataset, images=dataset.images.drop(LABEL_COLUMNS))


def to_unrendered(dataset):
    return replace(dataset, is_generated=False, is_rendered=False)


def load_first_region_map(dataset):
    row = dataset.queries.head(1)
    return load_region_map(dataset, row, read_image(dataset.root / row["path"].item()))


def test_explain_locates_model_that_sees_only_head_rows(dataset, torch):
    result = explain(
        lambda images: images[:, :, :12].mean((2, 3)),
        to_unrendered(dataset),
        **NETWORK_OPTIONS,
        pairs=2,
        samples=2,
    )
    for example in result.examples:
        magnitudes = np.abs(example.heat_map)
        assert magnitudes[:16].sum() > 0.9 * magnitudes.sum()  # segments straddle row 12
        assert magnitudes[32:].max() < 1e-8


def test_explain_gives_all_support_to_background_for_border_model(dataset, torch):
    result = explain(lambda images: images[:, :, :, 0].mean(2), dataset, **NETWORK_OPTIONS, examples=0)
    assert result.regions["background"].support.interval == pytest.approx((1, 1), abs=1e-4)


@pytest.mark.parametrize(
    ("region", "parts"), [("clothes", [Part.UPPER, Part.LOWER, Part.SHOES]), ("hair", [Part.HAIR])]
)
def test_explain_gives_all_support_to_only_visible_region(dataset_copy, torch, region, parts):
    """The model sees only the blue channel, which is made constant outside `parts`."""
    mask_by_path = {}
    for path, parts_path in dataset_copy.images.select("path", "parts_path").iter_rows():
        mask_by_path[path] = np.isin(read_labels(dataset_copy.root / parts_path), parts)
        image = read_image(dataset_copy.root / path).copy()
        image[~mask_by_path[path], 2] = FILL_LEVEL
        (dataset_copy.root / path).write_bytes(encode_lossless(image))
    result = explain(
        lambda images: images[:, 2].mean(2), dataset_copy, **NETWORK_OPTIONS, examples=1, samples=1
    )
    assert result.regions[region].support.value == pytest.approx(1, abs=1e-4)
    expected_area = np.mean([mask_by_path[path] for path in dataset_copy.queries["path"]])
    assert result.regions[region].area.value == pytest.approx(expected_area)
    (example,) = result.examples
    assert (
        np.abs(example.heat_map[~mask_by_path[example.query]]).sum() < 1e-4 * np.abs(example.heat_map).sum()
    )


@pytest.mark.parametrize("architecture", ["cnn", "transformer"])
def test_heat_map_changes_with_randomized_weights(dataset, torch, architecture):
    nn = torch.nn

    def compute_heat_map(weight_seed):
        with torch.random.fork_rng():
            torch.manual_seed(weight_seed)
            layers = [nn.Conv2d(3, 8, 8, stride=8), nn.ReLU(), nn.Flatten(2)]
            if architecture == "transformer":
                layers.append(nn.TransformerEncoderLayer(32, 2, 16, batch_first=True))
            network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 8)).eval()
        result = explain(
            lambda images: network(images), to_unrendered(dataset), **NETWORK_OPTIONS, **SMALL_JOB
        )
        return result.examples[0].heat_map.ravel()

    heat_map = compute_heat_map(0)
    assert compute_heat_map(0) == pytest.approx(heat_map)
    assert np.corrcoef(heat_map, compute_heat_map(1))[0, 1] < 0.5


def test_explain_rejects_constant_model(dataset, torch):
    with pytest.raises(CasebenchError, match="same embedding for every identity"):
        explain(lambda images: torch.ones(len(images), 2), dataset, **NETWORK_OPTIONS)


def test_explain_names_query_if_model_fails_on_masked_image(dataset, torch):
    with pytest.raises(CasebenchError, match=r"query.*grey level 128.*NaN"):
        explain(lambda images: 1 / (images.amax((2, 3)) - images.amin((2, 3))), dataset, **NETWORK_OPTIONS)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_margin_matches_definition(dataset, metric):
    result = explain("histogram", to_unrendered(dataset), metric=metric, examples=1, samples=1)
    queries, gallery = (
        casebench.embed_images("histogram", [dataset.root / path for path in rows["path"]])
        for rows in (dataset.queries, dataset.gallery)
    )
    if metric == "cosine":
        queries, gallery = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (queries, gallery))
    distances = np.square(queries[:, None] - gallery).sum(2)
    is_negative = dataset.queries["identity"].to_numpy()[:, None] != dataset.gallery["identity"].to_numpy()
    (example,) = result.examples
    row = dataset.queries["path"].index_of(example.query)
    column = dataset.gallery["path"].index_of(example.match)
    expected = (distances[row, is_negative[row]].mean() - distances[row, column]) / distances[
        is_negative
    ].mean()
    assert example.margin == pytest.approx(expected, abs=1e-5)


def test_baseline_is_independent_of_samples(dataset):
    first, second = (
        explain("histogram", dataset, pairs=2, examples=1, samples=count).to_dict()["examples"][0]
        for count in (1, 2)
    )
    assert first["baseline"] == pytest.approx(second["baseline"])
    assert first["baseline"] != pytest.approx(first["margin"])


def test_face_is_skin_on_head(dataset):
    parts, limbs = (read_labels(dataset.root / dataset.queries[column][0]) for column in LABEL_COLUMNS)
    regions = np.array(REGIONS)[load_first_region_map(dataset)]
    assert set(regions[(parts == Part.SKIN) & (limbs == 1)]) == {"face"}
    assert set(regions[(parts == Part.SKIN) & (limbs != 1)]) == {"skin"}


def test_region_map_from_manifest_equals_stored_one(dataset):
    assert (load_first_region_map(drop_part_maps(dataset)) == load_first_region_map(dataset)).all()


def test_region_map_from_probe_manifest_equals_stored_one(tmp_path):
    dataset = load_dataset(casebench.make_probe(tmp_path, identities=2, labels=["parts"], workers=1).folder)
    assert (load_first_region_map(drop_part_maps(dataset)) == load_first_region_map(dataset)).all()


@pytest.mark.parametrize(
    ("column", "reason"),
    [(pl.col("azimuth") + 90, "does not reproduce"), (pl.lit("tall").alias("stature"), "cannot be rendered")],
)
def test_region_map_rejects_edited_manifest(dataset, column, reason):
    edited = drop_part_maps(replace(dataset, images=dataset.images.with_columns(column)))
    with pytest.raises(CasebenchError, match=f"{reason}.*--labels parts"):
        load_first_region_map(edited)


def test_region_map_requires_labels_for_external_assets(dataset):
    with pytest.raises(CasebenchError, match="--labels parts"):
        load_first_region_map(replace(drop_part_maps(dataset), is_rendered=False))


def test_region_map_rejects_label_map_of_other_size(dataset_copy):
    (dataset_copy.root / dataset_copy.queries["parts_path"][0]).write_bytes(
        encode_png(np.zeros((2, 2), np.uint8))
    )
    with pytest.raises(CasebenchError, match="label maps of its size"):
        load_first_region_map(dataset_copy)


@pytest.mark.parametrize(
    ("outfit", "expected_labels"), [(pl.col("pose"), ["outfit", "camera"]), (pl.lit(0), ["camera"])]
)
def test_pairs_change_outfit_where_possible(dataset, outfit, expected_labels):
    images = dataset.images.with_columns(outfit=outfit)
    sample = sample_pairs(replace(dataset, images=images), 4, np.random.default_rng(0))
    matches = pl.DataFrame({"path": sample.match_paths}).join(images, "path", maintain_order="left")
    assert sample.changed_labels == expected_labels
    assert sample.queries["identity"].n_unique() == 4
    assert matches["identity"].equals(sample.queries["identity"])
    for label in expected_labels:
        assert (matches[label] != sample.queries[label]).all()


def test_pairs_require_true_matches(dataset):
    with pytest.raises(CasebenchError, match="fewer than two identities"):
        explain("histogram", replace(dataset, images=dataset.images.filter(camera=1)))


def test_large_query_is_downscaled(dataset, monkeypatch):
    monkeypatch.setattr("casebench.studies.explain.api.MAX_QUERY_PIXELS", 16 * 32)
    assert explain("histogram", dataset, **SMALL_JOB).examples[0].heat_map.shape == (32, 16)


def test_figure_reads_no_image_if_display_is_forbidden(dataset_copy):
    dataset = to_unrendered(dataset_copy)
    result = explain("histogram", dataset, **SMALL_JOB)
    shutil.rmtree(dataset.root)
    assert plot_explanation(result, replace(dataset, forbids_display=True), grey=False).axes[0].images
    with pytest.raises(CasebenchError, match="cannot read the image"):
        plot_explanation(result, dataset, grey=False)


def test_command_prints_table_and_keeps_existing_figure(run_cli, dataset):
    Path("explain.png").write_text("existing")
    result = run_cli("explain", "histogram", "--dataset", dataset.root, "--name", r"$\x$", *SMALL_JOB_ARGS)
    assert result.exit_code == 0
    assert all(f"\n{region} " in result.stdout for region in REGIONS)
    assert Path("explain.png").read_text() == "existing"
    assert read_image(Path("explain-2.png")).std() > 0


def test_command_prints_json(run_cli, dataset):
    args = ["--json", "--grey", "--pairs=2", "--examples=0", "--out=regions.svg"]
    output = json.loads(run_cli("explain", "histogram", "--dataset", dataset.root, *args).stdout)
    assert output["model"].endswith(", grey")
    assert output["pair_count"] == 2
    assert sum(region["area"]["value"] for region in output["regions"].values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["--pairs=1"], "--pairs is 1"),
        (["--samples=0"], "--samples is 0"),
        (["--examples=61"], "--examples is 61"),
        (["--seed=-1"], "--seed is -1"),
        (["--out=figure.txt"], "ends in"),
        (["--size=32x64"], "would ignore size"),
    ],
)
def test_command_rejects_invalid_options(run_cli, dataset, args, expected_message):
    result = run_cli("explain", "histogram", "--dataset", dataset.root, *args)
    assert result.exit_code == 1
    assert expected_message in result.stderr


def test_command_never_replaces_input(run_cli, dataset):
    path = dataset.root / dataset.queries["parts_path"][0]
    result = run_cli("explain", "histogram", "--dataset", dataset.root, "--out", path, "--force")
    assert "overlaps the input" in result.stderr


def test_explain_rejects_zero_examples_without_part_maps(dataset):
    with pytest.raises(CasebenchError, match="nothing to compute"):
        explain("histogram", to_unrendered(dataset), examples=0)
