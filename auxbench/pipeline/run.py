"""`run`: executes a pipeline with the same functions that the commands call."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from auxbench.benchmark.levels import build_levels
from auxbench.benchmark.rank_pool import rank_pool
from auxbench.datasets.specs import DATASETS
from auxbench.errors import UsageError
from auxbench.pipeline.load import DataConfig, Experiment, Pipeline, load_pipeline
from auxbench.pipeline.synthetic import generate_synthetic_sources, get_synthetic_directories
from auxbench.report.sweeps import write_sweep_plots
from auxbench.report.tables import format_levels, format_shards
from auxbench.runtime.progress import log
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.build import build_shards
from auxbench.storage.files import read_json, write_json
from auxbench.workspace import Workspace
lazy from auxbench.model.training.override_usage import check_overrides
lazy from auxbench.pipeline.experiment import ExperimentRunner

SYNTHETIC_NOTE = "The images are synthetic. The results show that the commands work, not how accurate a method is."

type JsonRecord = dict[str, Any]


@dataclass(frozen=True)
class ExperimentResult:
    """An experiment's `title`, its result `records`, and each `untrainable` method with the level that has no pool."""

    title: str
    records: list[JsonRecord]
    untrainable: list[tuple[str, int]]


@dataclass(frozen=True)
class PipelineResult:
    """The result of each experiment, as `sections`, and a `note` to print below them."""

    sections: list[ExperimentResult]
    note: str

    @property
    def records(self) -> list[JsonRecord]:
        """The result records of all experiments."""
        return [record for section in self.sections for record in section.records]


def run_pipeline(workspace: Workspace, source: str, changes: Sequence[str] = ()) -> PipelineResult:
    """Runs the pipeline `source`, a path or a packaged name, in `workspace`, with `changes` applied as by `--set`."""
    pipeline = load_pipeline(source, changes, workspace.root)
    note = "\n".join(filter(None, [pipeline.note, SYNTHETIC_NOTE if pipeline.is_synthetic else ""]))
    if note:
        log.info(note)
    experiments = pipeline.experiments
    data_configs = dict.fromkeys(experiment.data for experiment in experiments)
    data = {config: _build_data(workspace, pipeline, config) for config in data_configs}

    # Every experiment is checked before the first is trained.
    runners = [ExperimentRunner(data[experiment.data], experiment) for experiment in experiments]
    if not any(runner.untrainable for runner in runners):
        check_overrides([trainer.override_usage for runner in runners for trainer in runner.trainers.values()])
    sections = []
    for experiment, runner in zip(experiments, runners, strict=True):
        if title := experiment.format_title():
            log.info("Experiment: %s", title)
        labels = {"variant": experiment.variant, "swept": experiment.swept, "across_seeds": None}
        records = [record.to_json() | labels for record in runner.run()]
        sections.append(ExperimentResult(title, records, runner.untrainable))
    # Later commands default to the latest benchmark and checkpoints, which should not be those of an ablation.
    for trainer in runners[0].trainers.values():
        trainer.record_runs()
    workspace.save_state(experiments[0].data.name, last_built=True)
    _add_seed_statistics(experiments, sections)
    result = PipelineResult(sections, note)
    for record in result.records:
        write_json(path := workspace.results_directory / record["file"], read_json(path) | record)
    for path in write_sweep_plots(result.records, workspace.root / "figures"):
        log.info("Wrote %s", path)
    return result


def add_synthetic_sources(workspace: Workspace, pipeline: Pipeline, config: DataConfig) -> DataConfig:
    """Returns `config` with the synthetic image directories of `workspace` as its sources, if `pipeline` uses them."""
    if not pipeline.is_synthetic:
        return config
    if config.shard.images or config.shard.aux or config.levels.classes or config.levels.name in (None, *DATASETS):
        raise UsageError(
            "A pipeline with `drawn = true` takes no `images`, `aux` or `classes`, and needs a `name` of its own."
        )
    images, aux = get_synthetic_directories(workspace, config.levels.dataset)
    return replace(config, levels=replace(config.levels, images=images, aux=(aux,)))


def _build_data(workspace: Workspace, pipeline: Pipeline, config: DataConfig) -> BenchmarkData:
    config = add_synthetic_sources(workspace, pipeline, config)
    if pipeline.is_synthetic:
        generate_synthetic_sources(workspace, config.levels.dataset)
    benchmark = build_levels(workspace, config.levels, use_saved_settings=False)
    log.info(format_levels(benchmark.metadata))
    shards = build_shards(workspace, config.shard, use_saved_settings=False)
    log.info(format_shards(shards.metadata))
    return BenchmarkData(benchmark, shards, rank_pool(benchmark, config.shard))


def _add_seed_statistics(experiments: list[Experiment], sections: list[ExperimentResult]) -> None:
    groups: dict[tuple[object, ...], list[JsonRecord]] = defaultdict(list)
    for experiment, section in zip(experiments, sections, strict=True):
        title = experiment.format_title(with_seed=False)
        for record in section.records:
            groups[title, record["method"], record["level"], record["shots"]].append(record)
    for (group_title, *_), records in groups.items():
        records_by_seed = {record["training"]["seed"]: record for record in records}
        if len(records_by_seed) < 2:
            continue
        summary = {"experiment": group_title, "seeds": list(records_by_seed)}
        for metric in ("accuracy", "gain"):
            values = [record[metric] for record in records_by_seed.values()]
            summary |= {metric: round(statistics.mean(values), 4), f"{metric}_sd": round(statistics.stdev(values), 4)}
        for record in records:
            record["across_seeds"] = summary
