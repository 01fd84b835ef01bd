"""Prototype rectification: queries, shifted to the support mean, update their nearest centroid (Liu et al. 2020)."""

from typing import override

from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, center_and_normalize, cosines
from auxbench.model.methods._clustering import rectify_centroids
from auxbench.model.nn.device import run_in_float32


class BdCspn(Method):
    """Transductive cosine classifier with rectified centroids."""

    settings = ("transductive",)
    uses_positions = False
    supports_variable_shots = True
    inputs = ("feature-mean",)

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        support, queries = center_and_normalize(batch)
        return cosines(queries, rectify_centroids(support, queries, batch.support_mask))


METHOD = BdCspn
