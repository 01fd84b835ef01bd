"""Defaults and options that several commands share."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from auxbench.config.options import Option, Predicate
from auxbench.config.validation import ValidatedConfig
from auxbench.errors import UsageError
from auxbench.runtime.registry import BACKBONES, METHODS
from auxbench.storage.remote_path import PathOrUrl

LEVELS = (0, 1, 2, 3)
DEFAULT_WAYS = 5
DEFAULT_PSEUDO_CLASSES = 3
DEFAULT_PSEUDO_SHOTS = 15
MAX_NEIGHBOURS = 8  # number of nearest usable pool classes that the shards store for each class
DEFAULT_MAX_SKIPPED = 0.05
BASELINE_METHOD = "support-only"
DEFAULT_METHOD = "masking"
TIMM_PREFIX = "timm:"

LEVEL_RANGE = (LEVELS[0], LEVELS[-1])
WAY_RANGE = (2, 1000)
IMAGE_COUNT_RANGE = (1, 1000)  # per class of an episode
PSEUDO_CLASS_RANGE = (1, MAX_NEIGHBOURS)
_METHOD_OPTION_PATTERN = r"\s*([\w-]+)\s*=\s*([+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)\s*"
MAX_OPTION_VALUE = 999_999


def is_backbone_file(backbone: str) -> bool:
    """Returns whether `backbone` is a user's `file.py` or `file.py:Name`, so that loading it runs code."""
    return bool(re.fullmatch(r"(?s).*\.py(:\w+)?", backbone))


def is_external_network(backbone: str) -> bool:
    """Returns whether `backbone` is an untrained network from a user's file or from timm."""
    return is_backbone_file(backbone) or backbone.startswith(TIMM_PREFIX)


def is_pretrained(backbone: str) -> bool:
    """Returns whether `backbone` is a Hugging Face model ID or a path to weights, rather than a network to train."""
    if is_external_network(backbone):
        return False
    return bool(re.search(r"[/\\.]", backbone)) or (backbone not in BACKBONES.list_names() and Path(backbone).is_dir())


def parse_method_option(assignment: str) -> tuple[str, float]:
    """Returns the name and value of the `--option` `assignment`. The name is lowercased, with `-` in place of `_`."""
    match = re.fullmatch(_METHOD_OPTION_PATTERN, assignment.lower())
    if not match or abs(float(match[2])) > MAX_OPTION_VALUE:
        raise UsageError(f"--option must be NAME=NUMBER, with NUMBER from -999,999 to 999,999, not {assignment!r}.")
    return match[1].replace("_", "-"), float(match[2])


def parse_method_options(assignments: Iterable[str]) -> dict[str, float]:
    """Returns the values of the `--option` `assignments` by name. Raises `UsageError` if a name is repeated."""
    options: dict[str, float] = {}
    for name, value in map(parse_method_option, assignments):
        if name in options:
            raise UsageError(
                f"--option {name} is repeated, with the values {options[name]:g} and {value:g}. Pass it once, or "
                "sweep it in a pipeline."
            )
        options[name] = value
    return options


def make_method_option(purpose: str, default: str) -> Option:
    """Returns the `--method` option of a command whose verb is `purpose`. `default` describes its default."""
    names = ", ".join(METHODS.list_names())
    return Option(
        f"Method to {purpose}: {names}, or a custom file.py or module. Default: {default}.",
        registry=METHODS,
        is_external=METHODS.is_external,
        runs_code=METHODS.is_external,
        metavar="NAME",
    )


def make_backbone_option(description: str) -> Option:
    """Returns the `--backbone` option of a command, whose help is `description`."""
    return Option(
        description,
        registry=BACKBONES,
        is_external=lambda name: is_external_network(name) or is_pretrained(name),
        runs_code=is_backbone_file,
        metavar="NAME",
    )


# Options that several configs share.
type DatasetOption = Annotated[
    str | None, Option("Benchmark name. Default: the most recently built one.", metavar="NAME")
]
type ImagesOption = Annotated[
    PathOrUrl | None, Option("Path or URL of the benchmark's images. Saved in the workspace for later commands.")
]
type AuxOption = Annotated[
    tuple[PathOrUrl, ...],
    Option("Path or URL of an auxiliary pool. Several pools are merged. Saved in the workspace for later commands."),
]
type DeviceOption = Annotated[
    str | None,
    Option(
        "Compute device: cpu, cuda or cuda:N. Default: cuda if it is available.",
        predicate=Predicate("cpu, cuda or cuda:N", lambda device: re.fullmatch(r"cpu|cuda(:[1-9]?\d)?", device)),
    ),
]
type MaxSkippedOption = Annotated[
    float, Option("Fail if more than this fraction of the images is unreadable.", range=(0, 1))
]
type LevelOption = Annotated[int, Option("Pruning level.", range=LEVEL_RANGE)]
type ShotsOption = Annotated[int, Option("Number of support images per class.", range=IMAGE_COUNT_RANGE)]
type PseudoShotsOption = Annotated[
    int, Option("Number of pseudo shots (pool images) per class of an episode.", range=IMAGE_COUNT_RANGE)
]


@dataclass(frozen=True, kw_only=True)
class SeededConfig(ValidatedConfig):
    """Options of the commands that sample from a benchmark."""

    dataset: DatasetOption = None
    seed: Annotated[int, Option("Random seed.", range=(0, 2**32 - 1))] = 0


@dataclass(frozen=True, kw_only=True)
class DeviceConfig(SeededConfig):
    """Options of the commands that run a network on a benchmark."""

    device: DeviceOption = None
