"""Training and validation episodes for a method that is trained by gradient descent on frozen features."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from auxbench.config.common import DEFAULT_WAYS
from auxbench.config.evaluation import EvalConfig
from auxbench.config.training import TrainConfig
from auxbench.episodes.class_sets import build_held_out_class_set, build_training_class_set
from auxbench.episodes.protocol_sampler import ProtocolSampler
from auxbench.episodes.protocols import load_protocol
from auxbench.episodes.sampler import EpisodeClassSet, EpisodeSampler, EpisodeShape
from auxbench.errors import AuxbenchError, NoPoolError, UsageError
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.features.inputs import InputContext
from auxbench.model.method_spec import MethodSpec
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.storage.files import compute_fingerprint

TRAINING_PROTOCOLS = ("inductive", "transductive", "semi")  # a method trains under the first that it supports


class TrainingEpisodes:
    """Episodes of `data` for `method` under `config`, with `queries` per way and `validation_count` for validation.

    A `training_ways` other than the default applies to the training episodes only.

    Raises:
        NoPoolError: The method needs pseudo shots, and the level leaves none for training.
        AuxbenchError: There are too few classes or images.
    """

    def __init__(
        self,
        data: BenchmarkData,
        config: TrainConfig,
        method: MethodSpec,
        queries: int,
        validation_count: int,
        training_ways: int = DEFAULT_WAYS,
    ) -> None:
        uses_pool, class_set = method.method_class.uses_pool, build_training_class_set(data, config)
        if uses_pool and not class_set.pool:
            raise NoPoolError(
                f"{method.name} needs pseudo shots to train, and --level {config.level} leaves no pool class for "
                "training. Use a lower --level or --method prior, or limit the pruning with `auxbench build-levels "
                "--max-prune 0.05`."
            )
        ways = min(DEFAULT_WAYS, len(class_set.classes), len(data.benchmark.list_class_names("val")))
        if ways < 2:
            raise AuxbenchError(
                f"{method.name} needs at least two training and two validation classes. Rebuild "
                f"{data.benchmark.name} with more, or use --method basic."
            )
        shape = EpisodeShape(ways, config.shots, queries, config.episode_pseudo_class_count, config.pseudo_shots)
        self._context = InputContext(data, class_set, config.level, method, text_model=config.text_model)
        training_shape = replace(shape, ways=select_ways(training_ways, ways, len(class_set.classes)))
        self._sampler = build_training_sampler(class_set, training_shape, config.seed, method)
        validation_set = build_held_out_class_set(data, "val", config.level, ways if uses_pool else 0)
        validation = build_training_sampler(validation_set, shape, config.seed, method).sample_episodes(
            0, validation_count
        )
        self.validation_loader = EpisodeLoader(replace(self._context, class_set=validation_set), validation)
        self.helper_class_count = len(class_set.classes) - len(data.benchmark.list_class_names("train"))
        labelled = replace(validation, unlabelled=validation.unlabelled[:, :0])  # as in the checkpoints of 0.2.0
        self.fingerprint = compute_fingerprint(
            asdict(shape),
            [shard.sha256 for shard in class_set.classes + class_set.pool],
            class_set.nearest.tolist(),
            data.shards.compute_images_fingerprint(labelled.list_image_indices(uses_pool)),
        )

    def sample_episodes(self, start: int, stop: int) -> EpisodeLoader:
        """Returns a loader of the training episodes numbered from `start` up to `stop`."""
        return EpisodeLoader(self._context, self._sampler.sample_episodes(start, stop))


def select_ways(recipe_ways: int, default_ways: int, max_ways: int) -> int:
    """Returns `recipe_ways`, or `default_ways` if the recipe has the default. Raises `UsageError` above `max_ways`."""
    if recipe_ways == DEFAULT_WAYS:
        return default_ways
    if recipe_ways > max_ways:
        raise UsageError(f"--ways must be at most {max_ways} with these training classes, not {recipe_ways}.")
    return recipe_ways


def build_training_sampler(
    class_set: EpisodeClassSet, shape: EpisodeShape, seed: int, method: MethodSpec
) -> EpisodeSampler:
    """Returns a sampler, from `class_set` by `shape` and `seed`, for the protocol that `method` trains under."""
    protocol = next(filter(method.supports_protocol, map(load_protocol, TRAINING_PROTOCOLS)), None)
    sampling = protocol.build_sampling_config(EvalConfig(), shape) if protocol else None
    if not sampling or not (sampling.transductive or sampling.unlabelled):
        return EpisodeSampler(class_set, shape, seed)
    spare_count = max(1, min(shard.image_count for shard in class_set.classes) - shape.shots - shape.queries)
    sampling = replace(sampling, unlabelled=min(sampling.unlabelled, shape.ways * spare_count))
    return ProtocolSampler(class_set, shape, seed, sampling)


def compute_data_fingerprint(
    data: BenchmarkData, config: TrainConfig, method: MethodSpec, recipe: Mapping[str, Any]
) -> str:
    """Returns the fingerprint of the episodes of `data` for `method` under `config` and the stored `recipe`."""
    return TrainingEpisodes(data, config, method, recipe["queries"], recipe["validation_episodes"]).fingerprint
