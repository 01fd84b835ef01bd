"""`eval`: scores each method, level and shot count on the same episodes.

The imports of torch are lazy, so that missing or stale data is reported at once.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from torch import nn

from auxbench.config.evaluation import EvalConfig
from auxbench.episodes.class_sets import build_held_out_class_set
from auxbench.episodes.protocols import EpisodeSample, Protocol, load_protocol
from auxbench.episodes.replay import Replay, read_episodes
from auxbench.episodes.sampler import EpisodeShape
from auxbench.errors import UsageError, format_truncated_list
from auxbench.runtime.progress import log
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.workspace import Workspace
lazy from auxbench.model.evaluation.jobs import EvaluationJob, JobOutcome
lazy from auxbench.model.evaluation.prediction_files import PredictionFile, build_prediction_table, check_output_path
lazy from auxbench.model.evaluation.prediction_tables import write_prediction_table
lazy from auxbench.model.evaluation.records import ResultRecord
lazy from auxbench.model.evaluation.subjects import (
    list_checkpoint_subjects,
    list_feature_subjects,
    list_prediction_subjects,
)
lazy from auxbench.model.features.store import FeatureSource
lazy from auxbench.model.inference import Predictions
lazy from auxbench.model.method_spec import resolve_options
lazy from auxbench.model.nn.device import Device
lazy from auxbench.model.nn.distributed import has_worker_ranks, run_on_all_ranks
lazy from auxbench.model.runs.history import RunRecord
lazy from auxbench.model.runs.store import RunStore


class Evaluator:
    """Evaluates what `config` requests on `data`: by default, the latest checkpoints of `runs`.

    With `records`, it selects only among those runs, and with `module`, it scores that network's features. Its
    constructor samples all episodes, so that any error in them precedes the feature extraction.
    """

    def __init__(
        self,
        data: BenchmarkData,
        runs: RunStore,
        config: EvalConfig,
        records: list[RunRecord] | None = None,
        module: nn.Module | None = None,
    ) -> None:
        self._shards, self._device = data.shards, Device(config.device)
        if prediction_file := PredictionFile(config.predictions) if config.predictions else None:
            config = _apply_file_options(config, prediction_file.options, f"--predictions {config.predictions}")
            load_protocol(config.setting).check_options(config)
        protocol = load_protocol(config.setting)
        protocol.check_dataset(data.benchmark.dataset)
        _check_external_options(config, protocol, has_module=module is not None)
        replay = read_episodes(config.replay, data.shards) if config.replay else None
        if replay:
            config = _apply_file_options(config, _get_replay_options(replay), f"--replay {config.replay}")
        if config.save_predictions:
            check_output_path(config.save_predictions)
        self._config = config

        @cache
        def sample_episodes(level: int, shape: EpisodeShape) -> EpisodeSample:
            if not replay:
                return protocol.sample_episodes(data, config, level, shape)
            class_set = build_held_out_class_set(data, config.split, level)
            return EpisodeSample(class_set, replace(replay.episodes, transductive=protocol.is_transductive))

        if prediction_file:
            subjects = list_prediction_subjects(data, config, prediction_file)
        elif config.features or module is not None:
            subjects = list_feature_subjects(data, config, module)
        else:
            subjects = list_checkpoint_subjects(data, runs, config, records)
        if not subjects and records is None:
            raise UsageError(
                f"No default method can score this under --setting {protocol.name}. Name one with --method."
            )
        methods = [subject.selection.method for subject in subjects]
        if any(method.reads_pool for method in methods):
            data.check_pool(min(config.max_ways, len(data.benchmark.list_class_names(config.split))))
        resolve_options(methods, config.options if methods else {})
        if config.text_model and records is None and not any(subject.selection.reads_text for subject in subjects):
            raise UsageError("No selected method reads class names as text. Remove --text-model, or change --method.")
        self.jobs = []
        for subject in subjects:
            selection = subject.selection
            sample = sample_episodes(selection.level, selection.get_episode_shape(config.ways, config.queries))
            self.jobs.append(EvaluationJob(data, config, protocol, self._device, subject, sample))

    def run(
        self, use_cache: bool = False, *, write_files: bool = True, tuning: dict[str, Any] | None = None
    ) -> list[ResultRecord]:
        """Returns the result of each job.

        Args:
            use_cache: Whether a job whose result file exists returns that instead of running again.
            write_files: Whether to write to `results/`. If not, each record has its per-episode accuracies.
            tuning: The search that selected the options, as JSON. It is part of each record and of its file name.
        """
        if self._config.save_predictions:
            self._config.save_predictions.parent.mkdir(parents=True, exist_ok=True)
        outcomes = {}
        for job in self.jobs:
            job.set_tuning(tuning)
            if use_cache and (record := job.load_cached_result()):
                outcomes[job] = JobOutcome(record, None)
        pending_jobs = [job for job in self.jobs if job not in outcomes]
        for origin in dict.fromkeys(job.subject.origin for job in pending_jobs):
            jobs = [job for job in pending_jobs if job.subject.origin == origin]
            for job in jobs:
                job.prepare_inputs(self._device)
            if has_worker_ranks():  # the ranks fill the cache together, and then each reads what its episodes need
                with _open_features(jobs, self._device):
                    pass
            outcomes.update(zip(jobs, run_on_all_ranks(_run_jobs, jobs, self._device, write_files), strict=True))
        self._save_predictions(outcomes)
        return [outcomes[job].record for job in self.jobs]

    def _save_predictions(self, outcomes: dict[EvaluationJob, JobOutcome]) -> None:
        tables = []
        for job in self.jobs:
            if predictions := outcomes[job].predictions:
                key = {"method": job.subject.method_label, "level": job.selection.level, "shots": job.selection.shots}
                tables.append(build_prediction_table(self._shards, self._config, key, job.sample, predictions))
        if tables and (path := self._config.save_predictions):
            write_prediction_table(path, pd.concat(tables, ignore_index=True))
            log.info(f"Wrote {sum(map(len, tables)):,} predictions to {path}")


def _open_features(jobs: list[EvaluationJob], device: Device) -> AbstractContextManager[FeatureSource | None]:
    if not (origin := jobs[0].subject.origin):
        return nullcontext()
    return origin.open_features(np.concatenate([job.loader.list_indices() for job in jobs]), device)


def _run_jobs(jobs: list[EvaluationJob], device: Device, write_files: bool) -> list[JobOutcome]:
    support_only_cache: dict[int, Predictions] = {}
    with _open_features(jobs, device) as features:
        return [job.run(features, support_only_cache, write_files) for job in jobs]


def evaluate(workspace: Workspace, config: EvalConfig, module: nn.Module | None = None) -> list[dict[str, Any]]:
    """Runs the evaluation that `config` requests in `workspace`, and returns its result records as JSON objects.

    With `module`, the features are those that it computes.
    """
    if not config.predictions:  # that file may state the protocol
        load_protocol(config.setting).check_options(config)
    data = BenchmarkData.open(workspace, config.dataset)
    evaluator = Evaluator(data, RunStore(workspace, data.benchmark.name), config, module=module)
    return [record.to_json() for record in evaluator.run()]


def _check_external_options(config: EvalConfig, protocol: Protocol, has_module: bool) -> None:
    has_features = has_module or bool(config.features or config.predictions)
    if has_module and (
        flags := config.format_set_flags("features", "predictions", "checkpoint", "trained_on", "backbone")
    ):
        raise UsageError(f"evaluate_model scores its module, so {flags} does not apply. Remove it.")
    if not has_features and (
        flags := config.format_set_flags("training_seed", *([] if config.checkpoint else ["label"]))
    ):
        raise UsageError(f"{flags} describes external work, such as --features or --predictions. Remove it.")
    if protocol.scores_base_classes and (has_features or config.trained_on):
        raise UsageError(
            f"--setting {protocol.name} needs a base classifier that `auxbench train` fitted on this benchmark, so it "
            "cannot score external features, predictions or --trained-on. Use another --setting."
        )


def _get_replay_options(replay: Replay) -> dict[str, Any]:
    episode_count, ways, shots = replay.episodes.support.shape
    return {
        "split": replay.split,
        "level": (replay.level,),
        "seed": replay.seed,
        "episodes": episode_count,
        "ways": ways,
        "shots": (shots,),
        "queries": replay.episodes.queries.shape[-1] // ways,
    }


def _apply_file_options(config: EvalConfig, options: dict[str, Any], origin: str) -> EvalConfig:
    """Returns `config` with the `options` that the file `origin` states. Raises `UsageError` if it contradicts one."""
    conflicts = [
        f"--{name.replace('_', '-')}"
        for name, value in options.items()
        if getattr(config, name) not in (value, getattr(EvalConfig, name))
    ]
    if conflicts:
        raise UsageError(f"The episodes of {origin} differ in {format_truncated_list(conflicts)}. Omit that option.")
    return replace(config, **options)
