"""Samples episodes with variable ways and shots, as Meta-Dataset does (Triantafillou et al. 2020)."""

from dataclasses import dataclass, replace
from typing import override

import numpy as np
from numpy.typing import NDArray

from auxbench.config.episodes import MAX_VARIABLE_WAYS
from auxbench.episodes.sampler import (
    CLASS_STREAM,
    IMAGE_STREAM,
    NO_INDEX,
    EpisodeClassSet,
    Episodes,
    EpisodeSampler,
    EpisodeShape,
    format_undersized_classes,
)
from auxbench.errors import AuxbenchError
from auxbench.numerics.rng import Integers, Keys, derive_keys, sample_without_replacement, to_uniform

MIN_WAYS, MAX_QUERIES_PER_WAY, MAX_SUPPORT_SIZE = 5, 10, 500
MAX_SIZE_CONTRIBUTION = 100  # of one class to the size of the support set; it does not limit the class's shots
MAX_WEIGHT_FACTOR = 2.0  # a class's weight is its image count, times a log-uniform factor from 1/2 to 2
_WAY_STREAM, _SUPPORT_SIZE_STREAM, _WEIGHT_STREAM = range(7, 10)  # streams 0 to 6 belong to the other samplers


@dataclass(frozen=True, kw_only=True)
class VariableEpisodes(Episodes):
    """Episodes of different sizes, padded to widths that depend only on the number of classes.

    `support` is [episode, image], sorted by way. It, `queries`, `labels` and `pseudo` are padded with `NO_INDEX`.
    `classes` is padded with the episode's first class, so that padding prunes no additional pool class.

    Attributes:
        shot_counts: [episode, way]. Number of support images, or 0 for a padded way.
    """

    shot_counts: Integers

    def unpad_episode(self, index: int) -> tuple[Episodes, NDArray[np.bool_]]:
        """Returns episode `index` as a batch of one, and the [1, way, shot] mask of its support.

        A way with fewer shots than the largest repeats its first image where the mask is false.
        """
        shot_counts = self.shot_counts[index, self.shot_counts[index] > 0]
        ways, shot_indices = len(shot_counts), np.arange(shot_counts.max())
        support_mask = shot_indices < shot_counts[:, None]
        support_columns = (shot_counts.cumsum() - shot_counts)[:, None] + shot_indices * support_mask
        is_query = self.labels[index] != NO_INDEX
        episode = Episodes(
            classes=self.classes[None, index, :ways],
            support=self.support[index, support_columns][None],
            queries=self.queries[index, is_query][None],
            pseudo=self.pseudo[None, index, :ways],
            unlabelled=self.unlabelled[None, index],
            labels=self.labels[index, is_query][None],
            base=self.base[None, index],
            transductive=self.transductive,
        )
        return episode, support_mask[None]


def compute_episode_sizes(
    image_counts: Integers, size_fractions: NDArray[np.float64], weight_factors: NDArray[np.float64]
) -> tuple[Integers, Integers]:
    """Applies Meta-Dataset's formulas for the numbers of queries and shots.

    Args:
        image_counts: [episode, way]. The number of images of each class, or 0 for a padded way.
        size_fractions: [episode]. The paper's beta, in [0, 1).
        weight_factors: [episode, way]. The paper's exp(alpha).

    Returns:
        The number of queries per way, [episode], and of shots, [episode, way].
    """
    is_way = image_counts > 0
    query_counts = (image_counts // 2).min(axis=1, where=is_way, initial=MAX_QUERIES_PER_WAY)
    remaining_counts = np.where(is_way, image_counts - query_counts[:, None], 0)
    contributions = np.floor(size_fractions[:, None] * np.minimum(MAX_SIZE_CONTRIBUTION, remaining_counts)) + is_way
    support_sizes = np.minimum(contributions.sum(axis=1), MAX_SUPPORT_SIZE)
    weights = image_counts * weight_factors
    proportions = weights / weights.sum(axis=1, keepdims=True)
    extra_shots = np.floor(proportions * (support_sizes - is_way.sum(axis=1))[:, None]).astype(np.int64)
    return query_counts, np.minimum(extra_shots + 1, remaining_counts)


class VariableSampler(EpisodeSampler):
    """Samples `VariableEpisodes` from `class_set` for a `seed`. Only the pseudo-shot counts of `shape` apply.

    Raises:
        AuxbenchError: There are fewer than `MIN_WAYS` classes, or a class has fewer than 2 images.
    """

    def __init__(self, class_set: EpisodeClassSet, shape: EpisodeShape, seed: int, transductive: bool) -> None:
        split, classes = class_set.split, class_set.classes
        if len(classes) < MIN_WAYS:
            raise AuxbenchError(
                f"--sampling meta-dataset needs at least {MIN_WAYS} classes, but the {split} split has {len(classes)}. "
                "Remove --sampling, and lower --ways."
            )
        if undersized := format_undersized_classes(classes, 2):
            raise AuxbenchError(
                f"An episode needs 2 images per class, but these {split} classes have too few: {undersized}. "
                "Shard more images."
            )
        max_ways = min(MAX_VARIABLE_WAYS, len(classes))
        super().__init__(class_set, replace(shape, ways=max_ways, shots=1, queries=1), seed)
        self._transductive = transductive

    @override
    def _sample_from_keys(self, keys: Keys) -> VariableEpisodes:
        classes, shot_counts, support, queries, labels = self._sample_labelled_images(keys)
        pseudo = self._sample_pseudo_shots(keys, classes)
        pseudo[shot_counts == 0] = NO_INDEX
        empty = np.zeros((len(keys), 0), dtype=np.int64)
        arrays = (classes, support, queries, pseudo, empty, labels, empty.astype(bool))
        return VariableEpisodes(*arrays, transductive=self._transductive, shot_counts=shot_counts)

    def _sample_labelled_images(self, keys: Keys) -> tuple[Integers, Integers, Integers, Integers, Integers]:
        """Returns the `classes`, `shot_counts`, `support`, `queries` and `labels` of the episodes with `keys`."""
        max_ways, way_indices = self.shape.ways, np.arange(self.shape.ways)
        way_counts = MIN_WAYS + sample_without_replacement(derive_keys(keys, _WAY_STREAM), max_ways - MIN_WAYS + 1, 1)
        is_way = way_indices < way_counts
        classes = self._sample_classes(derive_keys(keys, CLASS_STREAM))
        classes = np.where(is_way, classes, classes[:, :1])
        exponents = 2 * to_uniform(derive_keys(derive_keys(keys, _WEIGHT_STREAM)[:, None], way_indices)) - 1
        query_counts, shot_counts = compute_episode_sizes(
            self._image_table.image_counts[classes] * is_way,
            to_uniform(derive_keys(keys, _SUPPORT_SIZE_STREAM)),
            MAX_WEIGHT_FACTOR**exponents,
        )
        way_keys = derive_keys(derive_keys(keys, IMAGE_STREAM)[:, None], way_indices)
        support = np.full((len(keys), MAX_SUPPORT_SIZE), NO_INDEX)
        queries, labels = np.full((2, len(keys), max_ways * MAX_QUERIES_PER_WAY), NO_INDEX)
        # One episode at a time: sampling is quadratic in the shots, and only episodes with few ways have many.
        for index, (ways, query_count) in enumerate(zip(way_counts[:, 0], query_counts, strict=True)):
            episode_classes, shots = classes[index, :ways], shot_counts[index, :ways]
            image_counts = self._image_table.image_counts[episode_classes]
            offsets = sample_without_replacement(way_keys[index, :ways], image_counts, query_count + shots.max())
            images = self._image_table.get_indices(episode_classes[:, None], offsets)
            queries[index, : ways * query_count] = images[:, :query_count].ravel()
            labels[index, : ways * query_count] = way_indices[:ways].repeat(query_count)
            support[index, : shots.sum()] = images[:, query_count:][np.arange(shots.max()) < shots[:, None]]
        return classes, shot_counts, support, queries, labels
