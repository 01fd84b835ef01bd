"""The value of the `pixels` input."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class EpisodePixels:
    """A batch's `backbone` and its normalized inputs, whose shapes continue with [RGB, height, width]."""

    backbone: nn.Module
    support: Tensor  # [episode, way, shot]
    queries: Tensor  # [episode, query]
