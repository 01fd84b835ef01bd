"""Splits the images of the base classes into train, val and test, for the protocols that also score base classes."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath

import numpy as np

from auxbench.benchmark.target_classes import EXTRA_SPLITS
from auxbench.datasets.specs import get_dataset_spec
from auxbench.datasets.tables import read_image_lists
from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.numerics.rng import Integers, Permutation, make_key
from auxbench.shards.read import ClassShard, Shards
from auxbench.shards.target_duplicates import is_cifar_test_source
from auxbench.storage.files import compute_fingerprint

HELD_OUT_FRACTION = 0.1
SESSION_TEST_FRACTION = 1 / 6  # the test fraction of CIFAR-100 and miniImageNet
CIFAR_TEST_IMAGES_PER_CLASS = 100
PUBLISHED, PARTIAL, SEEDED = "published", "partial", "seeded"

type SourcePaths = dict[int, PurePosixPath]  # keyed by image index


@dataclass(frozen=True)
class BaseSplit:
    """Disjoint subsets of each base class's images. No training image is a near-duplicate of a val or test image.

    Attributes:
        train: The training images of each base class.
        val: The validation images, in the same class order.
        test: The test images, in the same class order.
        novel_training: Training classes that are not base classes (set B of tieredImageNet).
        origin: `PUBLISHED` if the test images are the published ones, `PARTIAL` if they are the source's incomplete
            CIFAR-100 test set, and otherwise `SEEDED`.
    """

    train: list[ClassShard]
    val: list[ClassShard]
    test: list[ClassShard]
    novel_training: list[ClassShard]
    origin: str

    @property
    def fingerprint(self) -> str:
        """Fingerprint of the images that training may read, which excludes `test`."""
        return compute_fingerprint([shard.sha256 for shard in self.train + self.val + self.novel_training])


@lru_cache(maxsize=1)
def split_base_images(shards: Shards) -> BaseSplit:
    """Splits the base classes in `shards`, using the published split if the source has all of its images.

    Raises:
        AuxbenchError: If a base class has fewer than two images besides its test images.
    """
    dataset, names = shards.benchmark.dataset, shards.benchmark.list_class_names("train")
    classes = shards.require_classes("train", names)
    if all(split in shards.metadata["splits"] for split in EXTRA_SPLITS):
        val, test = (shards.require_classes(split, names) for split in EXTRA_SPLITS)
        return BaseSplit(classes, val, test, [], PUBLISHED)
    novel_training = []
    if val_lists := read_image_lists(dataset, "val"):  # the listed classes are the base classes
        novel_training = [shard for shard in classes if shard.name not in val_lists]
        classes = [shard for shard in classes if shard.name in val_lists]
    test, origin = select_test_images(shards, classes)
    train_val = list(map(exclude_images, classes, test, strict=True))
    if undersized := [shard.name for shard in train_val if shard.image_count < 2]:
        raise AuxbenchError(
            "Each base class needs at least 2 images (1 train, 1 val) besides its test images, but these have fewer: "
            f"{format_truncated_list(undersized)}. Shard more images."
        )
    val = select_listed_images(shards, train_val, val_lists) if origin == PUBLISHED else []
    if not val:
        val = [
            _sample_subset(remainder, "val", HELD_OUT_FRACTION * shard.image_count)
            for remainder, shard in zip(train_val, classes, strict=True)
        ]
    train = list(map(exclude_images, train_val, val, strict=True))
    trainable = exclude_near_duplicates(shards, train + novel_training)
    return BaseSplit(trainable[: len(train)], val, test, trainable[len(train) :], origin)


def exclude_near_duplicates(shards: Shards, classes: list[ClassShard]) -> list[ClassShard]:
    """Returns `classes` without their near-duplicates of any image in `shards` that is not in `classes`.

    A near-duplicate of a near-duplicate is excluded too, because the search lists only some pairs of a large set.

    Raises:
        AuxbenchError: No image of a class remains.
    """
    if not (classes and len(pairs := shards.duplicate_pairs)):
        return classes
    is_candidate = np.zeros(shards.image_count, dtype=bool)
    is_candidate[np.concatenate([shard.list_image_indices() for shard in classes])] = True
    is_excluded = ~is_candidate
    while len(crossing_pairs := pairs[is_excluded[pairs[:, 0]] != is_excluded[pairs[:, 1]]]):
        is_excluded[crossing_pairs] = True
    excluded_indices = np.flatnonzero(is_excluded & is_candidate)
    remaining = [shard.drop_images(excluded_indices) for shard in classes]
    if empty_names := [shard.name for shard in remaining if not shard.image_count]:
        raise AuxbenchError(
            f"Every training image of {format_truncated_list(empty_names)} is a near-duplicate of a validation or test "
            "image. Add other images of these classes, and run `auxbench shard`."
        )
    return remaining


def select_test_images(shards: Shards, classes: list[ClassShard]) -> tuple[list[ClassShard], str]:
    """Selects the test images of each of `classes` in `shards`.

    Returns:
        The published test images and `PUBLISHED` if the source has all of them, otherwise a seeded sample and `SEEDED`.
        An incomplete CIFAR-100 test set is used as it is, with `PARTIAL`.
    """
    dataset = shards.benchmark.dataset
    spec = get_dataset_spec(dataset)
    if spec.has_sessions and spec.is_cifar100 and (test := _select_cifar_test_images(shards, classes)):
        is_complete = all(shard.image_count == CIFAR_TEST_IMAGES_PER_CLASS for shard in test)
        return test, PUBLISHED if is_complete else PARTIAL
    if test := select_listed_images(shards, classes, read_image_lists(dataset, "test")):
        return test, PUBLISHED
    fraction = SESSION_TEST_FRACTION if spec.has_sessions else HELD_OUT_FRACTION
    return [_sample_subset(shard, "test", fraction * shard.image_count) for shard in classes], SEEDED


def select_listed_images(
    shards: Shards, classes: list[ClassShard], image_lists: dict[str, list[str]]
) -> list[ClassShard]:
    """Restricts each of `classes` to the file stems in `image_lists[class name]`, in list order.

    Returns an empty list if `image_lists` is empty or any listed file is missing from `shards`.
    """
    if not image_lists:
        return []
    subsets = []
    for shard, paths in zip(classes, read_source_paths(shards, classes), strict=True):
        index_by_stem = {path.stem.lower(): index for index, path in paths.items()}
        stems = image_lists[shard.name]
        if not index_by_stem.keys() >= set(stems):
            return []
        subsets.append(shard.select_images(np.array([index_by_stem[stem] for stem in stems])))
    return subsets


def read_source_paths(shards: Shards, classes: list[ClassShard]) -> list[SourcePaths]:
    """Returns, for each of `classes` in `shards`, a mapping from image index to the image's path in its source."""
    names = shards.read_source_names(np.concatenate([shard.list_image_indices() for shard in classes]))
    return [
        {index: PurePosixPath(names[index][1]) for index in shard.list_image_indices().tolist()} for shard in classes
    ]


def exclude_images(shard: ClassShard, excluded: ClassShard) -> ClassShard:
    """Returns `shard` without the images of `excluded`."""
    return shard.select_images(np.setdiff1d(shard.list_image_indices(), excluded.list_image_indices()))


def sample_image_indices(shard: ClassShard, count: int, *seed_labels: object) -> Integers:
    """Samples `count` distinct image indices of `shard`, seeded by `seed_labels` and the class name."""
    permutation = Permutation(shard.image_count, make_key(*seed_labels, shard.name))
    return shard.list_image_indices()[permutation[np.arange(count)]]


def _select_cifar_test_images(shards: Shards, classes: list[ClassShard]) -> list[ClassShard]:
    """Selects the images in CIFAR-100's test file, or nothing unless every class has one there and two elsewhere."""
    subsets = []
    for shard, paths in zip(classes, read_source_paths(shards, classes), strict=True):
        indices = [index for index, path in paths.items() if is_cifar_test_source(str(path))]
        if not 0 < len(indices) < shard.image_count - 1:
            return []
        subsets.append(shard.select_images(np.array(indices)))
    return subsets


def _sample_subset(shard: ClassShard, split: str, target_count: float) -> ClassShard:
    """Samples about `target_count` images of `shard` for `split`: at least one, but never all of them."""
    count = min(max(1, round(target_count)), shard.image_count - 1)
    return shard.select_images(np.sort(sample_image_indices(shard, count, "base", split)))
