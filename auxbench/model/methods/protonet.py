"""Each query is assigned to the nearest support mean, by Euclidean distance (Snell et al. 2017)."""

from typing import override

from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, global_average_pool
from auxbench.model.methods._clustering import compute_squared_distances
from auxbench.model.nn.device import run_in_float32


class ProtoNet(Method):
    """Nearest-centroid classifier whose logits are negative squared distances."""

    run_by_default = False
    uses_positions = False
    supports_variable_shots = True

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        centroids = batch.average_support(global_average_pool(batch.support))
        return -compute_squared_distances(global_average_pool(batch.queries), centroids)


METHOD = ProtoNet
