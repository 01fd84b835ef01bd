"""Faster 3x3 convolutions for CPUs without bfloat16, where convolutions take nearly all of the training time."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

# Below these sizes, rearranging the tiles and transforming the filters cost more than Winograd's algorithm saves.
MIN_CHANNELS, MIN_TILES = 96, 64
TILE_SIZE, PATCH_SIZE = 4, 6  # a 4x4 output tile is computed from a 6x6 input patch
# The 1-D transforms of Winograd's F(4, 3): B^T, G and A^T in Lavin and Gray 2016.
_INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_FILTER_TRANSFORM = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))  # multiplied by 24
_OUTPUT_TRANSFORM = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


class Convolution(nn.Conv2d):
    """`nn.Conv2d` with padding `kernel_size // 2` and no bias.

    The fast paths apply only to 3x3, stride-1, channels-last convolutions in float32 on a CPU.
    """

    min_winograd_channels = MIN_CHANNELS

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)

    def forward(self, feature_maps: Tensor) -> Tensor:
        """Convolve `feature_maps`, [image, channel, height, width], with the fastest applicable algorithm."""
        is_3x3_unstrided = (self.kernel_size, self.stride) == ((3, 3), (1, 1))
        if not feature_maps.is_cpu or torch.is_autocast_enabled("cpu") or not is_3x3_unstrided:
            return super().forward(feature_maps)
        filters = self.weight.permute(0, 2, 3, 1)
        batch_size, _, height, width = feature_maps.shape
        if filters.is_contiguous():
            if height == width == 2:
                return _convolve_2x2_maps(feature_maps.permute(0, 2, 3, 1), filters).permute(0, 3, 1, 2)
            has_enough_channels = min(self.weight.shape[:2]) >= self.min_winograd_channels
            has_enough_tiles = batch_size * height * width >= MIN_TILES * TILE_SIZE**2
            # Most of the speed-up is in the backward pass.
            if has_enough_channels and has_enough_tiles and torch.is_grad_enabled():
                return _convolve_winograd(feature_maps.permute(0, 2, 3, 1), filters).permute(0, 3, 1, 2)
        return super().forward(feature_maps)


def _convolve_2x2_maps(feature_maps: Tensor, filters: Tensor) -> Tensor:
    """Convolve [image, 2, 2, channel] maps, skipping the five of nine filter taps that fall on padding."""
    taps = [filters[:, 1 - row : 3 - row, 1 - column : 3 - column] for row in (0, 1) for column in (0, 1)]
    return functional.linear(feature_maps.flatten(1), torch.cat(taps).flatten(1)).view(len(feature_maps), 2, 2, -1)


def _convolve_winograd(feature_maps: Tensor, filters: Tensor) -> Tensor:
    """Convolve [image, height, width, channel] maps with 36 multiplications per tile and channel pair, not 144."""
    batch_size, height, width, channels = feature_maps.shape
    tile_rows, tile_columns = -(-height // TILE_SIZE), -(-width // TILE_SIZE)
    tiled_height, tiled_width = TILE_SIZE * tile_rows, TILE_SIZE * tile_columns
    padded = functional.pad(feature_maps, (0, 0, 1, tiled_width + 1 - width, 1, tiled_height + 1 - height))
    pixel_indices = torch.arange(padded.numel() // channels).view(padded.shape[:3])
    patch_indices = pixel_indices.unfold(1, PATCH_SIZE, TILE_SIZE).unfold(2, PATCH_SIZE, TILE_SIZE)
    patches = padded.reshape(-1, channels).index_select(0, patch_indices.permute(3, 4, 0, 1, 2).flatten())

    transformed_patches = _build_2d_transform(_INPUT_TRANSFORM) @ patches.view(PATCH_SIZE**2, -1)
    transformed_filters = _build_2d_transform(_FILTER_TRANSFORM) / 24**2 @ filters.permute(1, 2, 0, 3).reshape(9, -1)
    matrix_shape = (PATCH_SIZE**2, -1, channels)
    products = transformed_patches.view(matrix_shape) @ transformed_filters.view(matrix_shape).mT

    tiles = _build_2d_transform(_OUTPUT_TRANSFORM) @ products.flatten(1)
    tiles = tiles.view(TILE_SIZE, TILE_SIZE, batch_size, tile_rows, tile_columns, -1)
    output = tiles.permute(2, 3, 0, 4, 1, 5).reshape(batch_size, tiled_height, tiled_width, -1)
    return output[:, :height, :width].contiguous()


@cache
def _build_2d_transform(transform: tuple[tuple[int, ...], ...]) -> Tensor:
    """Build the matrix that applies the 1-D `transform` to both the rows and the columns of a flattened square."""
    matrix = torch.tensor(transform, dtype=torch.float32)
    return torch.kron(matrix, matrix)
