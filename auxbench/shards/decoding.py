"""Opens image files within the size limits. Pillow is tried first, and `recover_image` handles what it rejects."""

import io
import logging
import math
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image
lazy import imagecodecs
lazy import pillow_heif
lazy import tifffile

from auxbench.shards.colour import BIT_DEPTHS, scale_samples
from auxbench.shards.image_metadata import strip_metadata, strip_tiff_tags

MAX_PIXELS = 210_000_000  # a "200-megapixel" sensor has up to 16384 x 12288
# Above this size, a file that is compressed far better than a photograph is refused as a decompression bomb.
LARGE_IMAGE_PIXELS = 80_000_000
MAX_PIXELS_PER_BYTE = {"JPEG": 1_000, "HEIF": 10_000, "AVIF": 10_000}
DEFAULT_MAX_PIXELS_PER_BYTE = 100
MAX_TIFF_SAMPLE_BYTES = 1 << 30
_JPEG_END_MARKER = b"\xff\xd9"

if Image.MAX_IMAGE_PIXELS:  # Pillow refuses twice this value, and has no setting for a single call
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)


def open_image(data: bytes, image_format: str) -> Image.Image:
    """Opens the file `data`. A JPEG is not decoded yet, so that the caller can choose its scale.

    Raises:
        Image.DecompressionBombError: The image exceeds a size limit.
        Exception: The file is corrupt. Decoders raise many different types.
    """
    if image_format == "TIFF":
        data = strip_tiff_tags(data)
    if image_format == "HEIF":
        image: Image.Image = pillow_heif.HeifImageFile(io.BytesIO(data))
    else:
        image = Image.open(io.BytesIO(data), formats=[image_format])
    _check_pixel_count(image.width, image.height, len(data), image_format)
    if image_format == "PNG":
        image.load()  # metadata may follow the pixels
        if data[24] == 16 and image.mode in ("RGB", "RGBA") and _has_unused_high_bits(image):  # the bit depth in IHDR
            samples = imagecodecs.png_decode(data)
            return _build_image(samples, image.info, has_alpha=samples.shape[-1] != 3)
    elif image_format == "TIFF":
        bit_depth = np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1))
        # Pillow ignores a declared depth of 12, an inverted scale and the sign of 32-bit samples.
        if bit_depth > 8 and (image.mode.startswith(("I", "F")) or _has_unused_high_bits(image)):
            return _decode_tiff(data)
    return image


def recover_image(data: bytes, image_format: str) -> tuple[Image.Image, bytes]:
    """Opens a file that Pillow cannot decode as it is, and returns the image and the repaired file.

    It raises the same exceptions as `open_image`.
    """
    if image_format == "TIFF":
        return _decode_tiff(strip_tiff_tags(data)), data
    data, exif = strip_metadata(data, image_format)
    lacks_end_marker = image_format == "JPEG" and _JPEG_END_MARKER not in data
    if lacks_end_marker:
        data += _JPEG_END_MARKER
    image = open_image(data, image_format)
    if lacks_end_marker:  # Pillow would fill in missing pixels with grey, whereas this raises ValueError
        simplejpeg.decode_jpeg(data, min_height=1, min_width=1, strict=True)
    if exif:
        image.info["exif"] = exif
    return image, data


def read_orientation(image: Image.Image) -> object:
    """Returns the EXIF orientation of `image`, which a file may set to any value. It is 1 if absent or unreadable."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # the EXIF parser has no common exception type
        return 1


def apply_orientation(image: Image.Image, orientation: object) -> Image.Image:
    """Returns `image` upright. `ImageOps.exif_transpose` also rewrites the EXIF data, which may fail."""
    methods: dict[object, Image.Transpose] = {
        2: Image.Transpose.FLIP_LEFT_RIGHT,
        3: Image.Transpose.ROTATE_180,
        4: Image.Transpose.FLIP_TOP_BOTTOM,
        5: Image.Transpose.TRANSPOSE,
        6: Image.Transpose.ROTATE_270,
        7: Image.Transpose.TRANSVERSE,
        8: Image.Transpose.ROTATE_90,
    }
    return image.transpose(methods[orientation]) if orientation in methods else image


def _check_pixel_count(width: int, height: int, file_size: int, image_format: str) -> None:
    plausible_pixel_count = file_size * MAX_PIXELS_PER_BYTE.get(image_format, DEFAULT_MAX_PIXELS_PER_BYTE)
    limit = min(MAX_PIXELS, max(LARGE_IMAGE_PIXELS, plausible_pixel_count))
    if width * height > limit:
        condition = f" for a file of {file_size:,} bytes" if limit < MAX_PIXELS else ""
        raise Image.DecompressionBombError(f"{width} x {height} is over the limit of {limit:,} pixels{condition}")


def _has_unused_high_bits(image: Image.Image) -> bool:
    """Returns whether a 16-bit colour `image`, of which Pillow keeps the high bytes, may have a lower bit depth."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    first_bright_value = 2 ** (BIT_DEPTHS[-2] - 8)
    return not np.reshape(image.histogram(), (-1, 256))[:3, first_bright_value:].any()


def _decode_tiff(data: bytes) -> Image.Image:
    """Decodes the first page of a greyscale or RGB TIFF with samples of any type and depth."""
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs every invalid tag
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        page = tiff.pages.first
        _check_pixel_count(page.imagewidth, page.imagelength, len(data), "TIFF")
        if max(page.size, math.prod(page.chunks)) * math.ceil(page.bitspersample / 8) > MAX_TIFF_SAMPLE_BYTES:
            raise Image.DecompressionBombError(f"the samples are over the limit of {MAX_TIFF_SAMPLE_BYTES >> 30} GiB")
        segments = zip(page.dataoffsets, page.databytecounts, strict=True)
        # tifffile would fill in missing segments with zeros.
        if sum(0 < offset < offset + length <= len(data) for offset, length in segments) < math.prod(page.chunked):
            raise ValueError("image file is truncated")
        colour_count = {0: 1, 1: 1, 2: 3}[page.photometric]  # white is zero, black is zero, RGB
        # The axes of `shaped` are planar channel, depth, height, width and interleaved channel.
        samples = np.concatenate(page.asarray(maxworkers=1, squeeze=False)[:, 0], axis=-1)
        has_alpha = page.extrasamples[:1] in ((1,), (2,))
        is_declared_depth = page.bitspersample < 16 and samples.dtype.kind in "bu"
        image = _build_image(
            samples[..., : colour_count + has_alpha],
            {"icc_profile": page.iccprofile},
            has_alpha,
            bit_depth=page.bitspersample if is_declared_depth else None,
            is_inverted=page.photometric == 0,
        )
        return apply_orientation(image, page.tags.valueof(ExifTags.Base.Orientation))


def _build_image(
    samples: NDArray[Any],
    info: dict[Any, Any],
    has_alpha: bool,
    bit_depth: int | None = None,
    is_inverted: bool = False,
) -> Image.Image:
    """Returns an 8-bit image with the metadata `info`, from `samples` of shape [height, width, channel]."""
    pixels = scale_samples(samples[..., :-1] if has_alpha else samples, bit_depth)
    if is_inverted:
        pixels = 255 - pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if has_alpha:
        image.putalpha(Image.fromarray(scale_samples(samples[..., -1], bit_depth)))
    image.info = info
    return image
