"""A weighted sum of linear classifiers, the experts. The weights maximize a penalized leave-one-out likelihood.

The experts are, in order: LDA on each block of channels; LDA and ridge regression on all channels; and the class names.
With one image per class no image can be held out, and the weights keep their priors. The constants were chosen on the
design sets of docs/classifier-accuracy.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from auxbench.model.methods._linear import (
    LDA_SHRINKAGE,
    LinearFit,
    compute_class_means,
    compute_total_variance,
    estimate_within_class_variance,
    fit_lda,
    fit_ridge,
)

RIDGE_PENALTY = 0.2  # in multiples of the total variance
BLOCK_PRIOR_WEIGHT = 16.0  # the sum over the blocks
MIN_CROSSTALK = 0.005  # added to the mean squared correlation of class means, which is 0 for two classes
MIN_TARGET_SCORE = 1e-3  # bounds the scale of an expert whose classes have the same mean
MIN_NAME_EVIDENCE = 2.5  # the log-likelihood ratio to chance below which the names are ignored
MAX_NAME_LOGIT_SCALE = 200
SHARED_LOG_WEIGHT_STD, LOG_WEIGHT_STD = 0.4, 0.7  # of the prior: a factor common to all weights, and one for each
MAX_WEIGHTING_IMAGES = 2000
WEIGHTING_STEPS, MAX_LOG_WEIGHT_STEP = 12, 0.5


@dataclass(frozen=True)
class BlendData:
    """The training data of a blend. Every class has at least one image."""

    vectors: Tensor  # [image, channel]: concatenated blocks
    targets: Tensor  # [image, class]: one-hot
    block_sizes: Sequence[int]
    text: Tensor | None = None  # [class, text channel]: unit vectors in the space of the first block
    nuisance: Tensor | None = None  # [difference, channel]: within-class variation of other classes

    def compute_name_scores(self) -> Tensor:
        """Return the products of the centred vectors and `text`, [image, class]."""
        assert self.text is not None
        scores = self.vectors[:, : self.text.shape[1]] @ self.text.T
        return scores - scores.mean(dim=0)


class BlendFit(NamedTuple):
    """The blended `classifier`, whose scores are logits, and the weights of its experts."""

    classifier: LinearFit
    expert_weights: Tensor  # [expert]
    name_weight: Tensor  # scalar: the fraction of a typical correct logit that comes from the class names


def fit_blend(data: BlendData, expert_weights: Tensor | None = None) -> BlendFit:
    """Fit the experts on `data`. Without `expert_weights`, also fit those and compute the leave-one-out logits."""
    hold_out = expert_weights is None
    experts = _fit_image_experts(data, hold_out)
    name_margin = data.vectors.new_zeros(())
    if data.text is not None:
        name_margin = _average_target_scores(data.compute_name_scores(), data.targets).clamp(min=0)
        experts.append(_fit_name_expert(data, name_margin, hold_out))
    if expert_weights is None:
        expert_weights = _optimize_weights(experts, data.targets, _compute_prior_weights(data, name_margin))
    name_logit = name_margin * expert_weights[-1]
    image_logit = expert_weights[: None if data.text is None else -1].sum()
    return BlendFit(_sum_experts(experts, expert_weights), expert_weights, name_logit / (name_logit + image_logit))


def _fit_image_experts(data: BlendData, hold_out: bool) -> list[LinearFit]:
    """Fit the experts that use no names, each scaled so that its mean score for the true class is about 1."""
    experts, channel_count, start = [], data.vectors.shape[1], 0
    for size in data.block_sizes:
        expert = _fit_lda_expert(data, slice(start, start + size), hold_out)
        experts.append(
            expert._replace(weights=functional.pad(expert.weights, (0, 0, start, channel_count - start - size)))
        )
        start += size
    joint_lda = _fit_lda_expert(data, slice(None), hold_out) if len(experts) > 1 else experts[0]
    return [*experts, joint_lda, _fit_ridge_expert(data, data.targets, hold_out)]


def _fit_lda_expert(data: BlendData, channels: slice, hold_out: bool) -> LinearFit:
    vectors, nuisance = data.vectors[:, channels], None if data.nuisance is None else data.nuisance[:, channels]
    penalty = LDA_SHRINKAGE * estimate_within_class_variance(vectors, data.targets)
    fit = fit_lda(vectors, data.targets, penalty, nuisance, hold_out)
    target_score = _average_target_scores(fit.compute_scores(vectors), data.targets)
    return _sum_experts([fit], 1 / target_score.clamp(min=MIN_TARGET_SCORE)[None])


def _fit_ridge_expert(data: BlendData, targets: Tensor, hold_out: bool) -> LinearFit:
    penalty = RIDGE_PENALTY * compute_total_variance(data.vectors)
    return fit_ridge(data.vectors, targets, penalty, data.nuisance, hold_out)


def _fit_name_expert(data: BlendData, name_margin: Tensor, hold_out: bool) -> LinearFit:
    """Fit the name scores plus a ridge regression of their errors, which repairs names that misdescribe their class."""
    assert data.text is not None
    scores = data.compute_name_scores()
    correction = _fit_ridge_expert(data, name_margin * data.targets - scores, hold_out)
    weights = functional.pad(data.text.T, (0, 0, 0, data.vectors.shape[1] - data.text.shape[1]))
    names = LinearFit(weights, -data.vectors.mean(dim=0, keepdim=True) @ weights, scores)
    return _sum_experts([correction, names], scores.new_ones(2))


def _compute_prior_weights(data: BlendData, name_margin: Tensor) -> Tensor:
    """Return the expert weights, [expert], that apply in the absence of held-out images."""
    class_means = compute_class_means(data.vectors, data.targets)
    merits = torch.stack([_estimate_block_merit(block) for block in class_means.split(list(data.block_sizes), dim=1)])
    root_shots = (data.targets.shape[0] / data.targets.shape[1]) ** 0.5
    weights = functional.pad(BLOCK_PRIOR_WEIGHT * merits / merits.sum(), (0, 2), value=root_shots)
    if data.text is None:
        return weights
    agreement = _measure_name_agreement(data)
    name_weight = 50 * agreement.sqrt() / (1.15 - agreement) / root_shots  # at 1 shot, from 0 to 333
    # Names and images are correlated evidence, so their plain sum would be overconfident.
    temperature = (1 + name_weight * name_margin / weights.sum()).pow(0.7)
    return torch.cat([weights, name_weight[None]]).div(temperature)


def _estimate_block_merit(class_means: Tensor) -> Tensor:
    """Rate a block by how far apart and how nearly orthogonal its centred `class_means`, [class, channel], are.

    Means that share a few directions indicate a nuisance factor, such as pose, that is common to many classes.
    """
    centred, variance = class_means - class_means.mean(dim=0), compute_total_variance(class_means).squeeze()
    class_count = len(centred)
    deviations = (centred @ centred.T / variance + 1 / class_count).fill_diagonal_(0)
    crosstalk = deviations.square().sum() / max(class_count * (class_count - 1), 1)
    merit: Tensor = (variance / (crosstalk + MIN_CROSSTALK)) ** 1.5
    return merit


def _measure_name_agreement(data: BlendData) -> Tensor:
    """Return the mean probability that the names alone give to the true class, or 0 if chance could explain it."""
    scores, targets = data.compute_name_scores(), data.targets
    scales = MAX_NAME_LOGIT_SCALE * 2 ** torch.linspace(-6, 0, 19, device=scores.device)
    log_probabilities = torch.stack([((scale * scores).log_softmax(dim=1) * targets).sum(dim=1) for scale in scales])
    # The images of one class agree or disagree together, so they count as fewer independent observations.
    image_weights = targets @ targets.sum(dim=0).rsqrt()
    evidence, index = ((log_probabilities + math.log(targets.shape[1])) @ image_weights).max(dim=0)
    return log_probabilities.exp().mean(dim=1).take(index) * (evidence > MIN_NAME_EVIDENCE)


def _optimize_weights(experts: Sequence[LinearFit], targets: Tensor, prior_weights: Tensor) -> Tensor:
    """Maximize the held-out likelihood under a log-normal prior around `prior_weights`, by Fisher scoring."""
    step_size = math.ceil(len(targets) / MAX_WEIGHTING_IMAGES)
    can_hold_out = (targets @ targets.sum(dim=0) > 1)[::step_size, None, None]
    held_out_scores = [expert.held_out_scores for expert in experts if expert.held_out_scores is not None]
    scores = torch.stack([values[::step_size] for values in held_out_scores], dim=-1).where(can_hold_out, 0)
    covariance = SHARED_LOG_WEIGHT_STD**2 + LOG_WEIGHT_STD**2 * torch.eye(len(experts), device=targets.device)
    precision, log_factors = torch.linalg.inv_ex(covariance).inverse, torch.zeros_like(prior_weights)
    for _ in range(WEIGHTING_STEPS):
        terms = scores * (prior_weights * log_factors.exp())
        probabilities = terms.sum(dim=-1, keepdim=True).softmax(dim=1)
        deviations = terms - (probabilities * terms).sum(dim=1, keepdim=True)
        gradient = (targets[::step_size, :, None] * deviations).sum(dim=(0, 1)) - precision @ log_factors
        information = (probabilities * deviations).flatten(0, 1).T @ deviations.flatten(0, 1) + precision
        step = torch.linalg.solve_ex(information, gradient).result
        log_factors = log_factors + step / (step.abs().max() / MAX_LOG_WEIGHT_STEP).clamp(min=1)
    return prior_weights * log_factors.exp()


def _average_target_scores(scores: Tensor, targets: Tensor) -> Tensor:
    return (scores * targets).sum(dim=1).mean()


def _sum_experts(experts: Sequence[LinearFit], weights: Tensor) -> LinearFit:
    def sum_terms(terms: Sequence[Tensor]) -> Tensor:
        return reduce(torch.add, map(torch.mul, terms, weights, strict=True))

    held_out_scores = [expert.held_out_scores for expert in experts if expert.held_out_scores is not None]
    return LinearFit(
        sum_terms([expert.weights for expert in experts]),
        sum_terms([expert.biases for expert in experts]),
        sum_terms(held_out_scores) if len(held_out_scores) == len(experts) else None,
    )
