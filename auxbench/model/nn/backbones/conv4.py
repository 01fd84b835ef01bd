"""Conv-4: four blocks of a 64-channel convolution, batch norm, ReLU and max pooling (Vinyals et al. 2016)."""

from typing import override

from torch import Tensor, nn

from auxbench.model.nn.backbones import Backbone, scale_widths
from auxbench.model.nn.convolution import Convolution

CHANNELS, BLOCK_COUNT = 64, 4


class _Conv4Convolution(Convolution):
    min_winograd_channels = CHANNELS  # its 64-channel maps are small enough to benefit


class Conv4(Backbone):
    """Divides the side of an image by 16: 32 px give 2x2 feature maps, and 84 px give 5x5."""

    def __init__(self, image_size: int, width: float) -> None:
        super().__init__(image_size, width)
        [self.channels] = scale_widths((CHANNELS,), width)
        self.layers = nn.Sequential()
        for in_channels in [3] + [self.channels] * (BLOCK_COUNT - 1):
            convolution = _Conv4Convolution(in_channels, self.channels, 3)
            # Max pooling commutes with ReLU, so pooling first gives the same result from a quarter of the values.
            self.layers.extend([convolution, nn.BatchNorm2d(self.channels), nn.MaxPool2d(2), nn.ReLU(inplace=True)])

    @override
    def forward(self, images: Tensor) -> Tensor:
        feature_maps: Tensor = self.layers(images)
        return feature_maps


BACKBONE = Conv4
