"""Centroid refinement with unlabelled feature vectors, batched over episodes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

MAX_NEWTON_STEPS, TOLERANCE = 200, 1e-6


def compute_squared_distances(vectors: Tensor, centroids: Tensor) -> Tensor:
    """Compute squared Euclidean distances, [episode, vector, centroid].

    `vectors` is [episode, vector, channel], and `centroids` is [episode, centroid, channel].
    """
    squared_norm_sums = vectors.norm(dim=-1).square()[..., None] + centroids.norm(dim=-1).square()[:, None]
    return torch.baddbmm(squared_norm_sums, vectors, centroids.mT, alpha=-2)


def compute_episode_means(vectors: Tensor, mask: Tensor | None = None) -> Tensor:
    """Average `vectors`, [episode, ..., channel], where `mask`, [episode, ...], is true. Dimensions are kept."""
    dimensions = tuple(range(1, vectors.ndim - 1))
    if mask is None:
        return vectors.mean(dim=dimensions, keepdim=True)
    weights = mask[..., None]
    return (vectors * weights).sum(dim=dimensions, keepdim=True) / weights.sum(dim=dimensions, keepdim=True)


def refine_centroids(
    support: Tensor,
    unlabelled: Tensor,
    compute_assignments: Callable[[Tensor], Tensor],
    steps: float,
    rate: float,
    support_mask: Tensor | None = None,
) -> Tensor:
    """Run soft k-means, starting from the support means.

    Args:
        support: [episode, way, shot, channel].
        unlabelled: [episode, image, channel].
        compute_assignments: Maps centroids to the soft assignments of `unlabelled`, [episode, image, way].
        steps: Number of iterations, rounded down.
        rate: Fraction of the distance to its new weighted mean that a centroid moves in each iteration.
        support_mask: [episode, way, shot]. False for padding.

    Returns:
        The centroids, [episode, way, channel].
    """
    weights = torch.ones_like(support[..., :1]) if support_mask is None else support_mask[..., None]
    support_sums, shots = (support * weights).sum(dim=2), weights.sum(dim=2)
    centroids = support_sums / shots
    for _ in range(int(steps)):
        assignments = compute_assignments(centroids).mT
        means = (support_sums + assignments @ unlabelled) / (shots + assignments.sum(dim=-1, keepdim=True))
        centroids = centroids.lerp(means, rate)
    return centroids


class SinkhornAssignment:
    """Balanced soft assignment: each vector's weights sum to 1, and every way receives the same total.

    The result is the fixed point of Sinkhorn-Knopp. Newton's method on one logit offset per way reaches it in a few
    iterations instead of hundreds.

    Args:
        vectors: The vectors to assign, [episode, vector, channel].
        inverse_temperature: Multiplier of the negative squared distances.
    """

    def __init__(self, vectors: Tensor, inverse_temperature: float) -> None:
        self._vectors, self._inverse_temperature = vectors, inverse_temperature
        self._offsets: Tensor | float = 0.0  # kept between calls as a warm start

    def __call__(self, centroids: Tensor) -> Tensor:
        """Return the assignments, [episode, vector, way], to `centroids`, [episode, way, channel]."""
        logits = (-self._inverse_temperature * compute_squared_distances(self._vectors, centroids)).double()
        for _ in range(MAX_NEWTON_STEPS):
            assignments = (logits + self._offsets).softmax(dim=-1)
            totals = assignments.sum(dim=1)
            residuals = totals - totals.mean(dim=-1, keepdim=True)
            if not residuals.abs().max() > TOLERANCE:  # also stops on NaN
                break
            # The softmax ignores a shift of all offsets, so the Jacobian is singular. Adding 1 fixes their sum.
            jacobian = (totals + 1e-9).diag_embed() - assignments.mT @ assignments + 1
            step = torch.linalg.solve_ex(jacobian, residuals).result[:, None]  # `solve` would synchronize a GPU
            step_range = step.amax(dim=-1, keepdim=True) - step.amin(dim=-1, keepdim=True) + 1e-12
            self._offsets = self._offsets - step * step_range.log1p() / step_range  # damping prevents overshoot
        return assignments.float()


def rectify_centroids(support: Tensor, queries: Tensor, support_mask: Tensor | None = None) -> Tensor:
    """Compute BD-CSPN's rectified centroids, [episode, way, channel].

    `queries`, [episode, query, channel], are shifted to the mean of `support`, [episode, way, shot, channel]. Each
    centroid is the mean of its support and the queries nearest to it, weighted by a softmax of cosine similarities.
    `support_mask`, [episode, way, shot], is false for padding.
    """
    is_support = 1 if support_mask is None else support_mask[..., None]
    centroids = functional.normalize((support * is_support).mean(dim=2), dim=-1)
    queries = queries + compute_episode_means(support, support_mask)[:, 0] - queries.mean(dim=1, keepdim=True)
    support_weights = (functional.normalize(support, dim=-1) @ centroids[..., None]).exp() * is_support
    similarities = functional.normalize(queries, dim=-1) @ centroids.mT
    query_weights = (similarities.exp() * functional.one_hot(similarities.argmax(dim=-1), centroids.shape[1])).mT
    weighted_sums = (support_weights * support).sum(dim=2) + query_weights @ queries
    return weighted_sums / (support_weights.sum(dim=2) + query_weights.sum(dim=-1, keepdim=True))
