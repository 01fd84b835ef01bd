"""A benchmark's images as a PyTorch data set, for training an external model or computing its features."""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from auxbench.config.evaluation import ALL_SPLITS, ImageDatasetConfig
from auxbench.config.training import TrainConfig
from auxbench.episodes.class_sets import list_backbone_pool_classes
from auxbench.errors import AuxbenchError
from auxbench.numerics.rng import Integers
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.jobs import POOL_SPLIT
from auxbench.shards.read import ClassShard
from auxbench.workspace import Workspace


class ImageDataset(Dataset[tuple[Tensor, int]]):
    """The images that `config` selects from `workspace`, in index order.

    An item is an image, [RGB, height, width] from 0 to 1, and its label.

    Attributes:
        classes: The class name of each label.
        labels: The label of each item.
        indices: The image index of each item, which is its row in `index.parquet`.
    """

    def __init__(self, workspace: Workspace, config: ImageDatasetConfig) -> None:
        data = BenchmarkData.open(workspace, config.dataset)
        shards = [shard for split in dict.fromkeys(config.split) for shard in _list_classes(data, config, split)]
        shards = sorted((shard for shard in shards if shard.image_count), key=lambda shard: shard.first_index)
        if not shards:
            raise AuxbenchError(
                f"{data.benchmark.name} has no images in split={list(config.split)} at level={config.level}. Select "
                "another split, or a lower level."
            )
        self.classes = [shard.name for shard in shards]
        self.labels: Integers = np.arange(len(shards)).repeat([shard.image_count for shard in shards])
        self.indices: Integers = np.concatenate([shard.list_image_indices() for shard in shards])
        self._shards = data.shards
        self._transform: Callable[[Tensor], Tensor] | None = None
        _ = self._shards.locations  # cached before a DataLoader's workers start

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, int]]:
        """Returns the items at `indices` with one read. `DataLoader` calls it."""
        positions = np.asarray(indices)
        pixels = torch.from_numpy(self._shards.read_images(self.indices[positions]))
        images = (pixels.permute(0, 3, 1, 2).contiguous() / 255).unbind()
        transformed = map(self._transform, images) if self._transform else images
        return list(zip(transformed, self.labels[positions].tolist(), strict=True))

    def with_transform(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """Returns the same data set with `transform` applied to each image, in place of any earlier one."""
        dataset = copy.copy(self)
        dataset._transform = transform
        return dataset


def _list_classes(data: BenchmarkData, config: ImageDatasetConfig, split: str) -> list[ClassShard]:
    if split == ALL_SPLITS:
        splits = data.shards.metadata["splits"].items()
        return [shard for name, info in splits for shard in data.shards.require_classes(name, info["classes"])]
    if split == POOL_SPLIT:
        data.check_pool(1)
        return list_backbone_pool_classes(data, TrainConfig(level=config.level, pseudo_classes=config.pseudo_classes))
    return data.require_split(split)
