"""ResNet-18 for ImageNet (He et al. 2016)."""

from typing import override

from torch import Tensor, nn

from auxbench.model.nn.backbones import Backbone, scale_widths
from auxbench.model.nn.layers import make_basic_stages, make_conv_norm


class ResNet18(Backbone):
    """A strided 7x7 stem, followed by four stages of two basic blocks."""

    def __init__(self, image_size: int, width: float) -> None:
        super().__init__(image_size, width)
        widths = scale_widths((64, 128, 256, 512), width)
        self.channels = widths[-1]
        stem = [*make_conv_norm(3, widths[0], 7, 2), nn.MaxPool2d(3, 2, 1), nn.ReLU(inplace=True)]
        self.layers = nn.Sequential(*stem, *make_basic_stages(widths, 2))

    @override
    def forward(self, images: Tensor) -> Tensor:
        feature_maps: Tensor = self.layers(images)
        return feature_maps


BACKBONE = ResNet18
