"""Feature maps by image index. Each image is embedded once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.errors import AuxbenchError
from auxbench.model.features.cache import CACHE_MISS, FeatureCache, FeatureMaps
from auxbench.model.features.extractor import FeatureExtractor
from auxbench.model.features.loading import split_into_batches
from auxbench.model.methods import global_average_pool
from auxbench.model.nn.device import Device
from auxbench.numerics.rng import Integers
from auxbench.runtime.progress import Progress, log

MAX_IN_MEMORY_BYTES = 512 << 20  # larger sets of features are read from the cache on demand
POOLING_BATCH_SIZE = 128


class FeatureSource(ABC):
    """The feature maps, each of `map_shape` (height, width, channel), that `backbone` gave for `image_indices`.

    `image_indices` is sorted and unique. Requesting any other image raises `AuxbenchError`.
    """

    def __init__(
        self, image_indices: Integers, map_shape: tuple[int, ...], backbone: nn.Module, device: Device
    ) -> None:
        self.image_indices, self.map_shape, self.backbone, self.device = image_indices, map_shape, backbone, device
        self.channels = map_shape[-1]
        # Holds row + 1, so that zero pages mean "missing". Larger indices are clipped to the last entry.
        self._row_table = np.zeros(image_indices.max(initial=0) + 2, dtype=np.int32)
        self._row_table[image_indices] = np.arange(1, len(image_indices) + 1)
        self._statistics: dict[Hashable, Any] = {}

    @abstractmethod
    def _read_rows(self, rows: Integers) -> Tensor:
        """Returns the maps at `rows` of `image_indices`, on the device and channels-last."""

    @property
    def pooled_source(self) -> FeatureSource:
        """The fastest source of the same images for a method that only uses their average over positions."""
        return self

    def get_maps(self, image_indices: Integers) -> Tensor:
        """Returns float32 maps, with the shape of `image_indices` followed by [channel, height, width]."""
        rows: Integers = self._row_table.take(image_indices.ravel(), mode="clip") - np.int64(1)
        if (rows < 0).any():
            raise AuxbenchError(
                f"Image {image_indices.ravel()[rows.argmin()]} was requested, but is not among the embedded images. "
                "A method must declare, with `uses_pool` or `inputs`, every input that it or its baseline reads."
            )
        return self._read_rows(rows).float().view(*image_indices.shape, *self.map_shape).movedim(-1, -3)

    def get_vectors(self, image_indices: Integers) -> Tensor:
        """Returns the maps of `image_indices` averaged over their positions: [image, channel]."""
        batches = split_into_batches(image_indices, POOLING_BATCH_SIZE)
        vectors = [global_average_pool(self.get_maps(batch)) for batch in batches]
        return torch.cat([torch.zeros(0, self.channels, device=self.device.torch), *vectors])

    def get_unit_vectors(self, image_indices: Integers) -> Tensor:
        """Returns the vectors of `image_indices`, [image, channel], scaled to unit length."""
        return functional.normalize(self.get_vectors(image_indices), dim=-1)

    def get_statistic[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Returns the statistic of these features that `key` identifies, calling `compute` only the first time."""
        if key not in self._statistics:
            self._statistics[key] = compute()
        return cast(T, self._statistics[key])


class InMemoryFeatures(FeatureSource):
    """Serves `vectors`, [image, channel], as 1 x 1 maps. Gradients flow back to them."""

    def __init__(self, image_indices: Integers, vectors: Tensor, backbone: nn.Module, device: Device) -> None:
        super().__init__(image_indices, (1, 1, vectors.shape[1]), backbone, device)
        self._vectors = vectors

    @override
    def _read_rows(self, rows: Integers) -> Tensor:
        return self._vectors.index_select(0, self.device.to_device(torch.from_numpy(rows)))


class FeatureStore(FeatureSource):
    """Embeds those of `image_indices` that the cache in `cache_directory` lacks, and serves them all in float16.

    Construct it while holding the lock of `cache_directory`, and use it as a context manager.
    """

    def __init__(self, extractor: FeatureExtractor, image_indices: Integers, cache_directory: Path) -> None:
        super().__init__(np.unique(image_indices), extractor.map_shape, extractor.backbone, extractor.device)
        self._extractor = extractor
        self._cache = FeatureCache(cache_directory, f"{extractor.source.checksum} {self.device}", self.map_shape)
        self._slots = self._fill_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cache.close()

    @cached_property
    @override
    def pooled_source(self) -> FeatureSource:
        if len(self.image_indices) * self.channels * torch.float32.itemsize > MAX_IN_MEMORY_BYTES:
            return self
        return InMemoryFeatures(self.image_indices, self.get_vectors(self.image_indices), self.backbone, self.device)

    @cached_property
    def _in_memory_maps(self) -> Tensor | None:
        image_count = len(self.image_indices)
        if image_count * np.prod(self.map_shape) * torch.float16.itemsize > MAX_IN_MEMORY_BYTES:
            return None
        return self._load_rows(np.arange(image_count))

    @override
    def _read_rows(self, rows: Integers) -> Tensor:
        if self._in_memory_maps is None:
            return self._load_rows(rows)
        return self._in_memory_maps.index_select(0, self.device.to_device(torch.from_numpy(rows)))

    def _fill_cache(self) -> Integers:
        """Embeds as many missing images as the cache has capacity for, and returns every image's slot."""
        keys = self._extractor.shards.compute_image_keys(self.image_indices)
        slots = self._cache.find_slots(keys)
        missing_rows = np.flatnonzero(slots == CACHE_MISS)
        new_rows = missing_rows[: self._cache.reserve_capacity(len(missing_rows))]
        if len(new_rows) < len(missing_rows):
            log.warning(
                f"The feature cache is full, so {len(missing_rows) - len(new_rows):,} images will be embedded on "
                "demand, which is slower. Raise AUXBENCH_FEATURE_CACHE_GB, or free some disk space."
            )
        with Progress("Embedding", len(new_rows), "images") as progress:

            def cache_batch(image_indices: Integers, feature_maps: FeatureMaps) -> None:
                rows = np.searchsorted(self.image_indices, image_indices)
                slots[rows] = self._cache.append_maps(keys[rows], feature_maps)
                progress.advance(len(rows))

            self._extractor.extract_features(self.image_indices[new_rows], cache_batch)
        return slots

    def _load_rows(self, rows: Integers) -> Tensor:
        slots = self._slots[rows]
        if (is_missing := slots == CACHE_MISS).any():
            batches: list[FeatureMaps] = []
            self._extractor.extract_features(self.image_indices[rows[is_missing]], lambda _, maps: batches.append(maps))
            feature_maps = np.empty((len(slots), *self.map_shape), dtype=np.float16)
            feature_maps[is_missing] = np.concatenate(batches)
            feature_maps[~is_missing] = self._cache.read_maps(slots[~is_missing])
        else:
            feature_maps = self._cache.read_maps(slots)
        return self.device.to_device(torch.from_numpy(feature_maps))
