"""Greyscale thumbnails without uniform borders, and pixel digests, which are all that the search knows of an image."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from auxbench.numerics.rng import Integers, Keys

THUMBNAIL_SIZE = 32
INTERPOLATION_SCALE = 32  # the sum of the integer weights that give one resampled pixel
# Maximum mean difference, in grey levels, between a line of a border and the border's colour.
STRICT_TOLERANCE, LOOSE_TOLERANCE = 3, 6
MAX_IGNORED_BORDER = 3  # pixels; the search tolerates this much as a crop
MIN_PADDING = 5  # pixels, at both ends of an axis
MIN_CONTENT_SIZE = 6
CANVAS_TOLERANCE = 16  # grey levels by which a pixel of a plain canvas may differ from its corners
# Fractions of an image's side: content below the first gets its own thumbnail, and below the second only that one.
SMALL_CONTENT_FRACTION, TINY_CONTENT_FRACTION = 1 / 2, 1 / 4

type GreyPixels = NDArray[np.uint8]
type ExactFloats = NDArray[np.float32]  # integers below 2**24, stored as floats so that matrix products use BLAS


class ReducedImage(NamedTuple):
    """The greyscale pixels of an image's `views`, and a 64-bit `digest` of its pixels, which is 0 if it is uniform."""

    views: list[bytes]
    digest: int


@dataclass(frozen=True)
class Thumbnails:
    """The thumbnails of consecutive images, each of which has at least one.

    Attributes:
        pixels: [thumbnail, THUMBNAIL_SIZE, THUMBNAIL_SIZE].
        image_indices: The image of each thumbnail, ascending from 0, [thumbnail].
        digests: The `ReducedImage.digest` of each image, [image].
    """

    pixels: GreyPixels
    image_indices: Integers
    digests: Keys

    @classmethod
    def from_views(cls, images: Sequence[ReducedImage]) -> Self:
        """Trims the borders of the views of `images`, which are results of `reduce_views`."""
        data = bytearray().join(view for image in images for view in image.views)
        pixels = np.frombuffer(data, np.uint8).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
        image_indices = np.repeat(np.arange(len(images)), [len(image.views) for image in images])
        # Whether a nearly uniform sky or wall counts as a border can differ between two copies. An image therefore
        # has one thumbnail without evident padding and, if that differs, one without anything like a border.
        borders = _measure_borders(pixels, LOOSE_TOLERANCE)
        indices = np.flatnonzero(borders.any(axis=(1, 2)))
        selected, borders = pixels[indices], borders[indices]
        padding = _measure_borders(selected, STRICT_TOLERANCE)
        padding *= padding.min(axis=2, keepdims=True) >= MIN_PADDING
        is_padded = padding.any(axis=(1, 2))
        pixels[indices[is_padded]] = _trim_borders(selected[is_padded], padding[is_padded])
        trimmed = _trim_borders(selected, borders)
        inner_borders = _measure_borders(trimmed, LOOSE_TOLERANCE)  # padding may surround a border of another colour
        is_distinct = (borders + inner_borders - padding).sum(axis=2).max(axis=1) > MAX_IGNORED_BORDER
        trimmed = _trim_borders(trimmed[is_distinct], inner_borders[is_distinct])
        positions = indices[is_distinct] + 1
        return cls(
            np.insert(pixels, positions, trimmed, axis=0),
            np.insert(image_indices, positions, image_indices[positions - 1]),
            np.array([image.digest for image in images], dtype=np.uint64),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Joins `parts`, and numbers their images consecutively."""
        parts = [cls.from_views([]), *parts]
        offsets = np.cumsum([0, *(part.image_count for part in parts[:-1])])
        image_indices = [part.image_indices + offset for part, offset in zip(parts, offsets, strict=True)]
        return cls(
            np.concatenate([part.pixels for part in parts]),
            np.concatenate(image_indices),
            np.concatenate([part.digests for part in parts]),
        )

    @property
    def image_count(self) -> int:
        """Number of images."""
        return len(self.digests)

    def select_images(self, image_indices: Integers) -> Self:
        """Returns the thumbnails of the ascending `image_indices`, with the images numbered consecutively."""
        is_selected = np.isin(self.image_indices, image_indices)
        new_indices = np.searchsorted(image_indices, self.image_indices[is_selected])
        return type(self)(self.pixels[is_selected], new_indices, self.digests[image_indices])


def reduce_views(
    views: Sequence[Image.Image], uncropped: Image.Image | None = None, flattened: Sequence[Image.Image] = ()
) -> ReducedImage:
    """Stretches each of an image's `views` to a greyscale thumbnail, and computes the digest of the first.

    Data sets make images square either by cropping or by stretching, so a near-duplicate may match either view.

    Args:
        views: The stored square and, if it is a crop, the uncropped image.
        uncropped: The image at the highest available resolution. The default is the last view.
        flattened: The image on other backgrounds, if it has transparency.
    """
    thumbnails = _reduce_content(views, uncropped or views[-1])
    thumbnails += [thumbnail for image in flattened for thumbnail in _reduce_content([image], image)]
    data = views[0].tobytes()
    is_uniform = data.startswith(data[len(views[0].getbands()) :])  # each pixel equals the next
    digest = 0 if is_uniform else int.from_bytes(hashlib.sha256(data).digest()[:8])
    return ReducedImage(list(dict.fromkeys(thumbnails)), digest)


def _reduce_content(views: Sequence[Image.Image], uncropped: Image.Image) -> list[bytes]:
    """Returns the thumbnails of `views`, and of the content of `uncropped` if that is small and on a plain canvas.

    In a thumbnail of the canvas, tiny content is a few pixels that would match any other.
    """
    thumbnails = [_make_thumbnail(view) for view in views]
    pixels = thumbnails[-1]
    corners = pixels[0], pixels[THUMBNAIL_SIZE - 1], pixels[-THUMBNAIL_SIZE], pixels[-1]
    if max(corners) - min(corners) > STRICT_TOLERANCE or min(uncropped.size) <= THUMBNAIL_SIZE:
        return thumbnails
    grey = uncropped.convert("L")
    if not (box := grey.point([abs(level - corners[0]) > CANVAS_TOLERANCE for level in range(256)]).getbbox()):
        return thumbnails
    width, height = box[2] - box[0], box[3] - box[1]
    if (fraction := min(width / grey.width, height / grey.height)) >= SMALL_CONTENT_FRACTION:
        return thumbnails
    content = _make_thumbnail(grey.crop(box)) if min(width, height) >= MIN_CONTENT_SIZE else bytes(len(pixels))
    return [content] if fraction < TINY_CONTENT_FRACTION else [*thumbnails, content]


def _make_thumbnail(image: Image.Image) -> bytes:
    return image.convert("L").resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR).tobytes()


def build_interpolation_matrices(positions: NDArray[np.float64]) -> ExactFloats:
    """Returns the weights that sample a line of pixels linearly at `positions`, [..., sample, THUMBNAIL_SIZE].

    Pixel centres are at integer positions. A position outside the line takes the nearest pixel.
    """
    steps = np.rint(INTERPOLATION_SCALE * positions.clip(0, THUMBNAIL_SIZE - 1))
    distances = abs(steps[..., None] - INTERPOLATION_SCALE * np.arange(THUMBNAIL_SIZE))
    return np.asarray(np.maximum(INTERPOLATION_SCALE - distances, 0), dtype=np.float32)


def _trim_borders(pixels: GreyPixels, widths: Integers) -> GreyPixels:
    """Stretches the content of `pixels` over borders of `widths`, [thumbnail, axis, end]."""
    matrices = _build_trim_matrices()
    rows, columns = (matrices[widths[:, axis, 0], widths[:, axis, 1]] for axis in (0, 1))
    return np.asarray(np.rint(rows @ pixels.astype(np.float32) @ columns.mT / INTERPOLATION_SCALE**2), dtype=np.uint8)


@cache
def _build_trim_matrices() -> ExactFloats:
    """Returns the resampling of one axis for each pair of border widths, [width, width, sample, pixel]."""
    starts, ends = np.indices((THUMBNAIL_SIZE - MIN_CONTENT_SIZE + 1,) * 2)[..., None]
    sizes = np.maximum(THUMBNAIL_SIZE - starts - ends, 1)
    offsets = (np.arange(THUMBNAIL_SIZE) + 0.5) * sizes / THUMBNAIL_SIZE - 0.5
    return build_interpolation_matrices(starts + offsets.clip(0, sizes - 1))


def _measure_borders(pixels: GreyPixels, tolerance: int) -> Integers:
    """Counts the lines at each edge of `pixels` that have the outermost line's mean colour, [thumbnail, axis, end]."""
    widths = np.zeros((len(pixels), 2, 2), dtype=np.int64)
    for axis, end in np.ndindex(2, 2):
        lines = (pixels.mT if axis else pixels)[:, :: -1 if end else 1]
        colours = (lines[:, :1].sum(axis=2, keepdims=True) // THUMBNAIL_SIZE).astype(np.int16)
        has_border = abs(lines[:, :1] - colours).sum(axis=(1, 2)) <= tolerance * THUMBNAIL_SIZE
        differences = abs(lines[has_border] - colours[has_border]).sum(axis=2, dtype=np.int16)
        # One more line is trimmed, because resizing blends the border into it.
        widths[has_border, axis, end] = (differences <= tolerance * THUMBNAIL_SIZE).cumprod(axis=1).sum(axis=1) + 1
    widths[widths.sum(axis=2) > THUMBNAIL_SIZE - MIN_CONTENT_SIZE] = 0
    return widths
