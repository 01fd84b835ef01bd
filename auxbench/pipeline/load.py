"""Expands a pipeline into experiments, one per variant and combination of swept values, and validates them all."""

import copy
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from auxbench.config.benchmark import BuildLevelsConfig, ShardConfig
from auxbench.config.evaluation import EvalConfig
from auxbench.config.parsing import parse_config
from auxbench.config.training import TrainConfig
from auxbench.config.tuning import SearchConfig
from auxbench.episodes.protocols import load_protocol
from auxbench.errors import UsageError
from auxbench.pipeline.keys import (
    TRAINING_GRID_KEYS,
    MethodOptionSweep,
    PipelineKeys,
    Sweep,
    Table,
    parse_overrides,
    read_pipeline_file,
)
from auxbench.runtime.registry import METHODS
from auxbench.storage.remote_path import PathOrUrl

MAX_EXPERIMENTS = 500
MAX_TRAINING_RUNS = 500  # per experiment
DATA_STEPS = ("build-levels", "shard")


@dataclass(frozen=True)
class DataConfig:
    """The configs that build one benchmark.

    Attributes:
        levels: The options of `build-levels`.
        shard: The options of `shard`, which include those of `neighbours`.
    """

    levels: BuildLevelsConfig
    shard: ShardConfig

    @property
    def name(self) -> str:
        """The name that the benchmark is stored under."""
        return self.levels.name or self.levels.dataset


@dataclass(frozen=True)
class Experiment:
    """The training runs and the evaluation that produce one results table.

    Attributes:
        variant: The title of the variant, or of the pipeline for its main experiment. It may be empty.
        swept: This experiment's value of each swept key.
        data: The benchmark to build.
        trainings: One config per combination of level, method and shot count; none if `evaluation` scores other work.
        evaluation: The options of `eval`.
        search: The options of `[tune]`, if the evaluation is tuned.
    """

    variant: str
    swept: Table
    data: DataConfig
    trainings: list[TrainConfig]
    evaluation: EvalConfig
    search: SearchConfig | None = None

    def format_title(self, with_seed: bool = True) -> str:
        """Returns the variant's title and the swept values, omitting `train.seed` unless `with_seed` is true."""
        values = [f"{key} = {value}" for key, value in self.swept.items() if with_seed or key.lower() != "train.seed"]
        return ", ".join(filter(None, [self.variant, *values]))


@dataclass(frozen=True)
class Pipeline:
    """A validated pipeline.

    Attributes:
        note: Text to print below the results.
        is_synthetic: Whether generated images replace the benchmark's images and the pool (the `drawn` key).
        experiments: The main experiments, followed by those of each variant.
    """

    note: str
    is_synthetic: bool
    experiments: list[Experiment]


def load_pipeline(source: str, changes: Sequence[str], workspace: Path) -> Pipeline:
    """Reads a pipeline, applies overrides, and expands its variants and sweeps.

    Args:
        source: The path of a TOML file, or the name of a packaged pipeline.
        changes: `KEY=VALUE` overrides from `--set`. Their paths are relative to the current directory.
        workspace: The workspace directory. Paths in the file are relative to it.

    Returns:
        The pipeline, with every config validated.

    Raises:
        UsageError: If a key or value is invalid, or two experiments build one benchmark differently.
    """
    table, overrides = read_pipeline_file(source), parse_overrides(changes)
    variants = overrides.pop("variant", table.pop("variant", []))
    if not isinstance(variants, list) or not all(isinstance(variant, dict) for variant in variants):
        raise UsageError("In the pipeline, `variant` must be an array of tables. Write each one under [[variant]].")
    main_keys = PipelineKeys()
    main_keys.apply_table(table, workspace)
    main_keys.apply_table(overrides, Path.cwd(), is_trusted=True)
    experiments = list(_expand_sweeps(main_keys))
    for number, variant in enumerate(variants, 1):
        variant_keys = copy.deepcopy(main_keys)
        variant_keys.apply_table({"title": f"Variant {number}"} | variant, workspace)
        experiments += _expand_sweeps(variant_keys, len(experiments))
    _check_benchmark_names(experiments)
    _check_prediction_files(experiments)
    return Pipeline(str(main_keys.metadata["note"]), main_keys.metadata["drawn"] is True, experiments)


def _expand_sweeps(keys: PipelineKeys, previous_count: int = 0) -> Iterator[Experiment]:
    """Yields one experiment per combination of swept values. `previous_count` counts towards `MAX_EXPERIMENTS`."""
    sweeps = _list_sweeps(keys, keys.steps)
    if previous_count + math.prod(len(sweep.values) for sweep in sweeps) > MAX_EXPERIMENTS:
        raise UsageError(f"The pipeline has over {MAX_EXPERIMENTS} experiments. Sweep fewer values.")
    for values in product(*(sweep.values for sweep in sweeps)):
        yield _build_experiment(keys, dict(zip(sweeps, values, strict=True)))


def _list_sweeps(keys: PipelineKeys, steps: Iterable[str]) -> list[Sweep]:
    values = (value for step in steps for value in keys.steps[step].values())
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(item for item in items if isinstance(item, Sweep)))


def _substitute_sweeps(value: object, sweep_values: dict[Sweep, object]) -> object:
    if isinstance(value, list):
        return [_substitute_sweeps(item, sweep_values) for item in value]
    if isinstance(value, MethodOptionSweep):
        return f"{value.name}={sweep_values[value]}"
    return sweep_values[value] if isinstance(value, Sweep) else value


def _build_experiment(keys: PipelineKeys, sweep_values: dict[Sweep, object]) -> Experiment:
    steps = {
        step: {key: _substitute_sweeps(value, sweep_values) for key, value in table.items()}
        for step, table in keys.steps.items()
    }
    data = _build_data_config(steps, {sweep.key: sweep_values[sweep] for sweep in _list_sweeps(keys, DATA_STEPS)})
    trainings = _build_train_configs(steps["train"] | {"dataset": data.name})
    evaluation = parse_config(EvalConfig, steps["eval"] | {"dataset": data.name}, "eval")
    if not evaluation.uses_own_runs:
        trainings = []
    load_protocol(evaluation.setting).check_options(evaluation)
    _check_method_labels([training.method_name for training in trainings] + list(evaluation.method))
    levels = evaluation.level or tuple(dict.fromkeys(training.level for training in trainings))
    swept = {sweep.key: str(value) if isinstance(value, PathOrUrl) else value for sweep, value in sweep_values.items()}
    search = parse_config(SearchConfig, steps["tune"], "tune") if steps["tune"] else None
    return Experiment(str(keys.metadata["title"]), swept, data, trainings, replace(evaluation, level=levels), search)


def _build_data_config(steps: dict[str, Table], swept: Table) -> DataConfig:
    levels = parse_config(BuildLevelsConfig, steps["build-levels"], "build-levels")
    levels.check_class_source()
    levels = _append_sweeps_to_name(levels, swept)
    sources = {key: value for key in ("images", "aux") if (value := getattr(levels, key))}
    shard_table = sources | steps["shard"] | {"dataset": levels.name or levels.dataset}
    if shard_table.get("similarity", "numberbatch") != "numberbatch":
        shard_table.pop("vectors", None)  # it applies only to the experiments that use numberbatch
    return DataConfig(levels, parse_config(ShardConfig, shard_table, "shard"))


def _append_sweeps_to_name(levels: BuildLevelsConfig, swept: Table) -> BuildLevelsConfig:
    """Gives each combination of `swept` values its own benchmark name, such as `fc100-max-prune-0.05`."""
    suffixes = []
    for dotted_key, value in swept.items():
        key = dotted_key.rpartition(".")[2]
        if key != "dataset" or levels.name:  # without `name`, the benchmark is already named after its data set
            suffixes.append(f"{key}-{value.name if isinstance(value, PathOrUrl) else value}")
    if not suffixes:
        return levels
    return replace(levels, name=re.sub(r"[^\w.]+", "-", "-".join([levels.name or levels.dataset, *suffixes])))


def _build_train_configs(table: Table) -> list[TrainConfig]:
    grid_keys = [key for key in TRAINING_GRID_KEYS if key in table]
    if math.prod(len(table[key]) for key in grid_keys) > MAX_TRAINING_RUNS:
        raise UsageError(
            f"[train] defines over {MAX_TRAINING_RUNS} training runs. List fewer levels, methods or shot counts."
        )
    return [
        parse_config(TrainConfig, table | dict(zip(grid_keys, values, strict=True)), "train")
        for values in product(*(table[key] for key in grid_keys))
    ]


def _check_method_labels(methods: list[str]) -> None:
    method_by_label: dict[str, str] = {}
    for method in methods:
        label = METHODS.get_label(method)
        if (first_method := method_by_label.setdefault(label, method)) != method:
            raise UsageError(
                f"Methods {first_method} and {method} would both be labelled {label} in the results. "
                "Rename one of the files."
            )


def _check_prediction_files(experiments: list[Experiment]) -> None:
    counts = Counter(experiment.evaluation.save_predictions for experiment in experiments)
    for path, count in counts.items():
        if path and count > 1:
            raise UsageError(
                f"{count} experiments would overwrite save-predictions = {path}. "
                "Give each [[variant]] its own file, or run one experiment at a time."
            )


def _check_benchmark_names(experiments: list[Experiment]) -> None:
    data_by_name: dict[str, DataConfig] = {}
    for experiment in experiments:
        if data_by_name.setdefault(experiment.data.name, experiment.data) != experiment.data:
            raise UsageError(
                f"Experiment {experiment.format_title()!r} builds the benchmark {experiment.data.name} with different "
                "options than an earlier experiment. Set a distinct `name` for it."
            )
