"""Validation episodes and image samples for a `ValidationFittedMethod`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from auxbench.config.common import DEFAULT_WAYS
from auxbench.config.training import TrainConfig
from auxbench.episodes.base_split import split_base_images
from auxbench.episodes.class_sets import build_held_out_class_set, build_proxy_class_set, build_training_class_set
from auxbench.episodes.related_classes import list_first_image_indices
from auxbench.episodes.sampler import EpisodeSampler, EpisodeShape
from auxbench.model.features.inputs import InputContext
from auxbench.model.features.inputs.class_kernels import ClassKernelsProvider
from auxbench.model.features.inputs.related_classes import RelatedClassesProvider
from auxbench.model.method_spec import MethodSpec
from auxbench.model.methods import ValidationFittedMethod
from auxbench.numerics.rng import Integers
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.storage.files import compute_fingerprint

IMAGES_PER_POOL_CLASS = 20
NO_DATA_FINGERPRINT = "nothing to fit on"


@dataclass(frozen=True)
class FitEpisodes:
    """The images behind a `FitData`.

    Attributes:
        related_classes: The validation episodes, at the largest shot count, with their related classes.
        shot_counts: The shot counts to fit, ascending.
        training_indices: A sample of each training class.
        pool_indices: A sample of the pool classes that training may use.
    """

    related_classes: RelatedClassesProvider
    shot_counts: list[int]
    training_indices: list[Integers]
    pool_indices: Integers

    def list_indices(self) -> Integers:
        """Returns the index of every image that the fit reads."""
        episode_indices = self.related_classes.episodes.list_image_indices(with_pool=False)
        related_indices = self.related_classes.list_indices()
        return np.concatenate([episode_indices, related_indices, self.pool_indices, *self.training_indices])

    def compute_fingerprint(self) -> str:
        """Returns the fingerprint of the episodes and the images."""
        images = self.related_classes.context.data.shards.compute_images_fingerprint(self.list_indices())
        return compute_fingerprint(self.shot_counts, self.related_classes.compute_fingerprint(), images)


def sample_fit_episodes(
    data: BenchmarkData, config: TrainConfig, method: MethodSpec, max_queries: int, episode_count: int
) -> FitEpisodes | None:
    """Samples `episode_count` episodes of `data`, with up to `max_queries` per way, to fit `method` under `config`.

    Returns None if there is no validation episode with a pool.
    """
    classes, base_split = data.require_split("val"), None
    if not classes and method.method_class.has_base_classifier:
        classes = (base_split := split_base_images(data.shards)).val
    min_support_size = min((shard.image_count for shard in (base_split.train if base_split else classes)), default=0)
    if config.no_aux or len(classes) < 2 or min_support_size < 2:
        return None
    # `eval` scores the default shot counts too, and a fit for one count can harm another.
    requested_shots = (*ValidationFittedMethod.always_trained_shots, config.shots)
    shot_counts = sorted({min(shots, min_support_size - 1) for shots in requested_shots})
    ways = min(DEFAULT_WAYS, data.neighbours.ways, len(classes))
    available_queries = min(shard.image_count for shard in classes)
    if base_split:
        class_set = build_proxy_class_set(data, config.level, base_split)
    else:
        class_set = build_held_out_class_set(data, "val", config.level, ways)
        available_queries -= shot_counts[-1]
    shape = EpisodeShape(ways, shot_counts[-1], min(max_queries, available_queries), 1, 1)
    episodes = EpisodeSampler(class_set, shape, config.seed).sample_episodes(0, episode_count)
    context = InputContext(data, class_set, config.level, method, config.text_model, kernels=config.kernel)
    related_classes = (ClassKernelsProvider if method.uses_kernels else RelatedClassesProvider)(context, episodes)
    if not related_classes.related.in_pool.any():
        return None
    pool = build_training_class_set(data, replace(config, no_helper=True, pseudo_classes="all")).pool
    pool_indices = [list_first_image_indices(shard, IMAGES_PER_POOL_CLASS) for shard in pool]
    training_indices = [list_first_image_indices(shard) for shard in context.list_training_classes()]
    return FitEpisodes(related_classes, shot_counts, training_indices, np.concatenate([np.arange(0), *pool_indices]))


def compute_data_fingerprint(
    data: BenchmarkData, config: TrainConfig, method: MethodSpec, recipe: Mapping[str, Any]
) -> str:
    """Returns the fingerprint of the episodes of `data` for `method` under `config` and the stored `recipe`."""
    episodes = sample_fit_episodes(data, config, method, recipe["queries"], recipe["validation_episodes"])
    return episodes.compute_fingerprint() if episodes else NO_DATA_FINGERPRINT
