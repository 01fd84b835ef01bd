"""The table of standard data sets. Each entry has a `<name>.csv` beside this file that lists its classes."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    """The properties that distinguish a standard data set. The defaults describe a custom benchmark.

    Attributes:
        image_size: Default side of a stored image, in pixels.
        published_image_count: Number of train, val and test images in the published data set.
        has_sessions: Whether the class table assigns each class to an incremental session.
        is_cifar100: Whether the images are those of CIFAR-100, whose published lists refer to archive rows.
        ilsvrc_subset: Which ILSVRC-2012 training files of a class it takes: `all`, those `ranked` in
            `mini_ranks.parquet`, or None if it is not a subset of ILSVRC-2012.
        has_extra_base_splits: Whether a source may supply `base-val` and `base-test` images of the training classes.
        incremental_backbone: The backbone that published incremental methods use on it.
        has_synsets: Whether its classes are in WordNet. If not, it cannot have a pool.
        min_copy_similarity: The similarity below which a match is not a near-duplicate, if the search's own threshold
            is too low. Two people's drawings of a simple stroke reach 0.99.
        extra_ancestors: Synsets whose images can show any of its classes, although WordNet does not list them as
            ancestors. They are pruned like ancestors.
        allows_custom_classes: Whether a custom benchmark may have its name, because release 0.2.0 did not reserve it.
    """

    image_size: int = 84
    published_image_count: int | None = None
    has_sessions: bool = False
    is_cifar100: bool = False
    ilsvrc_subset: Literal["all", "ranked"] | None = None
    has_extra_base_splits: bool = False
    incremental_backbone: str = "resnet12-512"
    has_synsets: bool = True
    min_copy_similarity: float = 0.0
    extra_ancestors: tuple[str, ...] = ()
    allows_custom_classes: bool = False


# Dickeybird, cock, hen, nester, night bird, bird of passage, carinate, nonpasserine bird, songbird and twitterer.
_GENERIC_BIRDS = (
    "n01503976", "n01514668", "n01514859", "n01514926", "n01515078", "n01515303", "n01517966", "n01524761", "n01526521",
    "n02511730",
)  # fmt: skip

DATASET_SPECS = {
    "mini": DatasetSpec(published_image_count=60_000, ilsvrc_subset="ranked", has_extra_base_splits=True),
    "tiered": DatasetSpec(published_image_count=779_165, ilsvrc_subset="all"),
    "cifar-fs": DatasetSpec(image_size=32, published_image_count=60_000, is_cifar100=True),
    "fc100": DatasetSpec(image_size=32, published_image_count=60_000, is_cifar100=True),
    "cub": DatasetSpec(published_image_count=11_788, extra_ancestors=_GENERIC_BIRDS, allows_custom_classes=True),
    "omniglot": DatasetSpec(
        image_size=28,
        published_image_count=32_460,
        has_synsets=False,
        min_copy_similarity=1.0,
        allows_custom_classes=True,
    ),
    "cifar-sessions": DatasetSpec(
        image_size=32,
        published_image_count=60_000,
        has_sessions=True,
        is_cifar100=True,
        incremental_backbone="resnet20",
    ),
    "mini-sessions": DatasetSpec(
        published_image_count=60_000, has_sessions=True, ilsvrc_subset="ranked", incremental_backbone="resnet18"
    ),
    "cub-sessions": DatasetSpec(
        image_size=224, published_image_count=11_788, has_sessions=True, incremental_backbone="resnet18"
    ),
}
DATASETS = tuple(DATASET_SPECS)
FEW_SHOT_DATASETS = tuple(name for name, spec in DATASET_SPECS.items() if not spec.has_sessions)
PSEUDO_SHOTS_DATASETS = ("mini", "tiered", "cifar-fs", "fc100")  # the benchmarks of Esfandiarpoor et al. 2020
SESSION_DATASETS = tuple(name for name, spec in DATASET_SPECS.items() if spec.has_sessions)


def get_dataset_spec(dataset: str) -> DatasetSpec:
    """Returns the spec of the standard data set named `dataset`, or the default spec for any other name."""
    return DATASET_SPECS.get(dataset, DatasetSpec())
