"""The classes and pool classes that training, validation and testing may each use at a pruning level."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from auxbench.config.training import TrainConfig
from auxbench.episodes.base_split import BaseSplit
from auxbench.episodes.sampler import NO_INDEX, EpisodeClassSet
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.jobs import POOL_SPLIT
from auxbench.shards.read import ClassShard


def list_backbone_pool_classes(data: BenchmarkData, config: TrainConfig) -> list[ClassShard]:
    """Returns the pool classes of `data` that a backbone trains on under `config`. Helper classes are excluded."""
    if config.no_aux:
        return []
    benchmark = data.benchmark
    if config.pseudo_classes == "all":
        trainable_mask = benchmark.compute_trainable_mask(config.level)
        wnids = {wnid for wnid, is_trainable in zip(benchmark.pool, trainable_mask, strict=True) if is_trainable}
        wnids -= data.neighbours.list_helper_classes(config.level).keys()
        return data.shards.require_classes(POOL_SPLIT, sorted(wnids), "--all")
    rankings = data.neighbours.list_nearest(config.level, benchmark.list_class_names("train")).values()
    wnids = {wnid for ranking in rankings for wnid in ranking[: config.episode_pseudo_class_count]}
    return data.shards.require_classes(POOL_SPLIT, sorted(wnids))


def build_training_class_set(data: BenchmarkData, config: TrainConfig) -> EpisodeClassSet:
    """Returns the training and helper classes of `data`, with the pseudo classes that `config` allows."""
    helper_rankings = {} if config.no_helper else data.neighbours.list_helper_classes(config.level)
    classes = data.require_split("train") + data.shards.require_classes(POOL_SPLIT, list(helper_rankings))
    train_rankings = data.neighbours.list_nearest(config.level, data.benchmark.list_class_names("train"))
    rankings = [*train_rankings.values(), *helper_rankings.values()]
    return _build_class_set(data, "train", classes, [wnids[: config.episode_pseudo_class_count] for wnids in rankings])


def build_proxy_class_set(data: BenchmarkData, level: int, base_split: BaseSplit) -> EpisodeClassSet:
    """Returns the base classes as proxy novel classes at `level`, for a benchmark with no validation class.

    Support images come from the training part of `base_split`, and queries from its validation part.
    """
    rankings = data.neighbours.list_nearest(level, [shard.name for shard in base_split.val])
    class_set = _build_class_set(data, "val", base_split.val, list(rankings.values()))
    return replace(class_set, support_classes=base_split.train)


def build_class_set_without_pool(split: str, classes: list[ClassShard]) -> EpisodeClassSet:
    """Returns a class set of `classes`, labelled as `split`, whose episodes have no pseudo shots."""
    no_neighbours = np.zeros((len(classes), 0), dtype=np.int64)
    return EpisodeClassSet(split, classes, [], no_neighbours, no_neighbours.astype(bool))


def build_held_out_class_set(data: BenchmarkData, split: str, level: int, ways: int = 0) -> EpisodeClassSet:
    """Returns the classes of `split` (`val` or `test`) with their pool at `level`.

    Raises:
        AuxbenchError: There is a pool, but it cannot supply pseudo shots to episodes of `ways` classes.
    """
    names = data.benchmark.list_class_names(split)
    if data.benchmark.pool and ways <= len(names):  # the sampler reports too few classes
        data.check_pool(ways)
    rankings = list(data.neighbours.list_nearest(level, names).values())
    excluded_mask = data.benchmark.compute_excluded_mask(level, split)
    return _build_class_set(data, split, data.require_split(split), rankings, excluded_mask)


def _build_class_set(
    data: BenchmarkData,
    split: str,
    classes: list[ClassShard],
    rankings: list[list[str]],
    excluded_mask: NDArray[np.bool_] | None = None,
) -> EpisodeClassSet:
    wnids = sorted({wnid for ranking in rankings for wnid in ranking})
    nearest_indices = np.full((len(classes), max(map(len, rankings), default=0)), NO_INDEX)
    for row, ranking in zip(nearest_indices, rankings, strict=True):
        row[: len(ranking)] = np.searchsorted(wnids, ranking)
    if excluded_mask is None:
        excluded_mask = np.zeros((len(classes), len(data.benchmark.pool)), dtype=bool)
    columns = np.searchsorted(data.benchmark.pool, wnids)
    pool = data.shards.require_classes(POOL_SPLIT, wnids)
    return EpisodeClassSet(split, classes, pool, nearest_indices, excluded_mask[:, columns])
