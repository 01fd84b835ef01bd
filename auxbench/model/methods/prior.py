"""Each centroid moves towards related pool and training classes, by fitted attention weights that can be 0 (ours)."""

import copy
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, ClassVar, NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.model.methods import (
    EpisodeBatch,
    FitData,
    Method,
    RelatedClassFeatures,
    ValidationFittedMethod,
    compute_episode_accuracies,
    cosines,
    make_balanced_labels,
    pool_and_normalize,
)
from auxbench.model.methods._lbfgs import minimize_loss
from auxbench.model.nn.device import run_in_float32
from auxbench.numerics.intervals import compute_mean_and_ci95


class _Weights[T](NamedTuple):
    """Named view of one row of `ShotFit.weights`. The field order is the stored order."""

    similarity_weight: T  # of the class-name similarity, in the attention logit
    cosine_weight: T  # of the cosine similarity to the support, in the attention logit
    pool_bias: T  # attention logit bias of a pool class
    training_bias: T  # attention logit bias of a training class
    pool_log_prior_weight: T
    training_log_prior_weight: T
    log_temperature: T  # logarithm of the logit multiplier; must be last, as the L2 penalty omits the last weight


COMPONENTS = ("features", "training classes", "pool")  # cumulative: each includes those before it
WHITENING_GRID = list(product((1.0, 0.5), (2.0, 8.0, 32.0)))  # (fraction of the mean to subtract, shrinkage)
INITIAL_WEIGHTS = _Weights(
    similarity_weight=1.5,
    cosine_weight=0.0,
    pool_bias=0.0,
    training_bias=0.0,
    pool_log_prior_weight=0.5,
    training_log_prior_weight=0.8,
    log_temperature=0.0,
)
L2_PENALTY = 0.01  # towards INITIAL_WEIGHTS, because a few validation classes are easy to overfit
MAX_SHOT_FITS = 3


class WhitenedEpisodes(NamedTuple):
    """Episodes in the whitened feature space of one `ShotFit`."""

    support_sums: Tensor  # [episode, way, channel]
    shot_counts: Tensor  # [episode, way]
    queries: Tensor  # [episode, query, channel]
    related: RelatedClassFeatures


class ShotFit(nn.Module):
    """The fitted parameters for one shot count. The buffer names are checkpoint keys."""

    shots: Tensor
    parts: Tensor  # number of COMPONENTS in use
    space: Tensor  # whitening parameters: an entry of WHITENING_GRID
    weights: Tensor  # [2, weight]: row 0 is for training classes alone, and row 1 for training and pool classes

    def __init__(self, initial_weights: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("shots", torch.tensor(0))
        self.register_buffer("parts", torch.tensor(0))
        self.register_buffer("space", torch.tensor(WHITENING_GRID[0]))
        self.register_buffer("weights", torch.tensor([initial_weights] * 2))

    def get_weights(self, component_count: int) -> Tensor:
        """Return a view of the row of `weights` that applies when `component_count` components are in use."""
        return self.weights[max(0, component_count - 2)]


class Prior(ValidationFittedMethod):
    """Cosine classifier on whitened features, with the means of related classes as a prior on each centroid.

    A component is used only if it improves validation accuracy. With none, the method equals `support-only`.
    """

    supports_variable_shots = True
    initial_weights: ClassVar[tuple[float, ...]] = INITIAL_WEIGHTS  # a subclass may prepend its own

    centres: Tensor  # [2, channel]: the mean feature of the benchmark's training images, and of the pool's
    axes: Tensor  # [channel, channel]: eigenvectors of the training classes' within-class covariance
    variances: Tensor  # [channel]: its eigenvalues, scaled to a mean of 1
    similarity_scale: Tensor  # the mean similarity of the nearest related class, and the standard deviation of all

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.max_component_count = len(COMPONENTS)
        self.fits = nn.ModuleList(ShotFit(self.initial_weights) for _ in range(MAX_SHOT_FITS))
        self.register_buffer("centres", torch.zeros(2, channels))
        self.register_buffer("axes", torch.eye(channels))
        self.register_buffer("variances", torch.ones(channels))
        self.register_buffer("similarity_scale", torch.tensor([0.0, 1.0]))

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        shot_counts = batch.get_support_weights().sum(dim=2)
        shot_fit = self._find_shot_fit(round(float(shot_counts.mean())))
        component_count = min(int(shot_fit.parts), self.max_component_count)
        if not component_count:
            return cosines(batch.queries, batch.support.sum(dim=2))
        assert batch.related_classes
        support = self._whiten_features(pool_and_normalize(batch.support), shot_fit.space)
        queries = self._whiten_features(pool_and_normalize(batch.queries), shot_fit.space)
        related = self._prepare_related_classes(batch.related_classes, shot_fit.space, component_count)
        episodes = WhitenedEpisodes(batch.sum_support(support), shot_counts, queries, related)
        return self._bind_logits(episodes, shot_fit, component_count)(shot_fit.get_weights(component_count))

    @override
    def build_ablations(self) -> dict[str, Method]:
        ablations = {component: copy.copy(self) for component in COMPONENTS}
        for component_count, ablation in enumerate(ablations.values(), 1):
            ablation.max_component_count = component_count
        return dict(ablations)

    def _list_shot_fits(self) -> list[ShotFit]:
        return [module for module in self.fits if isinstance(module, ShotFit)]

    def _find_shot_fit(self, shots: int) -> ShotFit:
        """Return the fit whose shot count is nearest to `shots` on a log scale."""
        return min(self._list_shot_fits(), key=lambda shot_fit: abs(float((shot_fit.shots / shots).log())))

    def _whiten_features(self, features: Tensor, whitening: Tensor, in_pool: Tensor | None = None) -> Tensor:
        """Centre `features`, shrink the directions of high within-class variance, and L2-normalize the result."""
        mean_fraction, shrinkage = whitening
        source_means = self.centres[0] if in_pool is None else self.centres[in_pool.long()]
        offsets = (mean_fraction - 1) * self.centres[0] + source_means
        return functional.normalize((features - offsets) @ self.axes * (self.variances + shrinkage).rsqrt(), dim=-1)

    def _prepare_related_classes(
        self, related: RelatedClassFeatures, whitening: Tensor, component_count: int
    ) -> RelatedClassFeatures:
        """Whiten the means that `related` refers to, and mask the classes of components that are not in use."""
        unique_indices, class_indices = related.class_indices.unique(return_inverse=True)
        in_pool = related.in_pool[unique_indices]
        uses_training_classes, uses_pool_classes = component_count > 1, component_count > 2
        mask = related.mask & torch.where(in_pool, uses_pool_classes, uses_training_classes)[class_indices]
        means = self._whiten_features(related.means[unique_indices], whitening, in_pool)
        if (pair_similarities := related.pair_similarities) is not None:
            related = replace(related, pair_similarities=pair_similarities[unique_indices[:, None], unique_indices])
        return replace(related, means=means, in_pool=in_pool, class_indices=class_indices, mask=mask)

    def _bind_logits(
        self, episodes: WhitenedEpisodes, shot_fit: ShotFit, component_count: int
    ) -> Callable[[Tensor], Tensor]:
        """Return the function from a weight vector to the logits of `episodes`."""
        compute_centroids = self._bind_centroids(episodes, shot_fit, component_count)

        def compute_logits(weight_vector: Tensor) -> Tensor:
            centroids = functional.normalize(compute_centroids(weight_vector), dim=-1)
            return 10 * weight_vector[-1].exp() * (episodes.queries @ centroids.mT)

        return compute_logits

    def _bind_centroids(
        self, episodes: WhitenedEpisodes, shot_fit: ShotFit, component_count: int
    ) -> Callable[[Tensor], Tensor]:
        """Return the function from a weight vector to the unnormalized centroids of `episodes`."""
        return lambda weight_vector: self._add_related_means(episodes.support_sums, episodes.related, weight_vector)

    def _fit_regression(self, shot_fit: ShotFit, component_count: int, data: FitData) -> None:
        """Fit whatever `_bind_centroids` needs besides the weight vector. This class needs nothing."""

    def _add_related_means(self, support_sums: Tensor, related: RelatedClassFeatures, weight_vector: Tensor) -> Tensor:
        weights: _Weights[Tensor] = _Weights(*weight_vector[-len(INITIAL_WEIGHTS) :])
        in_pool = related.in_pool[related.class_indices]
        similarity_mean, similarity_std = self.similarity_scale
        similarity = (related.similarity - similarity_mean) / similarity_std
        cosine = (functional.normalize(support_sums, dim=-1) @ related.means.T).gather(-1, related.class_indices)
        attention_logits = (
            weights.similarity_weight * similarity
            + 10 * weights.cosine_weight * cosine
            + torch.where(in_pool, weights.pool_bias, weights.training_bias)
        ).masked_fill(~related.mask, -torch.inf)
        # An extra logit of 0 belongs to no class, so the attention weights can sum to less than 1.
        attention = functional.pad(attention_logits, (0, 1)).softmax(dim=-1)[..., :-1]
        prior_weights = torch.where(in_pool, weights.pool_log_prior_weight, weights.training_log_prior_weight).exp()
        return support_sums + related.sum_means(attention * prior_weights)

    def fit(self, data: FitData) -> list[dict[str, Any]]:
        """Estimate the feature statistics from `data`, and fit the components for each shot count in its baselines.

        Returns:
            For each shot count: `shots`, the names of the `kept` components, and each component's `validation_gains`.
        """
        training_features = torch.cat(data.training)
        pool_features = data.pool if len(data.pool) else training_features
        self.centres[:] = torch.stack([training_features.mean(dim=0), pool_features.mean(dim=0)])
        deviations = torch.cat([features - features.mean(dim=0) for features in data.training])
        variances, self.axes[:] = torch.linalg.eigh(deviations.T @ deviations)
        self.variances[:] = variances.clamp(min=0) / variances.mean().clamp(min=1e-12)
        similarity, mask = data.related_classes.similarity, data.related_classes.mask
        max_similarities = similarity.masked_fill(~mask, -torch.inf).amax(dim=-1)[mask.any(dim=-1)]
        similarity_std = similarity[mask].std(correction=0).clamp(min=1e-3)
        self.similarity_scale[:] = torch.stack([max_similarities.mean(), similarity_std])
        return [
            self._fit_components(shot_fit, shots, data)
            for shot_fit, shots in zip(self._list_shot_fits(), data.baselines, strict=False)
        ]

    def _fit_components(self, shot_fit: ShotFit, shots: int, data: FitData) -> dict[str, Any]:
        """Fit each component on half of the episodes, and keep it if its gain on the other half is significant."""
        split_index = len(data.support) // 2
        fit_episodes, held_out_episodes = slice(split_index), slice(split_index, None)

        def bind_logits(episodes: slice, whitening: Tensor, component_count: int) -> Callable[[Tensor], Tensor]:
            features = self._whiten_features(data.validation, whitening)
            related = self._prepare_related_classes(data.related_classes[episodes], whitening, component_count)
            support_sums = features[data.support[episodes, :, :shots]].sum(dim=2)
            shot_counts = torch.full_like(support_sums[..., 0], shots)
            inputs = WhitenedEpisodes(support_sums, shot_counts, features[data.queries[episodes]], related)
            return self._bind_logits(inputs, shot_fit, component_count)

        def compute_accuracies(episodes: slice, whitening: Tensor, component_count: int) -> Tensor:
            compute_logits = bind_logits(episodes, whitening, component_count)
            return compute_episode_accuracies(compute_logits(shot_fit.get_weights(component_count)))

        shot_fit.shots.fill_(shots)
        shot_fit.space[:] = max(
            shot_fit.space.new_tensor(WHITENING_GRID),
            key=lambda whitening: float(compute_accuracies(fit_episodes, whitening, 1).mean()),
        )
        kept_accuracies = previous_accuracies = data.baselines[shots][held_out_episodes]
        gains = {}
        for component_count, component in enumerate(COMPONENTS, 1):
            if component_count > 1:
                self._fit_regression(shot_fit, component_count, data)
                compute_logits = bind_logits(fit_episodes, shot_fit.space, component_count)
                shot_fit.get_weights(component_count).copy_(self._optimize_weights(compute_logits))
            accuracies = compute_accuracies(held_out_episodes, shot_fit.space, component_count)
            gains[component] = compute_mean_and_ci95((accuracies - previous_accuracies).cpu().numpy())
            gain_over_kept = compute_mean_and_ci95((accuracies - kept_accuracies).cpu().numpy())
            previous_accuracies = accuracies
            if all(gain > ci95 for gain, ci95 in (gains[component], gain_over_kept)):
                kept_accuracies = accuracies
                shot_fit.parts.fill_(component_count)
        return {"shots": shots, "kept": list(COMPONENTS[: int(shot_fit.parts)]), "validation_gains": gains}

    def _optimize_weights(self, compute_logits: Callable[[Tensor], Tensor]) -> Tensor:
        """Minimize the queries' L2-penalized cross-entropy with L-BFGS, and return the weight vector."""
        initial_weights = self.variances.new_tensor(self.initial_weights)

        def compute_loss(weight_vector: Tensor) -> Tensor:
            logits = compute_logits(weight_vector)
            loss = functional.cross_entropy(logits.flatten(0, 1), make_balanced_labels(logits).flatten())
            return loss + L2_PENALTY * (weight_vector - initial_weights)[:-1].square().sum()

        return minimize_loss(compute_loss, initial_weights)


METHOD = Prior
