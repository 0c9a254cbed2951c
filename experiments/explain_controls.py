"""Explain control models that see known pixels, and print each region's share of the support as Markdown.

python -m experiments.explain_controls
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import casebench
from casebench.datasets.images import encode_lossless, read_image, read_labels
from casebench.geometry.mesh import Part
from casebench.studies.explain.margin import FILL_LEVEL
from casebench.studies.explain.regions import REGIONS

SIZE = (64, 128)
IDENTITY_COUNT = 30


def print_row(name: str, estimates: list) -> None:
    print(f"| {name} | {' | '.join(f'{100 * estimate.value:.1f}' for estimate in estimates)} |")


def explain_control(name: str, model, dataset: casebench.Dataset) -> dict:
    result = casebench.explain(model, dataset, pairs=IDENTITY_COUNT, examples=0, size=SIZE, range="0-1")
    print_row(name, [summary.support for summary in result.regions.values()])
    return result.regions


def restrict_blue_channel_to_garments(dataset: casebench.Dataset) -> None:
    """Rewrite the images losslessly, so that a model of the blue channel sees only garment pixels."""
    for path, parts_path in dataset.images.select("path", "parts_path").iter_rows():
        image = read_image(dataset.root / path).copy()
        image[~np.isin(read_labels(dataset.root / parts_path), [Part.UPPER, Part.LOWER]), 2] = FILL_LEVEL
        (dataset.root / path).write_bytes(encode_lossless(image))


def explain_controls(directory: Path) -> None:
    options = {"views": 2, "poses": 2, "size": SIZE, "change": "none", "labels": ["parts"], "workers": 1}
    casebench.render_smpl(directory, train_identities=0, test_identities=IDENTITY_COUNT, **options)
    dataset = casebench.load_dataset(directory)
    print(f"| the model sees | {' | '.join(REGIONS)} |\n| --- |{' ---: |' * len(REGIONS)}")
    explain_control("the outermost columns", lambda images: images[..., [0, -1]].mean(3).flatten(1), dataset)
    explain_control("rows 8-21, columns 27-36", lambda images: images[..., 8:22, 27:37].mean((2, 3)), dataset)
    restrict_blue_channel_to_garments(dataset)
    regions = explain_control("the garments", lambda images: images[:, 2].mean(2), dataset)
    print_row("(share of the area)", [summary.area for summary in regions.values()])


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        explain_controls(Path(temporary_directory))
