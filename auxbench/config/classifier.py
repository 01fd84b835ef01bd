"""The configs of the commands that create and use a classifier."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, override

from auxbench.config.common import DEFAULT_MAX_SKIPPED, DeviceOption, MaxSkippedOption
from auxbench.config.options import Option, Predicate
from auxbench.config.validation import ValidatedConfig
from auxbench.errors import UsageError
from auxbench.storage.remote_path import PathOrUrl

DEFAULT_FIT_BACKBONE = "accurate"
MAX_TOP_K = 100_000

type ModelOption = Annotated[Path, Option("Model directory that `fit` wrote.", is_positional=True)]
type LabelsOption = Annotated[
    PathOrUrl | None,
    Option("Table of file names and labels (CSV, TSV or JSON Lines). Append #COLUMN to select the label column."),
]


def _require_suffix(*suffixes: str) -> Predicate:
    """Returns a constraint on an output file, which keeps a mistyped path from overwriting a file of another kind."""
    return Predicate(f"a file name that ends in {suffixes[0]}", lambda path: path.suffix.lower() in suffixes)


@dataclass(frozen=True, kw_only=True)
class FitConfig(ValidatedConfig):
    """Options of `fit`."""

    folder: Annotated[
        PathOrUrl | None,
        Option(
            "Labelled images: a directory with one subdirectory per class, or a source in any supported layout.",
            is_positional=True,
        ),
    ] = None
    out: Annotated[Path, Option("Output directory of the model.")] = Path("model")
    labels: LabelsOption = None
    class_name: Annotated[
        tuple[str, ...],
        Option(
            "A class that has a name and no image. The backbone must have a text encoder.",
            predicate=Predicate("a name that is not blank", str.strip),
            metavar="NAME",
        ),
    ] = ()
    add: Annotated[
        bool,
        Option(
            "Add classes or images to the existing model in --out. Its earlier images are not needed. A picture that "
            "the model has under another label moves to the new class."
        ),
    ] = False
    remove: Annotated[
        tuple[str, ...],
        Option("Remove a class, or the image that was read from this path, from the model in --out.", metavar="CLASS"),
    ] = ()
    rename: Annotated[tuple[str, ...], Option("Rename a class of the model in --out.", metavar="OLD=NEW")] = ()
    overwrite: Annotated[
        bool,
        Option(
            "Replace the model in --out even if it has data that the input lacks, let --rename merge classes, or let "
            "--add undo a correction."
        ),
    ] = False
    backbone: Annotated[
        str | None,
        Option(
            "fast, accurate, a Hugging Face model ID, a model directory or a checkpoint file. "
            f"Default: {DEFAULT_FIT_BACKBONE}.",
            metavar="NAME",
        ),
    ] = None
    aux: Annotated[tuple[PathOrUrl, ...], Option("Path or URL of an auxiliary pool of other classes.")] = ()
    unlabelled: Annotated[PathOrUrl | None, Option("Directory of unlabelled images.")] = None
    max_skipped: MaxSkippedOption = DEFAULT_MAX_SKIPPED
    device: DeviceOption = None

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        adds_other_data = self.add and (self.aux or self.unlabelled)
        if not (self.folder or self.labels or self.class_name or self.remove or self.rename or adds_other_data):
            raise UsageError(
                "FOLDER is required. Pass a directory with one subdirectory of images per class, or use --class-name, "
                "--remove or --rename."
            )

    @property
    def is_edit(self) -> bool:
        """Whether the model in `out` is changed, instead of being replaced."""
        return bool(self.add or self.remove or self.rename)


@dataclass(frozen=True, kw_only=True)
class PredictConfig(ValidatedConfig):
    """Options of `predict`."""

    model: ModelOption
    paths: Annotated[
        tuple[PathOrUrl, ...],
        Option("Image files, or directories, archives or data sets of images.", metavar="PATH...", is_positional=True),
    ]
    top_k: Annotated[int, Option("Number of classes to list for each image.", range=(1, MAX_TOP_K))] = 1
    device: DeviceOption = None


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(ValidatedConfig):
    """Options of `score`."""

    model: ModelOption
    directory: Annotated[PathOrUrl, Option("Labelled images, in any layout that `fit` reads.", is_positional=True)]
    labels: LabelsOption = None
    out: Annotated[
        Path | None,
        Option(
            "HTML page of confusions and mistakes to write. Default: none.",
            predicate=_require_suffix(".html", ".htm"),
            path_kind="file",
        ),
    ] = None
    device: DeviceOption = None


@dataclass(frozen=True, kw_only=True)
class ExportConfig(ValidatedConfig):
    """Options of `export`."""

    model: ModelOption
    out: Annotated[Path, Option("ONNX file to write.", predicate=_require_suffix(".onnx"), path_kind="file")] = Path(
        "model.onnx"
    )
