"""Converts the images and labels that a program passes to `FewShotClassifier`."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from auxbench.errors import AuxbenchError, UsageError
from auxbench.model.classifier.images import ImageItem
from auxbench.shards.colour import convert_to_rgb
from auxbench.shards.decoding import apply_orientation, read_orientation
from auxbench.shards.images import Pixels
from auxbench.sources.tree import DiskFile

CHANNEL_COUNTS = (1, 3, 4)
_LABEL_PARSERS: dict[str, Callable[[str], object]] = {
    "int": int,
    "float": float,
    "bool": {"False": False, "True": True}.__getitem__,
}


class InputError(UsageError, ValueError):
    """Reports invalid images or labels. It is a `ValueError`, as scikit-learn's conventions require."""


def convert_images(images: Any) -> list[ImageItem]:
    """Return a name and the content of each of `images`: paths, encoded bytes, PIL images or arrays.

    Raises:
        InputError: `images` is a single image or is empty, or one of them has an unsupported type, shape or range.
        AuxbenchError: A path is not a file.
    """
    if hasattr(images, "__array__") and not isinstance(images, Image.Image):
        images = np.asarray(images)
        if images.ndim == 2 and images.shape[1] == 1:  # a table with one column of paths
            images = images[:, 0]
    is_single_array = isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[2] in CHANNEL_COUNTS
    if is_single_array or isinstance(images, str | bytes) or not isinstance(images, Iterable):
        raise InputError("X must be a sequence of images. For a single image or path, pass [image].")
    if not (items := [_convert_image(image, f"X[{index}]") for index, image in enumerate(images)]):
        raise InputError("X is empty. Pass at least one image.")
    return items


def _convert_image(image: Any, name: str) -> ImageItem:
    if isinstance(image, str | os.PathLike):
        if not (path := Path(image)).is_file():
            raise AuxbenchError(f"{name} is {path}, which is not a file. Pass the path of each image.")
        return str(path), DiskFile.from_path(path)
    if isinstance(image, bytes):
        return name, image
    if isinstance(image, Image.Image):
        return name, np.asarray(convert_to_rgb(apply_orientation(image, read_orientation(image))))
    return name, _convert_array(np.asarray(image), name)


def _convert_array(array: NDArray[Any], name: str) -> Pixels:
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNEL_COUNTS)
    if not (has_image_shape and array.size and array.dtype.kind in "buif"):
        raise InputError(
            f"{name} has the shape {array.shape} and the type {array.dtype}. Pass a path, a PIL image, or an array of "
            "shape [height, width] or [height, width, channel] with 1, 3 (RGB) or 4 (RGBA) channels."
        )
    if array.dtype != np.uint8:
        max_value = 1 if array.dtype.kind in "bf" else 255
        if not 0 <= array.min() <= array.max() <= max_value:
            raise InputError(
                f"{name} has {array.dtype} values from {array.min()} to {array.max()}. Pass integers from 0 to 255, "
                "or floats from 0 to 1, without normalization."
            )
        array = np.rint(array * (255 / max_value)).astype(np.uint8)
    if array.shape[2:] == (3,):
        return array
    return np.asarray(convert_to_rgb(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)))


def convert_labels(labels: Any) -> list[Any]:
    """Return `labels` as a list of Python values. Raise `InputError` if one is missing or is not hashable."""
    if hasattr(labels, "__array__"):
        labels = np.asarray(labels)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise InputError(f"y must be a sequence with one label per image, not {labels!r}.")
    values = [label.item() if isinstance(label, np.generic) else label for label in labels]
    for index, value in enumerate(values):
        if value.__hash__ is None or value is None or (value != value) is not False:  # NaN and pandas.NA
            raise InputError(f"y[{index}] is {value!r}. Give each image one label, such as a string or an integer.")
    return values


def build_class_array(labels: Iterable[Any]) -> NDArray[Any]:
    """Return the distinct `labels` in sorted order, or in the order of their names if they cannot be compared."""
    values = list(dict.fromkeys(labels))
    try:
        values.sort()
    except TypeError:
        values.sort(key=get_class_name)
    if len(set(map(get_class_name, values))) < len(values):
        raise InputError("Two different labels have the same text, such as 1 and '1'. Use labels of one type.")
    return np.array(values) if get_label_type(values) != "object" else np.fromiter(values, object, len(values))


def get_class_name(label: object) -> str:
    """Return the name of the class `label` in a saved model."""
    return str(label)


def get_label_type(labels: Sequence[Any]) -> str:
    """Return the name of the type of all `labels` if their names can be parsed back to it, and otherwise `object`."""
    type_names = {type(label).__name__ for label in labels}
    return type_names.pop() if len(type_names) == 1 and type_names <= {"str", *_LABEL_PARSERS} else "object"


def parse_labels(class_names: list[str], label_type: str) -> list[Any]:
    """Return `class_names` as values of `label_type`, or unchanged if any of them is not the name of such a value."""
    try:
        labels = list(map(_LABEL_PARSERS[label_type], class_names))
    except KeyError, ValueError:
        return class_names
    return labels if list(map(get_class_name, labels)) == class_names else class_names
