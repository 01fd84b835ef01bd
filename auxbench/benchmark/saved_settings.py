"""Fills the options that a `build-levels` command omits from the benchmark's previous build."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.pool import LARGE_POOL_CLASS_COUNT
from auxbench.config.benchmark import DEFAULT_MIN_IMAGES, PRUNE_BY, RELEASES, BuildLevelsConfig
from auxbench.config.options import get_option_fields
from auxbench.errors import AuxbenchError
from auxbench.runtime.progress import log
from auxbench.storage.remote_path import PathOrUrl, parse_location, split_fragment
from auxbench.workspace import Workspace


def read_saved_settings(benchmark: Benchmark) -> dict[str, Any]:
    """Returns the options that `benchmark` was built with and that are not defaults, by config field."""
    metadata, workspace = benchmark.metadata, benchmark.workspace
    settings = metadata["settings"]
    # The default of min_images depends on the pool, so it must not carry over to another pool.
    is_large_pool = metadata["pool_classes"] + metadata["classes_too_small"] > LARGE_POOL_CLASS_COUNT
    defaults = {
        "release": RELEASES[0],
        "min_images": DEFAULT_MIN_IMAGES[is_large_pool],
        "max_prune": None,
        "prune_by": PRUNE_BY[0],
        "seed": 0,
    }
    saved = {name: settings[name] for name, default in defaults.items() if settings.get(name) not in (None, default)}
    if not settings["prune_ancestors"]:
        saved["keep_ancestors"] = True
    if settings.get("no_aux"):
        saved["no_aux"] = True
    elif not settings["release"]:
        saved["aux"] = tuple(_find_pool_paths(benchmark))
    if not benchmark.is_standard:
        if class_files := workspace.get_saved_paths(benchmark.name, "classes"):
            saved["classes"] = Path(str(class_files[0]))
        if image_paths := workspace.get_saved_paths(benchmark.name, "images"):
            saved["images"] = image_paths[0]
    return saved


def _find_pool_paths(benchmark: Benchmark) -> list[PathOrUrl]:
    """Returns the sources that defined the pool or, if they have been moved, those that `shard` last read."""
    workspace = benchmark.workspace
    paths = workspace.get_saved_paths(benchmark.name, "pool") or [*map(parse_location, benchmark.metadata["sources"])]
    if any(isinstance(path, Path) and not split_fragment(path)[0].exists() for path in paths):
        return workspace.get_saved_paths(benchmark.name, "aux") or paths
    return paths


def apply_saved_settings(workspace: Workspace, config: BuildLevelsConfig) -> BuildLevelsConfig:
    """Returns `config` with the previous build's value of each option that it neither sets nor resets."""
    name = config.name or config.dataset
    if name not in workspace.list_benchmarks() or "all" in config.reset:
        return config
    try:
        benchmark = Benchmark(workspace, name)
    except AuxbenchError as error:  # rebuilding is how a corrupt benchmark.json is repaired
        log.warning("%s Building %s from this command's flags alone.", error, name)
        return config
    if benchmark.dataset != config.dataset:
        return config
    fields = get_option_fields(BuildLevelsConfig)
    overridden = {name for name, field in fields.items() if getattr(config, name) != field.default}
    overridden |= {key.replace("-", "_") for key in config.reset}
    if overridden & {"aux", "no_aux", "release"}:
        overridden |= {"aux", "no_aux", "release"}
    if "prune_ancestors" in overridden:
        overridden.add("keep_ancestors")
    saved = {name: value for name, value in read_saved_settings(benchmark).items() if name not in overridden}
    if config.classes or "classes" in saved:  # only `shard` needs the images then, and it reads the saved path itself
        saved.pop("images", None)
    log_saved_settings(f"build of {name}", BuildLevelsConfig, saved)
    if "keep_ancestors" in saved:
        log.warning(
            "Ancestors of validation and test classes stay in the pool, because the previous build kept them. Their "
            "images can show those classes. Pass --prune-ancestors to remove them."
        )
    return replace(config, **saved)


def log_saved_settings(origin: str, config_class: type, saved: dict[str, Any]) -> None:
    """Logs the `saved` values of options of `config_class` as flags. `origin` says what they are kept from."""
    arguments = []
    for field_name, value in saved.items():
        flag = get_option_fields(config_class)[field_name].flag
        for item in value if isinstance(value, tuple) else [value]:
            arguments += [flag] if item is True else [flag, str(item)]
    if arguments:
        log.info("Kept from the previous %s: %s (--reset NAME drops one)", origin, shlex.join(arguments))
