"""Each centroid is the mean of a class's support features. This is the baseline for every reported gain."""

from typing import override

from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, cosines


class SupportOnly(Method):
    """Cosine classifier that uses no auxiliary or unlabelled data."""

    supports_variable_shots = True

    @override
    def forward(self, batch: EpisodeBatch) -> Tensor:
        # Cosine similarity is scale-invariant, so the sum is equivalent to the mean.
        return cosines(batch.queries, batch.support.sum(dim=2))


METHOD = SupportOnly
