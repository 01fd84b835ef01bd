"""Full-batch minimization over a few parameters."""

from collections.abc import Callable

import torch
from torch import Tensor


def minimize_loss(compute_loss: Callable[[Tensor], Tensor], initial_values: Tensor) -> Tensor:
    """Return the values after 20 L-BFGS iterations on `compute_loss`, starting from `initial_values`."""
    values = initial_values.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([values], max_iter=20, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss(values)
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return values.detach()
