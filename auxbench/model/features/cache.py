"""The on-disk cache of feature maps: one append-only file for each backbone, under a shared size limit."""

import os
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from auxbench.numerics.rng import Integers, Keys
from auxbench.storage.files import FORMAT_VERSION, compute_fingerprint, read_size_limit

type FeatureMaps = NDArray[np.float16]  # [image, height, width, channel]

CACHE_MISS = -1
DEFAULT_LIMIT_GB = 20
KEY_DTYPE = np.dtype("<u8")


class FeatureCache:
    """The maps of `map_shape` that the model `model_id` produced, in `directory`.

    A `.maps` file holds the maps and a `.keys` file the key of each one's image. The caller must hold the lock of
    `directory` from construction until the last `append_maps`. Reading needs no lock.
    """

    def __init__(self, directory: Path, model_id: str, map_shape: tuple[int, ...]) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._map_shape, self._map_bytes = map_shape, int(np.prod(map_shape)) * np.dtype(np.float16).itemsize
        stem = compute_fingerprint(FORMAT_VERSION, model_id, map_shape)  # the shape determines the file's layout
        self._maps_path, self._keys_path = directory / f"{stem}.maps", directory / f"{stem}.keys"
        self._maps_path.touch()  # also marks it as most recently used
        self._keys_path.touch()
        # An interrupted append may have left either file longer than the other.
        self._count = min(
            self._maps_path.stat().st_size // self._map_bytes, self._keys_path.stat().st_size // KEY_DTYPE.itemsize
        )
        os.truncate(self._maps_path, self._count * self._map_bytes)
        os.truncate(self._keys_path, self._count * KEY_DTYPE.itemsize)
        self._reader = self._maps_path.open("rb", buffering=0)  # stays readable if another command evicts the file

    def close(self) -> None:
        """Closes the file of maps."""
        self._reader.close()

    def find_slots(self, keys: Keys) -> Integers:
        """Returns the slot of each of `keys`, or `CACHE_MISS`."""
        if not self._count:
            return np.full(len(keys), CACHE_MISS)
        cached_keys = np.fromfile(self._keys_path, dtype=KEY_DTYPE)
        order = np.argsort(cached_keys)
        slots = order[np.searchsorted(cached_keys, keys, sorter=order).clip(max=self._count - 1)]
        return np.where(cached_keys[slots] == keys, slots, CACHE_MISS)

    def reserve_capacity(self, map_count: int) -> int:
        """Evicts the least recently used files until `map_count` more maps fit, and returns how many of them do."""
        directory = self._maps_path.parent
        sizes = {path: path.stat().st_size for path in sorted(directory.glob("*.maps"), key=os.path.getmtime)}
        limit = read_size_limit("AUXBENCH_FEATURE_CACHE_GB", DEFAULT_LIMIT_GB)
        free_bytes = min(limit - sum(sizes.values()), shutil.disk_usage(directory).free // 2)
        for path, size in sizes.items():
            if free_bytes < map_count * self._map_bytes and path != self._maps_path:
                path.unlink()
                path.with_suffix(".keys").unlink(missing_ok=True)
                free_bytes += size
        return max(0, min(map_count, free_bytes // self._map_bytes))

    def append_maps(self, keys: Keys, feature_maps: FeatureMaps) -> Integers:
        """Stores `feature_maps` under `keys`, and returns their slots."""
        with self._maps_path.open("ab") as stream:
            stream.write(feature_maps.tobytes())
        with self._keys_path.open("ab") as stream:
            stream.write(keys.astype(KEY_DTYPE).tobytes())
        self._count += len(keys)
        return np.arange(self._count - len(keys), self._count)

    def read_maps(self, slots: Integers) -> FeatureMaps:
        """Returns the maps in `slots`."""
        feature_maps = np.empty((len(slots), *self._map_shape), dtype=np.float16)
        for destination, slot in zip(feature_maps, slots.tolist(), strict=True):
            self._reader.seek(slot * self._map_bytes)
            self._reader.readinto(destination.data)
        return feature_maps
