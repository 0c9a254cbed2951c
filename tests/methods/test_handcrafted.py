import numpy as np
import pytest
from PIL import Image

import casebench
from casebench.methods.handcrafted.hog import compute_hog
from casebench.methods.handcrafted.lomo import apply_retinex, compute_lomo, compute_row_maxima, compute_siltp


def make_smooth_image(seed, size=(64, 128)):
    pixels = np.random.default_rng(seed).integers(20, 200, (16, 8, 3), np.uint8)
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


@pytest.mark.parametrize("seed", range(3))
def test_hog_matches_scikit_image(seed):
    feature = pytest.importorskip("skimage.feature", reason='needs pip install ".[dev]"')
    image = make_smooth_image(seed)
    expected = feature.hog(image, 9, (8, 8), (2, 2), "L2-Hys", channel_axis=2)
    assert compute_hog(image) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_row_maxima_match_explicit_loop_over_windows(seed):
    codes = np.random.default_rng(seed).integers(7, size=(32, 24))
    expected = []
    for top in range(0, 21, 5):
        windows = [codes[top : top + 10, left : left + 10] for left in (0, 5, 10)]
        expected.append(np.max([np.bincount(window.ravel(), minlength=7) for window in windows], 0))
    assert (compute_row_maxima(codes, 7) == expected).all()


def test_lomo_is_less_sensitive_to_horizontal_than_vertical_shift():
    def describe_red_square(top, left):
        image = np.full((128, 48, 3), 120, np.uint8)
        image[top : top + 12, left : left + 12] = 200, 30, 30
        return compute_lomo(image)

    horizontal_distance = np.linalg.norm(describe_red_square(40, 10) - describe_red_square(40, 25))
    vertical_distance = np.linalg.norm(describe_red_square(40, 10) - describe_red_square(80, 10))
    assert horizontal_distance < 0.5 * vertical_distance


def test_retinex_is_invariant_to_brightness():
    image = make_smooth_image(0, (48, 128)) // 2 * 2
    assert np.abs(apply_retinex(image).astype(int) - apply_retinex(image // 2)).mean() < 1.5


def test_siltp_is_invariant_to_brightness_and_uses_its_code_range():
    grey_image = (make_smooth_image(0, (48, 128))[..., 0] // 2 * 2).astype(np.float32)
    assert (compute_siltp(grey_image, 3) == compute_siltp(grey_image / 2, 3)).all()
    codes = compute_siltp(grey_image, 5)
    assert len(np.unique(codes)) > 40
    assert codes.max() <= 80


@pytest.mark.parametrize(("name", "feature_dim"), [("hog", 3780), ("LOMO", 26_960)])
def test_descriptor_is_finite_for_tiny_constant_image(tmp_path, name, feature_dim):
    Image.new("RGB", (3, 5)).save(tmp_path / "constant.png")
    features = casebench.embed_images(name, [tmp_path / "constant.png"])
    assert features.shape == (1, feature_dim)
    assert np.isfinite(features).all()
