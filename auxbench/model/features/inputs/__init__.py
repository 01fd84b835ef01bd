"""Inputs that a method can request beyond support and queries. Each file exports one provider as `INPUT`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from auxbench.episodes.base_split import split_base_images
from auxbench.episodes.sampler import EpisodeClassSet, Episodes
from auxbench.model.features.store import FeatureSource
from auxbench.model.method_spec import MethodSpec
from auxbench.model.nn.hub.text_encoder import TextEncoder
from auxbench.numerics.rng import Integers
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.read import ClassShard


@dataclass(frozen=True)
class InputContext:
    """Where episodes come from (`data`, `class_set`, pruning `level`), and the `method` that they are for.

    Attributes:
        text_model: The value of `train --text-model`. Training builds its contexts before its backbone exists.
        text_encoder: The source of the `text` input. By default it is resolved from `text_model` and the backbone.
        kernels: The values of `train --kernel`.
    """

    data: BenchmarkData
    class_set: EpisodeClassSet
    level: int
    method: MethodSpec
    text_model: str | None = None
    text_encoder: TextEncoder | None = None
    kernels: tuple[str, ...] = ()

    def list_training_classes(self) -> list[ClassShard]:
        """Returns the training classes, without any images that `method` is later scored on."""
        if self.method.method_class.has_base_classifier:
            return split_base_images(self.data.shards).train
        return self.data.require_split("train")

    def compute_base_class_mask(self) -> NDArray[np.bool_]:
        """Returns which pool classes `method` must not use because they may contain its base test images."""
        targets = self.data.benchmark.classes if self.method.method_class.has_base_classifier else []
        base_wnids = [wnid for target in targets if target.split == "train" for wnid in target.wnids]
        return np.isin([shard.name for shard in self.class_set.pool], base_wnids)


class InputProvider(ABC):
    """Supplies one input for `episodes`, which were sampled in `context`.

    Attributes:
        reads_pool: Whether the input contains images or features of the pool.
        uses_text_model: Whether the input comes from a pretrained text model, which a result must disclose.
        maps_per_episode: The number of feature maps that it adds to each episode of a batch.
        max_batch_size: The largest number of episodes that a batch with this input may have, if limited.
    """

    reads_pool: ClassVar[bool] = False
    uses_text_model: ClassVar[bool] = False
    maps_per_episode = 0
    max_batch_size: int | None = None

    def __init__(self, context: InputContext, episodes: Episodes) -> None:
        self.context, self.episodes = context, episodes

    @abstractmethod
    def list_indices(self) -> Integers:
        """Returns the index of every image whose features `load` may read."""

    @abstractmethod
    def load(self, features: FeatureSource, batch: Episodes, batch_range: slice) -> dict[str, Any]:
        """Returns the input, computed from `features`, for `batch`: the episodes in `batch_range`.

        A key is the name of a field of `EpisodeBatch`, or else becomes a key of its `extra_inputs`.
        """

    def compute_fingerprint(self) -> str | None:
        """Returns a fingerprint of whatever it depends on beyond the episodes and the checkpoints, if anything."""
        return None
