"""Helpers for the training and embedding tests. Their networks are tiny, and need no download."""

import numpy as np
from PIL import Image

TINY_MODEL_OPTIONS = {
    "backbone": "test_resnet",
    "weights": "random",
    "size": (32, 64),
    "identities_per_batch": 3,
}
TINY_MODEL_ARGS = [
    *("--backbone", "test_resnet"),
    *("--weights", "random"),
    *("--size", "32x64"),
    *("--identities-per-batch", 3),
    *("--device", "cpu"),
]


def write_sysu(root):
    """Write a dataset in SYSU-MM01's layout. An image's red level is 30 times its identity.

    Infrared images are uniform grey, and identity 3 has none.
    """
    (root / "exp").mkdir(parents=True)
    for split, identities in {"train": "1,2,3", "val": "4", "test": "5,6"}.items():
        (root / f"exp/{split}_id.txt").write_text(identities)
    for identity in range(1, 7):
        for camera in range(1, 7):
            is_infrared = camera in (3, 6)
            if is_infrared and identity == 3:
                continue
            directory = root / f"cam{camera}/{identity:04}"
            directory.mkdir(parents=True)
            colour = (30 * identity,) * 3 if is_infrared else (30 * identity, 0, 255)
            for index in (1, 2):
                Image.new("RGB", (30, 70), colour).save(directory / f"{index:04}.jpg", quality=100)
    return root


def read_submission(path):
    """Return the embeddings in the .npz file `path`, by image name."""
    with np.load(path) as arrays:
        return dict(zip(arrays["image"].tolist(), arrays["embedding"], strict=True))
