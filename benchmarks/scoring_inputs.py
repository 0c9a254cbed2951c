"""Seeded inputs for the scoring benchmarks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class CaseSize(NamedTuple):
    query_count: int
    gallery_count: int
    feature_dim: int
    identity_count: int
    signal_std: float  # of the identity centres of a good model; the noise has std 1


SIZES = {
    "small": CaseSize(600, 2400, 512, 50, 0.4),
    "market": CaseSize(3368, 15913, 2048, 750, 0.3),
    "msmt17": CaseSize(11659, 82161, 2048, 3060, 0.3),
    "narrow": CaseSize(3368, 15913, 128, 750, 0.7),
    "crowded": CaseSize(3368, 15913, 2048, 8, 0.3),
    "million": CaseSize(1000, 1_000_000, 512, 50_000, 0.55),
}
MODELS = ("good", "chance", "untrained", "binary")
CHUNK_SIZE = 1024


@dataclass(frozen=True)
class Case:
    queries: np.ndarray
    gallery: np.ndarray
    labels: tuple[np.ndarray, ...]  # query identities, gallery identities, query cameras, gallery cameras


def make_case(size_name: str, model: str, seed: int = 0) -> Case:
    """`untrained` features share a large offset, as after random initialization. `binary` ones often tie."""
    size = SIZES[size_name]
    image_count = size.query_count + size.gallery_count
    rng = np.random.default_rng(seed)
    signal_std = size.signal_std if model in ("good", "binary") else 0.03
    centres = signal_std * rng.standard_normal((size.identity_count, size.feature_dim), np.float32)
    identities = rng.integers(size.identity_count, size=image_count)
    cameras = rng.integers(6, size=image_count)
    features = np.empty((image_count, size.feature_dim), np.float32)
    for start in range(0, image_count, CHUNK_SIZE):  # in chunks, so that the scorer sets the peak memory
        rows = slice(start, start + CHUNK_SIZE)
        chunk = centres[identities[rows]] + rng.standard_normal(features[rows].shape, np.float32)
        if model == "untrained":
            chunk += 10
        if model == "binary":
            features[rows] = np.sign(chunk)
        else:
            features[rows] = chunk / np.linalg.norm(chunk, axis=1, keepdims=True)
    boundary = [size.query_count]
    labels = (*np.split(identities, boundary), *np.split(cameras, boundary))
    return Case(*np.split(features, boundary), labels)
