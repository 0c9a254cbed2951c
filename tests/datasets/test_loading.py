"""Directory layouts, and the `show` command."""

import os

import pytest
from helpers.scoring import create_empty_files, read_shared_list
from PIL import Image

from casebench import CasebenchError, load_dataset

# Each file's split, identity, camera and, where known, outfit.
PUBLISHED_LAYOUTS = {
    "Market-1501": {
        "query/1488_c1s6_023021_00.jpg.jpg": ("query", 1488, 1),
        "bounding_box_test/-1_c3s1_000401_03.jpg": ("gallery", -1, 3),
        "bounding_box_train/12345_c12s1_000451_03.JPG": ("train", 12345, 12),
    },
    "DukeMTMC-reID": {"query/0005_c2_f0046985.jpg": ("query", 5, 2)},
    "LTCC": {"test/000_3_c12_015855.png": ("gallery", 0, 12, 3)},
    "VC-Clothes": {"gallery/0001-02-03-04.jpg": ("gallery", 1, 2, 3)},
    "PRCC": {
        "rgb/val/092/C_cropped_rgb010.jpg": ("val", 92, 3, 2),
        "rgb/test/A/001/cropped_rgb010.jpg": ("gallery", 1, 1, 1),
        "rgb/test/B/001/cropped_rgb010.jpg": ("query", 1, 2, 1),
    },
}
LAYOUT_VARIANTS = {
    "short names": {
        "query/0001_c1_0.png": ("query", 1, 1),
        "bounding_box_test/0001_c2.png": ("gallery", 1, 2),
        "bounding_box_train/0002_c003_00016450_0.jpg": ("train", 2, 3),
    },
    "train and gallery directories": {
        "train/0002_c3s1_000001_00.jpg": ("train", 2, 3),
        "query/0001_c1s1_000001_00.jpg": ("query", 1, 1),
        "gallery/0001_c2s1_000001_00.jpg": ("gallery", 1, 2),
    },
    "subdirectories with labelled names": {
        "train/0/0002_c3s1_000001_00.jpg": ("train", 2, 3),
        "query/0001_c1s1_000001_00.jpg": ("query", 1, 1),
        "gallery/0001/0001_c2s1_000001_00.jpg": ("gallery", 1, 2),
        "gallery/-1/-1_c2s1_000001_00.jpg": ("gallery", -1, 2),
    },
    "subdirectories with outfits": {
        "query/001/001_1_c4_015855.png": ("query", 1, 4, 1),
        "gallery/001/001_2_c5_015855.png": ("gallery", 1, 5, 2),
    },
    "subdirectories with cameras": {
        "query/007/cam1_a.jpg": ("query", 7, 1),
        "test/7/frame9_c02.jpg": ("gallery", 7, 2),
    },
    "subdirectories with MARS names": {
        "query/0007/0007C1T0001F001.jpg": ("query", 7, 1),
        "gallery/0007/0007C2T0002F001.jfif": ("gallery", 7, 2),
    },
    "subdirectories alone": {
        "train/bo/1.jpg": ("train", "bo"),
        "query/Ann/1.jpg": ("query", "Ann"),
        "gallery/ann/1.jpg": ("gallery", "Ann"),
    },
}


def get_labels_by_path(dataset):
    return {path: tuple(labels) for path, *labels in dataset.images.rows()}


def write_layout(root, paths):
    """Create `paths`, with the metadata files that Windows and macOS add beside them."""
    extra_paths = [f"{path.rpartition('/')[0]}/{name}" for path in paths for name in ("Thumbs.db", "._1.jpg")]
    return create_empty_files(root, [*paths, *extra_paths])


@pytest.mark.parametrize("name", PUBLISHED_LAYOUTS)
def test_load_dataset_recognizes_published_layout(tmp_path, name):
    root = write_layout(tmp_path / "0007_c9_copy", PUBLISHED_LAYOUTS[name])
    for path in (root, tmp_path):
        dataset = load_dataset(path)
        assert (dataset.name, dataset.paper_name, dataset.root) == (name, name, root)
        assert get_labels_by_path(dataset) == PUBLISHED_LAYOUTS[name]


@pytest.mark.parametrize("name", LAYOUT_VARIANTS)
def test_load_dataset_reads_layout_variant(tmp_path, name):
    dataset = load_dataset(write_layout(tmp_path, LAYOUT_VARIANTS[name]))
    assert get_labels_by_path(dataset) == LAYOUT_VARIANTS[name]


def test_load_dataset_prefers_published_directory_to_its_alias(tmp_path):
    expected = PUBLISHED_LAYOUTS["Market-1501"]
    create_empty_files(tmp_path, [*expected, "gallery/0001_c2s1_000001_00.jpg"])
    assert get_labels_by_path(load_dataset(tmp_path)) == expected


def test_load_dataset_accepts_possible_camera_in_names_if_cameras_are_not_required(tmp_path):
    create_empty_files(tmp_path, ["query/1/view1.jpg", "gallery/1/view2.jpg"])
    assert load_dataset(tmp_path, require_camera_column=False).labels == ("identity",)


def test_load_dataset_returns_dataset_argument_unchanged(tmp_path):
    dataset = load_dataset(create_empty_files(tmp_path, PUBLISHED_LAYOUTS["LTCC"]))
    assert load_dataset(dataset) is dataset


@pytest.mark.parametrize(
    ("paths", "expected_message"),
    [
        ([], "not a dataset"),
        (["query/1/camA_1.jpg", "gallery/1/camB_1.jpg"], "may hold a camera"),
        (["query/1/view1.jpg", "gallery/1/view2.jpg"], "may hold a camera"),
        (["query/c1/7_1.jpg", "gallery/c2/7_1.jpg"], "not in a subdirectory for its identity"),
        (["query/1_c1_0.jpg", "gallery/1_c2_0.GIF"], "unsupported image format"),
        (["query/a.jpg", "gallery/b.jpg"], "not a dataset"),
        (["a/test/000_3_c1_1.png", "b/gallery/0001-02-03-04.jpg"], "several datasets"),
        (["test/000_3_c1_1.png", "test/copy.png"], r"'test/copy\.png' is not named like"),
        (["query/1_c1.jpg", "gallery/1_c2.jpg", "test/1_c3.jpg"], "both gallery/ and test/"),
        (["query/ann/1_c1.jpg", "gallery/bo/1_c2.jpg"], "does not correspond"),
        (["query/1/1_c1.jpg", "gallery/1/2_c2.jpg"], "does not correspond"),
        (["query/1_c1.jpg", "query/old/2_c1.jpg", "gallery/1_c2.jpg"], "does not correspond"),
        (["query/ann/a.jpg", "gallery/b.jpg"], "not in a subdirectory for its identity"),
        (["query/ann/door/a.jpg", "gallery/ann/hall/b.jpg"], "not in a subdirectory for its identity"),
        (["query/cam1/a.jpg", "gallery/cam1/b.jpg"], "not in a subdirectory for its identity"),
        (["query/ann/c1_a.jpg", "gallery/ann/b.jpg"], "has a camera in its name"),
        (["Market-1501.zip"], "is an archive. Unpack it"),
    ],
)
def test_load_dataset_rejects_ambiguous_directory(tmp_path, paths, expected_message):
    with pytest.raises(CasebenchError, match=expected_message):
        load_dataset(create_empty_files(tmp_path, paths))


@pytest.mark.parametrize("name", ["market.zip", "market.tar.gz", "market.7z"])
def test_load_dataset_rejects_archive(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04\xff\xfe")
    with pytest.raises(CasebenchError, match=r"is an archive\. Unpack it"):
        load_dataset(tmp_path / name)


def test_load_dataset_counts_real_duke_and_msmt17_lists(tmp_path):
    for split in ("query", "gallery"):
        create_empty_files(tmp_path / "duke", read_shared_list(f"dukemtmc_{split}.txt").decode().split())
        (tmp_path / f"list_{split}.txt").write_bytes(read_shared_list(f"msmt17_list_{split}.txt"))
    assert load_dataset(tmp_path / "duke").count_splits().rows() == [
        ("query", 2228, 0, 702, 8),
        ("gallery", 17661, 0, 1110, 8),
    ]
    assert load_dataset(tmp_path).count_splits().rows() == [
        ("query", 11659, 0, 3060, 15),
        ("gallery", 82161, 0, 3060, 15),
    ]


@pytest.mark.skipif("CASEBENCH_MARKET" not in os.environ, reason="set CASEBENCH_MARKET to Market-1501's root")
def test_load_dataset_counts_real_market():
    dataset = load_dataset(os.environ["CASEBENCH_MARKET"])
    assert dataset.count_splits().select("images", "junk").rows() == [(12936, 0), (3368, 0), (19732, 3819)]
    assert dataset.fingerprint == "9bcefe6c8af2"


@pytest.fixture
def csv_path(run_cli, tmp_path):
    """A CSV dataset in the working directory, with one red and one blue identity."""
    for name, colour in {"a": "red", "b": "red", "c": "blue"}.items():
        Image.new("RGB", (8, 16), colour).save(tmp_path / f"{name}.png")
    path = tmp_path / "labels.csv"
    path.write_text("path,split,identity\na.png,query,1\nb.png,gallery,1\nc.png,gallery,2\n")
    return path


def test_content_digest_changes_when_two_images_are_swapped(csv_path, tmp_path):
    dataset = load_dataset(csv_path)
    digest = dataset.compute_content_digest()
    assert dataset.compute_content_digest(dataset.images.reverse()) == digest
    for old_name, new_name in [("a.png", "swap"), ("c.png", "a.png"), ("swap", "c.png")]:
        (tmp_path / old_name).rename(tmp_path / new_name)
    assert dataset.compute_content_digest() != digest


def test_show_prints_counts_and_writes_one_identity_per_row(run_cli, csv_path):
    assert "gallery 2 2" in " ".join(run_cli("show", csv_path, "--out", "s.png").stdout.split())
    with Image.open("s.png") as sheet:
        colours = [sheet.getpixel(position) for position in ((200, 99), (9, 300), (200, 300))]
    assert colours == [(255, 0, 0), (0, 0, 255), (255, 255, 255)]


def test_show_skips_sheet_without_images(run_cli, csv_path, tmp_path):
    for path in tmp_path.glob("*.png"):
        path.unlink()
    assert "No contact sheet" in run_cli("show", csv_path).stdout


def test_show_keeps_existing_sheet(run_cli, csv_path, tmp_path):
    (tmp_path / "sheet.jpg").write_text("user data")
    assert run_cli("show", csv_path, "--out", "sheet.jpg").exit_code == 1
    assert "sheet-2.jpg" in run_cli("show", csv_path).stdout
    assert (tmp_path / "sheet.jpg").read_text() == "user data"


def test_show_with_force_keeps_dataset_image(run_cli, csv_path, tmp_path):
    content = (tmp_path / "a.png").read_bytes()
    assert "overlaps the input" in run_cli("show", csv_path, "--out", "a.png", "--force").stderr
    assert (tmp_path / "a.png").read_bytes() == content
