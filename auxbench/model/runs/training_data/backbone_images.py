"""Labelled images for training a backbone as a classifier."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from auxbench.config.training import TrainConfig
from auxbench.episodes.class_sets import list_backbone_pool_classes
from auxbench.episodes.sampler import ImageIndexTable
from auxbench.errors import AuxbenchError
from auxbench.numerics.rng import Integers, Permutation, make_key
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.read import ClassShard, Shards
from auxbench.storage.files import compute_fingerprint
lazy from auxbench.model.method_spec import MethodSpec

MIN_REPEAT_COUNT, MAX_REPEAT_COUNT = 3, 4  # passes over the training classes per epoch, when they are oversampled
SAMPLING_BATCH_COUNT = 64  # sampling one batch at a time takes about as long as a GPU step


class BackboneImages:
    """The images of `train_classes` and `pool_classes` in `shards`, labelled by class in that order."""

    def __init__(self, shards: Shards, train_classes: list[ClassShard], pool_classes: list[ClassShard]) -> None:
        self.shards = shards
        # A pool class is empty if all of its images were near-duplicates of held-out ones.
        self.classes = train_classes + [shard for shard in pool_classes if shard.image_count]
        self.image_count = sum(shard.image_count for shard in self.classes)
        self.fingerprint = compute_fingerprint([shard.sha256 for shard in self.classes])
        self._train_class_count, self._train_table = len(train_classes), ImageIndexTable(train_classes)
        self._first_indices = np.array([shard.first_index for shard in self.classes])
        self._labels_by_index = np.argsort(self._first_indices)
        self._pool_ratio = self.image_count / sum(shard.image_count for shard in train_classes) - 1

    @classmethod
    def from_config(cls, data: BenchmarkData, config: TrainConfig) -> Self:
        """Selects the training classes of `data` and the pool classes that `config` allows."""
        if not (train_classes := data.require_split("train")):
            raise AuxbenchError(f"{data.benchmark.name} has no training class. Rebuild it with a train split.")
        return cls(data.shards, train_classes, list_backbone_pool_classes(data, config))

    def adjust_train_fraction(self, train_fraction: float) -> float:
        """Raises a nonzero `train_fraction` until the training classes repeat at least `MIN_REPEAT_COUNT` times.

        In a short run, another pass over the training images gains more than a small pool does.
        """
        if train_fraction and self._pool_ratio and self._count_repeats(train_fraction) < MIN_REPEAT_COUNT:
            return MIN_REPEAT_COUNT / (MIN_REPEAT_COUNT + self._pool_ratio)
        return train_fraction

    def iterate_batches(
        self, batch_size: int, seed: int, steps: range, train_fraction: float = 0.0
    ) -> Iterator[Integers]:
        """Yields `batch_size` image indices for each of `steps`. An epoch is a shuffle by `seed`, less a partial batch.

        The training classes are repeated so that they fill about `train_fraction` of an epoch.
        """
        class_sizes = np.array([shard.image_count for shard in self.classes])
        repeated_labels = [*range(self._train_class_count)] * (self._count_repeats(train_fraction) - 1)
        segment_labels = np.array([*range(len(self.classes)), *repeated_labels])
        segment_ends = class_sizes[segment_labels].cumsum()
        epoch_size, step = int(segment_ends[-1]), steps.start
        batches_per_epoch = epoch_size // batch_size
        while step < steps.stop:
            epoch, first_batch = divmod(step, batches_per_epoch)
            batch_count = min(SAMPLING_BATCH_COUNT, batches_per_epoch - first_batch, steps.stop - step)
            permutation = Permutation(epoch_size, make_key("epoch", seed, epoch))
            samples = permutation[np.arange(batch_count * batch_size) + first_batch * batch_size]
            segments = np.searchsorted(segment_ends, samples, side="right")
            labels = segment_labels[segments]
            offsets = samples - segment_ends[segments] + class_sizes[labels]
            image_indices = self._first_indices[labels] + offsets
            is_train = labels < self._train_class_count  # these may be subsets of their shards
            image_indices[is_train] = self._train_table.get_indices(labels[is_train], offsets[is_train])
            yield from image_indices.reshape(batch_count, batch_size)
            step += batch_count

    def get_labels(self, image_indices: Integers) -> Integers:
        """Returns the index in `classes` of the class of each of `image_indices`."""
        ranks = np.searchsorted(self._first_indices, image_indices, side="right", sorter=self._labels_by_index)
        return self._labels_by_index[ranks - 1]

    def _count_repeats(self, train_fraction: float) -> int:
        return min(MAX_REPEAT_COUNT, round(train_fraction / (1 - train_fraction) * self._pool_ratio))


def compute_data_fingerprint(
    data: BenchmarkData, config: TrainConfig, method: MethodSpec | None, recipe: Mapping[str, Any]
) -> str:
    """Returns the fingerprint of the images that `config` selects from `data`. `method` and `recipe` do not matter."""
    return BackboneImages.from_config(data, config).fingerprint
