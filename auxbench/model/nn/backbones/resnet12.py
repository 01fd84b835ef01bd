"""ResNet-12 with DropBlock, 640 channels wide, as in Esfandiarpoor et al. 2020."""

from itertools import pairwise
from typing import override

from torch import Tensor, nn

from auxbench.model.nn.backbones import Backbone, scale_widths
from auxbench.model.nn.layers import DropBlock, RecipeDropout, ResidualBlock, make_activation


class ResNet12(Backbone):
    """Four residual blocks, each followed by 2x2 max pooling, with dropout after two and DropBlock after two."""

    widths = (64, 160, 320, 640)
    uses_dropblock = True

    def __init__(self, image_size: int, width: float) -> None:
        super().__init__(image_size, width)
        widths = scale_widths(self.widths, width)
        self.channels = widths[-1]
        self.blocks = nn.Sequential()
        for index, (in_channels, out_channels) in enumerate(pairwise([3, *widths])):
            # The activation is monotonic, so it commutes with max pooling, and costs a quarter as much after it.
            block = nn.Sequential(ResidualBlock(in_channels, out_channels), nn.MaxPool2d(2), make_activation())
            if index < 2:
                block.append(RecipeDropout())
            elif self.uses_dropblock:
                block.append(DropBlock(drop_rate=0.1, block_size=2 if image_size <= 32 else 5))
            self.blocks.append(block)

    @override
    def forward(self, images: Tensor) -> Tensor:
        feature_maps: Tensor = self.blocks(images)
        return feature_maps


BACKBONE = ResNet12
