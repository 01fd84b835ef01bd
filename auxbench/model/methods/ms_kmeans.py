"""One step of masked soft k-means on all of an episode's pseudo shots and unlabelled images (Ren et al. 2018)."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.model.methods import EpisodeBatch, Method, cosines
from auxbench.model.nn.device import run_in_float32


class MaskedSoftKMeans(Method):
    """Soft k-means with a learned gate that down-weights images far from a class's support mean."""

    uses_pool = True
    needs_training = True
    supports_variable_shots = True

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        # The original gate has a third output, which only later k-means steps use.
        self.gate = nn.Sequential(nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 2))
        for weight in self.gate.parameters():  # small weights initialize the threshold and the slope near 1
            nn.init.normal_(weight, std=0.01 if weight.ndim == 2 else 0)
        self.temperature = nn.Parameter(torch.tensor(10.0))

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        support, unlabelled = batch.support.flatten(3), batch.pseudo.flatten(3).flatten(1, 2)
        valid_mask = batch.present.flatten(1)[:, None]  # [episode, 1, unlabelled image]
        if batch.unlabelled is not None:
            unlabelled = torch.cat([unlabelled, batch.unlabelled.flatten(2)], dim=1)
            valid_mask = functional.pad(valid_mask, (0, batch.unlabelled.shape[1]), value=True)
        distances = torch.cdist(batch.average_support(support), unlabelled).square()  # [episode, way, unlabelled image]
        relative_distances = distances / _replace_zeros(_compute_masked_mean(distances, valid_mask))
        threshold, slope = self.gate(_compute_statistics(relative_distances, valid_mask)).exp().split(1, dim=-1)
        assignments = torch.softmax(-distances, dim=1)
        weights = assignments * torch.sigmoid(slope * (threshold - relative_distances)) * valid_mask
        return self.temperature * cosines(batch.queries, support.sum(dim=2) + weights @ unlabelled)


def _replace_zeros(divisors: Tensor) -> Tensor:
    """Replace zeros in `divisors` with 1, to avoid division by zero."""
    return divisors.masked_fill(divisors == 0, 1)


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(dim=-1, keepdim=True) / _replace_zeros(mask.sum(dim=-1, keepdim=True))


def _compute_statistics(values: Tensor, mask: Tensor) -> Tensor:
    """Compute the minimum, maximum, variance, skewness and excess kurtosis of `values` where `mask` is true."""
    mean = _compute_masked_mean(values, mask)
    variance, third_moment, fourth_moment = (
        _compute_masked_mean((values - mean) ** power, mask) for power in (2, 3, 4)
    )
    safe_variance = _replace_zeros(variance).clamp(min=1e-12)
    minimum, maximum = values.where(mask, mean).aminmax(dim=-1, keepdim=True)
    skewness, excess_kurtosis = third_moment / safe_variance**1.5, fourth_moment / safe_variance**2 - 3
    return torch.cat([minimum, maximum, variance, skewness, excess_kurtosis], dim=-1)


METHOD = MaskedSoftKMeans
