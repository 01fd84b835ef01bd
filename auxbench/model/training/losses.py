"""Computes and checks the losses that methods and objectives define."""

from torch import Tensor

from auxbench.errors import AuxbenchError, get_first_line
from auxbench.model.inference import compute_logits
from auxbench.model.methods import EpisodeBatch, Method
from auxbench.runtime.plugins import wrap_plugin_errors

# The errors of autograd that a custom network, objective or method can cause, and their remedies.
_BACKWARD_HINTS = {
    "modified by an inplace operation": "Remove an in-place operation, such as `+=` or `inplace=True`.",
    "through the graph a second time": "Call `.detach()` on each tensor that is kept for a later step.",
}


def compute_method_loss(method: Method, batch: EpisodeBatch, labels: Tensor) -> Tensor:
    """Returns the training loss of `method` on `batch`, whose `labels` are [episode, query]."""
    logits = compute_logits(method, batch)
    with wrap_plugin_errors(type(method)):
        loss = method.compute_loss(batch, logits, labels)
    return check_loss(loss, type(method).__name__)


def check_loss(loss: object, owner: str) -> Tensor:
    """Returns `loss`. Raises `AuxbenchError`, naming `owner`, unless it is a scalar tensor with a gradient."""
    if not isinstance(loss, Tensor) or loss.ndim:
        actual = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise AuxbenchError(f"The loss of {owner} must be a scalar tensor, not {actual}. Reduce it with `.mean()`.")
    if not loss.requires_grad:
        raise AuxbenchError(f"The loss of {owner} depends on none of its parameters, so it cannot train.")
    return loss


def backpropagate_loss(loss: Tensor) -> None:
    """Calls `loss.backward()`. Raises `AuxbenchError` if the code that computed `loss` invalidated its graph."""
    try:
        loss.backward()
    except RuntimeError as error:
        for message, hint in _BACKWARD_HINTS.items():
            if message in str(error):
                cause = get_first_line(error, 400).partition(". ")[0]
                raise AuxbenchError(f"The backward pass failed: {cause}. {hint}") from error
        raise
