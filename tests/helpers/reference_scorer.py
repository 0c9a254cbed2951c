"""Unoptimized reference implementations of the ranking core, and random inputs for them."""

import numpy as np


def compute_distances(queries, gallery, metric="euclidean"):
    """Return squared Euclidean or cosine distances, in extended precision."""
    queries = np.asarray(queries, np.longdouble)
    gallery = np.asarray(gallery, np.longdouble)
    if metric == "euclidean":
        return np.array([((gallery - query) ** 2).sum(axis=1) for query in queries])
    gallery = _normalize_rows(gallery)
    return np.array([1 - (gallery * query).sum(axis=1) for query in _normalize_rows(queries)]).round(16)


def _normalize_rows(vectors):
    return vectors / np.sqrt((vectors**2).sum(axis=1, keepdims=True)).clip(1e-300)


def compute_metrics(distances, labels, protocol="market", optimistic=False):
    """Return the first match's rank, step AP, trapezoid AP and INP of each query that has a match."""
    metrics = []
    for query, row in enumerate(distances):
        same_identity, same_camera, same_outfit = (
            labels[f"gallery_{name}"] == labels[f"query_{name}"][query]
            for name in ("ids", "cameras", "outfits")
        )
        excluded_outfits = {"market": False, "same-clothes": ~same_outfit, "clothes-changing": same_outfit}
        is_junk = same_identity & (same_camera | excluded_outfits[protocol])
        is_valid = ~is_junk & (labels["gallery_ids"] != -1)
        is_match = same_identity[is_valid]
        order = np.lexsort((is_match != optimistic, row[is_valid]))
        ranks = np.flatnonzero(is_match[order]) + 1
        if len(ranks):
            step_ap = np.mean([i / r for i, r in enumerate(ranks, 1)])
            previous_precision = np.mean([(i - 1) / (r - 1) if r > 1 else 1 for i, r in enumerate(ranks, 1)])
            metrics.append((ranks[0], step_ap, (step_ap + previous_precision) / 2, len(ranks) / ranks[-1]))
    return np.array(metrics)


def compute_reranked_distances(queries, gallery, k1, k2, blend):
    """Return the k-reciprocal distances of Zhong et al., using Python sets and dense matrices."""
    features = np.concatenate([queries, gallery])
    distances = compute_distances(features, features).astype(float)
    distances /= distances.max(axis=1, keepdims=True)
    order = distances.argsort(axis=1)

    def find_reciprocal_set(i, k):
        return {j for j in order[i, : k + 1] if i in order[j, : k + 1]}

    encodings = np.zeros_like(distances)
    for i in range(len(features)):
        full_set = find_reciprocal_set(i, k1)
        expanded_set = set(full_set)
        for j in full_set:
            half_set = find_reciprocal_set(j, round(k1 / 2))
            if len(half_set & full_set) > 2 / 3 * len(half_set):
                expanded_set |= half_set
        members = list(expanded_set)
        weights = np.exp(-distances[i, members])
        encodings[i, members] = weights / weights.sum()
    encodings = encodings[order[:, :k2]].mean(axis=1)
    intersections = np.array([np.minimum(row, encodings).sum(axis=1) for row in encodings])
    unions = np.array([np.maximum(row, encodings).sum(axis=1) for row in encodings])
    jaccard_distances = 1 - intersections / unions
    return ((1 - blend) * jaccard_distances + blend * distances)[: len(queries), len(queries) :]


def sample_labels(rng, query_count, gallery_size, identity_count):
    """Return random labels that include junk identity -1. The first query has a match in every protocol."""
    labels = {
        f"{split}_{name}": rng.integers(low, high, count)
        for split, count in (("query", query_count), ("gallery", gallery_size))
        for name, low, high in (("ids", -1, identity_count), ("cameras", 0, 3), ("outfits", 0, 2))
    }
    labels["query_ids"][0] = 0
    labels["query_cameras"][0] = 0
    labels["gallery_ids"][:2] = 0
    labels["gallery_cameras"][:2] = 1
    labels["gallery_outfits"][:2] = 0, 1
    return labels


def sample_features(rng, labels, feature_dim, centre_std=1.0):
    """Return query and gallery features: a random centre per identity, plus unit Gaussian noise."""
    centre_count = labels["gallery_ids"].max() + labels["query_ids"].max() + 2
    centres = centre_std * rng.standard_normal((centre_count, feature_dim))
    split_means = (centres[labels[f"{split}_ids"]] for split in ("query", "gallery"))
    return [(means + rng.standard_normal(means.shape)).astype(np.float32) for means in split_means]


def permute_gallery_labels(labels, order):
    return {name: values[order] if name.startswith("gallery") else values for name, values in labels.items()}
