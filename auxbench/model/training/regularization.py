"""Sets the rates of a network's dropout and DropBlock layers from a recipe."""

from dataclasses import dataclass

from pydantic import NonNegativeInt
from torch import nn

from auxbench.errors import UsageError
from auxbench.model.nn.layers import DropBlock, RecipeDropout
from auxbench.model.training.fields import Fraction


@dataclass(frozen=True, kw_only=True)
class Regularization:
    """The rates of the layers that `resnet12` and `masking` have for the purpose.

    Attributes:
        dropout: The rate of each `RecipeDropout`.
        dropblock: The rate of each `DropBlock`. Default: the rate that the network built it with.
        dropblock_warmup_steps: The number of steps over which the DropBlock rate rises linearly from 0.
    """

    dropout: Fraction = 0.0
    dropblock: Fraction | None = None
    dropblock_warmup_steps: NonNegativeInt = 0

    def configure_layers(self, network: nn.Module) -> None:
        """Sets the rates of the layers of `network`. Raises `UsageError` if it has no layer for a rate that is set."""
        for layer_class, key, is_set in (
            (RecipeDropout, "dropout", self.dropout),
            (DropBlock, "dropblock", self.dropblock or self.dropblock_warmup_steps),
        ):
            if is_set and not any(isinstance(module, layer_class) for module in network.modules()):
                raise UsageError(
                    f"Recipe key regularization.{key} does not apply: {type(network).__name__} has no "
                    f"{layer_class.__name__} layer. Remove it."
                )
        for module in network.modules():
            if isinstance(module, RecipeDropout):
                module.p = self.dropout
            elif isinstance(module, DropBlock) and self.dropblock is not None:
                module.drop_rate = self.dropblock

    def set_step(self, network: nn.Module, step: int) -> None:
        """Sets the warm-up of the DropBlock layers of `network` for `step`, counted from 0."""
        if self.dropblock_warmup_steps:
            for module in network.modules():
                if isinstance(module, DropBlock):
                    module.rate_multiplier.fill_(min(1, (step + 1) / self.dropblock_warmup_steps))


DEFAULT_REGULARIZATION = Regularization()
