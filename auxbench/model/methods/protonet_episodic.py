"""Prototypical Networks as published: the backbone is trained on episodes for the nearest mean (Snell et al. 2017)."""

from typing import override

from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method
from auxbench.model.methods._clustering import compute_squared_distances
from auxbench.model.nn.device import run_in_float32


class EpisodicProtoNet(Method):
    """Nearest-centroid classifier on flattened feature maps."""

    needs_training = True
    supports_variable_shots = True
    backbone_stages = ()
    method_stages = ("end-to-end",)

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        queries, centroids = batch.queries.flatten(2), batch.average_support(batch.support).flatten(2)
        # The divisor changes no prediction. It keeps the softmax of an untrained backbone from saturating.
        logits: Tensor = -compute_squared_distances(queries, centroids) / queries.shape[-1] ** 0.5
        return logits


METHOD = EpisodicProtoNet
