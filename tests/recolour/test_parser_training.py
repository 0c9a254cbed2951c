"""The scripts that train the parser."""

import cv2
import numpy as np
import pytest
from helpers.paths import PROJECT_DIRECTORY

import casebench
from casebench.geometry.mesh import Part
from casebench.recolour.filters import dilate_mask
from casebench.recolour.parser import WEIGHTS_FILENAME, predict_region_probabilities
from casebench.recolour.regions import Region
from scripts.parser.augmentation import darken_skin, paste_print, paste_sharp_print, recolour_region
from scripts.parser.data import read_renders


@pytest.mark.parametrize(
    ("edit", "region"),
    [
        (paste_print, Region.UPPER),
        (paste_sharp_print, Region.UPPER),
        (recolour_region, Region.UPPER),
        (darken_skin, Region.SKIN),
    ],
)
def test_augmentation_changes_only_its_region(labelled_images, edit, region):
    rng = np.random.default_rng(0)
    changed_count = 0
    for image, parts in labelled_images:
        mask = (parts == region).view(np.uint8)
        original = image.copy()
        is_changed = (edit(image, mask, rng) != original).any(2)
        np.testing.assert_array_equal(image, original)
        assert not is_changed[dilate_mask(mask, 12) == 0].any()
        changed_count += is_changed[mask == 1].any()
    assert changed_count > 0.8 * len(labelled_images)


def test_read_renders_labels_hats_as_hair(tmp_path):
    casebench.render_smpl(
        tmp_path, train_identities=6, test_identities=2, views=2, poses=2, labels="parts", realism="hats"
    )
    paths = casebench.load_dataset(tmp_path).images.filter(split="train")["parts_path"]
    is_hat = np.stack([cv2.imread(tmp_path / path)[..., 0] == Part.HAT for path in paths])
    regions = np.stack([sample.regions for sample in read_renders(tmp_path)])
    assert set(regions[is_hat]) == {Region.HAIR}


def test_loaded_parser_matches_opencv_after_unfolding_batch_norms(labelled_images):
    pytest.importorskip("torch")
    pytest.importorskip("onnx")
    from scripts.parser.models import load_parser, predict_parser_logits, to_input_tensor, unfold_batch_norms

    images = np.stack([cv2.resize(image, (64, 128)) for image, _ in labelled_images[::9]])
    expected = list(map(predict_region_probabilities, images))
    model = load_parser(PROJECT_DIRECTORY / "assets" / WEIGHTS_FILENAME)
    unfold_batch_norms(model, images)
    np.testing.assert_allclose(predict_parser_logits(model, images).softmax(1), expected, atol=1e-3)
    # In training mode, the batch norms use the statistics of `images` themselves.
    inputs = to_input_tensor(images)
    np.testing.assert_allclose(model.train()(inputs).detach().softmax(1), expected, atol=0.05)
