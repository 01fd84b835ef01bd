"""The Muon optimizer (Jordan et al. 2024) for convolution filters.

Each update is approximately orthogonalized, so that directions with small gradients are learned too.
`torch.optim.Muon` accepts only matrices, and computes in bfloat16, which is slow on CPUs without native support.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS = 3


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum and the given `learning_rate`.

    Each of the `filters` is rescaled to a fixed norm instead of being decayed, so batch norm must follow it.
    """

    def __init__(self, filters: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__(filters, {"lr": learning_rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update every filter from its gradient. `closure` is ignored."""
        [group] = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            velocity.mul_(MOMENTUM).add_(weight.grad)
            direction = weight.grad.add(velocity, alpha=MOMENTUM).permute(0, 2, 3, 1)
            update = orthogonalize_matrix(direction.flatten(1)).reshape(direction.shape).permute(0, 3, 1, 2)
            weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(update, alpha=group["lr"])


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` towards 1 by Newton-Schulz iteration, preserving its singular vectors."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
