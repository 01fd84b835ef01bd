"""`run --dry-run`: lists a pipeline's steps and their status, without writing to the workspace."""

import shlex
from collections.abc import Iterator, Sequence

from auxbench.benchmark.levels import find_current_benchmark
from auxbench.benchmark.rank_pool import find_current_ranking
from auxbench.pipeline.load import DataConfig, Experiment, load_pipeline
from auxbench.pipeline.run import add_synthetic_sources
from auxbench.runtime.registry import METHODS
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.build import is_sharding_current
from auxbench.workspace import Workspace
lazy from auxbench.pipeline.experiment import ExperimentRunner

DONE, TO_DO, NO_POOL = "done", "to do", "no pool"


def plan_pipeline(workspace: Workspace, source: str, changes: Sequence[str] = ()) -> list[dict[str, str]]:
    """Returns a row for each step of the pipeline `source` in `workspace`, with `changes` applied as by `--set`."""
    pipeline = load_pipeline(source, changes, workspace.root)
    rows = []
    finished_data: dict[DataConfig, BenchmarkData] = {}
    for config in dict.fromkeys(experiment.data for experiment in pipeline.experiments):
        benchmark = find_current_benchmark(workspace, add_synthetic_sources(workspace, pipeline, config).levels)
        neighbours = benchmark and find_current_ranking(benchmark, config.shard)
        if neighbours and is_sharding_current(neighbours, config.shard):
            finished_data[config] = BenchmarkData.from_benchmark(neighbours.benchmark)
        outputs = {"build-levels": benchmark, "neighbours": neighbours, "shard": finished_data.get(config)}
        rows += [(DONE if output else TO_DO, config.name, step, "") for step, output in outputs.items()]
    for experiment in pipeline.experiments:
        steps = _iterate_model_steps(experiment, finished_data.get(experiment.data))
        rows += [(status, experiment.data.name, step, experiment.format_title()) for status, step in steps]
    return [dict(zip(("status", "dataset", "step", "experiment"), row, strict=True)) for row in rows]


def _iterate_model_steps(experiment: Experiment, data: BenchmarkData | None) -> Iterator[tuple[str, str]]:
    runner = ExperimentRunner(data, experiment) if data else None
    for config in experiment.trainings:
        if runner and (METHODS.get_label(config.method_name), config.level) in runner.untrainable:
            status = NO_POOL
        else:
            status = DONE if runner and runner.trainers[config].is_complete() else TO_DO
        yield status, shlex.join(map(str, ["train", *config.to_flags()]))
    yield DONE if runner and runner.is_evaluated() else TO_DO, "eval"
