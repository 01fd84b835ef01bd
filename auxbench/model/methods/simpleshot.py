"""`protonet` on features that are centred on the training mean and L2-normalised (Wang et al. 2019)."""

from typing import override

from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, center_and_normalize
from auxbench.model.methods._clustering import compute_squared_distances
from auxbench.model.nn.device import run_in_float32


class SimpleShot(Method):
    """Nearest-centroid classifier on centred, L2-normalized features."""

    run_by_default = False
    uses_positions = False
    supports_variable_shots = True
    inputs = ("feature-mean",)

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        support, queries = center_and_normalize(batch)
        return -compute_squared_distances(queries, batch.average_support(support))


METHOD = SimpleShot
