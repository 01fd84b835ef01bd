"""A power transform, then centroid refinement with class-balanced Sinkhorn assignment of queries (Hu et al. 2020)."""

from typing import ClassVar, override

from torch import Tensor
from torch.nn import functional

from auxbench.model.methods import EpisodeBatch, Method, global_average_pool
from auxbench.model.methods._clustering import SinkhornAssignment, compute_episode_means, refine_centroids
from auxbench.model.nn.device import run_in_float32


def apply_power_transform(feature_maps: Tensor, support_mask: Tensor | None = None) -> Tensor:
    """Pool `feature_maps`, take the square root, subtract each episode's mean, and L2-normalize the result.

    The mean omits the padding that `support_mask` marks.
    """
    non_negative = global_average_pool(feature_maps).relu()  # a leaky ReLU outputs negative values
    features = functional.normalize((non_negative + 1e-6).sqrt(), dim=-1)
    return functional.normalize(features - compute_episode_means(features, support_mask), dim=-1)


class PtMap(Method):
    """Transductive classifier that assumes the same number of queries in each class."""

    settings = ("transductive",)
    uses_positions = False
    supports_variable_shots = True
    defaults: ClassVar = {"refinement-steps": 20, "refinement-rate": 0.2, "sharpness": 10}

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        support = apply_power_transform(batch.support, batch.support_mask)
        queries = apply_power_transform(batch.queries)
        assign_queries = SinkhornAssignment(queries, self.options["sharpness"])
        steps, rate = self.options["refinement-steps"], self.options["refinement-rate"]
        centroids = refine_centroids(support, queries, assign_queries, steps, rate, batch.support_mask)
        return assign_queries(centroids).log()


METHOD = PtMap
