"""The configs of `build-levels`, `neighbours` and `shard`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from auxbench.config.common import (
    DEFAULT_MAX_SKIPPED,
    DEFAULT_WAYS,
    WAY_RANGE,
    AuxOption,
    DatasetOption,
    ImagesOption,
    MaxSkippedOption,
)
from auxbench.config.options import Option, Predicate
from auxbench.config.validation import ValidatedConfig
from auxbench.datasets.specs import DATASETS, get_dataset_spec
from auxbench.errors import UsageError, make_unknown_name_error
from auxbench.runtime.registry import SIMILARITIES
from auxbench.storage.remote_path import is_url

RELEASES = ("winter21", "fall11")
PRUNE_BY = ("val-and-test", "test")
RESET_NAMES = (
    "all", "classes", "seed", "images", "aux", "no-aux", "release", "min-images", "max-prune", "keep-ancestors",
    "prune-by",
)  # fmt: skip
SHARD_RESET_NAMES = ("all", "size", "stretch", "per-class", "keep-copies")
DEFAULT_PER_CLASS = 600
DEFAULT_MIN_IMAGES = (20, 501)  # enough for one episode; for ImageNet-22k, the paper's "more than 500"


@dataclass(frozen=True, kw_only=True)
class BuildLevelsConfig(ValidatedConfig):
    """Options of `build-levels`. Outside a pipeline, an omitted option keeps its value from the previous build."""

    dataset: Annotated[
        str, Option(f"A standard data set ({', '.join(DATASETS)}), or a name for a custom benchmark.", metavar="NAME")
    ]
    name: Annotated[
        str | None,
        Option("Name to store the benchmark under, so that builds can coexist. Default: --dataset.", metavar="NAME"),
    ] = None
    classes: Annotated[
        Path | None,
        Option(
            "Classes of a custom benchmark: one name per line, or a table with name, split and wnid columns.",
            path_kind="existing",
        ),
    ] = None
    seed: Annotated[
        int | None, Option("Random seed for assigning custom classes to splits, if they have none. Default: 0.")
    ] = None
    images: ImagesOption = None
    aux: AuxOption = ()
    no_aux: Annotated[bool, Option("Build a benchmark with no pool. Class names need not be in WordNet.")] = False
    release: Annotated[
        str | None,
        Option(f"ImageNet-22k release that defines the pool without --aux. Default: {RELEASES[0]}.", choices=RELEASES),
    ] = None
    min_images: Annotated[
        int | None,
        Option(
            "Minimum number of images in a pool class. "
            f"Default: {DEFAULT_MIN_IMAGES[1]} for ImageNet-22k, otherwise {DEFAULT_MIN_IMAGES[0]}.",
            range=(1, 10**9),
        ),
    ] = None
    max_prune: Annotated[
        float | None,
        Option(
            "Stop pruning below an ancestor that would remove more than this fraction of the pool. Default: no limit.",
            range=(0, 1),
        ),
    ] = None
    prune_ancestors: Annotated[
        bool | None,
        Option(
            "Also prune the ancestors of validation and test classes. This is the default.", opposite="keep_ancestors"
        ),
    ] = None
    keep_ancestors: Annotated[
        bool | None,
        Option(
            "Use the paper's rule, which keeps the ancestors of validation and test classes. This leaks test classes.",
            opposite="prune_ancestors",
        ),
    ] = None
    prune_by: Annotated[
        str | None,
        Option(
            f"Splits whose related pool classes are excluded from training. Default: {PRUNE_BY[0]}.", choices=PRUNE_BY
        ),
    ] = None
    reset: Annotated[
        tuple[str, ...],
        Option("Option to return to its default, instead of keeping it from the previous build.", choices=RESET_NAMES),
    ] = ()

    def __post_init__(self) -> None:
        if self.dataset in DATASETS and self.classes and not get_dataset_spec(self.dataset).allows_custom_classes:
            raise UsageError(
                f"--dataset {self.dataset} is a standard data set with fixed classes. "
                "To use --classes, pass a new name as --dataset."
            )
        super().__post_init__()
        if self.no_aux and (self.aux or self.release):
            raise UsageError("--no-aux builds a benchmark with no pool. Remove it, or remove --aux and --release.")
        if self.aux and self.release:
            raise UsageError(f"--aux and --release {self.release} both define the pool's classes. Pass only one.")
        if self.keep_ancestors is not None and self.keep_ancestors == self.prune_ancestors:
            raise UsageError("--keep-ancestors and --prune-ancestors contradict each other. Pass only one.")

    @property
    def is_pruning_ancestors(self) -> bool:
        """Whether ancestors are pruned, given `prune_ancestors`, `keep_ancestors` and the default."""
        return not self.keep_ancestors if self.prune_ancestors is None else self.prune_ancestors

    def check_class_source(self) -> None:
        """Raises `UsageError` unless a standard data set, `classes` or `images` defines the classes."""
        if self.dataset not in DATASETS and not (self.classes or self.images):
            hint = "A custom benchmark requires --classes or --images."
            raise UsageError(f"{make_unknown_name_error('data set', self.dataset, DATASETS)} {hint}")


@dataclass(frozen=True, kw_only=True)
class NeighboursConfig(ValidatedConfig):
    """Options of `neighbours`."""

    dataset: DatasetOption = None
    similarity: Annotated[
        str | None,
        Option(
            "Similarity measure that ranks the pool classes. Default: the previous value, or numberbatch.",
            choices=SIMILARITIES.list_names(),
        ),
    ] = None
    vectors: Annotated[
        Path | None,
        Option(
            "NumberBatch text file to use instead of downloading one. Saved in the workspace for later commands.",
            path_kind="existing",
        ),
    ] = None
    ways: Annotated[
        int | None,
        Option(
            "Maximum number of classes per episode that the shards must support. "
            f"Default: the previous value, or {DEFAULT_WAYS}.",
            range=WAY_RANGE,
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.vectors and self.similarity not in (None, "numberbatch"):
            raise UsageError(
                f"--vectors requires --similarity numberbatch, not {self.similarity}. Remove one of the two flags."
            )


@dataclass(frozen=True, kw_only=True)
class ShardConfig(NeighboursConfig):
    """Options of `shard`. They include those of `neighbours`, which it runs first.

    Outside a pipeline, an omitted `size`, `stretch`, `per_class` or `keep_copies` keeps its previous value.
    """

    images: ImagesOption = None
    aux: AuxOption = ()
    size: Annotated[
        int | None,
        Option(
            "Side of a stored image, in pixels. Default: the previous value, or the benchmark's size.", range=(16, 1024)
        ),
    ] = None
    stretch: Annotated[bool | None, Option("Resize whole images to a square, instead of cropping their centre.")] = None
    per_class: Annotated[
        int | None,
        Option(
            "Maximum number of images per pool class; 0 means no limit. "
            f"Default: the previous value, or {DEFAULT_PER_CLASS}.",
            range=(0, 10**9),
        ),
    ] = None
    all: Annotated[bool, Option("Store every pool class, not only the candidates for pseudo shots.")] = False
    keep_copies: Annotated[
        bool | None,
        Option(
            "Keep all near-duplicates, in the pool and in the benchmark's own classes. This leaks test data.",
            opposite="drop_copies",
        ),
    ] = None
    drop_copies: Annotated[
        bool | None,
        Option("Exclude near-duplicates, even if the previous run kept them.", opposite="keep_copies"),
    ] = None
    reset: Annotated[
        tuple[str, ...],
        Option(
            "Option to return to its default, instead of keeping it from the previous run.", choices=SHARD_RESET_NAMES
        ),
    ] = ()
    max_skipped: MaxSkippedOption = DEFAULT_MAX_SKIPPED
    workers: Annotated[
        int | None, Option("Number of worker processes. Default: one per CPU core.", range=(1, 1024))
    ] = None
    cluster: Annotated[
        str | None,
        Option(
            "Run on a Dask cluster: on this machine (local), through SLURM (slurm), or at a scheduler's URL.",
            predicate=Predicate(
                "local, slurm or a scheduler URL such as tcp://node:8786",
                lambda cluster: cluster in ("local", "slurm") or is_url(cluster),
            ),
            runs_code=is_url,  # the client unpickles the scheduler's responses
            metavar="local|slurm|ADDRESS",
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_copies is not None and self.keep_copies == self.drop_copies:
            raise UsageError("--keep-copies and --drop-copies contradict each other. Pass only one.")
