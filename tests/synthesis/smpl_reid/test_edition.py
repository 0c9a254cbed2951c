"""The default dataset must be the same on every machine. A change that fails these needs a new edition.

`python tests/smpl/test_edition.py` renders a new edition's reference image.
"""

import shutil

import numpy as np
import polars as pl
from helpers.paths import FIXTURE_DIRECTORY
from helpers.rendering import build_plan_table, build_table_scenes, compute_psnr, get_built_in_sources
from PIL import Image

from casebench import export_mesh, load_dataset
from casebench.core.process_pool import ProcessPool
from casebench.synthesis.runner import run_plan
from casebench.synthesis.smpl_reid.config import SmplReidConfig
from casebench.synthesis.smpl_reid.plan import EDITION, SmplPlan

STORED_DIRECTORY = FIXTURE_DIRECTORY / "smpl-reid"
REFERENCE_PATH = STORED_DIRECTORY / f"{EDITION}.png"


def render_reference_image():
    return np.hstack(
        [
            scene.render_image()[..., :3]
            for scene in build_table_scenes(build_plan_table()[::613], SmplReidConfig())
        ]
    )


def test_default_fingerprint_matches_edition():
    assert SmplPlan(SmplReidConfig(), get_built_in_sources()).metadata.fingerprint == "6a7578069598d0a2"


def test_default_images_match_reference():
    actual_images = np.hsplit(render_reference_image(), 10)
    expected_images = np.hsplit(np.asarray(Image.open(REFERENCE_PATH)), 10)
    assert min(map(compute_psnr, actual_images, expected_images, strict=True)) > 42


def test_format_1_dataset_loads():
    dataset = load_dataset(STORED_DIRECTORY / "format-1")
    assert dataset.edition == "smpl-reid-v1-custom"
    assert len(dataset.images) == 8
    assert len(dataset.queries) == 2
    assert all((dataset.root / path).is_file() for path in dataset.images["path"])


def test_stored_landscape_dataset_loads_and_exports_meshes(tmp_path):
    config = SmplReidConfig(train_identities=1, test_identities=1, views=2, poses=2, width=64, height=32)
    run_plan(SmplPlan(config, get_built_in_sources()), tmp_path / "dataset", ProcessPool(1, ""))
    dataset = load_dataset(tmp_path / "dataset")
    image_path = dataset.root / dataset.queries["path"][0]
    with Image.open(image_path) as image:
        assert image.size == (64, 32)
    assert export_mesh(image_path, tmp_path / "mesh.glb").is_file()


def test_only_editing_test_rows_changes_edition_and_fingerprint(tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "dataset")
    manifest_path = directory / "manifest.csv"
    original = load_dataset(directory)
    table = pl.read_csv(manifest_path)
    table.reverse().filter(pl.col("split") != "train").write_csv(manifest_path, separator=";")
    assert load_dataset(directory).fingerprint == original.fingerprint
    table.filter(pl.col("path") != original.gallery["path"][0]).write_csv(manifest_path)
    edited = load_dataset(directory)
    assert edited.edition == original.edition + "-edited"
    assert edited.fingerprint != original.fingerprint


if __name__ == "__main__":
    Image.fromarray(render_reference_image()).save(REFERENCE_PATH, optimize=True)
