"""Typed recipes, and their construction from the TOML presets.

A preset has a table for each stage. It may name another preset as `extends`, and override any key under
`by_method.<label>`, `by_backbone.<name>` or `by_dataset.<name>`; `by_backbone.external` covers files and timm. A
schedule's length is `steps`, `epochs`, or `steps_at_32px`, which is reduced for larger images so that the run takes
about the same time.
"""

import tomllib
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from auxbench.config.common import DEFAULT_WAYS, WAY_RANGE, is_external_network
from auxbench.config.training import BACKBONE_OVERRIDES, TrainConfig
from auxbench.datasets.specs import get_dataset_spec
from auxbench.episodes.protocols import get_default_unlabelled_count
from auxbench.errors import UsageError
from auxbench.model.nn.transforms import DEFAULT_AUGMENTATION, Augmentation
from auxbench.model.training.fields import (
    OMIT_DEFAULT,
    Fraction,
    Table,
    list_keys,
    make_unknown_key_error,
    parse_fields,
    serialize_fields,
)
from auxbench.model.training.overrides import LENGTH_KEYS, expand_muon, merge_tables, override_schedule
from auxbench.model.training.regularization import DEFAULT_REGULARIZATION, Regularization
from auxbench.model.training.schedules import Schedule, StepDecaySchedule
from auxbench.runtime.registry import BACKBONES, METHODS, PRESETS

REFERENCE_IMAGE_SIZE = 32
MAX_EPISODE_COUNT = 100_000  # of a step or a validation, whose episodes are sampled at once

type WayCount = Annotated[int, Field(ge=WAY_RANGE[0], le=WAY_RANGE[1])]
type EpisodeCount = Annotated[int, Field(ge=1, le=MAX_EPISODE_COUNT)]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The hyperparameters of one stage."""

    schedule: Schedule

    def to_json(self) -> Table:
        """Returns the recipe as checkpoints store it."""
        return serialize_fields(self)


@dataclass(frozen=True, kw_only=True)
class BackboneRecipe(Recipe):
    """Training a backbone on labelled images.

    Attributes:
        width: The multiplier of the backbone's channel counts.
        batch_size: Images per step.
        label_smoothing: The label smoothing of the cross-entropy.
        train_fraction: The training classes are repeated to fill about this fraction of an epoch.
        downscaled_fraction: This first fraction of the steps uses downscaled images.
        augmentation: The random changes to each image.
        regularization: The rates of dropout and DropBlock.
    """

    width: Annotated[float, Field(gt=0, le=16)]
    batch_size: Annotated[int, Field(ge=2)]  # batch norm needs two images
    label_smoothing: Fraction = 0.0
    train_fraction: Fraction = 0.0
    downscaled_fraction: Fraction = 0.0
    augmentation: Augmentation = field(default=DEFAULT_AUGMENTATION, metadata=OMIT_DEFAULT)
    regularization: Regularization = field(default=DEFAULT_REGULARIZATION, metadata=OMIT_DEFAULT)


@dataclass(frozen=True, kw_only=True)
class MethodRecipe(Recipe):
    """Training a method on frozen features, with `batch_size` episodes per step, of `ways` with `queries` each."""

    batch_size: EpisodeCount
    queries: PositiveInt
    validation_episodes: EpisodeCount
    ways: WayCount = field(default=DEFAULT_WAYS, metadata=OMIT_DEFAULT)
    regularization: Regularization = field(default=DEFAULT_REGULARIZATION, metadata=OMIT_DEFAULT)


@dataclass(frozen=True, kw_only=True)
class _FitTable:
    queries: PositiveInt
    validation_episodes: Annotated[int, Field(ge=2, le=MAX_EPISODE_COUNT)]


@dataclass(frozen=True, kw_only=True)
class MetaRecipe(Recipe):
    """Meta-training, with one episode per step.

    Attributes:
        shots: Support images per way.
        queries: Queries per way. The base classes together have as many as all the ways.
        uses_unlabelled: Whether episodes have an unlabelled set.
        unlabelled: Unlabelled images per way, with as many again for the base classes. If 0, the queries serve.
        validation_episodes: The number of validation episodes.
        ways: Novel classes per training episode.
        augmentation: The random changes to each training image.
    """

    shots: PositiveInt
    queries: PositiveInt
    uses_unlabelled: bool
    unlabelled: NonNegativeInt
    validation_episodes: EpisodeCount
    ways: WayCount = field(default=DEFAULT_WAYS, metadata=OMIT_DEFAULT)
    augmentation: Augmentation = field(default=DEFAULT_AUGMENTATION, metadata=OMIT_DEFAULT)


class Preset:
    """The recipes that `config` selects for images of `image_size` from `dataset`.

    `backbone_stage`, the method's first stage, selects the default backbone.

    Attributes:
        backbone_name: The value of `--backbone`, with the default resolved.
        applied_options: For each table that a recipe was built from, the options of `config` that can override it.
    """

    def __init__(self, config: TrainConfig, dataset: str, image_size: int, backbone_stage: str = "backbone") -> None:
        self._config, self._image_size = config, image_size
        table = _read_preset(config.preset)
        method_table = table.get("by_method", {}).get(METHODS.get_label(config.method_name), {})
        stage_backbone = table.get(f"default_{backbone_stage.replace('-', '_')}_backbone")
        if backbone_stage == "meta-training":
            stage_backbone = stage_backbone or get_dataset_spec(dataset).incremental_backbone
        self.backbone_name: str = (
            config.backbone or method_table.get("default_backbone") or stage_backbone or table["default_backbone"]
        )
        table = merge_tables(table, method_table)
        backbone_key = "external" if is_external_network(self.backbone_name) else self.backbone_name
        for section, key in (("by_backbone", backbone_key), ("by_dataset", dataset)):
            table = merge_tables(table, table.get(section, {}).get(key, {}))
        stage_tables = {name: value for name, value in table.items() if isinstance(value, dict)}
        self._tables = {name: value for name, value in stage_tables.items() if not name.startswith("by_")}
        self._tables.setdefault("pretraining", table["backbone"])
        self._overrides = config.recipe_tables
        for name, value in self._overrides.items():
            if name not in self._tables:
                nested_keys = (
                    list_keys(BackboneRecipe, "backbone") if name == "schedule" or not isinstance(value, dict) else []
                )
                key = f"{name}.{next(iter(value))}" if name == "schedule" and isinstance(value, dict) else name
                raise make_unknown_key_error(key, nested_keys or list(self._tables))
            _check_table(value, name)
        self.applied_options: dict[str, set[str]] = {}

    def build_recipe[R: Recipe](
        self, recipe_class: type[R], name: str, *, trains_backbone: bool, image_count: int = 0, **computed: Any
    ) -> R:
        """Returns the recipe in the table `name`, overridden by `--recipe` and then by the flags.

        Args:
            recipe_class: The dataclass whose fields are the table's keys.
            name: The table.
            trains_backbone: Whether `--steps` and its companions apply, rather than `--method-steps` and its own.
            image_count: The number of images in an epoch, if the stage has epochs.
            **computed: The values of the fields that the table does not set.

        Raises:
            UsageError: A key is unknown or its value is invalid.
        """
        if name not in self._tables:
            raise UsageError(f"--preset {self._config.preset} has no [{name}] table. Use another preset.")
        flags = self._collect_flags(recipe_class, name, trains_backbone)
        table, overrides = dict(self._tables[name]), dict(self._overrides.get(name, {}))
        if "width" in table and is_external_network(self.backbone_name):
            table["width"] = 1.0  # a preset's widths are chosen for the built-in networks
        if fixed_keys := sorted(computed.keys() & overrides.keys()):
            raise UsageError(f"Recipe key {name}.{fixed_keys[0]} follows from the other options. Remove it.")
        prefix = f"{name}.schedule"
        schedule = override_schedule(table.pop("schedule"), _check_table(overrides.pop("schedule", {}), prefix), prefix)
        schedule = expand_muon(override_schedule(expand_muon(schedule), flags.pop("schedule"), prefix))
        lengths = {key: schedule.pop(key) for key in LENGTH_KEYS if key in schedule}
        table = merge_tables(table, overrides) | flags | computed
        if recipe_class is MetaRecipe:
            table.pop("has_separate_unlabelled_set", None)
        placeholder = {"steps": 1, "log_count": 1, "learning_rate": 1.0}
        recipe = parse_fields(recipe_class, table | {"schedule": placeholder}, name)
        changes: Table = {}
        steps_per_epoch = 0
        if image_count:
            changes["batch_size"] = min(table["batch_size"], image_count)
            steps_per_epoch = image_count // changes["batch_size"]
        schedule["steps"] = self._count_steps(lengths, steps_per_epoch, prefix)
        schedule_class = StepDecaySchedule if schedule.keys() & {"decay_count", "decay_factor"} else Schedule
        return replace(recipe, schedule=parse_fields(schedule_class, schedule, prefix), **changes)

    def build_backbone_recipe(self, image_count: int) -> BackboneRecipe:
        """Returns the recipe of the `backbone` stage for `image_count` training images."""
        recipe = self.build_recipe(BackboneRecipe, "backbone", trains_backbone=True, image_count=image_count)
        self.applied_options["backbone"].add("objective")
        return recipe

    def build_pretraining_recipe(self, image_count: int) -> BackboneRecipe:
        """Returns the recipe of the `pretraining` stage for `image_count` images; by default that of `backbone`."""
        if "train_fraction" in self._overrides.get("pretraining", {}):
            raise UsageError("Recipe key pretraining.train_fraction does not apply without a pool. Remove it.")
        return self.build_recipe(BackboneRecipe, "pretraining", trains_backbone=True, image_count=image_count)

    def build_episodic_recipe(self) -> MethodRecipe:
        """Returns the recipe of the `episodic` stage."""
        recipe = self.build_recipe(MethodRecipe, "episodic", trains_backbone=False)
        if recipe.schedule.head_learning_rate:
            raise UsageError("Recipe key episodic.schedule.head_learning_rate does not apply. Set learning_rate.")
        return recipe

    def build_fit_recipe(self) -> MethodRecipe:
        """Returns the recipe of the `validation-fit` stage, which takes no optimizer step."""
        name = "validation_fit"
        self.applied_options[name] = set()
        table = parse_fields(_FitTable, self._tables[name] | self._overrides.get(name, {}), name)
        return MethodRecipe(schedule=Schedule(steps=0, log_count=0, learning_rate=0), batch_size=0, **vars(table))

    def build_meta_recipe(self, uses_unlabelled: bool) -> MetaRecipe:
        """Returns the recipe of the `meta-training` stage, with unlabelled images if `uses_unlabelled`."""
        name, shots = "meta_training", self._config.shots
        table = self._tables[name] | self._overrides.get(name, {})
        has_separate_set = uses_unlabelled and table.get("has_separate_unlabelled_set")
        return self.build_recipe(
            MetaRecipe,
            name,
            trains_backbone=False,
            shots=shots,
            uses_unlabelled=uses_unlabelled,
            unlabelled=get_default_unlabelled_count(shots) if has_separate_set else 0,
        )

    def _collect_flags(self, recipe_class: type[Recipe], name: str, trains_backbone: bool) -> Table:
        """Returns the flags that apply to the table `name`, as overrides of that table."""
        options = ["steps", *BACKBONE_OVERRIDES] if trains_backbone else ["method_steps", "method_learning_rate"]
        recipe_keys = {item.name for item in fields(recipe_class)}
        schedule_keys = {item.name for item in fields(Schedule)}
        flags: Table = {"schedule": {}}
        self.applied_options[name] = set()
        for option in (*options, "ways"):
            if (key := option.removeprefix("method_")) in recipe_keys | schedule_keys:
                self.applied_options[name].add(option)
                if (value := getattr(self._config, option)) is not None:
                    (flags if key in recipe_keys else flags["schedule"])[key] = value
        return flags

    def _count_steps(self, lengths: Table, steps_per_epoch: int, prefix: str) -> int:
        [(key, length)] = lengths.items()
        if type(length) is not int or not 0 < length <= 10**9:
            raise UsageError(f"Recipe key {prefix}.{key} must be an integer from 1 to 1,000,000,000, not {length!r}.")
        if key == "epochs" and not steps_per_epoch:
            raise UsageError(f"Recipe key {prefix}.epochs does not apply to training on episodes. Set {prefix}.steps.")
        if key != "steps_at_32px":
            return length * steps_per_epoch if key == "epochs" else length
        size: float = self._image_size
        if self.backbone_name in BACKBONES.list_names():
            size /= BACKBONES.load(self.backbone_name).get_input_stride(self._image_size)
        return max(1, round(length * min(1, (REFERENCE_IMAGE_SIZE / size) ** 2)))


def _check_table(value: object, key: str) -> Table:
    if not isinstance(value, dict):
        raise UsageError(f"Recipe key {key} must be a table, not {value!r}. Write its keys under [{key}].")
    return value


@cache
def _read_preset(name: str) -> Table:
    table = tomllib.loads(PRESETS.get_path(name).read_text("utf-8"))
    return merge_tables(_read_preset(table["extends"]), table) if "extends" in table else table
