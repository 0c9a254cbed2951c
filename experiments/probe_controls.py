"""Probe control models whose results are known, then time the whole command for a ResNet-18.

python -m experiments.probe_controls
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import casebench
from casebench.datasets.images import read_image, read_labels
from casebench.geometry.mesh import Part
from casebench.methods.handcrafted.histogram import compute_colour_histogram

REGIONS = {
    "clothes histogram": [Part.UPPER, Part.LOWER, Part.SHOES],
    "background histogram": [Part.BACKGROUND],
}
TIMED_MODEL = "resnet18.a1_in1k"


def probe_control_models(directory: Path) -> None:
    dataset_directory = directory / "dataset"
    casebench.make_probe(dataset_directory, labels=["parts"])
    images = casebench.load_dataset(dataset_directory).images
    embeddings = {name: [] for name in REGIONS}
    touches_border = []
    for path, parts_path in images.select("path", "parts_path").iter_rows():
        image = read_image(dataset_directory / path)
        labels = read_labels(dataset_directory / parts_path)
        touches_border.append(labels[[0, -1]].any() or labels[:, [0, -1]].any())
        for name, region in REGIONS.items():
            embeddings[name].append(compute_colour_histogram(image, np.isin(labels, region)))
    body = images.select("age", "bmi", "muscle").to_numpy()
    embeddings["true body parameters"] = body / body.std(0)
    for name, values in embeddings.items():
        casebench.write_embeddings(directory / f"{name}.npz", images["path"], values)
    for model in casebench.probe(
        [directory / f"{name}.npz" for name in embeddings], dataset_directory
    ).models:
        print(f"{model.model}: matches the identity {model.chooses_person.value:.1%}")
        for factor, effect in model.factors.items():
            print(f"  {factor:15} shift {effect.shift.value:6.1%}, cost {effect.rank1_cost.value:6.1%}")
    print(f"The avatar touches the border in {np.mean(touches_border):.1%} of the images.")


def time_probe_command() -> None:
    wall_start = time.perf_counter()
    cpu_start = sum(os.times()[:4])
    subprocess.run([sys.executable, "-m", "casebench", "probe", TIMED_MODEL], check=True, capture_output=True)
    seconds = time.perf_counter() - wall_start
    cpu_seconds = sum(os.times()[:4]) - cpu_start
    print(f"casebench probe {TIMED_MODEL}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        probe_control_models(Path(temporary_directory))
    time_probe_command()
