"""Fills the options that a `shard` command omits from the benchmark's previous `shard` run."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.saved_settings import log_saved_settings
from auxbench.config.benchmark import DEFAULT_PER_CLASS, ShardConfig
from auxbench.config.options import get_option_fields
from auxbench.config.validation import validate_value
from auxbench.errors import AuxbenchError
from auxbench.runtime.progress import log
from auxbench.shards.stores import open_store
from auxbench.storage.remote_path import PathOrUrl


def resolve_settings(benchmark: Benchmark, config: ShardConfig) -> dict[str, Any]:
    """Returns the `settings` of `_info.json` for `config`, with the default for each option that it omits."""
    return {
        "size": config.size or benchmark.image_size,
        "per_class": DEFAULT_PER_CLASS if config.per_class is None else config.per_class,
        "keep_copies": bool(config.keep_copies) if config.drop_copies is None else not config.drop_copies,
        **({"stretch": True} if config.stretch else {}),  # otherwise omitted, so that stored results keep their ids
    }


def apply_saved_settings(benchmark: Benchmark, config: ShardConfig) -> ShardConfig:
    """Returns `config` with the previous run's value of each setting that it neither sets nor resets."""
    if "all" in config.reset:
        return config
    overridden = {key.replace("-", "_") for key in config.reset}
    if config.drop_copies is not None:
        overridden.add("keep_copies")
    previous, fields = _read_previous_settings(benchmark), get_option_fields(ShardConfig)
    saved = {
        name: validate_value(fields[name], previous[name], f"The saved value of {fields[name].flag}")
        for name, default in (resolve_settings(benchmark, ShardConfig()) | {"stretch": False}).items()
        if previous.get(name, default) != default and getattr(config, name) is None and name not in overridden
    }
    log_saved_settings(f"shards of {benchmark.name}", ShardConfig, saved)
    if "keep_copies" in saved:
        log.warning(
            "Near-duplicates of validation and test images stay in the shards, because the previous run had "
            "--keep-copies. This leaks test data. Pass --drop-copies to exclude them."
        )
    return replace(config, **saved)


def _read_previous_settings(benchmark: Benchmark) -> dict[str, Any]:
    """Returns the settings of the complete local shards, or else of an interrupted run or of the external shards."""
    workspace, name = benchmark.workspace, benchmark.name
    saved = workspace.get_shard_settings(name)
    if saved and saved.get("dataset") != benchmark.dataset:  # the name now belongs to another data set
        return {}
    local_settings = _read_shard_settings(workspace.get_shards_directory(name))
    return local_settings or saved or _read_shard_settings(workspace.get_shards_location(name))


def _read_shard_settings(location: PathOrUrl) -> dict[str, Any]:
    with suppress(AuxbenchError, KeyError, TypeError, ValueError):  # `shard` is how a corrupt _info.json is repaired
        return dict((open_store(location).read_metadata() or {})["settings"])
    return {}
