"""Counter-based random sampling: every sample is a pure function of a 64-bit key.

numpy's generators may change between releases, and episodes must not. These functions use SplitMix64 (Steele, Lea and
Flood 2014) as a hash, so samples can be computed independently and in any order.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Integers = NDArray[np.int64]
type Keys = NDArray[np.uint64]


def make_key(*labels: object) -> Keys:
    """Hashes the string forms of `labels` to a key of shape [1]."""
    digest = hashlib.sha256("/".join(map(str, labels)).encode()).digest()
    return np.array([int.from_bytes(digest[:8], "big")], dtype=np.uint64)


def derive_keys(keys: Keys, counters: ArrayLike) -> Keys:
    """Returns the outputs at positions `counters` of the streams seeded with `keys`. The arguments are broadcast."""
    state = keys + (np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def sample_without_replacement(keys: Keys, sizes: ArrayLike, count: int) -> Integers:
    """Samples distinct integers from `range(size)` for each key.

    Args:
        keys: The keys, of any shape.
        sizes: The size of each key's range, broadcast with `keys`.
        count: Number of samples per key. Increasing it does not change the earlier samples.

    Returns:
        The samples, [*keys.shape, count], padded with -1 where `count` exceeds the size.
    """
    remaining_counts = np.asarray(sizes)[..., None] - np.arange(count)
    random_values = derive_keys(keys[..., None], np.arange(count))
    ranks = (random_values % np.maximum(remaining_counts, 1).astype(np.uint64)).astype(np.int64)
    # Each sample is a rank among the values not yet sampled. Skipping past the earlier samples converts it to a value.
    for index in reversed(range(count - 1)):
        ranks[..., index + 1 :] += ranks[..., index + 1 :] >= ranks[..., index, None]
    samples: Integers = np.where(remaining_counts > 0, ranks, -1)
    return samples


class Permutation:
    """A random permutation of `range(size)`, seeded with `key`. It is computed on indexing, in constant memory."""

    ROUND_COUNT = 8

    def __init__(self, size: int, key: Keys) -> None:
        self._size, self._round_keys = size, derive_keys(key, np.arange(self.ROUND_COUNT))
        self._half_bits = max(4, ((size - 1).bit_length() + 1) // 2)

    def __getitem__(self, indices: Integers) -> Integers:
        if (indices >= self._size).any():  # the loop below might never terminate for such an index
            raise IndexError(f"Index {indices.max()} is out of range for a permutation of size {self._size}")
        # A Feistel network permutes the next power of four. It is applied again to values that are out of range
        # (cycle walking).
        values, pending = indices.copy(), np.arange(len(indices))
        mask = (1 << self._half_bits) - 1
        while len(pending):
            high, low = values[pending] >> self._half_bits, values[pending] & mask
            for key in self._round_keys[:, None]:
                high, low = low, high ^ (derive_keys(key, low).view(np.int64) & mask)
            values[pending] = high << self._half_bits | low
            pending = pending[values[pending] >= self._size]
        return values


def sample_from_groups(keys: Keys, sizes: Integers, count: int) -> tuple[Integers, Integers]:
    """Samples distinct items uniformly from the union of several groups, for each key.

    Args:
        keys: The keys, [key].
        sizes: Number of items in each of a key's groups, [key, group].
        count: Number of samples per key.

    Returns:
        The group index of each sample, and its index within that group, both [key, count].
    """
    ends = sizes.cumsum(axis=1)
    samples = sample_without_replacement(keys, ends[:, -1], count)
    group_indices = np.stack([np.searchsorted(*pair, side="right") for pair in zip(ends, samples, strict=True)])
    return group_indices, samples - np.take_along_axis(ends - sizes, group_indices, axis=1)


def to_uniform(keys: Keys) -> NDArray[np.float64]:
    """Converts `keys` to uniform floats in [0, 1), with the same shape."""
    return (keys >> np.uint64(11)).astype(np.float64) / (1 << 53)
