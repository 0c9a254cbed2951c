"""SIMD vectors, and the kernels that use them, against NumPy on seeded inputs."""

import numpy as np
import pytest

from casebench.geometry.jit import jit_kernel
from casebench.geometry.noise import smoothstep
from casebench.geometry.simd import LANE_COUNT, gather_vectors, load_vector, store_vector
from casebench.people.skeleton import JOINT_COUNT
from casebench.people.skinning import bind_vertices
from casebench.render.fragments import COLUMN_BITS, COUNT_BITS, DEPTH_TOLERANCE, collect_fragments
from casebench.render.rasterizer import FACE_BITS, FACE_MASK


@jit_kernel
def sum_gathered_columns(values, starts):
    a, b, c, d, e = gather_vectors(values, load_vector(starts, 0), 5)
    result = np.empty(LANE_COUNT, np.float32)
    store_vector(result, 0, (a + b - a) / c + max(d, 3 * e))
    return result


def collect_fragments_reference(keys, layers, width, height, key_tolerance):
    """Yield (key, row, column, sample count) of each fragment."""
    for row, column in np.ndindex(height, width):
        samples = keys[row // 2, column // 2].reshape(2, 2, 4)[row % 2, column % 2]
        samples = samples[samples > 0]
        front_key = samples.max(initial=0)
        is_same_layer = layers[samples & FACE_MASK] == layers[front_key & FACE_MASK]
        is_front = is_same_layer & (front_key - samples < key_tolerance)
        for group in (samples[is_front], samples[~is_front]):
            if len(group):
                yield group.max(), row, column, len(group)


def test_vector_arithmetic_rounds_as_written():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=200) * 10 ** rng.uniform(-4, 4, 200)).astype(np.float32)
    for starts in rng.integers(0, 196, (20, LANE_COUNT), np.int32):
        a, b, c, d, e = values[starts + np.arange(5)[:, None]]
        np.testing.assert_array_equal(
            sum_gathered_columns(values, starts), (a + b - a) / c + np.maximum(d, 3 * e)
        )


@pytest.mark.parametrize("seed", range(8))
def test_collect_fragments_matches_reference(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(1, 22, 2).tolist()
    shape = (height + 1) // 2, (width + 1) // 2, 16
    keys = rng.integers(1, 300, shape, np.uint32) << FACE_BITS | rng.integers(0, 6, shape, np.uint32)
    keys *= rng.random(shape) < seed / 7  # from an empty raster to a full one
    layers = np.array([0, 0, 0, 0, 1, 2], np.uint8)

    fragment_keys, footprints, count = collect_fragments(keys, layers, width, height, 100.5 / DEPTH_TOLERANCE)
    pixels, sample_counts = np.divmod(footprints[:count], 2**COUNT_BITS)
    actual = zip(fragment_keys[:count], *np.divmod(pixels, 2**COLUMN_BITS), sample_counts, strict=True)
    assert list(actual) == list(collect_fragments_reference(keys, layers, width, height, 100 << FACE_BITS))


@pytest.mark.parametrize("vertex_count", [1, 8, 21])
def test_bind_vertices_keeps_largest_weights_in_stable_order(vertex_count):
    weights = (
        np.random.default_rng(vertex_count).integers(1, 9, (vertex_count, JOINT_COUNT)).astype(np.float32)
    )
    binding = bind_vertices(np.zeros((vertex_count, 3), np.float32), weights)
    expected_bones = np.argsort(-weights, axis=1, kind="stable")[:, :4]
    expected_weights = np.take_along_axis(weights, expected_bones, 1)
    np.testing.assert_array_equal(binding.bone_indices, expected_bones)
    np.testing.assert_allclose(
        binding.bone_weights, expected_weights / expected_weights.sum(1)[:, None], 1e-6
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_smoothstep_equals_numpy_expression_for_any_layout(dtype):
    values = np.random.default_rng(0).normal(size=(5, 6, 7)).astype(dtype)
    for x in (values, values.transpose(1, 2, 0), values[::-1, :, ::2], values[0, 0, 0]):
        t = ((x - 0.7) / (-0.4 - 0.7)).clip(0, 1)
        np.testing.assert_array_equal(smoothstep(x, 0.7, -0.4), t * t * (3 - 2 * t), strict=True)
