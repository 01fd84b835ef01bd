"""A model's resize rule and normalization, derived from its image processor and applied to batches on any device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
lazy import transformers

INTERPOLATION_MODES = {"nearest": "nearest-exact", "bilinear": "bilinear", "bicubic": "bicubic"}  # Pillow: PyTorch
CONVNEXT_MIN_UNCROPPED_SIZE = 384
PROBE_TOLERANCE = 2.5 / 255  # each of the two passes of a resize rounds to 8 bits


@dataclass(frozen=True)
class Preprocessing:
    """Converts an image to a model's input. Field names are keys of the checkpoint's metadata.

    Attributes:
        size: Side of the model's input, which is the centre crop of the resized image.
        mean: Subtracted from each input channel, on a scale of 0 to 1.
        std: Divides each input channel.
        resize_size: Length of the shorter side after resizing.
        keeps_aspect_ratio: If false, both sides are resized to `resize_size`.
        interpolation: A key of `INTERPOLATION_MODES`.
        is_bgr: Whether the model expects the channels in reverse order.
        rounds_crop_offset: Whether the crop's offset is rounded half to even, as in timm, instead of down.
    """

    size: int
    mean: list[float]
    std: list[float]
    resize_size: int
    keeps_aspect_ratio: bool = True
    interpolation: str = "bicubic"
    is_bgr: bool = False
    rounds_crop_offset: bool = False

    def resize_image(self, image: Image.Image) -> Image.Image:
        """Resize the RGB `image`, and return the central square of side `resize_size`."""
        box: tuple[float, float, float, float] | None = None
        if self.keeps_aspect_ratio:
            # Only the square is computed, because the whole of a very elongated image could exhaust memory.
            (left, right), (top, bottom) = (self._compute_crop_range(side, min(image.size)) for side in image.size)
            box = left, top, right, bottom
        return image.resize((self.resize_size, self.resize_size), Image.Resampling[self.interpolation.upper()], box)

    def _compute_crop_range(self, side: int, shorter_side: int) -> tuple[float, float]:
        """Return the range of source pixels that the square covers on an axis of length `side`."""
        resized_side = self.resize_size * side // shorter_side
        start = self._compute_crop_offset(resized_side) - self._compute_crop_offset(self.resize_size)
        return start * side / resized_side, (start + self.resize_size) * side / resized_side

    def _compute_crop_offset(self, side: int) -> int:
        return round((side - self.size) / 2) if self.rounds_crop_offset else (side - self.size) // 2

    def crop_squares(self, pixels: Tensor) -> Tensor:
        """Resize and crop square `pixels`, [image, RGB, side, side] from 0 to 1, and put them in the model's order."""
        return self._resize_and_crop(pixels, self.resize_size)

    def stretch_pixels(self, pixels: Tensor) -> Tensor:
        """Like `crop_squares`, but stretch `pixels` of any height and width to `size`, and crop nothing."""
        return self._resize_and_crop(pixels, self.size)

    def _resize_and_crop(self, pixels: Tensor, side: int) -> Tensor:
        if pixels.shape[-2:] != (side, side):
            mode, antialias = INTERPOLATION_MODES[self.interpolation], self.interpolation != "nearest"
            pixels = functional.interpolate(pixels, side, mode=mode, antialias=antialias).clamp(0, 1)
        start = self._compute_crop_offset(side)
        pixels = pixels[..., start : start + self.size, start : start + self.size]
        return pixels.flip(1) if self.is_bgr else pixels


def read_preprocessing(directory: Path, model_type: str) -> Preprocessing:
    """Derive the preprocessing of the model in `directory` from its image processor.

    Raises:
        ValueError: The image processor does something that `Preprocessing` cannot reproduce.
    """
    processor = _load_image_processor(directory, model_type)
    size, resize_size, keeps_aspect_ratio, interpolation = _read_resize_rule(processor)
    if resize_size < size or interpolation not in INTERPOLATION_MODES:
        raise ValueError(
            f"its image processor resizes to {resize_size} pixels with the {interpolation} filter and crops to {size}, "
            f"but padding and filters other than {', '.join(INTERPOLATION_MODES)} are not supported"
        )
    # Each processor has its own options for rescaling, normalization and channel order, so their effect is measured.
    black, white, red = (
        _run_processor(processor, Image.new("RGB", (size, size), colour)).double().mean(dim=(1, 2))
        for colour in ("black", "white", "red")
    )
    std = 1 / (white - black)
    mean = -black * std
    preprocessing = Preprocessing(
        size,
        mean.round(decimals=6).tolist(),
        std.round(decimals=6).tolist(),
        resize_size,
        keeps_aspect_ratio,
        interpolation,
        is_bgr=bool(red[2] != black[2]),
        rounds_crop_offset=model_type == "timm_wrapper",
    )
    _check_against_processor(preprocessing, processor)
    return preprocessing


def _load_image_processor(directory: Path, model_type: str) -> Any:
    if model_type.startswith("dinov3"):  # its own processor requires torchvision, and has the same steps as ViT's
        return transformers.ViTImageProcessorPil.from_pretrained(directory)
    return transformers.AutoImageProcessor.from_pretrained(directory, backend="pil", trust_remote_code=False)


def _read_resize_rule(processor: Any) -> tuple[int, int, bool, str]:
    """Return the `size`, `resize_size`, `keeps_aspect_ratio` and `interpolation` of `processor`."""
    if timm_config := getattr(processor, "data_config", None):
        size, keeps_aspect_ratio = timm_config["input_size"][-1], timm_config["crop_mode"] != "squash"
        return size, int(size / timm_config["crop_pct"]), keeps_aspect_ratio, timm_config["interpolation"]
    if not (resize_size := processor.size.shortest_edge or processor.size.height):
        raise ValueError("the size of its image processor has neither shortest_edge nor height")
    size, keeps_aspect_ratio = resize_size, bool(processor.size.shortest_edge)
    match type(processor).__name__.removesuffix("Pil"):
        case "ConvNextImageProcessor" if size >= CONVNEXT_MIN_UNCROPPED_SIZE:
            keeps_aspect_ratio = False
        case "ConvNextImageProcessor" | "PoolFormerImageProcessor" if processor.crop_pct:
            resize_size, keeps_aspect_ratio = int(size / processor.crop_pct), True
        case "LevitImageProcessor" if keeps_aspect_ratio:
            resize_size = int(256 / 224 * size)
    if processor.do_center_crop:
        size = processor.crop_size.height
    return size, resize_size, keeps_aspect_ratio, Image.Resampling(processor.resample).name.lower()


def _run_processor(processor: Any, image: Image.Image) -> Tensor:
    pixel_values: Tensor = processor(images=image, return_tensors="pt")["pixel_values"][0]
    return pixel_values


def _check_against_processor(preprocessing: Preprocessing, processor: Any) -> None:
    """Raise `ValueError` unless both give the same result for an image whose colours encode pixel positions."""
    ramp = Image.linear_gradient("L")
    probe = Image.merge("RGB", [ramp, ramp.rotate(90), ramp.rotate(180)]).resize((640, 480))
    square = torch.from_numpy(np.array(preprocessing.resize_image(probe))).permute(2, 0, 1) / 255
    actual = preprocessing.crop_squares(square[None])[0]
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (preprocessing.mean, preprocessing.std))
    expected = _run_processor(processor, probe) * std + mean
    if actual.shape != expected.shape or not torch.allclose(actual, expected, rtol=0, atol=PROBE_TOLERANCE):
        raise ValueError(
            f"its {type(processor).__name__.removesuffix('Pil')} is not equivalent to a resize, a square centre crop "
            "and a normalization, which is the only supported preprocessing"
        )
