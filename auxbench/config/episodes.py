"""The configs of the commands that sample episodes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from auxbench.config.common import (
    DEFAULT_PSEUDO_CLASSES,
    DEFAULT_PSEUDO_SHOTS,
    DEFAULT_WAYS,
    IMAGE_COUNT_RANGE,
    PSEUDO_CLASS_RANGE,
    WAY_RANGE,
    LevelOption,
    PseudoShotsOption,
    SeededConfig,
)
from auxbench.config.options import Option, Predicate

EVAL_SPLITS = ("test", "val")
SAMPLINGS = ("fixed", "meta-dataset")
MAX_VARIABLE_WAYS = 50


@dataclass(frozen=True, kw_only=True)
class EpisodeCountConfig(SeededConfig):
    """Options of the commands that sample episodes."""

    ways: Annotated[int, Option("Number of classes per episode.", range=WAY_RANGE)] = DEFAULT_WAYS
    queries: Annotated[int, Option("Number of query images per class.", range=IMAGE_COUNT_RANGE)] = 15
    episodes: Annotated[int, Option("Number of episodes.", range=(2, 100_000))] = 800
    split: Annotated[
        str, Option("Split to sample episodes from. Tune on val, and report on test.", choices=EVAL_SPLITS)
    ] = EVAL_SPLITS[0]


@dataclass(frozen=True, kw_only=True)
class EpisodeShapeConfig(EpisodeCountConfig):
    """Options that fully specify a sequence of episodes with pseudo shots."""

    level: LevelOption = 0
    shots: Annotated[int, Option("Number of support images per class.", range=(0, IMAGE_COUNT_RANGE[1]))] = 1
    pseudo_classes: Annotated[
        int, Option("Number of pool classes that supply each class's pseudo shots.", range=PSEUDO_CLASS_RANGE)
    ] = DEFAULT_PSEUDO_CLASSES
    pseudo_shots: PseudoShotsOption = DEFAULT_PSEUDO_SHOTS


@dataclass(frozen=True, kw_only=True)
class EpisodeDatasetConfig(EpisodeShapeConfig):
    """Options of `api.episode_dataset`, which also accepts the train split."""

    split: Annotated[str, Option("Split to sample episodes from.", choices=(*EVAL_SPLITS, "train"))] = EVAL_SPLITS[0]


@dataclass(frozen=True, kw_only=True)
class ExportEpisodesConfig(EpisodeShapeConfig):
    """Options of `episodes`."""

    out: Annotated[
        Path | None,
        Option(
            "Output file, ending in .parquet or .jsonl. Default: a file in the workspace's episodes/ directory.",
            predicate=Predicate(
                "a path ending in .parquet or .jsonl", lambda path: path.suffix.lower() in (".parquet", ".jsonl")
            ),
            path_kind="file",
        ),
    ] = None
