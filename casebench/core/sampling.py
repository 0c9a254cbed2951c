"""A stateless random number generator: each value is a SplitMix64 hash of its keys and its name.

NumPy does not guarantee stable streams across releases, which a benchmark requires. These values do not
depend on the platform or the call order, and sampling a new variable changes no other.

Every string key and every `name` is part of the seed: renaming one changes the generated datasets.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Columns = dict[str, np.ndarray]

Row = Mapping[str, Any]


def _mix_key(state: np.ndarray, key: ArrayLike) -> np.ndarray:
    integer_key = zlib.crc32(key.encode()) if isinstance(key, str) else key
    x = (state ^ np.asarray(integer_key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class KeyedRng:
    """Samples one value for each element of the broadcast `keys`: strings, integers or integer arrays."""

    def __init__(self, *keys: ArrayLike) -> None:
        self._state = np.zeros(1, np.uint64)
        for key in keys:
            self._state = _mix_key(self._state, key)

    def fold_in(self, *keys: ArrayLike) -> KeyedRng:
        """Return an independent generator derived from this one and `keys`."""
        return KeyedRng(self._state, *keys)

    def uniform(self, name: str, low: Any = 0.0, high: Any = 1.0) -> np.ndarray:
        return low + (high - low) * ((_mix_key(self._state, name) >> np.uint64(11)) * 2.0**-53)

    def normal(self, name: str, mean: Any = 0.0, std: Any = 1.0) -> np.ndarray:
        """Sample an approximate normal (Irwin-Hall, n = 3), bounded by `mean` +/- 3 `std`."""
        uniform_sum = self.uniform(name + "0") + self.uniform(name + "1") + self.uniform(name + "2")
        return mean + std * (2 * uniform_sum - 3)

    def bernoulli(self, name: str, probability: Any) -> np.ndarray:
        return self.uniform(name) < probability

    def integer(self, name: str, high: int = 2**31) -> np.ndarray:
        """Sample integers in [0, `high`)."""
        return (_mix_key(self._state, name) % np.uint64(high)).astype(np.int64)

    def choice(self, name: str, weights: Mapping[Any, int]) -> np.ndarray:
        """Sample keys of `weights`, with probabilities proportional to their values."""
        population = np.repeat(np.array(list(weights)), list(weights.values()), axis=0)
        return population[self.integer(name, len(population))]


def from_row[T](cls: type[T], row: Row) -> T:
    """Return an instance of the dataclass `cls`, with each field read from the column of the same name."""
    return cls(*[row[name] for name in cls.__match_args__])  # type: ignore[attr-defined]
