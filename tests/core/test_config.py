"""Config files and KEY=VALUE overrides."""

import numpy as np
import pytest

from casebench import CasebenchError
from casebench.core.config import convert_value, parse_assignments, read_config_file


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        ("1e-4", float, 1e-4),
        (".5", float, 0.5),
        (1, float, 1.0),
        (np.int64(3), int, 3),
        ("False", bool, False),
        ("None", float | None, None),
        ("none", str, "none"),
        ("64x128", tuple[int, int], (64, 128)),
        ("64, 128", tuple[int, int] | None, (64, 128)),
        ([64, 128], tuple[int, int], (64, 128)),
        ("", tuple[str, ...], ()),
    ],
)
def test_convert_value_returns_annotated_type(value, annotation, expected):
    actual = convert_value("key", value, annotation)
    assert actual == expected
    assert type(actual) is type(expected)


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (True, float),
        (1.5, int),
        ("nan", float),
        ("0,5", float),
        (None, float),
        (3, str),
        ("64", tuple[int, int]),
    ],
)
def test_convert_value_rejects_other_type(value, annotation):
    with pytest.raises(CasebenchError, match=r"^key is"):
        convert_value("key", value, annotation)


@pytest.mark.parametrize("seed", range(3))
def test_assignment_round_trips_any_float(seed):
    rng = np.random.default_rng(seed)
    for value in (rng.normal(size=20) * 10.0 ** rng.integers(-12, 12, 20)).tolist():
        assert convert_value("a_b", parse_assignments([f"A-B = {value!r}"])["a_b"], float) == value


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.toml", b"lr = 0.5"), ("a.TOML", b"\xef\xbb\xbf# title\r\nlr = 0.5\r\n"), ("a.json", b'{"lr": 0.5}')],
)
def test_read_config_file_reads_toml_and_json(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_config_file(tmp_path / name) == {"lr": 0.5}


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.json", b'{"lr": 1, "lr": 2}', "occurs twice"),
        ("a.json", b"[1]", "keys and values"),
        ("a.toml", b"lr: 1", "line 1"),
        ("a.toml", b"#" * 1_000_001, "larger than"),
        ("a.yaml", b"lr: 1", ".toml or .json"),
    ],
    ids=["repeated key", "array", "syntax", "size", "suffix"],
)
def test_read_config_file_rejects_invalid_file(tmp_path, name, content, expected_message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CasebenchError, match=expected_message):
        read_config_file(tmp_path / name)
