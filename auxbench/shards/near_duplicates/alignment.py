"""Aligns pairs of thumbnails, and measures how well their fine detail agrees."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from auxbench.shards.near_duplicates.thumbnails import (
    INTERPOLATION_SCALE,
    THUMBNAIL_SIZE,
    ExactFloats,
    GreyPixels,
    build_interpolation_matrices,
)

MARGIN = 3  # pixels at each edge of the first thumbnail that are not compared
MAX_DISPLACEMENT = 6  # pixels by which either end of the compared region may move
DISPLACEMENT_STEP = 2 / 3
NOISE_LEVEL = 2  # grey levels; weaker detail is not amplified
MAX_DETAIL = 24  # keeps the sums of products below 2**24
PASS_COUNT = 4
MIN_ROUGHNESS = 0.65  # about 99% of photographs are rougher
FINE_SIGMA, COARSE_SIGMA, CONTRAST_SIGMA = 0.7, 1.6, 2.0
GREY_LEVEL_SCALE, BLUR_SCALE = 16, 256  # fixed-point scales

_PIXEL_INDICES = np.arange(THUMBNAIL_SIZE)
_REGION = slice(MARGIN, THUMBNAIL_SIZE - MARGIN)


def measure_similarities(first: GreyPixels, second: GreyPixels) -> NDArray[np.float64]:
    """Returns the correlation of the detail of each pair in `first` and `second` at their best alignment, [pair].

    The alignment shifts and scales each axis of `second`. The axes are searched in turn. Two smooth images can
    correlate well by chance, so their distance from 1 is scaled up by how far they fall short of `MIN_ROUGHNESS`.
    """
    warps = _build_warps()
    reference, detail = _extract_detail(first)[:, _REGION, _REGION], _extract_detail(second)
    roughness = np.maximum(_measure_roughness(reference), _measure_roughness(detail[:, _REGION, _REGION]))
    # The first pass blurs the rows, because they are not aligned yet.
    warp = _build_blur_matrix(CONTRAST_SIGMA)[_REGION]
    scale = BLUR_SCALE
    for _ in range(PASS_COUNT):
        aligned = np.rint(warp @ detail / scale)
        cross_products = (reference.mT @ aligned).reshape(len(first), warps[0].size)
        warp = warps[(cross_products @ warps.reshape(len(warps), -1).T).argmax(axis=1)]
        reference, detail, scale = reference.mT, detail.mT, INTERPOLATION_SCALE
    aligned = np.rint(warp @ aligned.mT / INTERPOLATION_SCALE)
    energies = _sum_products(reference, reference) * _sum_products(aligned, aligned)
    correlations = _sum_products(reference, aligned) / np.sqrt(np.maximum(energies, 1))
    return np.asarray(1 - (1 - correlations) * MIN_ROUGHNESS / roughness.clip(0.01, MIN_ROUGHNESS))


def _measure_roughness(detail: ExactFloats) -> NDArray[np.float64]:
    """Returns the energy of the differences between adjacent pixels of `detail`, relative to its own, [thumbnail]."""
    vertical, horizontal = np.diff(detail, axis=1), np.diff(detail, axis=2)
    difference_energy = _sum_products(vertical, vertical) + _sum_products(horizontal, horizontal)
    return difference_energy / np.maximum(_sum_products(detail, detail), 1)


def _sum_products(first: ExactFloats, second: ExactFloats) -> NDArray[np.float64]:
    return np.asarray(np.einsum("pyx,pyx->p", first, second), dtype=np.float64)


def _extract_detail(pixels: GreyPixels) -> ExactFloats:
    """Band-pass filters `pixels` and normalizes the local contrast, so that one strong outline cannot dominate."""
    values = GREY_LEVEL_SCALE * pixels.astype(np.float32)
    band = _blur(values, FINE_SIGMA) - _blur(values, COARSE_SIGMA)
    contrast = _blur(abs(band), CONTRAST_SIGMA) + NOISE_LEVEL * GREY_LEVEL_SCALE
    detail: ExactFloats = np.rint(MAX_DETAIL // 2 * band / contrast).clip(-MAX_DETAIL, MAX_DETAIL)
    return detail


def _blur(values: ExactFloats, sigma: float) -> ExactFloats:
    matrix = _build_blur_matrix(sigma)
    blurred: ExactFloats = np.rint(matrix @ np.rint(values @ matrix.T.copy() / BLUR_SCALE) / BLUR_SCALE)
    return blurred


@cache
def _build_blur_matrix(sigma: float) -> ExactFloats:
    """Returns Gaussian weights whose rows each sum to `BLUR_SCALE`, [THUMBNAIL_SIZE, THUMBNAIL_SIZE]."""
    weights = np.exp(-0.5 * ((_PIXEL_INDICES[:, None] - _PIXEL_INDICES) / sigma) ** 2)
    matrix: ExactFloats = np.rint(BLUR_SCALE * weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    matrix += np.diag(BLUR_SCALE - matrix.sum(axis=1))
    return matrix


@cache
def _build_warps() -> ExactFloats:
    """Returns the candidate resamplings of one axis, [warp, compared pixel, THUMBNAIL_SIZE]."""
    step_count = round(MAX_DISPLACEMENT / DISPLACEMENT_STEP)
    steps = DISPLACEMENT_STEP * np.arange(-step_count, step_count + 1)
    starts, ends = (grid.ravel() for grid in np.meshgrid(steps, steps))
    is_plausible = (abs(starts - ends) <= MAX_DISPLACEMENT) & (abs(starts + ends) <= MAX_DISPLACEMENT + 1)
    positions = _PIXEL_INDICES[_REGION]
    fractions = (positions - positions[0]) / (len(positions) - 1)
    return build_interpolation_matrices(
        positions + starts[is_plausible, None] * (1 - fractions) + ends[is_plausible, None] * fractions
    )
