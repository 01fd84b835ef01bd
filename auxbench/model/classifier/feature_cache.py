"""Keeps backbones loaded and features computed within a process, because scikit-learn clones an estimator per fold."""

import hashlib
import os
import shutil
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from threading import RLock
from typing import override

import torch
from torch import Tensor

from auxbench.model.classifier.feature_source import FeatureSource, import_backbones
from auxbench.model.classifier.images import ImageItem
from auxbench.model.classifier.saved_model import BackboneSet
from auxbench.model.nn.device import Device
from auxbench.shards.images import UnusableImageError
from auxbench.shards.source_images import load_content
from auxbench.storage.files import get_stat_signature

MAX_LOADED_BACKBONES = 2
MAX_CACHED_BYTES = 256 << 20  # for each of them

_lock = RLock()  # scikit-learn may fit folds in threads


class CheckpointDirectory:
    """A temporary directory at `path`, which is deleted when this object is no longer referenced, or at exit."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="auxbench-backbone-"))
        weakref.finalize(self, _remove_directory, self.path, os.getpid())


def _remove_directory(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked worker must not delete its parent's files
        shutil.rmtree(path, ignore_errors=True)


class CachedFeatureSource(FeatureSource):
    """A `FeatureSource` that keeps the most recently used vectors, by the content of their image.

    `directory`, if any, holds the checkpoints of `backbones`, and is deleted with this object.
    """

    def __init__(self, backbones: BackboneSet, device: Device, directory: CheckpointDirectory | None = None) -> None:
        super().__init__(backbones, device)
        self._directory = directory
        self._vectors: OrderedDict[object, bytes] = OrderedDict()

    @override
    def embed_images(self, images: Sequence[ImageItem], progress_label: str) -> Tensor:
        keys = list(map(_hash_content, images))
        with _lock:
            missing = {key: image for key, image in zip(keys, images, strict=True) if key not in self._vectors}
            vectors = super().embed_images(list(missing.values()), progress_label)
            self._vectors.update(zip(missing, (vector.tobytes() for vector in vectors.numpy()), strict=True))
            data = bytearray().join(self._vectors[key] for key in keys)
            for key in keys:
                self._vectors.move_to_end(key)
            while len(self._vectors) * vectors.shape[1] * vectors.element_size() > MAX_CACHED_BYTES:
                self._vectors.popitem(last=False)
        return torch.frombuffer(data, dtype=vectors.dtype).view(len(keys), -1) if keys else vectors


def _hash_content(image: ImageItem) -> object:
    with suppress(UnusableImageError):  # embedding it reports the error
        content = load_content(image[1], ignore_suffix=True)
        if isinstance(content, bytes):
            return hashlib.sha256(content).digest()
        return content.shape, hashlib.sha256(content.tobytes()).digest()
    return None


def get_feature_source(backbone_name: str, device_name: str | None) -> CachedFeatureSource:
    """Return the shared source for the backbone `backbone_name` on `device_name`, which is imported on first use."""
    path = Path(backbone_name).expanduser()
    # A local backbone may have been retrained since it was loaded.
    files = sorted(path.glob("*.*")) if path.is_dir() else [path]
    with _lock:
        signature = tuple((str(file.resolve()), *get_stat_signature(file)) for file in files if file.is_file())
        return _import_feature_source(backbone_name, device_name, signature)


@lru_cache(maxsize=MAX_LOADED_BACKBONES)
def _import_feature_source(backbone_name: str, device_name: str | None, signature: object) -> CachedFeatureSource:
    device, directory = Device(device_name), CheckpointDirectory()
    return CachedFeatureSource(import_backbones(backbone_name, directory.path), device, directory)
