"""`--textures`."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers.rendering import read_directory_contents
from PIL import Image

from casebench.datasets.images import read_image, read_labels
from casebench.geometry.mesh import Part
from casebench.synthesis.smpl_reid.in_memory import sample_rows

RENDER_ARGS = ("render-smpl", "--identities", 2, "--views", 2, "--poses", 2, "--size", "48x96")
TEXTURE_ARGS = ("--textures", "textures")


def write_texture(path, colour):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGBA", (20, 30), colour).save(path)


def test_textures_colour_their_garments(run_cli):
    write_texture("textures/tops/a.png", "red")
    write_texture("textures/bottoms/b.png", "blue")
    result = run_cli(*RENDER_ARGS, *TEXTURE_ARGS, "--set", "top=tee", "--labels", "parts", "--out", "out")
    assert result.exit_code == 0
    for row in pl.read_csv("out/manifest.csv").iter_rows(named=True):
        image = read_image(Path("out", row["path"]))
        parts = read_labels(Path("out", row["parts_path"]))
        for part, channel in ((Part.UPPER, 0), (Part.LOWER, 2)):
            colour = np.median(image[parts == part], axis=0)
            assert colour[channel] > 0.7 * colour.sum()
    image_path = Path("out", row["path"])
    assert "--textures" in run_cli("export-mesh", image_path).stderr
    assert run_cli("export-mesh", image_path, *TEXTURE_ARGS).exit_code == 0
    assert "set --textures again" in run_cli("render-smpl", "--config", "out/dataset.json").stderr


def test_textures_are_keyed_by_content(run_cli):
    write_texture("textures/a.png", "red")
    write_texture("textures/b.png", "blue")
    run_cli(*RENDER_ARGS, *TEXTURE_ARGS, "--out", "first")
    Path("textures/a.png").rename("textures/z.png")
    run_cli(*RENDER_ARGS, *TEXTURE_ARGS, "--workers", 2, "--out", "second")
    assert read_directory_contents(Path("first")) == read_directory_contents(Path("second"))
    write_texture("textures/b.png", "green")
    assert "another dataset" in run_cli(*RENDER_ARGS, *TEXTURE_ARGS, "--out", "first").stderr


def test_textures_move_no_other_factor(tmp_path):
    write_texture(tmp_path / "a.png", "red")
    actual = sample_rows({"identities": 4}, textures=tmp_path).drop("top_texture", "bottom_texture")
    assert actual.drop("path", "outfit").equals(sample_rows({"identities": 4}).drop("path", "outfit"))


@pytest.mark.parametrize(
    ("write_file", "expected_message"),
    [
        (lambda path: path.write_bytes(b"not an image"), "a.png: cannot read the image"),
        (lambda path: write_texture(path, (0, 0, 0, 0)), "fully transparent"),
        (lambda path: None, "Set --textures to a directory of images"),
    ],
)
def test_invalid_texture_is_reported_and_writes_nothing(run_cli, write_file, expected_message):
    Path("textures").mkdir()
    write_file(Path("textures/a.png"))
    result = run_cli(*RENDER_ARGS, *TEXTURE_ARGS)
    assert result.exit_code == 1
    assert expected_message in result.stderr
    assert not Path("data").exists()
