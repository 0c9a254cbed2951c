"""User-supplied images as backgrounds."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import casebench

RENDER_ARGS = ("render-smpl", "--out", "dataset", "--identities", 2, "--poses", 4, "--backgrounds", "images")


@pytest.fixture
def background_directory(run_cli):
    Path("images/day 1").mkdir(parents=True)
    return Path("images")


def read_corner_pixels():
    """Return the background name and the top left pixel of each rendered image."""
    rows = casebench.load_dataset("dataset").images["path", "backdrop"].rows()
    return [(name, Image.open(Path("dataset", path)).getpixel((1, 1))) for path, name in rows]


def test_backgrounds_accept_varied_names_sizes_and_formats(run_cli, background_directory):
    colours = {"=1+1.JPG": (200, 30, 30), "day 1/Straße.png": (30, 200, 30), "tiny.webp": (30, 30, 200)}
    for (name, colour), size in zip(colours.items(), [(1500, 1000), (4000, 100), (3, 2)], strict=True):
        Image.new("RGB", size, colour).save(background_directory / name)
    Image.new("RGB", (300, 200), (200, 200, 30)).convert("CMYK").save(background_directory / "cmyk.jpeg")
    Image.fromarray(np.full((90, 90), 100 * 257, np.uint16)).save(background_directory / "16-bit.png")
    colours |= {"cmyk.jpeg": (200, 200, 30), "16-bit.png": (100, 100, 100)}
    for ignored_name in ("Thumbs.db", "._tiny.webp", "notes.txt"):
        (background_directory / ignored_name).write_text("not an image")

    assert run_cli(*RENDER_ARGS).exit_code == 0
    corner_pixels = read_corner_pixels()
    assert {name for name, _ in corner_pixels} == {f"./{name}" for name in colours}
    for name, pixel in corner_pixels:
        assert pixel == pytest.approx(colours[name.removeprefix("./")], abs=12)


def test_backgrounds_apply_exif_orientation(run_cli, background_directory):
    pixels = np.zeros((100, 400, 3), np.uint8)
    pixels[:, :280, 2] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotates the blue region to the top
    Image.fromarray(pixels).save(background_directory / "phone.jpg", exif=exif)
    run_cli(*RENDER_ARGS)
    assert all(pixel[2] > 200 for _, pixel in read_corner_pixels())


@pytest.mark.parametrize(
    ("name", "byte_count"), [("truncated.jpg", 9000), ("empty.png", 0), ("phone.heic", 0)]
)
def test_unreadable_background_is_reported_before_any_write(run_cli, background_directory, name, byte_count):
    valid_path = background_directory / "valid.jpg"
    Image.effect_noise((300, 300), 60).save(valid_path)
    (background_directory / name).write_bytes(valid_path.read_bytes()[:byte_count])
    result = run_cli(*RENDER_ARGS)
    assert result.exit_code == 1
    assert name in result.stderr
    assert "Replace or remove" in result.stderr
    assert not Path("dataset").exists()


def test_background_directory_without_images_is_rejected(run_cli, background_directory):
    assert "contains no JPEG" in run_cli(*RENDER_ARGS).stderr


def test_rerun_with_changed_background_is_rejected(run_cli, background_directory):
    Image.new("RGB", (50, 50), "red").save(background_directory / "a.png")
    run_cli(*RENDER_ARGS)
    Image.new("RGB", (50, 50), "blue").save(background_directory / "a.png")
    assert "already holds another dataset" in run_cli(*RENDER_ARGS).stderr
