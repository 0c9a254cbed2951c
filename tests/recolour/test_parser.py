"""The human parser, its confidence estimate and its label schemes."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from casebench.geometry.mesh import Part
from casebench.recolour.confidence import is_confident
from casebench.recolour.parser import (
    build_network_input,
    parse_regions,
    predict_region_probabilities,
    read_weights,
)
from casebench.recolour.regions import GARMENTS, LABEL_SCHEMES, Region


def test_parser_has_high_garment_iou_on_rendered_images(labelled_images):
    predicted = np.isin([parse_regions(image) for image, _ in labelled_images], GARMENTS)
    expected = np.isin([parts for _, parts in labelled_images], GARMENTS)
    assert (predicted & expected).sum() / (predicted | expected).sum() > 0.85


def test_region_values_match_part_values():
    assert [Part(region).name for region in Region][1:] == [region.name for region in Region][1:]


def test_parser_weights_are_under_two_megabytes():
    assert len(read_weights()) < 2_000_000


@pytest.mark.parametrize("size", [(1, 1), (64, 128), (37, 91), (300, 120)])
def test_parser_labels_every_pixel_at_any_size(labelled_images, size):
    image = cv2.resize(labelled_images[0][0], size)
    assert parse_regions(image).shape == size[::-1]
    np.testing.assert_allclose(predict_region_probabilities(image).sum(0), 1, rtol=1e-5)


def test_parser_is_thread_safe(labelled_images):
    images = [image for image, _ in labelled_images]
    with ThreadPoolExecutor(4) as executor:
        np.testing.assert_array_equal(
            list(executor.map(parse_regions, images)), list(map(parse_regions, images))
        )


def test_is_confident_accepts_most_person_images(labelled_images):
    assert np.mean([is_confident(image) for image, _ in labelled_images]) > 0.7


def test_is_confident_rejects_random_constant_and_blurred_images(labelled_images):
    random_image = np.random.default_rng(0).integers(256, size=(128, 64, 3), dtype=np.uint8)
    constant_images = [np.full_like(random_image, value) for value in (0, 255)]
    blurred_images = [cv2.blur(image, (60, 60)) for image, _ in labelled_images[::6]]
    assert not any(map(is_confident, [random_image, *constant_images, *blurred_images]))


@pytest.mark.parametrize(
    ("scheme", "class_count", "upper_labels", "lower_labels"),
    [("lip", 20, [5, 6, 7, 10, 11], [9, 12]), ("atr", 18, [4, 7, 17], [5, 6, 8])],
)
def test_label_schemes_map_garment_classes(scheme, class_count, upper_labels, lower_labels):
    regions = np.array(LABEL_SCHEMES[scheme])
    assert len(regions) == class_count
    assert np.flatnonzero(regions == Region.UPPER).tolist() == upper_labels
    assert np.flatnonzero(regions == Region.LOWER).tolist() == lower_labels


def test_exported_parser_in_opencv_matches_torch(labelled_images, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnx")
    from scripts.parser.models import Parser, export_parser

    torch.manual_seed(0)
    model = Parser().eval()
    inputs = build_network_input(cv2.resize(labelled_images[0][0], (64, 128))[None])
    export_parser(model, tmp_path / "parser.onnx")
    opencv_model = cv2.dnn.readNetFromONNX(str(tmp_path / "parser.onnx"))
    opencv_model.setInput(inputs)
    np.testing.assert_allclose(opencv_model.forward(), model(torch.from_numpy(inputs)).detach(), atol=1e-4)
