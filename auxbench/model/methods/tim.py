"""The centroids fit the support and maximise mutual information between queries and labels (Boudiaf et al. 2020)."""

from typing import ClassVar, override

import torch
from torch import Tensor
from torch.nn import functional

from auxbench.model.methods import EpisodeBatch, Method, pool_and_normalize
from auxbench.model.nn.device import run_in_float32

CROSS_ENTROPY_WEIGHT, CONDITIONAL_ENTROPY_WEIGHT = 0.1, 0.1  # the marginal entropy has weight 1


class Tim(Method):
    """Transductive information maximization, optimized with Adam on each episode."""

    settings = ("transductive",)
    uses_positions = False
    supports_variable_shots = True
    defaults: ClassVar = {"tim-steps": 100, "tim-rate": 0.001, "tim-scale": 15}

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        support, queries = pool_and_normalize(batch.support), pool_and_normalize(batch.queries)
        centroids = batch.average_support(support).detach().requires_grad_()
        support, targets = batch.flatten_support(support)
        scale, support_count = self.options["tim-scale"], len(targets)
        features = scale * torch.cat([support, queries], dim=1)
        optimizer = torch.optim.Adam([centroids], self.options["tim-rate"], fused=True)
        for _ in range(int(self.options["tim-steps"])):
            with torch.enable_grad():
                log_probabilities = self._score_features(centroids, features).log_softmax(dim=1)
                cross_entropy = -(targets.T * log_probabilities[..., :support_count]).sum() / support_count
                mean_shots = support_count / targets.shape[1]
                loss = self._compute_objective(cross_entropy, log_probabilities[..., support_count:], mean_shots)
                optimizer.zero_grad()
                loss.backward()
            optimizer.step()
        return self._score_features(centroids.detach(), scale * queries).mT

    def _score_features(self, centroids: Tensor, features: Tensor) -> Tensor:
        """Return the logits, [episode, way, image], of `features`: unit vectors times `tim-scale`."""
        return functional.normalize(centroids, dim=-1) @ features.mT

    def _compute_objective(self, cross_entropy: Tensor, log_probabilities: Tensor, mean_shots: float) -> Tensor:
        """Return the loss, summed over episodes, from the queries' `log_probabilities`, [episode, way, query]."""
        probabilities = log_probabilities.exp()
        conditional_entropy = -(probabilities * log_probabilities).sum() / probabilities.shape[-1]
        marginal_entropy = torch.special.entr(probabilities.mean(dim=-1)).sum()
        loss: Tensor = (
            CROSS_ENTROPY_WEIGHT * cross_entropy + CONDITIONAL_ENTROPY_WEIGHT * conditional_entropy - marginal_entropy
        )
        return loss


METHOD = Tim
