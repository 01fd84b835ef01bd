"""Loads pickled data sets. Only arrays and plain containers are allowed, so that a file cannot execute code."""

import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, override

import numpy as np

from auxbench.errors import AuxbenchError
from auxbench.sources.class_source import ClassSource, ImageContent, ListedImages
from auxbench.sources.tree import File
from auxbench.storage.files import wrap_read_errors


def _sanitize_dtype(dtype_like: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(dtype_like)
    if dtype.kind not in "biufSU":  # an object array would interpret the file's bytes as pointers
        raise pickle.UnpicklingError(f"it contains an array of unsupported dtype {dtype}")
    return np.dtype(dtype.str)


class _DtypeProxy:
    """Replaces `np.dtype`, whose pickled state can declare object fields after its kind has been checked."""

    def __init__(self, type_code: str, *_: object) -> None:
        self.dtype = _sanitize_dtype(type_code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _RestrictedArray(np.ndarray):
    def __setstate__(self, state: Any, /) -> None:
        version, shape, dtype, is_fortran_order, data = state
        super().__setstate__((version, shape, _sanitize_dtype(dtype), is_fortran_order, data))


def _decode_buffer(data: Any, dtype: Any) -> np.ndarray:
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, _sanitize_dtype(dtype))


_NUMPY_GLOBALS = {
    "dtype": _DtypeProxy,
    "ndarray": None,  # occurs only as an argument of `_reconstruct`, which ignores it
    "_reconstruct": lambda *_: _RestrictedArray(0, np.uint8),
    "scalar": lambda dtype, data: _decode_buffer(data, dtype).item(),
    "_frombuffer": lambda data, dtype, shape, order: _decode_buffer(data, dtype).reshape(shape, order=order),
}
_CONTAINER_TYPES = {cls.__name__: cls for cls in (dict, list, tuple, set, frozenset, OrderedDict, defaultdict)}
_ALLOWED_GLOBALS: dict[str, dict[str, Any]] = {
    "numpy": _NUMPY_GLOBALS,
    "builtins": _CONTAINER_TYPES,
    "__builtin__": _CONTAINER_TYPES,
    "collections": _CONTAINER_TYPES,
    "_codecs": {"encode": lambda text, _: text.encode("latin1")},  # pickle protocol 2 stores bytes as this call
}


class _RawArray:
    """Replaces an array by its data as the pickle stores it, which the unpickler keeps until the end anyway."""

    __slots__ = ("data",)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.data = state[-1]


_RAW_ARRAY_GLOBALS: dict[str, dict[str, Any]] = {
    **_ALLOWED_GLOBALS,
    "numpy": _NUMPY_GLOBALS | {"_reconstruct": lambda *_: _RawArray()},
    "_codecs": {"encode": lambda text, _: text},
}


class _ByteArrays(Sequence[bytes]):
    """Converts each of `items` to bytes only when it is accessed."""

    def __init__(self, items: list[Any]) -> None:
        self._items = items

    @override
    def __len__(self) -> int:
        return len(self._items)

    @override
    def __getitem__(self, index: Any) -> Any:
        item = self._items[index]
        data = item.data if isinstance(item, _RawArray) else item
        return data.encode("latin1") if isinstance(data, str) else memoryview(data).tobytes()


class _RestrictedUnpickler(pickle.Unpickler):
    globals_by_package: Mapping[str, dict[str, Any]]

    def find_class(self, module: str, name: str, /) -> Any:
        allowed_globals = self.globals_by_package.get(module.partition(".")[0], {})
        if name not in allowed_globals:
            raise pickle.UnpicklingError(
                f"it references {module}.{name}, but only arrays and plain containers are allowed"
            )
        return allowed_globals[name]


def wrap_pickle_errors(file: File) -> AbstractContextManager[None]:
    """Returns a context manager that converts errors from parsing `file` to an AuxbenchError naming it."""
    hint = "The file is corrupt, or its layout is not listed in docs/data.md. Download it again, or use another copy."
    return wrap_read_errors(file.location, hint, pickle.UnpicklingError, AttributeError, IndexError, MemoryError)


def decode_text(value: object) -> str:
    """Converts `value` to a string, decoding bytes as Latin-1."""
    return value.decode("latin1") if isinstance(value, bytes) else str(value)


def _unpickle(file: File, globals_by_package: Mapping[str, dict[str, Any]]) -> Any:
    with wrap_pickle_errors(file), file.open() as stream:
        unpickler = _RestrictedUnpickler(stream, encoding="latin1")  # most were written by Python 2
        unpickler.globals_by_package = globals_by_package
        return unpickler.load()


def load_byte_arrays(file: File) -> Sequence[bytes]:
    """Unpickles `file`, a list of uint8 arrays, in little more memory than the file's size."""
    return _ByteArrays(list(_unpickle(file, _RAW_ARRAY_GLOBALS)))


def load_pickle(file: File) -> Any:
    """Unpickles `file` with the restricted unpickler. The keys of a top-level dict are converted to strings."""
    content = _unpickle(file, _ALLOWED_GLOBALS)
    return {decode_text(key): value for key, value in content.items()} if isinstance(content, dict) else content


def validate_rgb_images(array: Any) -> np.ndarray:
    """Returns `array` if it is a uint8 array of shape [N, height, width, 3], and raises ValueError otherwise."""
    if not isinstance(array, np.ndarray) or array.dtype != np.uint8 or array.ndim != 4 or array.shape[3] != 3:
        raise ValueError("its images are not a uint8 array of shape [N, height, width, 3]")
    return array


def group_by_class(
    relative_path: str,
    images: Sequence[ImageContent] | np.ndarray,
    labels: Sequence[str],
    image_names: Sequence[str] | None = None,
) -> Iterator[list[ClassSource]]:
    """Groups labelled images into class sources.

    Args:
        relative_path: The location of the images' file, relative to the source root.
        images: N images, or an array of shape [N, height, width, 3].
        labels: The class of each image.
        image_names: The name of each image. The default is its zero-padded index.

    Yields:
        A list of one source for each class, with its images sorted by base name.
    """
    if len(images) != len(labels):
        raise ValueError(f"it has {len(images):,} images but {len(labels):,} labels")
    image_names = image_names or [f"{index:06d}" for index in range(len(labels))]
    indices_by_label: dict[str, list[int]] = {}
    for index in sorted(range(len(labels)), key=lambda index: image_names[index].rpartition("/")[2]):
        indices_by_label.setdefault(labels[index], []).append(index)
    for label, image_indices in indices_by_label.items():
        images_by_name: dict[str, ImageContent] = {}
        for index in image_indices:
            name = image_names[index]
            unique_name = f"{name} (row {index})" if name in images_by_name else name
            images_by_name[unique_name] = images[index]
        yield [ListedImages(label, relative_path, images_by_name)]


def raise_missing_class_names(file: File, reason: str) -> NoReturn:
    """Raises an AuxbenchError saying that the class names of `file` are unknown because of `reason`."""
    raise AuxbenchError(
        f"{file.location} does not name its classes: {reason}. Pruning requires class names, and guessing them could "
        "leak test classes into the pool. Use another layout of the data set; see docs/data.md."
    )
