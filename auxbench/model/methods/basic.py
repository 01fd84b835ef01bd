"""Each centroid is the mean of a class's support and pseudo-shot features (Esfandiarpoor et al. 2020)."""

from typing import override

from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, cosines


class Basic(Method):
    """Cosine classifier that weights pseudo shots and support images equally."""

    uses_pool = True
    supports_variable_shots = True

    @override
    def forward(self, batch: EpisodeBatch) -> Tensor:
        return cosines(batch.queries, batch.support.sum(dim=2) + batch.pseudo.sum(dim=2))


METHOD = Basic
