"""`tim` with Tsallis entropies, which tolerate unequal numbers of queries per class (Veilleux et al. 2021)."""

import math
from typing import ClassVar, override

import torch
from torch import Tensor

from auxbench.model.methods.tim import Tim

MANY_SHOT_COUNT = 5  # from this many shots, `alpha-many-shots` replaces `alpha`


def compute_tsallis_entropy(log_probabilities: Tensor, alpha: float) -> Tensor:
    """Return the entropy of order `alpha` over dimension 1 of `log_probabilities`. Order 1 is Shannon's."""
    if alpha == 1:
        return -(log_probabilities.exp() * log_probabilities).sum(dim=1)
    return (1 - (alpha * log_probabilities).exp().sum(dim=1)) / (alpha - 1)


class AlphaTim(Tim):
    """Minimizes the support's cross-entropy minus the queries' alpha-mutual information, with Euclidean logits."""

    supports_variable_shots = True
    defaults: ClassVar = Tim.defaults | {"alpha": 2, "alpha-many-shots": 7}

    @override
    def _score_features(self, centroids: Tensor, features: Tensor) -> Tensor:
        # -scale / 2 * |centroid - unit vector|^2, without the term that all ways share.
        squared_norms = centroids.square().sum(dim=-1, keepdim=True)
        return torch.baddbmm(squared_norms, centroids, features.mT, beta=-self.options["tim-scale"] / 2)

    @override
    def _compute_objective(self, cross_entropy: Tensor, log_probabilities: Tensor, mean_shots: float) -> Tensor:
        alpha = self.options["alpha" if mean_shots < MANY_SHOT_COUNT else "alpha-many-shots"]
        log_marginals = log_probabilities.logsumexp(dim=-1) - math.log(log_probabilities.shape[-1])
        conditional_entropy = compute_tsallis_entropy(log_probabilities, alpha).mean(dim=-1).sum()
        return cross_entropy + conditional_entropy - compute_tsallis_entropy(log_marginals, alpha).sum()


METHOD = AlphaTim
