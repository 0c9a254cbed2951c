"""CSV dialects that must score alike, and invalid submissions that must be rejected."""

import re

import numpy as np
import pytest
from helpers.scoring import (
    build_label_rows,
    build_submission_rows,
    invoke_cli,
    load_golden_case,
    run_evaluate,
    run_evaluate_expecting_error,
    write_csv_rows,
)

FORMATS = ("embeddings", "ranking", "columns", "distance", "score", "rank", "matrix")


@pytest.fixture(scope="module")
def case():
    """The golden Market-1501 case, reduced to five identities and the junk."""
    case = load_golden_case("market")
    identities = [-1, *np.unique(case["q_id"])[:5]]
    masks = {prefix: np.isin(case[f"{prefix}_id"], identities) for prefix in "qg"}
    return {key: values[masks[key[0]]] for key, values in case.items() if key != "seed"}


@pytest.fixture
def dataset_args(tmp_path, case):
    return "--dataset", write_csv_rows(tmp_path / "labels.csv", build_label_rows(case))


def format_csv(rows, separator=",", line_terminator="\n"):
    return "".join(separator.join(map(str, row)) + line_terminator for row in rows)


def use_decimal_commas(rows, quote=""):
    return [
        [f"{quote}{cell}{quote}".replace(".", ",") if isinstance(cell, float) else cell for cell in row]
        for row in rows
    ]


def add_index_column(rows, name):
    return [[name, *rows[0]], *([index, *row] for index, row in enumerate(rows[1:]))]


def make_substitution(pattern, replacement):
    return lambda rows: re.sub(pattern, replacement, format_csv(rows))


DIALECTS = {
    "semicolons and decimal commas": lambda rows: format_csv(use_decimal_commas(rows), ";"),
    "quoted decimal commas": lambda rows: format_csv(use_decimal_commas(rows, '"')),
    "tabs": lambda rows: format_csv(rows, "\t"),
    "padded": lambda rows: format_csv(rows, " , "),
    "BOM and CRLF": lambda rows: "\ufeff" + format_csv(rows, line_terminator="\r\n"),
    "CR": lambda rows: format_csv(rows, line_terminator="\r"),
    "upper case": lambda rows: format_csv(rows).upper(),
    "title": lambda rows: 'Run 3, "final\n\n' + format_csv(rows),
    "empty rows": lambda rows: format_csv([[], rows[0], [], *rows[1:3], [""] * len(rows[0]), *rows[3:], []]),
    "header repeated": lambda rows: format_csv([*rows[:3], rows[0], *rows[3:]]),
    "pandas index": lambda rows: format_csv(add_index_column(rows, "")),
    "pandas index, saved again": lambda rows: format_csv(add_index_column(rows, "Unnamed: 0")),
    "trailing separator": lambda rows: format_csv(rows[:1]) + format_csv(rows[1:], line_terminator=",\n"),
    "rows reversed": lambda rows: format_csv([rows[0], *rows[:0:-1]]),
    "columns reversed": lambda rows: format_csv(row[::-1] for row in rows),
    "Windows paths": make_substitution(r"(query|bounding_box_test)/", r"C:\\reid\\Market\\\1\\"),
    "other directories": make_substitution(r"(query|bounding_box_test)/", r"/mnt/pytorch/0001/"),
    "no directories": make_substitution(r"(query|bounding_box_test)/", ""),
    "no suffixes": make_substitution(r"\.jpg", ""),
}


@pytest.mark.parametrize("submission_format", FORMATS)
def test_evaluate_scores_all_csv_dialects_alike(tmp_path, case, dataset_args, submission_format):
    rows = build_submission_rows(case, submission_format)
    path = tmp_path / "method [1].csv"
    [expected] = run_evaluate(write_csv_rows(path, rows), *dataset_args)
    assert 0 < expected["mAP"] < 1
    for dialect, format_rows in DIALECTS.items():
        path.write_bytes(format_rows(rows).encode())
        assert run_evaluate(path, *dataset_args) == [expected], dialect


def test_evaluate_reads_matrix_with_empty_corner(tmp_path, case, dataset_args):
    rows = build_submission_rows(case, "matrix")
    path = tmp_path / "method.csv"
    expected = run_evaluate(write_csv_rows(path, rows), *dataset_args)
    rows[0][0] = ""
    assert run_evaluate(write_csv_rows(path, rows), *dataset_args) == expected


def test_evaluate_ignores_label_column_and_missing_junk_rows(tmp_path, case, dataset_args):
    rows = build_submission_rows(case, "embeddings")
    path = tmp_path / "method.csv"
    expected = run_evaluate(write_csv_rows(path, rows), *dataset_args)
    identity_column = ["pid", *(identity for _, _, identity, _ in build_label_rows(case)[1:])]
    rows = [[*row, cell] for row, cell in zip(rows, identity_column, strict=True) if "/-1_" not in row[0]]
    assert run_evaluate(write_csv_rows(path, rows), *dataset_args) == expected


def make_cell_setter(row, column, value):
    def set_cell(rows):
        rows[row][column] = value(rows) if callable(value) else value

    return set_cell


INVALID_SUBMISSIONS = [
    ("embeddings", make_cell_setter(3, 2, "nan"), "line 4: column 'f1' holds 'nan'"),
    ("distance", make_cell_setter(3, 2, "-inf"), "line 4: column 'distance' holds '-inf'"),
    ("matrix", make_cell_setter(2, 1, "n/a"), "line 3: .* holds 'n/a'"),
    ("embeddings", lambda rows: rows[5].pop(), "line 6: column 'f31' is empty"),
    ("embeddings", lambda rows: rows[5].append(1), "line 6 has 34 cells, and the header has 33"),
    (
        "embeddings",
        make_cell_setter(1, 0, "query/0004_c1s5_000101_09.jpg"),
        "line 2: .* Did you mean 'query/0004_c1s5_000101_00",
    ),
    ("embeddings", lambda rows: rows.append(rows[1]), r"occurs twice \(also at .*line 2\)"),
    ("embeddings", lambda rows: rows.pop(), r"lacks 1 of the \d+ gallery images"),
    ("embeddings", make_cell_setter(0, 1, "height"), "is the column 'height' part of the embedding"),
    ("embeddings", make_cell_setter(0, 1, lambda rows: rows[0][2]), "2 columns are named"),
    ("embeddings", make_cell_setter(4, 0, '"open'), "line 5: a quotation mark is not closed"),
    ("ranking", lambda rows: rows.pop(1), r"lacks 1 of the \d+ query images"),
    ("ranking", lambda rows: rows.append(rows[1]), "occurs twice"),
    ("columns", make_cell_setter(2, 3, lambda rows: rows[2][1].split("/")[1]), "line 3: .* is ranked twice"),
    ("columns", make_cell_setter(2, 3, ""), "line 3: column 'rank3' is empty, but later"),
    ("columns", make_cell_setter(2, 3, lambda rows: rows[2][0]), "line 3: .* is not a gallery image"),
    ("score", lambda rows: rows.insert(2, rows[1]), "line 3: .* is ranked twice"),
    ("score", make_cell_setter(0, 2, "value"), "pairs need a column named distance, score"),
    ("score", make_cell_setter(2, 2, '"1,234"'), "line 3: the comma in '1,234' .* decimals or thousands"),
    ("rank", make_cell_setter(2, 2, "1.002"), "line 3: 1.002 is not a rank"),
    ("matrix", make_cell_setter(0, 0, "who"), "no header"),
]


@pytest.mark.parametrize(("submission_format", "corrupt_rows", "expected_message"), INVALID_SUBMISSIONS)
def test_evaluate_rejects_invalid_csv_with_location(
    tmp_path, case, dataset_args, submission_format, corrupt_rows, expected_message
):
    rows = build_submission_rows(case, submission_format)
    corrupt_rows(rows)
    assert re.search(
        expected_message,
        run_evaluate_expecting_error(write_csv_rows(tmp_path / "method.csv", rows), *dataset_args),
    )


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.csv", "image,f0\na,1\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"image,f0\n", "no rows"),
        ("a.csv", b"query,1,2\n7,2,1\n", "may be ranks or gallery names"),
        ("a.npz", b"PK\x03\x04", "Write it with numpy.savez"),
        ("a.mat", b"MATLAB", "cannot read it as a MATLAB file"),
        ("a.parquet", b"PAR1", "is not a valid table"),
        ("a.pth", b"", "is a pickle"),
        ("a.xlsx", b"", "is a workbook"),
    ],
)
def test_evaluate_rejects_unreadable_file(tmp_path, dataset_args, name, content, expected_message):
    (tmp_path / name).write_bytes(content)
    assert expected_message in run_evaluate_expecting_error(tmp_path / name, *dataset_args)


def test_evaluate_rejects_invalid_npz_arrays(tmp_path, case, dataset_args):
    path = tmp_path / "method.npz"
    queries = case["q_name"]
    gallery = case["g_name"]
    values = np.ones((len(queries), len(gallery)))
    values_with_nan = values.copy()
    values_with_nan[2, -1] = np.nan
    for arrays, expected_message in (
        ({"query": queries, "gallery": gallery, "distance": values.T}, "Transpose it"),
        (
            {"query": queries, "gallery": gallery, "distance": values_with_nan},
            f"query[2]: the value for '{gallery[-1]}' is nan",
        ),
        ({"image": queries, "embedding": values_with_nan}, "embedding[2]"),
        ({"image": queries, "embedding": values[1:]}, "have shape"),
        ({"image": queries.astype(object), "embedding": values}, "Python objects"),
        ({"image": queries, "embedding": values, "format_version": 2}, "format version 2"),
        ({"features": values}, "has the arrays 'features', and lacks 'image'"),
    ):
        np.savez(path, **arrays)
        assert expected_message in run_evaluate_expecting_error(path, *dataset_args)


@pytest.mark.parametrize("submission_format", FORMATS)
def test_evaluate_scores_or_names_corrupted_csv(tmp_path, case, dataset_args, submission_format):
    rng = np.random.default_rng(0)
    content = format_csv(build_submission_rows(case, submission_format)).encode()
    for _ in range(25):
        corrupted = bytearray(content[: rng.choice([len(content), rng.integers(1, 900)])])
        for offset in rng.integers(min(len(corrupted), rng.choice([40, 5000])), size=2):
            corrupted[offset] = rng.choice(list(b',;"\n\r\0 .-\xff'))
        (tmp_path / "method.csv").write_bytes(corrupted)
        result = invoke_cli("evaluate", tmp_path / "method.csv", *dataset_args)
        assert result.exit_code == 0 or "method.csv" in result.stderr
