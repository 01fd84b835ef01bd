"""Finds the overrides of `train` that no stage reads, so that none is ignored or recorded in error."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from auxbench.config.common import is_pretrained, parse_method_option
from auxbench.config.recipe import format_recipe
from auxbench.config.training import BACKBONE_OVERRIDES, METHOD_OVERRIDES, TrainConfig
from auxbench.errors import UsageError, format_truncated_list
from auxbench.model.method_spec import MethodSpec, resolve_options
from auxbench.model.training.recipes import Preset
from auxbench.runtime.progress import log


@dataclass(frozen=True)
class OverrideUsage:
    """The stages of `method` read the recipe `tables`, and the part of the `requested` config that is `applied`."""

    method: MethodSpec
    requested: TrainConfig
    applied: TrainConfig
    tables: list[str]


def remove_unused_overrides(
    config: TrainConfig, preset: Preset, method: MethodSpec, options: tuple[str, ...]
) -> TrainConfig:
    """Returns `config` with only the overrides that `preset` has applied, and the `options` that `method` declares."""
    applied = {option for table_options in preset.applied_options.values() for option in table_options}
    unused: dict[str, Any] = dict.fromkeys({*BACKBONE_OVERRIDES, *METHOD_OVERRIDES} - applied)
    unused["option"] = tuple(option for option in options if method.has_option(parse_method_option(option)[0]))
    unused["kernel"] = config.kernel if method.uses_kernels else ()
    tables = {name: table for name, table in config.recipe_tables.items() if name in preset.applied_options}
    return replace(config, recipe=format_recipe(tables) or None, **unused)


def check_overrides(usages: Sequence[OverrideUsage]) -> None:
    """Raises `UsageError` if every training in `usages` that has some override would ignore it."""
    for group, methods in _group_by_value(usages, "option"):
        if not (trained_methods := [usage.method for usage in group if usage.method.has_checkpoint]):
            raise UsageError(f"{methods} has no weights to train with --option. Pass the option to `eval`.")
        resolve_options(trained_methods, group[0].requested.options)
    for name in (*BACKBONE_OVERRIDES, *METHOD_OVERRIDES):
        for group, methods in _group_by_value(usages, name):
            if all(getattr(usage.applied, name) in (None, ()) for usage in group):
                raise UsageError(f"--{name.replace('_', '-')} {_explain_unused(name, group[0].requested, methods)}")
    for group, methods in _group_by_value(usages, "recipe"):
        tables, requested = [name for usage in group for name in usage.tables], group[0].requested.recipe_tables
        if unused := [f"[{name}]" for name in requested if name not in tables]:
            message = (
                f"No stage of {methods} reads {', '.join(unused)} in --recipe. Its stages read: "
                f"{', '.join(f'[{name}]' for name in dict.fromkeys(tables)) or 'no table'}."
            )
            if len(unused) == len(requested):
                raise UsageError(message)
            log.warning(message)


def _group_by_value(usages: Sequence[OverrideUsage], name: str) -> Iterator[tuple[list[OverrideUsage], str]]:
    """Yields the usages that set the option `name` to each value, with the names of their methods."""
    for value in dict.fromkeys(getattr(usage.requested, name) for usage in usages):
        if value not in (None, ()):
            group = [usage for usage in usages if getattr(usage.requested, name) == value]
            yield group, format_truncated_list(dict.fromkeys(usage.method.name for usage in group))


def _explain_unused(name: str, config: TrainConfig, methods: str) -> str:
    if name == "kernel":
        return f"does not apply to {methods}. Remove it, or pass --method gp-prior."
    if name == "ways":
        return f"applies to training on episodes, which {methods} does not do. Pass it to `eval`."
    if name in METHOD_OVERRIDES:
        return (
            f"applies to a stage after the backbone's, and {methods} has none with an optimizer. Use --learning-rate."
        )
    if config.backbone and is_pretrained(config.backbone):
        return (
            f"applies to the stage that trains the backbone, and {config.backbone} is not trained. For the method's "
            "stage, use --method-learning-rate or --recipe."
        )
    return f"does not apply to {methods}, which trains its backbone with its own loss. Remove it."
