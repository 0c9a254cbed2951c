"""Reading keypoint files, and augmenting keypoints."""

import numpy as np
import pytest
from PIL import Image

from casebench import CasebenchError, load_dataset
from casebench.training.keypoints import read_keypoints

CANONICAL_CSV = "image,left_eye_x,left_eye_y,right_eye_x,right_eye_y\n1.png,40.5,31,20,90\n0.png,,,20,90\n"


@pytest.fixture
def parse_keypoints(tmp_path):
    """A function that reads a keypoint CSV's text, for a dataset of two images."""
    (tmp_path / "dataset.csv").write_text("path,split,identity\nt/0.png,train,1\nt/1.png,train,2\n")
    dataset = load_dataset(tmp_path / "dataset.csv")

    def parse_text(text):
        (tmp_path / "joints.csv").write_text(text, encoding="utf-8")
        return read_keypoints(dataset, dataset.images["path"], tmp_path / "joints.csv")

    return parse_text


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV,
        "\ufeffMy joints\n\n" + CANONICAL_CSV.upper().replace(",", ";").replace("40.5", "40,5") + ";;;;\n",
        CANONICAL_CSV.replace(",,,", ",-1,-1,"),
        CANONICAL_CSV.replace(",,,", ",NaN,nan,"),
        "y0,x0,x1,y1,name\n31,40.5,20,90,t/1.png\n,,20,90,t/0.png\n",
    ],
)
def test_read_keypoints_gives_same_points_for_equivalent_files(parse_keypoints, text):
    np.testing.assert_equal(parse_keypoints(text).points, [[[np.nan] * 2, [20, 90]], [[40.5, 31], [20, 90]]])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (CANONICAL_CSV.replace("0.png,,,20,90\n", ""), "lacks 1 training images"),
        (CANONICAL_CSV.replace("31", "high"), "line 2"),
        (CANONICAL_CSV.replace("right_eye_y", "score"), "one x and one y"),
        ("image,x0,y0\n0.png,0.1,0.4\n1.png,0.5,0.9\n", "in pixels"),
        ("image,score\n0.png,1\n", "x and y for each joint"),
    ],
)
def test_read_keypoints_rejects_invalid_file(parse_keypoints, text, expected_message):
    with pytest.raises(CasebenchError, match=expected_message):
        parse_keypoints(text)


def test_loader_transforms_keypoints_with_their_image(parse_keypoints, tmp_path):
    torch = pytest.importorskip("torch", reason='needs pip install ".[torch]"')
    from dataclasses import replace

    from casebench.methods.batch import BatchSpec
    from casebench.methods.config import TrainConfig
    from casebench.training.augmentation import BatchAugmenter
    from casebench.training.batch_loader import CPU, BatchLoader
    from casebench.training.split import build_training_split

    source_image = np.zeros((128, 64, 3), np.uint8)
    source_image[28:35, 37:44, 0] = 255
    source_image[87:94, 17:24, 1] = 255
    (tmp_path / "t").mkdir()
    for name in ("t/0.png", "t/1.png"):
        Image.fromarray(source_image).save(tmp_path / name)
    split = replace(
        build_training_split(load_dataset(tmp_path / "dataset.csv")),
        keypoints=parse_keypoints(CANONICAL_CSV.replace(",,,", ",40,31,")),
    )
    settings = TrainConfig(size=(32, 64), zoom=0.1)
    batch = BatchLoader(split, settings, BatchSpec()).sample_batch(0).to(CPU)
    torch.manual_seed(0)
    batch = BatchAugmenter(settings, BatchSpec(), split.keypoints.flip_indices, CPU)(batch)
    batch = batch._replace(images=255 * (batch.images > 200))
    red_levels = set()
    for image, points in zip(batch.images.numpy(), batch.keypoints.numpy(), strict=True):
        (left_x, left_y), (right_x, right_y) = (points * (32, 64)).astype(int)
        assert sorted([*image[:2, left_y, left_x], *image[:2, right_y, right_x]]) == [0, 0, 255, 255]
        assert left_x > right_x  # a flip swaps the left and right joints
        red_levels.add(image[0, left_y, left_x])
    assert red_levels == {0, 255}
