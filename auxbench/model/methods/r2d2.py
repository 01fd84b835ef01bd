"""R2D2: ridge regression on the support set, with the backbone trained through the solver (Bertinetto et al. 2019)."""

import math
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.model.methods import EpisodeBatch, Method
from auxbench.model.nn.device import run_in_float32

INITIAL_PENALTY, INITIAL_SCALE = 50.0, 10.0  # the authors' values for CIFAR-FS


class R2D2(Method):
    """Ridge regression from flattened feature maps and a constant to one-hot labels, with a learned penalty."""

    needs_training = True
    supports_variable_shots = True
    backbone_stages = ()
    method_stages = ("end-to-end",)

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.log_penalty = nn.Parameter(torch.tensor(math.log(INITIAL_PENALTY)))
        self.scale = nn.Parameter(torch.tensor(INITIAL_SCALE))

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        support, targets = batch.flatten_support(batch.support)
        support, queries = (functional.pad(maps.flatten(2), (0, 1), value=1) for maps in (support, batch.queries))
        # By the Woodbury identity, the system has one row per support image rather than one per feature.
        gram = support @ support.mT + self.log_penalty.exp() * torch.eye(len(targets), device=support.device)
        coefficients: Tensor = torch.linalg.solve_ex(gram, targets.expand(len(gram), -1, -1)).result
        return self.scale * queries @ (support.mT @ coefficients)


METHOD = R2D2
