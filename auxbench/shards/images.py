"""Encodes source images for storage in a shard, and decodes stored images to pixels."""

import io
import struct
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from auxbench.errors import get_first_line
from auxbench.shards.colour import convert_to_rgb, find_profile_transform
from auxbench.shards.decoding import LARGE_IMAGE_PIXELS, apply_orientation, open_image, read_orientation, recover_image
from auxbench.storage.image_formats import detect_image_format

type Pixels = NDArray[np.uint8]

MAX_LOSSLESS_SIZE = 64
LARGE_IMAGE_STRIDE = 4
UNKNOWN_FORMAT_REASON = "not an image in a known format"


class UnusableImageError(Exception):
    """Raised for a file that must be skipped. The message is the `reason` recorded in `skipped.parquet`."""


@dataclass(frozen=True)
class PreparedImage:
    """An image that is ready to store.

    Attributes:
        encoded: The square image as PNG or JPEG bytes.
        views: The square image and, if it is a crop, the uncropped image.
        uncropped: The decoded image, whose scale may be reduced towards the square's.
        transparent: `uncropped` before it was composited onto white, if it has transparency.
    """

    encoded: bytes
    views: list[Image.Image]
    uncropped: Image.Image
    transparent: Image.Image | None = None


def get_extension(size: int) -> str:
    """Returns the file extension that a shard uses for images of `size` x `size` pixels."""
    return "png" if size <= MAX_LOSSLESS_SIZE else "jpg"


def decode_image(encoded_image: bytes) -> Pixels:
    """Decodes the JPEG or PNG bytes `encoded_image` to an array of shape [height, width, 3]."""
    if encoded_image.startswith(b"\xff\xd8"):
        pixels: Pixels = simplejpeg.decode_jpeg(encoded_image)
        return pixels
    return np.asarray(Image.open(io.BytesIO(encoded_image), formats=["PNG"]))


def prepare_image(source: bytes | Pixels, size: int) -> PreparedImage:
    """Centre-crops, resizes and encodes an image as an RGB square. One that is already that size is stored losslessly.

    Args:
        source: The bytes of an image file, or pixels of shape [height, width, 3].
        size: The side of the square, in pixels.

    Raises:
        UnusableImageError: The file is empty, corrupt, too large or in an unsupported format.
    """
    if isinstance(source, np.ndarray):
        return _encode_square(Image.fromarray(source), size)
    if not source:
        raise UnusableImageError("the file is empty")
    # Only these formats are tried, because Pillow runs an external program for some others, such as EPS.
    if not (image_format := detect_image_format(source)):
        raise UnusableImageError(UNKNOWN_FORMAT_REASON)
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of malformed metadata, and of large images
            return _prepare_file(source, image_format, size)
    except MemoryError, ImportError:  # not caused by the file
        raise
    except (UnidentifiedImageError, struct.error) as error:
        raise UnusableImageError(f"a corrupt or unsupported {image_format} file") from error
    except Exception as error:  # decoders raise many different types for a corrupt file
        raise UnusableImageError(get_first_line(error, 200) or f"a corrupt {image_format} file") from error


def _prepare_file(data: bytes, image_format: str, size: int) -> PreparedImage:
    try:
        return _prepare_opened_file(open_image(data, image_format), data, size)
    except MemoryError, ImportError, Image.DecompressionBombError:
        raise
    except Exception as original_error:
        try:
            return _prepare_opened_file(*recover_image(data, image_format), size)
        except MemoryError, ImportError, Image.DecompressionBombError:
            raise
        except Exception:
            raise original_error from None


def _prepare_opened_file(image: Image.Image, data: bytes, size: int) -> PreparedImage:
    if (orientation := read_orientation(image)) != 1:
        is_upright = image.format == "TIFF"  # Pillow applies the orientation of a TIFF when it decodes it
        # A decode at exactly `size` would be mistaken for an original of that size, and stored losslessly.
        image, _ = _reduce_image(image, size + 1)
        return _convert_and_encode(image if is_upright else apply_orientation(image, orientation), size)
    if image.size != (size, size):
        image, exact_size = _reduce_image(image, size)
        return _convert_and_encode(image, size, exact_size)
    if image.mode == "RGB" and "transparency" not in image.info and not find_profile_transform(image):
        if image.format == "PNG":
            return PreparedImage(data, [image], image)
        if image.format == "JPEG" and size > MAX_LOSSLESS_SIZE:
            with suppress(ValueError):  # a JPEG that only Pillow can decode is stored as PNG below
                return PreparedImage(data, [Image.fromarray(decode_image(data))], image)
    return _convert_and_encode(image, size)


def _convert_and_encode(image: Image.Image, size: int, exact_size: tuple[float, float] | None = None) -> PreparedImage:
    prepared = _encode_square(convert_to_rgb(image), size, exact_size)
    return replace(prepared, transparent=image) if image.has_transparency_data else prepared


def _reduce_image(image: Image.Image, min_size: int) -> tuple[Image.Image, tuple[float, float]]:
    """Returns `image`, reduced towards `min_size` where that saves time or memory, and its size before rounding."""
    # A draft decodes a JPEG at a scale down to 1/8. For HEIF it decodes the embedded thumbnail, which loses quality.
    is_draft_allowed = image.format != "HEIF" or image.width * image.height > LARGE_IMAGE_PIXELS
    if is_draft_allowed and (draft := image.draft(None, (min_size, min_size))):
        return image, draft[1][2:]
    if image.width * image.height > LARGE_IMAGE_PIXELS and min(image.size) > LARGE_IMAGE_STRIDE * min_size:
        # Any other filter, and the colour conversion, may copy the image at full size.
        reduced_size = (image.width // LARGE_IMAGE_STRIDE, image.height // LARGE_IMAGE_STRIDE)
        image = image.resize(reduced_size, Image.Resampling.NEAREST)
    return image, image.size


def _encode_square(image: Image.Image, size: int, exact_size: tuple[float, float] | None = None) -> PreparedImage:
    """Crops, resizes and encodes `image`. `exact_size` is its size before a reduced-scale decode rounded it up."""
    is_original_size = image.size == (size, size) and exact_size is None
    width, height = exact_size or image.size
    side = min(width, height)
    crop_box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    square = image.resize((size, size), Image.Resampling.BICUBIC, crop_box)
    views = [square] if width == height else [square, image]
    return PreparedImage(_encode_image(square, is_lossless=is_original_size), views, image)


def stretch_image(prepared: PreparedImage, size: int) -> PreparedImage:
    """Returns `prepared` with its whole image encoded as a square of `size`, in place of the centre crop.

    The views do not change, so the near-duplicate search finds the same images.
    """
    if len(prepared.views) == 1:  # the image is square
        return prepared
    return replace(prepared, encoded=_encode_image(prepared.uncropped.resize((size, size), Image.Resampling.BICUBIC)))


def _encode_image(square: Image.Image, is_lossless: bool = False) -> bytes:
    if is_lossless or square.width <= MAX_LOSSLESS_SIZE:
        square.info = {}
        square.save(stream := io.BytesIO(), "PNG", compress_level=1)
        return stream.getvalue()
    return bytes(simplejpeg.encode_jpeg(np.asarray(square), quality=95, colorsubsampling="444"))
