"""A ten-layer residual network for short training runs (ours). It pools early, so it computes mostly on small maps."""

from itertools import pairwise
from typing import override

from torch import Tensor, nn
from torch.nn import functional

from auxbench.model.nn.backbones import Backbone, scale_widths
from auxbench.model.nn.layers import make_activation, make_conv_norm

STAGE_WIDTHS = (48, 96, 192)
OUTPUT_CHANNELS = 256
MAX_UNSTRIDED_IMAGE_SIZE = 48  # pixels


class _Stage(nn.Module):
    """A convolution with 2x2 max pooling, followed by a two-convolution residual block."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        convolution, batch_norm = make_conv_norm(in_channels, out_channels, 3, stride)
        self.entry = nn.Sequential(convolution, nn.MaxPool2d(2), batch_norm, make_activation())
        self.body = nn.Sequential(
            *make_conv_norm(out_channels, out_channels, 3),
            make_activation(),
            *make_conv_norm(out_channels, out_channels, 3),
        )
        self.exit = make_activation()
        # A small scale in the last batch norm starts the block near the identity, which speeds up early training.
        nn.init.constant_(self.body.get_parameter("4.weight"), 0.3)

    @override
    def forward(self, feature_maps: Tensor) -> Tensor:
        feature_maps = self.entry(feature_maps)
        output: Tensor = self.exit(self.body(feature_maps).add_(feature_maps))
        return output


class ResNetLite(Backbone):
    """Three pooled residual stages, followed by a 1x1 convolution."""

    def __init__(self, image_size: int, width: float) -> None:
        super().__init__(image_size, width)
        *widths, self.channels = scale_widths((*STAGE_WIDTHS, OUTPUT_CHANNELS), width)
        strides = (self.get_input_stride(image_size), 1, 1)
        stages = [
            _Stage(in_channels, out_channels, stride)
            for (in_channels, out_channels), stride in zip(pairwise([3, *widths]), strides, strict=True)
        ]
        self.layers = nn.Sequential(*stages, *make_conv_norm(widths[-1], self.channels, 1), make_activation())

    @staticmethod
    @override
    def get_input_stride(image_size: int) -> int:
        return 2 if image_size > MAX_UNSTRIDED_IMAGE_SIZE else 1

    def forward(self, images: Tensor) -> Tensor:
        """Return the feature maps of `images`. In eval mode, average them over a horizontal flip and pool to 2x2."""
        feature_maps: Tensor = self.layers(images)
        if self.training:
            return feature_maps
        return functional.adaptive_avg_pool2d(feature_maps + self.layers(images.flip(-1)).flip(-1), 2) / 2


BACKBONE = ResNetLite
