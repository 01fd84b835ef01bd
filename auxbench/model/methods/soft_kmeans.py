"""`protonet` after one step of soft k-means on the unlabelled images (Ren et al. 2018)."""

from typing import ClassVar, override

from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, global_average_pool
from auxbench.model.methods._clustering import compute_squared_distances, refine_centroids
from auxbench.model.nn.device import run_in_float32


class SoftKMeans(Method):
    """Nearest-centroid classifier whose centroids include the soft-assigned unlabelled images."""

    settings = ("transductive", "semi")
    uses_positions = False
    supports_variable_shots = True
    defaults: ClassVar = {"kmeans-steps": 1}

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        assert batch.unlabelled is not None
        support, unlabelled = global_average_pool(batch.support), global_average_pool(batch.unlabelled)

        def compute_assignments(centroids: Tensor) -> Tensor:
            return (-compute_squared_distances(unlabelled, centroids)).softmax(dim=-1)

        steps = self.options["kmeans-steps"]
        centroids = refine_centroids(support, unlabelled, compute_assignments, steps, 1, batch.support_mask)
        return -compute_squared_distances(global_average_pool(batch.queries), centroids)


METHOD = SoftKMeans
