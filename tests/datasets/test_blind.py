"""A blind test scores as its source does, and its public directory reveals no labels."""

import io
import json
import shutil

import numpy as np
import polars as pl
import pytest
from helpers.scoring import get_image_names, load_golden_case, write_csv_rows
from PIL import ExifTags, Image, PngImagePlugin
from scipy.io import savemat

import casebench
from casebench.datasets.blind import reader
from casebench.datasets.blind.export import export_blind
from casebench.datasets.blind.strip_metadata import strip_image_metadata
from casebench.datasets.images import read_image
from casebench.report.scorecards import scorecards
from casebench.training.split import build_training_split

SECRET = "person-0007"
SYSU_PATHS = [
    f"cam{camera}/{identity:04}/{index:04}.jpg"
    for identity in (1, 2, 3)
    for camera in range(1, 7)
    for index in range(1, 5)
]


def write_images(root, names):
    rng = np.random.default_rng(0)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(root / name)
    return root


def write_source(root, layout):
    if layout.startswith("sysu"):
        (write_images(root, SYSU_PATHS) / "exp").mkdir()
        (root / "exp/test_id.txt").write_text("1,2,3")
        if layout == "sysu-official":
            rng = np.random.default_rng(0)
            cells = np.empty(6, object)
            for camera in range(6):
                cells[camera] = np.empty(3, object)
                for identity in range(3):
                    cells[camera][identity] = rng.random((10, 4)).argsort() + 1
            savemat(root / "exp/rand_perm_cam.mat", {"rand_perm_cam": cells})
        return root
    if layout == "csv":  # no cameras, names as labels, two formats, and files that are in both splits
        rows = [
            [f"{index}.{'png' if index % 3 else 'jpg'}", "gallery", ["ann", "bo", "cy"][index % 3]]
            for index in range(12)
        ]
        write_images(root, [row[0] for row in rows])
        queries = [[path, "query", identity] for path, _, identity in rows[:5]]
        return write_csv_rows(root / "labels.csv", [["path", "split", "identity"], *rows, *queries])
    return write_images(root, get_image_names(load_golden_case(layout)))


def write_submission(dataset, path):
    """Embed by the pixels alone, as a participant must."""
    dataset = casebench.load_dataset(dataset)
    names = dataset.images["path"].unique()
    casebench.write_embeddings(path, names, [read_image(dataset.root / name).ravel() / 7 for name in names])
    return path


@pytest.mark.parametrize("layout", ["market", "prcc", "ltcc", "sysu", "sysu-official", "csv"])
def test_key_gives_source_scores(tmp_path, layout):
    source = write_source(tmp_path / "source", layout)
    export = export_blind(source, tmp_path / "public")
    expected = casebench.evaluate(write_submission(source, tmp_path / "a.npz"), source)
    actual_scorecards = scorecards(write_submission(export.folder, tmp_path / "a.npz"), export.key)
    assert [scorecard.result.to_dict() | {"edition": None} for scorecard in actual_scorecards] == [
        result.to_dict() | {"edition": None} for result in expected
    ]
    assert len(actual_scorecards) == {"prcc": 4, "ltcc": 3, "sysu": 2, "sysu-official": 4}.get(layout, 1)
    assert all(scorecard.result.edition.endswith("blind") for scorecard in actual_scorecards)
    assert not any(scorecard.galleries for scorecard in actual_scorecards)
    assert len({path.suffix for path in export.folder.glob("*/*")}) == 1


@pytest.fixture
def source_directory(tmp_path):
    paths = [
        f"{directory}/{identity:04}_c{camera}s1_{index:06}_00.jpg"
        for directory, camera in {"query": 1, "bounding_box_test": 2}.items()
        for identity in range(1, 9)
        for index in range(6)
    ]
    return write_images(tmp_path / "secret-set", paths)


def test_public_directory_reveals_no_labels(source_directory, tmp_path):
    export, second_export = (export_blind(source_directory, tmp_path / name) for name in ("public", "again"))
    keys = [casebench.load_dataset(result.key) for result in (export, second_export)]
    assert not set(keys[0].images["path"]) & set(keys[1].images["path"])
    orders = [key.images.sort("path")["source_path"].to_list() for key in keys]
    assert orders[0] != orders[1]

    files = [path for path in export.folder.rglob("*") if path.is_file()]
    content = b"".join(path.read_bytes() + path.name.encode() for path in files)
    for secret in ("_c1s1", "secret-set", "identity", keys[0].fingerprint, export.key.name):
        assert secret.encode() not in content
    timestamps = [path.stat().st_mtime_ns for path in sorted(export.folder.glob("*/*.jpg"))]
    assert timestamps == sorted(timestamps)
    listed_paths = casebench.load_dataset(export.folder).images["path"].to_list()
    assert listed_paths == sorted(listed_paths)
    assert listed_paths == pl.read_csv(export.folder / "images.csv")["path"].to_list()


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"format": "PNG"}]
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_strip_image_metadata_keeps_pixels(tmp_path, mode, options, orientation):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 32, 3), dtype=np.uint8))
    exif = Image.Exif()
    text = PngImagePlugin.PngInfo()
    content = io.BytesIO()
    exif.update({ExifTags.Base.ImageDescription: SECRET, ExifTags.Base.Orientation: orientation})
    text.add_text("Title", SECRET)
    metadata = {"exif": exif, "comment": SECRET, "icc_profile": SECRET.encode(), "pnginfo": text}
    image.convert("RGBA" if "format" in options and mode == "CMYK" else mode).save(
        content, **{"format": "JPEG"} | metadata | options
    )
    (tmp_path / "a.jpg").write_bytes(content.getvalue() + SECRET.encode())
    stripped = strip_image_metadata(tmp_path / "a.jpg", keep_jpeg=True)
    (tmp_path / "b.jpg").write_bytes(stripped)
    assert SECRET.encode() not in stripped
    assert stripped[:2] == content.getvalue()[:2]
    assert np.array_equal(read_image(tmp_path / "a.jpg"), read_image(tmp_path / "b.jpg"))


def test_participant_can_embed_but_not_score(run_cli, source_directory, tmp_path):
    assert "can be looked up" in run_cli("export-blind", "--dataset", source_directory).stderr
    assert run_cli("embed", "histogram", "--dataset", "blind-test", "--out", "a.npz").exit_code == 0
    assert run_cli("evaluate", "--template", "b.csv", "--dataset", "blind-test").exit_code == 0
    for args in (
        ["evaluate", "a.npz", "--dataset", "blind-test"],
        ["evaluate", "a.npz", "--dataset", "blind-test/images.csv"],
        ["show", "blind-test"],
    ):
        result = run_cli(*args)
        assert result.exit_code == 1
        assert "is a blind test" in result.stderr

    casebench.embed("histogram", source_directory, "labelled.npz")
    expected = casebench.evaluate("labelled.npz", source_directory)[0].scores
    assert (
        "names of its own" in run_cli("evaluate", "labelled.npz", "--dataset", "blind-test-key.json").stderr
    )
    for directory in (source_directory, tmp_path / "blind-test"):  # the key alone is enough
        shutil.rmtree(directory)
    assert casebench.evaluate(["a.npz", "b.csv"], "blind-test-key.json")[0].scores == expected


def test_training_split_rejects_public_directory(source_directory, tmp_path):
    with pytest.raises(casebench.CasebenchError, match="is a blind test"):
        build_training_split(
            casebench.load_dataset(export_blind(source_directory, tmp_path / "public").folder)
        )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_export_blind_keeps_alpha_and_erases_masked_pixels(tmp_path, mode):
    image = Image.fromarray(np.array([[[200, 200, 200, 0], [90, 90, 90, 255]]], np.uint8)).convert(mode)
    for path in ("query/1_c1.png", "gallery/1_c2.png"):
        (tmp_path / "source" / path).parent.mkdir(parents=True)
        image.save(tmp_path / "source" / path)
    export = export_blind(tmp_path / "source", tmp_path / "public")
    with Image.open(next(export.folder.glob("query/*"))) as exported_image:
        assert np.asarray(exported_image).tolist() == [[[0, 0, 0, 0], [90, 90, 90, 255]]]


def test_export_blind_keeps_source_images_in_unfinished_export(tmp_path):
    output_directory = write_images(tmp_path / "public", ["query/a.png", "gallery/b.png"])
    (output_directory / "blind.json").write_text('{"format_version": 1, "finished": false}')
    (tmp_path / "labels.csv").write_text(
        "path,split,identity\npublic/query/a.png,query,1\npublic/gallery/b.png,gallery,1\n"
    )
    with pytest.raises(casebench.CasebenchError, match="overlaps the input"):
        export_blind(tmp_path / "labels.csv", output_directory)
    assert (output_directory / "query/a.png").exists()


def test_export_blind_rejects_unsafe_outputs(run_cli, source_directory, tmp_path):
    key = export_blind(source_directory, "first").key.read_bytes()
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    for args, expected_message in [
        (["--out", "first", "--key", "b.json"], "already contains"),
        (["--out", source_directory], "overlaps the input"),
        (["--out", source_directory / "query/new"], "overlaps the input"),
        (["--key", "first-key.json"], "never replaced"),
        (["--key", "blind-test/query/key.json"], "public directory"),
        (["--out", "empty", "--key", "link/key.json"], "public directory"),
        (["--key", "key.csv"], ".json"),
        (["--key", "absent/key.json"], "does not exist"),
    ]:
        result = run_cli("export-blind", "--dataset", source_directory, *args)
        assert result.exit_code == 1
        assert expected_message in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {
        "first",
        "first-key.json",
        "empty",
        "link",
        source_directory.name,
    }
    assert (tmp_path / "first-key.json").read_bytes() == key


def test_interrupted_export_is_unfinished(source_directory, tmp_path):
    def interrupt_export(task, completed, total):
        if completed == total:  # the directory as a kill at this moment would leave it
            shutil.copytree(tmp_path / "public", tmp_path / "killed")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_blind(source_directory, tmp_path / "public", progress=interrupt_export)
    with pytest.raises(casebench.CasebenchError, match="unfinished"):
        casebench.load_dataset(tmp_path / "killed")
    assert not (tmp_path / "public-key.json").exists()

    image_path = next(source_directory.glob("query/*"))
    content = image_path.read_bytes()
    image_path.write_bytes(content[:100])
    with pytest.raises(casebench.CasebenchError, match=image_path.name):
        export_blind(source_directory, tmp_path / "public")
    image_path.write_bytes(content)
    assert export_blind(source_directory, tmp_path / "public").key.exists()


def test_damaged_key_is_rejected(source_directory, tmp_path):
    key = export_blind(source_directory, tmp_path / "public").key
    stored = json.loads(key.read_text())
    identities = stored["images"]["identity"]
    for change, expected_message in [
        ({"format_version": reader.FORMAT_VERSION + 1}, "Upgrade"),
        ({"images": stored["images"] | {"identity": identities[::-1]}}, "have been changed"),
        ({"images": stored["images"] | {"identity": identities[1:]}}, "inconsistent lengths"),
        ({"images": []}, "damaged"),
    ]:
        key.write_text(json.dumps(stored | change))
        with pytest.raises(casebench.CasebenchError, match=expected_message):
            casebench.load_dataset(key)
