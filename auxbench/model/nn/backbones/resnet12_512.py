"""ResNet-12 without DropBlock, 512 channels wide, as in Zhao et al. 2021."""

from auxbench.model.nn.backbones.resnet12 import ResNet12


class NarrowResNet12(ResNet12):
    """`ResNet12` with fewer channels and no DropBlock."""

    widths = (64, 128, 256, 512)
    uses_dropblock = False


BACKBONE = NarrowResNet12
