"""The multi-session protocol (Tao et al. 2020), represented as one episode with all novel classes and test images."""

import re
from dataclasses import dataclass, replace

import numpy as np

from auxbench.datasets.specs import SESSION_DATASETS, get_dataset_spec
from auxbench.datasets.tables import read_class_sessions, read_image_lists
from auxbench.episodes.base_split import (
    PUBLISHED,
    SEEDED,
    exclude_images,
    exclude_near_duplicates,
    read_source_paths,
    sample_image_indices,
    select_listed_images,
    select_test_images,
    split_base_images,
)
from auxbench.episodes.sampler import NO_INDEX, EpisodeClassSet, Episodes, check_episode_capacity
from auxbench.errors import UsageError, format_truncated_list
from auxbench.numerics.rng import Integers
from auxbench.shards.read import ClassShard, Shards

PUBLISHED_SHOT_COUNT = 5
_CIFAR_TRAIN_ROW_PATTERN = re.compile(r"(?:^|/)train(?:\.bin)?/(\d{6})(?:/|$)")


@dataclass(frozen=True)
class Sessions:
    """All sessions of a multi-session evaluation.

    Attributes:
        full_episode: The episode of the last session. Its ways are ordered by the session that introduces them.
        way_counts: Cumulative number of novel classes in each session, starting at session 0.
        origins: Whether the "test_images" and the "shots" are `PUBLISHED` or `SEEDED`.
    """

    full_episode: Episodes
    way_counts: list[int]
    origins: dict[str, str]

    def get_session_episode(self, session: int) -> Episodes:
        """Returns `full_episode` restricted to the base classes and the novel classes introduced up to `session`."""
        episode, ways, total_ways = self.full_episode, self.way_counts[session], self.way_counts[-1]
        labels = episode.labels[0]
        query_mask = (labels < ways) | (labels >= total_ways)
        labels = np.where(labels < ways, labels, labels - total_ways + ways)  # base labels follow the remaining ways
        return replace(
            episode,
            classes=episode.classes[:, :ways],
            support=episode.support[:, :ways],
            pseudo=episode.pseudo[:, :ways],
            queries=episode.queries[:, query_mask],
            labels=labels[None, query_mask],
        )


def check_has_sessions(dataset: str) -> None:
    """Raises `UsageError` unless `dataset` assigns its classes to sessions."""
    if not get_dataset_spec(dataset).has_sessions:
        raise UsageError(
            f"--setting sessions needs a data set with sessions, but {dataset} has none. "
            f"Build one of: {format_truncated_list(SESSION_DATASETS)}."
        )


def sample_sessions(shards: Shards, class_set: EpisodeClassSet, shots: int, seed: int) -> Sessions:
    """Builds the sessions, using the published support and test images where the source has all of them.

    Args:
        shards: The shards of a benchmark with sessions.
        class_set: The novel classes.
        shots: Number of support images per novel class. The published lists apply only to `PUBLISHED_SHOT_COUNT`.
        seed: Seeds the support images if the published ones are not used.

    Raises:
        UsageError: If the benchmark has no sessions.
        AuxbenchError: If a class has too few images.
    """
    check_has_sessions(dataset := shards.benchmark.dataset)
    session_by_class, base = read_class_sessions(dataset), split_base_images(shards)
    class_order = np.argsort([session_by_class[shard.name] for shard in class_set.classes], kind="stable")
    classes = [class_set.classes[index] for index in class_order]
    novel_test, test_origin = select_test_images(shards, classes)
    candidates = list(map(exclude_images, classes, novel_test, strict=True))
    published = _find_published_shots(shards, candidates, session_by_class) if shots == PUBLISHED_SHOT_COUNT else []
    support = published or _sample_shots(exclude_near_duplicates(shards, candidates), shots, seed)
    query_classes = novel_test + base.test
    full_episode = Episodes(
        classes=class_order[None],
        support=np.stack(support)[None],
        queries=np.concatenate([shard.list_image_indices() for shard in query_classes])[None],
        pseudo=np.full((1, len(classes), 0), NO_INDEX),
        unlabelled=np.zeros((1, 0), dtype=np.int64),
        labels=np.arange(len(query_classes)).repeat([shard.image_count for shard in query_classes])[None],
        base=np.ones((1, len(base.test)), dtype=bool),
        is_session=True,
    )
    way_counts = np.bincount([session_by_class[shard.name] for shard in classes]).cumsum().tolist()
    origins = {
        "test_images": test_origin if test_origin == base.origin else SEEDED,
        "shots": PUBLISHED if published else SEEDED,
    }
    return Sessions(full_episode, way_counts, origins)


def _sample_shots(candidates: list[ClassShard], shots: int, seed: int) -> list[Integers]:
    check_episode_capacity("test", candidates, len(candidates), shots, 0)
    return [sample_image_indices(shard, shots, "session shots", seed) for shard in candidates]


def _find_published_shots(
    shards: Shards, candidates: list[ClassShard], session_by_class: dict[str, int]
) -> list[Integers]:
    """Returns the image indices of each class's published shots, or an empty list if any is not in `candidates`."""
    dataset = shards.benchmark.dataset
    image_lists = read_image_lists(dataset, "shots")
    if not get_dataset_spec(dataset).is_cifar100:
        return [subset.list_image_indices() for subset in select_listed_images(shards, candidates, image_lists)]
    # CIFAR-100's lists are per session, and contain row numbers of its training file.
    support = []
    for shard, paths in zip(candidates, read_source_paths(shards, candidates), strict=True):
        listed_rows = image_lists[f"session {session_by_class[shard.name]}"]
        indices = [
            index
            for index, path in paths.items()
            if (match := _CIFAR_TRAIN_ROW_PATTERN.search(str(path))) and match[1] in listed_rows
        ]
        support.append(np.array(indices))
    return support if all(len(indices) == PUBLISHED_SHOT_COUNT for indices in support) else []
