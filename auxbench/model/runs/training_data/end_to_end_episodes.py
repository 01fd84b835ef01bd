"""Training and validation episodes for a method that is trained together with its backbone."""

from collections.abc import Mapping
from typing import Any

from auxbench.config.common import DEFAULT_WAYS
from auxbench.config.evaluation import EvalConfig
from auxbench.config.training import TrainConfig
from auxbench.episodes.class_sets import (
    build_class_set_without_pool,
    build_held_out_class_set,
    build_training_class_set,
)
from auxbench.episodes.sampler import EpisodeClassSet, EpisodeShape
from auxbench.errors import AuxbenchError
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.features.inputs import InputContext
from auxbench.model.method_spec import MethodSpec
from auxbench.model.runs.training_data.training_episodes import build_training_sampler, select_ways
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.storage.files import compute_fingerprint


class EndToEndEpisodes:
    """Episodes of `data` for `method` under `config`. Only a method that sets `uses_pool` sees pool or helper classes.

    Attributes:
        training_classes: The shard of every class that training episodes have images of.
        helper_class_count: The number of helper classes among those.
        fingerprint: Identifies the classes, their images and the shape of the support set.

    Raises:
        AuxbenchError: There are too few classes.
    """

    def __init__(self, data: BenchmarkData, config: TrainConfig, method: MethodSpec) -> None:
        self._data, self._config, self._method = data, config, method
        train_classes, validation_classes = data.require_split("train"), data.require_split("val")
        if min(len(train_classes), len(validation_classes)) < 2:
            raise AuxbenchError(
                f"{method.name} needs at least two training and two validation classes. Rebuild "
                f"{data.benchmark.name} with more, or use --method support-only."
            )
        if method.method_class.uses_pool:
            ways = min(DEFAULT_WAYS, len(validation_classes))
            self._training_set = build_training_class_set(data, config)
            self._validation_set = build_held_out_class_set(data, "val", config.level, ways)
            self._pool_shape = (config.episode_pseudo_class_count, config.pseudo_shots)
        else:
            self._training_set = build_class_set_without_pool("train", train_classes)
            self._validation_set = build_class_set_without_pool("val", validation_classes)
            self._pool_shape = (1, 0)
        select_ways(config.ways or DEFAULT_WAYS, DEFAULT_WAYS, len(self._training_set.classes))  # checks --ways
        self.training_classes = self._training_set.classes + self._training_set.pool
        self.helper_class_count = len(self._training_set.classes) - len(train_classes)
        class_fingerprints = [
            ([shard.sha256 for shard in class_set.classes + class_set.pool], class_set.nearest.tolist())
            for class_set in (self._training_set, self._validation_set)
        ]
        self.fingerprint = compute_fingerprint(config.shots, self._pool_shape, class_fingerprints)

    def sample_training_episodes(self, ways: int, queries: int, start: int, stop: int) -> EpisodeLoader:
        """Returns the episodes numbered from `start` up to `stop`, with at most `ways` and `queries` per way."""
        return self._sample_episodes(self._training_set, ways, queries, start, stop)

    def sample_validation_episodes(self, count: int) -> EpisodeLoader:
        """Returns `count` episodes with the default ways and queries of `eval`, or as many as the classes allow."""
        return self._sample_episodes(self._validation_set, DEFAULT_WAYS, EvalConfig.queries, 0, count)

    def _sample_episodes(
        self, class_set: EpisodeClassSet, ways: int, queries: int, start: int, stop: int
    ) -> EpisodeLoader:
        config, min_image_count = self._config, min(shard.image_count for shard in class_set.classes)
        queries = max(1, min(queries, min_image_count - config.shots))
        shape = EpisodeShape(min(ways, len(class_set.classes)), config.shots, queries, *self._pool_shape)
        episodes = build_training_sampler(class_set, shape, config.seed, self._method).sample_episodes(start, stop)
        context = InputContext(self._data, class_set, config.level, self._method, text_model=config.text_model)
        return EpisodeLoader(context, episodes)


def compute_data_fingerprint(
    data: BenchmarkData, config: TrainConfig, method: MethodSpec, recipe: Mapping[str, Any]
) -> str:
    """Returns the fingerprint of the episodes of `data` for `method` under `config`. `recipe` does not matter."""
    return EndToEndEpisodes(data, config, method).fingerprint
