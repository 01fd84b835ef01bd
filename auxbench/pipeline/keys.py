"""Reads a pipeline's TOML and `--set` overrides, and assigns each key to the steps that declare that option."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from auxbench.config.benchmark import BuildLevelsConfig, NeighboursConfig, ShardConfig
from auxbench.config.common import parse_method_option
from auxbench.config.evaluation import EvalConfig
from auxbench.config.options import OptionField, get_option_fields
from auxbench.config.recipe import format_recipe
from auxbench.config.training import TrainConfig
from auxbench.config.tuning import SearchConfig
from auxbench.errors import AuxbenchError, UsageError, format_truncated_list, make_unknown_name_error
from auxbench.storage.files import wrap_read_errors
from auxbench.storage.remote_path import PathOrUrl, parse_location

STEP_CONFIGS: dict[str, type] = {
    "build-levels": BuildLevelsConfig,
    "neighbours": NeighboursConfig,
    "shard": ShardConfig,
    "train": TrainConfig,
    "eval": EvalConfig,
    "tune": SearchConfig,
}
# A list for one of these `train` keys adds training runs to one experiment. Any other list is a sweep.
TRAINING_GRID_KEYS = ("level", "method", "shots")
# At the top level, these keys skip some steps that declare them, in which they mean something else.
TOP_LEVEL_EXCLUSIONS = {
    "no-aux": ["build-levels"],
    "ways": ["train"],
    "option": ["train", "tune"],
    "backbone": ["eval"],
}
MAX_FILE_BYTES = 1 << 20

type Table = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Sweep:
    """A list of `values` for a `key` that takes one value.

    Steps that share the key share this object, so they use the same value in each experiment.
    """

    key: str
    values: list[Any]


@dataclass(frozen=True, eq=False)
class MethodOptionSweep(Sweep):
    """The numbers that the key `option` lists for the method hyperparameter `name`."""

    name: str


@dataclass
class PipelineKeys:
    """The values that a pipeline has set so far.

    Attributes:
        steps: Option values by step and field name. `shard` runs `neighbours`, so it holds that step's values too.
        metadata: Values of the keys that describe the pipeline and belong to no step.
    """

    steps: dict[str, Table] = field(default_factory=lambda: {step: {} for step in STEP_CONFIGS if step != "neighbours"})
    metadata: Table = field(default_factory=lambda: {"note": "", "drawn": False, "title": ""})

    def apply_table(self, table: Table, base_directory: Path, is_trusted: bool = False) -> None:
        """Sets the keys of a table, replacing earlier values.

        Args:
            table: The top level of a pipeline file, a variant, or the parsed `--set` overrides.
            base_directory: The directory that relative paths are resolved against.
            is_trusted: Whether to accept values that can execute code, and output paths outside `base_directory`.

        Raises:
            UsageError: If a key is unknown or its value is not allowed.
        """
        flat_table = _flatten_table(table)
        table_keys = {dotted_key.lower().replace("-", "_").rpartition(".")[2] for dotted_key in flat_table}
        # `step.key` is applied last, so it takes precedence over a top-level `key`.
        for dotted_key in sorted(flat_table, key=lambda dotted_key: "." in dotted_key):
            table_name, _, key = dotted_key.lower().replace("_", "-").rpartition(".")
            value = flat_table[dotted_key]
            if not table_name and key in self.metadata:
                self.metadata[key] = value
                continue
            step_fields = _find_step_fields(table_name, key)
            first_field = next(iter(step_fields.values()))  # steps that share a key normalize it the same way
            items = value if isinstance(value, list) else [value]
            values = [_normalize_value(first_field, item, base_directory, is_trusted) for item in items]
            self._assign_values(Sweep(dotted_key, values), step_fields)
            # Within one table, the config reports a contradiction instead.
            if (opposite := first_field.option.opposite) and opposite not in table_keys:
                for step in step_fields:
                    self.steps[step].pop(opposite, None)

    def _assign_values(self, sweep: Sweep, step_fields: dict[str, OptionField]) -> None:
        values = sweep.values
        if len(values) > 1 and sweep.key.lower() == "seed":
            raise UsageError("A sweep over the top-level key `seed` is ambiguous. Sweep train.seed or eval.seed.")
        for step, option_field in step_fields.items():
            if not values and not option_field.is_repeatable:
                raise UsageError(f"In the pipeline, {sweep.key} is an empty list. It requires at least one value.")
            if option_field.name == "option" and step != "tune":
                self.steps[step]["option"] = _group_method_options(sweep.key, values)
            elif option_field.is_repeatable or (step == "train" and option_field.key in TRAINING_GRID_KEYS):
                self.steps[step][option_field.name] = values
            else:
                self.steps[step][option_field.name] = sweep if len(values) > 1 else values[0]


def _group_method_options(key: str, assignments: list[Any]) -> list[str | MethodOptionSweep]:
    """Returns the `NAME=NUMBER` `assignments` of `key`, with a sweep in place of each name that has several values."""
    assignments_by_name: dict[str, dict[float, str]] = {}
    for assignment in map(str, assignments):
        name, value = parse_method_option(assignment)
        assignments_by_name.setdefault(name, {})[value] = assignment
    return [
        MethodOptionSweep(f"{key}.{name}", list(by_value), name) if len(by_value) > 1 else next(iter(by_value.values()))
        for name, by_value in assignments_by_name.items()
    ]


def _flatten_table(table: Table) -> Table:
    """Returns the top-level keys of `table`, followed by the keys of its subtables as `subtable.key`."""
    flat_table = {key: value for key, value in table.items() if not isinstance(value, dict) or key == "recipe"}
    for table_name, subtable in table.items():
        if isinstance(subtable, dict) and table_name != "recipe":
            flat_table |= {f"{table_name}.{key}": value for key, value in subtable.items()}
    return flat_table


def _find_step_fields(table_name: str, key: str) -> dict[str, OptionField]:
    """Returns the option named `key` by step: of the step `table_name`, or of every step if that is empty."""
    if table_name and table_name not in STEP_CONFIGS:
        raise make_unknown_name_error("pipeline table", table_name, STEP_CONFIGS)
    if key in STEP_CONFIGS:
        raise UsageError(f"In the pipeline, `{key}` must be a single table. Write its keys under [{key}].")
    candidates = [
        ("shard" if step == "neighbours" else step, option_field)
        for step in ([table_name] if table_name else STEP_CONFIGS)
        for option_field in get_option_fields(STEP_CONFIGS[step]).values()
    ]
    if step_fields := {step: option_field for step, option_field in candidates if option_field.key == key}:
        for step in () if table_name else TOP_LEVEL_EXCLUSIONS.get(key, ()):
            step_fields.pop(step, None)
        return step_fields
    known_keys = dict.fromkeys(option_field.key for _, option_field in candidates)
    raise make_unknown_name_error(f"key of [{table_name}]" if table_name else "pipeline key", key, known_keys)


def _normalize_value(option_field: OptionField, value: object, base_directory: Path, is_trusted: bool) -> object:
    """Resolves a path against `base_directory`, and lowercases a name. `is_trusted` is as for `apply_table`."""
    option, key = option_field.option, option_field.key
    if option_field.value_type == PathOrUrl:
        return parse_location(str(value), base_directory)
    if option_field.value_type is Path:
        path, is_output = base_directory / Path(str(value)).expanduser(), option.path_kind in ("file", "directory")
        if is_output and not (is_trusted or path.resolve().is_relative_to(base_directory.resolve())):
            raise UsageError(
                f"A pipeline file cannot set {key} to {value!r}, because it would write outside the workspace. "
                f"Pass it on the command line: --set {key}={value}."
            )
        return path
    if key == "recipe" and isinstance(value, dict):
        return format_recipe(value) or None
    if not isinstance(value, str):
        return value
    if option.runs_code(value):
        if not is_trusted:
            raise UsageError(
                f"A pipeline file cannot set {key} to {value!r}, because that value can execute code. "
                f"Pass it on the command line: --set {key}={value}."
            )
        return value
    if option.is_external(value):
        return str(base_directory / value) if (base_directory / value).exists() else value
    return value.strip().lower() if option.choices or option.registry else value


def list_packaged_pipelines() -> dict[str, Path]:
    """Returns the paths of the pipelines that are installed with auxbench, by name."""
    files = resources.files("auxbench.pipelines").iterdir()
    return {file.name.removesuffix(".toml"): Path(str(file)) for file in files if file.name.endswith(".toml")}


def read_pipeline_file(source: str) -> Table:
    """Parses the TOML file at the path `source`, or else the packaged pipeline named `source`."""
    path = Path(source) if Path(source).is_file() else list_packaged_pipelines().get(source)
    if path is None:
        packaged_names = format_truncated_list(sorted(list_packaged_pipelines()), 32)
        raise UsageError(f"{source} is neither a file nor a packaged pipeline ({packaged_names}).")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise AuxbenchError(
            f"{path} exceeds the {MAX_FILE_BYTES >> 20} MiB limit for a pipeline. Check that it is a TOML file."
        )
    with wrap_read_errors(path, "A pipeline must be a UTF-8 TOML file.", RecursionError):
        return tomllib.loads(path.read_text("utf-8-sig"))


def parse_overrides(overrides: Sequence[str]) -> Table:
    """Parses the `KEY=VALUE` strings in `overrides` into a table. A repeated key gets the list of its values."""
    values_by_key: dict[str, list[Any]] = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator:
            raise UsageError(f"--set must be KEY=VALUE, such as train.preset=smoke, not {override!r}.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError, RecursionError:
            value = text  # an unquoted string
        values_by_key.setdefault(key.strip(), []).append(value)
    return {key: values[0] if len(values) == 1 else values for key, values in values_by_key.items()}
