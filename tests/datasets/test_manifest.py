"""A user's own dataset, as a CSV."""

import polars as pl
import pytest
from helpers.scoring import create_empty_files

from casebench import CasebenchError, load_dataset
from casebench.datasets.manifest import normalize_labels

ROWS = "a.jpg,query,7,1,3\nb.jpg,gallery,7,2,4\n"
SPLIT_BY_IMAGE = "path,split,identity\na.jpg,train,1\nb.jpg,query,1\nc.jpg,gallery,1\n"


@pytest.fixture
def load_csv(tmp_path):
    def load(content, **options):
        (tmp_path / "labels.csv").write_text(content, encoding="utf-8")
        return load_dataset(tmp_path / "labels.csv", **options)

    return load


def test_csv_saved_by_spreadsheet_keeps_fingerprint(load_csv):
    clean = load_csv("path,split,identity,camera,tilt\nq/a.jpg,query,7,door,0.5\ng/b.jpg,gallery,7,hall,2\n")
    assert clean.images.rows() == [("q/a.jpg", "query", 7, "door", 0.5), ("g/b.jpg", "gallery", 7, "hall", 2)]
    content = "\ufeffLabels\n\n;File;Split;PID;Cam ID\n"
    content += "0;.\\g\\b.jpg;Gallery;007;hall\n;;;;\n1;q\\a.jpg; PROBE;7,0;door\n"
    assert load_csv(content).fingerprint == clean.fingerprint
    assert load_csv(content.replace("007", "008")).fingerprint != clean.fingerprint


@pytest.mark.parametrize(
    "header",
    [
        "img_path,split,pid,camid,cloth_id",
        "ImagePath,Subset,PersonID,CameraNo,ClothesID",
        "img,set,label,cam_idx,clothing",
        "name,partition,id,camera_name,outfit_label",
    ],
)
def test_csv_column_aliases_are_read(load_csv, header):
    expected = load_csv(f"path,split,identity,camera,outfit\n{ROWS}").images
    assert load_csv(f"{header}\n{ROWS}").images.equals(expected)


def test_csv_specific_alias_takes_precedence_over_generic_one(load_csv):
    assert load_csv(f"path,split,id,pid,camera\n{ROWS}").images["identity"].to_list() == [1, 2]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("path,identity\na,1", "'path', 'identity'. Missing: split"),
        ("path,split,id,label\na,query,1,2", "'id', 'label' could be the identity"),
        ("path,split,identity\na,test,1", "line 2: 'test' is not a split"),
        ("path,split,identity\na,query,1\n\na,query,2", "line 4: 'a' is listed twice"),
        ("path,split,identity,camera\na,query,1,1\nb,gallery,1", "line 3: column 'camera' is empty"),
        ("path,split,identity\na,query,1\nb,gallery,#N/A", "line 3: '#N/A' is not a valid label"),
        (
            "path,split,identity\nq,query,1x\n" + "".join(f"{index},gallery,1\n" for index in range(3)),
            "line 2: '1x' is not a valid label",
        ),
        ("path,split,identity\na,train,1.23E+11", "line 2: .* is not a valid label"),
        ("path,split,identity\na,query,1.23E+11", r"line 2: '1.23E\+11' is not a valid label"),
        ("path,split,identity,view\na,query,1,1", "unknown columns 'view'.*--no-cameras"),
        ("path,split,identity,camera,garment\na,query,1,1,1", "no outfit column, but has 'garment'"),
        ("path,split,identity,camera,suit_id\na,query,1,1,1", "no outfit column, but has 'suit_id'"),
        (",path,split,identity\n1,a,query,1\n1,b,query,2", "no camera column.*unknown columns ''"),
        ("path,split,identity,camera\na,query,1,c1\nb,gallery,1,1", "'1' and 'c1' may be one camera"),
        ("path,split,identity,camera\na,query,1,cam_1\nb,gallery,1,cam1", "may be one camera"),
        ("path,split,identity,camera\na,query,1,c01_a\nb,gallery,1,c1_a", "may be one camera"),
        (SPLIT_BY_IMAGE, "identity 1 is in both the training and the test splits"),
        ("path,split,identity\na,train,1\na,query,2", "'a' is both a training and a test image"),
    ],
)
def test_invalid_csv_is_rejected(load_csv, content, expected_message):
    with pytest.raises(CasebenchError, match=expected_message):
        load_csv(content)


def test_csv_with_unknown_column_loads_once_cameras_are_ruled_out(load_csv):
    assert load_csv("path,split,identity,view,camera\na,query,1,1,").labels == ("identity",)
    assert load_csv("path,split,identity,view\na,query,1,1", require_camera_column=False).labels == (
        "identity",
    )


def test_csv_empty_camera_column_does_not_hide_filled_alias(load_csv):
    dataset = load_csv("path,split,identity,camera,camid\na,query,1,,3\nb,gallery,1,,4")
    assert dataset.images["camera"].to_list() == [3, 4]


def test_csv_row_numbers_that_restart_in_each_split_are_not_cameras(load_csv):
    assert load_csv(",path,split,identity\n0,a,query,1\n0,b,gallery,1").labels == ("identity",)


def test_csv_cameras_with_one_number_and_different_names_are_distinct(load_csv):
    dataset = load_csv("path,split,identity,camera\na,query,1,ir1\nb,gallery,1,rgb1\nc,gallery,1,rgb10")
    assert dataset.images["camera"].n_unique() == 3


@pytest.mark.parametrize("placeholder", ["", "NaN", "NA", "#N/A"])
def test_csv_placeholder_in_training_row_is_a_missing_label(load_csv, placeholder):
    dataset = load_csv(f"path,split,identity\na,train,{placeholder}\nb,train,2\nc,query,1")
    assert dataset.images["identity"].to_list() == [None, 2, 1]


def test_csv_labels_that_differ_in_case_or_padding_are_one_label(load_csv):
    dataset = load_csv("path,split,identity,camera,outfit\na,query,Ann,C01,coat\nb,gallery, ANN ,c1,Coat\n")
    assert [dataset.images[label].n_unique() for label in dataset.labels] == [1, 1, 1]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["007", "7.0", "7E+00", "-1.000e+00", "1.20e+01", None], [7, 7, 7, -1, 12, None]),
        (["007", "7", "ann", "-01", "-1", None], ["7", "7", "ann", "-1", "-1", None]),
        (["Main  Door", "main door", "p000", "p0"], ["main door", "main door", "p0", "p0"]),
        (["01a2", "1a02", "1.01", "1.1", "p10", "p1"], ["01a2", "1a02", "1.01", "1.1", "p10", "p1"]),
    ],
)
def test_normalize_labels_merges_only_equivalent_spellings(labels, expected):
    assert normalize_labels(pl.Series(labels)).to_list() == expected


def test_declaration_permits_restarted_numbering_in_its_own_csv(load_csv, tmp_path):
    (tmp_path / "other.casebench.toml").write_text("restarts_identities = true")
    with pytest.raises(CasebenchError, match=r"labels\.casebench\.toml"):
        load_csv(SPLIT_BY_IMAGE)
    (tmp_path / "labels.casebench.toml").write_text("restarts_identities = true")
    assert load_csv(SPLIT_BY_IMAGE).restarts_identities


def test_declaration_permits_restarted_numbering_in_directory(tmp_path):
    create_empty_files(tmp_path, ["train/0001_c1_0.jpg", "query/0001_c1_0.jpg", "gallery/0001_c2_0.jpg"])
    with pytest.raises(CasebenchError, match="not by image"):
        load_dataset(tmp_path)
    (tmp_path / "casebench.toml").write_text("restarts_identities = true")
    assert load_dataset(tmp_path).restarts_identities


@pytest.mark.parametrize("content", ["restarts_identities = 'false'", "restart_identities = true", "{", ""])
def test_invalid_declaration_is_rejected(load_csv, tmp_path, content):
    (tmp_path / "labels.casebench.toml").write_text(content)
    with pytest.raises(CasebenchError, match="Each line should be"):
        load_csv(SPLIT_BY_IMAGE)


def test_msmt17_restarts_numbering_without_declaration(tmp_path):
    for split in ("train", "query"):
        (tmp_path / f"list_{split}.txt").write_text("0000/0000_009_01_0303morning_0019_2.jpg 0\n")
    assert load_dataset(tmp_path).restarts_identities
