"""Closed-form linear classifiers and their exact leave-one-out scores. Leading dimensions of `vectors` are episodes."""

from typing import NamedTuple

import torch
from torch import Tensor

LDA_SHRINKAGE = 0.3  # the default penalty of `fit_lda`, in multiples of the within-class variance
EPSILON = 1e-12
MIN_VARIANCE = 1e-8  # of a set of identical vectors, which would otherwise be rounding error or zero


class LinearFit(NamedTuple):
    """A linear classifier. `held_out_scores` are those that each of its images gets from a fit without that image."""

    weights: Tensor  # [..., channel, class]
    biases: Tensor  # [..., 1, class]
    held_out_scores: Tensor | None = None  # [..., image, class]; meaningless for the only image of a class

    def compute_scores(self, vectors: Tensor) -> Tensor:
        """Return the scores, [..., image, class], of `vectors`, [..., image, channel]."""
        return vectors @ self.weights + self.biases


def compute_total_variance(vectors: Tensor) -> Tensor:
    """Return the unbiased variance of `vectors`, [..., image, channel], summed over channels, as [..., 1, 1]."""
    squares = (vectors - vectors.mean(dim=-2, keepdim=True)).square().sum(dim=(-2, -1), keepdim=True)
    return (squares / max(vectors.shape[-2] - 1, 1)).clamp(min=MIN_VARIANCE)


def compute_class_means(vectors: Tensor, targets: Tensor) -> Tensor:
    """Average `vectors`, [..., image, channel], by their one-hot `targets`, [image, class]."""
    return (targets / targets.sum(dim=0)).T @ vectors


def estimate_within_class_variance(vectors: Tensor, targets: Tensor) -> Tensor:
    """Return the variance of `vectors` about the means of their one-hot `targets`, summed over channels: [..., 1, 1].

    Half the total variance counts as one observation, so that the estimate exists with one image per class.
    """
    residuals = vectors - targets @ compute_class_means(vectors, targets)
    squares = residuals.square().sum(dim=(-2, -1), keepdim=True)
    return (squares + compute_total_variance(vectors) / 2) / (targets.shape[0] - targets.shape[1] + 1)


def apply_precision(rows: Tensor, penalty: Tensor | float, vectors: Tensor) -> Tensor:
    """Return `vectors @ inverse(rows.mT @ rows + penalty * I)`, by factorizing the smaller Gram matrix of `rows`."""
    is_dual = rows.shape[-2] < rows.shape[-1]
    gram = rows @ rows.mT if is_dual else rows.mT @ rows
    gram = gram + penalty * torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    solution: Tensor = torch.linalg.solve_ex(gram, vectors @ rows.mT if is_dual else vectors, left=False).result
    return (vectors - solution @ rows) / penalty if is_dual else solution


def fit_ridge(
    vectors: Tensor, targets: Tensor, penalty: Tensor | float, nuisance: Tensor | None = None, hold_out: bool = False
) -> LinearFit:
    """Fit ridge regression with an unpenalized intercept.

    Args:
        vectors: [..., image, channel].
        targets: One-hot labels, [image, class].
        penalty: The L2 penalty, a scalar or [..., 1, 1].
        nuisance: Differences between vectors, [..., difference, channel], that should not change the scores.
        hold_out: Whether to compute `held_out_scores`.
    """
    mean, frequencies = vectors.mean(dim=-2, keepdim=True), targets.mean(dim=-2, keepdim=True)
    centred = vectors - mean
    rows = centred if nuisance is None else torch.cat([centred, nuisance], dim=-2)
    whitened = apply_precision(rows, penalty, centred)
    weights = whitened.mT @ targets
    fit = LinearFit(weights, frequencies - mean @ weights)
    if not hold_out:
        return fit
    leverages = _multiply_rows(whitened, centred) + 1 / targets.shape[-2]
    errors = (targets - frequencies - centred @ weights) / (1 - leverages).clamp(min=EPSILON)
    return fit._replace(held_out_scores=targets - errors)


def fit_lda(
    vectors: Tensor, targets: Tensor, penalty: Tensor, nuisance: Tensor | None = None, hold_out: bool = False
) -> LinearFit:
    """Fit linear discriminant analysis with unit-length class directions. The arguments are those of `fit_ridge`.

    Vectors are centred, and whitened by `I + scatter / penalty`, where the scatter is that of `nuisance` and of the
    images about their class means. A score is the length of a whitened vector's projection on a whitened class mean.

    The centre weights each class by the square root of its image count, and held-out scores keep the image weights.
    The plain mean would lie inside a large class, and equal class weights would favour it over a noisy small one.
    """
    class_counts = targets @ targets.sum(dim=0)[:, None]
    image_weights = class_counts.rsqrt() / class_counts.rsqrt().sum()
    mean = image_weights.T @ vectors
    centred = vectors - mean
    class_means = compute_class_means(centred, targets)
    residuals = centred - targets @ class_means
    rows = residuals if nuisance is None else torch.cat([residuals, nuisance], dim=-2)
    inputs = torch.cat([class_means, residuals], dim=-2) if hold_out else class_means
    whitened = penalty * apply_precision(rows, penalty, inputs)
    whitened_means, whitened_residuals = whitened.tensor_split([targets.shape[1]], dim=-2)
    squared_norms = _multiply_rows(whitened_means, class_means).mT
    weights = whitened_means.mT * squared_norms.clamp(min=EPSILON).rsqrt()
    fit = LinearFit(weights, -mean @ weights)
    if not hold_out:
        return fit

    # Without image x, whose residual is r, the offset of class mean m from the centre is m + a * x - b * r.
    other_counts = (class_counts - 1).clamp(min=1)
    a, b = image_weights / (1 - image_weights).clamp(min=EPSILON), targets / other_counts
    xm, rm = centred @ whitened_means.mT, residuals @ whitened_means.mT
    xr, rr = _multiply_rows(centred, whitened_residuals), _multiply_rows(residuals, whitened_residuals)
    xx = xr + _multiply_rows(xm, targets)
    image_products, residual_products = xm + a * xx - b * xr, rm + a * xr - b * rr
    squared_norms = squared_norms + a * (xm + image_products) - b * (rm + residual_products)
    # The scatter loses a multiple of r r', which the Sherman-Morrison formula applies to each inner product.
    corrections = residual_products / (penalty * other_counts / class_counts - rr).clamp(min=EPSILON)
    squared_norms = (squared_norms + corrections * residual_products).clamp(min=EPSILON)
    return fit._replace(held_out_scores=(1 + a) * (image_products + corrections * xr) * squared_norms.rsqrt())


def _multiply_rows(left: Tensor, right: Tensor) -> Tensor:
    """Return the inner products of corresponding rows, [..., row, 1]."""
    return (left * right).sum(dim=-1, keepdim=True)
