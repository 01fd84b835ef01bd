"""Converts any sample format, colour mode and colour profile to 8-bit RGB."""

import io
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
lazy from PIL import ImageCms

# Sensors store samples of these depths in 16-bit or float files, usually without declaring the depth.
BIT_DEPTHS = (8, 10, 12, 14, 16)
MAX_OVERSHOOT = 0.1  # fraction of its range by which a sample may exceed that range, as it does after resampling
MIN_FLOAT_RANGE_FRACTION = 1 / 16
# A profile is applied only if it changes the mean 8-bit sample by more than this. Published benchmarks ignore
# profiles, so those near sRGB, such as Display P3 and Adobe RGB, must not change the pixels.
MAX_IGNORED_PROFILE_DIFFERENCE = 20


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Returns `image` in 8-bit RGB, with any transparency composited onto white."""
    transform = find_profile_transform(image)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to 0-255
        image = Image.fromarray(scale_samples(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if transform:
        return transform.apply(image.convert(transform.input_mode))
    return image if image.mode == "RGB" else image.convert("RGB")


def list_other_flattenings(image: Image.Image) -> list[Image.Image]:
    """Returns `image` composited onto black, and without its alpha channel, as other tools remove transparency."""
    rgba = image.convert("RGBA")
    return [Image.alpha_composite(Image.new("RGBA", image.size, "black"), rgba), rgba.convert("RGB")]


def find_profile_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform from the ICC profile of `image` to sRGB, or None if it is absent, invalid or near sRGB."""
    profile = image.info.get("icc_profile")
    if not (profile and isinstance(profile, bytes)):
        return None
    return _build_profile_transform(profile, "CMYK" if image.mode == "CMYK" else "RGB")


@lru_cache(maxsize=32)
def _build_profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = np.array(list(product((64, 128, 192), repeat=len(mode))), np.uint8)
    probe = Image.frombytes(mode, (len(colours), 1), colours.tobytes())
    difference = np.asarray(transform.apply(probe), float) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).mean() > MAX_IGNORED_PROFILE_DIFFERENCE else None


def scale_samples(samples: NDArray[Any], bit_depth: int | None = None) -> NDArray[np.uint8]:
    """Scales integer or float `samples` to 0-255.

    The input range is the smallest conventional one that contains the samples, so that images with the same range
    keep their relative brightness. If there is none, it extends from the minimum sample to the maximum.

    Args:
        samples: An array of any shape. NaN and infinite values become 0.
        bit_depth: The number of bits per unsigned sample, or None to infer it.
    """
    if samples.dtype.kind == "f":
        samples = np.nan_to_num(samples, nan=0, posinf=0, neginf=0)
    low, high = float(samples.min()), float(samples.max())
    if low >= -MAX_OVERSHOOT * high:
        low = 0
        if samples.dtype.kind == "f":
            high = _infer_float_maximum(high)
        elif bit_depth := bit_depth or _infer_bit_depth(samples, high):
            if bit_depth >= 8:
                return (samples.clip(0) >> (bit_depth - 8)).astype(np.uint8)
            high = 2**bit_depth - 1
    # Halving both terms keeps their difference finite.
    scaled: NDArray[np.floating] = samples.astype(np.result_type(samples, np.float32)) / 2 - low / 2
    scaled /= (high / 2 - low / 2) or 1
    return (scaled.clip(0, 1) * 255).round().astype(np.uint8)


def _infer_bit_depth(samples: NDArray[Any], high: float) -> int | None:
    bit_depth = next((bit_depth for bit_depth in BIT_DEPTHS if high < 2**bit_depth), None)
    if bit_depth in BIT_DEPTHS[1:-1] and not ((samples % 256).any() and (samples % 257).any()):
        return 16  # a dark 8-bit image that was converted to 16 bits
    return bit_depth


def _infer_float_maximum(high: float) -> float:
    for maximum in (1, *(2**bit_depth - 1 for bit_depth in BIT_DEPTHS)):
        if MIN_FLOAT_RANGE_FRACTION * maximum <= high <= (1 + MAX_OVERSHOOT) * maximum:
            return maximum
    return high
