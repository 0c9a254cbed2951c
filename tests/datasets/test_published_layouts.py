"""The published datasets' readers and protocols, on stand-in trees."""

import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from helpers import stand_in_datasets as stand_ins
from helpers.scoring import create_empty_files, invoke_cli, run_evaluate
from PIL import Image
from scipy.io import savemat

import casebench
from casebench import CasebenchError, load_dataset
from casebench.datasets.hold_out import select_training_rows
from casebench.datasets.published import PUBLISHED_DATASETS

# The writer, the name of the root, and the path within it that selects the dataset.
STAND_INS = {
    "Celeb-reID": (stand_ins.write_celeb_reid, "root", ""),
    "NKUP": (stand_ins.write_nkup, "root", ""),
    "LaST": (stand_ins.write_last, "root", ""),
    "DeepChange": (stand_ins.write_deepchange, "root", ""),
    "CHIRLA long_term": (stand_ins.write_chirla, "long_term", ""),
    "CUHK03-NP detected": (stand_ins.write_cuhk03, "images_detected", ""),
    "RegDB trial 2": (stand_ins.write_regdb, "root", "idx/train_thermal_2.txt"),
    "LLCM": (stand_ins.write_llcm, "root", ""),
    "CCVID": (stand_ins.write_ccvid, "root", ""),
    "MEVID": (stand_ins.write_mevid, "root", ""),
    "MARS": (stand_ins.write_mars, "root", ""),
}
# Rank-1, rank-5 and mAP from the reference loaders and scorers that docs/protocols.md lists.
REFERENCE_SCORES = {
    "Celeb-reID": {"standard": (0.282609, 0.76087, 0.374103)},
    "NKUP": {"market": (0.369565, 0.673913, 0.367924)},
    "LaST": {"standard": (0.369565, 0.826087, 0.375822)},
    "DeepChange": {"cross-tracklet": (0.23913, 0.695652, 0.347669)},
    "CHIRLA long_term": {"standard": (0.363095, 0.708333, 0.438067)},
    "CUHK03-NP detected": {"market": (0.195652, 0.586957, 0.297716)},
    "RegDB trial 2": {
        "visible-to-thermal": (0.633333, 1.0, 0.658214),
        "thermal-to-visible": (0.7, 0.966667, 0.63656),
    },
    "LLCM": {
        "infrared-to-visible": (0.344348, 0.766957, 0.406015),
        "visible-to-infrared": (0.342391, 0.788587, 0.401815),
        "sampled-infrared-to-visible": (0.427536, 0.827536, 0.34072),
    },
    "CCVID": {
        "general": (0.76087, 0.913043, 0.586357),
        "same-clothes": (0.652174, 0.847826, 0.559567),
        "clothes-changing": (0.608696, 0.76087, 0.556358),
    },
    "MEVID": {
        "general": (0.717391, 0.956522, 0.569617),
        "same-clothes": (0.543478, 0.934783, 0.545748),
        "clothes-changing": (0.347826, 0.695652, 0.449177),
    },
    "MARS": {"market": (0.717391, 0.956522, 0.587141)},
}


@pytest.fixture(scope="module")
def load_stand_in(tmp_path_factory):
    """A function that returns the named dataset, and a submission for it."""

    @cache
    def load_stand_in(name):
        write_tree, root_name, selector = STAND_INS[name]
        root = tmp_path_factory.mktemp("stand-in") / root_name
        embeddings = stand_ins.sample_embeddings(write_tree(root))
        submission_path = root.parent / "submission.npz"
        casebench.write_embeddings(submission_path, embeddings, list(embeddings.values()), "cosine")
        return load_dataset(root / selector), submission_path

    return load_stand_in


@pytest.mark.parametrize("name", STAND_INS)
def test_default_protocols_equal_reference_scorer(load_stand_in, name):
    dataset, submission_path = load_stand_in(name)
    assert dataset.name == name
    results = {result.protocol: result for result in casebench.evaluate(submission_path, dataset)}
    for protocol, expected in REFERENCE_SCORES[name].items():
        result = results[protocol]
        assert (result.rank1, result.rank5, result.mAP) == pytest.approx(expected, abs=1e-6)
        assert result.cmc[4] == pytest.approx(result.rank5)


@pytest.mark.parametrize("name", STAND_INS)
def test_training_rows_name_existing_files(load_stand_in, name):
    dataset, _ = load_stand_in(name)
    rows = select_training_rows(dataset)
    assert rows["identity"].n_unique() >= 3
    assert not rows.null_count().sum_horizontal().item()
    assert all((dataset.root / path).is_file() for path in rows["path"])


@pytest.mark.parametrize("name", ["RegDB trial 2", "LLCM"])
def test_infrared_cameras_select_infrared_images(load_stand_in, name):
    dataset, _ = load_stand_in(name)
    is_infrared = dataset.images["camera"].is_in(dataset.infrared_cameras)
    assert is_infrared.equals(dataset.images["path"].str.contains("Thermal|nir"))


def test_mars_queries_in_gallery_equals_evaluation_kit(load_stand_in):
    dataset, submission_path = load_stand_in("MARS")
    [result] = casebench.evaluate(submission_path, dataset, protocol="queries-in-gallery", ap="trapezoid")
    assert (result.rank1, result.rank5, result.mAP) == pytest.approx((0.729167, 0.979167, 0.587888), abs=1e-6)


def test_chirla_interval_and_comparison_weight_subsets_equally(load_stand_in, tmp_path):
    dataset, submission_path = load_stand_in("CHIRLA long_term")
    names = dataset.images["path"]
    casebench.write_embeddings(
        tmp_path / "random.npz", names, np.random.default_rng(0).random((len(names), 4))
    )
    result, baseline = casebench.evaluate([submission_path, tmp_path / "random.npz"], dataset)
    assert casebench.compare(result, baseline)[1].difference == pytest.approx(result.mAP - baseline.mAP)
    assert result.intervals["mAP"][0] < result.mAP < result.intervals["mAP"][1]


@pytest.mark.parametrize(("abbreviation", "protocol"), [("CC", "clothes-changing"), ("sc", "same-clothes")])
def test_evaluate_accepts_abbreviated_clothes_protocol(load_stand_in, abbreviation, protocol):
    dataset, submission_path = load_stand_in("CCVID")
    [result] = run_evaluate(submission_path, "--dataset", dataset.root, "--protocol", abbreviation)
    assert result["protocol"] == protocol


def test_evaluate_rejects_generic_protocol_on_dataset_with_own_junk_rule(load_stand_in):
    dataset, submission_path = load_stand_in("DeepChange")
    with pytest.raises(CasebenchError, match=r"Choose from: cross-tracklet\."):
        casebench.evaluate(submission_path, dataset, protocol="market")


@pytest.mark.parametrize(
    ("name", "selector", "expected_name"),
    [
        ("LaST", "val", "LaST validation"),
        ("LaST", "test", "LaST"),
        ("DeepChange", "val-set-gallery-bbox.txt", "DeepChange validation"),
        ("RegDB trial 2", "idx/test_thermal_1.txt", "RegDB trial 1"),
    ],
)
def test_path_selects_benchmark_and_location_reloads_it(load_stand_in, name, selector, expected_name):
    dataset = load_dataset(load_stand_in(name)[0].root / selector)
    assert dataset.name == expected_name
    assert load_dataset(dataset.location).images.equals(dataset.images)


@pytest.mark.parametrize(
    ("layout", "directories", "name_format"),
    [
        ("celeb-reid-light", ("query", "gallery"), "{}_1_0.jpg"),
        ("occluded-duke", ("query", "bounding_box_test"), "{}_c1_f0000001.jpg"),
        ("cuhk03-labeled", ("query", "bounding_box_test"), "{}_c1_1.png"),
    ],
)
def test_counts_distinguish_datasets_with_equal_names(
    tmp_path, monkeypatch, layout, directories, name_format
):
    published = replace(PUBLISHED_DATASETS[layout], size=(2, 2))
    monkeypatch.setitem(PUBLISHED_DATASETS, layout, published)
    paths = [
        f"{directory}/{name_format.format(identity)}" for directory in directories for identity in (1, 2)
    ]
    assert load_dataset(create_empty_files(tmp_path, paths)).name == published.name
    (tmp_path / paths[0]).unlink()
    assert load_dataset(tmp_path).name != published.name


@pytest.mark.parametrize(
    ("paths", "expected_message"),
    [
        (["query/1_02_0.jpg", "gallery/1_03_0.jpg", "gallery/1_03_1.jpg"], "may be a camera"),
        (["idx/test_visible_1.txt", "idx/test_visible_2.txt"], "Pass one trial's list"),
        (["idx/test_visible_1.txt"], r"test_visible_1\.txt is missing or empty"),
        (["benchmark/reid/long_term/test/a.png"], "Pass one scenario's directory"),
        (["test_vis/cam1/0001/a.jpg", "test_nir/cam1/0001/a.jpg"], r"test_id\.txt is missing"),
    ],
)
def test_load_dataset_rejects_ambiguous_or_incomplete_layout(tmp_path, paths, expected_message):
    with pytest.raises(CasebenchError, match=expected_message):
        load_dataset(create_empty_files(tmp_path, paths))


@pytest.mark.parametrize(
    ("name", "list_name", "old_text", "new_text", "expected_message"),
    [
        ("CCVID", "query.txt", "\t011", " ann", r"query\.txt, line 1: 'session1/011_01 ann"),
        ("CCVID", "query.txt", "011_01", "011_99", "011_99 has no frames"),
        ("MEVID", "test_name.txt", "0011O001C001T001F00000.jpg\n", "", "names do not match"),
        ("MEVID", "query_IDX.txt", "0.0", "999.0", "999 is not the number"),
        ("MEVID", "query_IDX.txt", "0.0", "0.5", "only integers"),
    ],
)
def test_load_dataset_rejects_edited_list(tmp_path, name, list_name, old_text, new_text, expected_message):
    STAND_INS[name][0](tmp_path)
    path = tmp_path / list_name
    path.write_text(path.read_text().replace(old_text, new_text, 1))
    with pytest.raises(CasebenchError, match=expected_message):
        load_dataset(tmp_path)


def test_load_dataset_rejects_mars_table_of_wrong_shape(tmp_path):
    (tmp_path / "info").mkdir()
    savemat(tmp_path / "info/tracks_test_info.mat", {"track_test_info": np.ones((4, 3))})
    with pytest.raises(CasebenchError, match="'track_test_info' with 4 column"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("name", ["DeepChange", "LLCM", "CCVID", "MEVID"])
def test_lists_saved_on_windows_and_without_training_give_same_fingerprint(load_stand_in, tmp_path, name):
    dataset, _ = load_stand_in(name)
    root = shutil.copytree(dataset.root, tmp_path / "copy")
    for path in root.rglob("*.txt"):
        text = path.read_text().replace("/", "\\").replace("\n", " \r\n\r\n")
        path.write_text(text, encoding="utf-8-sig")
        if "train" in path.name:
            path.unlink()
    assert load_dataset(root).fingerprint == dataset.fingerprint


def test_show_writes_no_sheet_of_deepchange_or_csv_of_its_images(load_stand_in, tmp_path):
    dataset, _ = load_stand_in("DeepChange")
    image_path = dataset.root / dataset.queries["path"][0]
    Image.new("RGB", (8, 16)).save(image_path)
    (tmp_path / "subset.csv").write_text(f"path,split,identity\n{image_path.as_posix()},query,1\n")
    for path in (dataset.root, tmp_path / "subset.csv"):
        assert "forbid showing faces" in invoke_cli("show", path, "--out", tmp_path / "sheet.jpg").stdout
    assert not (tmp_path / "sheet.jpg").exists()


def test_only_creative_commons_datasets_allow_redistribution(load_stand_in):
    names = [name for name in STAND_INS if load_stand_in(name)[0].redistribution != "forbidden"]
    assert names == ["CHIRLA long_term", "MEVID"]
