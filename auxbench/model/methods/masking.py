"""A learned spatial mask selects the pseudo-shot features that match the support (Esfandiarpoor et al. 2020)."""

from typing import override

import torch
from torch import Tensor, nn

from auxbench.model.methods import EpisodeBatch, Method, cosines
from auxbench.model.nn.layers import DropBlock, ResidualBlock, make_activation

DROPBLOCK_SIZE = 5


class Masking(Method):
    """Cosine classifier on a learned transform of the support and the masked pseudo shots."""

    uses_pool = True
    needs_training = True
    supports_variable_shots = True

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.masker = nn.Sequential(  # the paper's t; the recipe sets the DropBlock rate
            ResidualBlock(2 * channels, channels),
            nn.Sequential(make_activation(), DropBlock(0.0, DROPBLOCK_SIZE)),
            ResidualBlock(channels, channels // 2),
            nn.Sequential(make_activation(), DropBlock(0.0, DROPBLOCK_SIZE)),
            ResidualBlock(channels // 2, 1),
            DropBlock(0.0, DROPBLOCK_SIZE),
        )
        self.transform = nn.Sequential(ResidualBlock(channels, channels), make_activation())  # the paper's g
        self.temperature = nn.Parameter(torch.tensor(10.0))

    def compute_masks(self, batch: EpisodeBatch) -> Tensor:
        """Compute the mask of each way in `batch`, [episode, way, 1, height, width], with values from 0 to 1."""
        pseudo_shot_means = batch.pseudo.sum(dim=2) / batch.present.sum(dim=2).clamp(min=1)[..., None, None, None]
        mean_pairs = torch.cat([batch.average_support(batch.support), pseudo_shot_means], dim=2)
        mask_logits = self.masker(_flatten_batch_dimensions(mean_pairs)).float()
        return torch.sigmoid(mask_logits).view(*mean_pairs.shape[:2], 1, *mean_pairs.shape[3:])

    def transform_groups(self, groups: list[Tensor]) -> list[Tensor]:
        """Apply the learned transform to each tensor in `groups`, [..., channel, height, width], keeping its shape.

        The groups share one forward pass, so that batch norm's batch statistics match its running statistics.
        """
        inputs = [_flatten_batch_dimensions(group) for group in groups]
        outputs = self.transform(torch.cat(inputs)).float().split([len(group) for group in inputs])
        return [output.view(group.shape) for output, group in zip(outputs, groups, strict=True)]

    @override
    def forward(self, batch: EpisodeBatch) -> Tensor:
        masked_pseudo_shots = batch.pseudo * self.compute_masks(batch)[:, :, None]
        support, pseudo_shots, queries = self.transform_groups([batch.support, masked_pseudo_shots, batch.queries])
        centroids = batch.sum_support(support) + (pseudo_shots * batch.present[..., None, None, None]).sum(dim=2)
        return self.temperature * cosines(queries, centroids)


def _flatten_batch_dimensions(feature_maps: Tensor) -> Tensor:
    return feature_maps.flatten(end_dim=-4).contiguous(memory_format=torch.channels_last)


METHOD = Masking
