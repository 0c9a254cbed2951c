"""Measure thumbnail distances on both sides of the audit's duplicate threshold, which is 1.

python -m experiments.audit_duplicates DATASET...
"""

import argparse
import io

import numpy as np
from PIL import Image
from sklearn.neighbors import NearestNeighbors

import casebench
from casebench.datasets.images import read_image
from casebench.studies.audit.features import make_thumbnail
from casebench.studies.audit.leakage import compute_thumbnail_distance

SAMPLE_SIZE = 500
# (JPEG quality, scale factor)
ENCODINGS = [(90, 1), (75, 1), (50, 1), (30, 1), (75, 0.5), (75, 0.8), (75, 2)]


def reencode_jpeg(image: np.ndarray, quality: int, scale: float) -> np.ndarray:
    pil_image = Image.fromarray(image)
    file = io.BytesIO()
    pil_image.resize([round(scale * length) for length in pil_image.size]).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def print_distances(path: str) -> None:
    dataset = casebench.load_dataset(path)
    queries, gallery = (
        np.array([make_thumbnail(read_image(dataset.root / name)) for name in rows["path"]])
        for rows in (dataset.queries, dataset.gallery)
    )
    print(dataset.name)
    gallery_index = NearestNeighbors(n_neighbors=1).fit(gallery.reshape(len(gallery), -1).astype(float))
    nearest = gallery_index.kneighbors(queries.reshape(len(queries), -1).astype(float))[1][:, 0]
    distances = compute_thumbnail_distance(queries, gallery[nearest])
    is_distinct = np.zeros(len(queries), bool)
    for label in ("camera", "identity"):
        is_distinct |= dataset.queries[label].to_numpy() != dataset.gallery[label].to_numpy()[nearest]
    print(f"  closest pair that differs in identity or camera: {distances[is_distinct].min():.2f}")

    sample_indices = np.unique(np.arange(SAMPLE_SIZE) * len(queries) // SAMPLE_SIZE)
    images = [read_image(dataset.root / name) for name in dataset.queries["path"][sample_indices]]
    for quality, scale in ENCODINGS:
        thumbnails = np.array([make_thumbnail(reencode_jpeg(image, quality, scale)) for image in images])
        distances = compute_thumbnail_distance(queries[sample_indices], thumbnails)
        recall = np.mean(distances <= 1)
        print(f"  quality {quality}, scale {scale}: up to {distances.max():.2f}, {recall:.1%} detected")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    for path in parser.parse_args().datasets:
        print_distances(path)
