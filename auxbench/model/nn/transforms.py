"""Batched normalization and augmentation, computed on the device that holds the batch.

`pixels` are [image, height, width, RGB], from 0 to 255. `images` are normalized network inputs,
[image, RGB, height, width] in channels-last memory format.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

type _UnitInterval = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The random changes to each training image.

    Attributes:
        crop_padding: Black pixels added on each side before a random crop. Default: 4 up to 32 pixels, otherwise 8.
        flip_probability: The probability of a horizontal flip.
        colour_jitter: Brightness, contrast and saturation are multiplied by 1 plus or minus up to this value.
        erase_probability: The probability that a square of half the side is set to grey (DeVries and Taylor 2017).
    """

    crop_padding: Annotated[int, Field(ge=0, le=256)] | None = None
    flip_probability: _UnitInterval = 0.5
    colour_jitter: _UnitInterval = 0.4
    erase_probability: _UnitInterval = 0.0


DEFAULT_AUGMENTATION = Augmentation()


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Convert `pixels`, [image, height, width, RGB], to network inputs, [image, RGB, height, width]."""
    return ((pixels.float() - 127.5) / 64).permute(0, 3, 1, 2)


def to_unit_range(images: Tensor) -> Tensor:
    """Rescale normalized `images` to values from 0 to 1."""
    return (images * 64 + 127.5) / 255


def augment_pixels(pixels: Tensor, augmentation: Augmentation = DEFAULT_AUGMENTATION) -> Tensor:
    """Apply `augmentation` independently to each image in `pixels`, and normalize the result."""
    pixels = _crop_and_flip(pixels, augmentation).float()
    if augmentation.colour_jitter:
        pixels = _apply_colour_jitter(pixels, augmentation.colour_jitter)
    if augmentation.erase_probability:
        pixels = _erase_squares(pixels, augmentation.erase_probability)
    return normalize_pixels(pixels)


def downscale_images(images: Tensor) -> Tensor:
    """Resize `images` to three quarters of their side, but at least the 16 pixels that a backbone needs."""
    size = max(16, images.shape[-1] * 3 // 4)
    resized = functional.interpolate(images, size, mode="bilinear", antialias=True)
    return resized.contiguous(memory_format=torch.channels_last)


def _crop_and_flip(pixels: Tensor, augmentation: Augmentation) -> Tensor:
    batch_size, size, device = len(pixels), pixels.shape[1], pixels.device
    default_padding = 4 if size <= 32 else 8
    padding = default_padding if augmentation.crop_padding is None else augmentation.crop_padding
    padded_size = size + 2 * padding
    offsets = torch.arange(size, device=device)
    top, left = torch.randint(2 * padding + 1, (2, batch_size, 1), device=device)
    rows = top + offsets + padded_size * torch.arange(batch_size, device=device)[:, None]
    is_unflipped = torch.rand(batch_size, 1, device=device) < 1 - augmentation.flip_probability
    columns = left + torch.where(is_unflipped, offsets, size - 1 - offsets)
    pixel_indices = (rows[:, :, None] * padded_size + columns[:, None, :]).flatten()
    padded = functional.pad(pixels, (0, 0, padding, padding, padding, padding))
    return padded.view(-1, 3).index_select(0, pixel_indices).view(pixels.shape)


def _erase_squares(pixels: Tensor, probability: float) -> Tensor:
    batch_size, size, device = len(pixels), pixels.shape[1], pixels.device
    centers = torch.randint(size, (2, batch_size, 1), device=device)
    in_rows, in_columns = (torch.arange(size, device=device) - centers + 0.5).abs() < size / 4
    is_erased = torch.rand(batch_size, 1, 1, device=device) < probability
    return pixels.masked_fill((is_erased & in_rows[:, :, None] & in_columns[:, None, :])[..., None], 127.5)


def _apply_colour_jitter(pixels: Tensor, strength: float) -> Tensor:
    factors = torch.empty(3, len(pixels), 1, 1, 1, device=pixels.device)
    brightness, contrast, saturation = factors.uniform_(1 - strength, 1 + strength)
    luma = 0.299 * pixels[..., :1] + 0.587 * pixels[..., 1:2] + 0.114 * pixels[..., 2:]
    # The three adjustments are linear, so they are fused into one multiply-add over the pixels.
    gain = brightness * contrast
    offset = gain * (1 - saturation) * luma + (brightness - gain) * luma.mean(dim=(1, 2), keepdim=True)
    return torch.addcmul(offset, pixels, gain * saturation).clamp_(0, 255)
