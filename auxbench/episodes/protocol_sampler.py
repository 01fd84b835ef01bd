"""Extends standard episodes with unlabelled images, base classes, imbalanced queries or closely related ways."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np
from numpy.typing import NDArray

from auxbench.benchmark.target_classes import TargetClass
from auxbench.episodes.sampler import (
    IMAGE_STREAM,
    EpisodeClassSet,
    Episodes,
    EpisodeSampler,
    EpisodeShape,
    ImageIndexTable,
    format_undersized_classes,
)
from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.numerics.rng import (
    Integers,
    Keys,
    derive_keys,
    sample_from_groups,
    sample_without_replacement,
    to_uniform,
)
from auxbench.shards.read import ClassShard
from auxbench.taxonomy.wordnet import load_wordnet

# Random streams 0 to 2 belong to EpisodeSampler.
_BASE_STREAM, _DISTRACTOR_CLASS_STREAM, _DISTRACTOR_IMAGE_STREAM, _IMBALANCE_STREAM = range(3, 7)


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """The sampling parameters of an evaluation protocol. The defaults give standard inductive episodes.

    Attributes:
        transductive: Whether the queries serve as the unlabelled set.
        unlabelled: Number of unlabelled images of the ways, in total.
        base_queries: Number of queries of the base classes, in total.
        base_unlabelled: Number of unlabelled images of the base classes, in total.
        distractors: Number of distractor classes. Each adds as many unlabelled images as one way.
        imbalance: Concentration of the Dirichlet distribution of queries over the ways, or None for equal counts.
        base: The base class images to sample from.
        has_proxy_novel_classes: Whether the ways are sampled from the base classes. A way is then not a base class in
            its own episode.
        sibling_mask: [class, class]. If set, all ways of an episode come from one randomly chosen row.
    """

    transductive: bool = False
    unlabelled: int = 0
    base_queries: int = 0
    base_unlabelled: int = 0
    distractors: int = 0
    imbalance: float | None = None
    base: Sequence[ClassShard] = ()
    has_proxy_novel_classes: bool = False
    sibling_mask: NDArray[np.bool_] | None = None


class ProtocolSampler(EpisodeSampler):
    """Samples episodes of `shape` from `class_set` for a `seed`, with the additions that `config` specifies.

    Unless `config.sibling_mask` is set, an episode has the same classes and support as `EpisodeSampler`'s episode with
    the same index.

    Raises:
        AuxbenchError: If there are too few classes or images for `shape` and `config`.
    """

    def __init__(self, class_set: EpisodeClassSet, shape: EpisodeShape, seed: int, config: SamplingConfig) -> None:
        super().__init__(class_set, shape, seed)
        self._config, self._base_table = config, ImageIndexTable(list(config.base))
        self._unlabelled_per_way = -(-config.unlabelled // shape.ways)  # ceiling division
        self._images_per_way = shape.queries + shape.shots + self._unlabelled_per_way
        self._check_capacity()

    def _check_capacity(self) -> None:
        config, split, classes, ways = self._config, self.class_set.split, self.class_set.classes, self.shape.ways
        if self._unlabelled_per_way and (undersized := format_undersized_classes(classes, self._images_per_way)):
            raise AuxbenchError(
                f"An episode needs {self._images_per_way} images per class ({self._unlabelled_per_way} of them "
                f"unlabelled), but these {split} classes have too few: {undersized}. "
                "Lower --unlabelled or --queries, or shard more images."
            )
        if len(classes) < ways + config.distractors:
            raise AuxbenchError(
                f"The {split} split has {len(classes)} classes, too few for {ways} ways and "
                f"{config.distractors} distractors. Lower --distractors."
            )
        required_count = config.base_queries + config.base_unlabelled
        available_count = count_available_base_images(config, ways)
        if required_count > available_count:
            raise AuxbenchError(
                f"An episode needs {required_count:,} images of the base classes, but their {split} split has "
                f"{available_count:,}. Lower --queries or --unlabelled, or shard more images."
            )

    @override
    def _sample_classes(self, keys: Keys) -> Integers:
        if (sibling_mask := self._config.sibling_mask) is None:
            return super()._sample_classes(keys)
        anchors = sample_without_replacement(derive_keys(keys, 0), len(sibling_mask), 1)[:, 0]
        return _sample_from_mask(derive_keys(keys, 1), sibling_mask[anchors], self.shape.ways)

    @override
    def _sample_from_keys(self, keys: Keys) -> Episodes:
        config, shape, episodes = self._config, self.shape, super()._sample_from_keys(keys)
        queries, labels, base_mask = episodes.queries, episodes.labels, episodes.base
        # Each way's sample is ordered: queries, support, unlabelled images, extra queries.
        unlabelled_start, unlabelled_stop = shape.queries + shape.shots, self._images_per_way
        image_indices = self._image_table.sample_indices(
            derive_keys(keys, IMAGE_STREAM), episodes.classes, unlabelled_stop + self._count_extra_queries()
        )
        if config.imbalance:
            candidates = np.concatenate([image_indices[..., : shape.queries], image_indices[..., unlabelled_stop:]], -1)
            queries, labels = _sample_imbalanced_queries(
                derive_keys(keys, _IMBALANCE_STREAM), candidates, queries.shape[1], config.imbalance
            )
        # Interleave the ways, so that their counts differ by at most one after truncation.
        interleaved = image_indices[..., unlabelled_start:unlabelled_stop].swapaxes(1, 2).reshape(len(keys), -1)
        unlabelled = [interleaved[:, : config.unlabelled]]
        if config.distractors:
            unlabelled.append(self._sample_distractor_images(keys, episodes.classes))
        if config.base:
            base_mask, base_classes, base_images = self._sample_base_images(keys, episodes.classes)
            queries = np.hstack([queries, base_images[:, : config.base_queries]])
            labels = np.hstack([labels, shape.ways + base_classes[:, : config.base_queries]])
            unlabelled.append(base_images[:, config.base_queries :])
        return replace(
            episodes,
            queries=queries,
            labels=labels,
            unlabelled=np.hstack(unlabelled),
            base=base_mask,
            transductive=config.transductive,
            has_distractors=bool(config.base or config.distractors),
        )

    def _count_extra_queries(self) -> int:
        """Returns how many queries a way may have beyond `shape.queries`, which the smallest class limits."""
        if not self._config.imbalance:
            return 0
        unused_count = max(0, int(self._image_table.image_counts.min()) - self._images_per_way)
        return min((self.shape.ways - 1) * self.shape.queries, unused_count)

    def _compute_non_way_mask(self, classes: Integers) -> NDArray[np.bool_]:
        """Returns an [episode, class] mask that is false for each episode's `classes`."""
        mask = np.ones((len(classes), len(self.class_set.classes)), dtype=bool)
        np.put_along_axis(mask, classes, False, axis=1)
        return mask

    def _sample_distractor_images(self, keys: Keys, classes: Integers) -> Integers:
        """Returns [episode, image] indices of unlabelled images from outside each episode's `classes`."""
        distractors = _sample_from_mask(
            derive_keys(keys, _DISTRACTOR_CLASS_STREAM), self._compute_non_way_mask(classes), self._config.distractors
        )
        image_keys = derive_keys(keys, _DISTRACTOR_IMAGE_STREAM)
        image_indices = self._image_table.sample_indices(image_keys, distractors, self._unlabelled_per_way)
        return image_indices.reshape(len(keys), -1)

    def _sample_base_images(self, keys: Keys, classes: Integers) -> tuple[NDArray[np.bool_], Integers, Integers]:
        """Samples the base classes' queries, followed by their unlabelled images.

        Returns:
            The [episode, base class] mask of candidate labels, then the [episode, image] class and image indices.
        """
        config = self._config
        if config.has_proxy_novel_classes:
            base_mask = self._compute_non_way_mask(classes)
        else:
            base_mask = np.ones((len(keys), len(config.base)), bool)
        image_counts = base_mask * self._base_table.image_counts
        sample_count = config.base_queries + config.base_unlabelled
        base_classes, offsets = sample_from_groups(derive_keys(keys, _BASE_STREAM), image_counts, sample_count)
        return base_mask, base_classes, self._base_table.get_indices(base_classes, offsets)


def count_available_base_images(config: SamplingConfig, ways: int) -> int:
    """Returns the minimum number of images of `config.base` that are available to an episode with `ways` ways."""
    image_counts = sorted((shard.image_count for shard in config.base), reverse=True)
    # In the worst case, the largest base classes are the episode's proxy novel classes.
    return sum(image_counts[ways:] if config.has_proxy_novel_classes else image_counts)


def _sample_from_mask(keys: Keys, mask: NDArray[np.bool_], count: int) -> Integers:
    """Samples `count` distinct column indices from the true entries of each row of `mask`."""
    return sample_from_groups(keys, mask.astype(np.int64), count)[0]


def _sample_imbalanced_queries(
    keys: Keys, candidates: Integers, query_count: int, concentration: float
) -> tuple[Integers, Integers]:
    """Samples queries with a Polya urn, so that the counts per way are Dirichlet-multinomial.

    `candidates` is [episode, way, image]; a way is no longer sampled once its candidates are exhausted. Returns image
    indices and labels, each [episode, query_count].
    """
    episode_count, ways, capacity = candidates.shape
    episode, way_counts = np.arange(episode_count), np.zeros((episode_count, ways), dtype=np.int64)
    queries, labels = np.empty((2, episode_count, query_count), dtype=np.int64)
    for query in range(query_count):
        cumulative_weights = np.where(way_counts < capacity, way_counts + concentration, 0).cumsum(axis=1)
        thresholds = to_uniform(derive_keys(keys, query))[:, None] * cumulative_weights[:, -1:]
        way = (cumulative_weights <= thresholds).sum(axis=1)
        queries[:, query], labels[:, query] = candidates[episode, way, way_counts[episode, way]], way
        way_counts[episode, way] += 1
    return queries, labels


def compute_sibling_mask(classes: Sequence[TargetClass], ways: int) -> NDArray[np.bool_]:
    """Returns a [class, class] mask of each class's smallest WordNet subtree that has at least `ways` of `classes`."""
    if unknown_names := [target.name for target in classes if not target.wnids]:
        raise AuxbenchError(
            f"--hard groups classes by WordNet, which lacks {format_truncated_list(unknown_names)}. Give them a `wnid` "
            "in --classes, or remove --hard."
        )
    descendants: dict[str, set[int]] = {"": set(range(len(classes)))}  # "" is a virtual root above every class
    for index, target in enumerate(classes):
        for wnid in load_wordnet().filter_physical_senses(target.wnids):
            for ancestor in load_wordnet().get_ancestor_distances(wnid):
                descendants.setdefault(ancestor, set()).add(index)
    groups = [sorted(group) for group in descendants.values() if len(group) >= ways]
    sibling_mask = np.zeros((len(classes), len(classes)), dtype=bool)
    # Smaller groups come later, and overwrite the rows of larger ones.
    for group in sorted(groups, key=lambda group: (len(group), group), reverse=True):
        sibling_mask[group] = np.isin(np.arange(len(classes)), group)
    return sibling_mask
