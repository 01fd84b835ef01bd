"""The configs of `eval` and `analyse`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from auxbench.config.common import (
    DEFAULT_PSEUDO_CLASSES,
    IMAGE_COUNT_RANGE,
    LEVEL_RANGE,
    PSEUDO_CLASS_RANGE,
    DatasetOption,
    DeviceConfig,
    LevelOption,
    ShotsOption,
    is_backbone_file,
    make_method_option,
    parse_method_options,
)
from auxbench.config.episodes import MAX_VARIABLE_WAYS, SAMPLINGS, EpisodeCountConfig
from auxbench.config.options import CountOrAll, Option, Predicate
from auxbench.config.validation import ValidatedConfig
from auxbench.errors import UsageError
from auxbench.runtime.registry import METHODS, PROTOCOLS

ALL_SPLITS = "all"
PREDICTION_SUFFIXES = (".parquet", ".csv", ".jsonl")
MAX_LABEL_LENGTH = 80
_FIXED_SAMPLING_OPTIONS = ("ways", "shots", "queries", "imbalance", "hard", "replay")


@dataclass(frozen=True, kw_only=True)
class EvalConfig(EpisodeCountConfig, DeviceConfig):
    """Options of `eval`."""

    method: Annotated[tuple[str, ...], make_method_option("evaluate", "the main methods that can run")] = ()
    level: Annotated[tuple[int, ...], Option("Pruning level. Default: every trained level.", range=LEVEL_RANGE)] = ()
    shots: Annotated[
        tuple[int, ...],
        Option(
            "Number of support images per class; 0 is for methods that classify from class names.",
            range=(0, IMAGE_COUNT_RANGE[1]),
        ),
    ] = (1, 5)
    setting: Annotated[
        str,
        Option("Evaluation protocol, which determines the data that a method may use.", choices=PROTOCOLS.list_names()),
    ] = "inductive"
    sampling: Annotated[
        str,
        Option(
            "Episode sizes: fixed by --ways, --shots and --queries, or variable as in Meta-Dataset.", choices=SAMPLINGS
        ),
    ] = SAMPLINGS[0]
    unlabelled: Annotated[
        int | None,
        Option(
            "Number of unlabelled images per class in the semi-supervised protocols. Default: 30 at 1 shot, "
            "otherwise 50.",
            range=(1, 500),
        ),
    ] = None
    base_ratio: Annotated[
        float | None,
        Option("Ratio of base-class to novel-class images in the unlabelled set. Default: 1.", range=(0, 100)),
    ] = None
    distractors: Annotated[
        int, Option("Number of distractor classes whose images are added to the unlabelled set.", range=(0, 100))
    ] = 0
    imbalance: Annotated[
        float | None,
        Option(
            "Dirichlet concentration for class-imbalanced queries, such as 2. Default: balanced queries.",
            range=(0.01, 10_000),
        ),
    ] = None
    hard: Annotated[bool, Option("Sample each episode's classes from a single WordNet subtree.")] = False
    option: Annotated[
        tuple[str, ...], Option("A method hyperparameter, such as adaptation-steps=0.", metavar="NAME=NUMBER")
    ] = ()
    text_model: Annotated[
        str | None,
        Option(
            "Hugging Face model ID or directory that embeds class names for the `text` input. Default: the one that "
            "the method was trained with, else the backbone's text tower, else sentence-transformers/all-MiniLM-L6-v2.",
            is_external=lambda _: True,
            metavar="NAME",
        ),
    ] = None
    replay: Annotated[
        Path | None, Option("Evaluate on the episodes in a file from `auxbench episodes`.", path_kind="existing")
    ] = None
    checkpoint: Annotated[
        str | None,
        Option(
            "Weights to evaluate: a .safetensors file that `auxbench train` wrote in any workspace, or the ID of a "
            "checkpoint in this one. Default: the latest.",
            is_external=lambda _: True,
            predicate=Predicate("a path or an ID", str.strip),
            metavar="PATH|ID",
        ),
    ] = None
    backbone: Annotated[
        tuple[str, ...],
        Option(
            "The file of a custom backbone that the weights were trained with. A checkpoint never runs code itself.",
            predicate=Predicate("a .py file. To select weights, use --checkpoint", is_backbone_file),
            runs_code=is_backbone_file,
            metavar="FILE.py",
        ),
    ] = ()
    trained_on: Annotated[
        str | None,
        Option("Evaluate the weights of this other benchmark of the workspace, and check the overlap.", metavar="NAME"),
    ] = None
    features: Annotated[
        Path | None,
        Option(
            "Score features computed elsewhere: a .npy file with one row per row of index.parquet, or a .npz file with "
            "`features` and their `indices`.",
            path_kind="existing",
        ),
    ] = None
    predictions: Annotated[
        Path | None,
        Option(
            "Score labels computed elsewhere: a Parquet, CSV or JSON Lines table with the columns episode, query and "
            "prediction.",
            path_kind="existing",
        ),
    ] = None
    label: Annotated[
        str | None,
        Option(
            "Name of the features, predictions, module or checkpoint in tables. Default: that of its file or network.",
            predicate=Predicate(
                f"1 to {MAX_LABEL_LENGTH} printable characters",
                lambda label: label.strip() and label.isprintable() and len(label) <= MAX_LABEL_LENGTH,
            ),
            metavar="NAME",
        ),
    ] = None
    training_seed: Annotated[
        int,
        Option(
            "Seed that the external features, predictions or module were trained with. Tables average the seeds of "
            "one --label.",
            range=(0, 2**32 - 1),
        ),
    ] = 0
    save_predictions: Annotated[
        Path | None,
        Option(
            "File to write the prediction for each query to, ending in .parquet, .csv or .jsonl.",
            predicate=Predicate(
                "a path ending in .parquet, .csv or .jsonl", lambda path: path.suffix.lower() in PREDICTION_SUFFIXES
            ),
            path_kind="file",
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.shots:
            raise UsageError("--shots requires at least one value.")
        _ = self.options  # raises for a malformed --option
        if self.replay and (self.hard or self.imbalance):
            raise UsageError("--replay reads fixed episodes, so --hard and --imbalance do not apply. Remove them.")
        if self.has_variable_episodes and (flags := self.format_set_flags(*_FIXED_SAMPLING_OPTIONS)):
            raise UsageError(f"--sampling {self.sampling} samples the size of each episode. Remove {flags}.")
        self._check_external_options()

    def _check_external_options(self) -> None:
        files = self.format_set_flags("features", "predictions")
        if files and (flags := self.format_set_flags("checkpoint", "trained_on", "backbone")):
            raise UsageError(f"{files} replaces the backbone, so {flags} does not apply. Remove one of them.")
        if self.predictions and (flags := self.format_set_flags("method", "option", "text_model")):
            raise UsageError(
                f"--predictions replaces the method, so {flags} does not apply. To name them, use --label."
            )
        if self.predictions and self.label in METHODS.list_names():
            raise UsageError(f"--label {self.label} is the name of a built-in method. Choose another.")
        inputs = [path.resolve() for path in (self.predictions, self.replay) if path]
        if self.save_predictions and self.save_predictions.resolve() in inputs:
            raise UsageError(
                f"--save-predictions {self.save_predictions} would overwrite an input. Choose another path."
            )

    def format_set_flags(self, *names: str) -> str:
        """Lists the flags of those options among `names` that are not at their defaults."""
        set_names = [name for name in names if getattr(self, name) != getattr(EvalConfig, name)]
        return " and ".join(f"--{name.replace('_', '-')}" for name in set_names)

    @property
    def has_variable_episodes(self) -> bool:
        """Whether the numbers of ways and shots are sampled for each episode."""
        return self.sampling != SAMPLINGS[0]

    @property
    def max_ways(self) -> int:
        """The largest number of ways that an episode may have."""
        return MAX_VARIABLE_WAYS if self.has_variable_episodes else self.ways

    @property
    def shot_counts(self) -> tuple[int, ...]:
        """The distinct shot counts to select checkpoints for. Variable episodes prefer those trained with 5 shots."""
        return (max(self.shots),) if self.has_variable_episodes else tuple(dict.fromkeys(self.shots))

    @property
    def options(self) -> dict[str, float]:
        """The `--option` values by name."""
        return parse_method_options(self.option)

    @property
    def uses_own_runs(self) -> bool:
        """Whether it scores the runs that `train` recorded for the evaluated benchmark."""
        return not (self.features or self.predictions or self.checkpoint or self.trained_on)


@dataclass(frozen=True, kw_only=True)
class ImageDatasetConfig(ValidatedConfig):
    """Options of `api.image_dataset`."""

    dataset: DatasetOption = None
    split: Annotated[
        tuple[str, ...],
        Option(
            "Split to read. Train only on train and pool, which omit whatever could leak held-out classes. With all, "
            "there is one item for each row of index.parquet.",
            choices=("train", "pool", "val", "test", ALL_SPLITS),
        ),
    ] = ("train",)
    level: Annotated[int, Option("Pruning level of the pool.", range=LEVEL_RANGE)] = 0
    pseudo_classes: Annotated[
        CountOrAll,
        Option("Number of pool classes per training class, as in `train`, or all.", range=PSEUDO_CLASS_RANGE),
    ] = DEFAULT_PSEUDO_CLASSES

    def __post_init__(self) -> None:
        super().__post_init__()
        if ALL_SPLITS in self.split and len(set(self.split)) > 1:
            raise UsageError(f"split={ALL_SPLITS!r} includes every other split. Pass it alone.")


@dataclass(frozen=True, kw_only=True)
class AnalysisConfig(EpisodeCountConfig, DeviceConfig):
    """Options of `analyse`."""

    level: LevelOption = 0
    shots: ShotsOption = 1
    out: Annotated[
        Path | None, Option("Output directory. Default: the workspace's figures/ directory.", path_kind="directory")
    ] = None

    def get_output_directory(self, workspace: Path) -> Path:
        """Returns `out`, or the `figures` directory under the `workspace` root if `out` is not set."""
        return self.out or workspace / "figures"
