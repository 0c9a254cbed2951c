import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.rendering import compute_psnr, read_directory_contents
from PIL import Image

import casebench
from casebench.datasets.images import read_image, read_labels
from casebench.inference.handcrafted_backend import extract_features
from casebench.synthesis.div_market.masks import UserMasks

SMALL_OPTIONS = {"identities": 4, "images": 82}
COMMAND_ARGS = ("make-divmarket", "--identities", 4, "--images", 82)


def load_manifest(directory):
    return casebench.load_dataset(directory).images


def get_rejection_message(result):
    assert result.exit_code == 1
    assert not Path("data/div-market").exists()
    return result.stderr


def test_make_divmarket_uses_default_directories_and_skips_irregular_files(run_cli, market_directory):
    source_files = read_directory_contents(market_directory)
    assert run_cli(*COMMAND_ARGS).exit_code == 0
    out = Path("data/div-market")
    output_files = read_directory_contents(out)
    table = load_manifest(out)
    assert read_directory_contents(market_directory) == source_files
    other_files = {name for name in set(output_files) - set(table["path"]) if not name.startswith(".")}
    assert other_files == {"manifest.csv", "dataset.json", "README.md", "preview.jpg"}
    assert dict(table["split"].value_counts().rows()) == {"train": 30, "query": 8, "gallery": 74}
    training = {
        name: content for name, content in source_files.items() if name.startswith("bounding_box_train/0")
    }
    assert {name: output_files[name] for name in table.filter(split="train")["path"]} == training
    for path, source, identity, camera in table.select("path", "source", "identity", "camera").rows():
        assert all(Path(name).name.startswith(f"{identity:04}_c{camera}s1_") for name in (path, source))
    assert b"research use only" in output_files["README.md"].replace(b"\n", b" ")
    assert casebench.make_divmarket("data", **SMALL_OPTIONS).new_images == 0


def test_histogram_fails_on_recoloured_dataset_but_not_on_control(rendered_directory, tmp_path):
    scores = {}
    tables = {}
    for control in (False, True):
        directory = tmp_path / str(control)
        casebench.make_divmarket(rendered_directory, directory, identities=7, images=420, control=control)
        table = load_manifest(directory).remove(split="train")
        tables[control] = table
        features = extract_features("histogram", [directory / path for path in table["path"]])
        casebench.write_embeddings(tmp_path / f"{control}.csv", table["path"].to_list(), features)
        (scores[control],) = casebench.evaluate(tmp_path / f"{control}.csv", dataset=directory)
    assert scores[True].rank1 > 0.55 > 0.3 > scores[False].rank1
    assert scores[False].skipped == 0
    assert tables[True].drop("path").equals(tables[False].select(tables[True].columns[1:]))
    for path, source in tables[True].select("path", "source")[::20].rows():
        assert (
            compute_psnr(read_image(tmp_path / "True" / path), read_image(rendered_directory / source)) > 38
        )
    with pytest.raises(casebench.CasebenchError):
        casebench.evaluate(tmp_path / "True.csv", dataset=tmp_path / "False")


def test_worker_count_and_resuming_do_not_change_output(rendered_directory, tmp_path):
    def interrupt_run(task, completed, total):
        if total == 112 and completed > 30:  # the task that writes all the images
            raise KeyboardInterrupt

    casebench.make_divmarket(rendered_directory, tmp_path / "a", **SMALL_OPTIONS, workers=2)
    with pytest.raises(KeyboardInterrupt):
        casebench.make_divmarket(rendered_directory, tmp_path / "b", **SMALL_OPTIONS, progress=interrupt_run)
    with pytest.raises(casebench.CasebenchError, match="unfinished"):
        casebench.load_dataset(tmp_path / "b")
    min((tmp_path / "b/query").iterdir()).unlink()
    assert 0 < casebench.make_divmarket(rendered_directory, tmp_path / "b", **SMALL_OPTIONS).new_images < 82
    assert read_directory_contents(tmp_path / "a") == read_directory_contents(tmp_path / "b")


def test_retouched_source_image_requires_force(run_cli, market_directory):
    run_cli(*COMMAND_ARGS)
    path = max((market_directory / "bounding_box_train").glob("0*"))
    Image.open(path).save(path, quality=50)
    assert "training photos" in run_cli(*COMMAND_ARGS).stderr
    assert run_cli(*COMMAND_ARGS, "--force").exit_code == 0
    assert Path("data/div-market/bounding_box_train", path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("change", ["swap", "relabel"])
def test_rearranged_training_images_require_force(run_cli, market_directory, change):
    run_cli(*COMMAND_ARGS)
    first, second = sorted(market_directory.glob("bounding_box_train/0*"))[-2:]
    content = first.read_bytes()
    if change == "swap":
        first.write_bytes(second.read_bytes())
        second.write_bytes(content)
    else:
        second = first.rename(first.with_name("0999_c1s1_000001_00.jpg"))
    assert "training photos" in run_cli(*COMMAND_ARGS).stderr
    assert run_cli(*COMMAND_ARGS, "--force").exit_code == 0
    assert Path("data/div-market/bounding_box_train", second.name).read_bytes() == content


def test_source_with_train_directory_is_written_in_market_layout(run_cli, market_directory):
    (market_directory / "bounding_box_train").rename(market_directory / "train")
    assert run_cli(*COMMAND_ARGS).exit_code == 0
    assert len(list(Path("data/div-market/bounding_box_train").iterdir())) == 30


@pytest.mark.parametrize("args", [(), ("--market", "nowhere")])
def test_missing_market_error_names_download(run_cli, args):
    assert "Market-1501-v15.09.15.zip" in get_rejection_message(run_cli(*COMMAND_ARGS, *args))


def test_several_markets_are_listed(run_cli, market_directory):
    shutil.copytree(market_directory, "data/other/copy")
    assert "data/other/copy" in get_rejection_message(run_cli(*COMMAND_ARGS))


@pytest.mark.parametrize("directory", ["bounding_box_train", "query", "bounding_box_test"])
@pytest.mark.parametrize("kept_fraction", [0, 0.7])
def test_truncated_jpeg_is_rejected_before_writing(run_cli, market_directory, directory, kept_fraction):
    damaged_path = max((market_directory / directory).glob("0*"))
    damaged_path.write_bytes(damaged_path.read_bytes()[: int(kept_fraction * damaged_path.stat().st_size)])
    assert f"{damaged_path.name}: cannot read the image" in get_rejection_message(run_cli(*COMMAND_ARGS))


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ((), "but identities is 200"),
        (("--identities", 1), "--identities is 1"),
        (("--images", 399), "--images is 399"),
        (("--images", 10**9), "--images is 1000000000"),
        (("--masks", "nowhere"), "nowhere is not a directory"),
    ],
)
def test_invalid_options_are_rejected(run_cli, market_directory, args, expected_message):
    assert expected_message in get_rejection_message(run_cli("make-divmarket", *args))


@pytest.mark.parametrize("out", [".", "inside", "query", "query/new", ".."])
@pytest.mark.parametrize("is_linked", [False, True])
def test_output_that_overlaps_source_is_rejected(run_cli, rendered_directory, out, is_linked):
    source = shutil.copytree(rendered_directory, Path("sets/source"))
    Path("link").symlink_to(source.resolve())
    result = run_cli(
        *COMMAND_ARGS, "--market", source, "--out", Path("link" if is_linked else source, out), "--force"
    )
    assert "overlaps the input" in get_rejection_message(result)
    assert read_directory_contents(source) == read_directory_contents(rendered_directory)


def test_csv_source_with_text_labels_and_mixed_sizes_is_converted(run_cli, rendered_directory):
    Path("=images").mkdir()
    rows = []
    for index, row in enumerate(load_manifest(rendered_directory).to_dicts()):
        path = f"=images/{index}.BMP"
        size = (300, 600) if index % 9 else (50, 99)
        Image.open(rendered_directory / row["path"]).resize(size).save(path)
        rows.append({"path": path, "split": row["split"], "identity": f"person {row['identity']}"})
    pl.DataFrame(rows).write_csv("labels.csv")
    assert run_cli(*COMMAND_ARGS, "--market", "labels.csv").exit_code == 0
    table = load_manifest("data/div-market")
    identity_by_source = {f"./{row['path']}": row["identity"] for row in rows}
    label_pairs = {(identity_by_source[row["source"]], row["identity"]) for row in table.to_dicts()}
    assert len(label_pairs) == 6
    assert all(path.endswith(".bmp") for path in table.filter(split="train")["path"])
    shapes = {read_image(Path("data/div-market", path)).shape for path in table.remove(split="train")["path"]}
    assert (512, 256, 3) in shapes
    assert shapes <= {(512, 256, 3), (99, 50, 3)}


def encode_mask(encoding, labels):
    image = Image.fromarray(labels.astype(np.uint16) if encoding == "16 bits" else labels)
    if encoding == "palette":
        image.putpalette(np.random.default_rng(0).bytes(768))
    image = image.convert(encoding) if encoding in ("RGB", "RGBA", "LA") else image
    image = image.resize((128, 256), Image.NEAREST) if encoding == "larger" else image
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def write_masks(
    rendered_directory,
    directory,
    encoding="L",
    label_values=range(6),
    get_mask_path=lambda path: path.with_suffix(".png"),
):
    test_rows = load_manifest(rendered_directory).remove(split="train")
    for path, parts_path in test_rows.select("path", "parts_path").rows():
        labels = np.array(label_values, np.uint8)[read_labels(rendered_directory / parts_path)]
        mask_path = directory / get_mask_path(Path(path))
        mask_path.parent.mkdir(parents=True, exist_ok=True)
        mask_path.write_bytes(encode_mask(encoding, labels))
    return directory


@pytest.fixture(scope="module")
def masked_directory(rendered_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("masked")
    casebench.make_divmarket(
        rendered_directory, directory, **SMALL_OPTIONS, masks=rendered_directory / "labels/parts"
    )
    return directory


def read_image_files(directory):
    return [(directory / path).read_bytes() for path in load_manifest(directory)["path"]]


@pytest.mark.parametrize(
    ("options", "scheme"),
    [
        *(
            ({"encoding": encoding}, "casebench")
            for encoding in ("palette", "RGB", "RGBA", "LA", "16 bits", "larger")
        ),
        ({"get_mask_path": lambda path: f"{path.name}.png"}, "casebench"),
        ({"label_values": [0, 13, 2, 5, 9, 18]}, "lip"),
        ({"label_values": [0, 11, 2, 4, 6, 9]}, "atr"),
    ],
)
def test_mask_encodings_give_identical_images(
    rendered_directory, masked_directory, tmp_path, options, scheme
):
    masks = write_masks(rendered_directory, tmp_path / "masks", **options)
    casebench.make_divmarket(
        rendered_directory, tmp_path / "set", **SMALL_OPTIONS, masks=masks, mask_labels=scheme
    )
    assert read_image_files(tmp_path / "set") == read_image_files(masked_directory)


def test_masks_select_regions_and_exclude_images(rendered_directory, masked_directory, tmp_path):
    masks = write_masks(rendered_directory, tmp_path / "masks", label_values=[0, 1, 2, 3, 0, 5])
    excluded_source = load_manifest(masked_directory)["source"][0]
    Image.new("L", (64, 128)).save(masks / Path(excluded_source).with_suffix(".png"))
    casebench.make_divmarket(rendered_directory, tmp_path / "set", **SMALL_OPTIONS, masks=masks)
    table = load_manifest(tmp_path / "set").remove(split="train")
    assert excluded_source not in table["source"]
    for path, source in table.select("path", "source").rows():
        recoloured = read_image(tmp_path / "set" / path)
        original = read_image(rendered_directory / source)
        assert compute_psnr(recoloured[100:], original[100:]) > 35
        assert compute_psnr(recoloured, original) < 35


def test_invalid_masks_are_named_in_error(run_cli, rendered_directory):
    masks = write_masks(rendered_directory, Path("masks"), label_values=[0, 13, 2, 5, 9, 18])
    args = (*COMMAND_ARGS, "--market", rendered_directory, "--masks", masks)
    assert "--mask-labels" in get_rejection_message(run_cli(*args))
    damaged_path = max((masks / "query").iterdir())
    Image.new("RGB", (64, 128), "red").save(damaged_path)
    assert "no label numbers" in get_rejection_message(run_cli(*args, "--mask-labels", "lip"))
    damaged_path.unlink()
    assert f"{damaged_path} is missing" in get_rejection_message(run_cli(*args, "--mask-labels", "lip"))


def test_mask_shared_by_two_images_is_rejected(tmp_path):
    Image.new("L", (64, 128)).save(tmp_path / "0001.png")
    with pytest.raises(casebench.CasebenchError, match="would be the mask of both"):
        UserMasks(tmp_path, "casebench").find_masks(["cam1/0001.jpg", "cam2/0001.jpg"])


def test_make_divmarket_does_not_import_torch_or_numba(rendered_directory, tmp_path):
    code = (
        "import sys, casebench; casebench.make_divmarket(*sys.argv[1:], identities=2, images=8);"
        "assert not {'torch', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, rendered_directory, tmp_path], check=True)
    assert json.loads((tmp_path / "dataset.json").read_text())["edition"] == "div-market-v2-custom"
