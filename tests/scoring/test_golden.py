"""`casebench evaluate` against golden scores from other projects' evaluators."""

import json

import numpy as np
import pytest
from helpers.scoring import (
    EXPECTED_SCORES,
    assert_scores_close,
    build_label_rows,
    build_ranking_rows,
    build_submission_rows,
    create_empty_files,
    get_features,
    get_image_names,
    get_shared_path,
    load_golden_case,
    read_shared_list,
    run_evaluate,
    write_csv_rows,
)
from scipy.io import savemat

from casebench import write_embeddings

ARGS_BY_SETTING = {
    "step": [],
    "trapezoid_all_queries": ["--ap", "trapezoid", "--unmatched", "zero"],
    "euclidean": ["--metric", "euclidean"],
    "cosine": ["--metric", "cosine"],
}


def write_case(directory, case, suffix=".csv"):
    """Write the embeddings and the dataset of `case` under `directory`. Return the `evaluate` arguments."""
    write_embeddings(directory / f"method{suffix}", get_image_names(case), get_features(case))
    return (
        directory / f"method{suffix}",
        "--dataset",
        create_empty_files(directory / "set", get_image_names(case)),
    )


@pytest.mark.parametrize("suffix", [".csv", ".npz"])
@pytest.mark.parametrize("name", ["market", "no_match", "metric", "duke"])
def test_evaluate_embeddings_match_golden_scores(tmp_path, name, suffix):
    args = write_case(tmp_path, load_golden_case(name), suffix)
    for setting, expected in EXPECTED_SCORES[name].items():
        [result] = run_evaluate(*args, *ARGS_BY_SETTING[setting])
        assert_scores_close(result, expected)


def test_evaluate_msmt17_scores_identity_zero(tmp_path):
    case = load_golden_case("msmt17")
    for prefix, split in (("q", "query"), ("g", "gallery")):
        rows = zip(case[f"{prefix}_name"], case[f"{prefix}_id"], strict=True)
        write_csv_rows(tmp_path / f"list_{split}.txt", rows, separator=" ")
    write_embeddings(tmp_path / "method.csv", get_image_names(case), get_features(case))
    for setting, expected in EXPECTED_SCORES["msmt17"].items():
        assert_scores_close(
            *run_evaluate(tmp_path / "method.csv", "--dataset", tmp_path, *ARGS_BY_SETTING[setting]), expected
        )


@pytest.mark.parametrize("name", ["ltcc", "vcclothes", "prcc"])
def test_evaluate_clothes_changing_datasets_default_to_published_protocols(tmp_path, name):
    results = {
        result["protocol"]: result for result in run_evaluate(*write_case(tmp_path, load_golden_case(name)))
    }
    for setting, expected in EXPECTED_SCORES[name].items():
        assert_scores_close(results[setting.replace("_", "-")], expected)


@pytest.mark.parametrize("csv_format", ["ranking", "columns", "distance", "score", "rank", "matrix"])
def test_evaluate_scores_are_equal_for_all_csv_formats(tmp_path, csv_format):
    case = load_golden_case("no_match")
    submission = write_csv_rows(tmp_path / "method.csv", build_submission_rows(case, csv_format))
    for setting, expected in EXPECTED_SCORES["no_match"].items():
        [result] = run_evaluate(
            submission,
            "--dataset",
            create_empty_files(tmp_path / "set", get_image_names(case)),
            *ARGS_BY_SETTING[setting],
        )
        assert_scores_close(result, expected)
        assert result["unmatched"] == 8
        assert result["skipped"] == (8 if setting == "step" else 0)
        assert not result["lower_bound"]


@pytest.mark.parametrize("csv_format", ["matrix", "distance", "score"])
def test_evaluate_ties_report_pessimistic_and_optimistic_scores(tmp_path, csv_format):
    case = load_golden_case("ties")
    submission = write_csv_rows(tmp_path / "method.csv", build_submission_rows(case, csv_format))
    [result] = run_evaluate(
        submission, "--dataset", create_empty_files(tmp_path / "set", get_image_names(case))
    )
    assert_scores_close(result, EXPECTED_SCORES["ties"]["matches_last"])
    assert_scores_close(result | result["best_case"], EXPECTED_SCORES["ties"]["matches_first"])


def test_evaluate_top_k_lists_report_lower_bound(tmp_path):
    case = load_golden_case("top_k")
    submission = write_csv_rows(
        tmp_path / "method.csv", build_ranking_rows(case["q_name"], case["g_name"][case["ranked"]])
    )
    for setting, expected in EXPECTED_SCORES["top_k"].items():
        [result] = run_evaluate(
            submission,
            "--dataset",
            create_empty_files(tmp_path / "set", get_image_names(case)),
            *ARGS_BY_SETTING[setting],
        )
        assert_scores_close(result, expected)
        assert result["lower_bound"]
        assert result["mINP"] is None


@pytest.mark.parametrize(("array_key", "sign"), [("distance", 1), ("score", -1)])
def test_evaluate_cmc_is_one_beyond_gallery_size(tmp_path, array_key, sign):
    case = load_golden_case("tiny") | {
        "q_name": [f"q{k}" for k in range(6)],
        "g_name": [f"g{k}" for k in range(9)],
    }
    np.savez(
        tmp_path / "method.npz",
        query=case["q_name"],
        gallery=case["g_name"],
        **{array_key: sign * case["dist"]},
    )
    labels = write_csv_rows(tmp_path / "labels.csv", build_label_rows(case))
    for setting, expected in EXPECTED_SCORES["tiny"].items():
        [result] = run_evaluate(tmp_path / "method.npz", "--dataset", labels, *ARGS_BY_SETTING[setting])
        assert_scores_close(result, expected | {"rank10": 1, "rank20": 1})


def test_evaluate_mat_file_uses_embedded_labels(tmp_path):
    case = load_golden_case("market")
    variables = {
        f"{split}_{name}": case[f"{split[0]}_{key}"] if name == "f" else case[f"{split[0]}_{key}"].tolist()
        for split in ("query", "gallery")
        for name, key in (("f", "feat"), ("label", "id"), ("cam", "cam"))
    }
    savemat(tmp_path / "pytorch_result.mat", variables)
    for setting, expected in EXPECTED_SCORES["market"].items():
        assert_scores_close(
            *run_evaluate(tmp_path / "pytorch_result.mat", *ARGS_BY_SETTING[setting]), expected
        )


def test_evaluate_full_market1501_matches_golden_scores(tmp_path):
    case = dict(np.load(get_shared_path("golden/market_full.npz")))
    for split in ("query", "gallery"):
        case[f"{split[0]}_name"] = np.array(read_shared_list(f"market1501_{split}.txt").decode().split())
    args = write_case(tmp_path, case)
    for setting, expected in json.loads(get_shared_path("golden/expected.json").read_text())[
        "market_full"
    ].items():
        [result] = run_evaluate(*args, *ARGS_BY_SETTING[setting])
        assert_scores_close(result, expected, tolerance=1e-5, rank_tolerance=1.01 / 3368)
        assert result["dataset"] == "Market-1501"
        assert result["edition"] is None
        assert result["gallery"] == 15913


def test_evaluate_sysu_matches_golden_scores_for_seeded_and_official_trials(tmp_path):
    case = dict(np.load(get_shared_path("golden/sysu.npz")))
    args = write_case(tmp_path, case, ".npz")
    (tmp_path / "set/exp").mkdir()
    write_csv_rows(tmp_path / "set/exp/test_id.txt", [np.unique(case["q_id"])])
    (tmp_path / "trials.mat").write_bytes(read_shared_list("sysu_rand_perm_cam.mat"))
    seeded_results = run_evaluate(*args)
    official_results = run_evaluate(*args, "--trials", tmp_path / "trials.mat")
    results = {result["protocol"]: result for result in seeded_results + official_results}
    for setting, expected in json.loads(get_shared_path("golden/expected.json").read_text())["sysu"].items():
        trial_source, search_mode, shots = setting.split("_")
        name = f"{search_mode}-{'single' if shots == '1shot' else 'multi'}-shot"
        if trial_source == "seeded":
            name += "-seeded"
        assert results[name]["queries"] == {"all": 3803, "indoor": 2208}[search_mode]
        assert_scores_close(results[name], expected, tolerance=1e-5, rank_tolerance=1.01 / 3803)
