"""ResNet-20 for CIFAR (He et al. 2016), with projection shortcuts between stages."""

from typing import override

from torch import Tensor, nn

from auxbench.model.nn.backbones import Backbone, scale_widths
from auxbench.model.nn.layers import make_basic_stages, make_conv_norm


class ResNet20(Backbone):
    """A 3x3 stem, followed by three stages of three basic blocks."""

    def __init__(self, image_size: int, width: float) -> None:
        super().__init__(image_size, width)
        widths = scale_widths((16, 32, 64), width)
        self.channels = widths[-1]
        stem = [*make_conv_norm(3, widths[0], 3), nn.ReLU(inplace=True)]
        self.layers = nn.Sequential(*stem, *make_basic_stages(widths, 3))

    @override
    def forward(self, images: Tensor) -> Tensor:
        feature_maps: Tensor = self.layers(images)
        return feature_maps


BACKBONE = ResNet20
