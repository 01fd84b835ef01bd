"""`status`: the state of each benchmark's stages, and the next command to run. It writes nothing."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from auxbench.audit.checks import list_missing_checks
from auxbench.benchmark.levels import find_changed_inputs
from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.neighbours import Neighbours, read_ranking_metadata
from auxbench.benchmark.rank_pool import find_current_ranking
from auxbench.config.benchmark import NeighboursConfig
from auxbench.errors import AuxbenchError
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.changed_sources import has_changed_sources
from auxbench.shards.index import INFO_FILE
from auxbench.shards.jobs import POOL_SPLIT
from auxbench.shards.read import Shards
from auxbench.storage.files import read_json
from auxbench.storage.remote_path import RemotePath
from auxbench.workspace import Workspace
lazy from auxbench.model.evaluation.records import ResultRecord
lazy from auxbench.model.runs.staleness import check_latest_runs
lazy from auxbench.model.runs.store import RunStore
lazy from auxbench.report.staleness import DataStatus, ResultChecker

DONE, MISSING, STALE, TO_DO, UNFINISHED = "done", "missing", "stale", "to do", "unfinished"


class StageStatus(NamedTuple):
    """A row of `status`: a `stage`, its `status`, a `detail`, and the `command` that would complete it."""

    stage: str
    status: str
    detail: str
    command: str | None = None


def get_workspace_status(workspace: Workspace) -> dict[str, Any]:
    """Returns the stages of every benchmark of `workspace`, and the next command for the default benchmark."""
    benchmarks = [Benchmark(workspace, name) for name in workspace.list_benchmarks()]
    stages = {
        benchmark.name: [*_check_stages(benchmark), *_check_leakage_checks(benchmark)] for benchmark in benchmarks
    }
    next_command = "auxbench build-levels --dataset NAME"
    if stages:
        name = next(iter(stages))
        with suppress(AuxbenchError):  # there are several benchmarks, and no default
            name = default if (default := workspace.get_default_benchmark()) in stages else name
        commands = (stage.command for stage in stages[name] if stage.status not in (DONE, MISSING) and stage.command)
        next_command = next(commands, Benchmark(workspace, name).format_command("report"))
    rows = {name: [stage._asdict() for stage in benchmark_stages] for name, benchmark_stages in stages.items()}
    return {"workspace": str(workspace.root), "benchmarks": rows, "next": next_command}


def _check_stages(benchmark: Benchmark) -> Iterator[StageStatus]:
    if change := find_changed_inputs(benchmark):
        yield StageStatus("levels", STALE, change, benchmark.format_command("build-levels"))
        return
    class_count, pool_class_count = sum(benchmark.metadata["classes"].values()), benchmark.metadata["pool_classes"]
    yield StageStatus("levels", DONE, f"{class_count:,} classes, and a pool of {pool_class_count:,}")
    if neighbours := find_current_ranking(benchmark, NeighboursConfig()):
        detail = f"by {neighbours.metadata['similarity']}" if benchmark.pool else "no pool to rank"
        yield StageStatus("neighbours", DONE, detail)
    else:
        yield StageStatus("neighbours", STALE if read_ranking_metadata(benchmark) else TO_DO, "`shard` ranks the pool")
    try:
        shards = Shards(benchmark)
    except AuxbenchError as error:
        location = benchmark.workspace.get_shards_location(benchmark.name)
        status = STALE if (location / INFO_FILE).exists() else UNFINISHED if location.exists() else TO_DO
        yield StageStatus("shards", status, "" if status == TO_DO else str(error), benchmark.format_command("shard"))
        return
    if not neighbours or not _has_required_files(shards, neighbours) or has_changed_sources(shards):
        yield StageStatus(
            "shards", STALE, "their sources, files or rankings have changed", shards.format_shard_command()
        )
        return
    yield StageStatus("shards", DONE, f"{shards.image_count:,} images of {shards.image_size} pixels")
    yield from _check_model_stages(BenchmarkData(benchmark, shards, neighbours))


def _check_leakage_checks(benchmark: Benchmark) -> Iterator[StageStatus]:
    shards = None
    with suppress(AuxbenchError):
        shards = Shards(benchmark)
    for check in list_missing_checks(benchmark, shards):
        yield StageStatus("checks", MISSING, f"{check.description}; run `{check.command}`", check.command)


def _has_required_files(shards: Shards, neighbours: Neighbours) -> bool:
    with suppress(AuxbenchError):
        shards.require_classes(POOL_SPLIT, sorted(neighbours.list_candidate_classes()))
        is_remote = isinstance(shards.location, RemotePath)  # one request per file would be slow
        return is_remote or all(shards.store.get_file_size(entry.file) == entry.bytes for entry in shards.files)
    return False


def _check_model_stages(data: BenchmarkData) -> Iterator[StageStatus]:
    benchmark = data.benchmark
    directory = benchmark.workspace.get_runs_directory(benchmark.name)
    for path in sorted(directory.glob("*.resume.pt")):
        yield StageStatus("training", UNFINISHED, path.name, "the same `auxbench train` or `auxbench run` command")
    if not (directory / "trained.json").exists():  # checked here, since opening the run store imports torch
        yield StageStatus("training", TO_DO, "without a GPU, add --preset quick", benchmark.format_command("train"))
        return
    current_checkpoints = set()
    for record, is_current in check_latest_runs(data, RunStore(benchmark.workspace, benchmark.name)):
        config, name = record.config, record.method_checkpoint or record.backbone_checkpoint
        shots = f", {config.shots}-shot" if record.method_checkpoint else ""
        detail = f"{name}: level {config.level}{shots}, {config.preset}"
        if is_current:
            current_checkpoints.add(name)
            yield StageStatus("training", DONE, detail)
        else:
            yield StageStatus("training", STALE, detail, benchmark.format_command("train", *config.to_flags()))
    yield _check_results(data, current_checkpoints)


def _check_results(data: BenchmarkData, current_checkpoints: set[str]) -> StageStatus:
    benchmark = data.benchmark
    paths = sorted(benchmark.workspace.results_directory.glob(f"{benchmark.name}-*.json"))
    records = [record for record in map(read_json, paths) if record.get("dataset") == benchmark.name]
    checker = ResultChecker(benchmark.workspace, benchmark.name, check_sources=False)  # the shards stage did that
    current_count = sum(
        (record["checkpoint"] or record["embedding"]) in current_checkpoints
        and record["fingerprints"]["neighbours"] == data.neighbours.fingerprint
        and checker.get_status(ResultRecord.from_json(record)) is DataStatus.CURRENT
        for record in records
    )
    detail = f"{current_count:,} of the latest checkpoints, and {len(records) - current_count:,} earlier"
    status = DONE if current_count else STALE if records else TO_DO
    return StageStatus("results", status, detail, benchmark.format_command("eval"))
