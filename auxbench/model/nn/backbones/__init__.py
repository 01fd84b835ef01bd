"""Backbone networks. Each module exports one `Backbone` subclass as `BACKBONE`."""

import math

from torch import nn


class Backbone(nn.Module):
    """Maps images, [image, RGB, height, width], to feature maps, [image, channel, height, width].

    Args:
        image_size: Side of the input images, in pixels.
        width: Multiplier of the channel counts; 1 gives the published network.

    Attributes:
        channels: Number of output channels, which a subclass must set.
    """

    channels: int

    def __init__(self, image_size: int, width: float) -> None:
        super().__init__()

    @staticmethod
    def get_input_stride(image_size: int) -> int:
        """Returns the extra factor by which the first layer downsamples images of side `image_size`."""
        return 1


def scale_widths(widths: tuple[int, ...], factor: float) -> list[int]:
    """Multiply the channel counts in `widths` by `factor`, rounding up to multiples of 16 to fill SIMD registers."""
    return [16 * math.ceil(channels * factor / 16) for channels in widths]
