"""Builds the benchmarks that a result file describes, without replacing any that the workspace has."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from auxbench.benchmark.levels import build_levels
from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.rank_pool import rank_pool
from auxbench.config.benchmark import BuildLevelsConfig, ShardConfig
from auxbench.config.common import DEFAULT_WAYS
from auxbench.config.parsing import parse_config
from auxbench.config.reproduction import ReproduceConfig
from auxbench.errors import AuxbenchError, UsageError, format_truncated_list
from auxbench.model.evaluation.records import BenchmarkBuild, ResultRecord
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.build import build_shards
from auxbench.shards.read import Shards
from auxbench.storage.files import write_atomically
from auxbench.storage.remote_path import PathOrUrl
from auxbench.workspace import Workspace, check_benchmark_name

# Only these keys of a result's settings become options, so that it cannot name a path or a cluster.
_LEVEL_SETTINGS = ("dataset", "seed", "release", "min_images", "max_prune", "prune_ancestors", "prune_by", "no_aux")
_SHARD_SETTINGS = ("size", "per_class", "keep_copies", "stretch")

type Sources = tuple[PathOrUrl | None, tuple[PathOrUrl, ...]]  # the images, and the pool


def list_builds(record: ResultRecord) -> list[BenchmarkBuild]:
    """Returns the builds of `record`. For a result of release 0.2.0, it infers what that did not store."""
    legacy_build = BenchmarkBuild(
        name=record.dataset,
        settings=record.benchmark,
        similarity=record.similarity,
        ways=max(DEFAULT_WAYS, record.ways),
        pool_sources=[],
        classes=[],
    )
    return record.builds or [legacy_build]


def open_or_build(
    workspace: Workspace, config: ReproduceConfig, builds: Sequence[tuple[BenchmarkBuild, Sources]], store_all: bool
) -> list[BenchmarkData]:
    """Returns the data of each of `builds` in `workspace`, after building whatever is missing from its sources.

    Args:
        workspace: The workspace.
        config: The options of `reproduce`.
        builds: The evaluated benchmark and then, for a cross-domain result, the one that was trained on.
        store_all: Whether the last of them needs a shard of every pool class.

    Raises:
        UsageError: A required source is missing, or the workspace has one of the names with other settings.
    """
    prefixes = ("", "source-")
    are_complete = [
        _check_build(workspace, build, sources, prefix)
        for (build, sources), prefix in zip(builds, prefixes, strict=False)
    ]
    # The evaluated benchmark is built last, so that it becomes the workspace's default.
    for (build, sources), is_complete in reversed(list(zip(builds, are_complete, strict=True))):
        if not is_complete:
            _build_benchmark(workspace, config, build, sources, store_all and build is builds[-1][0])
    return [BenchmarkData.open(workspace, build.name) for build, _ in builds]


def _check_build(workspace: Workspace, build: BenchmarkBuild, sources: Sources, flag_prefix: str) -> bool:
    """Returns whether `workspace` has the complete `build`. Raises `UsageError` if it neither has nor can build it."""
    actual: dict[str, Any] = {}
    is_complete = False
    if check_benchmark_name(build.name) in workspace.list_benchmarks():
        benchmark = Benchmark(workspace, build.name)
        actual |= {key: benchmark.metadata["settings"].get(key) for key in _LEVEL_SETTINGS}
        with suppress(AuxbenchError):  # an interrupted `reproduce` leaves the shards incomplete
            shard_settings = Shards(benchmark).metadata["settings"]
            actual |= {key: shard_settings.get(key) for key in _SHARD_SETTINGS}
            actual["similarity"] = BenchmarkData.from_benchmark(benchmark).neighbours.metadata["similarity"]
            is_complete = True
    expected = build.settings.to_json() | {"similarity": build.similarity}
    if changes := [
        f"{key} is {value}, not {expected.get(key)}" for key, value in actual.items() if value != expected.get(key)
    ]:
        raise UsageError(
            f"{workspace.root} has another build of {build.name}: {format_truncated_list(changes)}. Use an empty "
            f"--workspace, with --{flag_prefix}images."
        )
    images, aux = sources
    missing_flags = [] if images else [f"--{flag_prefix}images"]
    if not (aux or build.settings.no_aux):
        pool_names = format_truncated_list(map(repr, build.pool_sources))
        missing_flags.append(f"--{flag_prefix}aux (the pool was {pool_names})" if pool_names else f"--{flag_prefix}aux")
    if missing_flags and not is_complete:
        raise UsageError(
            f"{workspace.root} has no shards of {build.name}. To build them, pass {' and '.join(missing_flags)}."
        )
    return is_complete


def _build_benchmark(
    workspace: Workspace, config: ReproduceConfig, build: BenchmarkBuild, sources: Sources, store_all: bool
) -> None:
    settings, (images, aux) = build.settings.to_json(), sources
    aux = () if build.settings.no_aux else aux
    if build.name in workspace.list_benchmarks():
        benchmark = Benchmark(workspace, build.name)
    else:
        options = {key: settings[key] for key in _LEVEL_SETTINGS if key in settings}
        options |= {"name": build.name, "images": images, "aux": () if build.settings.release else aux}
        options["classes"] = _write_classes(workspace, build) if build.classes else config.classes
        benchmark = build_levels(workspace, parse_config(BuildLevelsConfig, options), use_saved_settings=False)
    options = {key: settings[key] for key in _SHARD_SETTINGS if key in settings}
    options |= {"dataset": build.name, "images": images, "aux": aux, "all": store_all}
    if not build.settings.no_aux:
        vectors = config.vectors if build.similarity == "numberbatch" else None
        options |= {"similarity": build.similarity, "ways": build.ways, "vectors": vectors}
    shard_config = parse_config(ShardConfig, options)
    build_shards(workspace, shard_config, use_saved_settings=False)
    rank_pool(benchmark, shard_config)


def _write_classes(workspace: Workspace, build: BenchmarkBuild) -> Path:
    path = workspace.get_manifests_directory(build.name) / "classes.csv"
    with write_atomically(path) as partial_path, partial_path.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, ["name", "split", "wnid"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(build.classes)
    return path
