"""A benchmark's episodes as a PyTorch data set, for training or scoring an external model."""

from typing import TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from auxbench.config.episodes import EpisodeDatasetConfig
from auxbench.config.training import TrainConfig
from auxbench.episodes.class_sets import build_held_out_class_set, build_training_class_set
from auxbench.episodes.sampler import NO_INDEX, EpisodeSampler, EpisodeShape
from auxbench.episodes.shuffling import shuffle_episodes
from auxbench.numerics.rng import Integers
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.workspace import Workspace


class Episode(TypedDict):
    """One episode. An image is [RGB, height, width], from 0 to 1, and is not augmented."""

    classes: list[str]
    support: Tensor  # [way, shot, image]
    queries: Tensor  # [query, image], in shuffled order
    labels: Tensor  # [query]: its way
    query_indices: Tensor  # [query]: its image index, for a file of predictions
    pseudo: Tensor  # [way, pseudo shot, image]
    present: Tensor  # [way, pseudo shot]: false for padding, whose image is zero


class EpisodeDataset(Dataset[Episode]):
    """The episodes that `config` describes in `workspace`. Validation and test episodes equal those of `eval`."""

    def __init__(self, workspace: Workspace, config: EpisodeDatasetConfig) -> None:
        data = BenchmarkData.open(workspace, config.dataset)
        if config.split == "train":
            train_config = TrainConfig(level=config.level, pseudo_classes=config.pseudo_classes, no_helper=True)
            class_set = build_training_class_set(data, train_config)
        else:
            class_set = build_held_out_class_set(data, config.split, config.level, config.ways)
        self._shards, self._episode_count = data.shards, config.episodes
        self._sampler = EpisodeSampler(class_set, EpisodeShape.from_config(config), config.seed)
        _ = self._shards.locations  # cached before a DataLoader's workers fork

    def __len__(self) -> int:
        return self._episode_count

    def __getitem__(self, index: int) -> Episode:
        index = range(self._episode_count)[index]
        episode, _ = shuffle_episodes(self._sampler.sample_episodes(index, index + 1), index)
        return {
            "classes": [self._sampler.class_set.classes[class_index].name for class_index in episode.classes[0]],
            "support": self._read_images(episode.support[0]),
            "queries": self._read_images(episode.queries[0]),
            "labels": torch.tensor(episode.labels[0]),
            "query_indices": torch.tensor(episode.queries[0]),
            "pseudo": self._read_images(episode.pseudo[0]),
            "present": torch.from_numpy(episode.pseudo[0] != NO_INDEX),
        }

    def _read_images(self, image_indices: Integers) -> Tensor:
        size, is_present = self._shards.image_size, image_indices != NO_INDEX
        pixels = np.zeros((*image_indices.shape, size, size, 3), dtype=np.uint8)
        pixels[is_present] = self._shards.read_images(image_indices[is_present])
        return torch.from_numpy(pixels).movedim(-1, -3).contiguous() / 255
