import json
import shutil

import cv2
import numpy as np
import polars as pl
import pytest
from helpers.rendering import build_plan_table, get_built_in_sources, read_directory_contents

from casebench import CasebenchError, load_dataset, write_embeddings
from casebench.datasets.images import read_image, read_labels
from casebench.geometry.mesh import Part
from casebench.methods.handcrafted.histogram import compute_colour_histogram
from casebench.studies.probe.api import probe
from casebench.synthesis.probe.api import make_probe
from casebench.synthesis.probe.config import DEFAULT_IDENTITY_COUNT
from casebench.synthesis.probe.outputs import build_probe_scenes
from casebench.synthesis.probe.plan import FACTORS, ProbePlan, sample_probe_rows
from casebench.synthesis.smpl_reid.config import SmplReidConfig

IDENTITY_COUNT = 12


def sample_table(identity_count=DEFAULT_IDENTITY_COUNT, seed=0):
    return sample_probe_rows(SmplReidConfig(0, identity_count, seed=seed), get_built_in_sources())


@pytest.fixture(scope="module")
def probe_directory(tmp_path_factory):
    return make_probe(
        tmp_path_factory.mktemp("probe"), identities=IDENTITY_COUNT, labels=["parts"], workers=1
    ).folder


@pytest.fixture
def write_model(probe_directory, tmp_path):
    """Return a function that writes `extract_features(row)` for every manifest row to a submission."""

    def write(extract_features, name="model.npz", **metadata):
        images = load_dataset(probe_directory).images
        embeddings = list(map(extract_features, images.to_dicts()))
        write_embeddings(tmp_path / name, images["path"], embeddings, **metadata)
        return tmp_path / name

    return write


def make_part_histogram(probe_directory, *parts):
    def extract_features(row):
        mask = np.isin(read_labels(probe_directory / row["parts_path"]), parts)
        return compute_colour_histogram(read_image(probe_directory / row["path"]), mask)

    return extract_features


def get_body_parameters(row):
    return [row["age"] / 15, row["bmi"] / 4, row["muscle"] / 0.4]


def get_shifts(model):
    return {factor: effect.shift.value for factor, effect in model.factors.items()}


def test_variants_differ_from_original_only_in_factor_columns():
    table = sample_table()
    factor_rows = table.drop("split", "camera", "outfit")
    original = factor_rows.filter(factor="original").drop("factor")
    for factor, columns in FACTORS.items():
        differs = factor_rows.filter(factor=factor).drop("factor") != original
        assert {column.name for column in differs if column.any()} == set(columns)
        assert differs.select(pl.any_horizontal(pl.all()).mean()).item() > 0.97
    elementary_columns = [
        column for factor in list(FACTORS)[2:] if factor != "view" for column in FACTORS[factor]
    ]
    assert len(elementary_columns) == len(set(elementary_columns))
    assert not set(FACTORS["clothes"]) & set(FACTORS["person"])
    assert table.filter(sex="male", bottom="skirt").is_empty()


def test_variant_pixels_change_only_in_factor_region(probe_directory):
    """The camera must not depend on the avatar, nor the lighting and background on the view."""
    rows = load_dataset(probe_directory).images.filter(pl.col("identity") <= 3)
    for _, identity_rows in rows.group_by("identity"):
        scenes = {
            scene.row["factor"]: scene
            for scene in build_probe_scenes(
                identity_rows.to_dicts(), SmplReidConfig(), get_built_in_sources()
            )
        }
        original = scenes.pop("original")
        for factor, scene in scenes.items():
            assert np.allclose(scene.camera.intrinsics, original.camera.intrinsics, atol=0.01)
            difference = np.abs(
                scene.background.pixels[..., :3].astype(int) - original.background.pixels[..., :3]
            )
            assert factor == "light" or (difference.mean() < 0.1) == (factor != "backdrop")
            vertices = (
                scene.posed_avatar.posed_mesh.mesh.vertices,
                original.posed_avatar.posed_mesh.mesh.vertices,
            )
            if factor in ("backdrop", "light", "view", "skin", "pose", "body shape", "person"):
                assert np.array_equal(*vertices) == (factor in ("backdrop", "light", "view", "skin"))
        actual_sun_angle, expected_sun_angle = (
            (scene.light.sun_azimuth - scene.row["azimuth"]) % 360 for scene in (scenes["view"], original)
        )
        assert actual_sun_angle == pytest.approx(expected_sun_angle, abs=1e-3)

        parts = {
            row["factor"]: read_labels(probe_directory / row["parts_path"])
            for row in identity_rows.to_dicts()
        }
        assert (parts["clothes colour"] == parts["original"]).mean() > 0.999
        far_from_skin = cv2.dilate((parts["original"] == Part.SKIN).view(np.uint8), np.ones((5, 5))) == 0
        far_from_skin &= parts["original"] != Part.HAIR  # the scalp is visible through hair
        assert (scenes["skin"].render_image() == original.render_image())[far_from_skin].mean() > 0.999


def test_probe_identities_are_disjoint_from_other_datasets():
    for seed in range(3):
        probe_rows = sample_table(seed=seed)
        # Each identity has a distinct donor.
        assert probe_rows["shape_seed"].n_unique() == 2 * DEFAULT_IDENTITY_COUNT
        for other_seed in range(3):
            dataset_rows = build_plan_table(
                seed=other_seed, train_identities=300, test_identities=300, views=2, poses=2
            )
            assert not set(probe_rows["shape_seed"]) & set(dataset_rows["shape_seed"])


def test_default_plan_has_edition_fingerprint():
    metadata = ProbePlan(SmplReidConfig(0, DEFAULT_IDENTITY_COUNT), get_built_in_sources()).metadata
    assert (metadata.edition, metadata.fingerprint) == ("probe-v1", "d92c007c871185a3")
    assert sample_table(7).equals(sample_table().filter(pl.col("identity") <= 7))


def test_make_probe_resumes_to_identical_bytes(probe_directory, tmp_path):
    copy = shutil.copytree(probe_directory, tmp_path / "copy")
    for path in load_dataset(copy).images["path"][3:26:2]:
        (copy / path).unlink()
    assert make_probe(copy, identities=IDENTITY_COUNT, labels=["parts"], workers=1).new_images == 12
    assert read_directory_contents(copy) == read_directory_contents(probe_directory)


def test_probe_attributes_clothes_histogram_to_clothes(probe_directory, write_model):
    [model] = probe(
        write_model(make_part_histogram(probe_directory, Part.UPPER, Part.LOWER, Part.SHOES)), probe_directory
    ).models
    shifts = get_shifts(model)
    assert model.chooses_person.value == 0
    assert shifts["clothes colour"] > 0.7 > 0.3 > max(shifts[name] for name in ("hair", "skin", "backdrop"))
    assert model.factors["clothes"].rank1_cost.value > 0.6
    assert model.factors["person"].rank1_cost.value == 0


def test_probe_attributes_background_histogram_to_background(probe_directory, write_model):
    [model] = probe(
        write_model(make_part_histogram(probe_directory, Part.BACKGROUND)), probe_directory
    ).models
    shifts = get_shifts(model)
    assert shifts.pop("backdrop") > 0.8 > 0.35 > max(shifts.values())
    assert {name for name, effect in model.factors.items() if effect.rank1_cost.value > 0.2} == {"backdrop"}


def test_probe_attributes_body_parameters_to_person(probe_directory, write_model):
    [model] = probe(write_model(get_body_parameters), probe_directory).models
    assert (model.chooses_person.value, model.ties) == (1, 0)
    assert model.chooses_person.interval == pytest.approx((0.025 ** (1 / IDENTITY_COUNT), 1))
    assert {name for name, shift in get_shifts(model).items() if shift} == {"person", "body shape"}
    assert 0.7 < get_shifts(model)["body shape"] < 1.3


def test_probe_counts_ties_as_half_and_rejects_constant_model(probe_directory, write_model):
    [model] = probe(write_model(lambda row: [row["sex"] == "male", 1]), probe_directory).models
    assert (model.chooses_person.value, model.ties) == (0.5, 1)
    with pytest.raises(CasebenchError, match="same embedding for every identity"):
        probe(write_model(lambda row: [3, 1]), probe_directory)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_probe_matches_numpy_reference_at_any_scale(probe_directory, write_model, metric):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(IDENTITY_COUNT, 1, 5)) + 0.6 * rng.normal(
        size=(IDENTITY_COUNT, 1 + len(FACTORS), 5)
    )
    scales = rng.uniform(1, 9, (*points.shape[:2], 1)) if metric == "cosine" else 1000
    embeddings = points * scales
    file = write_model(lambda row: embeddings[row["identity"] - 1, row["camera"] - 1], metric=metric)
    [model] = probe(file, probe_directory).models

    if metric == "cosine":
        points /= np.linalg.norm(points, axis=2, keepdims=True)
    distances = np.linalg.norm(points[:, :, None] - points[:, 0], axis=3)  # identity, factor, original
    positive_distances = np.einsum("pfp->fp", distances)
    mean_negative_distance = distances[:, 0].sum() / (IDENTITY_COUNT * (IDENTITY_COUNT - 1))
    assert model.metric == metric
    assert model.chooses_person.value == pytest.approx(np.mean(positive_distances[1] < positive_distances[2]))
    for factor_index, effect in enumerate(model.factors.values(), 1):
        assert effect.shift.value == pytest.approx(
            positive_distances[factor_index].mean() / mean_negative_distance
        )
        assert effect.shift.interval[0] < effect.shift.value < effect.shift.interval[1]
        assert effect.rank1_cost.value == pytest.approx(
            np.mean(distances[:, factor_index].argmin(1) != np.arange(IDENTITY_COUNT))
        )


def test_probe_of_model_matches_probe_of_its_embeddings_file(run_cli, tmp_path):
    one_step = json.loads(run_cli("probe", "histogram", "--identities", 2, "--json").stdout)
    assert not list(tmp_path.iterdir())
    assert (
        "casebench probe embeddings.csv" in run_cli("probe", "--out", "probe-data", "--identities", 2).stdout
    )
    result = run_cli("embed", "histogram", "--dataset", "probe-data")
    assert "casebench probe submissions.csv --dataset probe-data" in result.stdout
    two_step = json.loads(run_cli("probe", "submissions.csv", "--dataset", "probe-data", "--json").stdout)
    assert (one_step["format_version"], one_step["fingerprint"]) == (1, two_step["fingerprint"])
    for factor, effect in one_step["models"][0]["factors"].items():
        assert two_step["models"][0]["factors"][factor]["shift"]["value"] == pytest.approx(
            effect["shift"]["value"]
        )


def test_probe_applies_inference_options_to_networks_only(probe_directory):
    torch = pytest.importorskip("torch")
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d((4, 2)), torch.nn.Flatten())
    options = {"size": (32, 64), "range": "0-1", "metric": "cosine", "names": ["mine", "baseline"]}
    model, _ = probe([network, "histogram"], probe_directory, **options).models
    assert (model.model, model.metric) == ("mine", "cosine")
    assert get_shifts(model)["backdrop"] > 3 * get_shifts(model)["skin"] > 0


def test_probe_keeps_grey_label_with_custom_name(probe_directory):
    [model] = probe("histogram", probe_directory, grey=True, names=["mine"]).models
    assert model.model == "mine, grey"


@pytest.mark.parametrize(
    ("chart", "magic_bytes"), [("c.png", b"\x89PNG"), ("c.svg", b"<?xml"), ("c.PDF", b"%PDF")]
)
def test_probe_writes_table_chart_and_escaped_report(
    run_cli, probe_directory, write_model, tmp_path, chart, magic_bytes
):
    path = write_model(get_body_parameters, "odd.csv", method="<b>$\\nope$</b>")
    result = run_cli(
        "probe", path, path, "--dataset", probe_directory, "--chart", chart, "--report", "r.html"
    )
    assert "</b> (2)" in result.stdout
    assert "100.0" in result.stdout
    assert (tmp_path / chart).read_bytes().startswith(magic_bytes)
    page = (tmp_path / "r.html").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;" in page
    assert page.count('class="thumbnail"') > 2 * len(FACTORS)


def test_probe_rejects_invalid_arguments(run_cli, probe_directory, write_model, tmp_path):
    valid_path = write_model(get_body_parameters, "good.csv")
    (tmp_path / "short.csv").write_text("".join(valid_path.read_text().splitlines(True)[:-1]))
    (tmp_path / "existing.png").touch()
    (tmp_path / "model_link.png").symlink_to(valid_path)
    (tmp_path / "image_link.png").symlink_to(next((probe_directory / "query").iterdir()))
    (tmp_path / "other.csv").write_text("path,split,identity\na.jpg,query,1\n")
    run_cli("evaluate", "--template", "ranks.csv", "--dataset", probe_directory)
    dataset_args = ("--dataset", probe_directory)
    for args, expected_message in [
        ((), "Pass a MODEL"),
        (("short.csv", *dataset_args), "lacks 'query/"),
        (("ranks.csv", *dataset_args), "contains no embeddings"),
        (("absent.csv", *dataset_args), "absent.csv"),
        ((valid_path, "--identities", 2), "is not in probe"),
        ((valid_path, "--identities", 10**6), "from 2 to 5,000"),
        ((valid_path, "--dataset", "other.csv"), "not a probe dataset"),
        ((valid_path, *dataset_args, "--seed", 1), "Omit out"),
        ((valid_path, *dataset_args, "--name", "a", "--name", "b"), "one name (--name) for each"),
        ((valid_path, *dataset_args, "--chart", "c.gif"), ".svg"),
        ((valid_path, *dataset_args, "--chart", "existing.png"), "--force"),
        ((valid_path, *dataset_args, "--report", "good.csv", "--force"), "must end in .html"),
        ((valid_path, *dataset_args, "--chart", "model_link.png", "--force"), "overlaps the input"),
        ((valid_path, *dataset_args, "--chart", "image_link.png", "--force"), "overlaps the input"),
        ((valid_path, "--out", ".", "--force"), "overlaps the input"),
        ((valid_path, *dataset_args, "--grey"), "cannot apply"),
        ((valid_path, *dataset_args, "--size", "32x64"), "would ignore size"),
        ((valid_path, *dataset_args, "--weights", "weights.pth"), "would ignore weights"),
        (("hog", *dataset_args, "--size", "32x64"), "would ignore size"),
        (("--out", "new", "--size", "32x64"), "Pass a MODEL"),
    ]:
        result = run_cli("probe", *args)
        assert result.exit_code != 0, args
        assert expected_message in result.stderr, args
