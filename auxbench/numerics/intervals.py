"""95% confidence intervals."""

import math

import numpy as np
from numpy.typing import ArrayLike

Z_95 = 1.96  # the two-sided 95% quantile of the standard normal distribution


def compute_mean_and_ci95(values: ArrayLike) -> tuple[float, float]:
    """Returns the mean of `values` and the half-width of its 95% confidence interval, both to 4 decimal places."""
    array = np.asarray(values, dtype=np.float64)
    return round(float(array.mean()), 4), round(Z_95 * float(array.std(ddof=1)) / math.sqrt(len(array)), 4)


def compute_wilson_interval(correct_count: int, total_count: int) -> list[float]:
    """Returns the bounds of the 95% Wilson score interval of `correct_count` / `total_count`, in percent.

    Unlike the normal approximation, it is valid for small counts and for an accuracy of 0% or 100%.
    """
    center = correct_count + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(correct_count * (total_count - correct_count) / total_count + Z_95**2 / 4)
    return [round(100 * (center + sign * half_width) / (total_count + Z_95**2), 2) for sign in (-1, 1)]
