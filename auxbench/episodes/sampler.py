"""Samples episodes. An episode depends only on the class set, the episode shape, the seed and its own index."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from auxbench.config.episodes import EpisodeShapeConfig
from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.numerics.rng import Integers, Keys, derive_keys, make_key, sample_without_replacement
from auxbench.shards.read import ClassShard

NO_INDEX = -1  # padding in arrays of class or image indices
CLASS_STREAM, IMAGE_STREAM, _PSEUDO_SHOT_STREAM = range(3)  # independent random streams of one episode


@dataclass(frozen=True)
class EpisodeClassSet:
    """The classes that episodes are sampled from, and the pool classes that supply their pseudo shots.

    Attributes:
        split: The split's name, which is part of the sampling seed.
        classes: The classes that can be ways.
        pool: The pool classes that `nearest` refers to.
        nearest: [class, rank]. Indices into `pool`, most similar first, padded with `NO_INDEX`.
        excluded_mask: [class, pool class]. True where an episode containing the class must not use the pool class.
        support_classes: Other images of the same classes, to sample the support from. If empty, `classes` is used.
    """

    split: str
    classes: list[ClassShard]
    pool: list[ClassShard]
    nearest: Integers
    excluded_mask: NDArray[np.bool_]
    support_classes: list[ClassShard] = field(default_factory=list)

    def find_nearest_usable(self, classes: Integers, count: int) -> Integers:
        """Finds each way's nearest pool classes that no class of its episode prunes.

        Args:
            classes: [episode, way]. Indices into `self.classes`.
            count: Maximum number of pool classes per way.

        Returns:
            [episode, way, count]. Indices into `pool`, most similar first, padded with `NO_INDEX`.
        """
        selected = np.full((*classes.shape, count), NO_INDEX)
        selected_counts = np.zeros(classes.shape, dtype=np.int64)
        for nearest_at_rank in self.nearest.T:
            episode, way = np.nonzero((selected_counts < count) & (nearest_at_rank[classes] != NO_INDEX))
            if not len(episode):
                break
            candidates = nearest_at_rank[classes[episode, way]]
            is_usable = ~self.excluded_mask[classes[episode], candidates[:, None]].any(axis=1)
            episode, way = episode[is_usable], way[is_usable]
            selected[episode, way, selected_counts[episode, way]] = candidates[is_usable]
            selected_counts[episode, way] += 1
        return selected


@dataclass(frozen=True)
class EpisodeShape:
    """The size of an episode: the number of `ways`, and the other four counts per way.

    The field names are hashed into fingerprints, so they must not change.
    """

    ways: int
    shots: int
    queries: int
    pseudo_classes: int
    pseudo_shots: int

    @classmethod
    def from_config(cls, config: EpisodeShapeConfig) -> EpisodeShape:
        """Returns the shape that `config` specifies."""
        return cls(config.ways, config.shots, config.queries, config.pseudo_classes, config.pseudo_shots)


@dataclass(frozen=True)
class Episodes:
    """A batch of episodes. Indexing with a slice or an index array selects episodes.

    Attributes:
        classes: [episode, way]. Indices into `EpisodeClassSet.classes`.
        support: [episode, way, shot]. Image indices.
        queries: [episode, query]. Image indices.
        pseudo: [episode, way, pseudo shot]. Image indices, padded with `NO_INDEX` if the usable pool is too small.
        unlabelled: [episode, image]. Image indices.
        labels: [episode, query]. A way's index, or the number of ways plus a base class's index.
        base: [episode, base class]. Which base classes are candidate labels. Has no columns in novel-only episodes.
        transductive: Whether the queries serve as the unlabelled set.
        has_distractors: Whether the unlabelled set may contain classes other than the ways.
        is_session: Whether this is a multi-session episode, in which ways and base classes are equally frequent.
    """

    classes: Integers
    support: Integers
    queries: Integers
    pseudo: Integers
    unlabelled: Integers
    labels: Integers
    base: NDArray[np.bool_]
    transductive: bool = False
    has_distractors: bool = False
    is_session: bool = False

    @classmethod
    def from_balanced_queries(
        cls, classes: Integers, support: Integers, queries: Integers, pseudo: Integers
    ) -> Episodes:
        """Builds inductive, novel-only episodes from `queries` of shape [episode, way, query].

        `classes`, `support` and `pseudo` have the shapes of the attributes of the same names.
        """
        episode_count, ways, queries_per_way = queries.shape
        labels = np.broadcast_to(np.arange(ways).repeat(queries_per_way), (episode_count, ways * queries_per_way))
        empty = np.zeros((episode_count, 0), dtype=np.int64)
        return cls(classes, support, queries.reshape(episode_count, -1), pseudo, empty, labels, empty.astype(bool))

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, selection: slice | Integers) -> Episodes:
        arrays: dict[str, Any] = {
            name: value[selection] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    def list_image_indices(self, with_pool: bool) -> Integers:
        """Returns the index of every image, with repeats. Includes the pseudo shots if `with_pool` is true."""
        arrays = [self.support, self.queries, self.unlabelled]
        if with_pool:
            arrays.append(self.pseudo)
        return np.concatenate([indices[indices != NO_INDEX] for indices in arrays])

    @property
    def empty_pool_fraction(self) -> float:
        """Fraction of the episodes that have no pseudo shot."""
        return float((self.pseudo == NO_INDEX).all(axis=(1, 2)).mean())


class ImageIndexTable:
    """Vectorized lookup from (index into `classes`, offset within that class) to the global image index."""

    def __init__(self, classes: list[ClassShard]) -> None:
        self.image_counts = np.array([shard.image_count for shard in classes], dtype=np.int64)
        self._class_starts = self.image_counts.cumsum() - self.image_counts
        self._image_indices = np.concatenate([np.arange(0), *(shard.list_image_indices() for shard in classes)])

    def get_indices(self, classes: Integers, offsets: Integers) -> Integers:
        """Returns the image indices at `offsets` within `classes`. The two arrays are broadcast together."""
        return np.asarray(self._image_indices[self._class_starts[classes] + offsets])

    def sample_indices(self, keys: Keys, classes: Integers, count: int) -> Integers:
        """Samples `count` distinct images per way. A larger `count` extends the sample without changing its prefix.

        `keys` is [episode], `classes` is [episode, way], and the result is [episode, way, count].
        """
        way_keys = derive_keys(keys[:, None], np.arange(classes.shape[1]))
        offsets = sample_without_replacement(way_keys, self.image_counts[classes], count)
        return self.get_indices(classes[..., None], offsets)


class EpisodeSampler:
    """Samples inductive, novel-only episodes of `shape` from `class_set`, deterministically for a `seed`.

    Raises:
        AuxbenchError: If `class_set` has too few classes or images for `shape`.
    """

    def __init__(self, class_set: EpisodeClassSet, shape: EpisodeShape, seed: int) -> None:
        split = class_set.split
        if class_set.support_classes:
            check_episode_capacity(split, class_set.classes, shape.ways, 0, shape.queries)
            check_episode_capacity(split, class_set.support_classes, shape.ways, shape.shots, 0)
        else:
            check_episode_capacity(split, class_set.classes, shape.ways, shape.shots, shape.queries)
        self.class_set, self.shape, self._key = class_set, shape, make_key("episodes", split, seed)
        self._image_table = ImageIndexTable(class_set.classes)
        self._support_table = ImageIndexTable(class_set.support_classes)
        # The extra last entry is an empty class, which NO_INDEX selects.
        self._pool_first_indices = np.array([shard.first_index for shard in class_set.pool] + [0])
        self._pool_image_counts = np.array([shard.image_count for shard in class_set.pool] + [0])

    def sample_episodes(self, start: int, stop: int) -> Episodes:
        """Returns the episodes with indices from `start` up to, but excluding, `stop`."""
        return self._sample_from_keys(derive_keys(self._key, np.arange(start, stop)))

    def _sample_from_keys(self, keys: Keys) -> Episodes:
        shape, image_keys = self.shape, derive_keys(keys, IMAGE_STREAM)
        classes = self._sample_classes(derive_keys(keys, CLASS_STREAM))
        # Queries are sampled first, so that they are the same at every shot count.
        image_indices = self._image_table.sample_indices(image_keys, classes, shape.queries + shape.shots)
        queries, support = np.split(image_indices, [shape.queries], -1)
        if self.class_set.support_classes:
            support = self._support_table.sample_indices(image_keys, classes, shape.shots)
        return Episodes.from_balanced_queries(classes, support, queries, self._sample_pseudo_shots(keys, classes))

    def _sample_classes(self, keys: Keys) -> Integers:
        return sample_without_replacement(keys, len(self.class_set.classes), self.shape.ways)

    def _sample_pseudo_shots(self, keys: Keys, classes: Integers) -> Integers:
        """Samples uniformly from the concatenated images of the pseudo classes of `classes`, [episode, way]."""
        way_keys = derive_keys(derive_keys(keys, _PSEUDO_SHOT_STREAM)[:, None], np.arange(self.shape.ways))
        pseudo_classes = self.class_set.find_nearest_usable(classes, self.shape.pseudo_classes)
        image_counts = self._pool_image_counts[pseudo_classes]
        class_ends = image_counts.cumsum(axis=-1)
        offsets = sample_without_replacement(way_keys, class_ends[..., -1], self.shape.pseudo_shots)
        class_ranks = (offsets[..., None] >= class_ends[..., None, :-1]).sum(axis=-1)
        # Adding a class's shift converts an offset in the concatenation to a global image index.
        shifts = self._pool_first_indices[pseudo_classes] - (class_ends - image_counts)
        image_indices: Integers = offsets + np.take_along_axis(shifts, class_ranks, axis=-1)
        image_indices[offsets == NO_INDEX] = NO_INDEX
        return image_indices


def check_episode_capacity(split: str, classes: list[ClassShard], ways: int, shots: int, queries: int) -> None:
    """Raises `AuxbenchError` unless `split` has at least `ways` `classes`, each with `shots + queries` images."""
    if len(classes) < ways:
        raise AuxbenchError(f"The {split} split has {len(classes)} classes, too few for {ways} ways. Lower --ways.")
    required_count = shots + queries
    if undersized := format_undersized_classes(classes, required_count):
        raise AuxbenchError(
            f"An episode needs {required_count} images per class (shots={shots}, queries={queries}), but these {split} "
            f"classes have too few: {undersized}. Lower the shot or query count, or shard more images."
        )


def format_undersized_classes(classes: list[ClassShard], min_image_count: int) -> str:
    """Lists the `classes` with fewer than `min_image_count` images as "name (count)". Empty if there are none."""
    return format_truncated_list(
        f"{shard.name} ({shard.image_count})" for shard in classes if shard.image_count < min_image_count
    )
