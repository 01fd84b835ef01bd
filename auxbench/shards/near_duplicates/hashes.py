"""Coarse perceptual hashes of windows of a thumbnail.

A hash is the low-frequency sine transform of a window, weighted so that each frequency contributes about equally. The
sines taper to zero at the window's edges, so a hash tolerates a small error in the window's position and size.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from auxbench.numerics.rng import Integers
from auxbench.shards.near_duplicates.thumbnails import THUMBNAIL_SIZE, ExactFloats, GreyPixels

FREQUENCY_COUNT = 7  # per axis
HASH_DIMENSION = FREQUENCY_COUNT**2 - 1  # the constant term is dropped
HASH_NORM = 127
ORIENTATION_COUNT = 8
ORIENTATION_MARGIN = 10  # the error in a coefficient that `list_orientations` allows for

type Hashes = NDArray[np.int8]
type Interval = tuple[float, float]  # centre and size along one axis, as fractions of the thumbnail's side
type Window = tuple[Interval, Interval]  # rows and columns

WHOLE_WINDOW: Window = ((0.5, 1), (0.5, 1))
# Every crop that keeps 85% of a side is close to one of these.
_CROP_INTERVALS = ((0.435, 0.86), (0.48, 0.91), (0.52, 0.91), (0.565, 0.86))
INDEXED_WINDOWS: tuple[Window, ...] = (WHOLE_WINDOW, *product(_CROP_INTERVALS, _CROP_INTERVALS))
# The second window matches if the indexed image is a crop of the query.
QUERY_WINDOWS: tuple[Window, ...] = (WHOLE_WINDOW, ((0.5, 0.8), (0.5, 0.8)))

_FREQUENCIES = np.arange(FREQUENCY_COUNT)
# The amplitude spectrum of a photograph decays with about this power of the frequency.
_WEIGHTS = np.rint(8 * np.hypot(_FREQUENCIES[:, None] + 0.5, _FREQUENCIES + 0.5) ** 1.3).ravel()[1:]


def compute_hashes(pixels: GreyPixels, windows: Sequence[Window]) -> Hashes:
    """Returns the hashes of `windows` in each thumbnail of `pixels`, [thumbnail, window, HASH_DIMENSION].

    Each has a norm of about `HASH_NORM`, except that the hash of a uniform thumbnail is zero.
    """
    basis, coefficient_indices = _build_transform(tuple(windows))
    centred = pixels.astype(np.float32)
    centred -= np.rint(centred.mean(axis=(1, 2), keepdims=True))
    # Each rounding keeps the sums that follow it below 2**24.
    spectra = basis @ np.rint(centred @ basis.T.copy() / 128)
    coefficients = spectra.reshape(len(pixels), len(basis) ** 2).take(coefficient_indices, axis=1)
    weighted = np.rint(coefficients * (_WEIGHTS / 128))  # float64
    norms = np.sqrt(np.einsum("twd,twd->tw", weighted, weighted))[..., None]
    weighted *= HASH_NORM / np.maximum(norms, 1)
    return np.asarray(np.rint(weighted, out=weighted), dtype=np.int8)


def list_orientations(hashes: Hashes, margin: int = 0) -> NDArray[np.bool_]:
    """Returns which orientations make each of `hashes` canonical, to within `margin`, [hash, ORIENTATION_COUNT].

    In the canonical orientation, the first horizontal coefficient is at least the first vertical one, which is at least
    0. An image and its mirrored and rotated copies therefore have the same canonical hash.
    """
    horizontal, vertical = (
        hashes[:, _PERMUTATIONS[:, index]].astype(np.int16) * _SIGNS[:, index] for index in (0, FREQUENCY_COUNT - 1)
    )
    is_canonical: NDArray[np.bool_] = (vertical >= -margin) & (horizontal - vertical >= -1.5 * margin)
    return is_canonical


def orient_hashes(hashes: Hashes, orientations: Integers) -> Hashes:
    """Returns the hashes that the thumbnails of `hashes` have in `orientations`, [hash, HASH_DIMENSION]."""
    is_transposed = (orientations >= ORIENTATION_COUNT // 2)[:, None]
    oriented: Hashes = np.where(is_transposed, hashes.take(_PERMUTATIONS[-1], axis=1), hashes)
    oriented *= _SIGNS.take(orientations, axis=0)
    return oriented


def orient_thumbnails(pixels: GreyPixels, orientations: Integers) -> GreyPixels:
    """Returns `pixels` in `orientations`. Bit 2 transposes, then bit 1 reverses the rows and bit 0 the columns."""
    pixels = np.where((orientations & 4 > 0)[:, None, None], pixels.mT, pixels)
    pixels = np.where((orientations & 2 > 0)[:, None, None], pixels[:, ::-1], pixels)
    return np.where((orientations & 1 > 0)[:, None, None], pixels[:, :, ::-1], pixels)


@cache
def _build_transform(windows: tuple[Window, ...]) -> tuple[ExactFloats, Integers]:
    """Returns the stacked bases of the intervals of `windows`, and where each hash is in their flattened spectrum."""
    intervals = sorted({interval for window in windows for interval in window})
    shape = (len(intervals), FREQUENCY_COUNT) * 2
    indices = np.arange(np.prod(shape)).reshape(shape)
    hash_indices = [
        indices[intervals.index(rows), :, intervals.index(columns)].ravel()[1:] for rows, columns in windows
    ]
    return np.concatenate(list(map(_build_basis, intervals))), np.array(hash_indices)


def _build_basis(interval: Interval) -> ExactFloats:
    """Returns integer sines over `interval`, [FREQUENCY_COUNT, THUMBNAIL_SIZE]. All but the first have zero mean."""
    centre, size = interval
    positions = (((np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE - centre) / size + 0.5).clip(0, 1)
    sines = np.sin(np.pi * (_FREQUENCIES[:, None] + 1) * positions)
    sines[1:] -= sines[1:].sum(axis=1, keepdims=True) / sines[0].sum() * sines[0]
    return np.asarray(np.rint(100 * sines), dtype=np.float32)


def _build_orientation_tables() -> tuple[Integers, Hashes]:
    """Returns the source index and the sign of each coefficient in each orientation."""
    indices = np.arange(FREQUENCY_COUNT**2).reshape(FREQUENCY_COUNT, -1) - 1
    permutations, signs = [], []
    for permutation, row_sign, column_sign in product((indices, indices.T), (1, -1), (1, -1)):
        permutations.append(permutation.ravel()[1:])
        signs.append(np.outer(row_sign**_FREQUENCIES, column_sign**_FREQUENCIES).ravel()[1:])
    return np.array(permutations), np.array(signs, dtype=np.int8)


_PERMUTATIONS, _SIGNS = _build_orientation_tables()
