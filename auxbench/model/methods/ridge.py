"""Ridge regression from the L2-normalised support features to one-hot labels, solved in closed form."""

from typing import ClassVar, override

from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, pool_and_normalize
from auxbench.model.methods._linear import fit_ridge
from auxbench.model.nn.device import run_in_float32

MIN_REGULARIZATION = 1e-4  # the Gram matrix of centred vectors is singular, so the penalty must be positive


class Ridge(Method):
    """Linear least-squares classifier with an unpenalized intercept, fitted on each episode's support."""

    run_by_default = False
    uses_positions = False
    supports_variable_shots = True
    defaults: ClassVar = {"regularization": 0.1}  # the L2 penalty, as scikit-learn's alpha

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        support, targets = batch.flatten_support(pool_and_normalize(batch.support))
        penalty = max(self.options["regularization"], MIN_REGULARIZATION)
        return fit_ridge(support, targets, penalty).compute_scores(pool_and_normalize(batch.queries))


METHOD = Ridge
