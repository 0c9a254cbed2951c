"""Seeded mutations of bytes, JSON and arrays, for the fuzzer."""

import json
import re

import numpy as np

NUMBER_TOKENS = ("nan", "inf", "-1", "0", "1e999", "1e-999", "1e308", "9" * 30, "1,5", "null")
TEXT_TOKENS = ("", "..", "query", "train", "rank", "method", "f0", "é", "٣", "\ufeff", "\u2028")
TOKENS = [
    *(token.encode() for token in (*NUMBER_TOKENS, *TEXT_TOKENS)),
    *(bytes([byte]) for byte in b"\0\xff\r\n\t \"',;|/\\._-=[]{}*^$"),
    *(b"\r\n", b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"x" * 5000),
]
JSON_VALUES = [
    *(None, True, -1, 0, 2**64, 1.5, 1e308, float("nan")),
    *("", "x", "../x", "\ud800", [], [[]], [1], {}),
]
NUMBERS = [0, -1, 1, 7, 1000, 2**31 - 1, 1e-30, 1e30, 1e300, np.nan, np.inf]
DTYPES = ["?", "i1", "u2", "i8", "u8", "f2", "f4", ">f8", "c16", "U3", "S3", "M8[s]", "O", "f4,f4"]
FIELD_PATTERN = re.compile(rb"[^,\n _/]+")


def mutate_bytes(rng, data):
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        # Headers and trailers hold most of a large file's structure.
        max_offset = min(len(data), rng.choice([200, 2000, len(data), len(data)]))
        offset = rng.randint(0, max_offset)
        start = rng.choice([offset, len(data) - offset])
        end = start + rng.choice([0, 1, 1, 4, 40])
        copy_start = rng.randint(0, len(data))
        if rng.random() < 0.4 and (field := FIELD_PATTERN.search(data, data.rfind(b",", 0, start) + 1)):
            start, end = field.span()
        token = rng.choice(TOKENS)
        replacement = rng.choice(
            [token, token, token, rng.randbytes(end - start), data[copy_start : copy_start + 40], b""]
        )
        data = data[:start] + (replacement + data[end:] if rng.random() < 0.95 else b"")
    return data


def mutate_lines(rng, data):
    lines = data.splitlines(keepends=True)
    if rng.random() < 0.8:
        return mutate_bytes(rng, data)
    start = rng.randrange(len(lines))
    lines[start : start + rng.choice([0, 1, len(lines)])] = rng.choices(lines, k=rng.randrange(3))
    return b"".join(lines)


def mutate_json(rng, data):
    def mutate_node(node):
        if not (isinstance(node, dict | list) and node) or rng.random() < 0.1:
            return rng.choice(JSON_VALUES)
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if rng.random() < 0.1:
            del node[key]
        else:
            node[key] = mutate_node(node[key])
        return node

    if rng.random() < 0.3:
        return mutate_bytes(rng, data)
    return json.dumps(mutate_node(json.loads(data))).encode()


def mutate_arrays(rng, arrays):
    """Mutate one of `arrays`. An archive's checksums would reject most mutations of its bytes."""
    key = rng.choice(sorted(arrays))
    array = np.array(arrays[key])
    other_arrays = {name: arrays[name] for name in arrays if name != key}
    axis = rng.randrange(array.ndim or 1)
    start = rng.randrange(array.size)

    def overwrite_elements():
        value = np.array(rng.choice(NUMBERS)).astype(array.dtype)
        array.flat[start : start + rng.choice([1, 1, 50, array.size])] = value
        return array

    mutations = [
        *[overwrite_elements] * 4,
        lambda: array * rng.choice(NUMBERS),
        lambda: array.astype(rng.choice(DTYPES)),
        lambda: array.take(range(rng.choice([0, 1, 2, start % array.shape[axis]])), axis),
        lambda: np.repeat(array, 2, axis),
        lambda: np.flip(array, axis),
        lambda: rng.choice([array.T, array.ravel(), array[None], array.flat[0]]),
    ]
    try:
        with np.errstate(all="ignore"):
            return other_arrays | {key: rng.choice(mutations)()}
    except TypeError, ValueError, IndexError, OverflowError:  # the mutation does not apply to this array
        return other_arrays
