"""`prior`, plus a Gaussian-process regression from class similarity to class mean, weighted by direction (ours)."""

from collections.abc import Callable
from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from auxbench.model.methods import FitData
from auxbench.model.methods._gaussian_process import ClassMeanRegression
from auxbench.model.methods.prior import INITIAL_WEIGHTS, MAX_SHOT_FITS, Prior, ShotFit, WhitenedEpisodes


class _RegressionWeights[T](NamedTuple):
    """The weights that precede those of `Prior`. The field order is the stored order."""

    training_log_weight: T  # of the training classes' part of the regressed mean
    pool_log_weight: T
    error_exponent: T  # of an axis's error variance, in the weight of the support; 0 treats all axes alike
    log_prior_shots: T  # the number of shots that the prior counts as, along an axis of average error


INITIAL_REGRESSION_WEIGHTS = _RegressionWeights(
    training_log_weight=1.0, pool_log_weight=1.0, error_exponent=0.5, log_prior_shots=1.0
)


class GaussianProcessPrior(Prior):
    """Adds a regressed class mean to the centroid of `Prior`. Where its error is large, the support weighs more."""

    supports_variable_shots = True
    inputs = ("class-kernels",)
    initial_weights = (
        *INITIAL_REGRESSION_WEIGHTS,
        *INITIAL_WEIGHTS._replace(pool_log_prior_weight=0.0, training_log_prior_weight=0.0),
    )

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        # One for each row of each shot fit's weights, so that the pool has no part in the gain of the training classes.
        self.regressions = nn.ModuleList(ClassMeanRegression(channels) for _ in range(2 * MAX_SHOT_FITS))

    def _get_regression(self, shot_fit: ShotFit, component_count: int) -> ClassMeanRegression:
        regression = self.regressions[2 * self._list_shot_fits().index(shot_fit) + component_count - 2]
        assert isinstance(regression, ClassMeanRegression)
        return regression

    @override
    def _fit_regression(self, shot_fit: ShotFit, component_count: int, data: FitData) -> None:
        related = self._prepare_related_classes(data.related_classes, shot_fit.space, component_count)
        classes = (self._whiten_features(features, shot_fit.space) for features in data.training)
        deviations = torch.cat([features - features.mean(dim=0) for features in classes])
        self._get_regression(shot_fit, component_count).fit(related, deviations)

    @override
    def _bind_centroids(
        self, episodes: WhitenedEpisodes, shot_fit: ShotFit, component_count: int
    ) -> Callable[[Tensor], Tensor]:
        support_sums, shot_counts, _, related = episodes
        if component_count < 2:
            return lambda _: support_sums
        regression = self._get_regression(shot_fit, component_count)
        coefficients, in_pool = regression.compute_coefficients(related), related.in_pool[related.class_indices]
        training_part, pool_part = (related.sum_means(coefficients * mask) for mask in (~in_pool, in_pool))
        support_coordinates = regression.rotate_to_axes(support_sums)
        has_prior = related.mask.any(dim=-1, keepdim=True)

        def compute_centroids(weight_vector: Tensor) -> Tensor:
            weights: _RegressionWeights[Tensor] = _RegressionWeights(*weight_vector[: len(INITIAL_REGRESSION_WEIGHTS)])
            prior = self._add_related_means(support_sums, related, weight_vector) - support_sums
            prior = (
                prior + weights.training_log_weight.exp() * training_part + weights.pool_log_weight.exp() * pool_part
            )
            # The posterior mean of a Gaussian, along each axis.
            support_weights = regression.error_variances**weights.error_exponent
            total_weights = shot_counts[..., None] * support_weights + weights.log_prior_shots.exp()
            coordinates = (support_weights * support_coordinates + regression.rotate_to_axes(prior)) / total_weights
            return regression.rotate_from_axes(coordinates).where(has_prior, support_sums)

        return compute_centroids


METHOD = GaussianProcessPrior
