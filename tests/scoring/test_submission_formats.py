"""Submissions as other tools write them: each scores as the canonical file does, or is rejected."""

import gzip
import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.scoring import (
    create_empty_files,
    invoke_cli,
    run_evaluate,
    run_evaluate_expecting_error,
    write_csv_rows,
)
from scipy.io import savemat

import casebench
from casebench import CasebenchError, evaluate, score_distances, score_embeddings, write_embeddings
from casebench.datasets.loading import read_dataset

IDENTITY_COUNT = 20
QUERY_IDS = np.arange(1, IDENTITY_COUNT + 1)
QUERY_CAMERAS = np.ones(IDENTITY_COUNT, int)
GALLERY_IDS = np.repeat(QUERY_IDS, 2)
GALLERY_CAMERAS = np.tile([1, 2], IDENTITY_COUNT)
QUERIES = [f"query/{identity:04}_c1s1_000001_00.jpg" for identity in QUERY_IDS]
GALLERY = [
    f"bounding_box_test/{identity:04}_c{camera}s1_000002_00.jpg"
    for identity, camera in zip(GALLERY_IDS, GALLERY_CAMERAS, strict=True)
]
NAMES = QUERIES + GALLERY
IDS = np.concatenate([QUERY_IDS, GALLERY_IDS])
DATASET = "data/market"


def sample_features():
    """Return features that are close within a camera, and only moderately close across cameras."""
    rng = np.random.default_rng(0)
    cameras = np.concatenate([QUERY_CAMERAS, GALLERY_CAMERAS])
    identity_means = rng.normal(size=(IDENTITY_COUNT + 1, 24))
    camera_offsets = rng.normal(size=(IDENTITY_COUNT + 1, 3, 24))
    return (identity_means[IDS] + camera_offsets[IDS, cameras] + rng.normal(0, 0.1, (len(IDS), 24))).round(3)


FEATURES = sample_features()
QUERY_FEATURES, GALLERY_FEATURES = np.split(FEATURES, [IDENTITY_COUNT])
DISTANCES = np.linalg.norm(QUERY_FEATURES[:, None] - GALLERY_FEATURES, axis=2)
RANKINGS = np.array(GALLERY)[DISTANCES.argsort()].tolist()
MAT_VARIABLES = {
    "query_f": QUERY_FEATURES,
    "gallery_f": GALLERY_FEATURES,
    "query_label": QUERY_IDS,
    "gallery_label": GALLERY_IDS,
}
MAT_CAMERAS = {"query_cam": QUERY_CAMERAS, "gallery_cam": GALLERY_CAMERAS}
EXPECTED = score_distances(DISTANCES, QUERY_IDS, GALLERY_IDS, QUERY_CAMERAS, GALLERY_CAMERAS)
EXPECTED_WITHOUT_CAMERAS = score_distances(DISTANCES, QUERY_IDS, GALLERY_IDS)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_empty_files(tmp_path / DATASET, NAMES)


def assert_expected_scores(path, expected=EXPECTED, **options):
    [result] = evaluate(path, **options)
    assert result.scores == pytest.approx(expected.scores)


def write_csv(columns, path="a.csv", **options):
    pl.DataFrame(columns).write_csv(path, **options)
    return path


def write_matrix(values, corner="query"):
    rows = ([query, *row] for query, row in zip(QUERIES, values.tolist(), strict=True))
    return write_csv_rows(Path("a.csv"), [[corner, *GALLERY], *rows])


def build_feature_columns(prefix="f"):
    return {f"{prefix}{index}": column for index, column in enumerate(FEATURES.T)}


def test_reference_scores_depend_on_camera_rule():
    assert 0.2 < EXPECTED.rank1 < 0.9
    assert EXPECTED_WITHOUT_CAMERAS.rank1 == 1


@pytest.mark.parametrize(
    "format_cell",
    [
        pytest.param(lambda row: str(row.tolist()), id="list"),
        pytest.param(lambda row: str(tuple(row.tolist())), id="tuple"),
        pytest.param(lambda row: str(list(row)), id="numpy scalars"),
        pytest.param(str, id="multi-line array"),
        pytest.param(lambda row: repr(row.astype(np.float32)), id="array repr"),
        pytest.param(lambda row: f"tensor([{row.tolist()}], device='cuda:0')", id="tensor"),
        pytest.param(lambda row: " ".join(map(str, row)), id="spaces"),
    ],
)
def test_evaluate_reads_embedding_list_and_ignores_label(format_cell):
    cells = [format_cell(row) for row in FEATURES]
    assert_expected_scores(write_csv({"image": NAMES, "target": IDS, "embedding": cells}))


@pytest.mark.parametrize(
    ("last_cell", "expected_message"),
    [
        ("[1. 2. ... 3. 4.]", "line 120: .* is abbreviated"),
        ("[1, 2, 3]", "line 120: .* has 3 values"),
        ("[1, None]", "line 120: .* holds 'None'"),
        ("[1, nan]", "line 120: the embedding .* nan"),
        ("0,5 1,5", "line 120: .* may mark decimals"),
    ],
)
def test_evaluate_rejects_invalid_embedding_list(last_cell, expected_message):
    cells = ["[1.\n 2.]"] * (len(NAMES) - 1) + [last_cell]
    with pytest.raises(CasebenchError, match=expected_message):
        evaluate(write_csv({"image": NAMES, "embedding": cells}))


@pytest.mark.parametrize(
    ("columns", "expected_message"),
    [
        ({"animal": IDS, "clip": ["[1, 2]"] * len(IDS)}, "no feature columns.* 'image', 'animal', 'clip'"),
        ({"fold1": IDS}, "no feature columns"),
        ({"label_1": IDS, "label_2": IDS}, "no feature columns"),
        ({"fold1": IDS, **build_feature_columns()}, "is the column 'fold1' part of the embedding"),
        ({"x1": IDS, "x2": IDS, "clip": ["[1, 2]"] * len(IDS)}, "is the column 'clip' part of the embedding"),
        ({"embedding": ["[1, 2]"] * len(IDS), **build_feature_columns()}, "two sets of features"),
    ],
)
def test_evaluate_rejects_undeclared_feature_columns(columns, expected_message):
    with pytest.raises(CasebenchError, match=expected_message):
        evaluate(write_csv({"image": NAMES} | columns))


@pytest.mark.parametrize("suffix", [".jpg", ""])
@pytest.mark.parametrize(
    "format_cell",
    [",".join, ", ".join, ";".join, "|".join, "\t".join, str, json.dumps, lambda names: str(np.array(names))],
)
def test_evaluate_reads_ranking_with_any_delimiter(format_cell, suffix):
    cells = [format_cell([name.replace(".jpg", suffix) for name in names]) for names in RANKINGS]
    assert_expected_scores(write_csv({"query": QUERIES, "ranking": cells}))


def test_evaluate_reads_ranking_cell_over_csv_field_limit():
    cells = [",".join(f"{'x' * 4000}/{name}" for name in names) for names in RANKINGS]
    assert_expected_scores(write_csv({"query": QUERIES, "ranking": cells}))


@pytest.mark.parametrize("delimiter", [",", " "])
def test_evaluate_rejects_name_list_in_single_name_column(delimiter):
    with pytest.raises(CasebenchError, match="holds several image names"):
        evaluate(write_csv({"query": QUERIES, "rank1": [delimiter.join(names) for names in RANKINGS]}))


def test_evaluate_accepts_directory_whose_first_word_is_an_image_stem():
    write_csv({"path": ["1.jpg", "2.jpg"], "split": ["query", "gallery"], "identity": 1}, "labels.csv")
    write_embeddings("a.csv", ["/runs/1 copy/1.jpg", "/runs/1 copy/2.jpg"], np.eye(2))
    assert evaluate("a.csv", "labels.csv")[0].mAP == 1


def test_evaluate_ignores_true_match_column_beside_ranks():
    columns = {"query": QUERIES, "truth": GALLERY[1::2], "top1": [GALLERY[1]] * IDENTITY_COUNT}
    [result] = evaluate(write_csv(columns))
    assert result.mAP == pytest.approx(1 / IDENTITY_COUNT)


def test_evaluate_rejects_undeclared_similarity_matrix():
    assert "--matrix-type" in run_evaluate_expecting_error(write_matrix(-DISTANCES))


def test_evaluate_reads_matrix_type_from_option():
    [result] = run_evaluate(write_matrix(-DISTANCES), "--matrix-type", "similarity")
    assert result["mAP"] == pytest.approx(EXPECTED.mAP)


def test_evaluate_scores_reversed_matrix_declared_as_distance():
    [result] = evaluate(write_matrix(-DISTANCES), matrix_type="distance")
    assert result.rank1 == 0


@pytest.mark.parametrize(("corner", "sign"), [("similarity", -1), ("Score", -1), ("distance", 1)])
def test_evaluate_reads_matrix_type_from_corner(corner, sign):
    assert_expected_scores(write_matrix(sign * DISTANCES, corner))


def test_evaluate_reads_matrix_type_from_last_column():
    assert_expected_scores(write_csv(dict(zip(GALLERY, -DISTANCES.T, strict=True)) | {"similarity": QUERIES}))


def test_evaluate_rejects_matrix_type_that_contradicts_file():
    with pytest.raises(CasebenchError, match="declares a distance matrix"):
        evaluate(write_matrix(DISTANCES, "distance"), matrix_type="similarity")


def test_score_distances_requires_matrix_type_for_similarities():
    with pytest.raises(CasebenchError, match="matrix_type"):
        score_distances(-DISTANCES, QUERY_IDS, GALLERY_IDS)
    result = score_distances(-DISTANCES, QUERY_IDS, GALLERY_IDS, matrix_type="similarity")
    assert result.scores == EXPECTED_WITHOUT_CAMERAS.scores


@pytest.mark.parametrize(
    "columns",
    [
        pytest.param({"img_path": NAMES, "pid": IDS, "features": FEATURES}, id="array"),
        pytest.param({"image": NAMES, "embedding": FEATURES.tolist()}, id="list"),
        pytest.param(build_feature_columns("") | {"__index_level_0__": NAMES}, id="pandas index"),
        pytest.param({"query": QUERIES, "ranking": RANKINGS}, id="ranking"),
    ],
)
def test_evaluate_reads_parquet(columns):
    pl.DataFrame(columns).write_parquet("a.parquet")
    assert_expected_scores("a.parquet")


@pytest.mark.parametrize("name_column", ["", "Unnamed: 0", "index", "img_path", "image_id", "id"])
def test_evaluate_finds_image_name_column(name_column):
    assert_expected_scores(write_csv({name_column: NAMES} | build_feature_columns("")))


@pytest.mark.parametrize("prefix", ["", "rank"])
def test_evaluate_reads_rank_columns_with_queries_in_index(prefix):
    columns = {f"{prefix}{rank}": names for rank, names in enumerate(zip(*RANKINGS, strict=True))}
    assert_expected_scores(write_csv({"": QUERIES} | columns))


@pytest.mark.parametrize(
    "header",
    [
        ("query_id", "gallery_id", "score"),
        ("query_id", "database_image_id", "score"),
        ("query_image", "gallery_image", "similarity"),
    ],
)
def test_evaluate_reads_competition_pair_headers(header):
    pairs = [[QUERIES[row], GALLERY[column], -value] for (row, column), value in np.ndenumerate(DISTANCES)]
    assert_expected_scores(write_csv_rows(Path("a.csv"), [header, *pairs]))


@pytest.mark.parametrize(
    "arrays",
    [
        {"paths": NAMES, "features": FEATURES, "pids": IDS},
        {"query_paths": QUERIES, "gallery_paths": GALLERY, "distmat": DISTANCES},
        {"queries": QUERIES, "gallery": GALLERY, "similarity": -DISTANCES},
        {"q_paths": QUERIES, "g_paths": GALLERY, "qf": QUERY_FEATURES, "gf": GALLERY_FEATURES},
        MAT_VARIABLES | {"q_camids": QUERY_CAMERAS, "g_camids": GALLERY_CAMERAS},
    ],
)
def test_evaluate_reads_common_array_names(arrays):
    np.savez("a.npz", **arrays)
    assert_expected_scores("a.npz")


def test_evaluate_rejects_two_candidate_feature_arrays():
    np.savez("a.npz", paths=NAMES, features=FEATURES, feats=FEATURES)
    assert "'features', 'feats'" in run_evaluate_expecting_error("a.npz")


@pytest.mark.parametrize("names_path", ["names.txt", "names.csv", "names.npy"])
@pytest.mark.parametrize("values", [FEATURES, DISTANCES], ids=["embeddings", "matrix"])
def test_evaluate_reads_npy_with_names(values, names_path):
    np.save("a.npy", values)
    np.save("names.npy", NAMES)
    Path("names.txt").write_bytes("\r\n".join([*NAMES, ""]).encode("utf-8-sig"))
    write_csv({"path": NAMES}, "names.csv")
    [result] = run_evaluate("a.npy", "--names", names_path)
    assert result["mAP"] == pytest.approx(EXPECTED.mAP)


def test_evaluate_rejects_npy_without_names():
    np.save("a.npy", FEATURES)
    assert "--names" in run_evaluate_expecting_error("a.npy")


def test_evaluate_rejects_npy_of_all_pairwise_distances():
    np.save("a.npy", FEATURES @ FEATURES.T)
    np.save("names.npy", NAMES)
    assert "symmetric" in run_evaluate_expecting_error("a.npy", "--names", "names.npy")


def test_evaluate_quotes_unrecognized_header():
    message = run_evaluate_expecting_error(write_csv({"who": NAMES, "what": IDS}))
    assert "'who', 'what'" in message
    assert "lacks a column of image names" in message


def test_evaluate_says_to_unpack_archive():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(write_matrix(DISTANCES))
    assert "Unpack it" in run_evaluate_expecting_error("a.zip")


def test_evaluate_rejects_truncated_gzip():
    Path("a.csv.gz").write_bytes(gzip.compress(write_matrix(DISTANCES).read_bytes())[:-20])
    assert "not a valid gzip file" in run_evaluate_expecting_error("a.csv.gz")


@pytest.mark.parametrize(
    ("path", "expected_prefix"),
    [("a.parquet", b"PAR1"), ("a.csv.gz", b"\x1f\x8b"), ("a.tsv", b"image\t"), ("a.npz", b"PK")],
)
def test_write_embeddings_uses_format_of_suffix(path, expected_prefix):
    write_embeddings(path, NAMES, FEATURES)
    assert Path(path).read_bytes().startswith(expected_prefix)
    [result] = evaluate(path)
    assert result.method == "a"
    assert result.scores == pytest.approx(EXPECTED.scores)


@pytest.mark.parametrize("path", ["a.npy", "a.mat", "a.json", "a.pt", "a.xlsx"])
def test_write_embeddings_rejects_unsupported_suffix(path):
    with pytest.raises(CasebenchError, match="cannot write"):
        write_embeddings(path, NAMES, FEATURES)
    assert not Path(path).exists()


@pytest.mark.parametrize("args", [("--template", "b.npz"), ("a.csv", "--per-query", "b.json")])
def test_evaluate_rejects_output_with_other_format_suffix(args):
    write_matrix(DISTANCES)
    assert "cannot write" in run_evaluate_expecting_error(*args)


@pytest.mark.parametrize("path", ["a.csv", "a.mat"])
def test_evaluate_no_cameras_disables_camera_rule_and_labels_result(path):
    write_matrix(DISTANCES)
    savemat("a.mat", MAT_VARIABLES | MAT_CAMERAS)
    [result] = run_evaluate(path, "--no-cameras")
    assert result["mAP"] == pytest.approx(EXPECTED_WITHOUT_CAMERAS.mAP)
    assert result["protocol"] == "market-no-cameras"
    assert result["camera_rule"] is False


def test_evaluate_no_cameras_accepts_dataset_csv_with_unknown_column():
    splits = ["query"] * len(QUERIES) + ["gallery"] * len(GALLERY)
    labels_path = write_csv({"path": NAMES, "split": splits, "identity": IDS, "site": IDS}, "labels.csv")
    assert "--no-cameras" in run_evaluate_expecting_error(write_matrix(DISTANCES), "--dataset", labels_path)
    assert_expected_scores("a.csv", EXPECTED_WITHOUT_CAMERAS, dataset=labels_path, ignore_cameras=True)


def test_evaluate_labels_mat_without_cameras():
    savemat("a.mat", MAT_VARIABLES)
    assert "market protocol (no camera rule)" in invoke_cli("evaluate", "a.mat").stdout


def test_evaluate_rejects_mat_with_unknown_variables_and_no_cameras():
    savemat("a.mat", MAT_VARIABLES | {"query_site": QUERY_CAMERAS, "gallery_site": GALLERY_CAMERAS})
    assert "'query_site', 'gallery_site'" in run_evaluate_expecting_error("a.mat")


def test_evaluate_uses_clothes_protocols_for_mat_with_outfits():
    outfits = {"query_clothes": QUERY_IDS * 0, "gallery_clothes": GALLERY_IDS % 2}
    savemat("a.mat", MAT_VARIABLES | MAT_CAMERAS | outfits)
    protocols = [result.protocol for result in evaluate("a.mat")]
    assert protocols == ["general", "same-clothes", "clothes-changing"]


def test_evaluate_rejects_mat_with_unrecognized_outfit_arrays():
    savemat(
        "a.mat", MAT_VARIABLES | MAT_CAMERAS | {"query_garment": QUERY_IDS, "gallery_garment": GALLERY_IDS}
    )
    with pytest.raises(CasebenchError, match=r"no query_outfit .* 'query_garment'"):
        evaluate("a.mat")


def test_evaluate_attributes_mat_to_matching_dataset():
    savemat("a.mat", MAT_VARIABLES | MAT_CAMERAS)
    [result] = evaluate("a.mat", DATASET)
    assert result.fingerprint == casebench.load_dataset(DATASET).fingerprint
    assert result.scores == pytest.approx(EXPECTED.scores)


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [({}, "--no-cameras"), (MAT_CAMERAS | {"query_cam": QUERY_CAMERAS + 1}, "not those of Market-1501")],
)
def test_evaluate_rejects_mat_that_differs_from_dataset(variables, expected_message):
    savemat("a.mat", MAT_VARIABLES | variables)
    assert expected_message in run_evaluate_expecting_error("a.mat", "--dataset", DATASET)


@pytest.mark.parametrize(
    ("query_pattern", "gallery_pattern"), [("P{}", " p{} "), ("{:04}", "{}.0"), ("Cam {:02}", "cam {}")]
)
def test_score_embeddings_normalizes_label_case_and_padding(query_pattern, gallery_pattern):
    result = score_embeddings(
        QUERY_FEATURES,
        GALLERY_FEATURES,
        query_ids=list(map(query_pattern.format, QUERY_IDS)),
        gallery_ids=list(map(gallery_pattern.format, GALLERY_IDS)),
        query_cameras=list(map(query_pattern.format, QUERY_CAMERAS)),
        gallery_cameras=list(map(gallery_pattern.format, GALLERY_CAMERAS)),
    )
    assert result.scores == pytest.approx(EXPECTED.scores)


def test_evaluate_normalizes_padded_mat_labels():
    gallery_cameras = np.where(GALLERY_CAMERAS == 1, "door", "corridor")  # savemat pads them to one length
    savemat("a.mat", MAT_VARIABLES | {"query_cam": ["door"] * IDENTITY_COUNT, "gallery_cam": gallery_cameras})
    assert_expected_scores("a.mat")


@pytest.mark.parametrize("load", [str, read_dataset])
def test_evaluate_rejects_dataset_with_test_identity_in_training_split(load):
    create_empty_files(Path(DATASET), ["bounding_box_train/0001_c3s1_000003_00.jpg"])
    with pytest.raises(CasebenchError, match="training and the test splits"):
        evaluate(write_matrix(DISTANCES), load(DATASET))


@pytest.mark.parametrize("ignore_cameras", [False, True])
def test_result_states_that_clothes_change_only_under_camera_rule(ignore_cameras):
    dataset = replace(casebench.load_dataset(DATASET), changes_clothes=True)
    [result] = evaluate(write_matrix(DISTANCES), dataset, ignore_cameras=ignore_cameras)
    assert result.describe_evaluation().startswith("clothes change") != ignore_cameras


def test_evaluate_gives_every_submission_a_distinct_name():
    write_embeddings("a.npz", NAMES, FEATURES, method="ours")
    savemat("ours.mat", MAT_VARIABLES)
    methods = [result.method for result in evaluate(["a.npz", "a.npz", "a.npz", "ours.mat"])]
    assert methods == ["ours", "ours (a.npz)", "ours (a.npz) (2)", "ours (2)"]


@pytest.mark.parametrize(
    "args", [("a.csv", "--per-query"), ("a.csv", "--cmc"), ("a.csv", "--table"), ("--template",)]
)
def test_evaluate_never_overwrites_manifest_of_discovered_dataset(args):
    write_matrix(DISTANCES)
    manifest_path = Path(DATASET, "manifest.csv")
    casebench.load_dataset(DATASET).images.write_csv(manifest_path)
    content = manifest_path.read_bytes()
    assert "overwritten" in run_evaluate_expecting_error(*args, manifest_path, "--force")
    assert manifest_path.read_bytes() == content


def test_write_embeddings_never_overwrites_named_image():
    Path("image").write_bytes(b"pixels")
    with pytest.raises(CasebenchError, match="overwritten"):
        write_embeddings("image", ["image"], [[1.0]])


@pytest.mark.parametrize("submission_format", ["ranking", "pairs", "embeddings", "matrix"])
@pytest.mark.parametrize("gallery", [["+b.jpg", "@c.jpg", "-d.jpg"], ["=SUM(1,2).jpg", "'=a.jpg"]])
def test_template_escapes_formulas_and_reads_back(submission_format, gallery):
    splits = ["query"] + ["gallery"] * len(gallery)
    write_csv({"path": ["=a.jpg", *gallery], "split": splits, "identity": 1}, "labels.csv")
    invoke_cli("evaluate", "--template", "a.csv", "--form", submission_format, "--dataset", "labels.csv")
    cells = pl.read_csv("a.csv", has_header=False).to_numpy().ravel()
    assert not [cell for cell in cells if cell.startswith(("=", "+", "@", "-d"))]
    [result] = evaluate("a.csv", "labels.csv")
    assert result.outcomes.names == ["=a.jpg"]
    assert result.mAP == 1


def test_write_embeddings_escapes_method_and_reads_back():
    write_embeddings("a.csv", NAMES, FEATURES, method="=1+1")
    assert pl.read_csv("a.csv")["method"][0] == "'=1+1"
    assert evaluate("a.csv")[0].method == "=1+1"
