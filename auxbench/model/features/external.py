"""Features that auxbench's own backbones did not compute: those of a user's array file or `nn.Module`."""

import hashlib
import math
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from auxbench.errors import AuxbenchError, UsageError, format_truncated_list
from auxbench.model.features.extractor import get_inference_batch_size
from auxbench.model.features.loading import split_into_batches, stream_batches
from auxbench.model.features.store import MAX_IN_MEMORY_BYTES, FeatureSource
from auxbench.model.nn.device import Device
from auxbench.numerics.rng import Integers
from auxbench.runtime.plugins import wrap_plugin_errors
from auxbench.runtime.progress import Progress, log
from auxbench.shards.read import Shards
from auxbench.storage.files import compute_sha256, wrap_read_errors

# Methods square and sum features in float32, which overflows or underflows outside this range.
MIN_MAGNITUDE, MAX_MAGNITUDE = 1e-9, 1e12
VALUES_PER_CHECK = 1 << 22
PROBE_IMAGE_COUNT = 2
EXPECTED_SHAPES = "[image, channel] or [image, channel, height, width]"

type FeatureArray = NDArray[Any]  # [row, channel, height, width]


class ArrayFeatures(FeatureSource):
    """Serves the `rows` of `array` as the features of `image_indices`, in float32. It has no backbone."""

    def __init__(self, image_indices: Integers, array: FeatureArray, rows: Integers, device: Device) -> None:
        super().__init__(image_indices, (*array.shape[2:], array.shape[1]), nn.Identity(), device)
        self._array, self._rows = array, rows
        is_small = len(rows) * math.prod(self.map_shape) * torch.float32.itemsize <= MAX_IN_MEMORY_BYTES
        self._in_memory_maps = self._load_rows(np.arange(len(rows))) if is_small else None

    @override
    def _read_rows(self, rows: Integers) -> Tensor:
        if self._in_memory_maps is None:
            return self._load_rows(rows)
        return self._in_memory_maps.index_select(0, self.device.to_device(torch.from_numpy(rows)))

    def _load_rows(self, rows: Integers) -> Tensor:
        feature_maps = np.ascontiguousarray(np.moveaxis(self._array[self._rows[rows]], 1, -1), dtype=np.float32)
        return self.device.to_device(torch.from_numpy(feature_maps))


class FeatureFile:
    """The features of images of `shards` in the `.npy` or `.npz` file at `path`."""

    def __init__(self, path: Path, shards: Shards) -> None:
        self._path, self._shards = path, shards
        with wrap_read_errors(path, "--features expects a .npy or .npz file."):
            self.checksum = compute_sha256(path)

    @contextmanager
    def open_features(self, image_indices: Integers, device: Device) -> Iterator[FeatureSource]:
        """Yields the features of `image_indices` on `device`.

        Raises:
            AuxbenchError: The file is malformed, lacks one of the images, or has an unusable value for one.
        """
        image_indices, (array, file_indices) = np.unique(image_indices), self._read_arrays()
        row_table = np.full(self._shards.image_count, -1)
        row_table[file_indices] = np.arange(len(file_indices))
        rows = row_table[image_indices]
        if len(missing_indices := image_indices[rows < 0]):
            raise AuxbenchError(
                f"{self._path} has no features for {len(missing_indices):,} of the {len(rows):,} images that this "
                f"evaluation reads, such as {_describe_image(self._shards, missing_indices[0])}. Add them. A method "
                "may read training or pool images as well as those of --split."
            )
        _check_values(array, rows, image_indices, self._shards, str(self._path))
        yield ArrayFeatures(image_indices, array, rows, device)

    def _read_arrays(self) -> tuple[FeatureArray, Integers]:
        """Returns the features, and the image index of each row."""
        hint = "--features expects np.save(path, features), or np.savez(path, features=..., indices=...)."
        with wrap_read_errors(self._path, hint, zipfile.BadZipFile, zlib.error, MemoryError):
            with self._path.open("rb") as stream:
                if not stream.read(6).startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
                    raise ValueError("it is not a NumPy file")
            content = np.load(self._path, mmap_mode="r", allow_pickle=False)
            if isinstance(content, np.ndarray):
                features, indices = content, None
            else:
                with content:
                    if "features" not in content:
                        raise ValueError(f"it has no array `features`, only {format_truncated_list(content, 4)}")
                    features, indices = content["features"], content.get("indices")
            if features.dtype.kind not in "fiub":
                raise ValueError(f"the features must be real numbers, not {features.dtype}")
        array = _convert_to_maps(features, str(self._path))
        return array, self._check_indices(indices, len(array))

    def _check_indices(self, indices: NDArray[Any] | None, row_count: int) -> Integers:
        path, image_count = self._path, self._shards.image_count
        if indices is None:
            if row_count != image_count:
                raise AuxbenchError(
                    f"{path} has {row_count:,} rows, but index.parquet of {self._shards.benchmark.name} has "
                    f"{image_count:,}. Write one row for each, or save a subset with np.savez(path, features=..., "
                    "indices=...), where indices are rows of index.parquet."
                )
            return np.arange(row_count)
        if indices.dtype.kind not in "iu" or indices.shape != (row_count,):
            raise AuxbenchError(
                f"`indices` in {path} must be {row_count:,} integers, one for each row of `features`, not "
                f"{indices.dtype} of shape {list(indices.shape)}."
            )
        if len(invalid := indices[(indices < 0) | (indices >= image_count)]):
            raise AuxbenchError(
                f"`indices` in {path} has {invalid[0]}, but the rows of index.parquet are 0 to {image_count - 1}. "
                "Compute the features from the current shards."
            )
        values, counts = np.unique(indices, return_counts=True)
        if (counts > 1).any():
            raise AuxbenchError(f"`indices` in {path} repeats {values[counts.argmax()]}. Give each image one row.")
        return indices.astype(np.int64)


class ModuleFeatures:
    """The features that `module` computes from images of `shards`, [image, RGB, height, width], from 0 to 1.

    The module runs in evaluation mode, on its own device and in its own precision, and is left as it was.
    """

    def __init__(self, module: nn.Module, shards: Shards) -> None:
        if not isinstance(module, nn.Module):
            raise UsageError(f"module must be an instance of torch.nn.Module, not {type(module).__name__}.")
        self._module, self._shards = module, shards
        self._name = f"The output of {type(module).__name__}"
        tensors = (tensor for tensor in chain(module.parameters(), module.buffers()) if tensor.is_floating_point())
        self._input_template = next(tensors, torch.zeros(0))
        size = shards.image_size
        pixels = torch.arange(PROBE_IMAGE_COUNT * size * size * 3).remainder(251).view(-1, size, size, 3)
        self._probe_features = self._run_module(pixels)

    @cached_property
    def checksum(self) -> str:
        """A SHA-256 of the weights, and of the output for fixed images, which also reflects the module's code."""
        digest = hashlib.sha256(self._probe_features.tobytes())
        for tensor in self._module.state_dict().values():
            if isinstance(tensor, Tensor):
                digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @contextmanager
    def open_features(self, image_indices: Integers, device: Device) -> Iterator[FeatureSource]:
        """Yields the features of `image_indices` on `device`. Raises `AuxbenchError` if a value is unusable."""
        image_indices = np.unique(image_indices)
        batches = split_into_batches(image_indices, get_inference_batch_size(self._shards.image_size, device))
        with tempfile.TemporaryFile() as stream:  # the maps may not fit in memory
            array = np.memmap(stream, np.float32, "w+", shape=(len(image_indices), *self._probe_features.shape[1:]))
            with Progress("Embedding", len(image_indices), "images") as progress:
                for batch_indices, pixels in stream_batches(self._shards, batches, device):
                    features = self._run_module(pixels)
                    _check_magnitudes(features, batch_indices, self._shards, self._name)
                    array[np.searchsorted(image_indices, batch_indices)] = features
                    progress.advance(len(batch_indices))
            rows = np.arange(len(image_indices))
            _check_values(array, rows, image_indices, self._shards, self._name)
            yield ArrayFeatures(image_indices, array, rows, device)

    def _run_module(self, pixels: Tensor) -> FeatureArray:
        images = (pixels.permute(0, 3, 1, 2).contiguous() / 255).to(self._input_template)
        modes = {submodule: submodule.training for submodule in self._module.modules()}
        try:
            with torch.no_grad(), wrap_plugin_errors(type(self._module)):
                output = self._module.eval()(images)
        finally:
            for submodule, is_training in modes.items():
                submodule.training = is_training
        if not isinstance(output, Tensor) or output.shape[:1] != images.shape[:1]:
            actual = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise AuxbenchError(
                f"{self._name} for {len(images)} images must be one tensor of shape {EXPECTED_SHAPES}, not {actual}."
            )
        return _convert_to_maps(output.float().cpu().numpy(), self._name)


def _convert_to_maps(features: NDArray[Any], name: str) -> FeatureArray:
    if features.ndim not in (2, 4) or not features.size:
        hint = " Average the tokens, or select one." if features.ndim == 3 else ""
        raise AuxbenchError(f"{name} must have the shape {EXPECTED_SHAPES}, not {list(features.shape)}.{hint}")
    return features if features.ndim == 4 else features[:, :, None, None]


def _check_magnitudes(
    features: FeatureArray, image_indices: Integers, shards: Shards, name: str
) -> NDArray[np.float64]:
    """Returns the largest magnitude in each row of `features`. Raises `AuxbenchError` if one is NaN or too large."""
    magnitudes: NDArray[np.float64] = np.abs(features.astype(np.float64)).max(axis=(1, 2, 3))
    if len(invalid := np.flatnonzero(~(magnitudes <= MAX_MAGNITUDE))):
        raise AuxbenchError(
            f"{name} has a value of magnitude {magnitudes[invalid[0]]:g} for "
            f"{_describe_image(shards, image_indices[invalid[0]])}. Features must be finite and at most "
            f"{MAX_MAGNITUDE:g}. Compute them in float32, and rescale them if needed."
        )
    return magnitudes


def _check_values(array: FeatureArray, rows: Integers, image_indices: Integers, shards: Shards, name: str) -> None:
    """Checks the `rows` of `array`, which hold the features of `image_indices`."""
    batch_size = max(1, VALUES_PER_CHECK // array[0].size)
    batches = zip(split_into_batches(rows, batch_size), split_into_batches(image_indices, batch_size), strict=True)
    magnitudes = np.concatenate([_check_magnitudes(array[batch], indices, shards, name) for batch, indices in batches])
    if len(zero_indices := image_indices[magnitudes < MIN_MAGNITUDE]):
        message = (
            f"{name} is zero, or below {MIN_MAGNITUDE:g}, for {len(zero_indices):,} of {len(rows):,} images, such as "
            f"{_describe_image(shards, zero_indices[0])}. Check that every row was computed, and its scale."
        )
        if len(zero_indices) > max(1, len(rows) // 100):  # a ReLU can zero a few rows
            raise AuxbenchError(message)
        log.warning(message)


def _describe_image(shards: Shards, image_index: int) -> str:
    class_name, source = shards.read_source_names(np.array([image_index]))[image_index]
    return f"index {image_index} ({source}, class {class_name})"
