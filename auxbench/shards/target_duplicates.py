"""Finds near-duplicates among a benchmark's own images, and decides which of them its shards exclude."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from auxbench.benchmark.manifests import Benchmark
from auxbench.datasets.specs import get_dataset_spec
from auxbench.datasets.tables import read_image_lists
from auxbench.runtime.parallel import WorkerPool
from auxbench.runtime.progress import Progress
from auxbench.shards.near_duplicates.index import DuplicateIndex, Match
from auxbench.shards.near_duplicates.thumbnails import Thumbnails

# Of two near-duplicates, the one in the earlier split is the original.
SPLIT_PRIORITY = ("test", "val", "base-test", "base-val", "train")
# Stricter than the search's threshold, because a false match here can remove a validation or test image.
MIN_SAME_ROLE_SIMILARITY = 0.9
THUMBNAILS_PER_TASK = 4096


class TargetImage(NamedTuple):
    """A readable image of the class `name` in `split`, whose source file is `source`."""

    split: str
    name: str
    source: str


@dataclass(frozen=True)
class DuplicatePair:
    """An `image` that is a near-duplicate of `original`. `is_kept` is whether the shards store `image`."""

    image: TargetImage
    original: TargetImage
    similarity: float
    is_kept: bool = True

    @property
    def is_training_leak(self) -> bool:
        """Whether an image of a training class is a near-duplicate of a held-out image."""
        return self.image.split == "train" != self.original.split


def search_targets(
    thumbnails: Thumbnails, images: Sequence[TargetImage], scratch_directory: Path, worker_pool: WorkerPool
) -> list[tuple[int, int, int]]:
    """Finds the near-duplicate pairs among `images`, which are in the order of `SPLIT_PRIORITY`.

    Args:
        thumbnails: The thumbnails of `images`.
        images: The images to compare with each other.
        scratch_directory: An empty directory for the search index.
        worker_pool: Runs the search, unless it is a single task.

    Returns:
        Sorted rows of the later index, the earlier index and their similarity in thousandths.
    """
    splits = np.array([SPLIT_PRIORITY.index(image.split) for image in images], dtype=np.uint8)
    DuplicateIndex.from_thumbnails(thumbnails, splits).save(scratch_directory)
    tasks = [(scratch_directory, start) for start in range(0, len(thumbnails.pixels), THUMBNAILS_PER_TASK)]
    similarities: dict[tuple[int, int], int] = {}
    with Progress("Comparing images", len(tasks), "batches") as progress:
        for matches in (worker_pool.map_unordered if len(tasks) > 1 else map)(_search_range, tasks):
            for first, second, similarity in matches:
                key = max(first, second), min(first, second)
                similarities[key] = max(similarities.get(key, 0), round(1000 * similarity))
            progress.advance()
    return sorted((*key, value) for key, value in similarities.items())


def list_pairs(images: Sequence[TargetImage], matches: Sequence[Sequence[int]]) -> list[DuplicatePair]:
    """Returns the pairs in `matches`, the result of `search_targets` for `images`, that reach their threshold."""
    pairs = (DuplicatePair(images[index], images[original], value / 1000) for index, original, value in matches)
    return [pair for pair in pairs if pair.is_training_leak or pair.similarity >= MIN_SAME_ROLE_SIMILARITY]


def apply_exclusions(pairs: Sequence[DuplicatePair], benchmark: Benchmark) -> list[DuplicatePair]:
    """Returns one pair for each image that the shards of `benchmark` exclude, and the `pairs` of two stored images."""
    excluded: dict[TargetImage, DuplicatePair] = {}
    for pair in pairs:
        if _must_exclude(pair, benchmark):
            excluded.setdefault(pair.image, replace(pair, is_kept=False))
    kept = (pair for pair in pairs if pair.image not in excluded and pair.original not in excluded)
    return [*excluded.values(), *kept]


def is_cifar_test_source(source: str) -> bool:
    """Returns whether the source file name `source` is in CIFAR-100's test file or directory."""
    return not {"test", "test.bin"}.isdisjoint(source.split("/"))


def _must_exclude(pair: DuplicatePair, benchmark: Benchmark) -> bool:
    if pair.is_training_leak:
        return not _is_published_base_image(pair.image, benchmark.dataset)
    # Two training classes may share an image, but `split_base_images` then keeps it on one side of the base split.
    return not benchmark.is_standard and (pair.image.split != "train" or pair.image.name == pair.original.name)


def _is_published_base_image(image: TargetImage, dataset: str) -> bool:
    """Returns whether `image` is a published validation or test image of a base class, which must stay stored."""
    spec = get_dataset_spec(dataset)
    if spec.has_sessions and spec.is_cifar100:
        return is_cifar_test_source(image.source)
    return (image.name, Path(image.source).stem.lower()) in _read_published_base_images(dataset)


@cache
def _read_published_base_images(dataset: str) -> set[tuple[str, str]]:
    lists = chain.from_iterable(read_image_lists(dataset, part).items() for part in ("val", "test"))
    return {(name, stem) for name, stems in lists for stem in stems}


def _search_range(task: tuple[Path, int]) -> list[Match]:
    index_directory, start = task
    return DuplicateIndex.load(index_directory).find_internal_matches(start, start + THUMBNAILS_PER_TASK)
