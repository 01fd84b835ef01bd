"""The config of `train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from auxbench.config.common import (
    BASELINE_METHOD,
    DEFAULT_METHOD,
    DEFAULT_PSEUDO_CLASSES,
    DEFAULT_PSEUDO_SHOTS,
    IMAGE_COUNT_RANGE,
    PSEUDO_CLASS_RANGE,
    WAY_RANGE,
    DeviceConfig,
    LevelOption,
    PseudoShotsOption,
    make_backbone_option,
    make_method_option,
    parse_method_options,
)
from auxbench.config.options import CountOrAll, Option, Predicate, get_option_fields
from auxbench.config.recipe import format_recipe, is_recipe_file, read_recipe
from auxbench.runtime.registry import BACKBONES, OBJECTIVES, PRESETS, SIMILARITIES

DEFAULT_OBJECTIVE = "cross-entropy"
OPTIMIZERS = ("sgd", "adam", "adamw", "muon")
# The options that override a preset, by the stage that they apply to. They are stored only if they are set.
BACKBONE_OVERRIDES = ("learning_rate", "batch_size", "weight_decay", "optimizer", "objective")
METHOD_OVERRIDES = ("method_learning_rate", "ways", "option", "kernel")
_UNRECORDED_OPTIONS = ("tensorboard",)
_LEARNING_RATE = Predicate("above 0 and at most 1,000", lambda rate: 0 < rate <= 1000)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DeviceConfig):
    """Options of `train`."""

    method: Annotated[
        str | None, make_method_option("train", f"{DEFAULT_METHOD}, or {BASELINE_METHOD} with --no-aux")
    ] = None
    level: LevelOption = 0
    shots: Annotated[
        int, Option("Number of support images per class in training episodes.", range=(0, IMAGE_COUNT_RANGE[1]))
    ] = 1
    backbone: Annotated[
        str | None,
        make_backbone_option(
            f"Network to train ({', '.join(BACKBONES.list_names())}, timm:NAME or a custom file.py), or a pretrained "
            "Hugging Face model ID, model directory or checkpoint file. Default: the preset's."
        ),
    ] = None
    objective: Annotated[
        str | None,
        Option(
            f"Loss that trains the backbone: {', '.join(OBJECTIVES.list_names())}, or a custom file.py or module. "
            f"Default: {DEFAULT_OBJECTIVE}.",
            registry=OBJECTIVES,
            is_external=OBJECTIVES.is_external,
            runs_code=OBJECTIVES.is_external,
            metavar="NAME",
        ),
    ] = None
    patch_tokens: Annotated[
        bool,
        Option("Use a Hugging Face backbone's patch tokens as spatial feature maps, instead of its pooled vector."),
    ] = False
    text_model: Annotated[
        str | None,
        Option(
            "Hugging Face model ID or directory that embeds class names for the `text` input. Default: the backbone's "
            "text tower, else sentence-transformers/all-MiniLM-L6-v2. For --kernel text, the default is "
            "sentence-transformers/all-mpnet-base-v2.",
            is_external=lambda _: True,
            metavar="NAME",
        ),
    ] = None
    kernel: Annotated[
        tuple[str, ...],
        Option(
            "Class similarity that gp-prior regresses on. Several are summed. Default: the benchmark's --similarity.",
            choices=SIMILARITIES.list_names(),
        ),
    ] = ()
    preset: Annotated[
        str,
        Option(
            "Set of training hyperparameters. On a CPU, smoke takes about 1 minute, quick 20 to 60 minutes, and long "
            "2 hours on two cores.",
            choices=PRESETS.list_names(),
        ),
    ] = "paper"
    no_aux: Annotated[bool, Option("Train only the backbone, on the training classes without auxiliary data.")] = False
    no_helper: Annotated[bool, Option("Exclude helper classes from the training episodes.")] = False
    no_fake_unlabelled: Annotated[bool, Option("Meta-train s2i like meta-inc, without unlabelled images.")] = False
    pseudo_classes: Annotated[
        CountOrAll,
        Option(
            "Number of pool classes that supply each class's pseudo shots. With all, the backbone trains on every "
            "pool class that the level allows.",
            range=PSEUDO_CLASS_RANGE,
            metavar="N|all",
        ),
    ] = DEFAULT_PSEUDO_CLASSES
    pseudo_shots: PseudoShotsOption = DEFAULT_PSEUDO_SHOTS
    steps: Annotated[
        int | None, Option("Number of backbone training steps. Default: the preset's.", range=(1, 10**9))
    ] = None
    method_steps: Annotated[
        int | None, Option("Number of method training steps. Default: the preset's.", range=(1, 10**7))
    ] = None
    learning_rate: Annotated[
        float | None,
        Option(
            "Peak learning rate of the stage that trains the backbone. Default: the preset's.", predicate=_LEARNING_RATE
        ),
    ] = None
    batch_size: Annotated[
        int | None,
        Option(
            "Images, or episodes, per step of the stage that trains the backbone. Default: the preset's.",
            range=(1, 2**16),
        ),
    ] = None
    weight_decay: Annotated[
        float | None,
        Option("Weight decay of the stage that trains the backbone. Default: the preset's.", range=(0, 10)),
    ] = None
    optimizer: Annotated[
        str | None,
        Option("Optimizer of the stage that trains the backbone. Default: the preset's.", choices=OPTIMIZERS),
    ] = None
    method_learning_rate: Annotated[
        float | None,
        Option(
            "Peak learning rate of the stage that follows the backbone's and trains the method. Default: the preset's.",
            predicate=_LEARNING_RATE,
        ),
    ] = None
    ways: Annotated[
        int | None, Option("Number of classes per training episode. Default: the preset's.", range=WAY_RANGE)
    ] = None
    option: Annotated[
        tuple[str, ...],
        Option("A method hyperparameter to train with. It becomes the default of `eval`.", metavar="NAME=NUMBER"),
    ] = ()
    recipe: Annotated[
        str | None,
        Option(
            "TOML file, or comma-separated KEY=VALUE assignments, that overrides any key of the preset for any stage.",
            is_external=is_recipe_file,
            metavar="FILE.toml",
        ),
    ] = None
    tensorboard: Annotated[
        Path | None, Option("Directory to write TensorBoard logs to. Default: no logs.", path_kind="directory")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.options  # raises for a malformed --option
        object.__setattr__(self, "option", tuple(sorted(self.option)))
        object.__setattr__(self, "kernel", tuple(sorted(set(self.kernel))))
        if self.objective in ("", DEFAULT_OBJECTIVE):
            object.__setattr__(self, "objective", None)
        if self.recipe is not None:  # the content replaces the path, since the file may change
            object.__setattr__(self, "recipe", format_recipe(read_recipe(self.recipe)) or None)

    @property
    def options(self) -> dict[str, float]:
        """The `--option` values by name."""
        return parse_method_options(self.option)

    @property
    def recipe_tables(self) -> dict[str, Any]:
        """The content of `--recipe`."""
        return read_recipe(self.recipe) if self.recipe else {}

    @property
    def method_name(self) -> str:
        """The method to train, with the default resolved."""
        return self.method or (BASELINE_METHOD if self.no_aux else DEFAULT_METHOD)

    @property
    def episode_pseudo_class_count(self) -> int:
        """Number of pool classes that supply a class's pseudo shots. `all` affects only backbone training."""
        return DEFAULT_PSEUDO_CLASSES if self.pseudo_classes == "all" else self.pseudo_classes

    def to_json(self) -> dict[str, Any]:
        """Returns the options as histories and results store them. Overrides of the preset appear only if set."""
        overrides = (*BACKBONE_OVERRIDES, *METHOD_OVERRIDES, "recipe", "patch_tokens", "text_model")
        return {
            name: list(value) if field.is_repeatable else value
            for name, field in get_option_fields(type(self)).items()
            if (value := getattr(self, name)) != field.default or name not in overrides
            if name not in _UNRECORDED_OPTIONS
        }

    def to_flags(self) -> list[object]:
        """Returns the command-line arguments that reproduce this training, except `--dataset` and `--device`."""
        arguments: list[object] = []
        for name, field in get_option_fields(type(self)).items():
            value = getattr(self, name)
            if value != field.default and name not in ("dataset", "device", *_UNRECORDED_OPTIONS):
                for item in value if field.is_repeatable else [value]:
                    arguments += [field.flag] if item is True else [field.flag, item]
        return arguments
