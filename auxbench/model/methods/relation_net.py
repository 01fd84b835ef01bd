"""Relation Networks: a small network scores each pair of a query and a support mean (Sung et al. 2018)."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.model.methods import EpisodeBatch, Method
from auxbench.model.nn.convolution import Convolution

RELATION_CHANNELS, HIDDEN_UNITS = 64, 8


class RelationNet(Method):
    """Two convolutional blocks and two linear layers. In evaluation, batch norm uses its running statistics."""

    needs_training = True
    supports_variable_shots = True
    backbone_stages = ()
    method_stages = ("end-to-end",)

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        # Convolving two concatenated maps is summing a convolution of each, so it can run per image, not per pair.
        self.support_convolution = Convolution(channels, RELATION_CHANNELS, 3)
        self.query_convolution = Convolution(channels, RELATION_CHANNELS, 3)
        with torch.no_grad():  # starting from the difference of the maps skips the plateau of early training
            self.query_convolution.weight.copy_(-self.support_convolution.weight)
        self.relation = nn.Sequential(
            nn.BatchNorm2d(RELATION_CHANNELS),
            nn.ReLU(inplace=True),
            Convolution(RELATION_CHANNELS, RELATION_CHANNELS, 3),
            nn.BatchNorm2d(RELATION_CHANNELS),
            nn.ReLU(inplace=True),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(RELATION_CHANNELS, HIDDEN_UNITS),
            nn.ReLU(inplace=True),
            nn.Linear(HIDDEN_UNITS, 1),
        )

    @override
    def forward(self, batch: EpisodeBatch) -> Tensor:
        """Returns logits whose sigmoids are the relation scores."""
        centroids = _convolve_episodes(self.support_convolution, batch.average_support(batch.support))
        pairs = _convolve_episodes(self.query_convolution, batch.queries)[:, :, None] + centroids[:, None]
        logits: Tensor = self.relation(pairs.flatten(0, 2).contiguous(memory_format=torch.channels_last))
        return logits.float().view(pairs.shape[:3])

    @override
    def compute_loss(self, batch: EpisodeBatch, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the squared error of the relation scores, summed over the ways and averaged over the queries."""
        return (logits.sigmoid() - functional.one_hot(labels, logits.shape[-1])).square().sum(dim=-1).mean()


def _convolve_episodes(convolution: nn.Module, feature_maps: Tensor) -> Tensor:
    outputs: Tensor = convolution(feature_maps.flatten(0, 1))
    return outputs.view(*feature_maps.shape[:2], *outputs.shape[1:])


METHOD = RelationNet
