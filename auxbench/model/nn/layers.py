"""Layers shared by the backbones and the methods. Feature maps are [image, channel, height, width]."""

from itertools import pairwise
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parameter import is_lazy

from auxbench.errors import UsageError
from auxbench.model.nn.convolution import Convolution

NEGATIVE_SLOPE = 0.1


def check_no_lazy_parameters(module: nn.Module) -> None:
    """Raise `UsageError` if a parameter of `module` has no shape yet, which moving it to a device requires."""
    for name, parameter in module.named_parameters():
        if is_lazy(parameter):
            raise UsageError(
                f"`{name}` of {type(module).__name__} belongs to a lazy layer, which is not supported. Specify the "
                "layer's input size, as in `nn.Linear(channels, 64)`."
            )


def make_conv_norm(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> list[nn.Module]:
    """Return a Kaiming-initialized `Convolution` with these arguments, followed by its batch norm."""
    convolution = Convolution(in_channels, out_channels, kernel_size, stride)
    nn.init.kaiming_normal_(convolution.weight, NEGATIVE_SLOPE, mode="fan_out")
    return [convolution, nn.BatchNorm2d(out_channels)]


class ResidualBlock(nn.Module):
    """Sum of three 3x3 convolutions and a 1x1 shortcut, from `in_channels` to `out_channels`.

    The caller adds the final activation.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *make_conv_norm(in_channels, out_channels, 3),
            make_activation(),
            *make_conv_norm(out_channels, out_channels, 3),
            make_activation(),
            *make_conv_norm(out_channels, out_channels, 3),
        )
        self.shortcut = nn.Sequential(*make_conv_norm(in_channels, out_channels, 1))

    @override
    def forward(self, feature_maps: Tensor) -> Tensor:
        residual: Tensor = self.body(feature_maps)
        return residual.add_(self.shortcut(feature_maps))


class _BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *make_conv_norm(in_channels, out_channels, 3, stride),
            nn.ReLU(inplace=True),
            *make_conv_norm(out_channels, out_channels, 3),
        )
        shortcut_layers = make_conv_norm(in_channels, out_channels, 1, stride) if stride > 1 else []
        self.shortcut = nn.Sequential(*shortcut_layers)

    @override
    def forward(self, feature_maps: Tensor) -> Tensor:
        residual: Tensor = self.body(feature_maps)
        return residual.add_(self.shortcut(feature_maps)).relu_()


def make_basic_stages(widths: list[int], depth: int) -> list[nn.Module]:
    """Return one stage of `depth` two-convolution blocks (He et al. 2016) for each channel count in `widths`.

    Each stage after the first halves the height and width.
    """
    blocks: list[nn.Module] = [_BasicBlock(widths[0], widths[0], 1) for _ in range(depth)]
    for in_channels, out_channels in pairwise(widths):
        blocks.append(_BasicBlock(in_channels, out_channels, 2))
        blocks.extend(_BasicBlock(out_channels, out_channels, 1) for _ in range(depth - 1))
    return blocks


def make_activation() -> nn.Module:
    """Return an in-place leaky ReLU."""
    return nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True)


class RecipeDropout(nn.Dropout):
    """Dropout that is off unless the recipe sets its rate."""

    def __init__(self) -> None:
        super().__init__(0.0)


class DropBlock(nn.Module):
    """In training, zeroes about `drop_rate` of each channel, in squares of side `block_size` (Ghiasi et al. 2018).

    Attributes:
        rate_multiplier: Scales the rate during a warm-up. It is a tensor, so that a compiled step sees its changes.
    """

    rate_multiplier: Tensor

    def __init__(self, drop_rate: float, block_size: int) -> None:
        super().__init__()
        self.drop_rate, self.block_size = drop_rate, block_size
        self.register_buffer("rate_multiplier", torch.ones(()), persistent=False)

    @override
    def forward(self, feature_maps: Tensor) -> Tensor:
        if not (self.training and self.drop_rate):
            return feature_maps
        batch_size, channels, map_size, _ = feature_maps.shape
        block_size = min(self.block_size, map_size)
        offset_count = map_size - block_size + 1  # valid positions of a block's corner along each axis
        corner_probability = self.drop_rate * map_size**2 / (block_size**2 * offset_count**2)
        noise = torch.rand(batch_size, offset_count, offset_count, channels, device=feature_maps.device)
        corner_mask = (noise < corner_probability * self.rate_multiplier).permute(0, 3, 1, 2)
        padded_corner_mask = functional.pad(corner_mask.float(), [block_size - 1] * 4)
        keep_mask = 1 - functional.max_pool2d(padded_corner_mask, block_size, stride=1)
        return feature_maps * (keep_mask / keep_mask.mean().clamp(min=1e-6)).to(feature_maps.dtype)
