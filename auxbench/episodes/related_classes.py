"""Finds the pool classes and training classes that are most similar to each class of an episode."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from auxbench.benchmark.neighbours import Neighbours
from auxbench.config.common import MAX_NEIGHBOURS
from auxbench.episodes.sampler import NO_INDEX, EpisodeClassSet
from auxbench.numerics.rng import Integers
from auxbench.shards.read import ClassShard
from auxbench.storage.files import compute_fingerprint

MAX_RELATED_TRAINING_CLASSES = 24
IMAGES_PER_MEAN = 100


@dataclass(frozen=True)
class RelatedClassIndices:
    """The related classes of each way: its nearest pool classes, followed by its nearest training classes.

    Attributes:
        classes: Every class that is related to at least one way.
        in_pool: [class]. Whether each of `classes` is a pool class.
        class_indices: [episode, way, rank]. Indices into `classes`, padded with `NO_INDEX`.
        similarity: [episode, way, rank]. Similarity of the way to that class, or 0 for padding.
    """

    classes: list[ClassShard]
    in_pool: NDArray[np.bool_]
    class_indices: Integers
    similarity: NDArray[np.float64]

    def list_image_indices(self) -> Integers:
        """Returns the indices of the images from which the mean features of `classes` are computed."""
        return np.concatenate([np.arange(0), *map(list_first_image_indices, self.classes)])

    @property
    def fingerprint(self) -> str:
        """Fingerprint of the classes' images, their ranking and their similarities."""
        digests = (hashlib.sha256(array.tobytes()).hexdigest() for array in (self.class_indices, self.similarity))
        return compute_fingerprint([shard.sha256 for shard in self.classes], *digests)


def list_first_image_indices(shard: ClassShard, max_count: int = IMAGES_PER_MEAN) -> Integers:
    """Returns the indices of the first `max_count` images of `shard`."""
    return shard.list_image_indices()[:max_count]


def find_related_classes(
    neighbours: Neighbours,
    class_set: EpisodeClassSet,
    training_classes: list[ClassShard],
    level: int,
    episode_classes: Integers,
    similarity: NDArray[np.float64] | None = None,
) -> RelatedClassIndices:
    """Finds the nearest pool and training classes of each way, omitting those that its episode prunes.

    Args:
        neighbours: The benchmark's class similarities.
        class_set: The classes that the episodes were sampled from, and their pool.
        training_classes: The training classes to consider. May be empty.
        level: The pruning level, which applies to training classes as it does to the pool.
        episode_classes: [episode, way]. Indices into `class_set.classes`.
        similarity: [class, pool class or training class]. Replaces the similarities of `neighbours`.
    """
    names, pool_size = [shard.name for shard in class_set.classes], len(class_set.pool)
    pool_similarity = neighbours.get_pool_similarities(level, names, [shard.name for shard in class_set.pool])
    training_similarity, pruned_mask = np.zeros((len(names), 0)), np.zeros((len(names), 0), dtype=bool)
    if training_classes:
        all_names = neighbours.benchmark.list_class_names("train")
        columns = np.searchsorted(all_names, [shard.name for shard in training_classes])
        training_similarity, pruned_mask = neighbours.get_train_class_similarities(level, class_set.split)
        training_similarity, pruned_mask = training_similarity[:, columns], pruned_mask[:, columns]
    if similarity is not None:
        pool_similarity, training_similarity = np.hsplit(similarity, [pool_size])
        class_set = replace(class_set, nearest=np.argsort(-pool_similarity, axis=1, kind="stable"))
    # Treating the training classes as a second pool applies the same pruning rule to them.
    ranking = np.argsort(-training_similarity, axis=1, kind="stable")
    training_set = EpisodeClassSet(class_set.split, class_set.classes, training_classes, ranking, pruned_mask)

    candidates = class_set.pool + training_classes
    nearest_pool = class_set.find_nearest_usable(episode_classes, MAX_NEIGHBOURS)
    nearest_training = training_set.find_nearest_usable(episode_classes, MAX_RELATED_TRAINING_CLASSES)
    nearest_training = np.where(nearest_training == NO_INDEX, NO_INDEX, nearest_training + pool_size)
    indices = np.concatenate([nearest_pool, nearest_training], -1)
    # A pool class is empty if all of its images were near-duplicates of held-out ones. NO_INDEX selects the last entry.
    is_empty = np.array([not shard.image_count for shard in candidates] + [True])
    indices[is_empty[indices]] = NO_INDEX

    is_padding = indices == NO_INDEX
    candidate_similarity = np.hstack([pool_similarity, training_similarity])
    used_indices = np.unique(indices[~is_padding])
    return RelatedClassIndices(
        classes=[candidates[index] for index in used_indices],
        in_pool=used_indices < pool_size,
        class_indices=np.where(is_padding, NO_INDEX, np.searchsorted(used_indices, indices)),
        similarity=np.where(is_padding, 0, candidate_similarity[episode_classes[..., None], indices]),
    )
