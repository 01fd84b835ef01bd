"""`bd-cspn`'s centroids, with a Laplacian term that favours one label for neighbouring queries (Ziko et al. 2020)."""

from typing import ClassVar, override

import torch
from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, center_and_normalize
from auxbench.model.methods._clustering import compute_squared_distances, rectify_centroids
from auxbench.model.nn.device import run_in_float32


class LaplacianShot(Method):
    """Nearest-centroid classifier whose logits are smoothed over the queries' k-nearest-neighbour graph."""

    settings = ("transductive",)
    uses_positions = False
    supports_variable_shots = True
    inputs = ("feature-mean",)
    defaults: ClassVar = {"laplacian-steps": 20, "laplacian-weight": 0.7, "neighbours": 2}

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        support, queries = center_and_normalize(batch)
        query_distances = compute_squared_distances(queries, queries)
        query_distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        neighbour_count = min(int(self.options["neighbours"]), query_distances.shape[1] - 1)
        neighbour_indices = query_distances.topk(neighbour_count, largest=False).indices
        affinity = torch.zeros_like(query_distances).scatter_(-1, neighbour_indices, self.options["laplacian-weight"])
        centroids = rectify_centroids(support, queries, batch.support_mask)
        logits = unary_logits = -compute_squared_distances(queries, centroids)
        for _ in range(int(self.options["laplacian-steps"])):
            logits = torch.baddbmm(unary_logits, affinity, logits.softmax(dim=-1))
        return logits


METHOD = LaplacianShot
