"""L2-regularised logistic regression on the L2-normalised support features (Tian et al. 2020)."""

from typing import ClassVar

import torch
from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, pool_and_normalize
from auxbench.model.nn.device import run_in_float32

MAX_STEPS = 2000


class Logistic(Method):
    """Multinomial logistic regression, fitted on each episode's support."""

    run_by_default = False
    uses_positions = False
    supports_variable_shots = True
    defaults: ClassVar = {"c": 1}  # inverse regularization strength, as scikit-learn's C

    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        """Fit each episode of `batch` by Nesterov's accelerated gradient, and return logits, [episode, query, way].

        The weights are a linear combination of the support vectors, so only its coefficients are optimized.
        """
        loss_weight = self.options["c"]
        support, targets = batch.flatten_support(pool_and_normalize(batch.support))
        (episode_count, support_count), ways = support.shape[:2], targets.shape[1]
        gram = support @ support.mT
        curvature = 1 + loss_weight * support_count
        momentum = (curvature**0.5 - 1) / (curvature**0.5 + 1)
        coefficients = lookahead = support.new_zeros(episode_count, support_count + 1, ways)  # the last row is the bias
        for _ in range(min(MAX_STEPS, round(30 * curvature**0.5))):
            logits = torch.baddbmm(lookahead[:, -1:], gram, lookahead[:, :-1])
            errors = loss_weight * (logits.softmax(dim=-1) - targets)
            gradient = torch.cat([lookahead[:, :-1] + errors, errors.sum(dim=1, keepdim=True)], dim=1)
            updated = lookahead - gradient / curvature
            coefficients, lookahead = updated, updated + momentum * (updated - coefficients)
        return pool_and_normalize(batch.queries) @ support.mT @ coefficients[:, :-1] + coefficients[:, -1:]


METHOD = Logistic
