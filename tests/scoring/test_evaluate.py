"""`casebench evaluate` and the Python scoring functions, end to end."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from helpers.scoring import (
    EXPECTED_SCORES,
    assert_scores_close,
    build_label_rows,
    create_empty_files,
    get_features,
    get_image_names,
    invoke_cli,
    load_golden_case,
    run_evaluate,
    run_evaluate_expecting_error,
    write_csv_rows,
)

import casebench
from casebench import CasebenchError, score_distances, score_embeddings, write_embeddings
from casebench.datasets.metadata import DatasetMetadata

GENERATED_METADATA = DatasetMetadata(
    "smpl-reid", "smpl-reid-v1", "0123abcd", 0, {}, {}, ["market"], finished=True
)


@pytest.fixture
def case(tmp_path, monkeypatch):
    """A golden case, with its dataset under ./data and its embeddings in a.csv."""
    monkeypatch.chdir(tmp_path)
    case = load_golden_case("metric")
    create_empty_files(tmp_path / "data/market", get_image_names(case))
    write_embeddings("a.csv", get_image_names(case), get_features(case))
    return case


def test_evaluate_defaults_to_euclidean_and_also_reports_cosine(case):
    [result] = run_evaluate("a.csv")
    assert result["distance"] == "euclidean"
    assert_scores_close(result, EXPECTED_SCORES["metric"]["euclidean"])
    assert_scores_close(result | result["cosine"], EXPECTED_SCORES["metric"]["cosine"])
    table = invoke_cli("evaluate", "a.csv").stdout
    for expected_text in (
        "market protocol",
        "step AP",
        "0 skipped",
        result["fingerprint"],
        "35.82",
        "cosine",
        "53.26",
    ):
        assert expected_text in table


@pytest.mark.parametrize("name", ["b.csv", "b.npz"])
def test_evaluate_metric_option_overrides_recorded_metric(case, name):
    write_embeddings(name, get_image_names(case), get_features(case), metric="cosine", method="ours")
    [result] = run_evaluate(name)
    assert (result["method"], result["distance"], result["cosine"]) == ("ours", "cosine", None)
    assert_scores_close(result, EXPECTED_SCORES["metric"]["cosine"])
    assert_scores_close(*run_evaluate(name, "--metric", "euclidean"), EXPECTED_SCORES["metric"]["euclidean"])


def test_evaluate_compares_methods_with_first_and_exports_tables(case):
    noise = np.random.default_rng(0).random((len(get_image_names(case)), 4))
    write_embeddings("b.csv", get_image_names(case), noise, method="=noise\x1b[2J")
    write_embeddings("c.csv", get_image_names(case), get_features(case), method="copy")
    pl.concat([pl.read_csv("b.csv"), pl.read_csv("c.csv")], how="diagonal").write_csv("both.csv")
    document = json.loads(
        invoke_cli(
            "evaluate", "a.csv", "both.csv", "--json", "--per-query", "per_query.csv", "--cmc", "cmc.csv"
        ).stdout
    )
    noisy, copy = (comparison for comparison in document["comparisons"] if comparison["score"] == "mAP")
    assert noisy["p_value"] < 0.001
    assert noisy["interval"][0] < noisy["difference"] < noisy["interval"][1] < 0
    assert (copy["method"], copy["baseline"], copy["difference"], copy["p_value"]) == ("copy", "a", 0, 1)

    means = pl.read_csv("per_query.csv").group_by("method", maintain_order=True).agg(pl.mean("AP"))
    assert means["method"].to_list() == ["a", "'=noise\x1b[2J", "copy"]
    assert means["AP"].to_list() == pytest.approx([result["mAP"] for result in document["results"]])
    curve = pl.read_csv("cmc.csv").filter(method="a")["cmc"]
    assert (len(curve), curve[-1]) == ((case["g_id"] != -1).sum(), 1)
    assert r"=noise\x1b[2J" in invoke_cli("evaluate", "both.csv").stdout


def test_evaluate_discovers_dataset_only_if_exactly_one_matches(tmp_path, case):
    create_empty_files(tmp_path / "data/duke", get_image_names(load_golden_case("duke")))
    assert run_evaluate("a.csv")[0]["dataset"] == "Market-1501"
    create_empty_files(tmp_path / "data/copy", get_image_names(case))
    assert "match several datasets" in run_evaluate_expecting_error("a.csv")
    write_embeddings("b.csv", ["unknown.jpg"], [[1.0]])
    assert all(
        name in run_evaluate_expecting_error("b.csv") for name in ("--dataset", "duke", "copy", "market")
    )


@pytest.mark.parametrize("submission_format", ["ranking", "pairs", "embeddings", "matrix"])
def test_template_is_scorable_and_not_overwritten_without_force(case, submission_format):
    assert invoke_cli("evaluate", "--template", "t.csv", "--form", submission_format).exit_code == 0
    [result] = run_evaluate("t.csv")
    assert result["queries"] == 60
    assert result["mAP"] < 0.1
    assert "exists" in run_evaluate_expecting_error("--template", "t.csv")
    assert "template.csv" in invoke_cli("evaluate", "--template", "--dataset", "data").stdout
    assert "overwritten" in run_evaluate_expecting_error("a.csv", "--per-query", "a.csv", "--force")


def test_evaluate_uses_metadata_of_generated_dataset(tmp_path):
    case = load_golden_case("vcclothes")
    outfits = ["outfit", *case["q_clothes"], *case["g_clothes"]]
    write_csv_rows(
        tmp_path / "manifest.csv",
        [[*row, outfit] for row, outfit in zip(build_label_rows(case), outfits, strict=True)],
    )
    labels_digest = casebench.load_dataset(tmp_path).fingerprint
    (tmp_path / "dataset.json").write_bytes(replace(GENERATED_METADATA, answers=labels_digest).to_json())
    args = (tmp_path / "a.npz", "--dataset", tmp_path)
    write_embeddings(args[0], get_image_names(case), get_features(case))
    [result] = run_evaluate(*args)
    assert (result["edition"], result["fingerprint"], result["protocol"]) == (
        "smpl-reid-v1",
        "0123abcd",
        "market",
    )
    # These outfits recur across cameras, so the market protocol does not score a change of clothes.
    assert "\nmarket protocol" in invoke_cli("evaluate", *args).stdout
    for name in ("general", "same_clothes", "clothes_changing"):
        assert_scores_close(*run_evaluate(*args, "--protocol", name), EXPECTED_SCORES["vcclothes"][name])
    assert "Choose from: market, general" in run_evaluate_expecting_error(*args, "--protocol", "indoor")

    write_embeddings(args[0], ["query/0001_c1s1_999999_00.jpg"], [[1.0]])
    assert "seed" in run_evaluate_expecting_error(*args)
    (tmp_path / "dataset.json").write_bytes(replace(GENERATED_METADATA, finished=False).to_json())
    assert "unfinished" in run_evaluate_expecting_error(*args)


def test_evaluate_without_camera_column_excludes_only_query_file(tmp_path):
    rows = [["a", "query", "Ann"], ["a", "gallery", "Ann"], ["b", "gallery", "Bo"], ["c", "gallery", "Ann"]]
    labels_path = write_csv_rows(tmp_path / "labels.csv", [["path", "split", "identity"], *rows])
    write_embeddings(tmp_path / "a.csv", "abc", [[0], [1], [2]])
    [result] = casebench.evaluate(tmp_path / "a.csv", labels_path)
    assert (result.rank1, result.rank5, result.mAP) == (0, 1, 0.5)


def test_evaluate_partial_ranking_leaves_deep_ranks_unknown(tmp_path):
    gallery = [[f"g{index}", "gallery", index % 15] for index in range(30)]
    labels_path = write_csv_rows(
        tmp_path / "labels.csv",
        [["path", "split", "identity"], ["p", "query", 0], ["q", "query", 1], *gallery],
    )
    submission_path = write_csv_rows(
        tmp_path / "a.csv", [["query", "ranking"], ["p", "g1 g0"], ["q", "g2 g3 g4 g5 g6"]]
    )
    [result] = casebench.evaluate(submission_path, labels_path)
    assert result.scores == {
        "rank1": 0,
        "rank5": 0.5,
        "rank10": None,
        "rank20": None,
        "mAP": 0.125,
        "mINP": None,
    }
    assert [comparison.score for comparison in casebench.compare(result, result)] == ["rank1"]
    assert ">=12.50" in invoke_cli("evaluate", submission_path, "--dataset", labels_path).stdout
    assert "needs the distances between gallery images" in run_evaluate_expecting_error(
        submission_path, "--dataset", labels_path, "--rerank"
    )


def test_prcc_single_shot_samples_one_image_per_identity(tmp_path):
    case = load_golden_case("prcc")
    write_embeddings(tmp_path / "a.npz", get_image_names(case), get_features(case))
    args = (tmp_path / "a.npz", "--dataset", create_empty_files(tmp_path / "prcc", get_image_names(case)))
    [result] = run_evaluate(*args, "--protocol", "clothes-changing-single-shot")
    assert (result["trials"], result["gallery"]) == (10, len(set(case["g_id"])))
    assert len(set(result["trial_mAP"])) == 10
    assert result["mAP"] == pytest.approx(np.mean(result["trial_mAP"])) == result["mINP"]

    write_embeddings(
        tmp_path / "a.npz", [name.split("/", 3)[3] for name in get_image_names(case)], get_features(case)
    )
    assert "Include the directories in the names" in run_evaluate_expecting_error(*args)


def test_sysu_ranks_identities_and_ignores_camera_2_for_camera_3(tmp_path):
    embedding_by_name = {
        "cam3/0001/0001": 0,
        "cam2/0002/0001": 1,
        "cam1/0002/0001": 2,
        "cam4/0002/0001": 3,
        "cam5/0001/0001": 4,
    }
    names = [f"{name}.jpg" for name in embedding_by_name]
    create_empty_files(tmp_path, [*names, "exp/test_id.txt"])
    (tmp_path / "exp/test_id.txt").write_text("1,2")
    write_embeddings(tmp_path / "a.csv", names, [[value] for value in embedding_by_name.values()])
    [result] = casebench.evaluate(tmp_path / "a.csv", tmp_path, metric="euclidean")
    assert (result.protocol, result.cmc[:2].tolist()) == ("all-single-shot-seeded", [0, 1])
    assert result.mAP == pytest.approx(1 / 3)
    assert "--trials" in run_evaluate_expecting_error(
        tmp_path / "a.csv", "--dataset", tmp_path, "--protocol", "all-multi-shot"
    )


@pytest.mark.parametrize(
    ("labels", "options", "expected_message"),
    [
        (([1], [1, 2], [0], [0, 0]), {}, "one camera only"),
        (([1], [2, 3]), {}, "no query's identity is in the gallery"),
        (([1], [1, 2], [0]), {}, "gallery camera labels are missing"),
        (([1], [1, 2], [0], [1]), {}, "Expected one for each gallery image"),
        (([1], [1, np.nan]), {}, "NaN"),
        (([1], [1, 2]), {"protocol": "same-clothes"}, "needs outfit labels"),
        (
            ([1], [1, 2]),
            {"protocol": "clothes-changing", "query_outfits": [0], "gallery_outfits": [0, 1]},
            "another outfit",
        ),
        (([1], [1, 2]), {"ap": "smooth"}, "Choose from: step, trapezoid"),
    ],
)
def test_score_distances_rejects_unscorable_labels_with_reason(labels, options, expected_message):
    with pytest.raises(CasebenchError, match=expected_message):
        score_distances([[1, 2]], *labels, **options)


def test_score_embeddings_accepts_tensors_of_any_precision():
    torch = pytest.importorskip("torch")
    case = load_golden_case("market")
    labels = [torch.tensor(case[key]) for key in ("q_id", "g_id", "q_cam", "g_cam")]
    features = [torch.tensor(case[key], requires_grad=True) for key in ("q_feat", "g_feat")]
    assert_scores_close(score_embeddings(*features, *labels).to_dict(), EXPECTED_SCORES["market"]["step"])
    bfloat16_features = [tensor.bfloat16() for tensor in features]
    float32_features = [tensor.float() for tensor in bfloat16_features]
    expected = score_embeddings(*float32_features, *labels)
    assert score_embeddings(*bfloat16_features, *labels).mAP == expected.mAP


def test_evaluate_does_not_import_heavy_dependencies(case):
    code = "import sys; from casebench.cli.main import main; main(standalone_mode=False); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, "evaluate", "a.csv"], text=True).split()
    assert "polars" in modules
    assert not {"torch", "numba", "cv2", "scipy"} & set(modules)
