"""Nearest class mean by cosine, after whitening by the shrunk within-class scatter of the support features."""

from typing import ClassVar, override

from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, pool_and_normalize
from auxbench.model.methods._linear import LDA_SHRINKAGE, estimate_within_class_variance, fit_lda
from auxbench.model.nn.device import run_in_float32

MIN_SHRINKAGE = 1e-3  # the scatter matrix is singular, so the penalty must be positive


class Lda(Method):
    """Shrunk linear discriminant analysis, fitted on each episode's support."""

    run_by_default = False
    uses_positions = False
    supports_variable_shots = True
    defaults: ClassVar = {"shrinkage": LDA_SHRINKAGE}  # in multiples of the within-class variance of one image

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        support, targets = batch.flatten_support(pool_and_normalize(batch.support))
        penalty = max(self.options["shrinkage"], MIN_SHRINKAGE) * estimate_within_class_variance(support, targets)
        return fit_lda(support, targets, penalty).compute_scores(pool_and_normalize(batch.queries))


METHOD = Lda
